"""How one torch call is made for K copies of its tensors: K clients, or K records.

Every tensor has the copies as an added first dimension, which is 1 long where they all share it. No rule lets one
copy reach another. A rule may answer NotImplemented, and `torch.vmap` then makes the call.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fl_lightning.engine.accelerate.kernels import group_norm as compiled_norm, products
from fl_lightning.engine.accelerate.tracing.layouts import (
    as_channels,
    as_examples,
    count,
    for_each,
    from_channels,
    joined,
    lies_as_channels,
    lies_channels_last,
)
from fl_lightning.engine.accelerate.tracing.tape import Call, Symbol

ELEMENTWISE = {
    *("relu", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish", "hardswish", "hardsigmoid"),
    *("hardtanh", "softplus", "sigmoid", "tanh", "exp", "log", "sqrt", "rsqrt", "square", "abs", "neg", "clamp"),
    *("detach", "clone", "float", "double", "long", "add", "sub", "mul", "div", "pow", "__rsub__", "__pow__"),
}
RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as", "contiguous"}
FEWEST_ROWS = 256
"""With fewer for each weight matrix, the kernel gains less than calling it costs."""
TRANSPOSED = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
RESAMPLINGS = {
    **dict.fromkeys((F.max_pool2d, F.avg_pool2d, F.adaptive_avg_pool2d), (4,)),
    **dict.fromkeys((F.max_pool3d, F.avg_pool3d), (5,)),
    F.interpolate: (4, 5),
}
"""They treat each channel of each example alone, in a batch with so many dimensions."""


def rule_for(call: Call) -> Callable | None:
    name, reads, result = getattr(call.function, "__name__", ""), call.reads, call.results[0]
    if call.function in RULES:
        return RULES[call.function]
    if not call.args or not isinstance(call.args[0], Symbol):
        return None
    if name in ELEMENTWISE and len(reads) == 1 and len(result.shape) > 0:
        return functools.partial(_elementwise, call.function)
    if name in ELEMENTWISE and len({(len(symbol.shape), symbol.dtype) for symbol in reads}) == 1:
        return call.function
    if name in RESHAPES and result.dtype == reads[0].dtype:
        return lambda x, *_, **__: x.reshape(len(x), *result.shape)
    if len(result.shape) in RESAMPLINGS.get(call.function, ()):
        return functools.partial(_resampled, call.function)
    return None


def arguments_of(call: Call) -> dict[str, Any]:
    """By name and with the defaults, for a call of a function in `RULES`."""
    bound = _signature(RULES[call.function]).bind(*call.args, **call.kwargs)
    bound.apply_defaults()
    return bound.arguments


_signature = functools.cache(inspect.signature)


def pair(option: Any) -> tuple[int, int]:
    """A convolution's or a pooling's option, for the height and the width."""
    return (option, option) if isinstance(option, int) else (option[0], option[-1])


def _elementwise(function: Callable, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if hasattr(x, "as_channels"):
        return from_channels(function(x.as_channels, *args, **kwargs), x.shape[0])
    return function(x, *args, **kwargs)


def _scaled_and_shifted(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int]) -> Tensor:
    if weight is not None:
        x = x * weight.reshape(len(weight), *shape)
    return x if bias is None else x + bias.reshape(len(bias), *shape)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if weight.ndim != 3 or (bias is not None and bias.ndim != 2):
        return NotImplemented
    outputs, inputs = weight.shape[1:]
    is_tall = input.numel() >= FEWEST_ROWS * inputs * len(weight)
    if is_tall and len(input) == count(input, weight, bias) and products.fits(input, weight):
        rows = input.reshape(count(weight, bias), -1, 1, inputs)
        out = products.convolve(rows, weight.mT[:, None], bias, products.Window())
        return out.reshape(*input.shape[:-1], outputs)
    if count(weight, bias) == 1 and not (input.ndim == 3 and len(input) == 1):
        return F.linear(input, weight.squeeze(0), None if bias is None else bias.squeeze(0))
    copies = count(input, weight, bias)
    rows = for_each(input if input.ndim == 3 else input.reshape(len(input), -1, input.shape[-1]), copies)
    matrices = for_each(weight, copies).mT
    out = torch.bmm(rows, matrices) if bias is None else torch.baddbmm(bias.unsqueeze(1), rows, matrices)
    return out if input.ndim == 3 else out.view(copies, *input.shape[1:-1], -1)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    if input.ndim != 5:
        return NotImplemented
    if groups == 1 and not isinstance(padding, str) and products.fits(input, weight):
        return _convolved_by_kernel(input, weight, bias, stride, padding, dilation)
    if count(weight, bias) == 1:
        out = F.conv2d(as_examples(input), joined(weight, 1), joined(bias, 1), stride, padding, dilation, groups)
        return out.unflatten(0, input.shape[:2])
    copies = count(input, weight, bias)
    images, weight, bias = as_channels(input, copies), joined(weight, copies), joined(bias, copies)
    return from_channels(F.conv2d(images, weight, bias, stride, padding, dilation, groups * copies), copies)


def _convolved_by_kernel(input: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    images = for_each(input, count(input, weight, bias)).movedim(2, -1)
    window, leading = products.Window.of(weight.shape[3:], *geometry), images.shape[:2]
    if count(weight, bias) == 1:
        images = images.flatten(0, 1)[None]
    out = products.convolve(images, weight.movedim((1, 2), (-1, -2)), bias, window)
    return out.view(*leading, *out.shape[2:]).movedim(-1, 2)


def _as_one_batch(function: Callable, input: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Any:
    if count(weight, bias) > 1 or input.ndim != weight.ndim:
        return NotImplemented
    return function(as_examples(input), joined(weight, 1), joined(bias, 1), *geometry).unflatten(0, input.shape[:2])


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    if input.ndim == 6 and groups == 1 and not isinstance(padding, str) and products.fits(input, weight):
        return _convolved_by_kernel(input, weight, bias, stride, padding, dilation)
    return _as_one_batch(F.conv3d, input, weight, bias, stride, padding, dilation, groups)


def conv_transpose(
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    function = TRANSPOSED[weight.ndim - 4]
    return _as_one_batch(function, input, weight, bias, stride, padding, output_padding, groups, dilation)


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    copies, words = count(input, weight), weight.shape[1]
    if scale_grad_by_freq:
        raise NotImplementedError("scale_grad_by_freq counts over the batch")
    if len(weight) == 1:
        return F.embedding(input, weight.squeeze(0), padding_idx)
    # A gather checks the range, so an index that is too large cannot read the next copy's table.
    positions = for_each(input, copies).reshape(copies, -1, 1).long()
    vectors = weight.gather(1, positions.expand(-1, -1, weight.shape[2]))
    if padding_idx is not None:
        vectors = torch.where(positions == padding_idx % words, vectors.detach(), vectors)
    return vectors.view(copies, *input.shape[1:], -1)


def group_norm(input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
    copies = count(input, weight, bias)
    if (normalized := _normalized_by_kernel(input, num_groups, weight, bias, eps)) is not None:
        return normalized
    if lies_as_channels(input) or copies == 1:
        affine = joined(weight, copies), joined(bias, copies)
        return from_channels(F.group_norm(as_channels(input, copies), num_groups * copies, *affine, eps), copies)
    examples = as_examples(input) if input.ndim == 5 else input.flatten(0, 1)
    normalized = F.group_norm(examples, num_groups, eps=eps).unflatten(0, input.shape[:2])
    return _scaled_and_shifted(normalized, weight, bias, (1, -1, *[1] * (input.ndim - 3)))


def _normalized_by_kernel(x: Tensor, groups: int, weight: Any, bias: Any, eps: float) -> Tensor | None:
    copies = count(x, weight, bias)
    if lies_as_channels(x) and compiled_norm.fits(x, copies * x.shape[2], weight, bias):
        images = as_channels(x, copies).movedim(1, -1)[None]
        normalized = compiled_norm.normalize(images, groups * copies, joined(weight, copies), joined(bias, copies), eps)
        return from_channels(normalized.squeeze(0).movedim(-1, 1), copies)
    if x.ndim > 4 and compiled_norm.fits(x, x.shape[2], weight, bias):
        return compiled_norm.normalize(for_each(x, copies).movedim(2, -1), groups, weight, bias, eps).movedim(-1, 2)
    return None


def instance_norm(input: Tensor, *, weight: Any, bias: Any, use_input_stats: bool, eps: float, **_: Any) -> Any:
    if not use_input_stats:
        return NotImplemented
    if (normalized := _normalized_by_kernel(input, input.shape[2], weight, bias, eps)) is not None:
        return normalized
    normalized = F.instance_norm(input.flatten(0, 1), eps=eps).unflatten(0, input.shape[:2])
    return _scaled_and_shifted(normalized, weight, bias, (1, -1, *[1] * (input.ndim - 3)))


def layer_norm(input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
    shape = (*[1] * (input.ndim - 1 - len(normalized_shape)), *normalized_shape)
    # Without a weight and a bias, torch's CPU kernel takes a loop that is not vectorized.
    neutral = input.new_ones(normalized_shape), input.new_zeros(normalized_shape)
    return _scaled_and_shifted(F.layer_norm(input, normalized_shape, *neutral, eps), weight, bias, shape)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    copies = count(input, running_mean, running_var, weight, bias)
    statistics = running_mean, running_var
    if training and any(part is not None and not (len(part) == copies and part.is_contiguous()) for part in statistics):
        raise NotImplementedError("running statistics that the copies share")
    mean, variance, weight, bias = (joined(part, copies) for part in (*statistics, weight, bias))
    out = F.batch_norm(as_channels(input, copies), mean, variance, weight, bias, training, momentum, eps)
    return from_channels(out, copies)


def _resampled(function: Callable, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if lies_as_channels(x):
        return from_channels(function(as_channels(x, len(x)), *args, **kwargs), len(x))
    return function(as_examples(x), *args, **kwargs).unflatten(0, x.shape[:2])


def cat(tensors: Sequence[Tensor], dim: int = 0, **options: Any) -> Any:
    """Keeps images channels-last, as a U-Net's next convolution needs them."""
    if options or dim != 1 or not all(map(lies_channels_last, tensors)):
        return NotImplemented
    copies = count(*tensors)
    return torch.cat([for_each(x, copies).movedim(2, -1) for x in tensors], -1).movedim(-1, 2)


def attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *args: Any, **kwargs: Any) -> Any:
    if not query.ndim == key.ndim == value.ndim >= 4 or not query.shape[1] == key.shape[1] == value.shape[1]:
        return NotImplemented
    leading = count(query, key, value, attn_mask), query.shape[1]
    if attn_mask is not None:
        attn_mask = attn_mask.reshape(len(attn_mask), *[1] * (query.ndim - attn_mask.ndim), *attn_mask.shape[1:])
    parts: Any = (
        x if x is None else x.expand(*leading, *x.shape[2:]).flatten(0, 1) for x in (query, key, value, attn_mask)
    )
    return F.scaled_dot_product_attention(*parts, *args, **kwargs).unflatten(0, leading)


def cross_entropy(input: Tensor, target: Tensor, **options: Any) -> Any:
    reduction, unusual = options.pop("reduction"), ("weight", "size_average", "reduce")
    if input.ndim < 3 or target.is_floating_point() or any(options.get(name) is not None for name in unusual):
        return NotImplemented
    copies = count(input, target)
    losses = F.cross_entropy(joined(input, copies), joined(target, copies), reduction="none", **options)
    if reduction == "none":
        return losses.view(copies, *target.shape[1:])
    totals = losses.view(copies, -1).sum(1)
    return totals if reduction == "sum" else totals / (target != options["ignore_index"]).flatten(1).sum(1)


