"""Sources of random tensors: a repeatable one for experiments, and a cryptographic one for secrets."""

import math
import secrets

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor

from fl_lightning.engine.acceleration import fast_engine

KEY_BYTES = 32
GRID_BITS = 12
"""A secretly noised value is a multiple of a power of two that is about 2^-12 of the noise's deviation."""
BLOCK = 2**17
"""Values are made so many at a time, which keeps their float64 intermediates in a CPU's cache."""
GPU_BLOCK = 2**22
SPARE_WORDS = 2
"""The cipher asks for room for one more of its blocks than it writes."""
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
        return self._refilled(_room_for_words(count))

    def uniform(self, count: int) -> Tensor:
        # Midpoints of 2^52 cells: never 0 or 1, whose logarithms and quantiles are infinite.
        return self.words(count).bitwise_and_(2**52 - 1).double().add_(0.5).mul_(2.0**-52)

    def normal_like(self, like: Tensor) -> Tensor:
        return self._noisy(like.new_zeros(()).expand_as(like), 1.0, step=None)

    def add_noise(self, values: Tensor, deviation: float) -> Tensor:
        """Adds in float64, and rounds the sum to a grid that depends on the deviation alone.

        Which floats a plain sum can be depends on the value under the noise, and that can give it away (Mironov 2012;
        Haney et al. 2022). A cell of the grid is some 2^40 times wider than the gaps among float64 draws, so what
        comes out is the real-valued mechanism, rounded.
        """
        if not deviation:
            return values.clone()
        return self._noisy(values, deviation, step=2.0 ** (math.floor(math.log2(deviation)) - GRID_BITS))

    def permutation(self, count: int) -> Tensor:
        return self.permutations(1, count)[0]

    def permutations(self, rows: int, count: int) -> Tensor:
        return torch.from_numpy(self.words(rows * count).view(rows, count).numpy().argsort(axis=1))

    def _noisy(self, values: Tensor, deviation: float, step: float | None) -> Tensor:
        noisy = _empty_vector(values)
        size = min(GPU_BLOCK if noisy.is_cuda else BLOCK, len(noisy) // 2 * 2 + 2)
        vector, engine = values.detach().flatten().to(noisy.device), fast_engine()
        # Every block reuses this memory. To allocate it anew would take a fifth of the time.
        room, blocks = _room_for_words(size), zip(noisy.split(size), vector.split(size), strict=True)
        if step is not None and engine is not None and engine.noise.fits(vector):
            for part, exact in blocks:
                engine.noise.add_rounded(exact, self._refilled(room), deviation, step, part)
        else:
            sums, polar, spare = noisy.new_zeros(3, size, dtype=torch.float64)
            for part, exact in blocks:
                sums[: len(part)] = exact
                add_normal(sums, deviation, polar.copy_(self._refilled(room)), spare)
                if step is not None:
                    sums.mul_(1 / step).round_().mul_(step)
                part.copy_(sums[: len(part)])
        return noisy.view(values.shape).to(values.device)

    def _refilled(self, room: np.ndarray) -> Tensor:
        count = len(room) - SPARE_WORDS
        for start in range(0, count, BLOCK):
            self._cipher.update_into(ZEROS[: 8 * (count - start)], room[start:].view(np.uint8).data)
        return torch.from_numpy(room[:count])


def add_normal(values: Tensor, deviation: float, words: Tensor, spare: Tensor) -> None:
    """Adds normal noise by the method of Box and Muller. Its tails reach 9.4 deviations.

    The vectors are float64, of one even length, and all are overwritten. `words` are uniform between -2^63 and 2^63.
    """
    (first, second), (radius, angle) = values.view(2, -1), words.view(2, -1)
    uniform = radius.abs_().add_(0.5).mul_(2.0**-63)
    radius = uniform.log_().mul_(-2).sqrt_()
    angle.mul_(math.pi * 2.0**-63)
    first.addcmul_(radius, torch.cos(angle, out=spare[: len(angle)]), value=deviation)
    second.addcmul_(radius, angle.sin_(), value=deviation)


def _room_for_words(count: int) -> np.ndarray:
    return np.empty(count + SPARE_WORDS, dtype=np.int64)


def _empty_vector(like: Tensor) -> Tensor:
    """Room for as many values: on the CPU, unless they are on CUDA. Other accelerators may have no float64."""
    if like.is_cuda or not like.numel():
        return like.new_empty(like.numel())
    # numpy asks for huge pages, which makes the first write to a large vector several times faster.
    return torch.from_numpy(np.empty(like.nbytes, dtype=np.uint8)).view(like.dtype)
