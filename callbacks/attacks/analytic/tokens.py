"""A client's tokens, from an embedding's update: only the rows that were looked up get a gradient."""

import torch
from torch import Tensor

STANDS_OUT = 5.0
MOST_VALUES = 2**21
"""So many are worked on at once, since an embedding can be half of a model."""


def used_rows(update: Tensor, rounding: float) -> Tensor:
    """Which rows of an embedding were looked up.

    Args:
        update: The embedding's increment, without weight decay.
        rounding: The most that rounding leaves in a row that got no gradient.
    """
    # A quantizer has no level at zero, so it turns an idle row into a constant one.
    offset = update[:, :: -(-update.numel() // MOST_VALUES)].median() if update.all() else 0
    parts = update.split(max(MOST_VALUES // update.shape[1], 1))
    sizes = torch.cat([(part - offset).square().mean(1).sqrt() for part in parts])
    idle = sizes <= rounding
    if idle.any():
        return ~idle
    # Under noise, or where the output layer shares the weights, every row moves, and the used ones move most.
    levels = sizes.log()
    typical, spread = levels.quantile(0.25), (levels.quantile(0.4) - levels.quantile(0.1)) / 1.03
    return levels > typical + (STANDS_OUT + 0.67) * spread


def overlap(found: Tensor, truth: Tensor) -> float:
    """The Jaccard index of two sets, each given as a mask. It is 1 only if they are the same."""
    return float((found & truth).sum() / (found | truth).sum().clamp(min=1))


def best_blind_overlap(frequencies: Tensor, truth: Tensor) -> float:
    """The best of the answers that need no update: the commonest so many public tokens, up to all of them."""
    hits = truth[frequencies.argsort(descending=True, stable=True)].cumsum(0)
    unions = torch.arange(1, len(truth) + 1) + truth.sum() - hits
    return float((hits / unions).max())
