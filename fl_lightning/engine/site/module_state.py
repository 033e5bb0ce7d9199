"""Sites in one process share one module. This gives each its own attributes, so that none sees another's."""

import logging
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchmetrics import Metric, MetricCollection

from fl_lightning.engine.api.layout import FlatModel
from fl_lightning.engine.api.streams import Streams
from fl_lightning.engine.api.views import Turn
from fl_lightning.engine.lightning_classes import has_own
from fl_lightning.engine.module.rehearsal import runs_blind
from fl_lightning.engine.module.snapshot import (
    PLAIN,
    Address,
    Snapshot,
    is_plain,
    same_values,
    unchanged,
    watched_layers,
)
from fl_lightning.errors import UserError

log = logging.getLogger(__name__)

STATE_KEY = ".module"
"""Its place in a site's state, beside the callbacks' keys."""
SWITCHES_KEY = ".switches"
WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class ModuleState:
    """Each site starts a round from what the module holds then, but for the attributes that it has changed itself."""

    def __init__(self, model: FlatModel) -> None:
        self.module, shared = model.module, dict(model.layout.buffers)
        self._frozen = {name: tensor for name, tensor in frozen_parameters(self.module).items() if name not in shared}
        self._derived = tuple(f"{name}." for name, layer in self.module.named_modules() if _derives_its_state(layer))
        self._told: set[Address] = set()
        self._streams: Streams | None = None
        self._shadows = _shadows_of_weights(model)

    @contextmanager
    def of_site(self, turn: Turn) -> Iterator[None]:
        """Inside, the module has the attributes of this site's last turn. Afterwards it is as it was."""
        if turn.streams != self._streams:
            self._streams, self._checksums = turn.streams, checksums(self._frozen)
            self._snapshot = Snapshot(self.module, unset_buffers=True)
        with unchanged(self.module, self._snapshot) as changed:
            self._snapshot.assign(turn.states.pop(STATE_KEY, {}))
            yield
        self._check_frozen(turn)
        own = {address: value for address, value in changed.items() if self._is_state(address, value)}
        # A flag that outlived the object that it stands for would break the next turn, so it is all or nothing.
        if own and is_plain(own):
            turn.states[STATE_KEY] = apply_to_collection(own, Tensor, Tensor.detach)
        self._tell(own)

    def follow(self, weights: Mapping[str, Tensor], states: Mapping[int, Mapping[str, Any]]) -> None:
        """Sites may keep a moving average in plain tensors. The global model's has no past, and equals its weights."""
        kept = (own.get(STATE_KEY, ()) for own in states.values() if self._shadows)
        changed = tuple({f"{_name_of(address)}." for addresses in kept for address in addresses})
        for name, (shadow, parameter) in self._shadows.items():
            if f"{name}.".startswith(changed):
                shadow.data.copy_(weights[parameter])

    def collect_logs(self, states: Mapping[int, Mapping[str, Any]]) -> None:
        """After the last round: a list to which the sites appended, such as of their losses, gets all their items."""
        if kept := [states[client][STATE_KEY] for client in sorted(states) if STATE_KEY in states[client]]:
            snapshot = Snapshot(self.module)
            for values in kept:
                snapshot.extend_lists(values)

    def _is_state(self, address: Address, value: Any) -> bool:
        return not isinstance(value, Optimizer | LRScheduler) and not _name_of(address).startswith(self._derived)

    def _check_frozen(self, turn: Turn) -> None:
        for name in (name for name, now in checksums(self._frozen).items() if now != self._checksums[name]):
            raise UserError(
                f"{name} is frozen and kept still in a trial, so it is not sent, but client {turn.client}"
                f" changed it in round {turn.streams.round}. Give it requires_grad=True from the start, if need be with"
                " a learning rate of 0, or make it a buffer"
            )

    def _tell(self, changed: Mapping[Address, Any]) -> None:
        if new := [name for name, value in changed.items() if name not in self._told and not isinstance(value, list)]:
            self._told.update(new)
            log.warning(
                "Training changes %s, which is neither a parameter nor a buffer. %s, and the global model does not"
                " get it. To have it averaged, register it as a buffer of floats.",
                ", ".join(map(_name_of, new[:5])),
                "Each client keeps its own" if is_plain(changed) else "It starts anew in each turn",
            )


