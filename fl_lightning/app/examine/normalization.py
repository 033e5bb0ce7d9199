"""Brings images that we read from the user's files to the scale that the user's own training gave them.

We scale pixels to [-1, 1]. Scored against that, an exact reconstruction of pixels in [0, 1] would look like a failure.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from scipy.optimize import minimize
from torch import Tensor

from fl_lightning.app.config.schema import ExamineSection
from fl_lightning.app.examine.explanation import EXACT, MOST_EXAMPLES, Explainer, Step
from fl_lightning.engine.data.batches import inputs_of
from fl_lightning.engine.data.federated import FederatedData
from fl_lightning.engine.data.samples import Samples, scaled
from fl_lightning.errors import UserError

CONVINCING = 6.0
"""An update says enough to choose a scale by if its cosine with a gradient is so many times that of pure noise."""
MOST_WORK = 10**8
"""Parameters times examples, up to which any mean and deviation are searched for."""


@dataclass(frozen=True)
class Normalization:
    """As torchvision's `Normalize`, on pixels in [0, 1]: one value, or one for each channel."""

    mean: Sequence[float]
    std: Sequence[float]

    def __call__(self, ours: Tensor) -> Tensor:
        mean, std = (ours.new_tensor(values).view(-1, 1, 1) for values in (self.mean, self.std))
        return ((ours + 1) / 2 - mean) / std

    def __str__(self) -> str:
        mean, std = (", ".join(f"{value:.4g}" for value in values) for values in (self.mean, self.std))
        return f"examine.mean=[{mean}] examine.std=[{std}]"

    def apply_to(self, data: FederatedData) -> None:
        for arrays in data.arrays() if self != OURS else ():
            arrays.inputs = self(scaled(arrays.inputs))


OURS = Normalization([0.5], [0.5])
IMAGENET = Normalization([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


def given(section: ExamineSection, channels: int) -> Normalization | None:
    if section.mean is None and section.std is None:
        return None
    normalization = Normalization(section.mean or [0.0], section.std or [1.0])
    if not {len(normalization.mean), len(normalization.std)} <= {1, channels}:
        raise UserError(f"examine.mean and examine.std take one value, or one for each of the {channels} channels")
    return normalization


def fitted(explainer: Explainer, step: Step, samples: Samples) -> Normalization:
    """The normalization that the first layer shows, or else the one under which the images best explain the update."""
    if (scale := explainer.scale(step, samples)) is not None:
        std = 1 / (2 * scale.gain)
        return Normalization(*(values.round(decimals=5).add(0).tolist() for values in (0.5 - scale.offset * std, std)))
    pixels = (inputs_of(samples.raw().head(1000).whole()) + 1) / 2
    own = Normalization(pixels.mean((0, 2, 3)).tolist(), pixels.std((0, 2, 3)).clamp(min=1e-3).tolist())
    usual = [OURS, Normalization([0.0], [1.0]), Normalization([0.0], [1 / 255]), own]
    usual += [IMAGENET] if pixels.shape[1] == 3 else []
    cosine, best = max(
        ((explainer.cosine(step, samples, option), option) for option in usual), key=lambda pair: pair[0]
    )
    if not cosine * math.sqrt(len(step.before)) > CONVINCING:
        return OURS
    cheap = len(samples) <= MOST_EXAMPLES and len(samples) * len(step.before) <= MOST_WORK
    if cosine >= EXACT or step.steps > 1 or not cheap:
        return best

    def of(point: Sequence[float]) -> Normalization:
        return Normalization([float(point[0])], [math.exp(point[1])])

    mean, spread = best.mean[0], math.log(best.std[0])
    options = {"maxfev": 150, "initial_simplex": [[mean, spread], [mean + 0.2, spread], [mean, spread - 0.5]]}
    found = minimize(
        lambda p: -explainer.cosine(step, samples, of(p)), [mean, spread], method="Nelder-Mead", options=options
    )
    # Anything short of an exact fit may only be making up for noise or clipping.
    return of(found.x) if -found.fun >= EXACT else best
