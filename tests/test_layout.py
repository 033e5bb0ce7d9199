"""The shape of the package: small folders, no import circles, and callbacks that use the public API alone."""

import ast
import graphlib
import importlib.util
import inspect
from collections import Counter

import pytest

import fl_lightning
from fl_lightning._reference import api_page
from helpers import ROOT

LEVELS = {
    "privacy": 0,
    "engine": 1,
    "leakage": 2,
    "models": 2,
    "recording": 3,
    "callbacks": 3,
    "datamodules": 3,
    "app": 4,
}


def find_modules():
    found = {}
    for top in ("fl_lightning", "callbacks", "datamodules"):
        for path in (ROOT / top).rglob("*.py"):
            parts = path.relative_to(ROOT).with_suffix("").parts
            parts = (*["fl_lightning"] * (top != "fl_lightning"), *(part for part in parts if part != "__init__"))
            found[".".join(parts)] = path
    return found


MODULES = find_modules()


def imports_of(path):
    """Every module that a file imports: also inside functions, and for types."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                if node.module == "fl_lightning" and alias.name in fl_lightning.__all__:
                    yield getattr(getattr(fl_lightning, alias.name), "__module__", "fl_lightning")
                else:
                    yield f"{node.module}.{alias.name}" if f"{node.module}.{alias.name}" in MODULES else node.module


def test_no_two_modules_import_each_other():
    graph = {name: set(imports_of(path)) & MODULES.keys() - {name} for name, path in MODULES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_imports_run_one_way():
    for name, path in MODULES.items():
        if (own := LEVELS.get(name.partition(".")[2].partition(".")[0])) is not None:
            others = {imported.split(".")[1] for imported in imports_of(path) if imported.startswith("fl_lightning.")}
            assert all(LEVELS.get(other, -1) < own for other in others - {name.split(".")[1]}), name


def test_no_folder_holds_more_than_fourteen_modules_and_each_says_its_job():
    folders = Counter(path.parent for path in MODULES.values())
    assert [folder for folder, count in folders.items() if count > 14] == []
    assert [f for f in folders if not ast.get_docstring(ast.parse((f / "__init__.py").read_bytes()))] == []


@pytest.mark.parametrize("folder", ["callbacks", "examples"])
def test_callbacks_and_examples_use_only_the_public_api(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                assert not node.module.startswith(("fl_lightning.engine", "fl_lightning.app")), path
            if isinstance(node, ast.ImportFrom) and node.module == "fl_lightning":
                names = [alias.name for alias in node.names if alias.name not in fl_lightning.__all__]
                assert all(importlib.util.find_spec(f"fl_lightning.{name}") for name in names), path
            if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
                assert node.value.id not in ("setup", "scoring", "server", "turn") or node.attr[0] != "_", path


def test_the_round_fits_one_screen():
    from fl_lightning.engine.round.runner import RoundRunner

    assert len(inspect.getsource(RoundRunner.run_round).splitlines()) <= 24


def test_the_reference_page_is_made_from_the_docstrings():
    values = {name: getattr(fl_lightning, name) for name in fl_lightning.__all__}
    ours = {
        name: value for name, value in values.items() if getattr(value, "__module__", "").startswith("fl_lightning")
    }
    assert [name for name, value in ours.items() if not value.__doc__ or value.__doc__.startswith(f"{name}(")] == []
    assert api_page() == (ROOT / "docs/api.md").read_text(encoding="utf-8")
