"""Keeps the very tensors that a client trains on, where code of the user's may change them at each draw."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from fl_lightning.engine.data import batches
from fl_lightning.engine.data.records import Records
from fl_lightning.engine.data.samples import Samples
from fl_lightning.engine.data.structure import map_leaves

MOST_BYTES = 2**27
"""A round keeps so much, in equal shares for its clients. Past that, inputs are matched to the first examples."""
MOST_ROWS = 50_000
"""Likewise for one client, since scoring compares each example with every other."""


@dataclass(eq=False)
class BatchSamples(Samples):
    """Examples kept as one batch, as the training step would get them."""

    examples: Any
    indices: Tensor

    @classmethod
    def of(cls, parts: list[Any]) -> Self:
        """Of batches that differ in shape, only the first is kept."""
        parts = parts if batches.can_concatenate(parts) else parts[:1]
        examples = batches.concatenate(parts) if parts else torch.zeros(0)
        return cls(examples, torch.arange(batches.size_of(examples)))

    def batch(self, positions: Tensor) -> Any:
        return batches.select(self.examples, self.indices[positions])

    def subset(self, positions: Tensor) -> Self:
        return replace(self, indices=self.indices[positions])


@dataclass(eq=False)
class CapturedSamples(BatchSamples):
    """Examples as the training step got them. A record that was augmented anew in each epoch is there as often."""

    all_records: Tensor
    all_people: Tensor | None

    is_transferred = True

    @property
    def records(self) -> Tensor:
        return self.all_records[self.indices]

    @property
    def patients(self) -> Tensor | None:
        return None if self.all_people is None else self.all_people[self.indices]


class Known(NamedTuple):
    """Examples that a client trained on, and whether they are all of them."""

    samples: Samples
    is_whole: bool


@dataclass
class KeptBatches:
    """Batches that were copied to the CPU.

    Args:
        most_bytes: What may be kept. The first example is kept in any case.
        parts: Each batch, beside the position in the client's data of each of its rows.
        offered: The positions of all rows, kept or not.
        has_rows: False once a batch has shown that it does not hold its examples in rows.
    """

    most_bytes: int
    parts: list[tuple[Any, Tensor]] = field(default_factory=list)
    offered: set[int] = field(default_factory=set)
    has_rows: bool = True
    has_overflowed: bool = False
    _bytes: int = 0
    _rows: int = 0

    def add(self, batch: Any, positions: Tensor) -> None:
        if not len(positions) or not self.has_rows:
            return
        tensors = batches.tensors_of(batch)
        self.has_rows = bool(tensors) and _are_dense(tensors) and _has_rows_for(batch, len(positions))
        if not self.has_rows:
            self.parts = []
            return
        rows, size = batches.size_of(batch), sum(tensor.nbytes for tensor in tensors)
        room = min((self.most_bytes - self._bytes) * rows // max(size, 1), MOST_ROWS - self._rows)
        fitting, owners = min(max(room, not self.parts), rows), _owners(rows, positions)
        self._bytes, self._rows = self._bytes + size, self._rows + rows
        self.has_overflowed |= fitting < rows
        self.offered.update(owners.tolist())
        if fitting:
            kept = batch if fitting == rows else batches.select(batch, torch.arange(fitting))
            self.parts.append((map_leaves(kept, _copied), owners[:fitting]))

    def extend(self, other: Self) -> None:
        self.parts, self.offered = self.parts + other.parts, self.offered | other.offered
        self.has_rows &= other.has_rows
        self.has_overflowed |= other.has_overflowed

    def known(self, source: Samples) -> Known | None:
        """Without exact repeats of a record. None where the batches cannot be joined, as those of ragged texts."""
        kept = [batch for batch, _ in self.parts]
        if not kept or not self.has_rows or not batches.can_concatenate(kept):
            return None
        examples, positions = batches.concatenate(kept), torch.cat([own for _, own in self.parts])
        inputs, people = batches.inputs_of(examples), source.people
        versions: dict[int, list[int]] = {}
        for row, position in enumerate(positions.tolist()):
            earlier = versions.setdefault(position, [])
            if not any(torch.equal(inputs[row], inputs[other]) for other in earlier):
                earlier.append(row)
        distinct = torch.tensor([row for position in sorted(versions) for row in versions[position]])
        # Later epochs that did not fit are no loss where each record has but one version.
        is_whole = len(versions) == len(self.offered) and (not self.has_overflowed or len(distinct) == len(versions))
        samples = CapturedSamples(examples, distinct, positions, None if people is None else people[positions])
        return Known(samples, is_whole)


class Capture:
    """What one client trained on in one turn.

    Args:
        most_bytes: What may be kept of its batches, and as much of what its first layer got.
        of_stored_rows: Whether the batches are known to be the stored rows, and need no keeping.

    Attributes:
        batches: As the training step got them.
        first_layer: The same, with what the first layer got, flattened, in the main input's place.
        step_changes_inputs: Whether those two ever differed.
        labels: Those of each record, also past `most_bytes`. None: a batch had none that could be classes.
        lookups: For each embedding, the rows that were looked up. None: not every step was seen.
        stand_in: All the round's records, for batches that cannot be joined, where the client's data are not those.
        has_gaps: Whether some of the turn's batches came before the capture began.
    """

    def __init__(self, most_bytes: int, *, of_stored_rows: bool = False) -> None:
        self.most_bytes, self.of_stored_rows = most_bytes, of_stored_rows
        self.batches, self.first_layer = KeptBatches(most_bytes), KeptBatches(most_bytes)
        self.drawn: set[int] = set()
        self.labels: list[Tensor] | None = None if of_stored_rows else []
        self.lookups: dict[str, Tensor] | None = None
        self.stand_in: Samples | None = None
        self.step_changes_inputs = self.has_gaps = False
        self._label_bytes = 0

    def add(self, batch: Any, positions: Tensor) -> None:
        if len(positions) and not self.of_stored_rows:
            self.batches.add(batch, positions)
            self._add_labels(batches.labels_of(batch), positions)
        self.drawn.update(positions.tolist())

    def _add_labels(self, labels: Tensor | None, positions: Tensor) -> None:
        """Rows of several labels count against the memory, since they may be a text's next words."""
        if self.labels is None or labels is None or labels.ndim not in (1, 2) or not _are_dense([labels]):
            self.labels = None
            return
        owners = _owners(len(labels), positions).tolist()
        self._label_bytes += labels.nbytes * (labels.ndim == 2)
        if len(owners) < len(labels) or self._label_bytes > self.most_bytes:
            self.labels = None
        elif new := [row for row, owner in enumerate(owners) if owner not in self.drawn]:
            self.labels.append(_copied(labels)[new])

    def look_up(self, embedding: str, rows: Tensor) -> None:
        if self.lookups is not None:
            new = rows.detach().flatten().cpu().long()
            self.lookups[embedding] = torch.cat([self.lookups.get(embedding, new[:0]), new]).unique()

    def close(self) -> None:
        """Frees what only repeats the batches."""
        if not self.step_changes_inputs:
            self.first_layer.parts = []

    def extend(self, other: Self) -> None:
        """Adds what another process of the same client kept."""
        self.batches.extend(other.batches)
        self.first_layer.extend(other.first_layer)
        self.drawn |= other.drawn
        self.step_changes_inputs |= other.step_changes_inputs
        self.labels = None if self.labels is None or other.labels is None else self.labels + other.labels
        self.lookups = None if other.lookups is None else self.lookups
        for embedding, rows in (other.lookups or {}).items():
            self.look_up(embedding, rows)


