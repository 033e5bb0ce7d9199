"""Centres, spreads, quantiles and votes from noisy sums. Where the noise drowns the people, each keeps to a default."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fl_lightning.privacy.held_out import NoisySums

EXPONENTS = torch.arange(-10, 20)
"""A number's magnitude is the nearest of these powers of 4."""
MAGNITUDES = torch.cat([4.0 ** EXPONENTS.double(), -(4.0 ** EXPONENTS.double())])
ZERO, MISSING, TEXT = range(len(MAGNITUDES), len(MAGNITUDES) + 3)
DECISIVE = 5.0
"""So many deviations of noise are never met by chance."""
QUANTILE_BINS = 64


@dataclass(frozen=True)
class Scales:
    """For each column: its centre and spread, and whether most of its values are surely numbers, or surely text."""

    centres: Tensor
    spreads: Tensor
    surely_numbers: Tensor
    surely_text: Tensor
    people: float


def most_common(counts: Tensor, deviation: float, priors: Tensor) -> Tensor:
    """The place of the largest count in each row, less what noise alone gives among candidates as unlikely as it."""
    return (counts - deviation * (-2 * priors.log()).sqrt()).argmax(-1)


def scales(values: Tensor, sums: NoisySums, share: float = 1.0) -> Scales:
    """Of each column of `values` (N, C), which holds NaN for what is missing and infinity for text.

    A histogram finds the order of magnitude. Rounds of `_refined` then close in, the more the less noise there is.
    """
    columns, people = values.shape[1], sums.people(0.05 * share)
    counts = sums.counts(_magnitude_bins(values), TEXT + 1, 0.35 * share)
    deviation = sums.deviation(0.35 * share, math.sqrt(columns))
    priors = torch.where(MAGNITUDES > 0, 0.1, 0.003) * 0.4 ** (EXPONENTS - 2).abs().repeat(2).clamp(max=7)
    priors[MAGNITUDES == 1] = 1
    usual = MAGNITUDES[most_common(counts[:, :ZERO], deviation, priors)]
    centres, spreads = usual * 0.9, usual.abs() * 0.7

    numbers = (people - counts[:, MISSING] - counts[:, TEXT]).clamp(1, people)
    rounds = min(max(round(math.log2(people / deviation + 1)) - 1, 1), 12)
    for _ in range(rounds):
        centres, spreads = _refined(values, centres, spreads, numbers, sums, 0.6 * share / rounds)
    lead, margin = counts[:, :MISSING].amax(1) - counts[:, TEXT], 1.5 * DECISIVE * deviation
    surely_numbers = (lead > margin) | (numbers - counts[:, TEXT] > 2 * margin)
    return Scales(centres, spreads, surely_numbers, counts[:, TEXT] - numbers > margin, people)


def quantile(values: Tensor, level: float, sums: NoisySums) -> float:
    """The value below which this share of the people lie. A bell curve stands in where a histogram is too noisy."""
    found = scales(values[:, None], sums, 0.4)
    centre, spread = float(found.centres), float(found.spreads)
    bins = min(max(round(found.people / sums.deviation(0.6) / 2), 8), QUANTILE_BINS)
    edges = torch.linspace(-4, 4, bins + 1, dtype=torch.float64)
    counts = sums.counts(torch.bucketize((values - centre) / spread, edges[1:-1])[:, None], bins, 0.6)[0]
    expected = found.people * torch.special.ndtr(edges).diff()
    doubt = (0.5 * expected + 0.1 * found.people / bins).square()
    counts = (expected + (counts - expected) * doubt / (doubt + sums.deviation(0.6) ** 2)).clamp(min=1e-9)
    below = counts.cumsum(0) / counts.sum()
    place = min(int(torch.searchsorted(below, level)), bins - 1)
    overshoot = (below[place] - level) * counts.sum() / counts[place]
    return centre + spread * float(edges[place + 1] - overshoot * 8 / bins)


def _magnitude_bins(values: Tensor) -> Tensor:
    exponents = (values.abs().log2() / 2).round().nan_to_num().clamp(int(EXPONENTS[0]), int(EXPONENTS[-1]))
    bins = (exponents - EXPONENTS[0]).long() + len(EXPONENTS) * (values < 0)
    return bins.masked_fill(values == 0, ZERO).masked_fill(values.isnan(), MISSING).masked_fill(values.isinf(), TEXT)


def _refined(
    values: Tensor, centres: Tensor, spreads: Tensor, numbers: Tensor, sums: NoisySums, share: float
) -> tuple[Tensor, Tensor]:
    """Each number becomes a point on a circle. Their mean's angle tells the centre, and its length the spread.

    That mean is the characteristic function, whose length for a bell curve is exp(-variance / 2).
    """
    angles = ((values - centres) / spreads).clamp(-2.5, 2.5)
    points = torch.stack([angles.cos(), angles.sin()], dim=2).masked_fill(~values.isfinite()[..., None], 0)
    length = math.sqrt(values.shape[1])
    across, up = (sums.total(points.flatten(1), share, length).view(-1, 2) / numbers[:, None]).T
    noise = sums.deviation(share, length) / numbers
    trust = 1 / (1 + (3 * noise) ** 2)
    radius = torch.hypot(across, up).minimum(1 - (noise / 2).clamp(0.02, 0.5)).clamp(min=0.2)
    return centres + trust * spreads * torch.atan2(up, across), spreads * (-2 * radius.log()).sqrt() ** trust
