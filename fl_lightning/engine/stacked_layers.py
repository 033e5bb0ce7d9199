"""Runs several clients' copies of a sequential network in one pass."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

STACKABLE = (nn.Conv2d, nn.Linear, nn.GroupNorm, nn.ReLU, nn.MaxPool2d, nn.AdaptiveAvgPool2d, nn.Flatten)


def stacked_forward(network: nn.Sequential, parameters: list[Tensor], inputs: Tensor) -> Tensor:
    """Logits (K, B, classes) for inputs (K, B, ...) and parameters that each have K as their first dimension.

    Images travel as (B, K C, H, W) through grouped convolutions, and flat features as (K, B, F).
    """
    clients, remaining = len(inputs), iter(parameters)
    x = inputs
    if inputs.ndim == 5:
        x = inputs.permute(1, 3, 4, 0, 2).flatten(3).contiguous().permute(0, 3, 1, 2)
    for layer in network:
        x = _apply(layer, x, remaining, clients)
    return x


def _apply(layer: nn.Module, x: Tensor, parameters: Iterator[Tensor], clients: int) -> Tensor:
    if isinstance(layer, nn.Flatten):
        return x.unflatten(1, (clients, -1)).transpose(0, 1).flatten(2) if x.ndim == 4 else x
    if not isinstance(layer, nn.Conv2d | nn.Linear | nn.GroupNorm):
        return layer(x)
    weight, bias = next(parameters), next(parameters)
    if isinstance(layer, nn.Linear):
        return torch.baddbmm(bias.unsqueeze(1), x, weight.transpose(1, 2))
    if isinstance(layer, nn.Conv2d):
        return F.conv2d(x, weight.flatten(0, 1), bias.flatten(), layer.stride, layer.padding, layer.dilation, clients)
    if x.ndim == 4:
        return F.group_norm(x, layer.num_groups * clients, weight.flatten(), bias.flatten(), layer.eps)
    normalized = F.group_norm(x.flatten(0, 1), layer.num_groups, eps=layer.eps).view_as(x)
    return torch.addcmul(bias.unsqueeze(1), normalized, weight.unsqueeze(1))
