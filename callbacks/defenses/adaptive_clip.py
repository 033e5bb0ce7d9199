"""A clip that follows a quantile of the updates' norms, from votes that share their noise (Andrew et al. 2021)."""

import math
from dataclasses import dataclass

from torch import Tensor

from fl_lightning.callbacks.defenses.update_clipping import clipped

LEARNING_RATE = 0.2
COUNT_NOISE = 1 / 20
"""The noise that the count of votes aims at, as a share of the cohort."""
LEAST_WEIGHT, MOST_WEIGHT = 0.01, 0.5


@dataclass(kw_only=True)
class AdaptiveClip:
    """The vote is one more coordinate of the update, and the two together have a norm of at most `bound`.

    Noise in proportion to `bound` therefore pays for both, whoever adds it.
    """

    clip: float
    quantile: float
    vote_weight: float
    """The vote's length, as a share of the bound."""

    @staticmethod
    def weight_for(noise_multiplier: float, cohort: float) -> float:
        """A vote of weight w under this noise on the sum is a count with a noise of noise_multiplier / (2 w)."""
        return min(max(noise_multiplier / (2 * COUNT_NOISE * cohort), LEAST_WEIGHT), MOST_WEIGHT)

    @property
    def bound(self) -> float:
        return self.clip / math.sqrt(1 - self.vote_weight**2)

    def clip_and_vote(self, values: Tensor) -> tuple[Tensor, float]:
        """A blank update abstains: it is the guarantee's neighbour, and must add nothing to either sum."""
        norm = float(values.cpu().double().norm())
        vote = 0 if norm == 0 or not math.isfinite(norm) else 1 if norm <= self.clip else -1
        return clipped(values, self.clip).clone(), vote * self.vote_weight * self.bound

    def follow(self, mean_vote: float) -> None:
        """Takes a geometric step towards the quantile, from the noisy mean of the votes."""
        unclipped = 0.5 + mean_vote / (2 * self.vote_weight * self.bound)
        self.clip *= math.exp(-LEARNING_RATE * (min(max(unclipped, 0.0), 1.0) - self.quantile))
