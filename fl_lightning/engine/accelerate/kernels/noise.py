"""Secret noise by the compiled CPU kernel. See `noise_kernel.c`."""

from ctypes import c_double, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from fl_lightning.engine.accelerate.kernels.loading import compiled, suits_a_kernel


def fits(values: Tensor) -> bool:
    return suits_a_kernel(values) and values.is_contiguous() and compiled("noise") is not None


def standard_normals(words: Tensor) -> Tensor:
    """float64 values in the memory of an even number of random int64 words."""
    kernel: Any = compiled("noise")
    kernel.standard_normals(c_int64(len(words) // 2), *map(_address, words.chunk(2)))
    return words.view(torch.float64)


def add_rounded(values: Tensor, words: Tensor, deviation: float, step: float, noisy: Tensor) -> None:
    """Fills `noisy` with the values plus noise, as multiples of `step`. It takes a word for each value at least."""
    kernel: Any = compiled("noise")
    arrays = map(_address, (values, standard_normals(words)))
    kernel.add_and_round(c_int64(len(values)), *arrays, c_double(deviation), c_double(step), _address(noisy))


def _address(vector: Tensor) -> c_void_p:
    return c_void_p(vector.data_ptr())
