"""Lower bounds on epsilon from an attack's right and wrong guesses."""

import numpy as np
from scipy.special import betaincinv, expit, ndtri
from scipy.stats import binom

from fl_lightning.privacy.accounting import epsilon_of
from fl_lightning.privacy.events import Gaussian


def p_value(epsilon: float, delta: float, *, canaries: int, guesses: int, correct: int) -> float:
    """At most this is the chance of so many correct guesses under (epsilon, delta)-DP.

    It is Corollary 5.4 of Steinke, Nasr and Jagielski (2023).
    """
    tails = binom.sf(np.arange(correct, -1, -1) - 1, guesses, expit(epsilon))
    slack = ((tails[1:] - tails[0]) / np.arange(1, correct + 1)).max(initial=0)
    return min(float(tails[0] + 2 * canaries * delta * slack), 1.0)


def epsilon_lower_bound(delta: float, *, canaries: int, guesses: int, correct: int, risk: float = 0.05) -> float:
    """The largest epsilon that the guesses refute, with this risk of being wrong."""
    low, high = 0.0, 30.0
    while high - low > 1e-4:
        middle = (low + high) / 2
        refuted = p_value(middle, delta, canaries=canaries, guesses=guesses, correct=correct) < risk
        low, high = (middle, high) if refuted else (low, middle)
    return low


def rate_at_most(hits: int, trials: int, risk: float) -> float:
    """Clopper and Pearson's upper limit on a rate, which is wrong with at most this risk."""
    return 1.0 if hits >= trials else float(betaincinv(hits + 1, trials - hits, 1 - risk))


def rate_at_least(hits: int, trials: int, risk: float) -> float:
    """The lower limit, likewise."""
    return 1 - rate_at_most(trials - hits, trials, risk)


def gaussian_epsilon(false_positive_rate: float, false_negative_rate: float, delta: float) -> float:
    """The epsilon of the Gaussian mechanism that allows these error rates and no lower (Nasr et al. 2023).

    Given upper limits of the rates it is a lower bound, but only for a mechanism with a Gaussian trade-off curve.
    """
    mu = -float(ndtri(false_positive_rate) + ndtri(false_negative_rate))
    return epsilon_of([Gaussian(1 / mu)], delta) if mu > 0 else 0.0
