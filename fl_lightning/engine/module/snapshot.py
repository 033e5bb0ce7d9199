"""Remembers a module's plain attributes, however deeply they are nested, and puts them back."""

import enum
import operator
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from fl_lightning.engine.lightning_classes import EitherCallback

FRAMEWORKS = frozenset({"builtins", "abc", "typing", "torch", "torchmetrics", "lightning", "pytorch_lightning"})
"""Their classes hold nothing of the user's, and their objects, such as a Trainer or a writer, are not the module's."""
SERVICES = frozenset(
    {"logging", "threading", "queue", "asyncio", "concurrent", "multiprocessing", "socket", "_io", "tempfile"}
    | {"fl_lightning", "wandb", "mlflow", "tensorboardX", "tqdm", "rich"}
)
"""Their objects, such as a ledger, belong to the run, to other threads or to files, and must not be put back."""
BOOKKEEPING = frozenset(vars(nn.Module())) - {"_modules", "_parameters", "_buffers"} | {
    *("_trainer", "log", "_current_fx_name", "_metric_attributes", "_param_requires_grad_state", "_fabric"),
    *("_device", "_dtype", "sync_on_compute", "dist_sync_on_step"),
}
"""What torch and Lightning keep in a module. They are left as they are."""
NOT_STATE = (
    *(str, bytes, int, float, complex, type, enum.Enum, type(None)),
    *(
        types.FunctionType,
        types.MethodType,
        types.ModuleType,
        Dataset,
        DataLoader,
        torch.optim.Optimizer,
        EitherCallback,
    ),
)
PLAIN = (Tensor, np.ndarray, np.generic, bool, int, float, str, bytes, type(None))
MISSING = object()
Address = tuple[Any, ...]
"""The name of a sequence or an array, or that of a mapping or a class with a key."""


def same_values(first: Tensor, second: Tensor) -> bool:
    if (first.shape, first.dtype, first.layout) != (second.shape, second.dtype, second.layout):
        return False
    if first.layout != torch.strided or first.device != second.device:
        first, second = first.detach().to_dense(), second.to(first.device).to_dense()
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())


def is_plain(value: Any) -> bool:
    """Whether a checkpoint can hold it."""
    if type(value) is dict:
        return all(map(is_plain, value.items()))
    return all(map(is_plain, value)) if type(value) in (list, tuple, set) else isinstance(value, PLAIN)


@dataclass
class Changes:
    """What an `undo` found."""

    names: list[str] = field(default_factory=list)
    replaced: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    """For each entry that was assigned: the value that it had been given, and the one that it has again."""
    values: dict[Address, Any] = field(default_factory=dict)
    """What each changed place held, for `Snapshot.assign`."""
    _redo: list[Callable[[], object]] = field(default_factory=list)

    def note(self, name: str, redo: Callable[[], object], values: tuple[Any, Any] | None = None) -> None:
        self.names.append(name.lstrip("."))
        self._redo.append(redo)
        if values is not None:
            self.replaced[self.names[-1]] = values

    def redo(self) -> None:
        for step in self._redo:
            step()


