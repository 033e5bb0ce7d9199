"""Measures a set of weights on held-out data."""

import itertools
import math
import re
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from statistics import fmean
from typing import Any, cast

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd
from torchmetrics import Metric

from fl_lightning.engine.acceleration import accelerated
from fl_lightning.engine.api.layout import FlatModel
from fl_lightning.engine.api.reporting import Metrics
from fl_lightning.engine.data.batches import inputs_of, labels_of, placed
from fl_lightning.engine.data.federated import FederatedData
from fl_lightning.engine.data.samples import Samples
from fl_lightning.engine.module.confirmation import confirmed_task
from fl_lightning.engine.module.guard import ModuleGuard
from fl_lightning.engine.module.snapshot import Address, Snapshot, is_plain, unchanged
from fl_lightning.engine.module.stand_in import StandInTrainer, call_step, loss_of, transferred
from fl_lightning.engine.outputs import Readout
from fl_lightning.engine.processes import Processes
from fl_lightning.engine.validation import Validator
from fl_lightning.tasks import Objective, Scored, Task

HELD_OUT_LOSS = re.compile(r"(val|valid|validation|test)[_/]?loss|loss[_/](val|valid|validation|test)")
"""A module that logs its loss under such a name needs no second pass for it."""
OWN_LOSS = "the loss that training_step returns"