class Switches:
    """What a site sets once and relies on later: frozen parameters, layers' modes, and buffers that are not sent."""

    def __init__(self, model: FlatModel) -> None:
        layers = dict(model.module.named_modules())
        self._owners: dict[Address, Any] = {(name, "training"): layer for name, layer in layers.items()}
        self._owners |= {(name, "requires_grad"): tensor for name, tensor in model.module.named_parameters()}
        for name in model.unsent_buffers:
            owner, _, key = name.rpartition(".")
            if not _derives_its_state(layers[owner]):
                self._owners[owner, key] = layers[owner]

    @contextmanager
    def of_site(self, turn: Turn) -> Iterator[None]:
        """Inside, they are as this site left them. A load of weights resets the buffers, and `unchanged` the rest."""
        kept = turn.states.get(SWITCHES_KEY, {})
        for address, value in kept.items():
            setattr(self._owners[address], address[1], _copied(value))
        before = self._read()
        yield
        if own := kept | {address: now for address, now in self._read().items() if _differ(now, before[address])}:
            turn.states[SWITCHES_KEY] = own

    def _read(self) -> dict[Address, Any]:
        return {address: _copied(getattr(owner, address[1])) for address, owner in self._owners.items()}


def add_attributes_of_hooks(module: LightningModule) -> None:
    """Gives the module what its first hooks make without any data, such as `self.losses = []`. It needs a trainer.

    No site's turn leaves them behind, and the steps that score or attack the module would miss them.
    """
    for hook in (hook for hook in ("on_train_start", "on_train_epoch_start") if has_own(module, hook)):
        with unchanged(module):
            made = dict(vars(module)) if runs_blind(module, hook) else {}
        new = {name: value for name, value in made.items() if name not in vars(module)}
        if all(isinstance(value, (*PLAIN, list, tuple, set, dict, deque)) for value in new.values()):
            vars(module).update(new)


def _shadows_of_weights(model: FlatModel) -> dict[str, tuple[Tensor, str]]:
    """The plain tensors that begin as copies of trained parameters, each with its parameter's name."""
    parameters = {name: model.module.get_parameter(name) for name, _ in model.layout.parameters}
    shadows, uses = {}, dict.fromkeys(parameters, 0)
    for name, tensor in Snapshot(model.module).tensors().items():
        if equal := [own for own, parameter in parameters.items() if same_values(parameter, tensor)]:
            # Equal parameters, such as biases of zero, are taken in turn.
            original = min(equal, key=uses.__getitem__)
            shadows[name], uses[original] = (tensor, original), uses[original] + 1
    return shadows


def frozen_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    watched = {parameter for _, layer in watched_layers(module) for parameter in layer.parameters(recurse=False)}
    named = ((name, tensor) for name, tensor in module.named_parameters() if tensor in watched)
    return {name: tensor for name, tensor in named if tensor.is_floating_point() and not tensor.requires_grad}


def checksums(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Of their bits. A copy of a frozen language model, to compare with, would double its memory."""
    words = {name: tensor.detach().reshape(-1).view(WORDS[tensor.element_size()]) for name, tensor in tensors.items()}
    return {name: int(own.sum(dtype=own.dtype)) for name, own in words.items()}


def _derives_its_state(layer: nn.Module) -> bool:
    """Metrics start anew in each turn, and what torch's own layers assign follows from their weights."""
    is_leaf_of_torch = type(layer).__module__.startswith("torch.") and not layer._modules
    return is_leaf_of_torch or isinstance(layer, Metric | MetricCollection)


def _copied(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value


def _differ(first: Any, second: Any) -> bool:
    are_tensors = isinstance(first, Tensor) and isinstance(second, Tensor)
    return not same_values(first, second) if are_tensors else first is not second


def _name_of(address: Address) -> str:
    return ".".join(map(str, address)).lstrip(".")
