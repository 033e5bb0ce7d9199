"""Sets of examples. Data modules produce them; the engine only indexes them."""

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, default_collate


@dataclass(frozen=True, eq=False)
class LoaderHabits:
    """How the user's own loader draws its batches."""

    batch_size: int | None = None
    drop_last: bool = False
    weights: Tensor | None = None
    """The sampler's weight for each item of the whole dataset."""
    replacement: bool = True
    draws: float = 1.0
    """The draws in an epoch, for each example."""
    batch_sampler: str | None = None
    """The name of a batch sampler of the user's own."""

    @property
    def is_plain(self) -> bool:
        return self.weights is None and not self.drop_last


class Samples(ABC):
    """A set of examples that can be batched by index."""

    indices: Tensor

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def patients(self) -> Tensor | None:
        """A number for each example's patient, the same in every set of a federation. None: they are not known."""
        return None

    @abstractmethod
    def batch(self, positions: Tensor) -> Any:
        """The batch that a training step takes."""

    @abstractmethod
    def subset(self, positions: Tensor) -> Self:
        """Some of the examples."""

    def fetch(self, positions: Tensor) -> "Samples":
        """Some of the examples, loaded and augmented once, however often they are batched."""
        return self.subset(positions)

    def raw(self) -> Self:
        """The same examples as the model's real input, never as cached features."""
        return self

    def head(self, count: int) -> Self:
        """The first examples, up to so many."""
        return self.subset(torch.arange(min(count, len(self))))

    def whole(self) -> Any:
        """All the examples as one batch."""
        return self.batch(torch.arange(len(self)))

    def batches(self, size: int) -> Iterator[Any]:
        """All the examples, in batches of this size."""
        return (self.batch(positions) for positions in torch.arange(len(self)).split(size))


@dataclass(eq=False)
class Arrays:
    """Examples held as tensors. uint8 inputs are images (N, C, H, W), and are batched as floats in [-1, 1]."""

    inputs: Tensor
    labels: Tensor
    features: Tensor | None = None
    """A frozen backbone's output for each input. Batches then hold these."""
    patients: Tensor | None = None
    """A number for each row's patient, on the CPU."""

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

    @property
    def patients(self) -> Tensor | None:
        return None if self.arrays.patients is None else self.arrays.patients[self.indices]

    def take(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Unscaled inputs and labels at rows of the shared arrays."""
        features, labels = self.arrays.features, self.arrays.labels
        source = features if features is not None and self.use_features else self.arrays.inputs
        inputs = source.index_select(0, rows.to(source.device))
        return inputs, labels.index_select(0, rows.to(labels.device))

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
    habits: LoaderHabits = LoaderHabits()

    @property
    def patients(self) -> Tensor | None:
        """From the dataset's attribute `patients`, which holds an id for each of its items."""
        dataset, indices = underlying(self.dataset, self.indices)
        ids = getattr(dataset, "patients", None)
        if ids is None or not hasattr(ids, "__len__") or len(ids) != len(dataset):
            return None
        ids = np.asarray(ids)
        return torch.tensor([_number_for(ids[index]) for index in indices.tolist()], dtype=torch.long)

    def batch(self, positions: Tensor) -> Any:
        return self.collate([detached_item(self.dataset[index]) for index in self.indices[positions].tolist()])

    def fetch(self, positions: Tensor) -> Samples:
        items = [self.dataset[index] for index in self.indices[positions].tolist()]
        return DatasetSamples(items, torch.arange(len(items)), self.collate)

    def subset(self, positions: Tensor) -> Self:
        return replace(self, indices=self.indices[positions])


def detached_item(item: Any) -> Any:
    """A copy of the container, for collate functions that take its entries out."""
    return copy.copy(item) if isinstance(item, MutableMapping | list) else item


def underlying(dataset: Any, indices: Tensor) -> tuple[Any, Tensor]:
    """The dataset beneath any Subsets, and the same items' indices in it."""
    while isinstance(dataset, Subset):
        dataset, indices = dataset.dataset, torch.as_tensor(dataset.indices, dtype=torch.long)[indices]
    return dataset, indices


def _number_for(patient_id: object) -> int:
    """The same at every site and in every process."""
    return int.from_bytes(hashlib.blake2b(str(patient_id).encode(), digest_size=7).digest())
