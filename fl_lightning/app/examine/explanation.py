"""Measures how well some examples explain an update. Scoring needs the client's real inputs, and this checks them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from fl_lightning.engine.api.layout import FlatModel
from fl_lightning.engine.data.batches import inputs_of
from fl_lightning.engine.data.samples import Samples
from fl_lightning.engine.module.copying import copy_of
from fl_lightning.engine.module.stand_in import StandInTrainer, call_step, loss_of, transferred
from fl_lightning.engine.server.noise import is_noise

MOST_SPANNING, FEWEST_VALUES = 256, 8
TOLERANCE = 2e-3
"""The share of the update that may be left unexplained."""
MOST_EXAMPLES = 128
CLOSE, EXACT = 0.9, 0.9999
"""Cosines between an update and a gradient. Other X-rays of the same classes reach 0.98: only the second is proof."""
ADAMS_EPSILON = 1e-8

Prepare = Callable[[Tensor], Tensor]


class Scale(NamedTuple):
    """The layer got `gain * input + offset`, with one of each for a channel, and lost `decay` of its weights."""

    gain: Tensor
    offset: Tensor
    decay: float

    @property
    def is_identity(self) -> bool:
        return bool((self.gain - 1).abs().max() < 0.01 and self.offset.abs().max() < 0.01)


def scale_of(weights: Mapping[str, Tensor], update: Mapping[str, Tensor], samples: Samples) -> Scale | None:
    """None unless the first layer is linear, and its update is made of some of these examples and nothing else.

    Under SGD each row of that update is a weighted sum of inputs, whatever the loss, the labels, the dropout and the
    number of steps, and the bias's update is the sum of the weights. Both are linear in the inputs' gain and offset.
    """
    example = inputs_of(samples.head(1).whole())
    name = next((name for name, tensor in weights.items() if tensor.ndim > 1), "")
    bias, channels = name.removesuffix("weight") + "bias", example.shape[1] if example.ndim == 4 else 1
    if bias not in update or update[name].shape[1:] != (example.numel(),) or example.numel() < channels * FEWEST_VALUES:
        return None
    moved, start = (
        part[name].cpu().double().unflatten(1, (channels, -1)).transpose(0, 1) for part in (update, weights)
    )
    inputs = _nearest(samples, moved[0], channels)
    basis = torch.cat([inputs, torch.ones_like(inputs[:, :1])], 1)
    inverse = torch.linalg.pinv(basis, rtol=1e-7)

    # Weight decay adds a multiple of the weights, which lie outside the examples' span.
    outside, start_outside = (rows - rows @ inverse @ basis for rows in (moved, start))
    decay = (outside * start_outside).sum() / start_outside.square().sum().clamp(min=1e-300)
    moved, totals = moved - decay * start, update[bias].cpu().double() - decay * weights[bias].cpu().double()
    if not (outside - decay * start_outside).norm() < TOLERANCE * moved.norm():
        return None
    shares = moved @ inverse
    sums = torch.stack([shares[..., :-1].sum(2), shares[..., -1]])
    fit = sums @ totals / totals.square().sum()
    explained = (sums - fit[..., None] * totals).norm() < 10 * TOLERANCE * sums.norm()
    return Scale(fit[0], fit[1], -float(decay)) if explained and (fit[0] > 0).all() else None


def _nearest(samples: Samples, rows: Tensor, channels: int) -> Tensor:
    """The examples (channels, N, values) that are closest to the rows' span: too few to span it by chance."""
    most = min(MOST_SPANNING, rows.shape[1] // 2)

    def values(batch: object) -> Tensor:
        inputs = inputs_of(batch).cpu().double()
        return inputs.reshape(len(inputs), channels, -1).transpose(0, 1)

    if len(samples) <= most:
        return values(samples.whole())
    _, strengths, axes = torch.linalg.svd(rows - rows.mean(1, keepdim=True), full_matrices=False)
    axes, closeness = axes[:most][strengths[:most] > 1e-4 * strengths[0]], []
    for batch in samples.batches(MOST_SPANNING):
        first = values(batch)[0]
        centred = torch.nn.functional.normalize(first - first.mean(1, keepdim=True), dim=1)
        closeness.append((centred @ axes.T).norm(dim=1))
    return values(samples.batch(torch.cat(closeness).topk(min(most, 2 * len(axes) + 1)).indices))


@dataclass(frozen=True)
class Step:
    """One recorded update, as two flat vectors."""

    before: Tensor
    after: Tensor
    steps: int


class Explainer:
    """Compares an update with the gradient of some examples."""

    def __init__(self, module: LightningModule) -> None:
        self.module = copy_of(module)
        self.model = FlatModel(self.module)
        for layer in self.module.modules():
            if isinstance(layer, nn.modules.dropout._DropoutNd):
                layer.eval()

    def cosine(self, step: Step, samples: Samples, prepare: Prepare | None = None) -> float:
        """1 for one step of SGD or Adam on exactly these examples, and NaN where they give no gradient.

        Values that the update leaves out do not count. Inputs of (inputs, labels) batches first pass through `prepare`.
        """
        gradient = self._gradient(step, samples, prepare)
        return math.nan if gradient is None else self._best_direction(step, gradient)[0]

    def optimizer(self, step: Step, samples: Samples) -> tuple[Literal["sgd", "adam"], float] | None:
        """The optimizer and its learning rate, by least squares, where one of these two explains the update."""
        if (gradient := self._gradient(step, samples, None)) is None:
            return None
        descent = self._descent(step)
        for name, direction in _directions(gradient).items():
            if _cosine(direction, descent) > CLOSE:
                return name, float(direction @ descent / direction.square().sum()) / step.steps
        return None

    def scale(self, step: Step, samples: Samples) -> Scale | None:
        """What training did to the examples, where a linear first layer shows it."""
        named = self.model.layout.named
        return scale_of(named(step.before), named(step.after - step.before), samples.raw())

    def confirms(self, step: Step, samples: Samples) -> bool:
        """Whether the update holds these examples as they are, or noise, and nothing else that an attack could find."""
        if (gradient := self._gradient(step, samples, None)) is None:
            return False
        cosine, direction = self._best_direction(step, gradient)
        descent = self._descent(step)
        rest = descent - direction * (direction @ descent) / direction.square().sum().clamp(min=1e-300)
        if cosine >= EXACT or is_noise(rest, self.model.layout.parameters):
            return True
        # The first layer says nothing of the labels, and wrong ones turn the gradient away.
        return cosine > 0.5 and (scale := self.scale(step, samples)) is not None and scale.is_identity

    def _best_direction(self, step: Step, gradient: Tensor) -> tuple[float, Tensor]:
        descent = self._descent(step)
        directions = [own * (descent != 0) for own in _directions(gradient).values()]
        return max(((_cosine(own, descent), own) for own in directions), key=lambda pair: pair[0])

    def _descent(self, step: Step) -> Tensor:
        return (step.before - step.after)[: self.model.layout.trained_size].double()

    def _gradient(self, step: Step, samples: Samples, prepare: Prepare | None) -> Tensor | None:
        # The gradient halfway along the update stands in for the mean of several steps.
        self.model.load(step.before if step.steps == 1 else (step.before + step.after) / 2)
        spread = torch.linspace(0, len(samples) - 1, min(len(samples), MOST_EXAMPLES)).round().long()
        batch = samples.raw().batch(spread)
        loss = self._loss(batch if prepare is None else (prepare(batch[0]), batch[1]))
        if loss is None or not loss.requires_grad:
            return None
        trained = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        parts = torch.autograd.grad(loss, trained, materialize_grads=True)
        return torch.cat([part.to_dense().reshape(-1) for part in parts]).double()

    def _loss(self, batch: Any) -> Tensor | None:
        with StandInTrainer.idle().driving(self.module):
            batch = transferred(self.module, batch, device=self.model.device, dtype=self.model.dtype)
            return loss_of(call_step(self.module.training_step, batch, 0))


def _directions(gradient: Tensor) -> dict[Literal["sgd", "adam"], Tensor]:
    """Where each optimizer's first step goes."""
    return {"sgd": gradient, "adam": gradient / (gradient.abs() + ADAMS_EPSILON)}


def _cosine(first: Tensor, second: Tensor) -> float:
    return float(first @ second / (first.norm() * second.norm()).clamp(min=1e-300))
