"""The privacy loss of a group of records under Poisson sampling: a mixture of Gaussians (Ganesh 2024)."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import logsumexp, ndtr
from scipy.stats import binom

NEGLIGIBLE = 1e-30
"""Numbers of drawn records that are less likely than this are left out. No delta in use comes near it."""
SPREAD = 14
"""Standard deviations on either side of the mixture that are integrated over."""
MOST_TERMS = 2_000_000


@dataclass(frozen=True)
class GaussianMixture:
    """One release to which Binomial(group, rate) of a unit's records each add one clip, against one without them.

    Outputs are in standard deviations of the noise.
    """

    noise_multiplier: float
    rate: float
    group: int

    @cached_property
    def _components(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the weight of each Gaussian."""
        drawn = np.arange(self.group + 1)
        weights = binom.pmf(drawn, self.group, self.rate)
        return drawn[weights > NEGLIGIBLE] / self.noise_multiplier, weights[weights > NEGLIGIBLE]

    def loss(self, outputs: np.ndarray) -> np.ndarray:
        """The log of how much likelier each output is with the group than without. It rises with the output."""
        means, weights = self._components
        return logsumexp(np.log(weights) + means * (outputs[:, None] - means / 2), axis=1)

    def rdp(self, orders: np.ndarray) -> np.ndarray:
        """The Renyi divergence at each order, by quadrature; infinite where that would need too many points."""
        means, _ = self._components
        step = 0.25 / max(means[-1], 1)
        feasible = orders[(orders * means[-1] + 2 * SPREAD) / step * len(means) <= MOST_TERMS]
        divergences = np.full(len(orders), np.inf)
        if len(feasible):
            outputs = np.arange(-SPREAD, feasible.max() * means[-1] + SPREAD, step)
            losses, log_density = self.loss(outputs), np.log(step / np.sqrt(2 * np.pi)) - outputs**2 / 2
            moments = np.array([logsumexp(log_density + order * losses) for order in feasible])
            divergences[np.isin(orders, feasible)] = moments / (feasible - 1)
        return divergences

    @cached_property
    def _distribution(self) -> tuple[np.ndarray, np.ndarray]:
        """Rising losses, and the chance of a loss up to each."""
        means, weights = self._components
        outputs = np.linspace(means[0] - SPREAD, means[-1] + SPREAD, min(MOST_TERMS // len(means), 200_000))
        return self.loss(outputs), 1 - ndtr(means - outputs[:, None]) @ weights

    def cdf(self, losses: np.ndarray) -> np.ndarray:
        return np.interp(losses, *self._distribution, left=0, right=1)

    def mean(self) -> float:
        losses, chances = self._distribution
        return float((losses[1:] + losses[:-1]) / 2 @ np.diff(chances))
