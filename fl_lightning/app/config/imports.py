"""Loads the classes that a config names by `class_path`. This is the only place where a config runs code."""

import importlib
import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fl_lightning.errors import UserError


def split_class_path(class_path: str) -> tuple[str, str]:
    """The module or file, and the class's name."""
    module, _, name = class_path.rpartition(":" if ":" in class_path else ".")
    return module, name


def import_class(class_path: str, base: Any, section: str) -> Any:
    """Finds `module.Class`, `module:Class` or `file.py:Class`, also in the working folder.

    A function that is annotated to return such a class, as torchvision's `resnet18` is, stands for one.
    """
    module, name = split_class_path(class_path)
    folder = Path.cwd()
    if module.endswith(".py"):
        folder, module = Path(module).resolve().parent, Path(module).stem
    if not module:
        raise UserError(f"{section}.class_path must be module.Class or file.py:Class, got '{class_path}'")
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    try:
        found = getattr(importlib.import_module(module), name)
    except Exception as error:
        raise UserError(f"{section}.class_path: cannot import {class_path}: {type(error).__name__}: {error}") from error
    built = _returned_by(found) if inspect.isfunction(found) else found
    if not (isinstance(built, type) and issubclass(built, base)):
        wanted = " or ".join(kind.__name__ for kind in (base if isinstance(base, tuple) else (base,)))
        hint = ", nor a function that is annotated to return one" if inspect.isfunction(found) else ""
        raise UserError(f"{section}.class_path: {class_path} is not a subclass of {wanted}{hint}")
    return found


def _returned_by(function: Any) -> Any:
    try:
        return inspect.get_annotations(function, eval_str=True).get("return")
    except (NameError, AttributeError, SyntaxError, TypeError):
        return None


def instantiate(kind: Any, init_args: Mapping[str, Any], section: str) -> Any:
    try:
        return kind(**init_args)
    except (TypeError, ValueError, OSError) as error:
        raise UserError(f"{section}.init_args: cannot build {kind.__name__}: {error}") from error
