"""Reads the scale of a client's inputs off a linear first layer, which also shows whether they are the right ones.

Under SGD each row of that layer's update is a weighted sum of inputs, whatever the loss, the labels, the dropout and
the number of steps, and the bias's update is the sum of the weights. Both are linear in the inputs' gain and offset.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fl_lightning.engine.data.batches import inputs_of
from fl_lightning.engine.data.samples import Samples

MOST_EXAMPLES, FEWEST_VALUES = 256, 8
TOLERANCE = 2e-3
"""The share of the update that may be left unexplained."""


class Scale(NamedTuple):
    """The layer got `gain * input + offset`, with one of each for a channel, and lost `decay` of its weights."""

    gain: Tensor
    offset: Tensor
    decay: float

    @property
    def is_identity(self) -> bool:
        return bool((self.gain - 1).abs().max() < 0.01 and self.offset.abs().max() < 0.01)


def scale_of(weights: Mapping[str, Tensor], update: Mapping[str, Tensor], samples: Samples) -> Scale | None:
    """None unless the first layer is linear, and its update is made of some of these examples and nothing else."""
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
    most = min(MOST_EXAMPLES, rows.shape[1] // 2)

    def values(batch: object) -> Tensor:
        inputs = inputs_of(batch).cpu().double()
        return inputs.reshape(len(inputs), channels, -1).transpose(0, 1)

    if len(samples) <= most:
        return values(samples.whole())
    _, strengths, axes = torch.linalg.svd(rows - rows.mean(1, keepdim=True), full_matrices=False)
    axes, closeness = axes[:most][strengths[:most] > 1e-4 * strengths[0]], []
    for batch in samples.batches(MOST_EXAMPLES):
        first = values(batch)[0]
        centred = torch.nn.functional.normalize(first - first.mean(1, keepdim=True), dim=1)
        closeness.append((centred @ axes.T).norm(dim=1))
    return values(samples.batch(torch.cat(closeness).topk(min(most, 2 * len(axes) + 1)).indices))
