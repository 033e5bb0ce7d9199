"""The loop over rounds, and the state that it carries from one to the next."""

import copy
import hashlib
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from lightning.fabric import Fabric
from lightning.pytorch import LightningModule
from torch import Tensor

from fl_lightning.engine.api.callback import FederatedCallback
from fl_lightning.engine.api.contract import Capability
from fl_lightning.engine.api.layout import FlatModel, flatten
from fl_lightning.engine.api.reporting import Metrics, Outcome, Reporter, RoundReport
from fl_lightning.engine.api.streams import Streams
from fl_lightning.engine.api.views import Server
from fl_lightning.engine.budgets import Origin
from fl_lightning.engine.checkpoint import CheckpointWriter
from fl_lightning.engine.data.batch_parts import parts_of_data
from fl_lightning.engine.data.batches import BatchParts
from fl_lightning.engine.data.copies import Copies, training_people_in, without_training_records
from fl_lightning.engine.data.federated import FederatedData
from fl_lightning.engine.data.records import without_copies
from fl_lightning.engine.evaluation import Evaluator
from fl_lightning.engine.hosts.host import Host
from fl_lightning.engine.module.local_state import Values, local_names, local_states
from fl_lightning.engine.module.optimizers import lr_factors
from fl_lightning.engine.module.stand_in import StandInTrainer
from fl_lightning.engine.options import FederationOptions, LocalWork
from fl_lightning.engine.processes import Processes
from fl_lightning.engine.round.composition import Composition
from fl_lightning.engine.round.control import ControlRun
from fl_lightning.engine.round.runner import RoundRunner
from fl_lightning.engine.server.server_optimizer import ServerOptimizer
from fl_lightning.engine.site.moving import moving_parameters
from fl_lightning.engine.site.preparation import (
    batchings_of,
    cohorts_of,
    prepare_module,
    preview_optimizer,
    warn_of_restarting_schedules,
)
from fl_lightning.engine.site.sites import Sites
from fl_lightning.engine.site.trainer_choice import choose_trainer
from fl_lightning.errors import UserError
from fl_lightning.upgrade.checkpoints import upgrade_for_run


