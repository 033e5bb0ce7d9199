"""Draws a round's cohort, and a client's batches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from fl_lightning.engine.api.streams import Streams
from fl_lightning.engine.options import LocalWork


@dataclass(frozen=True)
class Cohorts:
    """How each round's clients are drawn.

    Args:
        clients: How many there are.
        size: How many are chosen in a round: exactly, or on average under Poisson sampling.
        poisson: Whether each is chosen independently.
        dropout: The chance that a chosen client sends nothing.
    """

    clients: int
    size: int
    poisson: bool = False
    dropout: float = 0.0

    @property
    def rate(self) -> float:
        """The chance that a client is chosen."""
        return self.size / self.clients

    @property
    def expected_senders(self) -> float:
        """The mean number of updates in a round."""
        return self.size * (1 - self.dropout)

    def dropped(self, streams: Streams, cohort: Sequence[int]) -> set[int]:
        """The chosen clients that send nothing. Anyone may see who they are, so no guarantee gets credit for it."""
        if not self.dropout:
            return set()
        return {client for client in cohort if float(streams.shared("dropout", client).uniform(1)) < self.dropout}

    def draw(self, streams: Streams) -> list[int]:
        """The clients that are chosen for the streams' round."""
        stream = streams.private("cohort")
        if self.poisson:
            return (stream.uniform(self.clients) < self.rate).nonzero().flatten().tolist()
        return sorted(stream.permutation(self.clients)[: self.size].tolist())

    def appearances(self, streams: Streams, rounds: int) -> list[int]:
        """The most rounds that each client can be in. Seeded cohorts are known in advance."""
        if streams.secure or self.size == self.clients:
            return [rounds] * self.clients
        counts = [0] * self.clients
        for number in range(1, rounds + 1):
            for client in self.draw(Streams(streams.seed, number)):
                counts[client] += 1
        return counts


@dataclass(frozen=True)
class Batching:
    """How one client's records are drawn in one round. An accountant may rely on this and nothing else."""

    records: int
    batch_size: int
    """The nominal examples in an optimizer step: public, unlike the number really drawn."""
    steps: int
    passes: float
    """The epochs that a round begins; a fraction where several rounds make an epoch."""
    poisson: bool = False
    uses_per_pass: int | None = 1
    """The most that one record counts in an epoch of ordinary batches. None: there is no such bound."""

    @classmethod
    def of(cls, records: int, work: LocalWork, *, poisson: bool) -> Self:
        per_epoch = math.ceil(records / work.batch_size)
        steps = work.steps or work.epochs * per_epoch
        return cls(records, min(work.batch_size, records), steps, math.ceil(steps / per_epoch), poisson)

    @property
    def rate(self) -> float:
        return self.batch_size / self.records

    def draw(self, streams: Streams, client: int) -> list[list[Tensor]]:
        """The positions in each batch of each epoch. A Poisson batch may be empty."""
        per_epoch = math.ceil(self.records / self.batch_size)
        stream = streams.private("batches", client) if self.poisson else streams.shared("batches", client)
        epochs = []
        for epoch in range(int(self.passes)):
            count = min(per_epoch, self.steps - epoch * per_epoch)
            if self.poisson:
                epochs.append([torch.where(stream.uniform(self.records) < self.rate)[0] for _ in range(count)])
            else:
                epochs.append(list(stream.permutation(self.records).split(self.batch_size)[:count]))
        return epochs
