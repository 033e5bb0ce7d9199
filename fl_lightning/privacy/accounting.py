"""Renyi accounting of the sampled Gaussian mechanism, on Opacus's analysis."""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from fl_lightning.errors import UserError

ORDERS = np.array(
    [1 + tenths / 10 for tenths in range(1, 100)] + list(range(11, 64)) + [64, 80, 96, 128, 192, 256, 384, 512, 1024]
)
"""Opacus's own orders stop at 63, which keeps epsilon above 0.1 however large the noise."""

NOISE_RANGE = (1e-9, 1e5)
"""The noise multipliers that calibration searches."""


@dataclass(frozen=True, order=True)
class Gaussian:
    """`steps` releases with noise of `noise_multiplier` times the sensitivity, each on a Poisson sample at `rate`."""

    noise_multiplier: float
    rate: float = 1.0
    steps: int = 1

    def rdp(self, orders: np.ndarray = ORDERS) -> np.ndarray:
        if not self.steps:
            return np.zeros(len(orders))
        return self.steps * _step_rdp(self.noise_multiplier, self.rate, tuple(orders.tolist()))


@functools.lru_cache(maxsize=4096)
def _step_rdp(noise_multiplier: float, rate: float, orders: tuple[float, ...]) -> np.ndarray:
    if noise_multiplier < 1e-100:
        return np.full(len(orders), math.inf)
    unsampled = np.array(orders) / (2 * noise_multiplier**2)
    if rate >= 1:
        return unsampled
    from opacus.accountants.analysis.rdp import compute_rdp

    sampled = np.asarray(compute_rdp(q=rate, noise_multiplier=noise_multiplier, steps=1, orders=list(orders)))
    # Sampling never costs more than taking everything, which also stands in where the series breaks down.
    return np.fmin(sampled, unsampled).clip(min=0)


def conversion(orders: np.ndarray, delta: float) -> np.ndarray:
    """What turning Renyi DP at each order into (epsilon, delta) adds (Balle et al. 2020, Theorem 21)."""
    return np.log1p(-1 / orders) - (math.log(delta) + np.log(orders)) / (orders - 1)


def epsilon_of(events: Iterable[Gaussian], delta: float) -> float:
    rdp = sum((event.rdp() for event in events), np.zeros(len(ORDERS)))
    # Total variation is at most sqrt(1 - exp(-KL)) (Bretagnolle and Huber). Within delta, epsilon is 0.
    if -math.expm1(-rdp.min()) < delta**2:
        return 0.0
    return max(float((rdp + conversion(ORDERS, delta)).min()), 0.0)


def least_noise(is_enough: Callable[[float], bool], low: float = NOISE_RANGE[0]) -> float | None:
    """The smallest noise multiplier that is enough, to within 0.1%, or None if there is none in range."""
    high = max(low, 1.0)
    # Grown from 1 rather than bisected from the top: Opacus's series are slowest at very large noise.
    while not is_enough(high):
        low, high = high, high * 4
        if high > NOISE_RANGE[1]:
            return None
    while high / low > 1.001:
        middle = max(math.sqrt(low * high), high / 8)
        low, high = (low, middle) if is_enough(middle) else (middle, high)
    return high


def calibrate(target_epsilon: float, delta: float, schedules: Iterable[tuple[float, int]]) -> float:
    """The least noise multiplier that keeps every (rate, steps) schedule within the target."""
    most_steps: dict[float, int] = {}
    for rate, steps in schedules:
        most_steps[rate] = max(steps, 1, most_steps.get(rate, 0))
    noise, covered_steps = NOISE_RANGE[0], 0
    for rate, steps in sorted(most_steps.items(), reverse=True):
        if steps <= covered_steps:
            continue
        covered_steps = steps

        def is_enough(candidate: float, rate: float = rate, steps: int = steps) -> bool:
            return epsilon_of([Gaussian(candidate, rate, steps)], delta) <= target_epsilon

        if not is_enough(noise):
            noise = least_noise(is_enough, noise) or unreachable(target_epsilon, delta)
    return noise


def unreachable(target_epsilon: float, delta: float) -> NoReturn:
    raise UserError(
        f"target_epsilon {target_epsilon:g} cannot be reached at delta {delta:g} with a noise multiplier up to"
        f" {NOISE_RANGE[1]:g}; raise target_epsilon or delta, or train for fewer rounds"
    )
