"""A layer's gradient for each record, from its input and the gradient at its output (book-keeping, Bu et al. 2023).

So one backward pass gives all the records' norms, and the large layers' per-record gradients are never built.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn import grad

from fl_lightning.engine.devices import full_float32, in_float64
from fl_lightning.engine.gradients import clipping

MOST_CANCELLATION = 1e4
"""Up to this ratio of squared bound to squared norm, float32's rounding adds less than 1e-4 of the clip."""
LARGEST_BOUND = 1e30
MOST_PATCHES = 2048
"""With more in a record, as in a volume, copying them takes longer than the convolution."""
CACHED_WEIGHTS = 2**16
"""The records' gradients of a larger layer do not stay in a cache, and each value costs about four times as much."""


class Term(NamedTuple):
    """The gradient of one parameter, or of several one after another, taken apart by record."""

    parameters: Sequence[Tensor]
    squared_norms: Tensor
    weighted_sum: Callable[[Tensor], Tensor]
    """The gradient, as a function of the records' factors."""
    squared_bounds: Tensor
    """What each squared norm would be if nothing cancelled. Rounding errors grow with this, and not with the norm."""


def ill_conditioned(terms: Sequence[Term], clip: float) -> Tensor:
    """The records whose clipped gradient could be longer than the clip, by cancellation, overflow or NaN."""
    squares = bounds = torch.stack([term.squared_norms for term in terms]).sum(0)
    if any(term.squared_bounds is not term.squared_norms for term in terms):
        bounds = torch.stack([term.squared_bounds for term in terms]).sum(0)
    return ~(bounds <= (MOST_CANCELLATION * squares.clamp(min=clip**2)).clamp(max=LARGEST_BOUND))


@full_float32()
def add_clipped_terms(sums: clipping.Sums, terms: Sequence[Term], clip: float) -> None:
    """Adds nothing if any term fails, so that another route can take the same records."""
    factors = clipping.clip_factors(torch.stack([term.squared_norms for term in terms]).sum(0).sqrt(), clip)
    factors_like = functools.cache(lambda dtype, device: factors.to(dtype).to(device))
    gradients: list[tuple[Tensor, Tensor]] = []
    for parameters, _, weighted_sum, _ in terms:
        total = weighted_sum(factors_like(parameters[0].dtype, parameters[0].device))
        parts = total.split([own.numel() for own in parameters]) if len(parameters) > 1 else [total]
        gradients += zip(parameters, map(_in_the_shape_of, parameters, parts), strict=True)
    for parameter, gradient in gradients:
        clipping.add_to(sums, parameter, gradient)


def _in_the_shape_of(parameter: Tensor, gradient: Tensor) -> Tensor:
    return gradient if gradient.shape == parameter.shape else gradient.reshape(parameter.shape)


def explicit_term(parameter: Tensor, gradients: Tensor) -> Term:
    """From the gradients themselves, one a row."""
    return joined_term([parameter], gradients)


def joined_term(parameters: Sequence[Tensor], *gradients: Tensor) -> Term:
    """One term for many small parameters, whose arithmetic would take less time than the calls for it."""
    parts = [own if own.ndim == 2 else own.reshape(len(own), math.prod(own.shape[1:])) for own in gradients]
    rows = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
    squares = clipping.squared_norms(rows)
    return Term(parameters, squares, lambda factors: factors @ rows, squares)


def linear_term(weight: Tensor, x: Tensor, g: Tensor) -> Term:
    """For inputs (records, positions, inputs), and gradients (records, positions, outputs)."""
    if x.shape[1] == 1:
        return _outer_product_term(weight, x.flatten(1), g.flatten(1))
    if not is_ghost(x.shape[1], x.shape[2], g.shape[2]):
        return explicit_term(weight, g.mT @ x)
    return tied_term(weight, g, x)


def _outer_product_term(weight: Tensor, x: Tensor, g: Tensor) -> Term:
    """With one position, a record's gradient is g x^T. Its norm is |g| |x|, in which nothing can cancel."""
    squares = (vector_norm(in_float64(x), dim=1) * vector_norm(in_float64(g), dim=1)).square()
    return Term([weight], squares, lambda factors: g.T @ (x * factors[:, None]), squares)


def is_ghost(positions: int, inputs: int, outputs: int) -> bool:
    """Whether the norm costs less from the positions' inner products than from the gradient itself."""
    cost_of_a_value = 4 if inputs * outputs <= CACHED_WEIGHTS else 16
    return positions == 1 or positions**2 * (inputs + outputs) < cost_of_a_value * inputs * outputs


