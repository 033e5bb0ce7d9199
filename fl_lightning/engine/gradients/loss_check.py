"""Checks that a module's loss is made of one term a record, which is what DP-SGD clips."""

import logging
import math
import statistics
from collections.abc import Iterator, Sequence
from functools import reduce

import torch
from torch import Tensor

from fl_lightning.engine.api.streams import isolated_globals
from fl_lightning.engine.data.batches import labels_of
from fl_lightning.engine.devices import full_float32
from fl_lightning.engine.gradients.probe import (
    COMPARED,
    MISMATCH,
    ROUNDING,
    SEARCHED,
    Probe,
    inner_products,
    is_close,
    norm_of,
)
from fl_lightning.engine.gradients.sample_gradients import STEP_ERRORS, Plan
from fl_lightning.errors import UserError

log = logging.getLogger(__name__)

ALIGNED = 0.5
"""The least cosine between a batch's gradient and the sum of its patients' own, for a loss that ties records."""
CLEARLY_NOT_ZERO = 1e-3
"""At weights of a usual size, a gradient of this norm is no rounding error."""
OPT_OUT = "check_gradients=False trains on each record's own loss all the same"


class TiedLossError(UserError):
    """The loss is not made of one term a record."""


class LossCheck(Probe):
    def loss_is_a_sum(self, plan: Plan, key: str) -> bool:
        """Refuses a loss that is not made of one term a record. False: this batch could not tell."""
        with isolated_globals(), full_float32():
            try:
                with self.step.at_random_weights():
                    return self._compare(plan, key)
            except UserError:
                # A true mismatch shows at the real weights too, unless their gradients say nothing.
                if self.mode.cancels_class_weights or not self._agrees_at_real_weights(plan, key):
                    raise
                return True
            except STEP_ERRORS:
                return False

    def splits_by_patient(self) -> bool:
        """Dice over each patient's slices pulls the same way as Dice over a batch. Cox's likelihood does not."""
        patients = sorted(self.units, key=len, reverse=True)[:COMPARED]
        if len(patients[0]) == 1:
            return False
        with isolated_globals(), full_float32(), self.step.at_random_weights():
            together = self.gradient([position for patient in patients for position in patient])
            apart = reduce(torch.add, (self.gradient(patient).nan_to_num(0, 0, 0) for patient in patients))
        return bool(inner_products([together, apart])[0, 1] > ALIGNED * norm_of(together) * norm_of(apart))

    def _agrees_at_real_weights(self, plan: Plan, key: str) -> bool:
        try:
            return self._compare(plan, key, tolerance=ROUNDING)
        except STEP_ERRORS:
            return False

    def _compare(self, plan: Plan, key: str, tolerance: float = MISMATCH) -> bool:
        """A batch's gradient must be the mean of those of batches that hold only copies of one of its records."""
        self.mode.records_in_batch = plan.copies
        first = self.gradient([0] * plan.copies)
        self.mode.records_in_batch = 0
        if self.mode.cancels_class_weights:
            raise UserError(
                f"{key}: class weights in a loss that takes a mean cancel out, because each record's gradient is"
                ' clipped alone. Write F.cross_entropy(logits, y, weight=w, reduction="none").mean() in its place'
            )
        if first.isfinite().all() and not is_close(first, self.gradient([0] * plan.copies, seed=1), ROUNDING):
            log.warning("%s: the loss is random, so it cannot be checked that it has one term a record.", key)
            return True
        del first
        chosen = self.alike_records()
        if len(chosen) < 2:
            self._check_records_count_alone(plan, key)
            return False
        # Each gradient is as large as the model, so they are held together only to explain a mismatch.
        together, norms = self.gradient(chosen), []
        difference = together.clone()
        for gradient in self._each_alone(chosen):
            norms.append(norm_of(gradient))
            difference.sub_(gradient, alpha=1 / len(chosen))
        if together.isfinite().all() and not all(map(math.isfinite, norms)):
            raise _undefined_alone(key)
        if not (together.isfinite().all() and (together.any() or any(norms))):
            return False
        if norm_of(difference) > tolerance * statistics.fmean(norms):
            self._explain_mismatch(together, list(self._each_alone(chosen)), chosen[0], key)
        return True

    def _each_alone(self, positions: Sequence[int]) -> Iterator[Tensor]:
        """The gradients of batches of this size that hold only copies of one of these records."""
        return (self.gradient([position] * len(positions)) for position in positions)

    def _check_records_count_alone(self, plan: Plan, key: str) -> None:
        """All that can be told from records which pad each other."""
        some = range(min(len(self.records), COMPARED))
        together = norm_of(self.gradient(some))
        alone = math.hypot(*(norm_of(self.gradient([one] * plan.copies)) for one in some))
        if math.isfinite(together) and not math.isfinite(alone):
            raise _undefined_alone(key)
        if len(some) > 1 and math.isfinite(together) and alone < 1e-6 * together:
            raise _ties_records(key)

    def refuse_a_loss_of_pairs(self, key: str) -> None:
        """Where no record has a gradient by itself, only noise would be trained, so there is no opting out."""
        if self._first_unit_counts_alone():
            return
        some, units = range(min(len(self.records), SEARCHED)), self.units[:SEARCHED]
        together = norm_of(self.gradient(some)) if len(some) > 1 else 0.0
        if not together > 0 or any(not norm_of(self.gradient(one * 2)) < 1e-6 * together for one in units):
            return
        raise UserError(
            f"{key}: the loss ties a batch's records together, as Cox's likelihood and contrastive losses do: one"
            " record's own gradient is zero, so only noise would be trained. Compute one loss for each record and"
            " return losses.mean(); for survival, a discrete-time hazard is such a loss"
        )

    def _first_unit_counts_alone(self) -> bool:
        """The usual case. It spares a pass over a whole batch, which may take more memory than the private step."""
        few = norm_of(self.gradient(range(min(len(self.records), COMPARED))))
        return few > 0 and norm_of(self.gradient(self.units[0] * 2)) > CLEARLY_NOT_ZERO * max(few, 1)

    def _explain_mismatch(self, together: Tensor, apart: list[Tensor], position: int, key: str) -> None:
        products = inner_products([*apart, together])
        shares = (torch.linalg.pinv(products[:-1, :-1], hermitian=True) @ products[:-1, -1]).tolist()
        rebuilt = reduce(torch.add, map(torch.mul, apart, shares))
        reweighted = is_close(rebuilt, together, MISMATCH) and abs(sum(shares) - 1) < 0.1
        labels = labels_of(self.records.batch([position]))
        if reweighted and (labels is None or labels.numel() > 1):
            log.warning(
                "%s: the loss is a mean over positions, such as tokens or pixels. Each record's own mean is clipped, so"
                " records count equally, however many positions they have.",
                key,
            )
        elif reweighted:
            raise UserError(
                f"{key}: the loss divides by a sum of weights over the batch, which cancels them when each record's"
                f" gradient is clipped alone. Write (weights * losses).mean(), with one loss a record; or {OPT_OUT}"
            )
        else:
            raise _ties_records(key)


def _ties_records(key: str) -> UserError:
    return TiedLossError(
        f"{key}: the loss ties a batch's records together, as contrastive and batch-wide Dice losses, batch"
        " statistics and mixup do, and DP-SGD needs one term a record. Compute one loss for each record and"
        f" return losses.mean(), or set unit=patient for a Dice over each patient's slices; or {OPT_OUT}"
    )


def _undefined_alone(key: str) -> UserError:
    return TiedLossError(
        f"{key}: the loss is not finite for some records on their own, although it is for their batch. If it divides by"
        f" a count, write (losses * mask).sum() / mask.sum().clamp(min=1); or {OPT_OUT}"
    )
