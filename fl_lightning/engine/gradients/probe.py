"""What the self-checks share: a step's gradient on chosen records, without randomness, and ways to compare two."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import reduce
from typing import Any, TypeVar

import torch
from torch import Tensor

from fl_lightning.engine.api.layout import flatten
from fl_lightning.engine.api.streams import isolated_globals
from fl_lightning.engine.data.batches import labels_of
from fl_lightning.engine.data.records import Records
from fl_lightning.engine.data.structure import form_of
from fl_lightning.engine.devices import full_float32, in_float64
from fl_lightning.engine.gradients.record_step import RecordStep
from fl_lightning.engine.gradients.sample_gradients import STEP_ERRORS, units_of
from fl_lightning.engine.gradients.without_randomness import WithoutRandomness
from fl_lightning.engine.module.injection import Injected
from fl_lightning.errors import UserError

log = logging.getLogger(__name__)

ROUNDING, MISMATCH = 1e-3, 1e-2
"""Relative differences: what another route may show, and what makes a loss another loss."""
SEARCHED, COMPARED = 64, 6
"""So many of a batch's records are looked at, and so many of them compared."""
BLOCK = 2**18
"""So many values of a gradient are in float64 at once."""
T = TypeVar("T")


class Probe:
    """Runs the client's own module, without any layers that a server has put in front of it."""

    def __init__(self, step: RecordStep, records: Records) -> None:
        module = step.module.host if isinstance(step.module, Injected) else step.module
        own = {id(parameter) for parameter in module.parameters()}
        trained = [parameter for parameter in step.trained if id(parameter) in own]
        self.step, self.records = replace(step, module=module, trained=trained, autocast=nullcontext), records
        self.mode, self.units = WithoutRandomness(module), units_of(records)

    def tried(self, find: Callable[[], T], *, otherwise: T) -> T:
        """What is found at weights that no server chose, or failing that at the real ones."""
        with isolated_globals(), full_float32():
            for weights in (self.step.at_random_weights, nullcontext):
                try:
                    with weights():
                        return find()
                except UserError:
                    raise
                except STEP_ERRORS as error:
                    log.debug("The self-check could not run the step: %s", error)
        # If the fault is the module's, the loop raises it in a moment.
        return otherwise

    def seed(self, seed: int) -> None:
        """`torch.manual_seed` would also write out the call stack, for each kind of device that is not in use."""
        torch.default_generator.manual_seed(seed)
        for device in {parameter.device for parameter in self.step.trained if not parameter.is_cpu}:
            torch.get_device_module(device).manual_seed(seed)

    def gradient(self, positions: Sequence[int], seed: int = 0) -> Tensor:
        self.seed(seed)
        with self.mode.applied():
            return as_vector(self.step.gradients(lambda: self.records.batch(positions)))

    def alike_records(self) -> list[int]:
        """Records that need no padding to share a batch, with labels that differ as far as possible."""
        groups: dict[Any, dict[int, str]] = defaultdict(dict)
        for position in range(min(len(self.records), SEARCHED)):
            batch = self.records.batch([position])
            groups[form_of(batch, with_values=False)][position] = str(labels_of(batch))
        self.step.guard.undo()
        labels = max(groups.values(), key=len)
        one_a_label = {label: position for position, label in reversed(labels.items())}
        return list(dict.fromkeys([*one_a_label.values(), *labels]))[:COMPARED]


def as_vector(gradients: Iterable[Tensor]) -> Tensor:
    vector = flatten(gradients)
    return vector.to(torch.promote_types(vector.dtype, torch.float32))


def inner_products(vectors: Sequence[Tensor]) -> Tensor:
    """In float64, a block at a time."""
    blocks = zip(*(vector.flatten().split(BLOCK) for vector in vectors), strict=True)
    return reduce(torch.add, (rows @ rows.T for rows in map(in_float64, map(torch.stack, blocks)))).cpu()


def norm_of(vector: Tensor) -> float:
    return math.hypot(*(float(in_float64(block).norm()) for block in vector.flatten().split(BLOCK)))


def is_close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    return norm_of(found - expected) <= tolerance * norm_of(expected)
