"""Local training of any LightningModule, one client at a time."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from lightning.fabric.plugins import Precision
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import Precision as TrainerPrecision
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import Tensor

from fl_lightning.engine.api.contract import Capability
from fl_lightning.engine.api.layout import FlatModel, flatten
from fl_lightning.engine.api.views import Turn
from fl_lightning.engine.data.batches import placed
from fl_lightning.engine.local.guard import Constants
from fl_lightning.engine.local.injection import Injected
from fl_lightning.engine.local.optimizers import configured_optimizer
from fl_lightning.engine.local.stand_in import StandInTrainer, call_step, loss_of
from fl_lightning.engine.round.composition import Composition
from fl_lightning.errors import UserError

TRAINING_HOOKS = (
    "on_train_start",
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
    "on_train_epoch_end",
    "on_train_end",
)
LOSS_SCALE = 2.0**10
"""Under fp16 each client starts its own scaler. torch's 2^16 would spend a short turn's steps on backing off."""


class LocalTrainer(Protocol):
    at_once: int
    """The groups that one call of `train` may be given."""

    def groups(self, cohort: Sequence[int]) -> list[list[int]]:
        """The clients that are trained together. It must not depend on the number of processes."""

    def train(self, groups: Sequence[Sequence[Turn]], callbacks: Composition) -> None:
        """Sets `trained` and `logged` on each turn."""


class SequentialTrainer:
    """Runs the module's own `training_step`, optimizer, schedulers and hooks. Each turn starts a new optimizer."""

    at_once = 1

    def __init__(self, model: FlatModel, module: LightningModule, precision: Precision | TrainerPrecision) -> None:
        self.model = model
        self.module = module
        self.precision = precision
        self.constants: Constants | None = None

    def groups(self, cohort: Sequence[int]) -> list[list[int]]:
        return [[client] for client in cohort]

    def train(self, groups: Sequence[Sequence[Turn]], callbacks: Composition) -> None:
        for turn in itertools.chain.from_iterable(groups):
            turn.streams.seed_globals("training", turn.client, self.model.device)
            self.model.load(turn.delivery.weights)
            front = turn.delivery.injected_module
            module = self.module if front is None else Injected(front, self.module)
            if self.constants is None and callbacks.needs(Capability.NO_BUFFERS):
                self.constants = Constants(self.module)
            _Fit(self, module, turn, callbacks).run()
            if self.constants is not None:
                self.constants.check()
            injected = [each for each in front.parameters() if each.requires_grad] if front is not None else []
            turn.trained = flatten([*injected, self.model.read()]) if injected else self.model.read()


class _Fit:
    """One client's turn, with Lightning's hooks in Lightning's order."""

    def __init__(self, owner: SequentialTrainer, module: LightningModule, turn: Turn, callbacks: Composition) -> None:
        self.module, self.host, self.model = module, owner.module, owner.model
        self.turn, self.callbacks, self.autocast = turn, callbacks, owner.precision.forward_context
        scales = getattr(owner.precision, "scaler", None) is not None
        self.scaler = torch.amp.GradScaler(self.model.device.type, LOSS_SCALE) if scales else None
        self.trainer = StandInTrainer(
            federated_turn=turn,
            max_epochs=turn.batching.passes,
            max_steps=turn.batching.steps,
            estimated_stepping_batches=turn.batching.steps,
            num_training_batches=len(turn.epochs[0]),
            precision=owner.precision.precision,
            precision_plugin=_Precision(self.autocast),
        )
        kind = type(self.host)
        self.own_hooks = {hook for hook in TRAINING_HOOKS if getattr(kind, hook) is not getattr(LightningModule, hook)}

    def run(self) -> None:
        trainer = self.trainer
        with trainer.driving(self.module), torch.enable_grad():
            self.optimizer, trainer.lr_scheduler_configs = configured_optimizer(self.module)
            trainer.optimizers = [self.optimizer]
            self.module.zero_grad()
            self._call("on_train_start")
            for trainer.current_epoch, batches in enumerate(self.turn.epochs):
                trainer.restart_means()
                self.turn.passes += 1
                self._call("on_train_epoch_start")
                for index, positions in enumerate(batches):
                    self._batch(index, positions)
                self._call("on_train_epoch_end")
                self._schedule("epoch", trainer.current_epoch + 1)
            self._call("on_train_end")
            self.turn.logged = trainer.means()
            self.module.zero_grad()

    def _batch(self, index: int, positions: Tensor) -> None:
        self.turn.batch_is_empty = not len(positions)
        self.trainer.examples = max(len(positions), 1)
        self.trainer.skip_backward = self.trainer.skip_step = False
        batch = self.turn.data.batch(positions if len(positions) else positions.new_zeros(1))
        batch = placed(self.host.on_before_batch_transfer(batch, 0), self.model.device, self.model.dtype)
        batch = self.host.on_after_batch_transfer(batch, 0)
        self._call("on_train_batch_start", batch, index)
        self.output: Any = None
        if self.scaler is None:
            epoch = self.trainer.current_epoch
            self.host.optimizer_step(epoch, index, self.optimizer, lambda: self._gradients(batch, index))
        elif self._gradients(batch, index) is not None:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        self.trainer.global_step += 1
        self._schedule("step", self.trainer.global_step)
        self._call("on_train_batch_end", self.output, batch, index)

    def _gradients(self, batch: Any, index: int) -> Tensor | None:
        loss, scaler = None, self.scaler
        if not (self.trainer.skip_step or self.turn.batch_is_empty):
            with self.autocast():
                self.output = call_step(self.module.training_step, batch, index)
            loss = loss_of(self.output)
        self._call("on_before_zero_grad", self.optimizer)
        self.optimizer.zero_grad()
        if loss is not None and not self.trainer.skip_backward:
            self._call("on_before_backward", loss)
            (loss if scaler is None else scaler.scale(loss)).backward()
            self._call("on_after_backward")
            if scaler is not None:
                scaler.unscale_(self.optimizer)
        self._call("on_before_optimizer_step", self.optimizer)
        if type(self.host).configure_gradient_clipping is not LightningModule.configure_gradient_clipping:
            self.host.configure_gradient_clipping(self.optimizer, None, None)
        return loss

    def _schedule(self, interval: str, count: int) -> None:
        config: LRSchedulerConfig
        for config in self.trainer.lr_scheduler_configs:
            if config.interval != interval or count % config.frequency:
                continue
            watched = self.trainer.means().get(str(config.monitor)) if config.reduce_on_plateau else None
            if not config.reduce_on_plateau or watched is not None:
                self.host.lr_scheduler_step(config.scheduler, watched)
            elif config.strict:
                raise UserError(
                    f"the scheduler monitors '{config.monitor}', which training_step does not log; clients run no"
                    " validation, so monitor a training metric or set strict=False"
                )

    def _call(self, hook: str, *arguments: Any) -> None:
        for callback in self.callbacks.having(hook):
            getattr(callback, hook)(self.trainer, self.module, *arguments)
        if hook in self.own_hooks:
            getattr(self.host, hook)(*arguments)


class _Precision(TrainerPrecision):
    """Gives `self.clip_gradients` its Trainer plugin, and callbacks the federation's autocast."""

    def __init__(self, autocast: Callable[[], Any]) -> None:
        self._autocast = autocast

    def forward_context(self) -> Any:
        return self._autocast()
