"""The sum of a batch's per-record gradients, each clipped, by the route that the self-check chose.

A record's gradient is that of `training_step` on a batch of that record alone, weight penalties included. So whatever
the collate function, the transfer hooks or the step do across a batch, one record cannot move another's gradient.
Where whole patients are drawn the unit is a patient, whose gradient is that of a batch of their own records.
"""

import functools
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fl_lightning.engine.api.streams import unseeded_globals
from fl_lightning.engine.data.records import Records
from fl_lightning.engine.data.structure import form_of, leaves_of, with_leaves
from fl_lightning.engine.gradients import layer_terms
from fl_lightning.engine.gradients.clipping import Rows, Sums, add_clipped, add_to
from fl_lightning.engine.gradients.record_step import RecordStep, substituted
from fl_lightning.errors import UserError

log = logging.getLogger(__name__)

VALUES_PER_CHUNK = 2**26
"""The most per-record gradient values that are held at once."""
STEP_ERRORS = (RuntimeError, ValueError, TypeError, IndexError, AssertionError, ArithmeticError, AttributeError)
FEWEST_TO_TELL = 8

Units = Sequence[list[int]]


def _never() -> bool:
    """Unlike a lambda, it can go into a spawned process with its plan."""
    return False


@dataclass(frozen=True)
class Plan:
    """How to get each record's gradient. The default, a backward pass for each, is right for nearly any step.

    Args:
        copies: 2 where the step mishandles a batch of one, as `squeeze()` does, and gets each record twice.
        scale: Undoes those copies where the loss is a sum.
        shares_penalty: The loss is a sum over the records plus a term that counts once a batch. Each record gets a
            share of that.
        by_layers: The fast engine's clipping in one backward pass, where it takes this step.
        vectorizes: Tells whether `torch.func` takes the records that are left over. If not, a loop does.
        loss_logs: How the step logs its loss, if that is the mean of the records' and the step does nothing else.
    """

    copies: int = 1
    scale: float = 1.0
    shares_penalty: bool = False
    by_layers: Any = None
    vectorizes: Callable[[], bool] = _never
    loss_logs: Sequence[tuple[str, dict[str, Any]]] | None = None

    def add_planted(self, sums: Sums, gradients: Rows, clip: float) -> None:
        """Clips synthetic records' gradients by the arithmetic that real ones meet, which they are there to test."""
        if gradients and self.by_layers is not None:
            layer_terms.add_clipped_terms(sums, [layer_terms.planted_term(*own) for own in gradients], clip)
        elif gradients:
            add_clipped(sums, gradients, clip)


