"""Under a privacy guarantee, nothing in a module may move but by the noisy step. The rest is undone or refused."""

import logging
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.modules.loss import _Loss
from torchmetrics import Metric, MetricCollection

from fl_lightning.engine.lightning_classes import has_own
from fl_lightning.engine.module.rehearsal import EPOCH_HOOKS, runs_blind
from fl_lightning.engine.module.snapshot import Changes, Snapshot, same_values, watched_layers
from fl_lightning.engine.module.spectral_norm import SETTLING_ITERATIONS, power_iteration, spectral_buffers
from fl_lightning.engine.module.stored_copies import digest_of, is_worth_storing, stored_copies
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
    digest: tuple | None = None
    """Of values that lie in a file, which are then read only if the tensor's bits have changed."""

    def changed(self) -> bool:
        now = self.held()
        if now is None or self.values is None:
            return now is not self.values
        if self.digest is not None and is_worth_storing(now) and digest_of(now) == self.digest:
            return False
        return not same_values(now, self.values)

    def accept(self) -> None:
        self.values, self.digest = self.current(), None

    def held(self) -> Tensor | None:
        """A scripted module's table of tensors has no `get`."""
        return self.owner[self.key] if self.key in self.owner else None  # noqa: SIM401

    def put(self, values: Tensor | None) -> None:
        device = None if (now := self.held()) is None else now.device
        self.owner[self.key] = values if self.tensor is None or values is None else self.tensor
        if self.tensor is not None and values is not None:
            self.tensor.data = values.to(device, copy=True)

    def current(self) -> Tensor | None:
        now = self.held()
        return None if now is None else now.detach().clone()


