"""Local training of several clients of any module in one pass, from a recording of its step."""

import logging
from collections.abc import Iterator, Sequence

import torch

from fl_lightning.engine.accelerate.tracing.tape import Untraceable
from fl_lightning.engine.accelerate.training.feed import loaded_batches, stored_batches
from fl_lightning.engine.accelerate.training.scheduling import StackSizes, take_steps
from fl_lightning.engine.accelerate.training.stack import Stack, Work
from fl_lightning.engine.accelerate.training.steps import TrainingRecordings
from fl_lightning.engine.api.setup import Setup
from fl_lightning.engine.api.views import Turn
from fl_lightning.engine.data.samples import StoredRows, stored_rows
from fl_lightning.engine.round.composition import Composition
from fl_lightning.engine.site.sequential import SequentialTrainer

log = logging.getLogger(__name__)

MOST_LOADED_BYTES = 2**30
"""A data set with code of its own is read ahead, a whole turn at a time."""


class StackedTrainer:
    """Gives the sequential trainer's result, to rounding, and passes on to it any client for which it could not."""

    def __init__(self, setup: Setup, sequential: SequentialTrainer) -> None:
        self.setup, self.sequential = setup, sequential
        self.sizes = StackSizes.of(setup, sequential.model.device)
        self.recordings = TrainingRecordings(sequential.model, sequential.precision.precision)
        self._stored: dict[int, StoredRows | None] = {}
        self._has_told = False

    @property
    def at_once(self) -> int:
        return self.sizes.at_once

    def groups(self, cohort: Sequence[int]) -> list[list[int]]:
        return self.sizes.groups(cohort, self.setup.batchings)

    def limit_read_ahead(self, bytes_a_record: int) -> None:
        turn = bytes_a_record * max(batching.steps * batching.batch_size for batching in self.setup.batchings)
        if (turns := MOST_LOADED_BYTES // max(turn, 1)) < 2:
            raise Untraceable("a client's batches for one round are too large to be read ahead")
        self.sizes.limit_clients(turns // 2)
        self.sizes.at_once = min(self.sizes.at_once, turns // self.sizes.most_clients)

    def limit_activations(self, turn: Turn) -> None:
        self.sizes.limit_activations(self.work(turn).steps[0].replay.activations)

    def train(self, groups: Sequence[Sequence[Turn]], callbacks: Composition) -> None:
        if self.sequential.guard is not None:
            self.sequential.guard.reset()
        self.recordings.forget_if_outdated()
        works = [[work for turn in group if (work := self._work_or_none(turn))] for group in groups]
        stacks = [stack for group in works for stack in self.stacks_of(group)]
        take_steps([self._until_an_error(stack) for stack in stacks], self.sizes.threads)
        done = {id(work.turn) for group in works for work in group if work.is_done}
        self.sequential.train([[turn for turn in group if id(turn) not in done] for group in groups], callbacks)

    def work(self, turn: Turn) -> Work:
        """Loads the client's batches, and records what has not been recorded for them. Raises `Untraceable`."""
        if turn.client not in self._stored:
            self._stored[turn.client] = stored_rows(turn.data)
        positions, stored = [batch for epoch in turn.epochs for batch in epoch], self._stored[turn.client]
        if stored is None:
            turn.streams.seed_private_globals("training", turn.client)
            seeded, batches = torch.get_rng_state(), loaded_batches(turn.data, positions)
            if turn.capture is not None:
                for own, batch in zip(positions, batches, strict=True):
                    turn.capture.add(batch.loaded, own)
        else:
            batches = stored_batches(turn.data, stored, positions)
        if len({batch.form for batch in batches}) > len({batch.size for batch in batches}):
            raise Untraceable("its batches differ in shape")
        steps = [self.recordings.step(turn, batch) for batch in batches]
        work = Work(turn, batches, steps, self.recordings.recipe(turn))
        if any(step.replay.has_dropout for step in steps):
            if stored is not None:
                turn.streams.seed_private_globals("training", turn.client)
            elif not torch.equal(seeded, torch.get_rng_state()):
                raise Untraceable("its data set and its dropout take turns at one random generator")
            work.generator = torch.default_generator.clone_state()
        return work

    def stacks_of(self, works: Sequence[Work]) -> list[Stack]:
        """One stack, unless the clients' schedules of the learning rate differ."""
        stacks: list[list[Work]] = []
        for work in sorted(works, key=lambda work: -len(work.steps)):
            if own := next((stack for stack in stacks if stack[0].recipe.covers(work.recipe)), None):
                own.append(work)
            else:
                stacks.append([work])
        module, device = self.sequential.module, self.sequential.model.device
        return [Stack(stack, module, device, self.recordings.autocast) for stack in stacks]

    def _work_or_none(self, turn: Turn) -> Work | None:
        try:
            return self.work(turn) if turn.delivery.injected_module is None else None
        except Untraceable as reason:
            self._tell(str(reason))
            return None

    def _until_an_error(self, stack: Stack) -> Iterator[bool]:
        """If the fault is in the module or its data, the sequential trainer raises it as the user knows it."""
        try:
            yield from stack.train()
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            self._tell(f"its stack failed ({error})")

    def _tell(self, reason: str) -> None:
        if not self._has_told:
            log.warning("Some clients of %s train one at a time: %s.", type(self.sequential.module).__name__, reason)
        self._has_told = True
