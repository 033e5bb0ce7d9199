"""Finds the calls on a tape that the compiled kernel can make as one: a 5x5 convolution, pooling and a ReLU."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fl_lightning.engine.accelerate.kernels import conv_pool
from fl_lightning.engine.accelerate.tracing.rules import arguments_of, pair
from fl_lightning.engine.accelerate.tracing.tape import Call, Symbol, Tape

RELUS = (F.relu, torch.relu, Tensor.relu)


def fused_conv_pool(images: Tensor, weight: Tensor, bias: Tensor, padding: int) -> Tensor:
    """For copies of images (K, B, C, H, W), which may be unscaled pixels."""
    copies = max(len(images), len(weight), len(bias))
    images, weight, bias = (x if len(x) == copies else x.expand(copies, *x.shape[1:]) for x in (images, weight, bias))
    return conv_pool.conv_pool(images, weight, bias, padding)


def fused(tape: Tape, device: torch.device) -> Tape:
    if device.type != "cpu" or conv_pool.kernel() is None:
        return tape
    readers, calls, absorbed = tape.readers(), [], set()
    for call in tape.calls:
        if call.function is F.conv2d and _fits(conv := arguments_of(call)) and (rest := _pool_and_relu(call, readers)):
            arguments = conv["input"], conv["weight"], conv["bias"], pair(conv["padding"])[0]
            calls.append(Call(fused_conv_pool, arguments, {}, rest[-1].results, call.with_gradient))
            absorbed.update(rest)
        elif call not in absorbed:
            calls.append(call)
    return replace(tape, calls=calls)


def _fits(conv: dict[str, Any]) -> bool:
    images, weight, padding = conv["input"], conv["weight"], pair(conv["padding"])
    geometry = weight.shape[2:], pair(conv["stride"]), pair(conv["dilation"]), conv["groups"]
    if geometry != ((5, 5), (1, 1), (1, 1), 1) or padding not in ((0, 0), (2, 2)) or conv["bias"] is None:
        return False
    has_room = len(images.shape) == 4 and min(images.shape[2:]) + 2 * padding[0] >= 8
    has_kernel = weight.dtype in (torch.float32, torch.float64) and weight.dtype == conv["bias"].dtype
    return has_room and has_kernel and weight.shape[0] <= conv_pool.WIDEST


def _pool_and_relu(conv: Call, readers: dict[Symbol, list[Call | None]]) -> list[Call]:
    """The two calls that follow, in either order, if nothing else reads what passes between them."""
    chain = [conv]
    for _ in range(2):
        following = readers.get(chain[-1].results[0], [])
        if len(following) != 1 or following[0] is None or following[0].with_gradient != conv.with_gradient:
            return []
        chain.append(following[0])
    has_both = any(call.function in RELUS for call in chain) and any(map(_halves, chain))
    return chain[1:] if has_both else []


def _halves(call: Call) -> bool:
    if call.function is not F.max_pool2d:
        return False
    size, options = pair(call.args[1]), call.kwargs
    geometry = size, pair(options["stride"] or size), pair(options["padding"]), pair(options["dilation"])
    return geometry == ((2, 2), (2, 2), (0, 0), (1, 1)) and not options["ceil_mode"]
