"""A clip that follows a quantile of the updates' norms, from votes that share their noise (Andrew et al. 2021)."""

import math
from dataclasses import dataclass

from torch import Tensor

from fl_lightning.callbacks.defenses.update_clipping import clipped

LEARNING_RATE = 0.2
SHARE_NOISE = 1 / 20
"""The noise that the share of unclipped updates aims at."""
TOLERATED_NOISE = 0.25
"""A noisier share, as in a small cohort, gets shorter steps: the clip would otherwise wander without bound."""
LEAST_WEIGHT, MOST_WEIGHT = 0.01, 0.5


@dataclass(kw_only=True)
class AdaptiveClip:
    """The vote is one more coordinate of the update, and the two together have a norm of at most `bound`.

    Noise in proportion to `bound` therefore pays for both, whoever adds it.
    """

    clip: float
    quantile: float
    noise: float
    """The standard deviation of the noise in the cohort's mean, as a multiple of the bound."""

    @property
    def vote_weight(self) -> float:
        """The vote's length, as a share of the bound."""
        return min(max(self.noise / (2 * SHARE_NOISE), LEAST_WEIGHT), MOST_WEIGHT)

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
        rate = LEARNING_RATE / max(self.noise / (2 * self.vote_weight) / TOLERATED_NOISE, 1)
        self.clip *= math.exp(-rate * (unclipped - self.quantile))
