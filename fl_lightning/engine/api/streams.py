"""Random streams keyed by (seed, round, client, purpose), so that no draw depends on another."""

import hashlib
import os
import random
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor


class Stream:
    """A repeatable source of random tensors.

    Args:
        seed: Of any size.
    """

    def __init__(self, seed: int) -> None:
        # torch's CPU generator keeps 32 bits of a seed: too few to keep a long run's streams apart.
        self.numpy = np.random.default_rng(seed)

    def uniform(self, count: int) -> Tensor:
        """float64 values in [0, 1), on the CPU."""
        return torch.from_numpy(self.numpy.random(count))

    def normal_like(self, like: Tensor) -> Tensor:
        """Standard normal values of a tensor's shape, dtype and device."""
        if like.is_cuda:
            generator = torch.Generator(like.device).manual_seed(int(self.numpy.integers(2**63)))
            return torch.randn(like.shape, generator=generator, device=like.device, dtype=like.dtype)
        if like.dtype == torch.float64:
            return torch.from_numpy(self.numpy.standard_normal(tuple(like.shape))).to(like)
        return torch.from_numpy(self.numpy.standard_normal(tuple(like.shape), dtype=np.float32)).to(like)

    def permutation(self, count: int) -> Tensor:
        """The numbers below `count` in a random order."""
        return torch.from_numpy(self.numpy.permutation(count))


class SystemStream(Stream):
    """Draws every value from the operating system's cryptographic generator."""

    def __init__(self) -> None:
        pass

    def uniform(self, count: int) -> Tensor:
        # Midpoints of 2^52 cells: never 0 or 1, whose normal quantiles are infinite.
        cells = np.frombuffer(os.urandom(8 * count), dtype=np.uint64) >> np.uint64(12)
        return torch.from_numpy((cells + 0.5) * 2.0**-52)

    def normal_like(self, like: Tensor) -> Tensor:
        return torch.special.ndtri(self.uniform(like.numel())).view(like.shape).to(like)

    def permutation(self, count: int) -> Tensor:
        return self.uniform(count).argsort()


@dataclass(frozen=True)
class Streams:
    """The random streams of one round.

    Args:
        seed: The run's seed.
        round: The round's number; 0 before training.
        key: A replay has one of its own, and so fresh noise.
        secure: Whether the private streams come from the operating system.
    """

    seed: int
    round: int = 0
    key: str = ""
    secure: bool = False

    def shared(self, purpose: str, client: int | None = None) -> Stream:
        """A stream that every process, and every replay of the round, can reproduce."""
        return Stream(self._seed(purpose, client))

    def private(self, purpose: str, client: int | None = None) -> Stream:
        """A stream that a privacy guarantee rests on: DP noise and Poisson draws."""
        return SystemStream() if self.secure else Stream(self._seed(purpose, client, self.key))

    def seed_globals(self, purpose: str, client: int | None = None, device: torch.device | None = None) -> None:
        """Seeds the generators that users' code draws from: initialization, dropout, augmentation."""
        _seed_globals(self._seed(purpose, client) % 2**32, device)

    def seed_private_globals(self, purpose: str, client: int | None = None, device: torch.device | None = None) -> None:
        """As `seed_globals`, for code that a guarantee rests on. With `secure`, the operating system gives the seed."""
        _seed_globals(secrets.randbits(32) if self.secure else self._seed(purpose, client) % 2**32, device)

    def _seed(self, *parts: object) -> int:
        text = repr((self.seed, self.round, *parts))
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=16).digest())


@contextmanager
def isolated_globals() -> Iterator[None]:
    """Afterwards the global generators are as they were, those of the GPUs too."""
    device = _accelerator_in_use()
    on_cuda = device is not None and device.type == "cuda"
    with isolate_rng(include_cuda=on_cuda), ExitStack() as restoring:
        if device is not None and not on_cuda:
            backend = torch.get_device_module(device)
            restoring.callback(backend.set_rng_state, backend.get_rng_state())
        yield


@contextmanager
def unseeded_globals() -> Iterator[None]:
    """Inside, the global generators follow no seed that anyone knows. Afterwards they are as they were."""
    with isolated_globals():
        _seed_globals(secrets.randbits(32), _accelerator_in_use())
        yield


def _accelerator_in_use() -> torch.device | None:
    """CUDA counts once it has started: to read its generators would start it."""
    device = torch.accelerator.current_accelerator()
    if device is None:
        return None
    backend = torch.get_device_module(device)
    return device if getattr(backend, "is_initialized", backend.is_available)() else None


def _seed_globals(seed: int, device: torch.device | None) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
