"""The collectives of a round. With one process each of them is the identity."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import Trainer
from torch import Tensor

from fl_lightning.errors import DivergedError, UserError

T = TypeVar("T")


class Processes:
    def __init__(self, launcher: Fabric | Trainer | None = None) -> None:
        self.rank = launcher.global_rank if launcher is not None else 0
        self.count = launcher.world_size if launcher is not None else 1

    def gather(self, value: T) -> list[T]:
        """Every process's value, in order of rank."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value)
        return values

    def from_first(self, value: T) -> T:
        if self.count == 1:
            return value
        box = [value]
        dist.broadcast_object_list(box, src=0)
        return box[0]

    def add_up(self, tensor: Tensor) -> None:
        if self.count > 1:
            dist.all_reduce(tensor)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Raises one process's refusal or divergence in all of them, so that none is left waiting in a collective."""
        failure: Exception | None = None
        try:
            yield
        except (DivergedError, UserError) as error:
            if self.count == 1:
                raise
            failure = error
        if failures := [error for error in self.gather(failure) if error is not None]:
            raise failures[0]

    def my_part(self, groups: Sequence[T], costs: Sequence[float]) -> list[T]:
        """Deals the costliest group to the least busy process, until none is left."""
        loads, mine = [0.0] * self.count, []
        for index in sorted(range(len(groups)), key=lambda index: -costs[index]):
            rank = loads.index(min(loads))
            loads[rank] += costs[index]
            if rank == self.rank:
                mine.append(index)
        return [groups[index] for index in sorted(mine)]


def on_cpu(value: T) -> T:
    """Unpickling a GPU tensor would open a context on its sender's device."""
    return move_data_to_device(value, "cpu")
