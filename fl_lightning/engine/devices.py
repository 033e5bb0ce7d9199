"""Where float64 work is done. Apple's MPS has no such type, so there it is done on the host."""

import functools

import torch
from torch import Tensor


@functools.cache
def precise_device(device: torch.device) -> torch.device:
    """The device itself if it can hold float64, and otherwise the CPU."""
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return torch.device("cpu")
    return device


def in_float64(tensor: Tensor) -> Tensor:
    """The tensor in float64: on its own device if that has the type, and otherwise on the CPU."""
    return tensor.to(precise_device(tensor.device)).double()
