"""Per-record clipping by layers for any module whose step can be recorded.

The step is recorded for one blank record, and played for all the records side by side. So each gradient is that of
one record alone, whatever the step does across a batch. The weights of linear layers, convolutions and embeddings
are shared, and their gradients are taken apart afterwards. Of any other parameter each record gets a copy, and
autograd gives its gradient. Where patients are the unit, read "patient" for "record".
"""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fl_lightning.engine.accelerate.shared_weights import (
    PendingTerm,
    SharedWeight,
    bias_gradients,
    explicit_terms,
    shared_weight,
)
from fl_lightning.engine.accelerate.tracing.frozen_head import with_frozen_heads
from fl_lightning.engine.accelerate.tracing.layouts import for_each, scaled_channels_last
from fl_lightning.engine.accelerate.tracing.recordings import Recordings
from fl_lightning.engine.accelerate.tracing.replay import Replay
from fl_lightning.engine.accelerate.tracing.step import trace, trained_parameters, training_loss
from fl_lightning.engine.accelerate.tracing.tape import Call, Symbol, Untraceable, found_in
from fl_lightning.engine.data.structure import form_of
from fl_lightning.engine.gradients import layer_terms
from fl_lightning.engine.gradients.clipping import Sums
from fl_lightning.engine.gradients.record_step import RecordStep
from fl_lightning.engine.module.stand_in import patched

log = logging.getLogger(__name__)

VALUES_PER_CHUNK, VALUES_PER_CHUNK_ON_A_GPU = 2**24, 2**28
"""About the most activations and gradients that are held at once."""
FEWEST_VALUES_PER_CHUNK = 2**21
"""A smaller chunk's torch calls would cost about as much as its arithmetic."""
VALUES_PER_WEIGHT = 4
"""A large model gets larger chunks, since each chunk reads all its weights."""


class LayerClippers:
    """Records the step for each form of record: once if it depends on its batch and weights alone, else at each step.

    A recording is made on zeros, so what is kept here holds nothing of any client's.
    """

    def __init__(self) -> None:
        self._recordings: Recordings | None = None
        self._is_pure = True

    def __reduce__(self) -> tuple:
        """A copy starts empty, since a recording is tied to one module's tensors."""
        return type(self), ()

    def clipper(self, step: RecordStep, batch: Any, records: int) -> "LayerClipper | None":
        """For so many records in the form of this batch of one. None if a recording cannot be had, or would not pay."""
        if self._is_pure:
            key = form_of(batch, with_values=False), tuple(map(id, step.trained)), step.autocast is nullcontext
            with suppress(Untraceable):
                return self._of(step.module).kept(key, lambda: self._record(step, batch))
        self._is_pure = False
        try:
            return self._record(step, batch) if records > 1 else None
        except Untraceable as reason:
            log.debug("training_step cannot be recorded, so records take another route: %s", reason)
            return None

    def loss_logs(self, module: nn.Module, batch: Any) -> list[tuple[str, dict[str, Any]]] | None:
        """The name and the options of each `self.log` in a step that does nothing but compute its loss and log that.

        None for any other step. Whoever knows the loss of such a step can log it, and need not run the step.
        """
        with suppress(Untraceable), _telling_libraries():
            replay, entries = self._of(module).trace_without_trainer(partial(training_loss, module), batch)
            is_loss = (entry.method is None and entry.args[1:] == (replay.tape.outputs[0],) for entry in entries)
            if all(is_loss) and not any(found_in([entry.kwargs for entry in entries], Symbol)):
                return [(entry.args[0], entry.kwargs) for entry in entries]
        return None

    def _of(self, module: nn.Module) -> Recordings:
        if self._recordings is None or self._recordings.module is not module:
            self._recordings = Recordings(module)
        self._recordings.forget_if_outdated()
        return self._recordings

    def _record(self, step: RecordStep, batch: Any) -> "LayerClipper":
        loss = partial(training_loss, step.module)
        try:
            with step.autocast(), _telling_libraries():
                if self._is_pure:
                    traced = self._of(step.module).trace_without_trainer(loss, batch, with_logs=False)
                else:
                    traced = trace(step.module, partial(loss, batch_idx=step.batch_idx), batch, with_logs=False)
        finally:
            step.guard.undo()
        # What the step works out only to log it, such as an accuracy, is not needed for a gradient.
        tape = with_frozen_heads(traced.replay.tape.without_unread_calls())
        return LayerClipper(Replay(tape, traced.replay.device), step)


