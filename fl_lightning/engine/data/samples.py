"""Sets of examples. Data modules produce them; the engine only indexes them."""

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset, default_collate

from fl_lightning.engine.data.identity import canonical_id

BATCH_SIZE = 128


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


@dataclass(frozen=True, eq=False)
class HeldOutLoaders:
    """The user's validation and test loaders, as a Trainer would get them.

    Args:
        by_stage: What `val_dataloader` and `test_dataloader` gave, under "validation" and "test".
        by_site: For a stage that has one loader for each site, the client that each of them belongs to.
        site_names: Where each site came with its own training loader.
        data_module: Whose transfer hooks the batches pass.
        batch_size: In which the module's validation gets held-out examples that have no loader, such as a site's.
        examples: Each loader's, or None where it does not show them.
    """

    by_stage: Mapping[str, Any] = field(default_factory=dict)
    by_site: Mapping[str, Sequence[int]] = field(default_factory=dict)
    site_names: Sequence[str] = ()
    data_module: Any = None
    batch_size: int | None = None
    examples: "Sequence[Samples | None]" = ()

    def only(self, *stages: str) -> Self:
        """Without the other stages' loaders."""
        return replace(self, by_stage={stage: self.by_stage[stage] for stage in stages if stage in self.by_stage})


class Samples(ABC):
    """A set of examples that can be batched by index."""

    indices: Tensor
    is_transferred = False
    """Whether its batches have passed the module's transfer hooks already."""

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def batch_size(self) -> int:
        """How many to read at once. The user's loader knows whether they fit in memory, and have one shape."""
        return BATCH_SIZE

    @property
    def patients(self) -> Tensor | None:
        """A number for each example's patient, by which this set is split and drawn. None: they are not known."""
        return None

    @property
    def people(self) -> Tensor | None:
        """As `patients`, but the same in every set of a federation, however each of them spells its ids."""
        return self.patients

    @property
    def sites(self) -> Tensor | None:
        """A number for each example's site. None: they are not known."""
        return None

    @property
    def records(self) -> Tensor:
        """A number for each example that differently augmented versions of one record share."""
        return torch.arange(len(self))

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

    def cached(self) -> Self:
        """The same examples as a frozen backbone's cached features, where there are any. It undoes `raw`."""
        return self

    def followed_by(self, other: "Samples") -> Self | None:
        """Both as one set, or None if their examples may not fit into one batch."""
        return None

    def head(self, count: int) -> Self:
        """The first examples, up to so many."""
        return self.subset(torch.arange(min(count, len(self))))

    def whole(self) -> Any:
        """All the examples as one batch."""
        return self.batch(torch.arange(len(self)))

    def batches(self, size: int) -> Iterator[Any]:
        """All the examples, in batches of this size, or of `batch_size` if that is smaller."""
        return map(self.batch, torch.arange(len(self)).split(min(size, self.batch_size)))


@dataclass(eq=False)
class Arrays:
    """Examples held as tensors. uint8 inputs are images (N, C, H, W), and are batched as floats in [-1, 1]."""

    inputs: Tensor
    labels: Tensor
    features: Tensor | None = None
    """A frozen backbone's output for each input. Batches then hold these."""
    patients: Tensor | None = None
    """A number for each row's patient, on the CPU."""
    sites: Tensor | None = None
    """Likewise for its site."""
    batch_size: int | None = None
    """The most inputs that a model should be scored on at once, where that is fewer than usual."""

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
    def batch_size(self) -> int:
        holds_features = self.arrays.features is not None and self.use_features
        return BATCH_SIZE if holds_features else self.arrays.batch_size or BATCH_SIZE

    @property
    def labels(self) -> Tensor:
        return self.arrays.labels[self.indices]

    @property
    def patients(self) -> Tensor | None:
        return None if self.arrays.patients is None else self.arrays.patients[self.indices]

    @property
    def sites(self) -> Tensor | None:
        return None if self.arrays.sites is None else self.arrays.sites[self.indices]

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

    def cached(self) -> Self:
        return replace(self, use_features=True)

    def followed_by(self, other: Samples) -> Self | None:
        if isinstance(other, ArraySamples) and (other.arrays, other.use_features) == (self.arrays, self.use_features):
            return replace(self, indices=torch.cat([self.indices, other.indices]))
        return None


