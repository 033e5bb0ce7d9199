"""Local training of any LightningModule, one client at a time."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Protocol, Self

import torch
from lightning.fabric.plugins import Precision
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import Precision as TrainerPrecision
from torch import Tensor

from fl_lightning.engine.api.contract import Capability
from fl_lightning.engine.api.layout import FlatModel, flatten
from fl_lightning.engine.api.views import Turn
from fl_lightning.engine.data.capture import Capture
from fl_lightning.engine.data.records import Records
from fl_lightning.engine.lightning_classes import has_own
from fl_lightning.engine.module.first_layer import LayerWatch, Pass
from fl_lightning.engine.module.guard import ModuleGuard
from fl_lightning.engine.module.injection import Injected
from fl_lightning.engine.module.local_state import STATE_KEY
from fl_lightning.engine.module.optimizers import (
    FreshOptimizers,
    configured_optimizer,
    fast_forward,
    step_schedulers,
)
from fl_lightning.engine.module.snapshot import unchanged
from fl_lightning.engine.module.stand_in import (
    StandInTrainer,
    call_step,
    has_transfer_hooks,
    logged_size,
    loss_of,
    transferred,
)
from fl_lightning.engine.round.composition import Composition
from fl_lightning.engine.site.module_state import ModuleState, Switches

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
BATCH_HOOKS = ("on_train_batch_start", "on_train_batch_end")
WATCHED_KEY = ".watched"
"""In a site's state, what its schedulers have seen of its training."""
LOSS_SCALE = 2.0**10
"""Under fp16 each client starts its own scaler. torch's 2^16 would spend a short turn's steps on backing off."""


class LocalTrainer(Protocol):
    @property
    def sequential(self) -> "SequentialTrainer":
        """The one that takes any turn."""

    @property
    def at_once(self) -> int:
        """The groups that one call of `train` may be given."""

    def groups(self, cohort: Sequence[int]) -> list[list[int]]:
        """The clients that are trained together. It must not depend on the number of processes."""

    def train(self, groups: Sequence[Sequence[Turn]], callbacks: Composition) -> None:
        """Sets `trained` and `logged` on each turn."""


class SequentialTrainer:
    """Runs the module's own `training_step`, optimizer, schedulers and hooks. Each turn starts a new optimizer."""

    at_once = 1

    def __init__(
        self,
        model: FlatModel,
        module: LightningModule,
        precision: Precision | TrainerPrecision,
        guard: ModuleGuard | None = None,
        *,
        is_only_site: bool = False,
    ) -> None:
        self.model, self.module, self.precision, self.guard = model, module, precision, guard
        self.state = None if guard or is_only_site else ModuleState(model)
        self.switches, self.fresh_optimizers = Switches(model), FreshOptimizers()
        self.own_hooks = {
            hook for hook in (*TRAINING_HOOKS, "configure_gradient_clipping", "backward") if has_own(module, hook)
        }

    @property
    def sequential(self) -> Self:
        return self

    def groups(self, cohort: Sequence[int]) -> list[list[int]]:
        return [[client] for client in cohort]

    def train(self, groups: Sequence[Sequence[Turn]], callbacks: Composition) -> None:
        for turn in itertools.chain.from_iterable(groups):
            turn.streams.seed_private_globals("training", turn.client, self.model.device)
            self.model.load(turn.delivery.weights)
            if (begun := turn.capture) is not None:  # A stack that failed may have read batches ahead.
                turn.capture = Capture(begun.most_bytes, of_stored_rows=begun.of_stored_rows)
            if (injected := turn.delivery.injected_module) is not None:
                injected.to(self.model.device)
            fit = _Fit(self, self.module if injected is None else Injected(injected, self.module), turn, callbacks)
            with self._apart_from_others(turn):
                fit.run()
            turn.trained = self.model.read()
            if injected is not None:
                added = [tensor for tensor in injected.to(turn.trained.device).parameters() if tensor.requires_grad]
                turn.trained = flatten([*added, turn.trained])

    @contextmanager
    def _apart_from_others(self, turn: Turn) -> Iterator[None]:
        """Nothing passes from this site to the next but its update. An only site has the module to itself."""
        if self.guard is not None:
            with self._guarded(turn, self.guard):
                yield
            return
        is_real = not turn.streams.key  # no replay, control run or trial
        alone = nullcontext() if is_real else unchanged(self.module)
        with (
            self.state.of_site(turn) if self.state else alone,
            self._with_local_state(turn),
            self.switches.of_site(turn),
        ):
            yield

    @contextmanager
    def _guarded(self, turn: Turn, guard: ModuleGuard) -> Iterator[None]:
        """Under a guarantee, nothing but the declared local state outlasts the turn."""
        guard.reset()
        turn.guard = guard
        try:
            with self._with_local_state(turn):
                guard.start_from_weights()
                yield
                guard.check_parameters(trained_too=guard.watches_steps)
                if guard.watches_steps:
                    # The statement covers the local state too, so a buffer is checked before the site keeps it.
                    guard.undo_and_tell()
            guard.undo_and_tell()
        finally:
            guard.reset()

    @contextmanager
    def _with_local_state(self, turn: Turn) -> Iterator[None]:
        with self.model.local.holding(turn.states.get(STATE_KEY)):
            yield
            if self.model.local:
                turn.states[STATE_KEY] = self.model.local.read()


