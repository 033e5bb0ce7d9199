"""Finds the C kernels. Installing builds them where there is a C compiler; without them torch's own are used."""

import ctypes
import functools
import importlib.util
import logging

import torch
from torch import Tensor

log = logging.getLogger(__name__)

VERSION = 1
"""As in kernel.h. A `git pull` leaves the old build in place, which would misread its arguments."""
MOST_THREADS = 2
"""A kernel uses one. With more than these to share a layer, torch's kernels are faster."""


@functools.cache
def compiled(name: str) -> ctypes.CDLL | None:
    spec = importlib.util.find_spec(f"fl_lightning.engine.accelerate.kernels._{name}_kernel")
    if spec is None:
        return None
    kernel = ctypes.CDLL(spec.origin)
    if not hasattr(kernel, "version") or kernel.version() != VERSION:
        log.warning("The %s kernel was built from another version, so torch's slower one is used. Install again.", name)
        return None
    return kernel


def suits_a_kernel(x: Tensor) -> bool:
    """For those that take only float32."""
    is_plain = x.is_cpu and x.dtype == torch.float32 and x.numel() > 0 and not torch.is_autocast_enabled("cpu")
    return is_plain and torch.get_num_threads() <= MOST_THREADS