@dataclass(eq=False)
class DatasetSamples(Samples):
    """Some items of any map-style dataset, collated as its loader would."""

    dataset: Any
    indices: Tensor
    collate: Callable[[list], Any] = default_collate
    habits: LoaderHabits = LoaderHabits()

    @property
    def batch_size(self) -> int:
        return 1 if self.habits.batch_sampler else self.habits.batch_size or BATCH_SIZE

    @property
    def patients(self) -> Tensor | None:
        """From the dataset's attribute `patients`, which holds an id for each of its items."""
        ids = _patient_ids(self.dataset)
        return None if ids is None else _numbers_for(ids).patients[self.indices]

    @property
    def people(self) -> Tensor | None:
        ids = _patient_ids(self.dataset)
        return None if ids is None else _numbers_for(ids).people[self.indices]

    def batch(self, positions: Tensor) -> Any:
        return self.collate([detached_item(item) for item in self._items(positions)])

    def fetch(self, positions: Tensor) -> Samples:
        items = self._items(positions)
        return DatasetSamples(items, torch.arange(len(items)), self.collate, LoaderHabits(self.batch_size))

    def subset(self, positions: Tensor) -> Self:
        return replace(self, indices=self.indices[positions])

    def _items(self, positions: Tensor) -> list:
        _seed_own_generators(self.dataset)
        return [self.dataset[index] for index in self.indices[positions].tolist()]


def _seed_own_generators(dataset: Any) -> None:
    """MONAI's random transforms have generators of their own, which hereby follow the global one."""
    if isinstance(dataset, Subset | ConcatDataset):
        for inner in [dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets:
            _seed_own_generators(inner)
        return
    for owner in (dataset, *getattr(dataset, "__dict__", {}).values()):
        if hasattr(type(owner), "set_random_state"):
            owner.set_random_state(seed=int(torch.randint(2**31, ())))


def joined(parts: Sequence[DatasetSamples]) -> DatasetSamples:
    """Several sets as one, which is collated as the first is."""
    pooled: ConcatDataset = ConcatDataset([Subset(part.dataset, part.indices.tolist()) for part in parts])
    return DatasetSamples(pooled, torch.arange(len(pooled)), parts[0].collate, LoaderHabits(parts[0].batch_size))


def detached_item(item: Any) -> Any:
    """A copy of the container, for collate functions that take its entries out."""
    return copy.copy(item) if isinstance(item, MutableMapping | list) else item


def underlying(dataset: Any, indices: Tensor) -> tuple[Any, Tensor]:
    """The dataset beneath any Subsets, and the same items' indices in it."""
    while isinstance(dataset, Subset):
        dataset, indices = dataset.dataset, torch.as_tensor(dataset.indices, dtype=torch.long)[indices]
    return dataset, indices


class StoredRows(NamedTuple):
    """Examples that are plain rows of tensors, so that no code of the user's has to run to batch them."""

    tensors: tuple[Tensor, ...]
    rows: Tensor


def stored_rows(samples: Samples) -> StoredRows | None:
    rows = samples.indices
    if type(samples) is ArraySamples:
        arrays = samples.arrays
        inputs = arrays.features if arrays.features is not None and samples.use_features else arrays.inputs
        return StoredRows((inputs, arrays.labels), rows)
    if type(samples) is not DatasetSamples or samples.collate is not default_collate:
        return None
    dataset: Any = samples.dataset
    while type(dataset) is Subset:
        dataset, rows = dataset.dataset, torch.as_tensor(dataset.indices, dtype=torch.long)[rows]
    return StoredRows(dataset.tensors, rows % len(dataset)) if type(dataset) is TensorDataset else None


class _Numbers(NamedTuple):
    patients: Tensor
    people: Tensor


def _patient_ids(dataset: Any) -> tuple[Hashable, ...] | None:
    """One for each item, also through Subsets and ConcatDatasets."""
    ids = getattr(dataset, "patients", None)
    if ids is not None and hasattr(ids, "__len__") and len(ids) == len(dataset):
        return tuple(np.asarray(ids).tolist())
    if isinstance(dataset, Subset) and (ids := _patient_ids(dataset.dataset)) is not None:
        return tuple(ids[index] for index in dataset.indices)
    if isinstance(dataset, ConcatDataset) and None not in (parts := [_patient_ids(part) for part in dataset.datasets]):
        return tuple(patient for part in parts for patient in part or ())
    return None


@lru_cache(maxsize=16)
def _numbers_for(ids: tuple[Hashable, ...]) -> _Numbers:
    """A patient is numbered by their first spelling, so that respelling a later row moves nobody to another client."""
    canonical = {written: canonical_id(written) for written in dict.fromkeys(ids)}
    first = {person: written for written, person in reversed(canonical.items())}
    numbers = {written: (_hashed(first[person]), _hashed(person)) for written, person in canonical.items()}
    return _Numbers(*torch.tensor([numbers[written] for written in ids], dtype=torch.long).view(-1, 2).T)


def _hashed(patient_id: object) -> int:
    """The same at every site and in every process."""
    return int.from_bytes(hashlib.blake2b(str(patient_id).encode(), digest_size=7).digest())
