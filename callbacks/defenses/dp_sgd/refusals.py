"""What DP-SGD cannot run with, or can give no guarantee with."""

from typing import Any

from torch import nn
from torch.optim import LBFGS

from fl_lightning import Capability, Setup, UserError
from fl_lightning.callbacks.defenses.guarantees import refuse_batch_norm
from fl_lightning.toolkit.modules import StandInTrainer


def check_module(setup: Setup, key: str) -> None:
    refuse_batch_norm(setup.architecture, key)
    if setup.precision == "16-mixed":
        raise UserError(f"{key} cannot run in fp16, which skips steps as the data dictates; use bf16-mixed")
    for name, layer in setup.architecture.named_modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            raise UserError(
                f"{key} cannot run with max_norm ({name}): it rewrites the rows that the records look up, without"
                " noise. Leave it out, and scale the looked-up vectors instead:"
                " v / (v.norm(dim=-1, keepdim=True) / max_norm).clamp(min=1)"
            )


def obstacle(setup: Setup) -> str | None:
    """Why there is no guarantee, if there is none."""
    if senders := setup.removers(Capability.POST_PROCESSING):
        return (
            f"{senders[0]} uploads extra tensors, which may hold records without noise. If it computes them from the"
            " trained weights alone, its contract can say so with keeps={Capability.POST_PROCESSING}"
        )
    if not setup.batchings[0].poisson and setup.batchings[0].uses_per_pass is None:
        return "the loader may use a record any number of times; use a plain DataLoader, or DPSGD.poisson(loader)"
    return None


def check_optimizer(trainer: Any, module: nn.Module, key: str) -> None:
    optimizer, own = trainer.optimizers[0], {id(parameter) for parameter in module.parameters()}
    if isinstance(optimizer, LBFGS):
        raise UserError(f"{key} cannot run with LBFGS, whose line search reads the loss without noise")
    for tensor in (tensor for group in optimizer.param_groups for tensor in group["params"]):
        if id(tensor) not in own:
            raise UserError(
                f"{key}: the optimizer trains a tensor of shape {tuple(tensor.shape)} that is not among the module's"
                " parameters, and would get no noise. Keep it in an attribute, an nn.ParameterList or an nn.ModuleList"
            )


def check_schedulers(trainer: Any, key: str) -> None:
    """A federation's clients run no validation, so all that they log is from training. The bridge checks a Trainer."""
    for config in trainer.lr_scheduler_configs if isinstance(trainer, StandInTrainer) else ():
        if config.reduce_on_plateau and config.monitor in trainer.means():
            raise UserError(
                f"{key} cannot run with a scheduler that monitors '{config.monitor}', which has no noise; use a fixed"
                " schedule"
            )
