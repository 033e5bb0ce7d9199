"""Which clients share a stack, and which thread takes a stack's next step."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

import torch

from fl_lightning.engine.api.setup import Setup
from fl_lightning.engine.data.sampling import Batching

STACK_LIMITS = {"cpu": (100, 10), "cuda": (4096, 16)}
"""The most examples in a step, and clients in a stack. On a CPU a stack must stay in the cache."""
SMALL_BATCH, SMALL_BATCH_LIMITS = 10, (170, 17)
"""With batches this small, the fixed costs of a step matter more than the cache."""
MOST_VALUES = 2**26
MOST_ACTIVATIONS = 2**28
"""In one stack's step. A language model's logits, or a volume's features, soon fill the memory."""
CACHED_VALUES = 2**16
"""More clients than the limit share a stack where all their weights are no more than these."""
CACHED_ACTIVATIONS = 2**20
"""Or where their activations are no more than these, as long as that leaves the threads `FEWEST_STACKS` to share."""
FEWEST_STACKS = 3
STACKS_PER_THREAD = 3


@dataclass
class StackSizes:
    """How a cohort is cut into stacks.

    Args:
        clients: So many may always share a stack.
        most_clients: So many may where the cohort still fills a few stacks.
        threads: They take the steps.
        at_once: The most stacks in progress.
    """

    clients: int
    most_clients: int
    threads: int
    at_once: int

    @classmethod
    def of(cls, setup: Setup, device: torch.device) -> Self:
        threads = torch.get_num_threads() if device.type == "cpu" else 1
        batch_size = max(batching.batch_size for batching in setup.batchings)
        examples, clients = STACK_LIMITS.get(device.type, STACK_LIMITS["cpu"])
        if device.type == "cpu" and batch_size <= SMALL_BATCH:
            examples, clients = SMALL_BATCH_LIMITS
        clients = max(clients, CACHED_VALUES // setup.layout.size)
        most = max(min(clients, MOST_VALUES // setup.layout.size), 1)
        at_once = 1 if threads == 1 else STACKS_PER_THREAD * threads
        return cls(min(max(examples // batch_size, 1), most), most, threads, at_once)

    def limit_clients(self, most: int) -> None:
        self.clients, self.most_clients = min(self.clients, most), min(self.most_clients, most)

    def limit_activations(self, of_a_client: int) -> None:
        self.limit_clients(max(MOST_ACTIVATIONS // of_a_client, 1))
        self.limit_clients(max(CACHED_ACTIVATIONS // of_a_client, self.clients))

    def groups(self, cohort: Sequence[int], batchings: Sequence[Batching]) -> list[list[int]]:
        """Clients of like size share a stack."""
        ordered = sorted(cohort, key=lambda client: -batchings[client].records)
        small_stacks, large_stacks = (math.ceil(len(ordered) / size) for size in (self.clients, self.most_clients))
        count = max(large_stacks, min(small_stacks, FEWEST_STACKS))
        return [ordered[len(ordered) * part // count : len(ordered) * (part + 1) // count] for part in range(count)]


def take_steps(stacks: Iterable[Iterator[bool]], threads: int) -> None:
    """Each thread takes whole steps of whichever stack is waiting, which keeps every core busy to the end of a round.

    Threads that would have no stack help the others, as a large model with few clients needs.
    """
    waiting = deque(stacks)
    workers = min(threads, len(waiting))
    if workers <= 1:
        _work(waiting)
        return
    try:
        with ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(threads // workers,)) as pool:
            for worker in [pool.submit(_work, waiting) for _ in range(workers)]:
                worker.result()
    finally:
        torch.set_num_threads(threads)


def _work(waiting: deque[Iterator[bool]]) -> None:
    while True:
        try:
            stack = waiting.popleft()
        except IndexError:
            return
        with torch.enable_grad():
            if next(stack, False):
                waiting.append(stack)
