"""Tells an update that noise has drowned from one that still shows its examples, whatever made it so."""

import math

import torch
from torch import Tensor

from fl_lightning.engine.api.layout import Entries

MOST_ROWS, MOST_COLUMNS = 256, 2048
"""Of a larger layer, evenly spaced ones are read."""


def is_noise(update: Tensor, parameters: Entries) -> bool:
    """Whether no layer has a direction that stands out of independent values (Davidson and Szarek 2001).

    Training leaves such directions, under any optimizer. False where no layer is large enough to show one.
    """
    sizes, could_show = [math.prod(shape) for _, shape in parameters], False
    for part, (_, shape) in zip(update[: sum(sizes)].split(sizes), parameters, strict=True):
        if len(shape) < 2 or not len(part):
            continue
        matrix = part.view(shape[0], -1)
        matrix = matrix[:: math.ceil(len(matrix) / MOST_ROWS), :: math.ceil(matrix.shape[1] / MOST_COLUMNS)]
        matrix = matrix.cpu().double().nan_to_num(0, 0, 0)
        edge = 1.02 * sum(map(math.sqrt, matrix.shape)) + 4
        if torch.linalg.eigvalsh(matrix @ matrix.T)[-1] > edge**2 * matrix.square().mean():
            return False
        could_show |= math.sqrt(matrix.numel()) > 1.5 * edge and bool(matrix.any())
    return could_show
