"""Finds images whose gradient matches an observed one: DLG (Zhu et al. 2019) and Geiping et al. (2020)."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

SPECTRUM_WEIGHT = 0.6
"""0 would step in pixels, and 1 in fully whitened images."""
HUE_PRIOR, BRIGHTNESS_PRIOR = 0.4, 0.04
"""The weights of the spectrum's prior, as multiples of total variation's."""

PATCH_SIDE, PATCH_PRIOR = 4, 0.025
MOST_PRIOR, PRIOR_PER_MISMATCH = 14, 2400
"""The priors weigh in with the mismatch that is left, so they fade where the update determines the images."""

Gradient = Callable[[Tensor], Tensor]
"""The model's flat gradient for images in [0, 1], differentiable in the images."""


@dataclass(frozen=True)
class Fit:
    images: Tensor
    mismatch: float
    """The gradient loss alone: all that an attacker can choose a restart by."""


def infer_labels(bias_gradient: Tensor, mean_prediction: Tensor, count: int, *, multilabel: bool) -> Tensor:
    """Labels from the output bias's gradient, which is the mean of prediction minus label (Zhao et al. 2020)."""
    if multilabel:
        positives = (count * (mean_prediction - bias_gradient * len(bias_gradient))).round()
        return (torch.arange(count).to(positives)[:, None] < positives).long()
    if count == 1:
        return bias_gradient.argmin()[None]
    wanted, labels = count * (mean_prediction - bias_gradient), []
    for _ in range(count):
        labels.append(int(wanted.argmax()))
        wanted[labels[-1]] -= 1
    return torch.tensor(labels, device=bias_gradient.device)


def total_variation(images: Tensor) -> Tensor:
    """Taken over all channels together, since an edge is in every colour at once."""
    across, down = F.pad(images.diff(dim=-1), (0, 1)), F.pad(images.diff(dim=-2), (0, 0, 0, 1))
    return math.sqrt(2) * ((across.square() + down.square()).mean(1) + 1e-5).sqrt().mean()


def _patches(images: Tensor) -> Tensor:
    """Every small patch less its mean colour, one a row."""
    side = min(PATCH_SIDE, *images.shape[2:])
    patches = F.unfold(images, side).mT.reshape(-1, images.shape[1], side**2)
    return (patches - patches.mean(2, keepdim=True)).flatten(1)


class ImagePrior:
    """Maps white coefficients to images with the public images' mean, colours and spectrum.

    Steps in these coefficients move coarse shapes before fine ones, which pixel steps do poorly through pooling.
    """

    def __init__(self, public: Tensor) -> None:
        self.mean = public.mean(0)
        centred = public - self.mean
        by_channel = centred.transpose(0, 1).flatten(1)
        self.colours = torch.linalg.eigh(by_channel @ by_channel.T).eigenvectors
        power = (
            torch.fft.rfft2(torch.einsum("bchw,ck->bkhw", centred, self.colours), norm="ortho").abs().square().mean(0)
        )
        gains = (power + 1e-12) ** (SPECTRUM_WEIGHT / 2)
        self.gains = gains / gains.square().mean().sqrt()
        # The last eigenvector is brightness. The gradient pins the others, the hues, down far less.
        strictness = torch.tensor([HUE_PRIOR] * (len(power) - 1) + [BRIGHTNESS_PRIOR]).to(power).view(-1, 1, 1)
        self.penalties = strictness * self.gains.square() / (power + 1e-6)
        patches = _patches(public[: max(200_000 // public[0, 0].numel(), 1)])
        variances, axes = torch.linalg.eigh(patches.T @ patches / len(patches))
        self.patch_whitening = axes * (variances.clamp(min=0) + 1e-5).rsqrt()

    def patch_penalty(self, images: Tensor) -> Tensor:
        """How unlike the public images' patches these are, under a distribution with heavy tails."""
        return ((_patches(images) @ self.patch_whitening).square().mean(1) + 0.02).log().mean()

    def coefficients_of(self, images: Tensor) -> Tensor:
        """Undoes the call."""
        shaped = torch.einsum("bchw,ck->bkhw", images - self.mean, self.colours)
        return torch.fft.irfft2(torch.fft.rfft2(shaped) / self.gains.clamp(min=1e-2), s=images.shape[2:])

    def penalty(self, coefficients: Tensor) -> Tensor:
        """How unlike the public images' spectrum this is: a weighted Mahalanobis distance."""
        spectrum = torch.view_as_real(torch.fft.rfft2(coefficients, norm="ortho"))
        return (spectrum.square().sum(-1) * self.penalties).mean()

    def __call__(self, coefficients: Tensor) -> Tensor:
        shaped = torch.fft.irfft2(torch.fft.rfft2(coefficients) * self.gains, s=coefficients.shape[2:])
        return self.mean + torch.einsum("bkhw,ck->bchw", shaped, self.colours)


def match_cosine(
    gradient: Gradient, target: Tensor, start: Tensor, iterations: int, smoothness: float, prior: ImagePrior
) -> Fit:
    """Adam on the cosine distance plus image priors. It ignores the update's length, and so any clip."""
    coefficients = start.clone().requires_grad_()
    direction = F.normalize(target.double(), dim=0, eps=1e-300).to(target)
    optimizer = torch.optim.Adam([coefficients], lr=0.2, betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, iterations)
    for _ in range(iterations):
        images = prior(coefficients)
        mismatch = 1 - F.normalize(gradient(images), dim=0) @ direction
        outside = (images - images.clamp(0, 1)).square().mean()
        unnatural = total_variation(images) + prior.penalty(coefficients) + PATCH_PRIOR * prior.patch_penalty(images)
        weight = smoothness * (PRIOR_PER_MISMATCH * mismatch.detach()).clamp(0, MOST_PRIOR)
        (coefficients.grad,) = torch.autograd.grad(mismatch + weight * unnatural + outside, coefficients)
        optimizer.step()
        schedule.step()
    return Fit(images.detach().clamp(0, 1), float(mismatch.detach()))


def match_distance(gradient: Gradient, target: Tensor, start: Tensor, iterations: int) -> Fit:
    """L-BFGS on the squared distance."""
    images = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS(
        [images], max_iter=iterations, tolerance_grad=0, tolerance_change=0, line_search_fn="strong_wolfe"
    )

    def mismatch() -> Tensor:
        loss = (gradient(images) - target).square().sum()
        (images.grad,) = torch.autograd.grad(loss, images)
        return loss.detach()

    optimizer.step(mismatch)
    return Fit(images.detach().clamp(0, 1), float(mismatch()))