class ModuleGuard:
    """Watches a module from before it has seen any private data.

    Args:
        module: The module, as everyone may know it.
        may_unfreeze: Whether a parameter that is frozen now would get noise if it were trained later.
    """

    def __init__(self, module: nn.Module, *, may_unfreeze: bool = False) -> None:
        self.module, self.may_unfreeze = module, may_unfreeze
        self.watches_steps = False
        """Set by DP-SGD. A trained parameter may then move only in a step, and a buffer that changes is refused: it
        would have to be undone after every record, and the module could not be what its author meant."""
        self._attributes = self._first_attributes = Snapshot(module)
        self._told: set[str] = set()
        self._rehearsed: set[str] = set()
        self._first_trained = {id(parameter) for parameter in module.parameters() if parameter.requires_grad}
        self._spectral = {id(buffer) for buffer in spectral_buffers(module)}
        self._layers = list(watched_layers(module))
        parameters = {id(entry.tensor): entry for entry in self._register("_parameters") if entry.tensor is not None}
        self._parameters, self._buffers = list(parameters.values()), self._register("_buffers")
        self._copy_values()
        self._keys = [(_keys(layer._parameters), _keys(layer._buffers)) for _, layer in self._layers]
        self._modes = self._first_modes = [layer.training for _, layer in self._layers]
        self._first_spectral = [(entry, entry.values) for entry in self._buffers if id(entry.tensor) in self._spectral]
        self._first_weights = [entry.values for entry in self._parameters] if self._spectral else []

    def undo(self) -> Changes:
        """Puts attributes and buffers back. The result can redo them, for the module's own bookkeeping."""
        changes = self._attributes.undo()
        for (name, layer), (_, buffer_keys) in zip(self._layers, self._keys, strict=True):
            for key in _keys(layer._buffers) - buffer_keys if len(layer._buffers) != len(buffer_keys) else ():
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
        """As `undo`, but says which of the user's attributes it found changed, once for each."""
        changes = self.undo()
        if names := [name for name in changes.names if name not in self._told and self._matters(name, changes)]:
            self._told.update(names)
            log.warning(
                "%s changed during training and gets no noise, so the privacy guarantee undoes that: it reaches"
                " neither other records or clients nor the final model. That is harmless for what you only log. Work"
                " a schedule out from self.current_epoch or self.global_step, where it is used or in the module's"
                " on_train_epoch_start.",
                ", ".join(dict.fromkeys(names[:5])),
            )
        return changes

    def undo_buffers(self) -> None:
        """Puts back what a state dict holds beside the parameters, and leaves the module's bookkeeping alone."""
        self.advance_spectral_norms(SETTLING_ITERATIONS)
        for entry in self._buffers:
            if entry.changed():
                entry.put(entry.values)

    def check_parameters(self, *, trained_too: bool) -> None:
        """Refuses a frozen parameter that has changed or, if asked, any that has since `accept_weights`."""
        watched = [entry for entry in self._parameters if trained_too or not self._is_trained(entry.tensor)]
        changed = [entry for entry in watched if entry.changed()]
        for entry in changed:
            entry.put(entry.values)
        if changed:
            _refuse(changed[0].name)
        for (name, layer), (parameter_keys, _) in zip(self._layers, self._keys, strict=True):
            if added := _keys(layer._parameters) - parameter_keys:
                _refuse(f"{name}.{min(added)}".lstrip("."))

    def accept_weights(self) -> None:
        """The trained parameters hold what a noisy step or the server gave them."""
        for entry in self._parameters:
            if self._is_trained(entry.tensor):
                entry.accept()

    def rehearse(self, hook: str) -> None:
        """Keeps what one of the module's epoch hooks sets from the counters alone. Its real call is to follow."""
        if hook not in EPOCH_HOOKS or not has_own(self.module, hook):
            return
        bookkeeping, earlier, tensors = self.undo_and_tell(), self._attributes, self._state_tensors()
        accepted = runs_blind(self.module, hook) and self._state_tensors() == tensors
        rehearsed = Snapshot(self.module) if accepted else earlier
        changes = self.undo()
        if accepted:
            self._attributes = rehearsed
            self._rehearsed.update(changes.names)
        bookkeeping.redo()

    def explain(self, error: AttributeError) -> None:
        """Raises the cause, if a step missed an attribute because it was undone."""
        for name in (name for name in self._told if name.rpartition(".")[2] == error.name):
            raise UserError(
                f"{name} is made during training, where it could hold data without noise, so DP-SGD's gradients do not"
                " see it. Make it in __init__"
            ) from error

    def _state_tensors(self) -> int:
        """A loss's class weights are constants, and need no watching."""
        layers = (layer for layer in self.module.modules() if not isinstance(layer, _Loss))
        return sum(len(layer._parameters) + len(layer._buffers) for layer in layers)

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
                entry.accept()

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
            if (trained_too or not self._is_trained(entry.tensor)) and entry.changed():
                entry.put(entry.values)
        self._modes, self._attributes = self._first_modes, self._first_attributes
        self.undo()
        for parameter in () if self.may_unfreeze else self.module.parameters():
            parameter.requires_grad_(id(parameter) in self._first_trained)

    def _register(self, kind: str) -> list[_Registered]:
        entries = []
        for name, layer in self._layers:
            for key, tensor in getattr(layer, kind).items():
                counter = tensor is not None and not tensor.ndim and not tensor.is_floating_point()
                harmless = (
                    counter or key in vars(layer).get("_non_persistent_buffers_set", ()) or id(tensor) in self._spectral
                )
                entry = _Registered(f"{name}.{key}".lstrip("."), getattr(layer, kind), key, tensor, None, harmless)
                entries.append(entry)
        return entries

    def _copy_values(self) -> None:
        """A copy of a frozen language model would double its memory, so large frozen weights go to a file."""
        frozen = [entry for entry in self._parameters if not self._is_trained(entry.tensor)]
        large = [
            (entry, entry.tensor) for entry in frozen if entry.tensor is not None and is_worth_storing(entry.tensor)
        ]
        for (entry, tensor), values in zip(large, stored_copies([tensor for _, tensor in large]), strict=True):
            entry.values, entry.digest = values, digest_of(tensor)
        for entry in (*self._parameters, *self._buffers):
            if entry.digest is None:
                entry.accept()

    def _is_trained(self, tensor: Tensor | None) -> bool:
        if self.may_unfreeze:
            return tensor is not None and tensor.requires_grad
        return id(tensor) in self._first_trained

    def _matters(self, name: str, changes: Changes) -> bool:
        """Not so for metrics, for what torch's layers derive from their weights, or for what a rehearsal set too."""
        owners = [layer for prefix, layer in self._layers if name.startswith(f"{prefix}.") or not prefix]
        if any(isinstance(layer, Metric | MetricCollection) for layer in owners):
            return False
        given, restored = changes.replaced.get(name, (None, None))
        if type(owners[-1]).__module__.startswith("torch.") and (isinstance(given, Tensor) or "._" in name):
            return False
        return name not in self._rehearsed or _differ(given, restored)


def _keys(tensors: Any) -> set[str]:
    return {key for key, _ in tensors.items()}


def _differ(first: Any, second: Any) -> bool:
    """Numbers, texts and tensors by value. Two other objects of one class are taken to be alike."""
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return not same_values(first, second)
    return first != second if isinstance(first, int | float | str) else type(first) is not type(second)


def _refuse(name: str) -> NoReturn:
    raise UserError(
        f"{name} changed during training outside the noisy step, and would carry data past the privacy guarantee; keep"
        " it constant, or train it by gradient from the start (torch.nn.utils.parametrize can hold a constraint)"
    )
