"""Reads every form that `configure_optimizers` can return, and steps its schedulers."""

import copy
import functools
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from fl_lightning.engine.lightning_classes import has_own
from fl_lightning.engine.module.stand_in import StandInTrainer
from fl_lightning.errors import UserError

log = logging.getLogger(__name__)

LR_FACTOR = "lr_factor/"
"""Before a parameter group's number, it names what the server announces for a scheduler that watches validation."""


def configured_optimizer(module: LightningModule) -> tuple[Optimizer, list[LRSchedulerConfig]]:
    name = type(module).__name__
    if not module.automatic_optimization:
        raise UserError(f"{name} uses manual optimization, which is not supported; return the loss from training_step")
    optimizers, schedulers = optimizers_in(module.configure_optimizers())
    if len(optimizers) != 1:
        raise UserError(f"{name}.configure_optimizers gives {len(optimizers)} optimizers; exactly one is supported")
    return optimizers[0], schedulers


class FreshOptimizers:
    """A module may return one stored optimizer every time, whose momentum would then pass from client to client."""

    def __init__(self) -> None:
        self._first: Optimizer | None = None
        self._restore: Callable[[], None] = lambda: None

    def restorer(self, optimizer: Optimizer, schedulers: list[LRSchedulerConfig]) -> Callable[[], None]:
        """What to call when the turn is over. Only the first turn's optimizer can come back, so only it is copied."""
        if self._first is None:
            self._first, self._restore = optimizer, _restorer_of(optimizer, [config.scheduler for config in schedulers])
        return self._restore if optimizer is self._first else lambda: None


def _restorer_of(optimizer: Optimizer, schedulers: list[Any]) -> Callable[[], None]:
    owners = [optimizer, *schedulers]
    states = copy.deepcopy([owner.state_dict() for owner in owners])
    groups = [list(group["params"]) for group in optimizer.param_groups]

    def restore() -> None:
        optimizer.param_groups[:] = [{"params": list(parameters)} for parameters in groups]
        for owner, state in zip(owners, copy.deepcopy(states), strict=True):
            owner.load_state_dict(state)

    return restore


def step_schedulers(module: LightningModule, trainer: StandInTrainer, interval: str, count: int) -> None:
    """After the `count`-th step or epoch."""
    for place, config in enumerate(trainer.lr_scheduler_configs):
        if config.interval != interval or count % config.frequency:
            continue
        if not config.reduce_on_plateau:
            module.lr_scheduler_step(config.scheduler, None)
        elif (watched := trainer.means().get(str(config.monitor))) is not None:
            module.lr_scheduler_step(config.scheduler, watched)
            trainer.watched.setdefault(place, []).append(watched)
        elif config.strict and not has_own(module, "validation_step"):
            raise UserError(f"the scheduler monitors '{config.monitor}', which training_step does not log")
        elif config.strict and f"{LR_FACTOR}0" not in trainer.announced:
            _tell_of_idle_scheduler(config.monitor)


@functools.cache
def _tell_of_idle_scheduler(monitor: str) -> None:
    log.warning(
        "The scheduler monitors '%s', but the learning rate stays as it is: no validation of the global model logs"
        " that, or a guarantee covers the validation examples or the data behind model.local. Schedule it by epochs, or"
        " hold out public examples and say so with data.public=held_out.",
        monitor,
    )


def fast_forward(module: LightningModule, trainer: StandInTrainer) -> None:
    """Takes new schedulers to where the earlier rounds have left them."""
    for place, config in enumerate(trainer.lr_scheduler_configs):
        elapsed = trainer.global_step if config.interval == "step" else trainer.current_epoch
        values = trainer.watched.get(place, []) if config.reduce_on_plateau else [None] * (elapsed // config.frequency)
        with warnings.catch_warnings(action="ignore"):
            for value in values:
                module.lr_scheduler_step(config.scheduler, value)
    for place, group in enumerate(trainer.optimizers[0].param_groups if trainer.announced else ()):
        if (factor := trainer.announced.get(f"{LR_FACTOR}{place}")) is not None:
            group["lr"] = group["lr"] * factor


def lr_factors(module: LightningModule, validated: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """What the schedulers that watch validation make of each learning rate, after rounds with these metrics.

    Sites run no validation, so the server steps a copy for them. It is empty where there is nothing to step by.
    """
    optimizer, schedulers = configured_optimizer(module)
    restore = _restorer_of(optimizer, [config.scheduler for config in schedulers])
    before, is_followed = [float(group["lr"]) for group in optimizer.param_groups], not validated
    for config in (config for config in schedulers if config.reduce_on_plateau):
        values = _validation_figures(str(config.monitor), validated)
        every = config.frequency if config.interval == "epoch" else 1
        for value in values[every - 1 :: every]:
            module.lr_scheduler_step(config.scheduler, value)
        is_followed |= bool(values)
    after = [float(group["lr"]) for group in optimizer.param_groups]
    restore()
    factors = [now / first if first else 1.0 for first, now in zip(before, after, strict=True)]
    return {f"{LR_FACTOR}{place}": factor for place, factor in enumerate(factors) if is_followed}


def _validation_figures(monitor: str, rounds: Sequence[Mapping[str, Any]]) -> list[float]:
    """There are none of what training logs, which each site follows itself."""
    if any(f"train/{monitor.removeprefix('train/')}" in row for row in rounds):
        return []
    # A name that the test step logs too is the test's.
    figures = (row.get(f"global/val_{monitor}", row.get(f"global/{monitor}")) for row in rounds)
    return [figure for figure in figures if figure is not None]


def optimizers_in(value: Any, monitor: str | None = None) -> tuple[list[Optimizer], list[LRSchedulerConfig]]:
    """The optimizers and the schedulers in what `configure_optimizers` returned."""
    if value is None:
        return [], []
    if isinstance(value, Optimizer):
        return [value], []
    if isinstance(value, Mapping) and "optimizer" in value:
        return optimizers_in([value["optimizer"], value.get("lr_scheduler")], value.get("monitor"))
    if isinstance(value, list | tuple):
        parts = [optimizers_in(item, monitor) for item in value]
        return [found for part in parts for found in part[0]], [found for part in parts for found in part[1]]
    options: dict[str, Any] = dict(value) if isinstance(value, Mapping) else {"scheduler": value}
    if not hasattr(options.get("scheduler"), "optimizer"):
        raise UserError(f"configure_optimizers returned {value!r}, which is neither an optimizer nor a scheduler")
    known = {name: option for name, option in options.items() if name in LRSchedulerConfig.__dataclass_fields__}
    config = LRSchedulerConfig(**{"monitor": monitor, **known})
    config.reduce_on_plateau = config.reduce_on_plateau or isinstance(config.scheduler, ReduceLROnPlateau)
    return [], [config]
