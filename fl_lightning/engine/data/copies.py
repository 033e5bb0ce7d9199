"""Finds the examples that are one record: the same stored item, or identical ones."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, TensorDataset

from fl_lightning.engine.api.streams import isolated_globals
from fl_lightning.engine.data.contents import Content, contents_of
from fl_lightning.engine.data.samples import ArraySamples, DatasetSamples, Samples, underlying

EQUAL_BY_CHANCE = 0.05
"""Many a table has a few equal rows. Up to this share of held-out ones are not taken for training records."""


class Copies:
    """Reads each example of these sets once, when it is first asked.

    Identical examples are one record, unless patient ids tell them apart and they could be alike by chance.
    """

    def __init__(self, sets: Sequence[Samples]) -> None:
        self.sets = sets

    @cached_property
    def patients(self) -> list[np.ndarray] | None:
        """For each set, a number for each example's patient. None unless all are known."""
        known = [people.cpu().numpy() for samples in self.sets if (people := samples.people) is not None]
        return known if known and len(known) == len(self.sets) else None

    @cached_property
    def contents(self) -> list[list[Content]]:
        """For each set, what each example holds."""
        stored = [storage_ids(samples).tolist() for samples in self.sets]
        unread: list[dict[int, int]] = []
        seen: set[int] = set()
        for items in stored:
            unread.append({item: position for position, item in enumerate(items) if item not in seen})
            seen.update(items)
        positions = (torch.tensor(list(own.values()), dtype=torch.long) for own in unread)
        with isolated_globals():
            read = contents_of([samples.subset(own) for samples, own in zip(self.sets, positions, strict=True)])
        by_item = dict(zip(chain(*unread), chain(*read), strict=True))
        return [[by_item[item] for item in items] for items in stored]

    @cached_property
    def record_ids(self) -> list[np.ndarray]:
        """For each set, a number for each example that is the same wherever its record is used."""
        numbers: dict[tuple[bytes, int | None], int] = {}
        found = []
        for index, contents in enumerate(self.contents):
            patients = [None] * len(contents) if self.patients is None else self.patients[index].tolist()
            pairs = zip(contents, patients, strict=True)
            keys = ((content.digest, None if content.is_distinctive else patient) for content, patient in pairs)
            found.append(np.array([numbers.setdefault(key, len(numbers)) for key in keys], dtype=np.int64))
        return found


def training_people_in(held_out: Iterable[Samples | None], training: Sequence[Samples]) -> str | None:
    """Says who of the training sets is also held out, if anybody is."""
    if not (sets := [samples for samples in held_out if samples]):
        return None
    copies, count = Copies([*training, *sets]), len(training)

    def shared(ids: Sequence[np.ndarray]) -> np.ndarray:
        return np.isin(np.concatenate(ids[count:]), np.concatenate(ids[:count]))

    kind, found = "patient", shared(copies.patients) if copies.patients else np.zeros(0, dtype=bool)
    if not found.any():
        kind, found = "record", shared(copies.record_ids)
        if found.mean() <= EQUAL_BY_CHANCE:
            is_distinctive = [content.is_distinctive for content in chain(*copies.contents[count:])]
            found &= shared([storage_ids(samples) for samples in copies.sets]) | is_distinctive
    item = torch.cat([samples.indices for samples in sets])[found.argmax()]
    return f"holds training {kind}s ({found.sum()} items, such as item {item})" if found.any() else None


def storage_ids(samples: Samples) -> np.ndarray:
    """A number for each example that is the same wherever the same stored record is used."""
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
    if type(dataset) in (list, tuple) and not isinstance(dataset[0], int | float | str):
        return np.array([id(dataset[index]) for index in indices.tolist()], dtype=np.int64)
    return _numbered(dataset, indices)


def _addresses(rows: Tensor, indices: Tensor) -> np.ndarray:
    if not rows.stride(0):
        return _numbered(rows, indices)
    return rows.data_ptr() + indices.cpu().numpy() % len(rows) * rows.stride(0) * rows.element_size()


def _numbered(source: Any, indices: Tensor) -> np.ndarray:
    """Negative, so that they never meet an address."""
    return -1 - (hash((id(source), "records")) % 2**62) - indices.cpu().numpy()
