"""A Renyi filter (Feldman and Zrnic 2021): noise may adapt to earlier releases within a budget fixed beforehand."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fl_lightning.privacy.accounting import ORDERS, Gaussian, conversion, least_noise, unreachable


@dataclass(frozen=True)
class RenyiFilter:
    """One order, chosen before training and never again, and the Renyi loss that may be spent at it."""

    order: float
    budget: float
    rate: float

    @classmethod
    def for_target(
        cls, epsilon: float, delta: float, *, rate: float, steps: int, beside: float = 0.0
    ) -> tuple[Self, float]:
        """The filter whose order allows the least constant noise over `steps` releases, and that noise.

        It leaves room for one Gaussian release whose sensitivity over its noise is `beside`.
        """
        budgets = epsilon - conversion(ORDERS, delta) - ORDERS * beside**2 / 2

        def slack(noise: float) -> np.ndarray:
            return budgets / Gaussian(noise, rate, steps).rdp().clip(min=1e-300)

        noise = least_noise(lambda noise: bool(slack(noise).max() >= 1)) or unreachable(epsilon, delta)
        best = int(slack(noise).argmax())
        return cls(float(ORDERS[best]), float(budgets[best]), rate), noise

    def cost(self, noise_multiplier: float) -> float:
        return float(Gaussian(noise_multiplier, self.rate).rdp(np.array([self.order]))[0])

    def fit(self, wanted: float, *, spent: float, later_steps: int, most_noise: float) -> float:
        """Raises the noise until the later releases still fit at `most_noise`. The last release spends the rest."""
        available = (self.budget - spent - later_steps * self.cost(most_noise)) * (1 - 1e-12)
        if later_steps and self.cost(wanted) <= available:
            return wanted
        needed = least_noise(lambda noise: self.cost(noise) <= available)
        return most_noise if needed is None else min(needed, most_noise)