def _telling_libraries() -> AbstractContextManager:
    """Hugging Face's models look at their masks for a short cut, unless they are told that a step is being recorded."""
    return patched([(torch.jit, "is_tracing", lambda: True)])


class LayerClipper:
    """A step's clipped gradients for records of one form.

    Args:
        replay: The step on one record.
        step: Says which parameters are trained.
    """

    def __init__(self, replay: Replay, step: RecordStep) -> None:
        self.replay, self.state = replay, dict(zip(replay.tape.state, trained_parameters(step.module), strict=True))
        trained = {id(parameter) for parameter in step.trained}
        self.copied = {symbol: parameter for symbol, parameter in self.state.items() if id(parameter) in trained}
        self.shared: list[SharedWeight] = []
        for symbol in list(self.copied):
            if (weight := shared_weight(symbol, self.copied[symbol], replay.readers)) is not None:
                self.shared.append(weight)
                del self.copied[symbol]
        self.layers = {layer.call: layer for weight in self.shared for layer in weight.layers}
        self.weights = {layer.call: weight for weight in self.shared for layer in weight.layers}
        self.biases = {
            call: self.copied.pop(bias)
            for call, layer in self.layers.items()
            if (bias := layer.arguments.get("bias")) in self.copied and len(replay.readers[bias]) == 1
        }
        first_readers = replay.readers.get(replay.tape.batch[0], [None])
        self._starts_with_a_convolution = all(
            call in self.layers and call.function is F.conv2d for call in first_readers
        )
        self._weights = sum(map(Tensor.numel, step.module.parameters()))
        self._gradient_values = sum(weight.values_a_record for weight in self.shared)
        self._gradient_values += sum(map(Tensor.numel, self.copied.values()))

    def add(
        self, sums: Sums, batch: Sequence[Tensor], clip: float, *, step: RecordStep, scale: float, dropout: bool
    ) -> tuple[Tensor, list[int]]:
        """For the records' tensors, stacked. Returns their losses, and the rows that it has left out as unsafe."""
        found, batch = _Terms(self), self._as_recorded(batch)
        losses = self._backward(batch, found, step, scale, dropout)
        terms, left_out = found.terms, layer_terms.ill_conditioned(found.terms, clip).cpu()
        rows = torch.where(left_out)[0].tolist()
        if len(rows) < len(left_out):
            if rows:
                # A factor of zero would not do: it leaves a NaN a NaN.
                terms = [make(*(tensor[~left_out] for tensor in tensors)) for make, tensors in found.pending]
            layer_terms.add_clipped_terms(sums, terms, clip)
        return losses, rows

    def passes_for(self, records: int) -> int:
        """The chunks for so many records. On a CPU each holds no more than an ordinary step on them all would."""
        activations, room = self.replay.activations, VALUES_PER_CHUNK_ON_A_GPU
        if self.replay.device.type == "cpu":
            room = min(max(records * activations, FEWEST_VALUES_PER_CHUNK), VALUES_PER_CHUNK)
        room = max(room, VALUES_PER_WEIGHT * self._weights)
        return math.ceil(records / max(room // (activations + self._gradient_values), 1))

    def _as_recorded(self, batch: Sequence[Tensor]) -> Sequence[Tensor]:
        """Stored pixels are scaled here, or by the kernel that reads them. A convolution gets channels-last images."""
        inputs, symbol = batch[0], self.replay.tape.batch[0]
        if inputs.dtype != symbol.dtype and inputs.dtype == torch.uint8 and not self.replay.takes_pixels(symbol):
            inputs = scaled_channels_last(inputs).to(symbol.dtype)
        if self._starts_with_a_convolution:
            inputs = inputs.movedim(2, -1).contiguous().movedim(-1, 2)
        return [inputs, *batch[1:]]

    def _backward(
        self, batch: Sequence[Tensor], found: "_Terms", step: RecordStep, scale: float, dropout: bool
    ) -> Tensor:
        """Fills `found`, and returns the records' losses."""
        records, anchor = len(batch[0]), torch.empty(0, device=self.replay.device, requires_grad=True)

        def tap(call: Call, values: list[Tensor]) -> None:
            if call in self.layers:
                x, output = values[self.layers[call].arguments["input"].index], values[call.results[0].index]
                arrived = partial(found.add_layer, call)
                values[call.results[0].index] = _Tap.apply(for_each(output, records), anchor, x.detach(), arrived)

        state = {symbol: parameter.detach()[None] for symbol, parameter in self.state.items()}
        copies = {symbol: state[symbol].expand(records, *symbol.shape).requires_grad_() for symbol in self.copied}
        with torch.enable_grad(), step.autocast():
            losses = self.replay(batch, list((state | copies).values()), dropout=dropout, tap=tap)[0]
        targets = [*copies.values(), anchor]
        gradients = torch.autograd.grad(losses, targets, torch.full_like(losses, scale), allow_unused=True)
        found.finish(own for own in zip(self.copied.values(), gradients, strict=False) if own[1] is not None)
        return losses.detach().flatten() * scale


class _Tap(torch.autograd.Function):
    """Hands a layer's input and the gradient at its output over in the backward pass, and then lets both go.

    Each tap reads one anchor. Asking for the anchor's gradient therefore takes the pass through all of them.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, anchor: Tensor, x: Tensor, arrived: Callable) -> Tensor:
        ctx.save_for_backward(x)
        ctx.set_materialize_grads(False)
        ctx.arrived = arrived
        return output

    @staticmethod
    def backward(ctx: Any, g: Tensor | None) -> tuple[Tensor | None, None, None, None]:
        if g is not None:
            ctx.arrived(for_each(ctx.saved_tensors[0], len(g)), g)
        return g if ctx.needs_input_grad[0] else None, None, None, None


class _Terms:
    """One pass's terms. Each is made as early as it can be, since it may need less memory than what it is made of."""

    def __init__(self, clipper: LayerClipper) -> None:
        self.clipper = clipper
        self.terms: list[layer_terms.Term] = []
        self.pending: list[PendingTerm] = []
        """How each term is made, to make it again for some of the records."""
        self._of_biases: list[tuple[Tensor, Tensor]] = []
        self._of_tied_weights: dict[Call, tuple[Tensor, Tensor]] = {}

    def add_layer(self, call: Call, x: Tensor, g: Tensor) -> None:
        weight = self.clipper.weights[call]
        x, g = x.to(weight.parameter.dtype) if x.is_floating_point() else x, g.to(weight.parameter.dtype)
        if call in self.clipper.biases:
            self._of_biases.append((self.clipper.biases[call], bias_gradients(self.clipper.layers[call], g)))
        if len(weight.layers) > 1:
            self._of_tied_weights[call] = x, g
        else:
            self._add(weight.terms({call: (x, g)}))

    def finish(self, of_copies: Iterable[tuple[Tensor, Any]]) -> None:
        """Takes the records' gradients of the parameters that each of them had a copy of."""
        self._add(explicit_terms([*of_copies, *self._of_biases]))
        for weight in self.clipper.shared:
            if len(weight.layers) > 1:
                self._add(weight.terms(self._of_tied_weights))

    def _add(self, pending: list[PendingTerm]) -> None:
        self.pending += pending
        self.terms += [make(*tensors) for make, tensors in pending]