def tied_term(weight: Tensor, *factors: Tensor) -> Term:
    """For a matrix that one or more layers use, by the norm trick: |L^T R|^2 = <L L^T, R R^T> (Li et al. 2022).

    Args:
        weight: (rows, columns).
        factors: For each use a left factor (records, positions, rows), and then a right one (records, positions,
            columns). An embedding's left factor is its tokens (records, positions), which stand for one-hot rows.
    """
    uses = sorted(zip(factors[::2], factors[1::2], strict=True), key=lambda use: _are_tokens(use[0]))
    # In float64: a malicious model can make the input huge and the output's gradient tiny.
    lefts, rights = ([in_float64(own) for own in side] for side in zip(*uses, strict=True))
    products = _gram(lefts) * _gram(rights)

    def weighted_sum(clip_factors: Tensor) -> Tensor:
        total = torch.zeros_like(weight) if _are_tokens(uses[0][0]) else None
        for left, right in uses:
            left, right = left.flatten(0, 1), (right * clip_factors[:, None, None]).flatten(0, 1)
            if total is None:
                total = left.T @ right
            else:
                total = total.addmm_(left.T, right) if left.is_floating_point() else total.index_add_(0, left, right)
        return total  # type: ignore[return-value]

    bounds = products.diagonal(dim1=1, dim2=2).sqrt().sum(1).square()
    return Term([weight], products.sum((1, 2)).clamp(min=0), weighted_sum, bounds)


def _are_tokens(factor: Tensor) -> bool:
    return factor.ndim == 2


def _gram(factors: Sequence[Tensor]) -> Tensor:
    """The inner products of each record's positions, over all the uses."""
    if len(factors) == 1:
        return _inner_products(factors[0], factors[0])
    return torch.cat([torch.cat([_inner_products(one, other) for other in factors], 2) for one in factors], 1)


def _inner_products(first: Tensor, second: Tensor) -> Tensor:
    if _are_tokens(first) and _are_tokens(second):
        return (first[:, :, None] == second[:, None]).to(first.dtype)
    if _are_tokens(first):
        return _inner_products(second, first).mT
    if _are_tokens(second):
        return first.gather(2, second.long()[:, None].expand(-1, first.shape[1], -1))
    return first @ second.mT


def convolution_term(weight: Tensor, window: Sequence[Sequence[int]], x: Tensor, g: Tensor) -> Term:
    """A convolution is a linear layer on patches. They are cut channels-last, where their rows lie together.

    Args:
        weight: (outputs, inputs, *size), in any number of dimensions.
        window: The size, the stride, the padding and the dilation, each for every dimension.
        x: The images (records, batch, inputs, *sides).
        g: The gradients (records, batch, outputs, *sides).
    """
    size, strides, paddings, dilations = window
    if g[0, :, 0].numel() > MOST_PATCHES and math.prod(size) > 1:
        return explicit_term(weight, _convolution_gradients(weight, window, x, g))
    g = g.movedim(2, -1).reshape(len(g), -1, len(weight))
    patches = x.movedim(2, -1)
    if any(paddings):
        patches = torch.nn.functional.pad(patches, [0, 0, *(own for own in reversed(paddings) for _ in range(2))])
    for axis, (side, stride, dilation) in enumerate(zip(size, strides, dilations, strict=True), 2):
        patches = patches.unfold(axis, (side - 1) * dilation + 1, stride)[..., ::dilation]
    rows = patches.movedim(2 + len(size), -1).reshape(len(x), -1, weight[0].numel())
    term = linear_term(weight.detach().flatten(1), rows, g)

    def weighted_sum(factors: Tensor) -> Tensor:
        return term.weighted_sum(factors).view(len(weight), *size, -1).movedim(-1, 1)

    return term._replace(parameters=[weight], weighted_sum=weighted_sum)


def _convolution_gradients(weight: Tensor, window: Sequence[Sequence[int]], x: Tensor, g: Tensor) -> Tensor:
    """By torch's own backward pass, to which each record is one group of channels."""
    of_weight: Any = {3: grad.conv1d_weight, 4: grad.conv2d_weight, 5: grad.conv3d_weight}[x.ndim - 1]
    shape = (len(x) * len(weight), weight.shape[1], *window[0])
    images, slopes = (tensor.transpose(0, 1).flatten(1, 2) for tensor in (x, g))
    return of_weight(images, shape, slopes, *window[1:], groups=len(x)).unflatten(0, (len(x), -1))


def embedding_term(weight: Tensor, tokens: Tensor, g: Tensor) -> Term:
    """A record's gradient has one row for each of its distinct tokens. The rows that are measured are those added."""
    records, words = len(tokens), len(weight)
    keys, places = (tokens + words * torch.arange(records, device=tokens.device)[:, None]).unique(return_inverse=True)
    rows, owners = g.new_zeros(len(keys), g.shape[2]).index_add_(0, places.flatten(), g.flatten(0, 1)), keys // words
    of_rows = clipping.squared_norms(rows)
    squares = of_rows.new_zeros(records).index_add_(0, owners.to(of_rows.device), of_rows)

    def weighted_sum(factors: Tensor) -> Tensor:
        return torch.zeros_like(weight).index_add_(0, keys % words, rows * factors[owners, None])

    return Term([weight], squares, weighted_sum, squares)


def planted_term(parameter: Tensor, gradients: Tensor) -> Term:
    """Synthetic records' gradients. One for a single row of weights is a linear layer's input, with a slope of 1."""
    if parameter.ndim != 2 or len(parameter) != 1:
        return explicit_term(parameter, gradients)
    records = len(gradients)
    return linear_term(parameter, gradients.reshape(records, 1, parameter.numel()), gradients.new_ones(records, 1, 1))
