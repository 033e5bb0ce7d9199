"""Lets gradient matching see ReLU and max-pooling decisions.

Which units are on carries much of a gradient's information, but it is a step function of the image, so autograd finds
no way to improve it. Inside `SoftGates` the model and its gradient keep their exact values, and only the gradient's
own derivative is taken as if the gates were smooth.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

SOFTNESS = 0.25
"""The width of a gate, as a share of the spread of its inputs."""


class _Gated(torch.autograd.Function):
    """Multiplies by a gate of zeros and ones, whose derivative in the backward pass is that of `soft`."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, hard: Tensor, soft: Tensor) -> Tensor:
        ctx.save_for_backward(hard, soft)
        return values * hard

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        hard, soft = ctx.saved_tensors
        return gradient * (hard + (soft - soft.detach())), None, None


def _in_widths(values: Tensor) -> Tensor:
    return values / (SOFTNESS * values.detach().std(correction=0) + 1e-12)


class SoftGates(TorchFunctionMode):
    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func in (F.relu, torch.relu, Tensor.relu):
            return _Gated.apply(args[0], (args[0] > 0).to(args[0]), _in_widths(args[0]).sigmoid())
        if func is F.max_pool2d and _halves(*args, **kwargs):
            windows = F.pixel_unshuffle(args[0], 2).unflatten(1, (-1, 4))
            hard = torch.zeros_like(windows).scatter_(2, windows.max(2, keepdim=True).indices, 1)
            return _Gated.apply(windows, hard, _in_widths(windows).softmax(2)).sum(2)
        return func(*args, **kwargs)


def _halves(
    values: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, **_: Any
) -> bool:
    even = values.ndim == 4 and values.shape[2] % 2 == values.shape[3] % 2 == 0
    return even and (kernel_size, stride or 2, padding, dilation) == (2, 2, 0, 1)
