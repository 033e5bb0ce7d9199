"""Runs federated callbacks under a stock Lightning `Trainer`."""

import copy
import secrets
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer

from fl_lightning.engine.api.callback import FederatedCallback
from fl_lightning.engine.api.contract import Capability
from fl_lightning.engine.api.reporting import Disclosure, Metrics, Outcome
from fl_lightning.engine.api.streams import Streams, isolated_globals
from fl_lightning.engine.api.views import Turn
from fl_lightning.engine.budgets import Origin, take_up_budgets
from fl_lightning.engine.data.batches import BatchParts
from fl_lightning.engine.hosts.trainer.checkpoints import covered_state, forget_round_steps, optimization_of
from fl_lightning.engine.hosts.trainer.checks import (
    averages_weights,
    check_before_fit,
    check_monitored,
    check_validation_in_round,
)
from fl_lightning.engine.hosts.trainer.client import TrainerClient
from fl_lightning.engine.hosts.trainer.loggers import Loggers, unscreen
from fl_lightning.engine.hosts.trainer.poisson_loader import PoissonLoader
from fl_lightning.engine.hosts.trainer.record_loader import hide_records, show_records
from fl_lightning.engine.lightning_classes import EitherCallback, is_a
from fl_lightning.engine.processes import Processes
from fl_lightning.errors import UserError
from fl_lightning.settings import Settings, setting
from fl_lightning.upgrade.checkpoints import FORMAT_VERSION, upgrade_checkpoint, upgrade_for_run


