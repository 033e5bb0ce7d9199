"""Keeps the import paths and names of earlier releases working. This is the one table of what has moved."""

import functools
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

MOVED: dict[str, tuple[str, ...]] = {
    "app.assembly": ("app.run.assembly",),
    "app.audit": ("app.audit.command",),
    "app.audit_plan": ("app.audit.plan", "app.released"),
    "app.audit_verdicts": ("app.audit.verdicts", "app.audit.gates", "app.released"),
    "app.comparison": ("app.reports.comparison", "app.released"),
    "app.config_files": ("app.config.files",),
    "app.folder_reporter": ("app.reporters.folder",),
    "app.imports": ("app.config.imports",),
    "app.inputs": ("app.studies.inputs",),
    "app.papers": ("app.studies.papers",),
    "app.plots": ("app.reports.plots",),
    "app.report": ("app.reports.page", "app.released"),
    "app.reproduce": ("app.studies.reproduce",),
    "app.run_folder": ("app.run.folder",),
    "app.schema": ("app.config.schema",),
    "app.summary": ("app.run.summary",),
    "app.sweep": ("app.studies.sweep",),
    "app.sweep_space": ("app.studies.sweep_space",),
    "app.tables": ("app.reports.tables",),
    "app.terminal": ("app.reporters.terminal",),
    "app.train": ("app.run.train",),
    "app.trials": ("app.studies.trials",),
    "app.wandb_reporter": ("app.reporters.weights_and_biases",),
    "callbacks.attacks.gradient_inversion": ("callbacks.attacks.inversion.attack",),
    "callbacks.attacks.gradient_matching": ("callbacks.attacks.inversion.gradient_matching",),
    "callbacks.attacks.imprint": ("callbacks.attacks.imprint.attack",),
    "callbacks.attacks.imprint_attackers": ("callbacks.attacks.imprint.attackers",),
    "callbacks.attacks.imprint_layers": ("callbacks.attacks.imprint.layers",),
    "callbacks.attacks.soft_gates": ("callbacks.attacks.inversion.soft_gates",),
    "callbacks.defenses.dp_sgd": ("callbacks.defenses.dp_sgd.callback",),
    "callbacks.defenses.layerwise": ("callbacks.defenses.dp_sgd.layerwise",),
    "callbacks.defenses.sample_gradients": (
        "callbacks.defenses.dp_sgd.sample_gradients",
        "callbacks.defenses.dp_sgd.clipping",
    ),
    "engine.aggregation": ("engine.round.server_optimizer", "Aggregator=engine.round.server_optimizer:ServerOptimizer"),
    "engine.batches": ("engine.data.batches",),
    "engine.bridge": ("engine.bridge.trainer_bridge",),
    "engine.callback": ("engine.api.callback",),
    "engine.commit": ("engine.round.commit", "engine.round.outcome"),
    "engine.composition": ("engine.round.composition",),
    "engine.constants": ("engine.local.guard",),
    "engine.contract": ("engine.api.contract",),
    "engine.conv_pool": ("engine.local.stacked.conv_pool",),
    "engine.data": ("engine.data.samples", "engine.data.federated"),
    "engine.inbox": ("engine.round.aggregation", "Inbox=engine.round.aggregation:Aggregator"),
    "engine.injection": ("engine.local.injection",),
    "engine.layout": ("engine.api.layout",),
    "engine.loaders": ("engine.data.loaders", "engine.data.federated"),
    "engine.messages": ("engine.api.messages",),
    "engine.optimizers": ("engine.local.optimizers",),
    "engine.poisson_loader": ("engine.bridge.poisson_loader",),
    "engine.preparation": ("engine.local.preparation",),
    "engine.reporting": ("engine.api.reporting",),
    "engine.rounds": ("engine.round.runner", "engine.api.round_result"),
    "engine.sampling": ("engine.data.sampling",),
    "engine.scoring": ("engine.api.scoring",),
    "engine.sequential": ("engine.local.sequential",),
    "engine.setup": ("engine.api.setup",),
    "engine.stack": ("engine.local.stacked.stack",),
    "engine.stacked": ("engine.local.stacked.trainer", "engine.local.stacked.scheduling", "engine.local.choice"),
    "engine.stacked_layers": ("engine.local.stacked.layers",),
    "engine.stand_in": ("engine.local.stand_in",),
    "engine.streams": ("engine.api.streams",),
    "engine.trainer_checks": ("engine.bridge.checks",),
    "engine.trainer_client": ("engine.bridge.client",),
    "engine.trainer_data": ("engine.bridge.data",),
    "engine.trainer_logging": ("engine.bridge.loggers",),
    "engine.views": ("engine.api.views",),
}
"""Each released module, and where its names are now: a module, or `OldName=module:NewName` for one that was renamed."""

PACKAGE = "fl_lightning."
T = TypeVar("T", bound=type)


def moved_names(released_module: str) -> Callable[[str], Any]:
    """A module-level `__getattr__` that finds each of a released module's names in its new home."""
    entries = MOVED[released_module.removeprefix(PACKAGE)]
    renamed = dict(entry.split("=") for entry in entries if "=" in entry)
    homes = [entry for entry in entries if "=" not in entry]

    def lookup(name: str) -> Any:
        if name in renamed:
            home, new_name = renamed[name].split(":")
            return getattr(_imported(home), new_name)
        if name == "__all__":
            return [*renamed, *(key for home in homes for key in vars(_imported(home)) if not key.startswith("_"))]
        if not name.startswith("__") and not _is_submodule(released_module, name):
            for module in map(_imported, homes):
                if hasattr(module, name):
                    return getattr(module, name)
        raise AttributeError(f"module {released_module!r} has no attribute {name!r}")

    return lookup


def renamed_fields(**new_names: str) -> Callable[[T], T]:
    """Lets a dataclass's fields be read, written and passed by their released names, given as `old="new"`."""

    def decorate(cls: Any) -> Any:
        for old, new in new_names.items():
            setattr(cls, old, _alias(new))
        initialize = cls.__init__

        @functools.wraps(initialize)
        def accept_old_names(self: Any, **fields: Any) -> None:
            initialize(self, **{new_names.get(name, name): value for name, value in _old_last(fields, new_names)})

        cls.__init__ = accept_old_names
        return cls

    return decorate


def _old_last(fields: dict[str, Any], new_names: dict[str, str]) -> list[tuple[str, Any]]:
    """`dataclasses.replace` passes every new name beside the old one that its caller gave, which must win."""
    return sorted(fields.items(), key=lambda field: field[0] in new_names)


def _alias(name: str) -> property:
    return property(lambda self: getattr(self, name), lambda self, value: setattr(self, name, value))


def _imported(module: str) -> ModuleType:
    return importlib.import_module(PACKAGE + module)


def _is_submodule(package: str, name: str) -> bool:
    """`from package import submodule` asks for the attribute first, and must not set off other imports."""
    return hasattr(sys.modules[package], "__path__") and importlib.util.find_spec(f"{package}.{name}") is not None


class ReleasedModules(MetaPathFinder, Loader):
    """Imports a released module that no longer has a file. It is asked only after Python's own finders."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name.startswith(PACKAGE) and name.removeprefix(PACKAGE) in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = moved_names(module.__name__)
