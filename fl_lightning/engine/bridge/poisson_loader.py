"""Poisson batches for a stock Trainer."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch.utils.data import DataLoader

from fl_lightning.engine.api.streams import Stream, SystemStream
from fl_lightning.engine.data.loaders import samples_of
from fl_lightning.errors import UserError


class PoissonLoader:
    """Yields batches that hold each record independently, at the rate batch size over data set size.

    Under DDP each process draws from its own part of the records, at the rate that keeps its mean batch size. It is
    no `DataLoader`, so Lightning leaves its sampling alone.
    """

    def __init__(self, loader: DataLoader) -> None:
        if not isinstance(loader, DataLoader) or loader.batch_size is None:
            raise UserError("Poisson batches need a DataLoader with a batch_size")
        self.loader, self.samples, self.dataset = loader, samples_of(loader), loader.dataset
        self.stream: Callable[[], Stream] = SystemStream
        self.empty: deque[bool] = deque()
        """For each batch handed out and not yet used, whether it is a placeholder for an empty draw."""

    @property
    def batch_size(self) -> int:
        """The mean size over all the processes."""
        return min((self.loader.batch_size or 1) * _world()[1], len(self.samples))

    def __len__(self) -> int:
        return math.ceil(len(self.samples) / self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        (rank, count), stream, rate = _world(), self.stream(), self.batch_size / len(self.samples)
        mine = self.samples.indices[rank::count]
        draws = [mine[stream.uniform(len(mine)) < rate].tolist() for _ in range(len(self))]
        # Most training steps fail on an empty batch, and every process must take every step.
        batches = DataLoader(
            self.dataset,
            batch_sampler=[draw or self.samples.indices[:1].tolist() for draw in draws],
            collate_fn=self.loader.collate_fn,
            num_workers=self.loader.num_workers,
            pin_memory=self.loader.pin_memory,
            worker_init_fn=self.loader.worker_init_fn,
        )
        self.empty.clear()
        for draw, batch in zip(draws, batches, strict=True):
            self.empty.append(not draw)
            yield batch


def _world() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
