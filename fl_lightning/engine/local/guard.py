"""Under a privacy guarantee, nothing in a module may move but by the noisy step. The rest is undone or refused."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from fl_lightning.engine.local.snapshot import Changes, Snapshot, same_values
from fl_lightning.engine.local.spectral_norm import SETTLING_ITERATIONS, power_iteration, spectral_buffers
from fl_lightning.errors import UserError

log = logging.getLogger(__name__)


@dataclass
class _Registered:
    """One parameter or buffer, and the values that it may have."""

    name: str
    owner: dict[str, Any]
    key: str
    tensor: Tensor | None
    values: Tensor | None
    harmless: bool = False
    """A counter, a cache or a power iteration: changing it back changes no model that anyone stores."""

    def changed(self) -> bool:
        now = self.owner.get(self.key)
        if now is None or self.values is None:
            return now is not self.values
        return not same_values(now, self.values)

    def put(self, values: Tensor | None) -> None:
        self.owner[self.key] = values if self.tensor is None or values is None else self.tensor
        if self.tensor is not None and values is not None:
            self.tensor.data = values.clone()

    def current(self) -> Tensor | None:
        now = self.owner.get(self.key)
        return None if now is None else now.detach().clone()


class ModuleGuard:
    """Watches a module from before it has seen any private data.

    Args:
        module: The module, as everyone may know it.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.watches_steps = False
        """Set by DP-SGD. A trained parameter may then move only in a step, and a buffer that changes is refused: it
        would have to be undone after every record, and the module could not be what its author meant."""
        self._attributes, self._told = Snapshot(module), False
        self._spectral = {id(buffer) for buffer in spectral_buffers(module)}
        self._layers = list(_watched_layers(module))
        parameters = {id(entry.tensor): entry for entry in self._register("_parameters") if entry.tensor is not None}
        self._parameters, self._buffers = list(parameters.values()), self._register("_buffers")
        self._keys = [(set(layer._parameters), set(layer._buffers)) for _, layer in self._layers]
        self._modes = self._first_modes = [layer.training for _, layer in self._layers]
        self._first_spectral = [(entry, entry.values) for entry in self._buffers if id(entry.tensor) in self._spectral]
        self._first_weights = [entry.values for entry in self._parameters] if self._spectral else []

    def undo(self) -> Changes:
        """Puts attributes and buffers back. The result can redo them, for the module's own bookkeeping."""
        changes = self._attributes.undo()
        for (name, layer), (_, buffer_keys) in zip(self._layers, self._keys, strict=True):
            for key in layer._buffers.keys() - buffer_keys if len(layer._buffers) != len(buffer_keys) else ():
                changes.note(f"{name}.{key}", partial(layer._buffers.__setitem__, key, layer._buffers.pop(key)))
        for (name, layer), training in zip(self._layers, self._modes, strict=True):
            if layer.training != training:
                changes.note(f"{name}.training", partial(setattr, layer, "training", layer.training))
                layer.training = training
        refused = None
        for entry in self._buffers:
            if entry.changed():
                refused = refused or (entry.name if self.watches_steps and not entry.harmless else None)
                if id(entry.tensor) not in self._spectral:
                    changes.note(entry.name, partial(entry.put, entry.current()))
                entry.put(entry.values)
        if refused:
            _refuse(refused)
        return changes

    def undo_and_tell(self) -> Changes:
        """As `undo`, but says once which of the user's attributes it found changed."""
        changes = self.undo()
        if not self._told and (names := [name for name in changes.names if self._is_users(name)]):
            self._told = True
            log.warning(
                "%s changed during training and gets no noise, so the privacy guarantee undoes that: it reaches"
                " neither other records or clients nor the final model. That is harmless for what you only log. Work"
                " a schedule out from self.current_epoch or self.global_step where it is used.",
                ", ".join(dict.fromkeys(names[:5])),
            )
        return changes

    def undo_buffers(self) -> None:
        """Puts back what a state dict holds beside the parameters, and leaves the module's bookkeeping alone."""
        if not self.watches_steps:
            self.advance_spectral_norms(SETTLING_ITERATIONS)
        for entry in self._buffers:
            if entry.changed():
                entry.put(entry.values)

    def check_parameters(self, *, trained_too: bool) -> None:
        """Refuses a frozen parameter that has changed or, if asked, any that has since `accept_weights`."""
        watched = [entry for entry in self._parameters if trained_too or not _is_trained(entry.tensor)]
        changed = [entry for entry in watched if entry.changed()]
        for entry in changed:
            entry.put(entry.values)
        if changed:
            _refuse(changed[0].name)
        for (name, layer), (parameter_keys, _) in zip(self._layers, self._keys, strict=True):
            if added := layer._parameters.keys() - parameter_keys:
                _refuse(f"{name}.{min(added)}".lstrip("."))

    def accept_weights(self) -> None:
        """The trained parameters hold what a noisy step or the server gave them."""
        for entry in self._parameters:
            if _is_trained(entry.tensor):
                entry.values = entry.current()

    def accept_modes(self) -> None:
        """Keeps which layers are in training mode, as hooks may set them before an epoch."""
        self._modes = [layer.training for _, layer in self._layers]

    def accept_step(self) -> None:
        """Keeps all that an optimizer step did, which must have begun with `undo` and seen only noisy gradients."""
        self.accept_weights()
        if (changes := self._attributes.undo()).names:
            changes.redo()
            self._attributes = Snapshot(self.module)

    def advance_spectral_norms(self, times: int = 1) -> None:
        """Takes the power iterations that the forward passes would have, from the weights alone."""
        if self._spectral:
            for entry, _ in self._first_spectral:
                entry.put(entry.values)
            power_iteration(self.module, times)
            for entry, _ in self._first_spectral:
                entry.values = entry.current()

    def start_from_weights(self) -> None:
        """Follows the loading of global weights: all else is as at first, or what those weights make it."""
        self.accept_weights()
        if self._spectral:
            for entry, first in self._first_spectral:
                entry.values = first
            pairs = zip(self._parameters, self._first_weights, strict=True)
            moved = any(entry.values is not first and not torch.equal(entry.values, first) for entry, first in pairs)  # type: ignore[arg-type]
            self.advance_spectral_norms(SETTLING_ITERATIONS if moved else 0)

    def reset(self, *, trained_too: bool = False) -> None:
        """Undoes everything without a word, after a pass that was no training."""
        for entry in (*self._buffers, *self._parameters):
            if (trained_too or not _is_trained(entry.tensor)) and entry.changed():
                entry.put(entry.values)
        self._modes = self._first_modes
        self.undo()

    def _register(self, kind: str) -> list[_Registered]:
        entries = []
        for name, layer in self._layers:
            for key, tensor in getattr(layer, kind).items():
                counter = tensor is not None and not tensor.ndim and not tensor.is_floating_point()
                harmless = counter or key in layer._non_persistent_buffers_set or id(tensor) in self._spectral
                entry = _Registered(f"{name}.{key}".lstrip("."), getattr(layer, kind), key, tensor, None, harmless)
                entry.values = entry.current()
                entries.append(entry)
        return entries

    def _is_users(self, name: str) -> bool:
        """Metrics are meant for logging, and torch's own layers keep only what they derive from their weights."""
        owners = [(prefix, layer) for prefix, layer in self._layers if name.startswith(f"{prefix}.") or not prefix]
        in_metric = any(isinstance(layer, Metric) for _, layer in owners)
        return (
            not in_metric
            and not name.endswith("training")
            and not type(owners[-1][1]).__module__.startswith(("torch.", "torchmetrics."))
        )


def _watched_layers(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    constant = [f"{name}." for name, layer in module.named_modules() if getattr(layer, "is_constant", False) is True]
    return ((name, layer) for name, layer in module.named_modules() if not f"{name}.".startswith(tuple(constant)))


def _is_trained(tensor: Tensor | None) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.requires_grad


def _refuse(name: str) -> NoReturn:
    raise UserError(
        f"{name} changed during training without a gradient, so it gets no noise and would carry data past the privacy"
        " guarantee; keep it constant, or train it by gradient (torch.nn.utils.parametrize can hold a constraint)"
    )


class Constants:
    """The released form of the guard: `check` refuses a frozen parameter or, if asked, a buffer that has changed."""

    def __init__(self, module: nn.Module, *, with_buffers: bool = False) -> None:
        self._guard = ModuleGuard(module)
        self._guard.watches_steps = with_buffers

    def check(self) -> None:
        self._guard.check_parameters(trained_too=False)
        if self._guard.watches_steps:
            self._guard.undo().redo()
