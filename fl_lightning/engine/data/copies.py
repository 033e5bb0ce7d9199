"""Finds the examples that are one record: the same stored item, or identical ones."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, TensorDataset

from fl_lightning.engine.api.streams import isolated_globals
from fl_lightning.engine.data.contents import Content, contents_of, source_of
from fl_lightning.engine.data.federated import FEWEST_PUBLIC, FederatedData, take_public
from fl_lightning.engine.data.samples import ArraySamples, DatasetSamples, Samples, underlying

log = logging.getLogger(__name__)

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
            found &= is_distinctive
        found |= shared(list(map(source_ids, copies.sets)))
    item = torch.cat([samples.indices for samples in sets])[found.argmax()]
    return f"holds training {kind}s ({found.sum()} items, such as item {item})" if found.any() else None


def without_training_records(data: FederatedData) -> FederatedData:
    """Says where held-out sets hold training records, and keeps those from the attacks as far as others are left."""
    sets = [samples for samples in (data.public, data.test) if samples]
    if not sets or not data.private:
        return data
    if (key := (*sets, data.attacked, *data.clients)) not in data.trained_on:
        data.trained_on[key] = trained_on(sets, data.clients, compare=data.attacked)
    if not (is_trained := torch.cat(masks := data.trained_on[key])).any():
        return data
    warn_of_training_records(is_trained)
    if not data.attacked:
        return data
    rests: dict[Samples | None, Samples] = {
        samples: samples.subset(torch.where(~mask)[0])
        for samples, mask in zip(sets, masks, strict=True)
        if (~mask).sum() >= FEWEST_PUBLIC
    }
    public, test = rests.get(data.public), rests.get(data.test)
    if data.public and not public and test and not data.client_tests:
        public, test = take_public(None, test)
        return replace(data, public=public or data.public, test=test)
    return replace(data, public=public or data.public, decoys=test)


def warn_of_training_records(is_trained: Tensor) -> None:
    log.warning(
        "%d of %d validation or test examples are training records, so the scores on them flatter the model. Attacks"
        " leave them out, unless too few others are left. Hold out other records.",
        is_trained.sum(),
        len(is_trained),
    )


def trained_on(held_out: Sequence[Samples], training: Sequence[Samples], *, compare: bool) -> list[Tensor]:
    """For each held-out set, a mask of the training records in it. `compare` reads them all, to find copies too."""
    count = len(training)
    ids = list(map(source_ids, (*training, *held_out)))
    found = np.isin(np.concatenate(ids[count:]), stored := np.concatenate(ids[:count]))
    if compare and not found.all():
        copies = Copies([*training, *held_out])
        trained = np.concatenate(copies.record_ids[:count])
        is_equal = np.isin(np.concatenate(copies.record_ids[count:]), trained)
        # Rows of a table may be equal by chance, about as often as the training rows are among themselves.
        repeated = 1 - len(np.unique(trained)) / len(np.unique(stored))
        are_copies = is_equal.mean() > EQUAL_BY_CHANCE and repeated <= EQUAL_BY_CHANCE * is_equal.mean()
        is_distinctive = np.array([content.is_distinctive for content in chain(*copies.contents[count:])])
        found |= is_equal & (is_distinctive | are_copies)
    return list(torch.from_numpy(found).split(list(map(len, held_out))))


def source_ids(samples: Samples) -> np.ndarray:
    """As `storage_ids`, and also the same in two datasets over one source, as where one augments and one does not."""

    def source(dataset: Any) -> bytes | int:
        with suppress(Exception):  # A user's tables may be indexed in any way.
            return source_of(dataset) or id(dataset)
        return id(dataset)

    return storage_ids(samples, source)


def storage_ids(samples: Samples, name: Callable[[Any], bytes | int] = id) -> np.ndarray:
    """A number for each example that is the same wherever the same stored record is used."""
    if isinstance(samples, ArraySamples):
        return _addresses(samples.arrays.inputs, samples.indices)
    if isinstance(samples, DatasetSamples):
        return _item_ids(samples.dataset, samples.indices, name)
    return _numbered(id(samples), samples.indices)


def _item_ids(dataset: Any, indices: Tensor, name: Callable[[Any], bytes | int]) -> np.ndarray:
    dataset, indices = underlying(dataset, indices)
    if isinstance(dataset, ConcatDataset):
        ids, start = np.empty(len(indices), dtype=np.int64), 0
        for part, end in zip(dataset.datasets, dataset.cumulative_sizes, strict=True):
            inside = (indices >= start) & (indices < end)
            ids[inside.numpy()], start = _item_ids(part, indices[inside] - start, name), end
        return ids
    if isinstance(dataset, TensorDataset):
        return _addresses(max(dataset.tensors, key=lambda tensor: tensor.stride(0)), indices)
    if isinstance(dataset, Tensor):
        return _addresses(dataset, indices)
    if type(dataset) in (list, tuple) and not isinstance(dataset[0], int | float | str):
        return np.array([id(dataset[index]) for index in indices.tolist()], dtype=np.int64)
    return _numbered(name(dataset), indices)


def _addresses(rows: Tensor, indices: Tensor) -> np.ndarray:
    if not rows.stride(0):
        return _numbered(id(rows), indices)
    return rows.data_ptr() + indices.cpu().numpy() % len(rows) * rows.stride(0) * rows.element_size()


def _numbered(source: bytes | int, indices: Tensor) -> np.ndarray:
    """Negative, so that they never meet an address."""
    return -1 - (hash((source, "records")) % 2**62) - indices.cpu().numpy()
