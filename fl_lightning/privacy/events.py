"""What a mechanism did, in the form that the accountants read."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from fl_lightning.privacy.mixture import GaussianMixture

ORDERS = np.array(
    [1 + tenths / 10 for tenths in range(1, 100)] + list(range(11, 64)) + [64, 80, 96, 128, 192, 256, 384, 512, 1024]
)
"""Opacus's own orders stop at 63, which keeps epsilon above 0.1 however large the noise."""


@dataclass(frozen=True, order=True)
class Gaussian:
    """Releases of a sum with Gaussian noise.

    Args:
        noise_multiplier: The noise's standard deviation, as a multiple of what one record or client adds to the sum.
        rate: The chance that it is in a release, by Poisson sampling.
        steps: How many releases there are.
        group: How many such contributions the protected unit makes, each sampled on its own.
    """

    noise_multiplier: float
    rate: float = 1.0
    steps: int = 1
    group: int = 1

    def rdp(self, orders: np.ndarray = ORDERS) -> np.ndarray:
        """The Renyi loss at each order."""
        if not self.steps:
            return np.zeros(len(orders))
        return self.steps * _step_rdp(self.noise_multiplier, self.rate, self.group, tuple(orders.tolist()))

    def dominates(self, other: "Gaussian") -> bool:
        """Whether this loses at least as much privacy as the other, by any measure."""
        heavier = self.rate >= other.rate and self.steps >= other.steps and self.group >= other.group
        return heavier and self.noise_multiplier <= other.noise_multiplier


@functools.lru_cache(maxsize=4096)
def _step_rdp(noise_multiplier: float, rate: float, group: int, orders: tuple[float, ...]) -> np.ndarray:
    if noise_multiplier < 1e-100:
        return np.full(len(orders), math.inf)
    unsampled = np.array(orders) * group**2 / (2 * noise_multiplier**2)
    if rate >= 1:
        return unsampled
    if group > 1:
        sampled = GaussianMixture(noise_multiplier, rate, group).rdp(np.array(orders))
    else:
        sampled = _sampled_rdp(noise_multiplier, rate, np.array(orders))
    # Sampling never costs more than taking everything, which also stands in where the series breaks down.
    return np.fmin(sampled, unsampled).clip(min=0)


def _sampled_rdp(noise_multiplier: float, rate: float, orders: np.ndarray) -> np.ndarray:
    """Opacus's sums. At fractional orders they are slow series, and quadrature gives the same values."""
    from opacus.accountants.analysis.rdp import compute_rdp

    integrated = (orders % 1 > 0) & (orders < 12) & (0.1 <= noise_multiplier <= 1000) & (rate > 0)
    losses = np.empty(len(orders))
    if integrated.any():
        losses[integrated] = GaussianMixture(noise_multiplier, rate, 1).rdp(orders[integrated])
    summed = orders[~integrated].tolist()
    losses[~integrated] = compute_rdp(q=rate, noise_multiplier=noise_multiplier, steps=1, orders=summed)
    return losses
