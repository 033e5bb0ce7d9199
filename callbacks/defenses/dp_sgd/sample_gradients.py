"""The sum of a batch's per-example gradients, each clipped, by the fastest route that is right for the module."""

import copy
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from torchmetrics import Metric

from fl_lightning import Injected, call_step, loss_of, select, size_of
from fl_lightning.callbacks.defenses.dp_sgd import layerwise

log = logging.getLogger(__name__)

VALUES_PER_CHUNK = 2**26
"""The most per-example gradient values that the vectorized route holds at once."""

Sums = dict[Tensor, Tensor]


def clip_factors(norms: Tensor, clip: float) -> Tensor:
    """min(1, clip / norm): 1 for a gradient of zero, and NaN for one that is not a number."""
    return clip / norms.clamp(min=clip)


def add_clipped(sums: Sums, gradients: list[tuple[Any, Tensor]], clip: float) -> None:
    """Adds gradients given as (parameter, one row an example), clipping each example over all the parameters."""
    rows = [(parameter, each.reshape(len(each), parameter.numel())) for parameter, each in gradients]
    factors = clip_factors(torch.stack([each.norm(dim=1) for _, each in rows]).norm(dim=0), clip)
    for parameter, each in rows:
        _add(sums, parameter, (factors.to(each) @ each).view(parameter.shape))


def _add(sums: Sums, parameter: Tensor, gradient: Tensor) -> None:
    sums[parameter] = sums[parameter] + gradient if parameter in sums else gradient


class SampleGradients:
    """An example's gradient is that of `training_step` on a batch of that example alone, weight penalties included.

    Routes: `layerwise` for the shipped networks, `vmap` for any step that torch can vectorize, and else `loop`.
    """

    def __init__(self, module: LightningModule, autocast: Callable[[], AbstractContextManager]) -> None:
        self.module, self.autocast = module, autocast
        host: Any = module.host if isinstance(module, Injected) else module
        network = host.plain_network() if hasattr(host, "plain_network") else None
        parts = [network, module.front] if isinstance(module, Injected) else [network]
        if all(part is not None and layerwise.is_known(part) for part in parts):
            self.route = "layerwise"
        elif any(isinstance(each, Metric) and each.is_differentiable is not False for each in module.modules()):
            self.route = "loop"
        else:
            self.route = "vmap"

    def add(self, sums: Sums, batch: Any, index: int, clip: float, *, log_loss: bool = False) -> None:
        if self.route == "layerwise" and log_loss:
            self._layerwise(sums, batch, index, clip)
            return
        with _without_side_effects(self.module), torch.enable_grad():
            if self.route == "vmap":
                try:
                    own: Sums = {}
                    self._vectorized(own, batch, index, clip)
                except (RuntimeError, NotImplementedError) as error:
                    log.debug("training_step cannot be vectorized, so examples are taken one by one: %s", error)
                    self.route = "loop"
                else:
                    for parameter, gradient in own.items():
                        _add(sums, parameter, gradient)
                    return
            (self._layerwise if self.route == "layerwise" else self._looped)(sums, batch, index, clip)

    def _loss(self, batch: Any, index: int) -> Tensor | None:
        with self.autocast():
            return loss_of(call_step(self.module.training_step, batch, index))

    def _layerwise(self, sums: Sums, batch: Any, index: int, clip: float) -> None:
        terms = layerwise.terms(self.module, lambda: torch.mul(self._loss(batch, index), size_of(batch)))  # type: ignore[arg-type]
        factors = clip_factors(torch.stack([squares for _, squares, _ in terms]).sum(0).sqrt(), clip)
        for parameter, _, weighted_sum in terms:
            _add(sums, parameter, weighted_sum(factors.to(parameter.dtype)))

    def _vectorized(self, sums: Sums, batch: Any, index: int, clip: float) -> None:
        (leaves, structure), size = tree_flatten(batch), size_of(batch)
        if not all(isinstance(leaf, Tensor) and leaf.shape[:1] == (size,) for leaf in leaves):
            raise NotImplementedError("the batch holds more than tensors with one row an example")
        step = _Step(self.module, lambda one: self._loss(one, index))
        trained = {name: parameter for name, parameter in step.named_parameters() if parameter.requires_grad}
        values = {name: parameter.detach() for name, parameter in trained.items()}

        def loss(values: dict[str, Tensor], example: list[Tensor]) -> Tensor:
            one = tree_unflatten([leaf.unsqueeze(0) for leaf in example], structure)
            return torch.func.functional_call(step, values, (one,))

        each_gradient = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0), randomness="different")
        chunk = max(VALUES_PER_CHUNK // sum(value.numel() for value in values.values()), 1)
        for start in range(0, size, chunk):
            gradients = each_gradient(values, [leaf[start : start + chunk] for leaf in leaves])
            add_clipped(sums, [(trained[name], each) for name, each in gradients.items()], clip)

    def _looped(self, sums: Sums, batch: Any, index: int, clip: float) -> None:
        trained = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        for position in torch.arange(size_of(batch)).split(1):
            if (loss := self._loss(select(batch, position), index)) is not None:
                gradients = torch.autograd.grad(loss, trained, materialize_grads=True)
                add_clipped(sums, [(p, g[None]) for p, g in zip(trained, gradients, strict=True)], clip)


class _Step(nn.Module):
    def __init__(self, module: nn.Module, loss: Callable[[Any], Tensor | None]) -> None:
        super().__init__()
        self.module, self.forward = module, loss


@contextmanager
def _without_side_effects(module: nn.Module) -> Iterator[None]:
    """Undoes what a step logs, counts or keeps: the module's own pass over the batch does all that once."""
    saved = {each: dict(vars(each)) for each in module.modules() if isinstance(each, LightningModule | Metric)}
    for each, attributes in saved.items():
        public = {name: value for name, value in attributes.items() if not name.startswith("_")}
        vars(each).update({name: copy.copy(value) for name, value in public.items() if type(value) in (list, dict)})
        if isinstance(each, LightningModule):
            vars(each)["log"] = lambda *_, **__: None
        elif each.is_differentiable is False:
            vars(each).update(dict.fromkeys(("forward", "update"), lambda *_, **__: torch.zeros(())))
    try:
        yield
    finally:
        for each, attributes in saved.items():
            vars(each).clear()
            vars(each).update(attributes)
