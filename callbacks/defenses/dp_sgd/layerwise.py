"""Per-example clipping in one backward pass, for networks made of known layers (book-keeping, Bu et al. 2023).

A layer's gradient for one example follows from its input and the gradient at its output. So the norms cost little,
and the large layers' per-example gradients are never built.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight

WeightedSum = Callable[[Tensor], Tensor]
Term = tuple[Tensor, Tensor, WeightedSum]
"""A parameter, each example's squared norm for it, and its gradient as a function of the examples' factors."""

WITH_PARAMETERS = (nn.Linear, nn.Conv2d, nn.GroupNorm)
WITHOUT_PARAMETERS = (nn.Sequential, nn.ModuleList, nn.ReLU, nn.MaxPool2d, nn.AdaptiveAvgPool2d, nn.Flatten)


def is_known(network: nn.Module) -> bool:
    """Whether examples stay apart, and every trained parameter is used by one known layer, once."""
    parameters = [parameter for _, parameter in network.named_parameters(remove_duplicate=False)]
    return len(set(parameters)) == len(parameters) and all(_is_known(layer) for layer in network.modules())


def _is_known(layer: Any) -> bool:
    if type(layer) is nn.Conv2d:
        return layer.groups == 1 and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    if type(layer) is nn.Flatten:
        return layer.start_dim > 0
    if type(layer) in WITH_PARAMETERS:
        return True
    plain = type(layer) in WITHOUT_PARAMETERS or getattr(layer, "keeps_examples_apart", False)
    return plain and not getattr(layer, "inplace", False) and not list(layer.parameters(recurse=False))


def terms(module: nn.Module, summed_loss: Callable[[], Tensor]) -> list[Term]:
    """Runs the loss, summed over the batch, and takes each trained parameter's gradient apart by example."""
    seen: list[tuple[Any, Tensor, Tensor]] = []
    layers = [layer for layer in module.modules() if type(layer) in WITH_PARAMETERS]
    handles = [
        layer.register_forward_hook(lambda layer, inputs, output: seen.append((layer, inputs[0].detach(), output)))
        for layer in layers
        if any(parameter.requires_grad for parameter in layer.parameters())
    ]
    try:
        loss = summed_loss()
    finally:
        for handle in handles:
            handle.remove()
    found: list[Term] = []
    for (layer, x, _), g in zip(seen, torch.autograd.grad(loss, [output for *_, output in seen]), strict=True):
        x, g = x.to(layer.weight.dtype), g.to(layer.weight.dtype)
        if isinstance(layer, nn.Linear):
            x, g = x.reshape(len(x), -1, x.shape[-1]).mT, g.reshape(len(g), -1, g.shape[-1]).mT
        if layer.weight.requires_grad:
            found.append(_weight_term(layer, x, g))
        if layer.bias is not None and layer.bias.requires_grad:
            found.append(_built(layer.bias, _over_positions(g)))
    return found


def _over_positions(tensor: Tensor) -> Tensor:
    return tensor.sum(list(range(2, tensor.ndim))) if tensor.ndim > 2 else tensor


def _built(parameter: Tensor, gradients: Tensor) -> Term:
    rows = gradients.reshape(len(gradients), -1)
    return parameter, rows.norm(dim=1).double().square(), lambda factors: (factors @ rows).view(parameter.shape)


def _weight_term(layer: Any, x: Tensor, g: Tensor) -> Term:
    weight, examples = layer.weight, len(x)
    if isinstance(layer, nn.GroupNorm):
        return _built(weight, _over_positions(F.group_norm(x, layer.num_groups, eps=layer.eps) * g))
    if isinstance(layer, nn.Linear):
        # In float64: a malicious model can make the input huge and the output's gradient tiny.
        squares = _squared_norms(x.double(), g.double())
        return weight, squares, lambda factors: torch.einsum("bot,bit->oi", g * factors[:, None, None], x)
    geometry = layer.stride, layer.padding, layer.dilation
    if 2 * g[0, 0].numel() ** 2 > weight.numel():
        shape = (examples * len(weight), *weight.shape[1:])
        each = conv2d_weight(x.flatten(0, 1)[None], shape, g.flatten(0, 1)[None], *geometry, groups=examples)
        return _built(weight, each.unflatten(0, (examples, -1)))
    patches = F.unfold(x, layer.kernel_size, layer.dilation, layer.padding, layer.stride)
    squares = _squared_norms(patches, g.flatten(2))
    return (
        weight,
        squares,
        lambda factors: conv2d_weight(x, weight.shape, g * factors.view(-1, 1, 1, 1), *geometry),
    )


def _squared_norms(x: Tensor, g: Tensor) -> Tensor:
    """|g x^T|^2 = <x^T x, g^T g> for each example's (channels, positions) matrices."""
    return ((x.mT @ x).double() * (g.mT @ g).double()).sum((1, 2)).clamp(min=0)
