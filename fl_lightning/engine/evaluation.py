"""Measures a set of weights on held-out data."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from fl_lightning.engine.api.layout import FlatModel
from fl_lightning.engine.data.batches import inputs_of, labels_of, placed, size_of
from fl_lightning.engine.data.federated import Task
from fl_lightning.engine.data.samples import ArraySamples, Samples
from fl_lightning.engine.local.stand_in import StandInTrainer, call_step, loss_of
from fl_lightning.engine.metrics import classification_metrics, example_losses
from fl_lightning.engine.processes import Processes

BATCH_SIZE = 128


def class_labels(logits: Any, labels: Tensor | None) -> Tensor | None:
    """The labels in the form that `example_losses` takes, or None if this is no classifier's output."""
    if not isinstance(logits, Tensor) or logits.ndim != 2 or labels is None:
        return None
    if labels.shape == logits.shape:
        return labels.long() if bool(((labels == 0) | (labels == 1)).all()) else None
    is_class_id = not labels.is_floating_point() and labels.numel() == len(logits) and logits.shape[1] > 1
    return labels.flatten().long() if is_class_id else None


def logits_of(module: LightningModule, inputs: Tensor) -> Tensor | None:
    """`forward`'s output as (N, classes), or None where the module has no forward that takes the inputs alone."""
    try:
        output = module(inputs)
    except (NotImplementedError, TypeError):
        return None
    output = getattr(output, "logits", output)
    return output.reshape(len(inputs), -1) if isinstance(output, Tensor) and output.ndim in (1, 2) else None


class Evaluator:
    """Scores a classifier from its `forward`, and any module by what its validation or test step logs."""

    def __init__(
        self,
        model: FlatModel,
        module: LightningModule,
        autocast: Callable[[], AbstractContextManager],
        task: Task | None = None,
    ) -> None:
        self.model, self.module, self.autocast = model, module, autocast
        self.task = task
        steps = [name for name in ("validation_step", "test_step") if is_overridden(name, module, LightningModule)]
        self.own_step = steps[0] if steps else None
        self.predictor: Callable[[Tensor], Callable[[Tensor], Tensor]] | None = None
        """A faster way from weights to the logits of unscaled inputs, where the local trainer has one."""

    def score(self, weights: Tensor, samples: Samples, processes: Processes | None = None) -> dict[str, float]:
        """Given `processes`, every one of them must make this call, and each takes a part of the batches."""
        predictions = self.predict(weights, samples, processes)
        result = self._stepped(weights, samples, self.own_step) if self.own_step else {}
        if predictions is not None:
            result |= classification_metrics(
                *predictions, medical=self.task is not None and self.task.medical, task=self.task
            )
        elif "loss" not in result:
            result["loss"] = self.loss(weights, samples)
        return result

    def loss(self, weights: Tensor, samples: Samples) -> float:
        predictions = self.predict(weights, samples)
        if predictions is not None:
            return float(example_losses(*predictions).mean())
        return self._stepped(weights, samples, "training_step").get("loss", math.nan)

    def predict(
        self, weights: Tensor, samples: Samples, processes: Processes | None = None
    ) -> tuple[Tensor, Tensor] | None:
        """Logits and labels on the CPU, or None if the module is no classifier."""
        processes = processes or Processes()
        batches = torch.arange(len(samples)).split(BATCH_SIZE)
        share = math.ceil(len(batches) / processes.count)
        mine = self._predictions(weights, samples, batches[processes.rank * share : (processes.rank + 1) * share])
        gathered = [pair for part in processes.gather(list(mine)) for pair in part]
        pairs = [pair for pair in gathered if pair is not None]
        if len(pairs) < len(gathered):
            return None
        return torch.cat([pair[0] for pair in pairs]), torch.cat([pair[1] for pair in pairs])

    def _predictions(
        self, weights: Tensor, samples: Samples, batches: Sequence[Tensor]
    ) -> Iterator[tuple[Tensor, Tensor] | None]:
        if self.predictor is not None and isinstance(samples, ArraySamples):
            with torch.no_grad(), self.autocast():
                predict = self.predictor(weights)
                for inputs, known in (samples.take(samples.indices[positions]) for positions in batches):
                    yield predict(inputs).to(self.model.dtype).cpu(), known.cpu()
            return
        with self._holding(weights):
            for positions in batches:
                batch = self._prepared(samples.batch(positions))
                labels = labels_of(batch)
                logits = logits_of(self.module, inputs_of(batch)) if labels is not None else None
                labels = class_labels(logits, labels)
                if logits is None or labels is None:
                    yield None
                    return
                yield logits.to(self.model.dtype).cpu(), labels.cpu()

    def _stepped(self, weights: Tensor, samples: Samples, step: str) -> dict[str, float]:
        stage = step.removesuffix("_step")
        with self._holding(weights) as trainer:
            if stage != "training":
                getattr(self.module, f"on_{stage}_epoch_start")()
            for index, batch in enumerate(samples.batches(BATCH_SIZE)):
                trainer.examples = size_of(batch)
                output = call_step(getattr(self.module, step), self._prepared(batch), index)
                if stage == "training" and (loss := loss_of(output)) is not None:
                    trainer.log("loss", loss)
            if stage != "training":
                getattr(self.module, f"on_{stage}_epoch_end")()
            return trainer.means()

    def _prepared(self, batch: Any) -> Any:
        batch = placed(self.module.on_before_batch_transfer(batch, 0), self.model.device, self.model.dtype)
        return self.module.on_after_batch_transfer(batch, 0)

    @contextmanager
    def _holding(self, weights: Tensor) -> Iterator[StandInTrainer]:
        trainer = StandInTrainer(training=False)
        modes = {each: each.training for each in self.module.modules()}
        self.model.load(weights)
        self.module.eval()
        try:
            with torch.no_grad(), self.autocast(), trainer.driving(self.module):
                yield trainer
        finally:
            for each, training in modes.items():
                each.training = training
