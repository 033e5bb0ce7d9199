"""The module's `training_step` on chosen records, apart from all that it has seen before."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torchmetrics import Metric

from fl_lightning import ModuleGuard, call_step, loss_of


@dataclass(frozen=True, kw_only=True)
class RecordStep:
    module: LightningModule
    guard: ModuleGuard
    autocast: Callable[[], AbstractContextManager]
    batch_idx: int

    @property
    def trained(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.module.parameters() if parameter.requires_grad]

    def loss(self, batch: Any) -> Tensor | None:
        with self.autocast():
            return loss_of(call_step(self.module.training_step, batch, self.batch_idx))

    def gradients(self, make_batch: Callable[[], Any]) -> list[Tensor]:
        """By an ordinary backward pass, which is right for any step. The module is left as it was."""
        trained = self.trained
        try:
            with self.muted(), _own_gradients(trained), torch.enable_grad():
                loss = self.loss(make_batch())
                if loss is not None and loss.requires_grad:
                    loss.backward()
                return [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in trained]
        finally:
            self.guard.undo()

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Nothing is logged or counted: the module's own pass over the batch does all that once."""
        stand_ins: list[tuple[dict[str, Any], str]] = []
        for layer in self.module.modules():
            if hasattr(layer, "log_dict"):
                stand_ins.append((vars(layer), "log"))
            elif isinstance(layer, Metric) and layer.is_differentiable is False:
                stand_ins += [(vars(layer), "forward"), (vars(layer), "update")]
        originals = [attributes.get(name) for attributes, name in stand_ins]
        for attributes, name in stand_ins:
            attributes[name] = _nothing
        try:
            yield
        finally:
            for (attributes, name), original in zip(stand_ins, originals, strict=True):
                attributes.pop(name) if original is None else attributes.update({name: original})

    @contextmanager
    def holding(self, values: Sequence[Tensor]) -> Iterator[None]:
        """Puts these tensors in the trained parameters' places, under every name that a parameter has."""
        replacements = {id(parameter): value for parameter, value in zip(self.trained, values, strict=True)}
        places = [
            (layer._parameters, name, parameter)
            for layer in self.module.modules()
            for name, parameter in layer._parameters.items()
            if id(parameter) in replacements
        ]
        for parameters, name, parameter in places:
            parameters[name] = replacements[id(parameter)]  # type: ignore[assignment]
        try:
            yield
        finally:
            for parameters, name, parameter in places:
                parameters[name] = parameter

    @contextmanager
    def at_random_weights(self) -> Iterator[None]:
        """Weights of a usual size that no server chose."""
        trained, generator = self.trained, torch.Generator().manual_seed(0)
        originals = [parameter.data for parameter in trained]
        for parameter in trained:
            if parameter.ndim > 1:
                values = torch.randn(parameter.shape, generator=generator) / parameter[0].numel() ** 0.5
            else:
                values = torch.rand(parameter.shape, generator=generator) / 4 + 0.25
            parameter.data = values.to(parameter)
        try:
            yield
        finally:
            for parameter, original in zip(trained, originals, strict=True):
                parameter.data = original


@contextmanager
def _own_gradients(parameters: Sequence[Tensor]) -> Iterator[None]:
    kept = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in zip(parameters, kept, strict=True):
            parameter.grad = gradient


def _nothing(*_: Any, **__: Any) -> Tensor:
    return torch.zeros(())
