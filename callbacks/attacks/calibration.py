"""Finds the scale of a tapped message whose range is not known."""

import math
from collections.abc import Callable
from functools import cache

import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from torch import Tensor

OCTAVES = range(-20, 9)
"""The scale is sought between these powers of two times the first, public range."""
BARELY_MOVED, STILL_THERE = 0.9, 0.1
"""Cosines between a model and its initial weights."""
WEAK = 0.75
"""A model is weak if no scale brings its loss below this share of a blank model's."""


def scale_by_loss(loss: Callable[[float], float]) -> float:
    """The scale with the lowest loss: the best power of two, refined between its neighbours."""

    @cache
    def at(octave: float) -> float:
        value = loss(2.0**octave)
        return value if math.isfinite(value) else 1e30

    coarse = min(OCTAVES, key=at)
    fine = minimize_scalar(at, bounds=(coarse - 1, coarse + 1), method="bounded", options={"xatol": 0.01})
    return 2.0 ** min(coarse, float(fine.x), key=at)


def scale_of_model(reading: Tensor, untrained: Tensor, loss: Callable[[float], float]) -> float:
    """The scale of a whole model's weights.

    A weak model's loss is no guide, since it is lowest where the model says nothing. But such a model is still its
    initial weights plus steps that are nearly unrelated to them, so the right scale gives those their own length.

    Args:
        reading: The weights, at any scale.
        untrained: The initial weights, less what weight decay has taken since.
        loss: On public examples, at a given scale.
    """
    reading, untrained, loss = reading.double(), untrained.double(), cache(loss)
    cosine = float(F.cosine_similarity(reading, untrained, dim=0, eps=1e-100))
    if not cosine > STILL_THERE:
        return scale_by_loss(loss)
    by_initial_weights = float(untrained @ untrained / (untrained @ reading))
    if cosine > BARELY_MOVED:
        return by_initial_weights
    by_loss = scale_by_loss(loss)
    return by_loss if loss(by_loss) < WEAK * loss(0.0) else by_initial_weights
