"""Weights that make a model's own first linear layer write single examples into its update."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor, nn

from fl_lightning import Samples, Setup, Stream, inputs_of
from fl_lightning.callbacks.attacks.analytic.rows import constant_direction
from fl_lightning.callbacks.attacks.layers import CopiedInputs, Layers
from fl_lightning.callbacks.attacks.model_copy import ModelCopy

Kind = Literal["quantile", "cumulative", "plain"]
NORMS = nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm
ABOVE_ZERO = 3.0
"""A normalization's bias, which keeps nearly all its outputs clear of the ReLU."""


@dataclass(frozen=True)
class Trap:
    """One setting of the attack.

    Args:
        name: As it is reported.
        kind: `quantile`: each unit fires for about one example (Boenisch et al. 2023, with the biases of QBI).
            `cumulative`: all units measure the same thing against rising thresholds, so two neighbours' rows differ by
            the examples between them (Fowl et al. 2022). `plain`: the layer is the last one, and is left alone.
        weights: The model for the victim.
    """

    name: str
    kind: Kind
    weights: Tensor


class Decoder:
    """From a layer's inputs back to the model's: exact where values are copied, and elsewhere by ridge regression.

    Args:
        copies: The values that reach the layer.
        features: What it gets from public examples.
        inputs: Those examples, one a row.
    """

    def __init__(self, copies: CopiedInputs, features: Tensor, inputs: Tensor) -> None:
        self.copies, self.mean_feature, self.mean_input = copies, features.mean(0), inputs.mean(0)
        self.centred = features - self.mean_feature
        gram = self.centred @ self.centred.T
        identity = (gram.diagonal().mean() + 1e-30) * torch.eye(len(gram), dtype=gram.dtype)
        # The constant stands for the mean, which is fitted too.
        inverses = [torch.linalg.inv(gram + identity[0, 0] + ridge * identity) for ridge in (0.003, 0.03, 0.3, 3)]
        duals = [inverse @ (inputs - self.mean_input) for inverse in inverses]
        left_out = [dual / inverse.diagonal()[:, None] for dual, inverse in zip(duals, inverses, strict=True)]
        errors = [float((error * ~copies.copied).square().mean()) for error in left_out]
        self.error, self.dual = min(errors), duals[errors.index(min(errors))]
        """The mean squared error for an example that was left out of the fit."""

    def __call__(self, vectors: Tensor) -> Tensor:
        estimate = self.mean_input + (vectors - self.mean_feature) @ self.centred.T @ self.dual
        shape = self.copies.shape
        return torch.where(
            self.copies.copied.view(shape), self.copies.inputs(vectors), estimate.float().view(-1, *shape)
        )


