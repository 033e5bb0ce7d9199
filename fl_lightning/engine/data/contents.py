"""Digests of what examples hold, which are equal for copies whatever keys and augmentation come with them."""

import bisect
import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset, default_collate

from fl_lightning.engine.api.streams import Streams
from fl_lightning.engine.data.samples import ArraySamples, DatasetSamples, Samples, detached_item
from fl_lightning.engine.data.structure import leaves_of

ROWS_AT_ONCE = 256
OBJECT_DEPTH = 3
"""How far the attributes of an item's own classes are followed."""
DRAWS = 16
"""Augmented examples are copies only if they are alike in so many draws. Two crops may both be blank."""
PROBES = 8
"""So many examples show how a dataset behaves."""
MASK_VALUES = 16


class Kind(Enum):
    PICTURE = auto()
    MASK = auto()
    """A picture of few values."""
    DATA = auto()
    """Any other array, or a text."""
    WORD = auto()
    """A whole number or a name: a label, or a key."""
    OTHER = auto()


class Part(NamedTuple):
    kind: Kind
    digest: bytes


Item = Sequence[Part]


class Content(NamedTuple):
    """What one example holds."""

    digest: bytes
    is_distinctive: bool
    """It shows something that two people cannot have in common by chance, as they can a row of a table."""
    inputs: bytes
    """The digest without the label, or any other single value."""


def contents_of(sets: Sequence[Samples]) -> list[list[Content]]:
    """For each example of each set. It draws from the global generators."""
    items = [_read(samples, draw=0) for samples in sets]
    ignored = _uninformative_places(items)
    contents = [[_content(item, ignored) for item in own] for own in items]
    for draw in range(1, DRAWS):
        counts, is_augmented = Counter(content.digest for own in contents for content in own), False
        for samples, own, first in zip(sets, contents, items, strict=True):
            alike = [position for position, content in enumerate(own) if counts[content.digest] > 1]
            for position, item in zip(alike, _read(samples.subset(torch.tensor(alike).long()), draw), strict=True):
                is_augmented |= item != first[position]
                digest = hashlib.sha256(own[position].digest + _content(item, ignored).digest).digest()
                own[position] = own[position]._replace(digest=digest)
        if not is_augmented:
            break
    return contents


def _uninformative_places(sets: Sequence[Sequence[Item]]) -> set[int]:
    """The places in an item that hold what all have, such as one graph, or a key, in which copies differ."""
    columns: dict[int, list[list[Part]]] = defaultdict(list)
    for items in sets:
        for place in range(min(map(len, items), default=0)):
            columns[place].append([item[place] for item in items])
    values = {place: {part for column in own for part in column} for place, own in columns.items()}
    kinds = {place: {part.kind for part in own} for place, own in values.items() if len(own) > 1}
    # Beside no more than a label, a key is itself the input, as a graph's node is.
    has_data = any(own & {Kind.PICTURE, Kind.MASK, Kind.DATA} for own in kinds.values())
    keys = {place for place, own in kinds.items() if has_data and own == {Kind.WORD} and _is_key(columns[place])}
    return keys | (values.keys() - kinds.keys() if sum(map(len, sets)) > PROBES else set())


def _is_key(columns: Sequence[Sequence[Part]]) -> bool:
    return all(len(set(column)) == len(column) for column in columns) and max(map(len, columns)) > PROBES


def _content(item: Item, ignored: set[int]) -> Content:
    """A picture's copy is one also under another label, mask or file name."""
    parts = [part for place, part in enumerate(item) if place not in ignored]
    pictures = [part for part in parts if part.kind is Kind.PICTURE]
    pictures = pictures or [part for part in parts if part.kind is Kind.MASK]
    inputs = pictures or [part for part in parts if part.kind is Kind.DATA] or parts[:1]
    return Content(_joined(pictures or parts), bool(pictures), _joined(inputs))


def _joined(parts: Sequence[Part]) -> bytes:
    return hashlib.sha256(b"".join(part.digest for part in parts)).digest()


def _read(samples: Samples, draw: int) -> list[Item]:
    if not isinstance(samples, DatasetSamples):
        return list(_rows(samples))
    probes = samples.indices[:PROBES].tolist()
    if all(_loaded(samples, index, draw) == _loaded(samples, index, draw) for index in probes):
        return [_loaded(samples, index, draw) for index in samples.indices.tolist()]
    # It augments with a generator of its own, which cannot be seeded.
    stored = (_stored(samples.dataset, index) for index in samples.indices.tolist())
    return [item or _loaded(samples, index, draw) for item, index in zip(stored, samples.indices.tolist(), strict=True)]


def _rows(samples: Samples) -> Iterator[Item]:
    for positions in torch.arange(len(samples)).split(ROWS_AT_ONCE) if len(samples) else ():
        raw = samples.raw()
        batch = raw.take(raw.indices[positions]) if isinstance(raw, ArraySamples) else raw.batch(positions)
        columns = [value for value in _values(batch) if np.shape(value)[:1] == (len(positions),)]
        yield from ([_part(value) for value in row] for row in zip(*columns, strict=True))


