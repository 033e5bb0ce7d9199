"""Plays a tape for K copies of its batch and its weights."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fl_lightning.engine.accelerate.tracing.frozen_head import head_and_loss
from fl_lightning.engine.accelerate.tracing.fusion import fused, fused_conv_pool
from fl_lightning.engine.accelerate.tracing.rules import RESHAPES, rule_for
from fl_lightning.engine.accelerate.tracing.tape import Call, Symbol, Tape, found_in, replaced
from fl_lightning.engine.accelerate.tracing.tracer import dropout_mask

VIEWS = RESHAPES | {"t", "transpose", "permute", "__get__"}
DRAWS_BY_THE_DATA = {"poisson", "binomial", "rrelu", "_standard_gamma", "_sample_dirichlet"}

Tap = Callable[[Call, list[Any]], None]
"""Is shown each call once it is made, with the values of the symbols that are still in use."""


class Replay:
    """Computes for each of K copies what the recorded step would for that copy alone.

    Args:
        tape: The step.
        device: Where its tensors are.
    """

    def __init__(self, tape: Tape, device: torch.device) -> None:
        self.tape, self.device = fused(tape, device), device
        _keep_freed_memory()
        self.readers = self.tape.readers()
        self.has_dropout = any(call.function is dropout_mask for call in tape.calls)
        self.may_draw = self.has_dropout or any(map(_is_random, tape.calls))
        last_reader = {symbol: readers[-1] for symbol, readers in self.readers.items()}
        self._used_up = {call: [own for own in call.reads if last_reader[own] is call] for call in self.tape.calls}
        self._rules = [
            call.function if call.function in (fused_conv_pool, head_and_loss) else rule_for(call)
            for call in self.tape.calls
        ]

    @functools.cached_property
    def activations(self) -> int:
        """About as many values as one copy's step holds for its backward pass."""
        calls = (call for call in self.tape.calls if getattr(call.function, "__name__", "") not in VIEWS)
        return max(sum(symbol.shape.numel() for call in calls for symbol in call.results if not symbol.fixed), 1)

    def takes_pixels(self, symbol: Symbol) -> bool:
        """Whether all that read this part of the batch scale uint8 pixels by themselves."""
        return all(call is not None and call.function is fused_conv_pool for call in self.readers.get(symbol, []))

    def __call__(
        self,
        batch: Sequence[Tensor],
        state: Sequence[Tensor],
        *,
        generators: Sequence[torch.Generator] | None = None,
        dropout: bool = True,
        tap: Tap | None = None,
    ) -> list[Tensor]:
        """The tape's outputs. Each tensor has the copies as a first dimension, of length 1 if they share it.

        Args:
            batch: The batch's tensors.
            state: The parameters and buffers.
            generators: One for each copy's dropout masks. Without them the global generator draws them all.
            dropout: False leaves it out.
            tap: Sees each call's result.
        """
        tape, copies = self.tape, len(batch[0])
        values: list[Any] = [None] * tape.size
        for symbol, value in zip((*tape.batch, *tape.state), (*batch, *state), strict=True):
            values[symbol.index] = value
        for symbol, constant in tape.constants.items():
            values[symbol.index] = constant[None]
        for call, rule in zip(tape.calls, self._rules, strict=True):
            if call.function is dropout_mask:
                results = [_masks(call, copies, generators) if dropout else dropout_mask(*call.args)[None]]
            elif call.with_gradient:
                results = _made(call, rule, values)
            else:
                with torch.no_grad():
                    results = _made(call, rule, values)
            for symbol, value in zip(call.results, results, strict=True):
                if value.shape[1:] != symbol.shape:
                    raise RuntimeError(f"the shape of {call.function.__name__}'s result depends on the data")
                values[symbol.index] = value
            if tap is not None:
                tap(call, values)
            for symbol in self._used_up[call]:
                values[symbol.index] = None
        return [values[symbol.index].expand(copies, *symbol.shape) for symbol in tape.outputs]


@functools.cache
def _keep_freed_memory() -> None:
    """Until glibc has seen a large block freed, it gives memory back at every step and pays page faults for it."""
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def _is_random(call: Call) -> bool:
    """Recording refuses a step that draws, but such a call as `poisson` draws nothing for a batch of zeros."""
    return getattr(call.function, "__name__", "") in DRAWS_BY_THE_DATA


def _value_of(argument: Any, values: list[Any]) -> Any:
    if type(argument) in (list, tuple) and argument and type(argument[0]) is Symbol:
        return [_value_of(part, values) for part in argument]
    return values[argument.index] if type(argument) is Symbol else argument


def _made(call: Call, rule: Callable | None, values: list[Any]) -> list[Tensor]:
    if rule is not None:
        args = [_value_of(part, values) for part in call.args]
        kwargs = {key: _value_of(part, values) for key, part in call.kwargs.items()}
        if (result := rule(*args, **kwargs)) is not NotImplemented:
            return [result]

    def for_one_copy(*tensors: Tensor) -> list[Tensor]:
        remaining = iter(tensors)
        args, kwargs = replaced(
            (call.args, call.kwargs), lambda part: next(remaining) if type(part) is Symbol else part
        )
        return list(found_in(call.function(*args, **kwargs), Tensor))

    tensors = [values[symbol.index] for symbol in call.reads]
    dims = tuple(0 if len(tensor) > 1 else None for tensor in tensors)
    tensors = [tensor if len(tensor) > 1 else tensor.squeeze(0) for tensor in tensors]
    if 0 not in dims:
        return [result[None] for result in for_one_copy(*tensors)]
    return torch.vmap(for_one_copy, in_dims=dims)(*tensors)


def _masks(call: Call, copies: int, generators: Sequence[torch.Generator] | None) -> Tensor:
    """Drawn as torch draws them on a CPU, so a client's are those of the sequential engine."""
    shape, strides, rate, dtype, device = call.args
    size, drawn_on = call.results[0].shape.numel(), device if generators is None else "cpu"
    masks = torch.empty_strided((copies, *shape), (size, *strides), dtype=dtype, device=drawn_on)
    if generators is None:
        masks.bernoulli_(1 - rate)
    else:
        for mask, generator in zip(masks, generators, strict=True):
            mask.bernoulli_(1 - rate, generator=generator)
    return masks.div_(1 - rate).to(device)
