"""Keeps the very tensors that a client trains on, where code of the user's may change them at each draw."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from fl_lightning.engine.data import batches
from fl_lightning.engine.data.records import Records
from fl_lightning.engine.data.samples import Samples
from fl_lightning.engine.data.structure import map_leaves

MOST_BYTES = 2**27
"""A round keeps so much, in equal shares for its clients. Past that, a client is scored on its first examples."""


@dataclass(eq=False)
class CapturedSamples(Samples):
    """Examples as the training step got them. A record that was augmented anew in each epoch is there as often."""

    examples: Any
    indices: Tensor
    all_records: Tensor
    all_people: Tensor | None

    is_transferred = True

    @property
    def records(self) -> Tensor:
        return self.all_records[self.indices]

    @property
    def patients(self) -> Tensor | None:
        return None if self.all_people is None else self.all_people[self.indices]

    def batch(self, positions: Tensor) -> Any:
        return batches.select(self.examples, self.indices[positions])

    def subset(self, positions: Tensor) -> Self:
        return replace(self, indices=self.indices[positions])


@dataclass
class Capture:
    """One client's batches in one turn, copied to the CPU.

    Args:
        most_bytes: What may be kept. The first example is kept in any case.
        parts: Each batch, beside the position in the client's data of each of its rows.
        has_rows: False once a batch has shown that it does not hold its examples in rows.
    """

    most_bytes: int
    parts: list[tuple[Any, Tensor]] = field(default_factory=list)
    has_rows: bool = True
    _bytes: int = 0

    def add(self, batch: Any, positions: Tensor) -> None:
        if not len(positions) or not self.has_rows or self._bytes > self.most_bytes:
            return
        tensors = batches.tensors_of(batch)
        self.has_rows = bool(tensors) and _are_dense(tensors) and _has_rows_for(batch, len(positions))
        if not self.has_rows:
            return
        rows, size = batches.size_of(batch), sum(tensor.nbytes for tensor in tensors)
        fitting = min(max((self.most_bytes - self._bytes) * rows // max(size, 1), not self.parts), rows)
        self._bytes += size
        if fitting:
            # A collate function may cut several patches from each record.
            owners = positions.repeat_interleave(rows // len(positions))
            kept = batch if fitting == rows else batches.select(batch, torch.arange(fitting))
            self.parts.append((map_leaves(kept, _copied), owners[:fitting]))

    def samples(self, source: Samples) -> CapturedSamples | None:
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
        return CapturedSamples(examples, distinct, positions, None if people is None else people[positions])


@dataclass(frozen=True, kw_only=True)
class CapturedRecords(Records):
    """DP-SGD batches records again one by one, and a random collate function or hook then draws again."""

    capture: Capture
    positions: Tensor

    def batch(self, positions: Sequence[int]) -> Any:
        batch = super().batch(positions)
        self.capture.add(batch, self.positions[list(positions)])
        return batch


def _are_dense(tensors: Sequence[Tensor]) -> bool:
    return all(tensor.layout is torch.strided and tensor.ndim for tensor in tensors if tensor.numel() != 1)


def _has_rows_for(batch: Any, records: int) -> bool:
    if not batches.inputs_of(batch).ndim or not batches.has_record_rows(batch):
        return False
    return batches.size_of(batch) % records == 0


def _copied(leaf: Any) -> Any:
    """A step may change its batch in place."""
    return leaf.detach().to("cpu", copy=True) if isinstance(leaf, Tensor) else leaf
