"""Tells an update that noise has drowned from one that still shows its examples, whatever made it so."""

import math

import torch
from torch import Tensor

from fl_lightning.engine.api.layout import Entries

MOST_ROWS, MOST_COLUMNS = 256, 2048
"""Of a larger layer, evenly spaced ones are read."""


def is_noise(update: Tensor, parameters: Entries) -> bool:
    """Whether no layer has a direction that stands out of independent values (Davidson and Szarek 2001).

    Training leaves directions that are too strong for that or, as a softmax does, too weak. False where no layer is
    large enough to show one.
    """
    sizes, could_show = [math.prod(shape) for _, shape in parameters], False
    for part, (_, shape) in zip(update[: sum(sizes)].split(sizes), parameters, strict=True):
        if len(shape) < 2 or not len(part):
            continue
        matrix = part.view(shape[0], -1)
        matrix = matrix[:: math.ceil(len(matrix) / MOST_ROWS), :: math.ceil(matrix.shape[1] / MOST_COLUMNS)]
        matrix = matrix.cpu().double().nan_to_num(0, 0, 0)
        short, long = sorted(map(math.sqrt, matrix.shape))
        lower_edge, edge = max(0.98 * (long - short) - 4, 0), 1.02 * (long + short) + 4
        strengths = torch.linalg.eigvalsh(matrix @ matrix.T)[-min(matrix.shape) :].clamp(min=0)
        variance = matrix.square().mean()
        if strengths[-1] > edge**2 * variance or strengths[0] < lower_edge**2 * variance:
            return False
        could_show |= math.sqrt(matrix.numel()) > 1.5 * edge and bool(matrix.any())
    return could_show