@dataclass
class Truth:
    """What a client trained on in a round, as far as that is known.

    Args:
        source: Its data.
        used: The positions that it drew; None for all.
        capture: What was kept of its turn.
    """

    source: Samples
    used: Sequence[int] | None
    capture: Capture

    @cached_property
    def examples(self) -> Known:
        """As the training step got them, or else as they are stored."""
        capture, source = self.capture, self.source
        if (known := capture.batches.known(source)) is None:
            stored = source if self.used is None else source.subset(torch.tensor(self.used, dtype=torch.long))
            known = Known(stored, len(stored) >= len(capture.drawn))
            if capture.stand_in:
                known = Known(capture.stand_in.head(MOST_ROWS), len(capture.stand_in) <= MOST_ROWS)
        return Known(known.samples, known.is_whole and not capture.has_gaps)

    @cached_property
    def at_first_layer(self) -> Known | None:
        """With what the first layer got, flattened, for their inputs. None: that is no other, or was not seen."""
        known = self.capture.first_layer.known(self.source) if self.capture.step_changes_inputs else None
        return known and Known(known.samples, known.is_whole and self.saw_first_layer and not self.capture.has_gaps)

    @property
    def saw_first_layer(self) -> bool:
        """Whether each record was seen to reach it."""
        kept, expected = self.capture.first_layer, self.capture.batches.offered or self.capture.drawn
        return kept.has_rows and bool(kept.offered) and kept.offered >= expected

    @property
    def labels(self) -> list[Tensor] | None:
        """Those of all the round's examples, batch by batch, if they were kept."""
        return None if self.capture.has_gaps else self.capture.labels or None

    @property
    def lookups(self) -> dict[str, Tensor]:
        """For each embedding that was watched through the whole round, the rows that were looked up."""
        return {} if self.capture.has_gaps else self.capture.lookups or {}


@dataclass(frozen=True, kw_only=True)
class CapturedRecords(Records):
    """DP-SGD batches records again one by one, and a random collate function, hook or step then draws again."""

    capture: Capture
    positions: Tensor
    expect: Callable[[Any, Tensor], None]

    def batch(self, positions: Sequence[int]) -> Any:
        batch, own = super().batch(positions), self.positions[list(positions)]
        if not self.in_rows:
            self.capture.batches.add(batch, own)
        self.expect(batch, own)
        return batch

    def unscaled_batch(self, positions: Sequence[int]) -> Any:
        return self.batch(positions)


def _owners(rows: int, positions: Tensor) -> Tensor:
    """A collate function may cut several patches from each record, or leave some records out."""
    return positions.repeat_interleave(max(rows // len(positions), 1))[:rows]


def _are_dense(tensors: Sequence[Tensor]) -> bool:
    return all(tensor.layout is torch.strided and tensor.ndim for tensor in tensors if tensor.numel() != 1)


def _has_rows_for(batch: Any, records: int) -> bool:
    if not batches.inputs_of(batch).ndim or not batches.has_record_rows(batch):
        return False
    rows, *others = batches.inputs_of(batch).shape
    may_be_time = others[:1] == [records] and ((labels := batches.labels_of(batch)) is None or labels.ndim == 2)
    return rows % records == 0 or (rows < records and not may_be_time)


def _copied(leaf: Any) -> Any:
    """A step may change its batch in place."""
    return leaf.detach().to("cpu", copy=True) if isinstance(leaf, Tensor) else leaf
