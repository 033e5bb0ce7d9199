"""What the settings say about the classes: which is positive, and what each weighs in the loss."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fl_lightning.datamodules.options import DataOptions
from fl_lightning.engine.data.federated import Task
from fl_lightning.errors import UserError, unknown

NEGATIVE_NAMES = {"0", "absent", "benign", "control", "false", "healthy", "neg", "negative", "no", "none", "normal"}
SWITCH_NAMES = {"true": ("yes", "on"), "false": ("no", "off")}
"""What YAML may have read as a switch."""


def with_settings(task: Task, options: DataOptions, held_out_labels: Tensor | None) -> Task:
    binary = task.classes == 2 and not task.multilabel
    for name in ("positive", "sensitivity"):
        if getattr(options, name) is not None and not binary:
            listed = ", ".join(task.class_names[:10])
            raise UserError(f"data.{name} needs two classes that exclude each other, but the data has: {listed}")
    return replace(
        task,
        positive=_positive(task.class_names, options.positive) if binary else 1,
        sensitivity=options.sensitivity,
        class_weights=_class_weights(task, options, held_out_labels),
    )


def _positive(names: Sequence[str], given: str | None) -> int:
    if given is not None:
        return _class_id(names, given, "data.positive")
    # As in "normal, benign" and "no finding".
    negative = [name.casefold().replace(",", " ").replace("_", " ").split()[:1] for name in names]
    return 0 if NEGATIVE_NAMES.isdisjoint(negative[0]) and not NEGATIVE_NAMES.isdisjoint(negative[1]) else 1


def _class_weights(task: Task, options: DataOptions, held_out_labels: Tensor | None) -> tuple[float, ...] | None:
    if options.class_weights is None:
        return None
    if task.multilabel:
        raise UserError("data.class_weights needs classes that exclude each other, but the labels are multi-label rows")
    if isinstance(options.class_weights, dict):
        names = task.class_names
        given = {_class_id(names, name, "data.class_weights"): weight for name, weight in options.class_weights.items()}
        return tuple(given.get(label, 1.0) for label in range(task.classes))
    if held_out_labels is None:
        raise UserError("data.class_weights=balanced counts held-out labels, and there are none; give the weights")
    counts = torch.bincount(held_out_labels.cpu(), minlength=task.classes).clamp(min=1).double()
    return tuple((counts.mean() / counts).tolist())


def _class_id(names: Sequence[str], given: str, key: str) -> int:
    wanted = given.strip().casefold()
    spellings = [wanted, *SWITCH_NAMES.get(wanted, ())]
    found = [label for label, name in enumerate(names) if name == given]
    found += [label for label, name in enumerate(names) if name.casefold() in spellings]
    if not found:
        raise UserError(f"{key}: {unknown('class', given, names)}")
    return found[0]