class SampleGradients:
    """The gradients of one batch's records: each by itself, or clipped and summed.

    Args:
        step: The module's step.
        records: The batch's.
        plan: How to compute them.
        units: The positions of the records that share each gradient. By default each patient's, or each record alone.
    """

    def __init__(self, step: RecordStep, records: Records, plan: Plan, units: Units | None = None) -> None:
        self.step, self.records, self.plan, self.trained = step, records, plan, step.trained
        self.units = units or units_of(records)
        self._in_rows = records.in_rows and plan.copies == 1
        self.lost = 0
        """Records that add nothing, because the weights gave them a gradient that is not finite, or an error."""
        self.raised, self._fail_alone = False, 0
        self.has_logged = False
        """Whether all that the module's own pass over the batch would do has been done."""
        self._losses: list[Tensor] = []
        """Each unit's loss, times its number of records."""
        self._before_draws: Callable[[], object] = lambda: None
        """Is called before any code that may draw random numbers."""

    def add(self, sums: Sums, clip: float, *, log_loss: bool = False, unseeded: bool = False) -> None:
        """Adds each record's clipped gradient, or each patient's.

        Args:
            sums: Where to add them.
            clip: The largest norm of one.
            log_loss: Lets this stand for the module's own pass.
            unseeded: Whatever the step draws follows no seed.
        """
        with ExitStack() as generators:
            # Swapping the generators costs a twentieth of a small step, and a recording without dropout draws nothing.
            if unseeded:
                self._before_draws = functools.cache(lambda: generators.enter_context(unseeded_globals()))
            units = list(range(len(self.units)))
            if self.plan.by_layers is not None:
                units = self.add_by_layers(sums, clip, units)
                if log_loss and not units:
                    self._log_loss()
            for _, rows in self.rows(units) if units else ():
                self.lost += add_clipped(sums, rows, clip)

    def add_by_layers(self, sums: Sums, clip: float, units: Sequence[int], *, dropout: bool = True) -> list[int]:
        """Returns the units that it has left out."""
        left_out: list[int] = []
        options = {"step": self.step, "scale": self.plan.scale, "dropout": dropout}
        stacked = functools.partial(self._stacked, collate=self.records.unscaled_batch)
        for group in self.by_form(units):
            members = list(group)
            first = self._first(members, group)
            clipper = None if first is None else self.plan.by_layers.clipper(self.step, first, len(members))
            if clipper is None:
                left_out += members
                continue
            if clipper.replay.may_draw:
                self._before_draws()
            for chunk in _chunks(members, clipper.passes_for(len(members))):
                try:
                    losses, rows = clipper.add(sums, stacked(chunk, group), clip, **options)
                except STEP_ERRORS as error:
                    log.debug("The recorded step failed, so these records take another route: %s", error)
                    left_out += chunk
                else:
                    left_out += [chunk[row] for row in rows]
                    self._losses.append(losses * losses.new_tensor([len(self.units[unit]) for unit in chunk]))
        return sorted(left_out)

    def _log_loss(self) -> None:
        if self.plan.loss_logs is not None:
            for name, options in self.plan.loss_logs:
                self.step.module.log(name, torch.cat(self._losses).sum() / len(self.records), **options)
            self.has_logged = True

    def _first(self, units: list[int], batches: dict[int, Any]) -> Any:
        """The batch of the first of these units alone."""
        return self._alone(units[0]) if self._in_rows else batches[units[0]]

    def _stacked(self, chunk: list[int], batches: dict[int, Any], collate: Callable[[list[int]], Any]) -> list[Tensor]:
        """Each tensor of a unit's batch, with one more dimension for the units."""
        if self._in_rows:
            leaves = leaves_of(collate([position for unit in chunk for position in self.units[unit]]))
            return [leaf.unflatten(0, (len(chunk), -1)) for leaf in leaves if isinstance(leaf, Tensor)]
        columns = zip(*(leaves_of(batches[position]) for position in chunk), strict=True)
        return [torch.stack(column) for column in columns if isinstance(column[0], Tensor)]

    def add_unclipped(self, sums: Sums, weight: float) -> None:
        """The whole batch's gradient, for batch clipping."""
        for parameter, gradient in self._looped(range(len(self.records))):
            add_to(sums, parameter, gradient[0] * weight)
            self.lost = self.lost or int(not gradient.isfinite().all())

    def rows(self, units: Sequence[int]) -> Iterator[tuple[list[int], Rows]]:
        """These units' gradients, a chunk at a time."""
        self._before_draws()
        for chunk, rows in self._whole_rows(units):
            yield chunk, self._with_share_of_penalty(chunk, rows) if self.plan.shares_penalty else rows

    def _with_share_of_penalty(self, chunk: list[int], once: Rows) -> Rows:
        """A second copy adds a record's own term again, and no penalty. So a record tells the two apart alone."""
        doubled = SampleGradients(self.step, self.records, replace(self.plan, copies=2), self.units)
        twice = [rows for _, rows in doubled._whole_rows(chunk)]
        shared = []
        for place, (parameter, with_penalty) in enumerate(once):
            own = torch.cat([rows[place][1] for rows in twice]) - with_penalty
            shared.append((parameter, own + (with_penalty - own) / self.step.batch_size))
        return shared

    def _whole_rows(self, units: Sequence[int]) -> Iterator[tuple[list[int], Rows]]:
        size = max(VALUES_PER_CHUNK // sum(parameter.numel() for parameter in self.trained), 1)
        vectorizes = len(units) > 1 and self.plan.vectorizes()
        for group in self.by_form(units) if vectorizes else [dict.fromkeys(units)]:
            for chunk in _chunks(list(group), math.ceil(len(group) / size)):
                if vectorizes and len(chunk) > 1 and (rows := self.vectorized(chunk, group)) is not None:
                    yield chunk, rows
                else:
                    yield from (([unit], self._looped(self.units[unit] * self.plan.copies)) for unit in chunk)

    def vectorized(self, chunk: list[int], batches: dict[int, Any], randomness: str = "different") -> Rows | None:
        """For units of one form. None where torch cannot vectorize the step."""
        form = self._first(chunk, batches)
        first, stacked = leaves_of(form), self._stacked(chunk, batches, self.records.batch)
        if self._in_rows and len(stacked) < len(first):
            return None

        def loss(values: list[Tensor], tensors: list[Tensor]) -> Any:
            remaining = iter(tensors)
            batch = with_leaves(form, (next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in first))
            with substituted(self.step.module, self.trained, values), _SharedBranches():
                return self.step.loss(batch) * self.plan.scale  # type: ignore[operator]

        each_record = torch.func.vmap(torch.func.grad_and_value(loss), in_dims=(None, 0), randomness=randomness)
        try:
            with self.step.muted(), torch.enable_grad():
                gradients, losses = each_record(*([t.detach() for t in part] for part in (self.trained, stacked)))
        except STEP_ERRORS as error:
            log.debug("training_step cannot be vectorized, so records are taken one by one: %s", error)
            return None
        finally:
            self.step.guard.undo()
        # The step reached a parameter by a way of its own, such as a plain list, and that part would be missing.
        return None if losses.requires_grad else list(zip(self.trained, gradients, strict=True))

    def _alone(self, unit: int) -> Any:
        return self.records.batch(self.units[unit] * self.plan.copies)

    def by_form(self, units: Sequence[int]) -> list[dict[int, Any]]:
        """The units that can be stacked, each with its batch where that had to be collated to tell."""
        groups: dict[Any, dict[int, Any]] = defaultdict(dict)
        for unit in units:
            if self._in_rows:
                groups[len(self.units[unit])][unit] = None
                continue
            self._before_draws()
            try:
                batch = self._alone(unit)
            except STEP_ERRORS:
                groups[unit][unit] = None  # A group of one goes to the loop, which looks into the error.
            else:
                groups[form_of(batch)][unit] = batch
            if self.records.has_hooks:
                self.step.guard.undo()
        return list(groups.values())

    def _looped(self, positions: Sequence[int]) -> Rows:
        try:
            gradients = self.step.gradients(lambda: self.records.batch(positions))
        except UserError:
            raise
        except STEP_ERRORS as error:
            self._check_excuse(positions, error)
            gradients = [torch.full_like(parameter, torch.nan) for parameter in self.trained]
        return [(p, gradient[None] * self.plan.scale) for p, gradient in zip(self.trained, gradients, strict=True)]

    def _check_excuse(self, positions: Sequence[int], error: Exception) -> None:
        """A record's error is no fault of the module if a server's weights caused it, or the lack of a batch."""
        with self.step.at_random_weights():
            with suppress(*STEP_ERRORS):
                self.step.gradients(lambda: self.records.batch(positions))
                self.raised = True
                return
            if not self._fail_alone:
                self.step.gradients(lambda: self.records.batch(range(len(self.records))))
        self._fail_alone += 1
        if self._fail_alone == len(self.units) >= FEWEST_TO_TELL:
            raise UserError(f"DP-SGD runs training_step on each record alone, and that fails for every one: {error}")


def units_of(records: Records) -> Units:
    if records.patients is None:
        return [[position] for position in range(len(records))]
    by_patient = defaultdict(list)
    for position, patient in enumerate(records.patients.tolist()):
        by_patient[patient].append(position)
    return list(by_patient.values())


def _chunks(members: list[int], count: int) -> Iterator[list[int]]:
    """So many, of about one length."""
    return (members[len(members) * part // count : len(members) * (part + 1) // count] for part in range(count))


class _SharedBranches(TorchFunctionMode):
    """Lets a vectorized step ask `if tensor:` wherever every record gives the same answer, as checks of masks do."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        asks = func is Tensor.__bool__ or (func is Tensor.item and args[0].dtype == torch.bool)
        if asks and args[0].numel() == 1:
            answers = torch.func.debug_unwrap(args[0]).bool()
            if bool(answers.all()) == bool(answers.any()):
                return bool(answers.all())
        return func(*args, **(kwargs or {}))
