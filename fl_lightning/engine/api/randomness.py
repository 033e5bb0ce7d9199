"""Sources of random tensors: a repeatable one for experiments, and a cryptographic one for secrets."""

import math
import secrets

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor

KEY_BYTES = 32
GRID_BITS = 12
"""A secretly noised value is a multiple of a power of two that is about 2^-12 of the noise's deviation."""
BLOCK = 2**16
"""Values are made so many at a time, which keeps their float64 intermediates in a CPU's cache."""
GPU_BLOCK = 2**22
ZEROS = memoryview(bytes(8 * BLOCK))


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

    def words(self, count: int) -> Tensor:
        """int64 values with all their bits random, on the CPU."""
        return torch.from_numpy(self.numpy.integers(-(2**63), 2**63, count))

    def normal_like(self, like: Tensor) -> Tensor:
        """Standard normal values of a tensor's shape, dtype and device. To hide values, use `add_noise`."""
        if like.is_cuda:
            generator = torch.Generator(like.device).manual_seed(int(self.numpy.integers(2**63)))
            return torch.randn(like.shape, generator=generator, device=like.device, dtype=like.dtype)
        if like.dtype == torch.float64:
            return torch.from_numpy(self.numpy.standard_normal(tuple(like.shape))).to(like)
        return torch.from_numpy(self.numpy.standard_normal(tuple(like.shape), dtype=np.float32)).to(like)

    def add_noise(self, values: Tensor, deviation: float) -> Tensor:
        """The Gaussian mechanism: a new tensor, with noise of this standard deviation on each value."""
        return self.normal_like(values).mul_(deviation).add_(values)

    def permutation(self, count: int) -> Tensor:
        """The numbers below `count` in a random order."""
        return torch.from_numpy(self.numpy.permutation(count))

    def permutations(self, rows: int, count: int) -> Tensor:
        """So many independent permutations, one a row."""
        return torch.from_numpy(self.numpy.permuted(np.tile(np.arange(count), (rows, 1)), axis=1))


class SecretStream(Stream):
    """Draws every value from AES-256 in counter mode.

    Args:
        key: 32 bytes. By default the operating system gives a new one, which is kept nowhere.
    """

    def __init__(self, key: bytes | None = None) -> None:
        self._cipher = Cipher(algorithms.AES(key or secrets.token_bytes(KEY_BYTES)), modes.CTR(bytes(16))).encryptor()

    def words(self, count: int) -> Tensor:
        # The cipher asks for room for one more of its blocks than it writes.
        words = np.empty(count + 2, dtype=np.int64)
        for start in range(0, count, BLOCK):
            self._cipher.update_into(ZEROS[: 8 * (count - start)], words[start:].view(np.uint8).data)
        return torch.from_numpy(words[:count])

    def uniform(self, count: int) -> Tensor:
        # Midpoints of 2^52 cells: never 0 or 1, whose logarithms and quantiles are infinite.
        return self.words(count).bitwise_and_(2**52 - 1).double().add_(0.5).mul_(2.0**-52)

    def normal_like(self, like: Tensor) -> Tensor:
        drawn = _empty_vector(like)
        for part in _blocks(drawn):
            part.copy_(self._plus_normal(part.new_zeros(len(part), dtype=torch.float64), 1.0))
        return drawn.view(like.shape).to(like.device)

    def add_noise(self, values: Tensor, deviation: float) -> Tensor:
        """Adds in float64, and rounds the sum to a grid that depends on the deviation alone.

        Which floats a plain sum can be depends on the value under the noise, and that can give it away (Mironov 2012;
        Haney et al. 2022). A cell of the grid is some 2^40 times wider than the gaps among float64 draws, so what
        comes out is the real-valued mechanism, rounded.
        """
        if not deviation:
            return values.clone()
        step, noisy = 2.0 ** (math.floor(math.log2(deviation)) - GRID_BITS), _empty_vector(values)
        for part, exact in zip(_blocks(noisy), _blocks(values.detach().flatten().to(noisy.device)), strict=True):
            in_steps = self._plus_normal(exact.to(torch.float64, copy=True).mul_(1 / step), deviation / step)
            part.copy_(in_steps.round_().mul_(step))
        return noisy.view(values.shape).to(values.device)

    def permutation(self, count: int) -> Tensor:
        return self.permutations(1, count)[0]

    def permutations(self, rows: int, count: int) -> Tensor:
        return torch.from_numpy(self.words(rows * count).view(rows, count).numpy().argsort(axis=1))

    def _plus_normal(self, values: Tensor, deviation: float) -> Tensor:
        paired = torch.nn.functional.pad(values, (0, 1)) if len(values) % 2 else values
        return add_normal(paired, deviation, self.words(len(paired)).to(values.device))[: len(values)]


def add_normal(values: Tensor, deviation: float, words: Tensor) -> Tensor:
    """Adds normal noise to an even number of float64 values in place, made from as many int64 words by Box and Muller.

    The tails reach 9.4 deviations.
    """
    radius, angle = words.double().view(2, len(words) // 2)
    uniform = radius.abs_().add_(0.5).mul_(2.0**-63)
    radius = uniform.log_().mul_(-2 * deviation**2).sqrt_()
    angle.mul_(math.pi * 2.0**-63)
    first, second = values.view(2, len(words) // 2)
    first.addcmul_(radius, angle.cos())
    second.addcmul_(radius, angle.sin_())
    return values


def _blocks(vector: Tensor) -> tuple[Tensor, ...]:
    return vector.split(GPU_BLOCK if vector.is_cuda else BLOCK)


def _empty_vector(like: Tensor) -> Tensor:
    """Room for as many values: on the CPU, unless they are on CUDA. Other accelerators may have no float64."""
    if like.is_cuda or not like.numel():
        return like.new_empty(like.numel())
    # numpy asks for huge pages, which makes the first write to a large vector several times faster.
    return torch.from_numpy(np.empty(like.nbytes, dtype=np.uint8)).view(like.dtype)