def _loaded(samples: DatasetSamples, index: int, draw: int) -> Item:
    """As the model gets it, since an item may be a mere key that a collate function looks up."""
    is_plain = type(_home(samples.dataset, index)[0]) in (TensorDataset, Tensor, list, tuple)
    if not is_plain or samples.collate is not default_collate:
        # Copies are then augmented alike.
        Streams(draw).seed_globals("copies")
    item = samples.dataset[index]
    if samples.collate is not default_collate:
        with suppress(Exception):  # some take no batch of one
            item = samples.collate([detached_item(item)])
    return [_part(value) for value in _values(item)]


def _stored(dataset: Any, index: int) -> Item | None:
    """The item's row in each of the dataset's arrays and lists. None if those hold no more than labels."""
    dataset, index = _home(dataset, index)
    item = list(map(_part, _stored_values(dataset, index)))
    return item if any(part.kind in (Kind.PICTURE, Kind.DATA) for part in item) else None


def source_of(dataset: Any) -> bytes | None:
    """The same for two datasets over the same arrays or files, whatever their transforms. None: it shows neither."""
    count, attributes = len(dataset), getattr(dataset, "__dict__", {}).values()
    rows = range(0, count, max(count // PROBES, 1)) if attributes else ()
    values = [value for row in rows for value in _stored_values(dataset, row)]
    if not any(_is_path(value, os.path.isfile) or _part(value).kind in (Kind.PICTURE, Kind.DATA) for value in values):
        # Names mean something only beside their folder, which any other text may help to choose.
        if not values or not any(_is_path(value, os.path.isdir) for value in attributes):
            return None
        values += [value for value in attributes if isinstance(value, str | os.PathLike)]
    return _joined([_part(value) for value in (np.asarray(count), *values)])


def _is_path(value: Any, exists: Callable[[Any], bool]) -> bool:
    return isinstance(value, str | os.PathLike) and exists(value)


def _stored_values(dataset: Any, index: int) -> list[Any]:
    tables = [getattr(value, "iloc", value) for value in vars(dataset).values() if _has_rows(value, len(dataset))]
    return [value for table in tables for value in _values(table[index])]


def _has_rows(value: Any, count: int) -> bool:
    shape = (len(value),) if isinstance(value, list | tuple) else getattr(value, "shape", ())
    return tuple(shape)[:1] == (count,)


def _home(dataset: Any, index: int) -> tuple[Any, int]:
    """The dataset beneath any Subsets and ConcatDatasets that holds this item, and its index there."""
    while isinstance(dataset, Subset | ConcatDataset):
        if isinstance(dataset, Subset):
            dataset, index = dataset.dataset, int(dataset.indices[index])
        else:
            part = bisect.bisect_right(dataset.cumulative_sizes, index)
            dataset, index = dataset.datasets[part], index - (dataset.cumulative_sizes[part - 1] if part else 0)
    return dataset, index


def _values(item: Any, depth: int = OBJECT_DEPTH) -> Iterator[Any]:
    """An item's tensors, pictures and numbers as arrays, and its other plain values."""
    for leaf in leaves_of(item):
        if isinstance(leaf, Tensor):
            dense = leaf.detach().cpu().to_dense()
            yield (dense.float() if dense.dtype == torch.bfloat16 else dense).numpy()
        elif isinstance(leaf, int | float) or hasattr(leaf, "__array__") or hasattr(leaf, "__array_interface__"):
            yield np.asarray(leaf)
        elif depth and hasattr(leaf, "__dict__") and not callable(leaf):
            yield from _values(vars(leaf), depth - 1)
        else:
            yield leaf


def _part(value: Any) -> Part:
    if not isinstance(value, np.ndarray | np.generic):
        kind = Kind.OTHER if not isinstance(value, str) else Kind.DATA if " " in value else Kind.WORD
        return Part(kind, hashlib.sha256(ascii(value).encode()).digest())
    content = ascii(value.tolist()).encode() if value.dtype.hasobject else value.tobytes()
    return Part(_kind_of(np.asarray(value)), hashlib.sha256(f"{value.shape}".encode() + content).digest())


def _kind_of(array: np.ndarray) -> Kind:
    if array.size <= 1:
        return Kind.WORD if array.dtype.kind in "iuU" else Kind.OTHER
    is_grid = array.dtype.kind in "uif" and sum(side > 1 for side in array.shape) > 1
    if not is_grid or (array == array.flat[0]).all():  # A blank one shows nobody.
        return Kind.DATA
    # A sample settles it for most pictures, without sorting all their pixels.
    has_few_values = all(len(np.unique(values)) <= MASK_VALUES for values in (array.flat[::17], array))
    return Kind.MASK if has_few_values else Kind.PICTURE
