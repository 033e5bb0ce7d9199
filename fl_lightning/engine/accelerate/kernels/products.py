"""Narrow convolutions and linear layers by the compiled CPU kernel. See `products_kernel.c`.

It needs AVX2 or AVX-512. Images are (K, B, *sides, C) here, and a weight is (K, *size, C, O), where K may be 1.
"""

import ctypes
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fl_lightning.engine.accelerate.kernels.loading import compiled, suits_a_kernel

INSTRUCTIONS = torch.backends.cpu.get_cpu_capability().lower()
LANES = 16 if INSTRUCTIONS == "avx512" else 8
MOST_WEIGHTS = 2**16
"""With more in a layer, torch's kernels are as fast."""
GROUP_POSITIONS = 192
"""Images are taken in groups with about so many outputs' positions, which fill whole tiles and stay in the cache."""


class Window(NamedTuple):
    """A convolution's geometry, for each of its dimensions. The default is a linear layer's."""

    size: tuple[int, ...] = (1,)
    stride: tuple[int, ...] = (1,)
    padding: tuple[int, ...] = (0,)
    dilation: tuple[int, ...] = (1,)

    @classmethod
    def of(cls, size: Sequence[int], *options: int | Sequence[int]) -> "Window":
        """From the stride, the padding and the dilation as torch takes them: one value may stand for all."""
        given = ((option,) if isinstance(option, int) else tuple(option) for option in options)
        return cls(tuple(size), *(option * (len(size) // len(option)) for option in given))

    def out_sides(self, padded_sides: Sequence[int]) -> tuple[int, ...]:
        sides = zip(padded_sides, self.size, self.stride, self.dilation, strict=True)
        return tuple((side - (size - 1) * dilation - 1) // stride + 1 for side, size, stride, dilation in sides)


def kernel() -> ctypes.CDLL | None:
    return compiled("products") if INSTRUCTIONS in ("avx2", "avx512") else None


def fits(x: Tensor, weight: Tensor) -> bool:
    """Whether the kernel can take a layer with this input and the weights (K, O, C, *size), and would be faster."""
    outputs, channels = weight.shape[1:3]
    has_shape = weight.shape[1:].numel() <= MOST_WEIGHTS and not (x.requires_grad and channels % LANES)
    return (len(weight) > 1 or _gains_on_one_weight(x, weight)) and has_shape and fits_weight_gradients(x, outputs)


def _gains_on_one_weight(x: Tensor, weight: Tensor) -> bool:
    if weight.ndim == 6:
        return x.shape[:2].numel() == 1  # torch takes a single volume by a slow route.
    # With AVX2, torch is as fast on a linear layer, and on a convolution that it shares among threads.
    return INSTRUCTIONS == "avx512" or (weight.ndim == 5 and torch.get_num_threads() == 1)


def fits_weight_gradients(x: Tensor, outputs: int) -> bool:
    return not outputs % LANES and suits_a_kernel(x) and kernel() is not None


def convolve(images: Tensor, weight: Tensor, bias: Tensor | None, window: Window) -> Tensor:
    return _Convolution.apply(images, weight, bias, window)


def weight_gradients(images: Tensor, of_outputs: Tensor, window: Window) -> Tensor:
    """Each copy's own, from its images and the gradient (K, B, *sides, O) at its output."""
    layer = _Layer(images.shape, of_outputs.shape[-1], window)
    return layer.of_weights(_dense(images), of_outputs.contiguous(), None)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor, bias: Tensor | None, window: Window) -> Tensor:
        ctx.layer, ctx.bias_shape = _Layer(images.shape, weight.shape[-1], window), None if bias is None else bias.shape
        images, ctx.weight_shape, weight = _dense(images), weight.shape, _dense(weight)
        ctx.save_for_backward(images, weight)
        return ctx.layer.forward(images, weight, None if bias is None else _dense(bias))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None, None]:
        (images, weight), gradient = ctx.saved_tensors, gradient.contiguous()
        for_images, for_weight, for_bias, _ = ctx.needs_input_grad
        of_weight = of_bias = None
        if for_weight or for_bias:
            of_bias = gradient.new_empty(gradient.shape[0], gradient.shape[-1]) if for_bias else None
            of_weight = ctx.layer.of_weights(images, gradient, of_bias).sum_to_size(ctx.weight_shape)
        return (
            ctx.layer.of_images(weight, gradient) if for_images else None,
            of_weight,
            None if of_bias is None else of_bias.sum_to_size(ctx.bias_shape),
            None,
        )


def _dense(tensor: Tensor) -> Tensor:
    """Contiguous, and only once where the copies share it."""
    return (tensor[:1] if tensor.stride(0) == 0 else tensor).contiguous()


class _Layer:
    """The kernel's three functions for images of one shape. All their tensors are contiguous."""

    def __init__(self, shape: torch.Size, outputs: int, window: Window) -> None:
        self.shape, self.outputs, self.tables = shape, outputs, _tables(shape[1:], window)
        self.out_shape = *shape[:2], *self.tables.out_sides, outputs
        self.weight_shape = shape[0], *window.size, shape[-1], outputs

    def forward(self, images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        steps = self._step(images, self.shape), self._step(weight, self.weight_shape)
        out, bias_step = images.new_empty(self.out_shape), 0 if bias is None else self._step(bias, (0, self.outputs))
        self._call("forward", (*steps, bias_step), images, weight, bias, out)
        return out

    def of_weights(self, images: Tensor, gradient: Tensor, of_bias: Tensor | None) -> Tensor:
        out = images.new_empty(self.weight_shape)
        self._check_gradient(gradient)
        self._call("of_weights", (self._step(images, self.shape), 0, 0), images, gradient, out, of_bias)
        return out

    def of_images(self, weight: Tensor, gradient: Tensor) -> Tensor:
        out, transposed = gradient.new_empty(self.shape), weight.flatten(1, -2).mT.contiguous()
        self._check_gradient(gradient)
        self._call("of_images", (0, self._step(weight, self.weight_shape), 0), transposed, gradient, out)
        return out

    def _step(self, tensor: Tensor, shape: Sequence[int]) -> int:
        """From one copy's values to the next. The kernel would read past the end of a tensor of another shape."""
        if tensor.dtype != torch.float32 or tensor.shape[1:] != shape[1:] or tensor.shape[0] not in (1, self.shape[0]):
            raise RuntimeError("the tensors of a convolution do not fit together")
        return tensor.stride(0) if tensor.shape[0] > 1 else 0

    def _check_gradient(self, gradient: Tensor) -> None:
        if gradient.dtype != torch.float32 or gradient.shape != self.out_shape:
            raise RuntimeError("a gradient does not fit its convolution")

    def _call(self, name: str, steps: tuple[int, int, int], *tensors: Tensor | None) -> None:
        """Fills the kernel's `Layer`."""
        tables, (copies, batch, *sides, channels) = self.tables, self.shape
        padded = torch.zeros(tables.group * tables.padded_size, dtype=torch.float32, device="cpu")
        fields = [copies, batch, tables.group, math.prod(sides[:-1]), sides[-1] * channels, tables.padded_size]
        fields += [math.prod(tables.out_sides), tables.taps.numel(), self.outputs, *steps]
        fields += [own.data_ptr() for own in (tables.lines, tables.windows, tables.taps, padded)]
        pointers = (ctypes.c_void_p(None if tensor is None else tensor.data_ptr()) for tensor in tensors)
        getattr(kernel(), f"{name}_{INSTRUCTIONS}")((ctypes.c_int64 * len(fields))(*fields), *pointers)


class _Tables(NamedTuple):
    """Offsets in a group of padded images: of each line, of each window, and of a window's values from its start."""

    lines: Tensor
    windows: Tensor
    taps: Tensor
    group: int
    padded_size: int
    out_sides: tuple[int, ...]


@functools.lru_cache(maxsize=256)
def _tables(shape: torch.Size, window: Window) -> _Tables:
    batch, *sides, channels = shape
    padded = [side + 2 * margin for side, margin in zip(sides, window.padding, strict=True)]
    out_sides = window.out_sides(padded)
    if min(out_sides) < 1:
        raise RuntimeError("a convolution's kernel is larger than its input")
    size, *strides = (math.prod(padded[axis:]) * channels for axis in range(len(padded) + 1))
    group = min(max(GROUP_POSITIONS // math.prod(out_sides), 1), batch)
    moves, gaps = (map(operator.mul, strides, steps) for steps in (window.stride, window.dilation))
    lines = _grid((group, *sides[:-1]), (size, *strides[:-1])) + sum(map(operator.mul, strides, window.padding))
    windows, taps = _grid((group, *out_sides), (size, *moves)), _grid((*window.size, channels), (*gaps, 1))
    return _Tables(lines, windows, taps, group, size, out_sides)


def _grid(counts: Sequence[int], steps: Sequence[int]) -> Tensor:
    axes = (torch.arange(count, device="cpu") * step for count, step in zip(counts, steps, strict=True))
    return functools.reduce(lambda outer, inner: (outer[:, None] + inner).flatten(), axes)