class Evaluator:
    """Scores a module by its declared or confirmed task, and by what its validation or test step logs.

    Args:
        model: Loads weights into the module.
        module: What is measured.
        autocast: Gives the run's precision.
    """

    def __init__(
        self,
        model: FlatModel,
        module: LightningModule,
        autocast: Callable[[], AbstractContextManager],
    ) -> None:
        self.model, self.module, self.autocast = model, module, autocast
        self.task: Task | None = None
        """What `confirm_task` found."""
        self.readout = Readout()
        self._start_pass = accelerated(module, self._outputs)
        self.validator = Validator(model, module, autocast)
        self.guard: ModuleGuard | None = None
        """Under a guarantee. Attacks are scored on private examples, of which the module must keep nothing."""
        self._metrics = nn.ModuleList(layer for layer in module.modules() if isinstance(layer, Metric))
        self._in_metrics: dict[Address, Any] = {}
        self._in_attributes: dict[Address, Any] = {}
        """What validation has left in the module, such as its best score so far."""

    def state_dict(self) -> dict[str, Any]:
        """What validation has left. A flag may stand for an object, so a part is kept only if all of it can be."""
        parts = {"metrics": self._in_metrics, "attributes": self._in_attributes}
        return {name: values for name, values in parts.items() if is_plain(values)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from `state_dict`."""
        state = move_data_to_device(dict(state), self.model.device)
        self._in_metrics, self._in_attributes = state.get("metrics", {}), state.get("attributes", {})
        Snapshot(self.module).assign(self._in_attributes)

    def confirm_task(self, data: FederatedData) -> None:
        """Finds out what the module may be scored as. It comes before any guard or callback sees the module."""
        like = torch.empty(0, device=self.model.device, dtype=self.model.dtype)
        self.task, self.readout = confirmed_task(self.module, data, like, self.autocast)

    def load(self, weights: Tensor) -> None:
        """Puts these weights into the module."""
        self.model.load(weights)
        self.validator.hides_training = self.guard is not None
        if self.guard is not None:
            self.guard.reset()
            self.model.local.write()
            self.guard.start_from_weights()

    def score(self, weights: Tensor, samples: Samples, processes: Processes | None = None) -> dict[str, float]:
        """Given `processes`, every one of them must make this call, and each takes a part of the batches."""
        found = self.scores(self.task.objective, self.predict(weights, samples, processes)) if self.task else {}
        if self.validator.stages:
            with self._without_trace(weights):
                found = _overridden(found, self.validator.on_samples(samples))
        return found if "loss" in found else found | {"loss": self.loss(weights, samples)}

    def scores(self, objective: Objective, scored: Scored | None) -> dict[str, float]:
        """The objective's loss is left out for a module that has another of its own."""
        found = scores_of(objective, scored)
        return {name: value for name, value in found.items() if name != "loss" or self._has_the_tasks_loss}

    @property
    def _has_the_tasks_loss(self) -> bool:
        names_its_outputs = isinstance(getattr(self.module, "readout", None), Readout)
        return self.task is not None and (names_its_outputs or self.task.objective.has_classes)

    def with_own_scores(
        self, found: Metrics, weights: Tensor, data: FederatedData, *, by_site: bool = True, **counters: Any
    ) -> Metrics:
        """Adds what the module logs on the held-out data to the task's scores, and its own loss where they have none.

        Args:
            found: The task's scores. What the module logs under one of their names stands.
            weights: The global model.
            data: The module's figures are of whole sets, whatever was cut from them for the attackers.
            by_site: Whether to score each client's own test set too.
            counters: What the module reads from its trainer, such as `current_epoch`.
        """
        self.validator.given, self.validator.counters = data.loaders, counters
        test, tests = data.whole_test or data.test, data.client_tests | data.whole_client_tests
        with self._loaded(weights), self._as_last_validated():
            logged = self.validator.overall(test)
        found = _overridden(found, self._with_loss("global/", logged, found, weights, test))
        if not by_site or (not self.validator.stages and self._has_the_tasks_loss):
            return found
        for site, samples in data.tests_of_other_sites(test).items():
            with self._without_trace(weights):
                logged = self.validator.on_samples(samples)
            found = _overridden(found, self._with_loss(f"site/{site}/", logged, found, weights, samples))
        at_clients = []
        for client in sorted({*tests, *itertools.chain(*data.loaders.by_site.values())}):
            with self._without_trace(weights):
                logged = self.validator.at_site(client, tests.get(client))
            prefix = f"site/{data.reported_sites[client]}/" if data.reported_sites else ""
            at_clients.append(self._with_loss(prefix, logged, found, weights, tests.get(client)))
        if not data.reported_sites:
            return found | _over_clients(at_clients)
        return _overridden(found, dict(ChainMap(*reversed(at_clients))))

    def own_scores_at(
        self, client: int, found: dict[str, float], weights: Tensor, samples: Samples | None
    ) -> dict[str, float]:
        """As `with_own_scores`, for one client's held-out data and with names that have no prefix."""
        with self._without_trace(weights):
            logged = self.validator.at_site(client, samples)
        return _overridden(found, self._with_loss("", logged, found, weights, samples))

    def _with_loss(
        self, prefix: str, logged: dict[str, float], found: Metrics, weights: Tensor, samples: Samples | None
    ) -> dict[str, float]:
        if "loss" not in logged and f"{prefix}loss" not in found:
            if names := [name for name in logged if HELD_OUT_LOSS.fullmatch(name)]:
                logged["loss"] = logged[names[-1]]
            elif samples:
                # A Trainer never gives held-out batches to training_step, so it need not be able to take them.
                with suppress(Exception):
                    logged["loss"] = self._own_loss(weights, samples)
        return {prefix + name: value for name, value in logged.items()}

    def loss(self, weights: Tensor, samples: Samples) -> float:
        """The mean of the task's losses, or else of `training_step`'s."""
        scored = self.predict(weights, samples) if self._has_the_tasks_loss else None
        return self._own_loss(weights, samples) if scored is None else float(scored.losses.mean())

    def predict(self, weights: Tensor, samples: Samples, processes: Processes | None = None) -> Scored | None:
        """The model's answers as the task's objective keeps them, or None if there is no task."""
        if self.task is None or not len(samples):
            return None
        processes = processes or Processes()
        batches = torch.arange(len(samples)).split(samples.batch_size)
        share = math.ceil(len(batches) / processes.count)
        own = batches[processes.rank * share : (processes.rank + 1) * share]
        mine = [self._scored(self.task.objective, weights, samples, own)] if own else []
        parts = [part for gathered in processes.gather(mine) for part in gathered]
        if any(part is None for part in parts):
            return None
        scored = Scored.joined(cast(list[Scored], parts))
        return replace(scored, patients=samples.patients) if len(scored) == len(samples) else scored

    def answer(self, weights: Tensor, samples: Samples, row: int) -> tuple[Tensor, ...]:
        """One example's input, output and label on the CPU, as they come. It must be one that `predict` scores."""
        with self._holding(weights):
            batch = self._prepared(samples, torch.tensor([row]))
            pair = self.task.objective.aligned(self._outputs(batch), labels_of(batch))  # type: ignore[union-attr,arg-type]
        return tuple(part[0].cpu() for part in (inputs_of(batch), *pair))  # type: ignore[misc]

    def _scored(
        self, objective: Objective, weights: Tensor, samples: Samples, batches: Sequence[Tensor]
    ) -> Scored | None:
        whole, filled = None, 0
        with self._holding(weights):
            outputs_of = self._start_pass()
            for positions in batches:
                batch = self._prepared(samples, positions)
                outputs, labels = outputs_of(batch), labels_of(batch)
                if outputs is None or labels is None or len(labels) > len(positions):
                    return None
                if (pair := objective.aligned(outputs.to(self.model.dtype), labels)) is None:
                    return None
                with torch.autocast(outputs.device.type, enabled=False):
                    part = objective.scored(*pair)
                if len(batches) == 1:
                    return part
                # Small tensors that are kept between large ones that are freed would stop the heap from being reused.
                whole = whole or part[torch.zeros(sum(map(len, batches)), dtype=torch.long)]
                rows = slice(filled, filled := filled + len(part))
                whole.outputs[rows], whole.labels[rows], whole.losses[rows] = part.outputs, part.labels, part.losses
        return whole and whole[:filled]

    def _outputs(self, batch: Any) -> Tensor | None:
        # A step may keep statistics of its batches, which a held-out one must not move.
        with unchanged(self.module) if self.readout.step else nullcontext():
            return self.readout.of(self.module, batch, as_logits=bool(self.task and self.task.objective.has_logits))

    def _own_loss(self, weights: Tensor, samples: Samples) -> float:
        """In eval mode, unless the step needs what `forward` gives only in training, such as auxiliary outputs."""
        with suppress(Exception):
            return self._mean_loss(weights, samples, training=False)
        return self._mean_loss(weights, samples, training=True)

    def _mean_loss(self, weights: Tensor, samples: Samples, *, training: bool) -> float:
        with self._without_trace(weights), self._holding(weights) as trainer:
            for layer in self.module.modules():
                # Dropout and batch statistics stay off, and held-out examples move no running mean.
                layer.training = training and not isinstance(layer, _DropoutNd | _NormBase)
            for index, positions in enumerate(torch.arange(len(samples)).split(samples.batch_size)):
                loss = loss_of(call_step(self.module.training_step, self._prepared(samples, positions), index))
                if loss is not None:
                    trainer.log(OWN_LOSS, loss, on_step=False, on_epoch=True, batch_size=len(positions))
            return trainer.means().get(OWN_LOSS, math.nan)

    def _prepared(self, samples: Samples, positions: Tensor) -> Any:
        batch = samples.batch(positions)
        if samples.is_transferred:
            return placed(batch, self.model.device, self.model.dtype)
        return transferred(self.module, batch, device=self.model.device, dtype=self.model.dtype)

    @contextmanager
    def _holding(self, weights: Tensor) -> Iterator[StandInTrainer]:
        trainer = StandInTrainer.idle(training=False)
        with self._loaded(weights), torch.no_grad(), self.autocast(), trainer.driving(self.module.eval()):
            yield trainer

    @contextmanager
    def _loaded(self, weights: Tensor) -> Iterator[None]:
        modes = {layer: layer.training for layer in self.module.modules()}
        self.load(weights)
        try:
            yield
        finally:
            for layer, training in modes.items():
                layer.training = training
            if self.guard is not None:
                self.guard.reset()

    @contextmanager
    def _without_trace(self, weights: Tensor) -> Iterator[None]:
        """For a pass that a Trainer would not make: a site's score must not become the module's best so far."""
        with self._loaded(weights), unchanged(self.module):
            yield

    @contextmanager
    def _as_last_validated(self) -> Iterator[None]:
        """A metric such as the best score so far goes on from one validation to the next, but reaches no client."""
        if not self.validator.stages:
            yield
            return
        whole, metrics = Snapshot(self.module), Snapshot(self._metrics)
        metrics.assign(self._in_metrics)
        if self.guard is not None:  # It has undone them, so that no client sees them.
            whole.assign(self._in_attributes)
        try:
            yield
        finally:
            self._in_metrics = metrics.undo().values
            changes = whole.undo()
            changes.redo()
            self._in_attributes = self._in_attributes | changes.values


def _overridden(ours: Metrics, logged: dict[str, float]) -> Metrics:
    """The module knows best what its outputs mean. Our interval is not one around its figure."""
    stale = {f"{name}_{end}" for name in logged for end in ("low", "high")}
    return {name: value for name, value in ours.items() if name not in stale} | logged


def _over_clients(scores: Sequence[dict[str, float]]) -> Metrics:
    found: Metrics = {}
    for name in dict.fromkeys(itertools.chain(*scores)):
        values = [own[name] for own in scores if name in own]
        ends: dict[str, Callable] = {"worst": min} if name == "accuracy" else {"lowest": min, "highest": max}
        found |= {f"clients/{word}_{name}": over(values) for word, over in {"mean": fmean, **ends}.items()}
    return found


def scores_of(objective: Objective, scored: Scored | None) -> dict[str, float]:
    """The objective's metrics, and its mean loss."""
    if not scored:
        return {}
    found = objective.metrics(scored)
    return found | {"loss": found.get("loss", float(scored.losses.mean()))}