@dataclass
class TrapBuilder:
    """Starts from the first global model, whose gradients are about equally large for every example.

    Args:
        setup: The run's.
        layers: Those of the model. It has a linear one.
        public: Sets the thresholds.
        stream: Draws the directions.
        passes_through: Whether convolutions in front of the layer are set to copy their input.
    """

    setup: Setup
    layers: Layers
    public: Samples
    stream: Stream
    passes_through: bool = True

    @classmethod
    def best(cls, setup: Setup, layers: Layers, public: Samples, stream: Stream) -> "TrapBuilder":
        """Where pooling drops most of the copied pixels, the model's own filters may keep more of the image."""
        copying = cls(setup, layers, public, stream)
        if copying.decoder is None or copying.decoder.copies.complete:
            return copying
        builders = copying, cls(setup, layers, public, stream, passes_through=False)
        return min(builders, key=lambda builder: builder.decoder.error if builder.decoder else math.inf)

    @cached_property
    def base(self) -> Tensor:
        """The model that the traps are set in."""
        weights, size = self.setup.initial.clone(), self.setup.layout.trained_size
        # A layer that starts at zero would pass no gradient back.
        weights[:size] += (weights[:size] == 0) * self.stream.normal_like(weights[:size]).abs() / 10
        if not self.passes_through:
            return weights
        model, named = ModelCopy(self.setup, weights), self.setup.layout.named(weights)
        names = [name for name, layer in model.module.named_modules() if isinstance(layer, (nn.Conv2d, *NORMS))]
        calls = model.trace(self.public.raw().head(64).whole(), [*names, self.layers.dense[0].name])
        channels, lowest = None, 0.0
        for call in itertools.takewhile(lambda call: call.name in names, calls):
            weight, bias = (named.get(model.name_of(part) or "") for part in (call.layer.weight, call.layer.bias))
            if weight is None:
                continue
            if isinstance(call.layer, nn.Conv2d):
                lowest = float(call.inputs.min()) - 0.1 if channels is None else 0.0
                channels = _pass_through(weight, call.layer.stride, channels or weight.shape[1])
            else:
                weight.fill_(1)
                lowest = -ABOVE_ZERO
            if bias is not None:
                bias.fill_(-lowest)
        return weights

    @cached_property
    def model(self) -> ModelCopy:
        return ModelCopy(self.setup, self.base, self.public)

    @cached_property
    def features(self) -> Tensor:
        """What the layer gets from the public examples."""
        return self.model.layer_inputs(self.layers.dense[0].name, self.public).double()

    def traps(self, examples: int, steps: int) -> list[Trap]:
        """No one setting wins everywhere."""
        if self._following is None:
            return [Trap("plain", "plain", self.base)]
        # A large scale lifts the rows above rounding and noise. With several steps, a small one keeps them in place.
        scales = {"": 1000.0} | ({"gentle_": 4.0} if steps > 1 else {})
        kinds: tuple[Kind, ...] = ("quantile", "cumulative")
        return [self.trap(name + kind, kind, examples, scale) for name, scale in scales.items() for kind in kinds]

    def fitted(self, examples: int, reach: float) -> list[Trap]:
        """A setting whose rows fill a quantizer's range, if a gradient of `reach` does."""
        if self._following is None:
            return []
        model = ModelCopy(self.setup, self.trap("", "quantile", examples, 1.0).weights, self.public)
        with torch.enable_grad(), model.stepping() as loss:
            batch = model.prepared(self.public.head(examples).whole())
            (gradient,) = torch.autograd.grad(loss(batch), model.trained[self.layers.dense[0].weight])
        sizes = gradient.abs().amax(1).float()
        if not sizes.any():
            return []
        return [self.trap("fitted", "quantile", examples, reach / float(sizes[sizes > 0].quantile(0.8)))]

    def trap(self, name: str, kind: Kind, examples: int, scale: float) -> Trap:
        """The layer is divided by `scale` and the next multiplied by it, so its gradient is that much larger."""
        weights, layer = self.base.clone(), self.layers.dense[0]
        named = self.setup.layout.named(weights)
        units, following = len(named[layer.weight]), named[self._following or ""]
        directions = self._directions if kind == "quantile" else self._directions[:1].expand(units, -1)
        spread, mean = torch.std_mean(self.features @ directions.T, dim=0)
        directions, mean = directions / spread.clamp(min=1e-12)[:, None], mean / spread.clamp(min=1e-12)
        levels = self.features @ directions.T - mean
        if kind == "quantile":
            # The units are alike, so their few public examples are pooled.
            thresholds = mean + levels.flatten()[: 2**22].quantile(1 - 1 / max(examples, 2))
        else:
            thresholds = mean + _equal_bins(levels[:, 0], units)
            following.copy_(following[:, :1].expand_as(following) / units)
        if layer.bias is None:
            directions = directions - thresholds[:, None] * constant_direction(self.features)
        else:
            named[layer.bias].copy_(-thresholds / scale)
        named[layer.weight].copy_(directions / scale)
        following *= scale
        return Trap(name, kind, weights)

    def switched_off(self) -> Tensor:
        """The model for every other client. Its units never fire, so the layer's sum is the victim's alone."""
        weights, layer = self.base.clone(), self.layers.dense[0]
        named = self.setup.layout.named(weights)
        if self._following is not None:
            named[layer.weight].zero_()
            if layer.bias is not None:
                named[layer.bias].fill_(-1)
        return weights

    @cached_property
    def decoder(self) -> Decoder | None:
        """None where nothing in front of the layer is the server's to set, as with a frozen backbone."""
        copies = CopiedInputs.of(self.model, self.layers.dense[0].name, self.public)
        if copies is None or not (copies.copied.any() or self._has_convolutions):
            return None
        return Decoder(copies, self.features, inputs_of(self.public.raw().whole()).flatten(1).cpu().double())

    @property
    def _has_convolutions(self) -> bool:
        return any(isinstance(layer, nn.Conv2d) and layer.weight.requires_grad for layer in self.model.module.modules())

    @cached_property
    def _directions(self) -> Tensor:
        directions = self.stream.normal_like(self.model.trained[self.layers.dense[0].weight].detach().cpu().double())
        if inputs_of(self.public.raw().head(1).whole()).ndim > 2:
            return directions
        # Otherwise a table's few columns with the largest units would decide which row every unit fires for.
        spreads = self.features.std(0)
        return directions / spreads.where(spreads > 0, math.inf)

    @cached_property
    def _following(self) -> str | None:
        """The weight of the layer that takes the first one's outputs."""
        shapes, (first, *later) = dict(self.setup.layout.parameters), self.layers.dense
        return next((layer.weight for layer in later if shapes[layer.weight][1] == shapes[first.weight][0]), None)


def _pass_through(weight: Tensor, stride: tuple[int, ...], channels: int) -> int:
    """Makes each output channel a copy of one input channel. Returns how many then hold different pixels.

    Under a stride, further channels take the pixels that the first one skips. Spare ones reach towards the borders.
    """
    height, width = weight.shape[2:]
    top, left = (height - 1) // 2, (width - 1) // 2
    skipped = [((top + y) % height, (left + x) % width) for y in range(stride[0]) for x in range(stride[1])]
    taps = list(dict.fromkeys([*skipped, *itertools.product((0, height - 1), (0, width - 1))]))
    weight.zero_()
    for out in range(len(weight)):
        y, x = taps[out // channels % len(taps)]
        weight[out, out % channels % weight.shape[1], y, x] = 1
    return min(len(weight), channels * len(skipped))


def _equal_bins(levels: Tensor, count: int) -> Tensor:
    """Lower edges of bins that the levels fill equally, smoothed because there are few. The first takes everything."""
    grid = torch.linspace(float(levels.min()) - 1, float(levels.max()) + 1, 2**13, dtype=torch.float64)
    cdf = torch.special.ndtr((grid[:, None] - levels) / (0.9 * len(levels) ** -0.2)).mean(1)
    edges = grid[torch.searchsorted(cdf, torch.arange(count) / count).clamp(max=len(grid) - 1)]
    edges[0] -= 5
    return edges
