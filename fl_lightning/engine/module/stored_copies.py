"""Copies of large frozen weights that take no memory: their values lie in a file, and a digest says when to look."""

import mmap
import secrets
import tempfile
from collections.abc import Sequence

import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor, nn

FEWEST_BYTES = 2**20
"""A smaller tensor is copied in memory."""
ALIGNMENT = 64
DIGESTED_AT_ONCE = 2**30
KEY = secrets.token_bytes(16)


def is_worth_storing(tensor: Tensor | None) -> bool:
    if tensor is None or type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return False
    return tensor.is_cpu and tensor.is_floating_point() and tensor.nbytes >= FEWEST_BYTES


def stored_copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Mapped from a temporary file without a name, so the system reads them only if somebody does."""
    if not tensors:
        return []
    starts = []
    try:
        with tempfile.TemporaryFile() as file:
            for tensor in tensors:
                starts.append(file.tell())
                file.write(_bytes_of(tensor))
                file.write(bytes(-tensor.nbytes % ALIGNMENT))
            file.flush()
            mapped = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
    except OSError:  # A disk that is full is no reason to stop a run that fits in memory.
        return [tensor.detach().clone() for tensor in tensors]
    return [_like(tensor, mapped[start : start + tensor.nbytes]) for tensor, start in zip(tensors, starts, strict=True)]


def digest_of(tensor: Tensor) -> tuple:
    """Of every bit in its place. GMAC reads about as fast as memory does, which a hash such as SHA-256 does not."""
    mac, values = Cipher(algorithms.AES(KEY), modes.GCM(bytes(12))).encryptor(), _bytes_of(tensor)
    for start in range(0, len(values), DIGESTED_AT_ONCE):
        mac.authenticate_additional_data(values[start : start + DIGESTED_AT_ONCE])
    mac.finalize()
    return tensor.shape, tensor.stride(), tensor.dtype, mac.tag


def _order_in_memory(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.ndim), key=tensor.stride, reverse=True)


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().permute(_order_in_memory(tensor)).contiguous().view(-1).view(torch.uint8).numpy().data


def _like(tensor: Tensor, memory: Tensor) -> Tensor:
    order = _order_in_memory(tensor)
    in_order = memory.view(tensor.dtype).view([tensor.shape[axis] for axis in order])
    return in_order.movedim(list(range(tensor.ndim)), order)
