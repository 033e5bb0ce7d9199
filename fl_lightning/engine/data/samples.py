"""The data that a federation runs on. Data modules produce it; the engine only indexes it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self, runtime_checkable

import torch
from torch import Tensor
from torch.utils.data import default_collate

MIN_PUBLIC = 100
"""The fewest examples that make a public split."""


class Samples(ABC):
    """A set of examples that can be batched by index."""

    indices: Tensor

    def __len__(self) -> int:
        return len(self.indices)

    @abstractmethod
    def batch(self, positions: Tensor) -> Any:
        """The batch that a training step takes."""

    @abstractmethod
    def subset(self, positions: Tensor) -> Self: ...

    def raw(self) -> Self:
        """The same examples as the model's real input, never as cached features."""
        return self

    def head(self, count: int) -> Self:
        return self.subset(torch.arange(min(count, len(self))))

    def whole(self) -> Any:
        return self.batch(torch.arange(len(self)))

    def batches(self, size: int) -> Iterator[Any]:
        return (self.batch(positions) for positions in torch.arange(len(self)).split(size))


@dataclass(eq=False)
class Arrays:
    """Examples held as tensors. uint8 inputs are images (N, C, H, W), and are batched as floats in [-1, 1]."""

    inputs: Tensor
    labels: Tensor
    features: Tensor | None = None
    """A frozen backbone's output for each input. Batches then hold these."""

    def move(self, device: torch.device) -> None:
        self.labels = self.labels.to(device)
        if self.features is None:
            self.inputs = self.inputs.to(device)
        else:
            self.features = self.features.to(device)


def scaled(inputs: Tensor) -> Tensor:
    """uint8 pixels as floats in [-1, 1]; anything else as it is."""
    return inputs.to(torch.float32).div_(127.5).sub_(1) if inputs.dtype == torch.uint8 else inputs


@dataclass(eq=False)
class ArraySamples(Samples):
    """Some rows of shared `Arrays`: a client costs its indices, not a copy of its images."""

    arrays: Arrays
    indices: Tensor
    use_features: bool = True

    @classmethod
    def of(cls, inputs: Tensor, labels: Tensor) -> Self:
        return cls(Arrays(inputs, labels), torch.arange(len(inputs)))

    @property
    def labels(self) -> Tensor:
        return self.arrays.labels[self.indices]

    def take(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Unscaled inputs and labels at rows of the shared arrays."""
        features, labels = self.arrays.features, self.arrays.labels
        source = features if features is not None and self.use_features else self.arrays.inputs
        inputs = source.index_select(0, rows.to(source.device, non_blocking=True))
        return inputs, labels.index_select(0, rows.to(labels.device, non_blocking=True))

    def batch(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        inputs, labels = self.take(self.indices[positions])
        return scaled(inputs), labels

    def subset(self, positions: Tensor) -> Self:
        return replace(self, indices=self.indices[positions])

    def raw(self) -> Self:
        return replace(self, use_features=False)


@dataclass(eq=False)
class DatasetSamples(Samples):
    """Some items of any map-style dataset, collated as its loader would."""

    dataset: Any
    indices: Tensor
    collate: Callable[[list], Any] = default_collate

    def batch(self, positions: Tensor) -> Any:
        return self.collate([self.dataset[index] for index in self.indices[positions].tolist()])

    def subset(self, positions: Tensor) -> Self:
        return replace(self, indices=self.indices[positions])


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
