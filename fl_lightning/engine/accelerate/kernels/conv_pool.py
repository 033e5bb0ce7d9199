"""The compiled CPU kernel for a 5x5 convolution, 2x2 max pooling and a ReLU. See `conv_pool_kernel.c`."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fl_lightning.engine.accelerate.kernels.loading import compiled

WIDEST = 32
"""With more output channels than this, torch's kernels are as fast."""
SLACK = 8
"""The kernel's last vector may reach this far past a result."""
CHANNELS_LAST, PLANES, PIXELS = range(3)


def kernel() -> ctypes.CDLL | None:
    return compiled("conv_pool")


def conv_pool(images: Tensor, weight: Tensor, bias: Tensor, padding: int) -> Tensor:
    """For images (K, B, C, H, W), a weight (K, O, C, 5, 5) and a bias (K, O). uint8 images are scaled to [-1, 1]."""
    return _ConvPool.apply(images, weight, bias, padding)


def scaled_pixels(pixels: Tensor) -> Tensor:
    """uint8 images (K, B, C, H, W) as floats in [-1, 1], which lie channels-last."""
    clients, batch, channels, height, width = pixels.shape
    images = pixels.new_empty(clients, batch, height, width, channels, dtype=torch.float32)
    _call("scale", torch.float32, (*images.shape, 0, 0, PIXELS, False), pixels.contiguous(), images)
    return images.movedim(-1, 2)


def _call(name: str, dtype: torch.dtype, shape: Sequence[int], *tensors: Tensor | None) -> None:
    function = getattr(kernel(), f"{name}_{str(dtype).removeprefix('torch.')}")
    pointers = (ctypes.c_void_p(None if tensor is None else tensor.data_ptr()) for tensor in tensors)
    if function((ctypes.c_int64 * len(shape))(*shape), *pointers):
        raise MemoryError


def _with_slack(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A result (K, B, C, H, W) that lies channels-last."""
    clients, batch, channels, height, width = shape
    size = channels * height * width
    memory = torch.empty(clients * batch * size + SLACK, dtype=dtype, device="cpu")
    return memory.as_strided(shape, (batch * size, size, 1, width * channels, channels))


def _in_a_known_form(images: Tensor, dtype: torch.dtype) -> tuple[Tensor, int]:
    if images.dtype == torch.uint8:
        return images.contiguous(), PIXELS
    if images.stride(2) == 1 or images.shape[2] == 1:
        return images.to(dtype).movedim(2, -1).contiguous(), CHANNELS_LAST
    return images.to(dtype).contiguous(), PLANES


class _ConvPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor, bias: Tensor, padding: int) -> Tensor:
        (clients, batch, channels, height, width), outputs = images.shape, bias.shape[1]
        height, width = height + 2 * padding, width + 2 * padding
        # Under DP-SGD each record is a client, and all have the same weights.
        is_shared = weight.stride(0) == 0
        weights = (weight[:1] if is_shared else weight).contiguous()
        given, form = _in_a_known_form(images, weight.dtype)
        ctx.shape = clients, batch, height, width, channels, outputs, padding, form, is_shared
        ctx.shapes = images.shape, weight.shape, bias.shape
        result = clients, batch, outputs, (height - 4) // 2, (width - 4) // 2
        pooled, winners = _with_slack(result, weight.dtype), _with_slack(result, torch.uint8)
        _call("forward", weight.dtype, ctx.shape, given, weights, bias.contiguous(), pooled, winners)
        ctx.save_for_backward(given, weights, winners)
        return pooled

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor, None]:
        images, weights, winners = ctx.saved_tensors
        of_images = _with_slack(ctx.shapes[0], weights.dtype) if ctx.needs_input_grad[0] else None
        of_weight, of_bias = map(weights.new_empty, ctx.shapes[1:])
        arrays = images, weights, winners, gradient.movedim(2, -1).contiguous(), of_images, of_weight, of_bias
        _call("backward", weights.dtype, ctx.shape, *arrays)
        return of_images, of_weight, of_bias, None
