"""The imprint module (after LOKI, Zhao et al. 2024), and the closed-form recovery from its update."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fl_lightning.callbacks.attacks.knowledge import PixelRange
from fl_lightning.engine.streams import Stream

SPARE_ROWS = 4
"""Rows that no image reaches. They show the update's noise and offset, however full the bins are."""


@dataclass(frozen=True)
class Bins:
    """Sorts images by brightness into bins that public images fill equally."""

    pixel_weights: Tensor
    edges: Tensor

    @classmethod
    def of(cls, public: Tensor, count: int, stream: Stream | None) -> Self:
        """Without a stream, brightness is the plain mean, which ties on coarse images."""
        values = public[0].numel()
        weights = torch.ones(values, dtype=torch.float64) if stream is None else stream.uniform(values) + 0.5
        weights /= weights.sum()
        brightness = public.flatten(1).double() @ weights
        spread = min(float(brightness.std()), float(brightness.quantile(0.75) - brightness.quantile(0.25)) / 1.34)
        bandwidth = max(0.9 * (spread or float(brightness.std())) * len(public) ** -0.2, 1e-4)  # Silverman's rule
        grid = torch.linspace(0, 1, 2**14, dtype=torch.float64)
        grid = (brightness.min() - 3 * bandwidth).clamp(min=0).lerp((brightness.max() + 3 * bandwidth).clamp(max=1), grid)
        cdf = torch.special.ndtr((grid[:, None] - brightness) / bandwidth).mean(1)
        levels = torch.linspace(float(cdf[0]), float(cdf[-1]), count + 1, dtype=torch.float64)
        edges = torch.from_numpy(np.interp(levels.numpy(), cdf.numpy(), grid.numpy()))
        return cls(weights, edges[0] + F.pad(edges.diff().clamp(min=1e-7).cumsum(0), (1, 0)))

    def __len__(self) -> int:
        return len(self.edges) - 1

    def rows(self, scale: float) -> tuple[Tensor, Tensor]:
        """Weights and biases whose row j lies in (0, 1), and so gets a gradient, only for an image of bin j."""
        widths = self.edges.diff()
        weight = F.pad((1 / (scale * widths)).float(), (0, SPARE_ROWS))[:, None] * self.pixel_weights.float()
        return weight, F.pad(-self.edges[:-1] / widths, (0, SPARE_ROWS), value=-1e6).float()


def _linear(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), bias=bias is not None, device="meta")
    layer.weight = nn.Parameter(weight)
    if bias is not None:
        layer.bias = nn.Parameter(bias)
    return layer


class PublishedImprint(nn.Module):
    """x -> Conv -> ReLU -> FC1 -> Hardtanh -> FC2 -> the model, with every layer trained, as in the thesis.

    Each client's convolution feeds its own block of FC1, so the blocks keep the clients apart in the sum.
    """

    keeps_examples_apart = True

    def __init__(self, bins: Bins, pixels: PixelRange, scale: float, slot: int, slots: int) -> None:
        super().__init__()
        channels, gains = len(pixels.low), (scale / (pixels.high - pixels.low)).flatten()
        own = slot * channels + torch.arange(channels)
        self.conv = nn.Conv2d(channels, slots * channels, 3, padding=1).requires_grad_(False)
        assert self.conv.bias is not None
        self.conv.weight.zero_()[own, torch.arange(channels), 1, 1] = gains
        self.conv.bias.zero_()[own] = -gains * pixels.low.flatten()
        self.conv.requires_grad_(True)
        weight, bias = bins.rows(scale)
        self.fc1 = _linear(weight.repeat(1, slots), bias)
        self.fc2 = _linear(torch.full(weight.T.shape, 1 / len(bins)), torch.zeros(weight.shape[1]))

    def forward(self, inputs: Tensor) -> Tensor:
        with torch.autocast(inputs.device.type, enabled=False):
            return self.fc2(F.hardtanh(self.fc1(F.relu(self.conv(inputs)).flatten(1)), 0, 1)).view(inputs.shape)


class TunedImprint(nn.Module):
    """The same bins with nothing trained but their weights, so that a clip's whole budget goes to the images.

    Bin j moves the model's input along (-1)^j `direction`, from `anchor` or, without one, from the image itself.
    """

    keeps_examples_apart = True
    black: Tensor
    gain: Tensor
    thresholds: Tensor
    signs: Tensor
    direction: Tensor
    anchor: Tensor | None

    def __init__(
        self, bins: Bins, pixels: PixelRange, scale: float, slot: int, slots: int, direction: Tensor, anchor: Tensor | None
    ) -> None:
        super().__init__()
        weight, bias = bins.rows(scale)
        self.slot = slot
        self.blocks = nn.ModuleList(_linear(weight.clone()) for _ in range(slots))
        fixed = {"black": pixels.low, "gain": scale / (pixels.high - pixels.low), "thresholds": bias}
        fixed |= {"signs": (-1.0) ** torch.arange(len(bias)), "direction": direction}
        for name, tensor in (fixed | {"anchor": anchor}).items():
            self.register_buffer(name, tensor)

    def forward(self, inputs: Tensor) -> Tensor:
        with torch.autocast(inputs.device.type, enabled=False):
            features = ((inputs - self.black) * self.gain).flatten(1)
            push = F.hardtanh(self.blocks[self.slot](features) + self.thresholds, 0, 1) @ self.signs
            return (inputs if self.anchor is None else self.anchor) + push.view(-1, 1, 1, 1) * self.direction


def block_of(injected: Mapping[str, Tensor], slot: int, values: int) -> Tensor:
    """One client's (rows, values) part of either module's update."""
    if "front.fc1.weight" in injected:
        return injected["front.fc1.weight"][:, slot * values : (slot + 1) * values]
    return injected[f"front.blocks.{slot}.weight"]


def recover(block: Tensor, bins: Bins, mean_image: Tensor, most: int) -> tuple[Tensor, int]:
    """Up to `most` images from one client's block, the strongest first, and how many of them stand out from noise.

    A row is a multiple of the image that was alone in its bin. The bin's brightness undoes the factor and its sign.
    """
    block = block.double().cpu()
    spare, values = block[len(bins) :], block.shape[1]
    rows, noise = block[: len(bins)] - spare.mean(), float(spare.std(correction=0))
    size = rows.square().mean(1).sqrt()
    # Where the spare rows are constant, what is left in an empty row is the rounding of their mean.
    present = size > 1e-9 * float(spare.abs().max())
    stands_out = (rows.mean(1).abs() > 4 * noise / math.sqrt(values)) | (size > noise * (1 + 5 / math.sqrt(2 * values)))
    brightness = rows @ bins.pixel_weights
    strongest = (rows @ mean_image.flatten().double()).abs().argsort(descending=True, stable=True)
    usable = strongest[(present & (brightness != 0))[strongest]]
    order = torch.cat([usable[stands_out[usable]], usable[~stands_out[usable]]])[:most]
    middles = (bins.edges[:-1] + bins.edges[1:]) / 2
    images = rows[order] * (middles[order] / brightness[order])[:, None]
    return images.clamp(0, 1).float().view(-1, *mean_image.shape), int(stands_out[order].sum())
