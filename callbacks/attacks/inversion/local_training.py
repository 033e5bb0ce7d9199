"""A client's local training, as a differentiable function of its batch."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fl_lightning.callbacks.attacks.model_copy import AsForward, Loss, ModelCopy
from fl_lightning.toolkit.batches import select, size_of

SIGN_WIDTH = 0.3
"""A sign has no slope, so it is smoothed over this share of the gradient's mean size."""


class Traces(NamedTuple):
    """What training leaves in an update.

    Args:
        gradients: For each trained parameter, its mean gradient over the steps, with momentum's weights.
        features: Each image's inputs of the first linear layer, if they are known.
        statistics: For each BatchNorm layer, the channels' means and then their variances, as the buffers average them.
    """

    gradients: Mapping[str, Tensor]
    features: Tensor | None
    statistics: Mapping[str, Tensor]


@dataclass(kw_only=True)
class LocalTraining:
    """Plays through steps of SGD on the module's own loss.

    Args:
        model: At the weights of the first step, or halfway along the update.
        batches: Which of the images each step takes.
        epoch: Which of them were in one batch together, also where a single step stands in for all.
        increment: Given this, the step's place along the update is fitted too (Zhu et al. 2023).
        shows_signs: Whether the optimizer, as Adam does, leaves little but a gradient's signs in the update.
        lr: The learning rate.
        momentum: The optimizer's.
        feature_layer: The layer whose inputs are wanted.
        norms: The BatchNorm layers whose statistics are wanted, and their momentum.
    """

    model: ModelCopy
    batches: list[slice]
    epoch: list[slice]
    increment: Mapping[str, Tensor] | None = None
    shows_signs: bool = False
    lr: float = 0.0
    momentum: float = 0.0
    feature_layer: str | None = None
    norms: Mapping[str, float] = field(default_factory=dict)

    def restart(self) -> list[Tensor]:
        """The tensors to optimize within [0, 1], at their start."""
        self._along = torch.tensor(0.5, device=self.model.device, requires_grad=True)
        return [] if self.increment is None else [self._along]

    def first_step(self, loss: Loss, examples: Any) -> Tensor:
        return loss(examples) if self.increment is None else self._step(loss, self._first_weights(), examples)

    def _first_weights(self) -> list[Tensor]:
        if self.increment is None:
            return list(self.model.trained.values())
        shift = self._along - 0.5
        return [torch.addcmul(weight, shift, self.increment[name]) for name, weight in self.model.trained.items()]

    def _step(self, loss: Loss, weights: list[Tensor], examples: Any) -> Tensor:
        named = {f"module.{name}": weight for name, weight in zip(self.model.trained, weights, strict=True)}
        return torch.func.functional_call(AsForward(self.model.module, loss), named, (examples,))

    def __call__(self, loss: Loss, examples: Any) -> Traces:
        seen: dict[str, list[Tensor]] = defaultdict(list)

        def watch(name: str) -> Callable[[nn.Module, tuple], None]:
            return lambda layer, arguments: seen[name].append(summary_of(layer, arguments[0]))

        with ExitStack() as hooks:
            for name in filter(None, [self.feature_layer, *self.norms]):
                hooks.enter_context(self.model.module.get_submodule(name).register_forward_pre_hook(watch(name)))
            gradients = self._gradients(loss, examples)
        if self.shows_signs:
            gradients = {name: _soft_signs(gradient) for name, gradient in gradients.items()}
        statistics = {name: running_mean(seen[name], momentum) for name, momentum in self.norms.items()}
        return Traces(gradients, self._by_image(seen[self.feature_layer]) if self.feature_layer else None, statistics)

    def _gradients(self, loss: Loss, examples: Any) -> dict[str, Tensor]:
        names, weights = list(self.model.trained), self._first_weights()
        velocity: list[Any] = []
        total: list[Any] = []
        for step, batch in enumerate(self.batches):
            own = select(examples, torch.arange(size_of(examples))[batch])
            value = self._step(loss, weights, own) if step or self.increment is not None else loss(own)
            gradients = list(torch.autograd.grad(value, weights, create_graph=True, materialize_grads=True))
            velocity = _added(gradients, velocity, self.momentum)
            total = _added(velocity, total, 1.0)
            if step + 1 < len(self.batches):
                weights = _added(weights, velocity, -self.lr)
        return {name: summed / len(self.batches) for name, summed in zip(names, total, strict=True)}

    def _by_image(self, steps: list[Tensor]) -> Tensor:
        """The mean over the steps that took each image."""
        visits: dict[int, list[Tensor]] = defaultdict(list)
        for batch, features in zip(self.batches, steps[:: len(steps) // len(self.batches)], strict=True):
            visits[batch.start].append(features)
        return torch.cat([torch.stack(features).mean(0) for features in visits.values()])


def _soft_signs(gradient: Tensor) -> Tensor:
    return gradient / (gradient.abs() + SIGN_WIDTH * gradient.detach().abs().mean() + 1e-12)


def _added(first: list[Tensor], second: list[Tensor], factor: float) -> list[Tensor]:
    if not second or not factor:
        return first
    return [torch.add(left, right, alpha=factor) for left, right in zip(first, second, strict=True)]


def summary_of(layer: nn.Module, inputs: Tensor) -> Tensor:
    """A BatchNorm layer's means and variances, or any other layer's inputs."""
    if not isinstance(layer, _BatchNorm):
        return inputs.reshape(len(inputs), -1)
    channels = inputs.transpose(0, 1).flatten(1)
    mean = channels.mean(1)
    return torch.cat([mean, (channels - mean[:, None]).square().sum(1) / max(channels.shape[1] - 1, 1)])


def running_mean(steps: list[Tensor], momentum: float) -> Tensor:
    weights = steps[0].new_tensor([(1 - momentum) ** age for age in range(len(steps))][::-1])
    return weights @ torch.stack(steps) / weights.sum()
