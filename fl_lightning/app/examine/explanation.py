"""Measures how well some examples explain an update. Scoring needs the client's real inputs, and this checks them."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from fl_lightning.engine.api.layout import FlatModel
from fl_lightning.engine.data.batches import inputs_of, labels_of, placed
from fl_lightning.engine.data.samples import Samples
from fl_lightning.engine.evaluation import class_labels, logits_of
from fl_lightning.engine.metrics import example_losses

MOST_EXAMPLES = 128


@dataclass(frozen=True)
class Step:
    """One recorded update, as two flat vectors."""

    before: Tensor
    after: Tensor
    steps: int


class Explainer:
    """Compares an update with the gradient of some examples. It is 1 for one plain step on exactly those."""

    def __init__(self, module: LightningModule) -> None:
        self.module = copy.deepcopy(module)
        self.model = FlatModel(self.module)
        for layer in self.module.modules():
            if isinstance(layer, nn.modules.dropout._DropoutNd):
                layer.eval()

    def cosine(self, step: Step, samples: Samples, prepare: Callable[[Tensor], Tensor] | None = None) -> float:
        """NaN where the module is no classifier. The inputs first pass through `prepare`."""
        if (gradient := self._gradient(step, samples, prepare)) is None:
            return math.nan
        descent = (step.before - step.after)[: len(gradient)].double()
        return float(gradient @ descent / (gradient.norm() * descent.norm()).clamp(min=1e-300))

    def learning_rate(self, step: Step, samples: Samples) -> float:
        """That of plain SGD, by least squares. It means something only where the cosine is near 1."""
        gradient = self._gradient(step, samples, None)
        assert gradient is not None
        descent = (step.before - step.after)[: len(gradient)].double()
        return float(gradient @ descent / gradient.square().sum()) / step.steps

    def _gradient(self, step: Step, samples: Samples, prepare: Callable[[Tensor], Tensor] | None) -> Tensor | None:
        # The gradient halfway along the update stands in for the mean of several steps.
        self.model.load(step.before if step.steps == 1 else (step.before + step.after) / 2)
        spread = torch.linspace(0, len(samples) - 1, min(len(samples), MOST_EXAMPLES)).round().long()
        batch = placed(samples.raw().batch(spread), self.model.device, self.model.dtype)
        inputs = inputs_of(batch) if prepare is None else prepare(inputs_of(batch))
        logits = logits_of(self.module, inputs)
        if (labels := class_labels(logits, labels_of(batch))) is None or logits is None or not logits.requires_grad:
            return None
        trained = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        parts = torch.autograd.grad(example_losses(logits, labels).mean(), trained, materialize_grads=True)
        return torch.cat([part.reshape(-1) for part in parts]).double()
