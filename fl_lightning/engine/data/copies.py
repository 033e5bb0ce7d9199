"""Finds the examples that are one record: the same stored item, or identical ones."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, TensorDataset, default_collate

from fl_lightning.engine.api.streams import Streams, isolated_globals
from fl_lightning.engine.data.samples import ArraySamples, DatasetSamples, Samples, detached_item, underlying
from fl_lightning.engine.data.structure import leaves_of

ROWS_AT_ONCE = 256
OBJECT_DEPTH = 3
"""How far the attributes of an item's own classes are followed."""


class Content(NamedTuple):
    """What one stored item holds."""

    digest: bytes
    is_distinctive: bool
    """It shows something that two people cannot have in common by chance, as they can a row of a table."""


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
    def record_ids(self) -> list[np.ndarray]:
        """For each set, a number for each example that is the same wherever its record is used."""
        contents: dict[int, Content] = {}
        numbers: dict[tuple[bytes, int | None], int] = {}
        found = []
        for index, samples in enumerate(self.sets):
            stored = storage_ids(samples).tolist()
            unread = {item: position for position, item in enumerate(stored) if item not in contents}
            with isolated_globals():
                read = _contents(samples.subset(torch.tensor(list(unread.values()), dtype=torch.long)))
            contents.update(zip(unread, read, strict=True))
            patients = [None] * len(stored) if self.patients is None else self.patients[index].tolist()
            keys = (
                (contents[item].digest, None if contents[item].is_distinctive else patient)
                for item, patient in zip(stored, patients, strict=True)
            )
            found.append(np.array([numbers.setdefault(key, len(numbers)) for key in keys], dtype=np.int64))
        return found


def _contents(samples: Samples) -> list[Content]:
    if not isinstance(samples, DatasetSamples):
        return [_content(parts) for parts in _rows(samples)]
    dataset, indices = underlying(samples.dataset, samples.indices)
    read = partial(_parts_of_item, dataset, samples.collate)
    numbering = _numbering({index: read(index) for index in indices[-8:].tolist()})
    items = (read(index) for index in indices.tolist())
    return [_content([part for place, part in enumerate(parts) if place not in numbering]) for parts in items]


def _rows(samples: Samples) -> Iterable[Sequence[Any]]:
    for positions in torch.arange(len(samples)).split(ROWS_AT_ONCE) if len(samples) else ():
        raw = samples.raw()
        batch = raw.take(raw.indices[positions]) if isinstance(raw, ArraySamples) else raw.batch(positions)
        columns = [part for part in _parts(batch) if np.shape(part)[:1] == (len(positions),)]
        yield from zip(*columns, strict=True)


def _parts_of_item(dataset: Any, collate: Callable[[list], Any], index: int) -> list[Any]:
    """As the model gets it, since an item may be a mere key that a collate function looks up."""
    if type(dataset) not in (TensorDataset, Tensor, list, tuple) or collate is not default_collate:
        # Copies are then augmented alike.
        Streams(0).seed_globals("copies")
    item = dataset[index]
    if collate is not default_collate:
        with suppress(Exception):  # some take no batch of one
            item = collate([detached_item(item)])
    return list(_parts(item))


def _numbering(items: Mapping[int, Sequence[Any]]) -> set[int]:
    """The places where an item holds its own index beside its data. Copies differ there.

    Beside no more than a label, the index is itself the input, as a graph's node is.
    """
    places = [{place for place, part in enumerate(parts) if _is_number(part, index)} for index, parts in items.items()]
    has_data = all(any(isinstance(part, str) or np.size(part) > 1 for part in parts) for parts in items.values())
    return set.intersection(*places) if len(places) > 1 and has_data else set()


def _is_number(part: Any, number: int) -> bool:
    return isinstance(part, np.ndarray) and part.dtype.kind in "iu" and part.size == 1 and part.item() == number


def _parts(item: Any, depth: int = OBJECT_DEPTH) -> Iterator[Any]:
    """An item's tensors, pictures and numbers as arrays, and its other plain values."""
    for leaf in leaves_of(item):
        if isinstance(leaf, Tensor):
            dense = leaf.detach().cpu().to_dense()
            yield (dense.float() if dense.dtype == torch.bfloat16 else dense).numpy()
        elif isinstance(leaf, int | float) or hasattr(leaf, "__array__") or hasattr(leaf, "__array_interface__"):
            yield np.asarray(leaf)
        elif depth and hasattr(leaf, "__dict__") and not callable(leaf):
            yield from _parts(vars(leaf), depth - 1)
        else:
            yield leaf


def _content(parts: Sequence[Any]) -> Content:
    """A picture decides alone: its copy is one, also under another label or file name."""
    pictures = [part for part in parts if _is_picture(part)]
    digest = hashlib.sha256()
    for part in pictures or parts:
        if isinstance(part, np.ndarray | np.generic):
            digest.update(f"{part.shape}".encode())
            digest.update(ascii(part.tolist()).encode() if part.dtype.hasobject else part.tobytes())
        else:
            digest.update(ascii(part).encode())
    return Content(digest.digest(), bool(pictures))


def _is_picture(part: Any) -> bool:
    """A blank one shows nobody."""
    is_grid = isinstance(part, np.ndarray) and part.dtype.kind in "uif" and sum(side > 1 for side in part.shape) > 1
    return is_grid and bool((part != part.flat[0]).any())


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
