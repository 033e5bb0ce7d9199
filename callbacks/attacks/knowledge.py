"""What a server that attacks images knows: public images, their range, and how its clients' optimizer responds."""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from fl_lightning import ArraySamples, NotApplicableError, Samples, inputs_of


@dataclass(frozen=True)
class PixelRange:
    """The model's input for black and for white, in each channel."""

    low: Tensor
    high: Tensor

    @classmethod
    def of(cls, public: Samples) -> Self:
        """The shipped data is in [-1, 1]. Any other normalization shows in the public images' extremes."""
        inputs = inputs_of(public.raw().whole()).float().cpu()
        low, high = inputs.amin((0, 2, 3)).view(-1, 1, 1), inputs.amax((0, 2, 3)).view(-1, 1, 1)
        if isinstance(public, ArraySamples) and public.arrays.inputs.dtype == torch.uint8:
            return cls(torch.full_like(low, -1), torch.ones_like(high))
        for black in (0, -1):
            if black <= low.min() and high.max() <= 1:
                return cls(torch.full_like(low, black), torch.ones_like(high))
        return cls(low, torch.maximum(high, low + 1e-6))

    def to_unit(self, inputs: Tensor) -> Tensor:
        return (inputs - self.low.to(inputs)) / (self.high - self.low).to(inputs)

    def from_unit(self, images: Tensor) -> Tensor:
        return images * (self.high - self.low).to(images) + self.low.to(images)

    def images(self, samples: Samples) -> Tensor:
        """The samples' images in [0, 1], on the CPU."""
        return self.to_unit(inputs_of(samples.raw().whole()).float().cpu()).clamp(0, 1)


def require_images(public: Samples, key: str) -> None:
    inputs = inputs_of(public.raw().head(1).whole())
    if inputs.ndim != 4 or not inputs.is_floating_point() or inputs.shape[1] > 4:
        raise NotApplicableError(
            f"{key} needs images of shape (channels, height, width), but an example is {tuple(inputs.shape[1:])}"
        )


@dataclass(frozen=True)
class Response:
    """How far the clients' optimizer moves a weight that gets one gradient, and then none, in a round."""

    gain: float
    """The move over the gradient, while they are proportional."""
    linear_up_to: float
    """Adam's move stops being proportional once the gradient nears its eps, and then shows only signs."""

    @classmethod
    def of(cls, optimizer: torch.optim.Optimizer, steps: int) -> Self:
        gradients = 10.0 ** torch.arange(-19, 7, dtype=torch.float64)
        weights = torch.zeros_like(gradients, requires_grad=True)
        try:
            twin: Any = type(optimizer)([weights], lr=optimizer.param_groups[0]["lr"])  # type: ignore[call-arg]
            twin.param_groups[0].update(
                {k: v for k, v in optimizer.param_groups[0].items() if k != "params"}, fused=None
            )
            for step in range(min(steps, 200)):
                weights.grad = gradients * (step == 0)
                twin.step()
        except (TypeError, ValueError, RuntimeError):
            return cls(float(optimizer.param_groups[0].get("lr") or 1), math.inf)
        gains = -weights.detach() / gradients
        bent = torch.where((gains - gains[0]).abs() > 2e-3 * gains[0].abs())[0]
        return cls(float(gains[0]) or 1.0, float(gradients[bent[0] - 1]) if len(bent) else math.inf)
