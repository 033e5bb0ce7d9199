"""A stream cipher for a quantized message: a pad that only the holders of one key can take off again."""

import hashlib

import numpy as np
import torch
from torch import Tensor

from fl_lightning import Message

KEY_BYTES = 32
WORDS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class KeyedPad:
    """SHAKE-256 stretches the key. Every part of a message keeps its size."""

    def __init__(self, key: bytes, bits: int) -> None:
        self.key, self.levels = key, 2**bits

    def add_to(self, message: Message) -> None:
        """Makes the codes, the positions of a sparse message, the buffers' bits and the flags uniform."""
        self._shift_codes(message, +1)
        if message.sparse:
            message.values = message.values[self._order(message.values)]
        message.buffers = self._flipped(message.buffers.view(WORDS[message.buffers.element_size()]))
        self._flip_flags(message)

    def take_from(self, message: Message, buffer_dtype: torch.dtype) -> None:
        if message.sparse:
            message.values = message.values[self._order(message.values).argsort()]
        self._shift_codes(message, -1)
        message.buffers = self._flipped(message.buffers).view(buffer_dtype)
        self._flip_flags(message)

    def _shift_codes(self, message: Message, sign: int) -> None:
        """Modulo 2^bits. A sparse message holds each code plus one, and zero for a value that was left out."""
        codes, offset = message.values.long(), int(message.sparse)
        width = 1 if self.levels <= 256 else 4
        pad = self._words("codes", len(codes), width).to(codes)
        shifted = (codes - offset + sign * pad) % self.levels + offset
        message.values = (shifted * (codes != 0) if message.sparse else shifted).to(message.values.dtype)

    def _order(self, values: Tensor) -> Tensor:
        return self._words("positions", len(values), 8).argsort().to(values.device)

    def _flipped(self, words: Tensor) -> Tensor:
        return words ^ self._words("buffers", len(words), words.element_size()).to(words.device)

    def _flip_flags(self, message: Message) -> None:
        message.flags = {name: flag ^ bool(self._bytes(name, 1)[0] & 1) for name, flag in message.flags.items()}

    def _words(self, purpose: str, count: int, width: int) -> Tensor:
        return torch.from_numpy(np.frombuffer(self._bytes(purpose, count * width), dtype=f"i{width}").copy())

    def _bytes(self, purpose: str, count: int) -> bytes:
        return hashlib.shake_256(self.key + purpose.encode()).digest(count)