class _Fit:
    """One client's turn, with Lightning's hooks in Lightning's order."""

    def __init__(self, owner: SequentialTrainer, module: LightningModule, turn: Turn, callbacks: Composition) -> None:
        self.module, self.host, self.model, self.own_hooks = module, owner.module, owner.model, owner.own_hooks
        self.turn, self.autocast = turn, owner.precision.forward_context
        scales = getattr(owner.precision, "scaler", None) is not None
        self.scaler = torch.amp.GradScaler(self.model.device.type, LOSS_SCALE) if scales else None
        self.prepare = partial(transferred, self.host, device=self.model.device, dtype=self.model.dtype)
        self.fresh_optimizers = owner.fresh_optimizers
        self.by_record = callbacks.needs(Capability.GRADIENTS)
        self.hooks = {hook: callbacks.in_training(hook) for hook in TRAINING_HOOKS}
        of_callbacks = (getattr(callback, hook) for hook in BATCH_HOOKS for callback in self.hooks[hook])
        self.shows_batches = turn.capture is not None or not self.own_hooks.isdisjoint(BATCH_HOOKS)
        self.shows_batches |= not all(getattr(hook, "ignores_batch", False) for hook in of_callbacks)
        self.watch: LayerWatch | None = None
        self.running: Pass = None
        self.trainer = StandInTrainer.for_work(
            turn.batching,
            turn.streams.round,
            federated_turn=turn,
            examples=None,
            announced=turn.delivery.server.announced,
            watched=turn.states.get(WATCHED_KEY, {}),
            callbacks=list(callbacks),
            num_training_batches=len(turn.epochs[0]),
            precision=owner.precision.precision,
            precision_plugin=_Precision(self.autocast),
        )

    def run(self) -> None:
        trainer = self.trainer
        with trainer.driving(self.module), torch.enable_grad():
            self.optimizer, trainer.lr_scheduler_configs = configured_optimizer(self.module)
            trainer.optimizers = [self.optimizer]
            self.turn.cleanup.callback(self.fresh_optimizers.restorer(self.optimizer, trainer.lr_scheduler_configs))
            fast_forward(self.host, trainer)
            self.module.zero_grad()
            try:
                self._start_watch()
                self._call("on_train_start")
                first_epoch = trainer.current_epoch
                for trainer.current_epoch, batches in enumerate(self.turn.epochs, first_epoch):
                    self._epoch(batches)
                self._call("on_train_end")
            finally:
                self.turn.cleanup.close()
            self.turn.logged = trainer.means()
            if trainer.watched and self.turn.guard is None:
                self.turn.states[WATCHED_KEY] = trainer.watched
            self.module.zero_grad()

    def _start_watch(self) -> None:
        if (capture := self.turn.capture) is not None:
            cleanup = self.turn.cleanup
            self.watch = LayerWatch(self.module, capture, lambda: self.running, cleanup, by_record=self.by_record)
            cleanup.callback(capture.close)

    def _epoch(self, batches: Sequence[Tensor]) -> None:
        self.trainer.restart_means()
        self.turn.passes += 1
        self._call("on_train_epoch_start")
        for index, positions in enumerate(batches):
            self._batch(index, positions)
        self.trainer.end_batches()
        self._call("on_train_epoch_end")
        step_schedulers(self.host, self.trainer, "epoch", self.trainer.current_epoch + 1)

    def _batch(self, index: int, positions: Tensor) -> None:
        self.turn.batch_is_empty = not len(positions)
        self.trainer.skip_backward = self.trainer.skip_step = False
        batch = self._load(positions if len(positions) else positions.new_zeros(1))
        self.trainer.examples = max(len(positions), 1) if batch is None else logged_size(batch)
        self.running = "records"
        self._call("on_train_batch_start", batch, index)
        self.running = "batch"
        if self.watch is not None and len(positions):
            self.watch.capture.add(batch, positions)
            self.watch.expect(batch, positions)
        self.output: Any = None
        if self.scaler is None:
            epoch = self.trainer.current_epoch
            self.host.optimizer_step(epoch, index, self.optimizer, lambda: self._gradients(batch, index))
        elif self._gradients(batch, index) is not None:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        if self.watch is not None:
            self.watch.end_batch()
        self.trainer.global_step += 1
        step_schedulers(self.host, self.trainer, "step", self.trainer.global_step)
        self._call("on_train_batch_end", self.output, batch, index)

    def _load(self, positions: Tensor) -> Any:
        """None for a batch that is put together only if the module's own pass should need it."""
        if not self.by_record:
            return self.prepare(self.turn.data.batch(positions))
        samples, patients = self.turn.data.fetch(positions), self.turn.batching.patients
        patients = None if patients is None else patients[positions]
        records = Records(samples, self.prepare, patients, has_transfer_hooks(self.host))
        if self.watch is not None and not self.turn.batch_is_empty:
            records = self.watch.following(records, positions)
        self.turn.batch_records = records
        return None if records.in_rows and not self.shows_batches else self.prepare(samples.whole())

    def _gradients(self, batch: Any, index: int) -> Tensor | None:
        loss = None
        if not (self.trainer.skip_step or self.turn.batch_is_empty):
            if batch is None and (records := self.turn.batch_records) is not None:
                batch = self.prepare(records.samples.whole())
            with self.autocast():
                self.output = call_step(self.module.training_step, batch, index)
            loss = loss_of(self.output)
        self._call("on_before_zero_grad", self.optimizer)
        self.optimizer.zero_grad()
        if self.trainer.skip_backward:
            self._call("on_after_backward")
        elif loss is not None:
            self._backward(loss)
        self._call("on_before_optimizer_step", self.optimizer)
        if "configure_gradient_clipping" in self.own_hooks:
            self.host.configure_gradient_clipping(self.optimizer, None, None)
        return loss

    def _backward(self, loss: Tensor) -> None:
        self._call("on_before_backward", loss)
        scaled = loss if self.scaler is None else self.scaler.scale(loss)
        if "backward" in self.own_hooks:
            self.host.backward(scaled)
        else:
            scaled.backward()
        self._call("on_after_backward")
        if self.scaler is not None:
            self.scaler.unscale_(self.optimizer)

    def _call(self, hook: str, *arguments: Any) -> None:
        for callback in self.hooks[hook]:
            getattr(callback, hook)(self.trainer, self.module, *arguments)
        if hook in self.own_hooks:
            if self.by_record and self.turn.guard is not None:
                self.turn.guard.rehearse(hook)
            getattr(self.host, hook)(*arguments)


class _Precision(TrainerPrecision):
    """Gives `self.clip_gradients` its Trainer plugin, and callbacks the federation's autocast."""

    def __init__(self, autocast: Callable[[], Any]) -> None:
        self._autocast = autocast

    def forward_context(self) -> Any:
        return self._autocast()