@dataclass(kw_only=True, eq=False)
class TrainerBridge(Settings, EitherCallback):
    """Makes a Trainer a federation of one client, whose round is an epoch. All its DDP processes are that client.

    The first federated callback adds one by itself. Add your own to change its settings. Attacks are scored against
    the whole round, but a malicious server's replays train on its first 256 examples.

    Under a guarantee, any logger but `CSVLogger` and `TensorBoardLogger` gets only epsilon, the learning rate and what
    validation logs. A checkpoint then holds no attack's state and no figure without noise. With client-level DP it also
    leaves out the optimizer's state and the steps of an open round.

    Example:
        Trainer(callbacks=[TrainerBridge(every_n_steps=10, seed=0), DynamicQuantization()])
    """

    every_n_steps: int | None = setting(None, "Also end a round after this many optimizer steps", at_least=1)
    protocol: Literal["flip", "flop"] = setting("flip", "flip sends the increment, flop the whole model")
    seed: int | None = setting(None, "Seeds DP noise, for experiments; null: the operating system's noise")
    upload_private_images: bool = setting(False, "Let your images and their reconstructions go to W&B and TensorBoard")
    upload_private_metrics: bool = setting(False, "Under a guarantee, let figures without noise go to W&B and the like")
    private_checkpoints: bool = setting(
        False, "Also checkpoint what no epsilon covers, so that a resume is exact; such a file is not for release"
    )
    batch_inputs: list[int | str] | None = setting(None, "Positions or names of the inputs in a batch; null: guess")
    batch_labels: int | str | None = setting(None, "Position or name of the labels in a batch; null: guess")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.pictures: dict[str, Any] = {}
        """The latest picture of each name, as uint8 (H, W, 3)."""
        self._client: TrainerClient | None = None
        self._turn: Turn | None = None
        self._saved: dict[str, Any] | None = None
        self._is_fitting = False

    @classmethod
    def attach(cls, trainer: Any) -> "TrainerBridge":
        """The Trainer's bridge, made if need be.

        It goes first, so that a round ends before a checkpoint is taken. The owner of the gradients follows, so that
        the other callbacks see only noisy ones.
        """
        check_before_fit(trainer, _federated(trainer))
        bridge = next((callback for callback in trainer.callbacks if isinstance(callback, cls)), None) or cls()
        owners = [callback for callback in trainer.callbacks if _owns_gradients(callback)]
        rest = [callback for callback in trainer.callbacks if callback is not bridge and not _owns_gradients(callback)]
        trainer.callbacks = [bridge, *owners, *rest]
        if owners:
            show_records(trainer)
        trainer._checkpoint_connector.dump_checkpoint = partial(bridge._dump_checkpoint, trainer)
        return bridge

    @property
    def history(self) -> list[Metrics]:
        """The metrics of each round that has ended."""
        return [] if self._client is None else self._client.history

    @property
    def outcome(self) -> Outcome:
        """The metrics, privacy statements and findings of the rounds that have ended."""
        if self._client is None:
            return Outcome(history=[], privacy=[], findings=[], engine="trainer")
        return self._client.outcome()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and self._client is not None:
            # A further fit goes on spending the same budget.
            self._saved = self.state_dict()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A checkpoint's optimizers have not been loaded yet."""
        self._untrained = optimization_of(trainer)

    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        saved, self._saved = self._saved, None
        callbacks = _federated(trainer)
        origin = Origin.of(callbacks, saved)
        with isolated_globals():
            client = self._client = TrainerClient(
                trainer,
                pl_module,
                callbacks,
                every_n_steps=self.every_n_steps,
                protocol=self.protocol,
                streams=self._streams(trainer, saved, origin),
                batch_parts=BatchParts(self.batch_inputs, self.batch_labels),
                origin=origin,
            )
            self._turn, self._new_pass, self._round_began = None, True, trainer.global_step
            if saved:
                self._restore(trainer, client, upgrade_for_run(saved, client.callbacks, client.setup))
            elif trainer.global_step:
                client.setup.ledger.load_state_dict({})
            take_up_budgets(client.callbacks, client.setup.ledger, client.ranks, origin, resumed=bool(saved))
        self._is_fitting = True
        self._send_budgets_home(trainer)
        mechanisms = [callback.key for callback in callbacks if callback.key in client.setup.ledger]
        self._loggers = Loggers(
            Disclosure(
                metrics=self.upload_private_metrics or not mechanisms,
                images=self.upload_private_images,
                callbacks=[callback.key for callback in callbacks],
                mechanisms=mechanisms,
            )
        )
        self._loggers.screen(trainer)
        client.rehearse("on_train_start")
        if isinstance(loader := trainer.train_dataloader, PoissonLoader):
            loader.stream = lambda: client.setup.streams.private(
                f"batches {len(self.history)} {trainer.global_step}", trainer.global_rank
            )

    def _streams(self, trainer: Trainer, saved: dict[str, Any] | None, origin: Origin) -> Streams:
        if self.seed is not None:
            return Streams(origin.seed(self.seed))
        return Streams(saved["seed"] if saved else Processes(trainer).from_first(secrets.randbits(62)), secure=True)

    def _restore(self, trainer: Any, client: TrainerClient, saved: dict[str, Any]) -> None:
        client.restore(saved)
        if open_round := saved["open_round"]:
            self._turn = trainer.federated_turn = client.begin(open_round["received"])
            self._turn.records.update({key: dict(record) for key, record in open_round["records"].items()})
            self._turn.states.update(open_round["states"])
            self._turn.passes, self._round_began = open_round["passes"], open_round["began"]

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._new_pass = True
        if self._client is not None:
            self._client.rehearse("on_train_epoch_start")

    def on_train_batch_start(self, trainer: Any, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        assert self._client is not None
        if self._turn is None:
            with isolated_globals():
                self._turn = trainer.federated_turn = self._client.begin()
            self._round_began = trainer.global_step
        # A loader starts over after a resume in mid-epoch, so its records may be used once more.
        self._turn.passes += self._new_pass
        if self._new_pass:
            self._client.check_loader(trainer)
        self._new_pass = False
        self._client.observe(trainer, self._turn, batch)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        steps = trainer.global_step - self._round_began
        # Before min_epochs, Lightning trains on although should_stop is set.
        stops = (
            trainer.should_stop and trainer.fit_loop._can_stop_early
        ) or 0 <= trainer.max_steps <= trainer.global_step
        if trainer.is_last_batch or (stops and steps) or steps == self.every_n_steps or self._ends_epoch(trainer):
            self._end_round(trainer)

    @staticmethod
    def _ends_epoch(trainer: Trainer) -> bool:
        return trainer.fit_loop.epoch_loop.batch_progress.current.ready >= trainer.num_training_batches

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_fitting and self._turn is not None and self._client is not None and self._client.noises_rounds:
            check_validation_in_round(trainer, self._client.callbacks)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_round(trainer)
        if self._client is not None:
            self._client.rehearse("on_train_epoch_end")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_round(trainer)
        if self._client is not None:
            self._client.check_module(in_round=False)
            self._loggers.print_outcome(trainer, self.outcome)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Every `on_fit_end` has run, and nothing that those hooks or training left in the module may stay."""
        hide_records(trainer)
        unscreen(trainer)
        self._is_fitting = False
        if stage == "fit" and self._client is not None and (guard := self._client.guard) is not None:
            if not averages_weights(trainer):
                self._client.check_module(in_round=False)
            guard.accept_modes()
            guard.undo_and_tell()

    def _dump_checkpoint(self, trainer: Any, *arguments: Any, **options: Any) -> dict[str, Any]:
        """Takes the place of Lightning's own, since no callback's hook sees a checkpoint of weights alone."""
        connector, client = trainer._checkpoint_connector, self._client
        dump = partial(type(connector).dump_checkpoint, connector, *arguments, **options)
        if client is None or client.guard is None or trainer.lightning_module is not client.module:
            return dump()
        checkpoint = self._dump_guarded(trainer, client, dump) if self._is_fitting else dump()
        if client.mechanisms and not self.private_checkpoints:
            if client.noises_rounds:
                forget_round_steps(checkpoint, trainer, client, self._turn, self._untrained)
            if self.state_key in checkpoint.get("callbacks", ()):
                states = checkpoint["callbacks"]
                states[self.state_key] = covered_state(states[self.state_key], client)
                for callback in client.callbacks:
                    states.pop(callback.state_key, None)
        return checkpoint

    def _dump_guarded(self, trainer: Any, client: TrainerClient, dump: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """With the module's buffers and attributes from before training."""
        assert client.guard is not None
        if not averages_weights(trainer):
            client.check_module(in_round=self._turn is not None)
        bookkeeping, parameters = client.guard.undo(), dict(client.module.named_parameters(remove_duplicate=False))
        try:
            checkpoint = dump()
            # What follows would change these in place, before the file is written.
            state = checkpoint["state_dict"]
            state.update({name: copy.deepcopy(value) for name, value in state.items() if name not in parameters})
            kept_apart = ("state_dict", "optimizer_states", "callbacks")
            return {key: part if key in kept_apart else copy.deepcopy(part) for key, part in checkpoint.items()}
        finally:
            bookkeeping.redo()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        hide_records(trainer)
        unscreen(trainer)
        self._is_fitting = False
        if self._turn is not None:
            self._turn.cleanup.close()
            self._turn.scratch.clear()
        if self._client is None:
            return
        if self._client.guard is not None:
            self._client.guard.reset(trained_too=self._turn is None or self._client.guard.watches_steps)
        for callback in self._client.callbacks if self._turn is not None else ():
            if callback.key in self._client.setup.ledger:
                self._client.setup.ledger.suspend(callback.key, "training stopped in the middle of a round")
        self._send_budgets_home(trainer)

    def _end_round(self, trainer: Trainer) -> None:
        if self._turn is None or self._client is None:
            return
        if self._client.guard is not None:
            check_monitored(trainer, self._client.callbacks)
        with isolated_globals():
            report = self._client.end(self._turn)
        self._turn = None
        self._send_budgets_home(trainer)
        self.pictures |= report.pictures
        self._loggers.log_report(trainer, report)

    def _send_budgets_home(self, trainer: Trainer) -> None:
        """Lightning brings the weights back from processes that it spawns or forks, but not the callbacks."""
        if trainer.is_global_zero and is_a(trainer.strategy.launcher, "_MultiProcessingLauncher"):
            for callback in _federated(trainer):
                callback._budget.leave_note()

    @property
    def state_key(self) -> str:
        return "fl_lightning"

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values only, so that the checkpoint loads where this package is not installed."""
        if self._client is None:
            return self._saved or {}
        turn, open_round = self._turn, None
        if turn is not None:
            records = {key: dict(record) for key, record in turn.records.items()}
            open_round = {
                "received": turn.received,
                "records": records,
                "states": turn.states,
                "passes": turn.passes,
                "began": self._round_began,
            }
        return {
            "format_version": FORMAT_VERSION,
            "seed": self._client.setup.streams.seed,
            **asdict(self._client.origin),
            "history": list(self.history),
            **self._client.round_state(),
            "open_round": open_round,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["format_version"] > FORMAT_VERSION:
            raise UserError("the checkpoint was written by a newer fl-lightning; upgrade it")
        self._saved = upgrade_checkpoint(state_dict)


def _federated(trainer: Any) -> list[FederatedCallback]:
    return [callback for callback in trainer.callbacks if isinstance(callback, FederatedCallback)]


def _owns_gradients(callback: Any) -> bool:
    return isinstance(callback, FederatedCallback) and Capability.GRADIENTS in callback.contract.needs