class Snapshot:
    """Every container, tensor and array that a module's attributes and classes lead to.

    The values of its parameters and buffers are not in it, and neither is a submodule with `is_constant = True`.
    With `unset_buffers`, it holds which buffers are None or not registered yet.
    """

    def __init__(self, module: nn.Module, *, unset_buffers: bool = False) -> None:
        self._unset_buffers = unset_buffers
        self._mappings: list[tuple[str, dict, dict, frozenset]] = []
        self._sequences: list[tuple[str, Any, list]] = []
        self._arrays: list[tuple[str, Any, Any]] = []
        self._classes: list[tuple[type, dict[str, Any]]] = []
        self._seen = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
        self._walk("", module)

    def undo(self) -> Changes:
        """Puts everything back as it was."""
        changes = Changes()
        for name, mapping, saved, ignored in self._mappings:
            if len(mapping) != len(saved) or not all(map(operator.is_, mapping.values(), saved.values())):
                self._undo_mapping(name, mapping, saved, ignored, changes)
        for name, sequence, items in self._sequences:
            if len(sequence) != len(items) or not all(map(operator.is_, sequence, items)):
                changes.values[name,] = list(sequence)
                changes.note(name, partial(_refill, sequence, changes.values[name,]))
                _refill(sequence, items)
        for name, array, values in self._arrays:
            if not _same(array, values):
                changes.values[name,] = _copy(array)
                changes.note(name, partial(_overwrite, array, changes.values[name,]))
                _overwrite(array, values)
        for kind, attributes in self._classes:
            now = _class_attributes(kind)
            for key in (key for key in now | attributes if now.get(key, MISSING) is not attributes.get(key, MISSING)):
                changes.values[kind.__name__, key] = now.get(key, MISSING)
                changes.note(f"{kind.__name__}.{key}", partial(_set_on_class, kind, key, now.get(key, MISSING)))
                _set_on_class(kind, key, attributes.get(key, MISSING))
        return changes

    def assign(self, values: Mapping[Address, Any]) -> None:
        """Makes the changes that an `undo` found, also in another process or after a resume."""
        for (name, *key), value in values.items():
            if (setter := self._setters.get((name, len(key)))) is not None:
                setter(*key, value)

    def tensors(self) -> dict[str, Tensor]:
        """Those that are neither parameters nor buffers, by name."""
        return {name.lstrip("."): array for name, array, _ in self._arrays if isinstance(array, Tensor)}

    def extend_lists(self, values: Mapping[Address, Any]) -> None:
        """Where `values` has a list that has only grown, appends its new items."""
        for name, sequence, items in self._sequences:
            if isinstance(sequence, list):
                sequence.extend(values.get((name,), [])[len(items) :])

    @cached_property
    def _setters(self) -> dict[tuple[str, int], Callable[..., None]]:
        """By name, and by the number of keys that they take. A module's attributes go before its submodules."""
        return (
            {(name, 1): partial(_set_entry, mapping) for name, mapping, *_ in reversed(self._mappings)}
            | {(kind.__name__, 1): partial(_set_on_class, kind) for kind, _ in self._classes}
            | {(name, 0): partial(_refill, sequence) for name, sequence, _ in self._sequences}
            | {(name, 0): partial(_overwrite, array) for name, array, _ in self._arrays}
        )

    def _undo_mapping(self, name: str, mapping: dict, saved: dict, ignored: frozenset, changes: Changes) -> None:
        for key in [key for key in {**mapping, **saved} if key not in ignored]:
            now, before = (dict.get(source, key, MISSING) for source in (mapping, saved))
            if now is not before:
                changes.values[name, key] = now
                changes.note(f"{name}.{key}", partial(_set_entry, mapping, key, now), (now, before))
                _set_entry(mapping, key, before)

    def _walk(self, name: str, value: Any) -> None:
        if isinstance(value, NOT_STATE) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, nn.Module):
            self._walk_module(name, value)
        elif isinstance(value, Tensor | np.ndarray):
            self._arrays.append((name, value, _copy(value)))
        elif isinstance(value, dict):
            self._walk_mapping(name, value)
        elif isinstance(value, list | tuple | set | deque):
            if not isinstance(value, tuple):
                self._sequences.append((name, value, list(value)))
            for index, item in enumerate(value):
                self._walk(f"{name}.{index}", item)
        elif hasattr(value, "__dict__") and _package_of(type(value)) not in FRAMEWORKS | SERVICES:
            self._walk_mapping(name, vars(value))

    def _walk_module(self, name: str, module: nn.Module) -> None:
        if getattr(module, "is_constant", False) is True:
            return
        self._seen |= {id(module._modules), id(module._parameters), id(module._buffers)}
        self._walk_mapping(name, vars(module), BOOKKEEPING)
        if self._unset_buffers and isinstance(buffers := module._buffers, dict):
            in_use = frozenset(key for key, tensor in buffers.items() if tensor is not None)
            self._walk_mapping(f"{name}._buffers", buffers, in_use)
        # A scripted module keeps its submodules in a wrapper, to which nothing can be added.
        layers = module._modules
        self._walk_mapping(name, layers if isinstance(layers, dict) else dict(layers.items()))
        for kind in type(module).__mro__:
            if id(kind) not in self._seen and _package_of(kind) not in FRAMEWORKS:
                self._seen.add(id(kind))
                self._classes.append((kind, _class_attributes(kind)))
                for key, value in _class_attributes(kind).items():
                    self._walk(f"{kind.__name__}.{key}", value)

    def _walk_mapping(self, name: str, mapping: dict, ignored: frozenset = frozenset()) -> None:
        self._mappings.append((name, mapping, dict(mapping), ignored))
        for key, value in list(mapping.items()):
            if key not in ignored:
                self._walk(f"{name}.{key}", value)


@contextmanager
def unchanged(module: nn.Module, snapshot: Snapshot | None = None) -> Iterator[dict[Address, Any]]:
    """Nothing that happens inside to the module's attributes or modes lasts. The dict then holds what was undone."""
    snapshot, undone = snapshot or Snapshot(module, unset_buffers=True), dict[Address, Any]()
    modes = {layer: layer.training for layer in module.modules()}
    trained = {parameter: parameter.requires_grad for parameter in module.parameters()}
    try:
        yield undone
    finally:
        undone |= snapshot.undo().values
        for layer, training in modes.items():
            if layer.training != training:
                layer.training = training
        for parameter, is_trained in trained.items():
            parameter.requires_grad_(is_trained)


def watched_layers(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """All but those of a submodule with `is_constant = True`."""
    constant = [f"{name}." for name, layer in module.named_modules() if getattr(layer, "is_constant", False) is True]
    return ((name, layer) for name, layer in module.named_modules() if not f"{name}.".startswith(tuple(constant)))


def _package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _class_attributes(kind: type) -> dict[str, Any]:
    return {key: value for key, value in vars(kind).items() if not key.startswith(("__", "_abc"))}


def _set_on_class(kind: type, key: str, value: Any) -> None:
    if value is not MISSING:
        setattr(kind, key, value)
    elif key in vars(kind):
        delattr(kind, key)


def _set_entry(mapping: dict, key: Any, value: Any) -> None:
    if value is MISSING:
        mapping.pop(key, None)
    else:
        mapping[key] = value


def _refill(sequence: Any, items: list) -> None:
    sequence.clear()
    (sequence.update if isinstance(sequence, set) else sequence.extend)(items)


def _copy(array: Any) -> Any:
    return array.detach().clone() if isinstance(array, Tensor) else array.copy()


def _same(array: Any, saved: Any) -> bool:
    return same_values(array, saved) if isinstance(array, Tensor) else array.tobytes() == saved.tobytes()


def _overwrite(array: Any, values: Any) -> None:
    if isinstance(array, Tensor):
        array.data = values.to(array.device, copy=True)
    else:
        array[...] = values
