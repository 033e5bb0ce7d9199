"""What the bridge refuses in a stock Trainer, because the result or a guarantee would be wrong."""

from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch.utils.data import Subset

from fl_lightning.engine.api.contract import Capability
from fl_lightning.engine.local.preparation import PRECISIONS
from fl_lightning.engine.processes import Processes
from fl_lightning.engine.round.composition import Composition
from fl_lightning.errors import UserError


def check_trainer(trainer: Any, module: LightningModule, callbacks: Composition) -> None:
    for callback in callbacks:
        if Capability.SEVERAL_CLIENTS in callback.contract.needs:
            raise UserError(f"{callback.key} has no meaning for a stock Trainer's single client; use Federation")
    strategy = type(trainer.strategy).__name__
    if not isinstance(trainer.strategy, SingleDeviceStrategy | DDPStrategy) or "DeepSpeed" in strategy:
        raise UserError(f"{strategy} is not supported: each process must hold the whole model")
    if trainer.precision not in PRECISIONS:
        raise UserError(f"precision {trainer.precision} is not supported; choose from: {', '.join(PRECISIONS)}")
    trains_itself = callbacks.needs(Capability.GRADIENTS) or callbacks.having("on_probe")
    if trains_itself and (not module.automatic_optimization or len(trainer.optimizers) != 1):
        raise UserError(f"{type(module).__name__} uses manual optimization or several optimizers: not supported")
    if callbacks.needs(Capability.NO_BUFFERS):
        _check_guarantee(trainer, callbacks)


def _check_guarantee(trainer: Any, callbacks: Composition) -> None:
    others = {kind.__name__ for each in trainer.callbacks for kind in type(each).__mro__}
    for each in (*trainer.early_stopping_callbacks, *trainer.checkpoint_callbacks):
        monitor = getattr(each, "monitor", None) or "step"
        if not ("val" in monitor or monitor in ("step", "global_step", "epoch") or monitor.endswith("/epsilon")):
            raise UserError(
                f"{type(each).__name__} monitors '{monitor}', which has no noise, and would choose the private model by"
                " it; monitor a validation metric with 'val' in its name"
            )
    if callbacks.needs(Capability.EQUAL_WEIGHTS) and others & {"WeightAveraging", "StochasticWeightAveraging"}:
        raise UserError("weight averaging would release weights from inside a round, before their noise; remove it")
    if not callbacks.needs(Capability.GRADIENTS):
        return
    if "GradientAccumulationScheduler" in others:
        raise UserError("DP-SGD needs a fixed accumulate_grad_batches; remove the GradientAccumulationScheduler")
    dataset, orders = getattr(trainer.train_dataloader, "dataset", None), []
    while isinstance(dataset, Subset):
        orders.append(hash(tuple(torch.as_tensor(dataset.indices).tolist())))
        dataset = dataset.dataset
    if len(set(Processes(trainer).gather(tuple(orders)))) > 1:
        raise UserError("the processes split the training data differently, so records count twice; seed the split")
