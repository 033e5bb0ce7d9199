"""Scores a reading of an update against the update itself."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Correlation(NamedTuple):
    """How alike a reading and an update are.

    Attributes:
        value: The size of their correlation, from 0 to 1.
        spread: The standard deviation of Fisher's z for a reading whose values are in random order.
    """

    value: float
    spread: float

    @property
    def z(self) -> float:
        """How many standard deviations it lies above chance."""
        return math.atanh(min(self.value, 1 - 1e-12)) / self.spread

    def floor(self, z: float) -> float:
        """The correlation that lies so many standard deviations above chance."""
        return math.tanh(z * self.spread)


def update_correlation(reading: Tensor, update: Tensor, known: Tensor, sizes: Sequence[int]) -> Correlation:
    """The partial correlation of two flat vectors, which no scale or offset of the reading changes.

    Args:
        reading: What an adversary made of a message.
        update: What the client put into it.
        known: What the adversary had before, such as an older model. Agreement through this does not count.
        sizes: The length of each layer. Neither a layer's mean nor its spread counts as knowledge of its values.
    """
    reading, update, known = (_centred(vector, sizes) for vector in (reading, update, known))
    known /= known.norm().clamp(min=1e-300)
    for vector in (reading, update):
        vector.addcmul_(vector @ known, known, value=-1)
    energy = float((reading @ reading) * (update @ update))
    layers = zip(reading.split(list(sizes)), update.split(list(sizes)), strict=True)
    variance = sum(float((read @ read) * (true @ true)) / max(len(read) - 1, 1) for read, true in layers)
    if not (0 < energy < math.inf and variance > 0):
        return Correlation(0.0, math.inf)
    free_values = energy / variance
    return Correlation(min(abs(float(reading @ update)) / math.sqrt(energy), 1.0), max(free_values - 3, 0.25) ** -0.5)


def _centred(vector: Tensor, sizes: Sequence[int]) -> Tensor:
    centred = vector.detach().cpu().to(torch.float64, copy=True)
    for layer in centred.split(list(sizes)):
        layer -= layer.mean()
    return centred
