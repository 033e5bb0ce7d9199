"""A lower bound on epsilon from guesses about canaries in one run (Steinke, Nasr and Jagielski 2023)."""

import numpy as np
from scipy.special import expit
from scipy.stats import binom


def p_value(epsilon: float, delta: float, *, canaries: int, guesses: int, correct: int) -> float:
    """At most this is the chance of so many correct guesses under (epsilon, delta)-DP: their Corollary 5.4."""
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