class Loop(Host):
    """A simulated federation: the server and all the sites, in one process or shared out among several."""

    def __init__(
        self,
        module: LightningModule,
        data: FederatedData,
        *,
        options: FederationOptions,
        work: LocalWork,
        callbacks: Sequence[FederatedCallback],
        streams: Streams,
        fabric: Fabric,
        origin: Origin,
        local: Sequence[str] = (),
    ) -> None:
        self.options, self.origin, composition, processes = options, origin, Composition(callbacks), Processes(fabric)
        cohorts = cohorts_of(options, list(map(len, data.clients)))
        batchings, copies = batchings_of(data, work, options.rounds, composition), Copies(data.clients)
        if origin.skips_copies and composition.needs(Capability.DISTINCT_RECORDS):
            batchings = without_copies(batchings, copies)
        data.attacked = composition.has_attacks
        data = without_training_records(data)
        prepare_module(module, data, fabric, batchings[0])
        warn_of_restarting_schedules(module, batchings[0], options.rounds)
        given = BatchParts(work.batch_inputs, work.batch_labels, data.loaders.data_module)
        self.batch_parts = parts_of_data(given, module, data.clients[0])
        precision, with_buffers = fabric.strategy.precision, not composition.needs(Capability.NO_BUFFERS)
        with self.batch_parts.applied():
            moving = moving_parameters(module, data.clients[0], batchings[0], precision) if with_buffers else []
        moving = processes.from_first(moving)
        model = FlatModel(module, with_buffers=with_buffers, moving=moving, local=local_names(module, local, moving))
        if model.local and data.task is not None and data.task.objective.needs_threshold:
            raise UserError("data.sensitivity chooses one threshold, but with model.local each site has its own model")
        super().__init__(
            Evaluator(model, module, fabric.autocast),
            composition,
            data,
            rounds=options.rounds,
            protocol=options.protocol,
            precision=precision.precision,
            cohorts=cohorts,
            batchings=batchings,
            streams=replace(streams, secret=processes.from_first(streams.secret)),
            copies=copies,
            eval_every=options.eval_every,
            processes=processes,
        )
        self.start_callbacks(self.batch_parts)
        self.engine, trainer = choose_trainer(options.engine, model, data, self.setup, composition, precision)
        self.sites = Sites(
            setup=self.setup, callbacks=composition, data=data.clients, trainer=trainer, processes=processes
        )
        self.runner = RoundRunner(self.sites)
        self.server_optimizer = ServerOptimizer(options, model.layout, self.setup.device)
        self.control = ControlRun(runner=self.runner, records=data.clients, server_optimizer=self.server_optimizer)
        has_plateau = any(config.reduce_on_plateau for config in preview_optimizer(module, batchings[0])[1])
        # With local state the scores are those of the sites' own models, which may have been trained without noise.
        self.follows_validation = has_plateau and (
            not self.needs_guard or (not model.local and _holds_out_nobody_private(data))
        )

    def run(self, reporters: Sequence[Reporter], checkpoint: Path | None) -> Outcome:
        if self.processes.rank > 0:
            reporters, checkpoint = (), None
        for reporter in reporters:
            reporter.on_start(self.outcome())
        rounds, unsaved, finished = self.options.rounds, None, False
        writer = CheckpointWriter(checkpoint) if checkpoint else None
        try:
            if writer and not self.history:
                writer.save(self._state(), self.history)
            for number in range(len(self.history) + 1, rounds + 1):
                report = self._round(number)
                for reporter in reporters:
                    reporter.on_round(report)
                if writer and (number % self.options.checkpoint_every == 0 or number == rounds):
                    writer.save(self._state(), self.history)
                    unsaved = None
                elif writer:
                    # A stop may come in the middle of the next commit, so the state is copied while it is whole.
                    unsaved = copy.deepcopy(self._state())
            # A process that failed in the last round must not leave the others reporting success.
            self.processes.gather(None)
            finished = True
        finally:
            self.evaluator.load(self.weights)
            if (module_state := self.sites.trainer.sequential.state) is not None:
                module_state.collect_logs(self.sites.states)
            if writer and unsaved:
                writer.save(unsaved, self.history)
            if writer:
                writer.close()
            outcome = self.outcome()
            for reporter in reporters:
                reporter.on_end(outcome, finished)
        return outcome

    @property
    def local_states(self) -> dict[int, Values]:
        return local_states(self.sites.states) if self.model.local else {}

    def _round(self, number: int) -> RoundReport:
        streams = self.sites.streams_of(number)
        cohort = self.setup.cohorts.draw(streams)
        if streams.hides_training:
            cohort = self.processes.from_first(cohort)
        if self.follows_validation:
            self.runner.announced = self.processes.from_first(self._lr_factors())
        with self.batch_parts.applied():
            return self.play(self.runner.open(number, self.weights, cohort))

    def _lr_factors(self) -> dict[str, float]:
        """From the history alone, so that a resumed run has the same."""
        module, every = self.evaluator.module, self.eval_every
        with StandInTrainer.for_work(self.setup.batchings[0]).driving(module):
            return lr_factors(module, self.history[every - 1 :: every])

    def evaluate(self, server: Server, weights: Tensor, started: float) -> Metrics:
        self._follow(weights)
        return super().evaluate(server, weights, started)

    def _follow(self, weights: Tensor) -> None:
        if (module_state := self.sites.trainer.sequential.state) is not None:
            module_state.follow(self.model.layout.named(weights), self.sites.states)

    @cached_property
    def _partition(self) -> str:
        """A digest of which client holds which records."""
        digest = hashlib.blake2b(digest_size=16)
        for samples in self.data.clients:
            digest.update(len(samples).to_bytes(8) + samples.indices.cpu().numpy().tobytes())
        return digest.hexdigest()

    def state_dict(self) -> dict[str, Any]:
        return self._state() | {"history": list(self.history)}

    def _state(self) -> dict[str, Any]:
        return {
            "round": len(self.history),
            "weights": self.model.layout.named(self.weights),
            "aggregator": self.server_optimizer.state_dict(),
            "validated": self.evaluator.state_dict(),
            **self.round_state(),
            "partition": self._partition,
            "seeded": not self.setup.streams.secure,
            **asdict(self.origin),
        }

    def resume(self, state: dict[str, Any], path: Path) -> None:
        """Goes on from what the checkpoint at this path holds."""
        if set(state["callbacks"]) != {callback.key for callback in self.callbacks}:
            raise UserError(f"the checkpoint {path} was made with other callbacks: {list(state['callbacks'])}")
        if state["round"] > self.options.rounds:
            raise UserError(f"the run is at round {state['round']}, past federation.rounds={self.options.rounds}")
        state = upgrade_for_run(state, self.callbacks, self.setup)
        shapes = {name: tensor.shape for name, tensor in self.model.layout.named(self.weights).items()}
        if shapes != {name: tensor.shape for name, tensor in state["weights"].items()}:
            raise UserError(f"the checkpoint {path} holds another model than this one")
        self.weights = flatten(state["weights"][name] for name in shapes).to(self.weights)
        self.server_optimizer.load_state_dict(state["aggregator"])
        self.restore(state)
        self.evaluator.load_state_dict(state["validated"])
        self._follow(self.weights)
        if state["partition"] not in (None, self._partition):
            self.setup.ledger.pool()


def _holds_out_nobody_private(data: FederatedData) -> bool:
    """Under a guarantee, only then may a score that has no noise steer the training."""
    held_out = data.validation, data.whole_test, data.test, *data.loaders.examples
    return (data.held_out_is_public or not data.private) and not training_people_in(held_out, data.clients)
