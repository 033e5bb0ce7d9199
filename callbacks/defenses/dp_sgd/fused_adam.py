"""On a CPU, a small model's private step is noticeably shorter if torch's Adam takes its fused kernel."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from fl_lightning.toolkit.gradients import patched


@contextmanager
def fused_where_possible(optimizer: Optimizer) -> Iterator[None]:
    """For one step, whose gradients must be in place. It changes only the rounding, and no choice of the user's."""
    with ExitStack() as restoring:
        if type(optimizer) in (Adam, AdamW) and all(_can_be_fused(optimizer, own) for own in optimizer.param_groups):
            for group in optimizer.param_groups:
                restoring.callback(group.update, fused=group["fused"])
                group["fused"] = True
            # At every step this looks for a GPU's driver, which can take as long as the step.
            restoring.enter_context(patched([(optimizer, "_accelerator_graph_capture_health_check", lambda: None)]))
        yield


def _can_be_fused(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    is_undecided = group["fused"] is None and group["foreach"] is None
    if not (is_undecided or group["fused"]) or group["capturable"] or group["differentiable"]:
        return False
    stepped = (parameter for parameter in group["params"] if parameter.grad is not None)
    return all(all(map(_is_plain, (own, own.grad, *optimizer.state.get(own, {}).values()))) for own in stepped)


def _is_plain(tensor: object) -> bool:
    """The kernel reads memory in order, whatever a tensor's strides."""
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
        return False
    return tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous()
