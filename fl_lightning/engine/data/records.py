"""Records, which are what a data set returns: those of the current batch, and who holds which."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, TensorDataset, default_collate

from fl_lightning.engine.data.samples import ArraySamples, DatasetSamples, Samples, underlying
from fl_lightning.engine.data.sampling import Batching

Holding = tuple[tuple[int, int], ...]
"""Where one record or patient is: pairs of a client and the number of its examples there."""


@dataclass(frozen=True)
class Records:
    """The records of the current batch, to be batched again in any choice.

    Args:
        samples: The records, already loaded.
        prepare: Does to a collated batch all that is done before `training_step` gets it.
        patients: Each record's patient, where whole patients were drawn.
        has_hooks: Whether `prepare` calls the user's hooks, which may do anything to a batch or to the module.
    """

    samples: Samples
    prepare: Callable[[Any], Any]
    patients: Tensor | None = None
    has_hooks: bool = False

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def in_rows(self) -> bool:
        """Whether a batch is known to hold each record as one row, so that none has to be collated alone."""
        stacks = isinstance(self.samples, ArraySamples) or getattr(self.samples, "collate", None) is default_collate
        return stacks and not self.has_hooks

    def batch(self, positions: Sequence[int]) -> Any:
        """What `training_step` would get if the loader had drawn just these."""
        return self.prepare(self.samples.batch(torch.tensor(positions, dtype=torch.long)))


@dataclass(frozen=True)
class Holdings:
    """How the protected units are spread over the clients.

    Args:
        units: How many distinct records or patients there are.
        patterns: Enough holdings to cover every unit: each client's own with the most examples, and each shared one.
    """

    units: int
    patterns: Sequence[Holding]

    @classmethod
    def of(cls, ids_by_client: Sequence[np.ndarray]) -> Self:
        """From a number for the unit behind each of each client's examples."""
        ids = np.concatenate(ids_by_client)
        clients = np.repeat(np.arange(len(ids_by_client)), [len(own) for own in ids_by_client])
        _, unit_of, counts = np.unique(ids, return_inverse=True, return_counts=True)
        repeated = counts[unit_of] > 1
        holders: dict[int, Counter[int]] = defaultdict(Counter)
        for unit, client in zip(unit_of[repeated].tolist(), clients[repeated].tolist(), strict=True):
            holders[unit][client] += 1
        found = {tuple(sorted(counted.items())) for counted in holders.values()}
        most = dict.fromkeys(range(len(ids_by_client)), 1) | dict(sorted(only[0] for only in found if len(only) == 1))
        return cls(len(counts), [*((pair,) for pair in most.items()), *sorted(h for h in found if len(h) > 1)])

    @property
    def most_examples(self) -> int:
        """The most examples that one unit has, over all the clients."""
        return max(sum(count for _, count in holding) for holding in self.patterns)


def holdings_of(clients: Sequence[Samples], batchings: Sequence[Batching], unit: str) -> Holdings | None:
    """Where the clients' examples cannot be seen, each is taken to be a record of its own."""
    if unit == "patient":
        patients = [samples.patients for samples in clients]
        known = [own.cpu().numpy() for own in patients if own is not None]
        return Holdings.of(known) if known and len(known) == len(patients) else None
    if not clients:
        return Holdings(sum(work.records for work in batchings), [((client, 1),) for client in range(len(batchings))])
    return Holdings.of([record_ids(samples) for samples in clients])


def record_ids(samples: Samples) -> np.ndarray:
    """A number for each example that is the same wherever the same stored record is used, in this process."""
    if isinstance(samples, ArraySamples):
        return _addresses(samples.arrays.inputs, samples.indices)
    if isinstance(samples, DatasetSamples):
        return _item_ids(samples.dataset, samples.indices)
    return _numbered(samples, samples.indices)


def _item_ids(dataset: Any, indices: Tensor) -> np.ndarray:
    dataset, indices = underlying(dataset, indices)
    if isinstance(dataset, ConcatDataset):
        ids, start = np.empty(len(indices), dtype=np.int64), 0
        for part, end in zip(dataset.datasets, dataset.cumulative_sizes, strict=True):
            inside = (indices >= start) & (indices < end)
            ids[inside.numpy()], start = _item_ids(part, indices[inside] - start), end
        return ids
    if isinstance(dataset, TensorDataset):
        return _addresses(max(dataset.tensors, key=lambda tensor: tensor.stride(0)), indices)
    if isinstance(dataset, Tensor):
        return _addresses(dataset, indices)
    if isinstance(dataset, list | tuple) and not isinstance(dataset[0], int | float | str):
        return np.array([id(dataset[index]) for index in indices.tolist()], dtype=np.int64)
    return _numbered(dataset, indices)


def _addresses(rows: Tensor, indices: Tensor) -> np.ndarray:
    if not rows.stride(0):
        return _numbered(rows, indices)
    return rows.data_ptr() + indices.cpu().numpy() % len(rows) * rows.stride(0) * rows.element_size()


def _numbered(source: Any, indices: Tensor) -> np.ndarray:
    """Negative, so that they never meet an address."""
    return -1 - (hash((id(source), "records")) % 2**62) - indices.cpu().numpy()
