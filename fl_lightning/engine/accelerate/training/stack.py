"""One stack's local training from a recorded step."""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import Tensor

from fl_lightning.engine.accelerate.kernels import products
from fl_lightning.engine.accelerate.tracing.layouts import scaled_channels_last
from fl_lightning.engine.accelerate.tracing.replay import Replay
from fl_lightning.engine.accelerate.tracing.step import TracedStep
from fl_lightning.engine.accelerate.tracing.tape import Symbol
from fl_lightning.engine.accelerate.training.feed import Batch, side_by_side
from fl_lightning.engine.accelerate.training.optimizer import Recipe, StackedOptimizer
from fl_lightning.engine.api.views import Turn
from fl_lightning.engine.data.samples import ArraySamples
from fl_lightning.engine.module.stand_in import StandInTrainer

_METRICS_IN_USE = threading.Lock()


@dataclass
class Work:
    """All that one client's turn needs, so that no code of the user's runs while the stacks train.

    Args:
        turn: Gets the result.
        batches: One for each step.
        steps: The recording for each of those batches.
        recipe: The optimizer.
        generator: For the dropout masks, if there are any.
    """

    turn: Turn
    batches: list[Batch]
    steps: list[TracedStep]
    recipe: Recipe
    generator: torch.Generator | None = None
    is_done: bool = False


class _Logged(NamedTuple):
    step: TracedStep
    examples: int
    outputs: Sequence


class Stack:
    """Clients that take their steps together.

    Args:
        works: The longest comes first, so the clients that are still training are the first rows.
        module: Whose metrics count what the clients log.
        device: Where to train.
        autocast: Gives the run's precision.
    """

    def __init__(
        self,
        works: Sequence[Work],
        module: LightningModule,
        device: torch.device,
        autocast: Callable[[], AbstractContextManager],
    ) -> None:
        self.works, self.module, self.device, self.autocast = works, module, device, autocast
        self._logged: list[list[_Logged]] = [[] for _ in works]
        self._leaves: dict[range, list[Tensor]] = {}

    def train(self) -> Iterator[bool]:
        """Yields after each step."""
        works, layout, replay = self.works, self.works[0].turn.layout, self.works[0].steps[0].replay
        weights = torch.stack([work.turn.received for work in works]).to(self.device)
        views = list(layout.named(weights).values())
        self._state = [_laid_out(view, symbol, replay) for view, symbol in zip(views, replay.tape.state, strict=True)]
        self._trained = len(layout.parameters)
        self.optimizer = StackedOptimizer(works[0].recipe, self._state[: self._trained])
        for number in range(len(works[0].steps)):
            steps = [work.steps[number] for work in works if number < len(work.steps)]
            parts = [self._gradients(number, rows) for rows in _runs(steps)]
            gradients = parts[0] if len(parts) == 1 else [_joined(column) for column in zip(*parts, strict=True)]
            self.optimizer.step(number, len(steps), gradients)
            yield True
        torch._foreach_copy_(views, self._state)
        for work, trained, logged in zip(works, weights.to(works[0].turn.received.device), self._logged, strict=True):
            work.turn.trained, work.turn.logged, work.is_done = trained, self._means(logged), True

    def _gradients(self, number: int, rows: range) -> Sequence[Tensor | None]:
        works = self.works[rows.start : rows.stop]
        step, state = works[0].steps[number], self._rows_of_state(rows)
        batch = side_by_side([work.batches[number] for work in works])
        if isinstance(works[0].turn.data, ArraySamples) and not step.replay.takes_pixels(step.replay.tape.batch[0]):
            batch[0] = scaled_channels_last(batch[0].to(self.device))
        batch = [
            _placed(tensor, symbol, self.device) for tensor, symbol in zip(batch, step.replay.tape.batch, strict=True)
        ]
        with self.autocast():
            outputs = step.replay(batch, state, generators=[work.generator for work in works])  # type: ignore[misc]
        if step.entries:
            self._note(number, rows, step, outputs)
        return torch.autograd.grad(outputs[0], state[: self._trained], torch.ones_like(outputs[0]), allow_unused=True)

    def _rows_of_state(self, rows: range) -> list[Tensor]:
        if rows not in self._leaves:
            own = [tensor[rows.start : rows.stop].detach() for tensor in self._state]
            self._leaves[rows] = [tensor.requires_grad_(place < self._trained) for place, tensor in enumerate(own)]
        return self._leaves[rows]

    def _note(self, number: int, rows: range, step: TracedStep, outputs: list[Tensor]) -> None:
        """Only a client's last epoch is reported."""
        as_numbers = outputs[0].is_cpu and not step.has_metrics
        columns = [part.tolist() if as_numbers and part.ndim == 1 else part.detach().clone() for part in outputs]
        for row, *own in zip(rows, *columns, strict=True):
            work = self.works[row]
            if number >= len(work.steps) - len(work.turn.epochs[-1]):
                self._logged[row].append(_Logged(step, work.batches[number].size, own))

    def _means(self, logged: list[_Logged]) -> dict[str, float]:
        trainer = StandInTrainer()
        with ExitStack() as contexts, torch.no_grad():
            if any(entry.step.has_metrics for entry in logged):
                contexts.enter_context(_METRICS_IN_USE)
                contexts.enter_context(trainer.driving(self.module))
            for step, trainer.examples, outputs in logged:
                step.log(outputs, trainer.log)
            return trainer.means()


def _runs(steps: Sequence[TracedStep]) -> Iterator[range]:
    """Neighbours whose batches have one form. A client's last batch in an epoch is often smaller."""
    start = 0
    for _, run in itertools.groupby(steps, key=id):
        yield range(start, start := start + len(list(run)))


def _joined(gradients: Sequence[Tensor | None]) -> Tensor | None:
    if all(gradient is None for gradient in gradients):
        return None
    if any(gradient is None for gradient in gradients):
        raise RuntimeError("the size of a batch decides which parameters it trains")
    return torch.cat(gradients)  # type: ignore[arg-type]


def _laid_out(view: Tensor, symbol: Symbol, replay: Replay) -> Tensor:
    """A copy that lies in memory as its layer reads it, and as its gradient will."""
    functions = {call.function for call in replay.readers.get(symbol, []) if call is not None}
    order = list(range(view.ndim))
    if functions == {F.linear} and view.ndim == 3:
        order = [0, 2, 1]
    elif functions == {F.conv2d} and view.ndim == 5:
        order = [0, 3, 4, 2, 1] if products.fits(view, view) else [0, 1, 3, 4, 2]
    return torch.empty_permuted(view.shape, order, dtype=view.dtype, device=view.device).copy_(view)


def _placed(tensor: Tensor, symbol: Symbol, device: torch.device) -> Tensor:
    return tensor.to(device, symbol.dtype if tensor.is_floating_point() else None)
