"""A training step as a straight list of torch calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor

CONTAINERS = (tuple, list, dict)
_REASONS: ContextVar[list[str]] = ContextVar("reasons")


class Untraceable(BaseException):
    """The step does something that a tape cannot hold. It is no `Exception`, so that few steps catch it."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        _REASONS.get([]).append(reason)


@contextmanager
def never_caught() -> Iterator[None]:
    """A bare `except:` in the step would put the handler's calls on the tape, as if every step made them."""
    reasons: list[str] = []
    token = _REASONS.set(reasons)
    try:
        yield
    finally:
        _REASONS.reset(token)
    if reasons:
        raise Untraceable(reasons[0])


@dataclass(frozen=True, eq=False)
class Symbol:
    """One tensor of the step. `fixed` says that it depends neither on the batch nor on what training changes."""

    index: int
    shape: torch.Size
    dtype: torch.dtype
    fixed: bool


@dataclass(frozen=True, eq=False)
class Call:
    """A torch function, with symbols in the places of its tensors."""

    function: Callable
    args: tuple
    kwargs: dict[str, Any]
    results: list[Symbol]
    with_gradient: bool = True

    @cached_property
    def reads(self) -> list[Symbol]:
        return list(found_in((self.args, self.kwargs), Symbol))


@dataclass(eq=False)
class Tape:
    """All that a training step computes, for batches of one form.

    Args:
        batch: The batch's tensors.
        state: The parameters and buffers that differ between clients.
        constants: The module's other tensors.
        calls: In their order. None of them changes a tensor, but batch normalization its running statistics.
        outputs: The loss, and then whatever the step logs.
        size: The number of symbols.
    """

    batch: list[Symbol] = field(default_factory=list)
    state: list[Symbol] = field(default_factory=list)
    constants: dict[Symbol, Tensor] = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)
    outputs: list[Symbol] = field(default_factory=list)
    size: int = 0

    def readers(self) -> dict[Symbol, list[Call | None]]:
        """Each use of each symbol. None is a use as an output."""
        readers: dict[Symbol, list[Call | None]] = {}
        for call in self.calls:
            for symbol in call.reads:
                readers.setdefault(symbol, []).append(call)
        for symbol in self.outputs:
            readers.setdefault(symbol, []).append(None)
        return readers

    def without_unread_calls(self) -> "Tape":
        """Only those that an output depends on."""
        needed, kept = set(self.outputs), []
        for call in reversed(self.calls):
            if not needed.isdisjoint(call.results):
                needed.update(call.reads)
                kept.append(call)
        return replace(self, calls=kept[::-1])


class Placeholder:
    """Stands for a value that changes from step to step. The step may pass it on or log it, but not look at it."""

    def __init__(self, reason: str, symbol: Symbol | None = None) -> None:
        vars(self).update(refusal_reason=reason, stands_for=symbol)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Untraceable(self.refusal_reason)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    __setattr__ = __call__ = __iter__ = __len__ = __getitem__ = __contains__ = _refuse
    __bool__ = __int__ = __index__ = __float__ = __round__ = __hash__ = __str__ = __format__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __neg__ = __abs__ = __mod__ = __pow__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __and__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rpow__ = _refuse


def found_in(arguments: Any, kind: Any) -> Iterator[Any]:
    """The values of a kind in nested tuples, lists and dicts."""
    if isinstance(arguments, kind):
        yield arguments
    elif isinstance(arguments, CONTAINERS):
        for part in arguments.values() if isinstance(arguments, dict) else arguments:
            yield from found_in(part, kind)


def replaced(arguments: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of nested tuples, lists and dicts, with all else changed."""
    if not isinstance(arguments, CONTAINERS):
        return change(arguments)
    if isinstance(arguments, dict):
        return {key: replaced(part, change) for key, part in arguments.items()}
    parts = [replaced(part, change) for part in arguments]
    return parts if isinstance(arguments, list) else tuple(parts)
