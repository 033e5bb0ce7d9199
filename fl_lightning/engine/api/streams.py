"""Random streams keyed by (seed, round, client, purpose), so that no draw depends on another."""

import hashlib
import os
import random
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


class Stream:
    """A repeatable source of random tensors."""

    def __init__(self, seed: int) -> None:
        # torch's CPU generator keeps 32 bits of a seed: too few to keep a long run's streams apart.
        self.numpy = np.random.default_rng(seed)

    def uniform(self, count: int) -> Tensor:
        """float64 values in [0, 1), on the CPU."""
        return torch.from_numpy(self.numpy.random(count))

    def normal_like(self, like: Tensor) -> Tensor:
        if like.is_cuda:
            generator = torch.Generator(like.device).manual_seed(int(self.numpy.integers(2**63)))
            return torch.randn(like.shape, generator=generator, device=like.device, dtype=like.dtype)
        if like.dtype == torch.float64:
            return torch.from_numpy(self.numpy.standard_normal(tuple(like.shape))).to(like)
        return torch.from_numpy(self.numpy.standard_normal(tuple(like.shape), dtype=np.float32)).to(like)

    def permutation(self, count: int) -> Tensor:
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
    """The streams of one round. A replay has a `key` of its own, and so fresh noise."""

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
        seed = self._seed(purpose, client) % 2**32
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if device is not None and device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)

    def _seed(self, *parts: object) -> int:
        text = repr((self.seed, self.round, *parts))
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=16).digest())