def transpose(input: Tensor, dim0: int, dim1: int) -> Any:
    return input.transpose(_behind_the_copies(dim0), _behind_the_copies(dim1)) if input.ndim > 1 else input


def permute(input: Tensor, *dims: Any, **named: Any) -> Any:
    if named or not dims:
        return NotImplemented
    return input.permute(0, *map(_behind_the_copies, dims if isinstance(dims[0], int) else dims[0]))


def _behind_the_copies(dim: int) -> int:
    return dim + 1 if dim >= 0 else dim


def mean(input: Tensor, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
    dims = [dim] if isinstance(dim, int) else dim or range(input.ndim - 1)
    if options or input.ndim == 1:
        return NotImplemented
    dims = [_behind_the_copies(each) for each in dims]
    # The backward pass of a sum is a view, where that of a mean fills a tensor in another memory layout.
    total = input.sum(dims, keepdim=keepdim)
    return total / (input.numel() // max(total.numel(), 1))


RULES: dict[Callable, Callable] = {
    F.linear: linear,
    F.conv2d: conv2d,
    F.conv3d: conv3d,
    **dict.fromkeys(TRANSPOSED, conv_transpose),
    F.embedding: embedding,
    F.group_norm: group_norm,
    F.instance_norm: instance_norm,
    F.layer_norm: layer_norm,
    F.batch_norm: batch_norm,
    F.scaled_dot_product_attention: attention,
    F.cross_entropy: cross_entropy,
    torch.cat: cat,
    Tensor.transpose: transpose,
    Tensor.permute: permute,
    torch.mean: mean,
    Tensor.mean: mean,
}
