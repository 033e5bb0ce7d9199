"""Tells from the examples alone whether members and non-members differ in more than their membership."""

import numpy as np
import torch
from scipy.stats import mannwhitneyu
from torch import Tensor

from fl_lightning import inputs_of, labels_of
from fl_lightning.callbacks.attacks.membership.targets import Targets

MOST_COMPARED, MOST_VALUES = 400, 2048


def are_unlike(targets: Targets, risk: float) -> bool:
    """Whether the examples alone, with no model, tell members from non-members. Alike ones do with this risk."""
    members, others = ([one.whole() for one in side] for side in targets.one_of_each_unit(MOST_COMPARED))
    if min(len(members), len(others)) < 2:
        return False
    batches, is_member = members + others, torch.arange(len(members) + len(others)) < len(members)
    inputs = [inputs_of(batch).detach().cpu().double().flatten().nan_to_num(0, 0, 0) for batch in batches]
    labels = [torch.zeros(1) if (own := labels_of(batch)) is None else own.cpu().double() for batch in batches]
    label_means = torch.tensor([float(own.mean()) for own in labels])
    families = [_smallest_p(torch.cat([torch.stack(list(map(_summary, inputs))), label_means[:, None]], 1), is_member)]
    if len({len(own) for own in inputs}) == 1:
        values = torch.stack([own[:: -(-len(own) // MOST_VALUES)] for own in inputs])
        values = (values - values.mean(0)) / (values.std(0) + 0.1 * values.std(0).mean() + 1e-300)
        families += [_smallest_p(values, is_member), _smallest_p(_distances(values, label_means), is_member)]
        families += [_along_mean_difference(part, is_member) for part in (values, values.abs())]
    return min(families) < risk / len(families)


def _summary(values: Tensor) -> Tensor:
    """What contrast, brightness, noise, blur, padding and erasing change."""
    steps = values.diff().abs() if len(values) > 1 else torch.zeros(1)
    shares = [mask.double().mean() for mask in (steps == 0, values == 0, values == values.min())]
    figures = values.mean(), values.std(correction=0), steps.mean(), values.min(), values.max(), *shares
    return torch.tensor([len(values), *map(float, figures)], dtype=torch.float64)


def _distances(values: Tensor, labels: Tensor) -> Tensor:
    """From the mean of all, and from that of the example's class, which labels of another habit change."""
    classes = labels.unique(return_inverse=True)[1]
    sums = torch.zeros(int(classes.max()) + 1, values.shape[1], dtype=values.dtype).index_add(0, classes, values)
    class_means = (sums / classes.bincount()[:, None])[classes]
    from_all, from_class = values.norm(dim=1), (values - class_means).norm(dim=1)
    return torch.stack([from_all, from_class - from_all], dim=1)


def _along_mean_difference(values: Tensor, is_member: Tensor) -> float:
    """A direction found on half of the examples, and tested on the others."""
    finds = torch.arange(len(values)) % 2 == 0
    direction = values[finds & is_member].mean(0) - values[finds & ~is_member].mean(0)
    return _smallest_p((values[~finds] @ direction)[:, None], is_member[~finds])


def _smallest_p(columns: Tensor, is_member: Tensor) -> float:
    """Of a rank test on each column, allowing for their number."""
    columns = columns[:, columns.amax(0) > columns.amin(0)]
    if not columns.shape[1]:
        return 1.0
    found = mannwhitneyu(columns[is_member].numpy(), columns[~is_member].numpy(), method="asymptotic")
    return float(np.nan_to_num(found.pvalue, nan=1.0).min()) * columns.shape[1]
