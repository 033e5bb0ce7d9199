"""Tight accounting of sampled Gaussians, by Opacus's composition of privacy loss variables (Gopi et al. 2021)."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.fft import next_fast_len

from fl_lightning.privacy.events import Gaussian
from fl_lightning.privacy.mixture import GaussianMixture
from fl_lightning.privacy.profile import TabulatedProfile

MOST_POINTS = 2**22
LARGEST_LOSS = 600
"""Above this, e^loss leaves float64."""
SMALLEST_DELTA = 1e-11
"""Below this, the transform's rounding errors would decide."""
KEPT_POINTS = 1000


def compose(
    events: Sequence[Gaussian], delta: float, *, largest_loss: float, tolerance: float
) -> tuple[float, TabulatedProfile] | None:
    """Upper bounds on epsilon and on the whole profile, or None where the method does not reach.

    Args:
        events: What was released.
        delta: The delta that epsilon is for.
        largest_loss: A loss that is exceeded with a chance far below delta.
        tolerance: The error in epsilon that is allowed for, and added to the result.
    """
    from opacus.accountants.analysis.prv import Domain, compose_heterogeneous, discretize

    if not largest_loss <= LARGEST_LOSS or delta < SMALLEST_DELTA:
        return None
    delta_error, steps = delta / 1000, [event.steps for event in events]
    # Their Theorem 5.5: the error in epsilon is this many times the mesh.
    meshes = math.sqrt(sum(steps) * math.log(12 / delta_error) / 2)
    half = next_fast_len(min(math.ceil(largest_loss * meshes / tolerance), MOST_POINTS // 2) + 1, real=True)
    mesh = largest_loss / (half - 1)
    domain = Domain(-largest_loss, largest_loss + mesh, 2 * half)
    try:
        with warnings.catch_warnings(action="ignore"):
            composed = compose_heterogeneous([discretize(_variable(event, domain), domain) for event in events], steps)
    except RuntimeError:
        return None
    profile = _profile(composed.domain.ts, composed.pmf, mesh * meshes, delta_error)
    met = np.flatnonzero(profile.deltas <= delta)
    if not len(met):
        return None
    kept = np.unique(np.geomspace(1, len(profile.deltas), KEPT_POINTS).astype(int)) - 1
    return float(profile.epsilons[met[0]]), TabulatedProfile(profile.epsilons[kept], profile.deltas[kept])


def _variable(event: Gaussian, domain: Any) -> Any:
    from opacus.accountants.analysis.prv import PoissonSubsampledGaussianPRV, TruncatedPrivacyRandomVariable

    if event.group > 1 or event.rate >= 1:
        return GaussianMixture(event.noise_multiplier, min(event.rate, 1), event.group)
    variable = PoissonSubsampledGaussianPRV(event.rate, event.noise_multiplier)
    return TruncatedPrivacyRandomVariable(variable, domain.t_min, domain.t_max)


def _profile(losses: np.ndarray, chances: np.ndarray, epsilon_error: float, delta_error: float) -> TabulatedProfile:
    """delta(eps) = E[max(0, 1 - e^(eps - loss))], with both of the discretization's errors added."""
    relevant = losses >= -epsilon_error
    losses, chances = losses[relevant], chances[relevant].clip(min=0)
    above, discounted = (np.cumsum(terms[::-1])[::-1] for terms in (chances, chances * np.exp(-losses)))
    return TabulatedProfile(losses + epsilon_error, (above - np.exp(losses) * discounted).clip(min=0) + delta_error)
