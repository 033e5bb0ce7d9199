"""The data that a federation runs on: each client's examples, and the held-out sets."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from torch import Tensor

from fl_lightning.engine.api.streams import Streams
from fl_lightning.engine.data.samples import Arrays, ArraySamples, Samples
from fl_lightning.errors import UserError

MIN_PUBLIC = 100
"""The fewest examples that make a public split."""


@dataclass(frozen=True)
class Task:
    """A classification problem."""

    input_shape: tuple[int, ...]
    class_names: tuple[str, ...]
    multilabel: bool = False
    medical: bool = False
    """Also report balanced accuracy and AUC."""

    @property
    def classes(self) -> int:
        return len(self.class_names)


@dataclass(kw_only=True)
class FederatedData:
    """Each client's examples, and the held-out sets."""

    clients: Sequence[Samples]
    test: Samples | None = None
    public: Samples | None = None
    """The attackers' side knowledge. No client holds it, and the reported accuracy leaves it out."""
    client_tests: dict[int, Samples] = field(default_factory=dict)
    site_names: Sequence[str] = ()
    task: Task | None = None
    private: bool = True
    """Whether these are the user's own examples rather than a published data set."""

    def sets(self) -> list[Samples]:
        every = [*self.clients, self.test, self.public, *self.client_tests.values()]
        return [samples for samples in every if samples is not None]

    def arrays(self) -> list[Arrays]:
        """The distinct tensors behind all the sets."""
        return list(dict.fromkeys(each.arrays for each in self.sets() if isinstance(each, ArraySamples)))


@runtime_checkable
class Federable(Protocol):
    """A data module that can share its training set out."""

    def federate(self, clients: int, seed: int) -> FederatedData: ...


def public_size(held_out: int) -> int:
    """How many of so many held-out examples become public: a fifth, from 100 to 500, if 50 are left to test on."""
    return min(max(held_out // 5, MIN_PUBLIC), 500) if held_out >= MIN_PUBLIC + 50 else 0


def take_public(validation: Samples | None, test: Samples | None) -> tuple[Samples | None, Samples | None]:
    """The public split and the test set. The public one comes from the validation set if that is large enough."""
    if test is None:
        validation, test = None, validation
    if validation is not None and len(validation) >= MIN_PUBLIC:
        return validation.subset(_fixed_order(len(validation))[:500]), test
    size = public_size(len(test)) if test is not None else 0
    if test is None or not size:
        return None, test
    order = _fixed_order(len(test))
    return test.subset(order[:size]), test.subset(order[size:].sort().values)


def check_enough(samples: int, clients: int) -> None:
    if clients > samples:
        raise UserError(f"more clients ({clients}) than training samples ({samples}); lower federation.clients")


def _fixed_order(count: int) -> Tensor:
    """The same for every seed, so that runs are tested on the same examples."""
    return Streams(0).shared("public").permutation(count)
