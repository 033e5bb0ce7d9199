"""What crosses the network, and what the server makes of it."""

from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from fl_lightning.engine.api.layout import Layout


@dataclass(kw_only=True)
class Message:
    """One client's upload, exactly as it would travel: floats, integer codes or masked ring elements."""

    values: Tensor
    buffers: Tensor
    layout: Layout
    sender: int | None
    """None once the message has been mixed or summed."""
    code_bits: int | None = None
    """The width of an integer code. None: the values travel at the width of their dtype."""
    flags: dict[str, bool] = field(default_factory=dict)
    weighted: bool = False
    """Whether the client's share of the mean has been applied."""
    modular: bool = False
    """Whether the values are summed modulo 2^64."""

    @classmethod
    def of(cls, vector: Tensor, layout: Layout, sender: int | None) -> Self:
        split = layout.trained_size
        return cls(values=vector[:split], buffers=vector[split:], layout=layout, sender=sender)

    @property
    def bits(self) -> int:
        value_bits = self.code_bits or 8 * self.values.element_size()
        return value_bits * self.values.numel() + 8 * self.buffers.nbytes + len(self.flags)

    def vector(self) -> Tensor:
        """Values and buffers as one vector in the message's layout."""
        return torch.cat([self.values, self.buffers]) if self.buffers.numel() else self.values

    def set_vector(self, vector: Tensor) -> None:
        self.values, self.buffers = vector[: self.layout.trained_size], vector[self.layout.trained_size :]

    def copy(self) -> Self:
        return replace(self, values=self.values.clone(), buffers=self.buffers.clone(), flags=dict(self.flags))

    def to(self, device: torch.device | str) -> Self:
        return replace(self, values=self.values.to(device), buffers=self.buffers.to(device))


@dataclass(kw_only=True)
class Sum:
    """The cohort's weighted mean increment, in float64."""

    values: Tensor
    """The part that moves the global model's parameters."""
    buffers: Tensor
    injected: dict[str, Tensor]
    """The part that belongs to injected layers, by name. It never reaches the global model."""
    clients: int

    def copy(self) -> Self:
        injected = {name: tensor.clone() for name, tensor in self.injected.items()}
        return replace(self, values=self.values.clone(), buffers=self.buffers.clone(), injected=injected)
