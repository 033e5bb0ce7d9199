"""How torch's layers take K copies of a batch (K, B, C, *sides): as more examples, or as more channels."""

from typing import Any

import torch
from torch import Tensor

from fl_lightning.engine.accelerate.kernels import conv_pool
from fl_lightning.engine.data.samples import scaled


def count(*tensors: Tensor | None) -> int:
    """The copies. Some of the tensors may be shared by them all."""
    return max(tensor.shape[0] for tensor in tensors if tensor is not None)


def for_each(tensor: Tensor, copies: int) -> Tensor:
    return tensor if tensor.shape[0] == copies else tensor.expand(copies, *tensor.shape[1:])


def joined(tensor: Tensor | None, copies: int) -> Any:
    """The copies' weights, one after another."""
    return None if tensor is None else for_each(tensor, copies).flatten(0, 1)


def as_examples(x: Tensor) -> Tensor:
    """As (K B, C, *sides), channels-last."""
    return x.movedim(2, -1).contiguous().flatten(0, 1).movedim(-1, 1)


def as_channels(x: Tensor, copies: int) -> Tensor:
    """As (B, K C, *sides). Images are channels-last, which is free if the last layer left them so."""
    if hasattr(x, "as_channels") and x.shape[0] == copies:
        return x.as_channels.contiguous(memory_format=torch.channels_last) if x.ndim == 5 else x.as_channels
    x = for_each(x, copies)
    if x.ndim == 5:
        return x.permute(1, 3, 4, 0, 2).contiguous().flatten(3).permute(0, 3, 1, 2)
    return x.transpose(0, 1).flatten(1, 2)


def from_channels(x: Tensor, copies: int) -> Tensor:
    """The result remembers its other form, which spares a chain of layers the views there and back."""
    stack = x.unflatten(1, (copies, -1)).transpose(0, 1)
    vars(stack)["as_channels"] = x
    return stack


def lies_as_channels(x: Tensor) -> bool:
    return x.ndim == 5 and x.shape[0] > 1 and x.stride(0) < x.stride(1) and x.shape[1] > 1


def lies_channels_last(x: Tensor) -> bool:
    return x.ndim > 4 and x.stride(2) == 1 and x.shape[2] > 1


def scaled_channels_last(inputs: Tensor) -> Tensor:
    """Stored pixels as floats in [-1, 1], and any other inputs as they are."""
    if inputs.dtype != torch.uint8 or inputs.ndim != 5:
        return scaled(inputs)
    if inputs.is_cpu and conv_pool.kernel() is not None:
        return conv_pool.scaled_pixels(inputs)
    # Pixels are reordered before they are scaled, while they take a quarter of the memory.
    return scaled(torch.stack(inputs.unbind(2), dim=-1).movedim(-1, 2))
