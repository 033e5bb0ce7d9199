"""Clips gradients so that the bound holds for any weights: a record whose gradient is not finite adds nothing."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from fl_lightning.engine.devices import full_float32, in_float64

Sums = dict[Tensor, Tensor]
"""A gradient for each parameter."""
Rows = Sequence[tuple[Any, Tensor]]
"""For each parameter, its gradients with one row a record."""

BLOCK, SMALLEST_BLOCK = 4096, 512
"""A float32 norm loses small values that follow large ones, so it is taken over blocks of at most BLOCK."""
SMALLEST_FACTOR = 1e-30
"""Below this, float32 cannot hold a clipping factor accurately."""


def clip_factors(norms: Tensor, clip: float) -> Tensor:
    """min(1, clip / norm), and 0 for a norm that is not a number."""
    return (clip / norms.clamp(min=clip)).nan_to_num(0.0)


def squared_norms(rows: Tensor) -> Tensor:
    """Of each row of a matrix, in float64."""
    values = rows.shape[1]
    if values <= BLOCK:
        return in_float64(vector_norm(rows, dim=1)).square()
    if rest := values % SMALLEST_BLOCK:
        return squared_norms(rows[:, :-rest]) + squared_norms(rows[:, -rest:])
    blocks = rows.unflatten(1, (-1, math.gcd(values, BLOCK)))
    return in_float64(vector_norm(blocks, dim=2)).square().sum(1)


@full_float32()
def add_clipped(sums: Sums, gradients: Rows, clip: float) -> int:
    """Adds the rows, clipping each over all the parameters. Returns how many were not finite."""
    matrices = [rows.reshape(len(rows), parameter.numel()) for parameter, rows in gradients]
    norms = _norms(matrices)
    lost = 0
    if not bool((norms < clip / SMALLEST_FACTOR).all()):
        matrices = [in_float64(matrix) for matrix in matrices]
        finite = _norms(matrices).isfinite()
        matrices, lost = [matrix[finite] for matrix in matrices], int((~finite).sum())
        norms = _norms(matrices)
    factors = clip_factors(norms, clip)
    for (parameter, _), matrix in zip(gradients, matrices, strict=True):
        total = factors.to(matrix.dtype).to(matrix.device) @ matrix
        add_to(sums, parameter, total.view(parameter.shape).to(parameter.dtype).to(parameter.device))
    return lost


def add_to(sums: Sums, parameter: Tensor, gradient: Tensor) -> None:
    sums[parameter] = sums[parameter] + gradient if parameter in sums else gradient


def _norms(matrices: Iterable[Tensor]) -> Tensor:
    return torch.stack([squared_norms(matrix) for matrix in matrices]).sum(0).sqrt()
