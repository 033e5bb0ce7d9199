"""What the bridge refuses in a stock Trainer, because the result or a guarantee would be wrong."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch.utils.data import Subset

from fl_lightning.engine.api.contract import Capability
from fl_lightning.engine.bridge.data import known_samples, validation_loaders
from fl_lightning.engine.data.records import record_ids
from fl_lightning.engine.lightning_classes import is_a
from fl_lightning.engine.local.preparation import PRECISIONS
from fl_lightning.engine.processes import Processes
from fl_lightning.engine.round.composition import Composition
from fl_lightning.errors import UserError

VALIDATION_NAME = re.compile(r"(?<![a-z])e?val(?!ue)", re.IGNORECASE)
PUBLIC_METRICS = re.compile(r"step|global_step|epoch|.*/epsilon")


def check_trainer(trainer: Any, module: LightningModule, callbacks: Composition) -> None:
    for callback in callbacks:
        if Capability.SEVERAL_CLIENTS in callback.contract.needs:
            raise UserError(f"{callback.key} has no meaning for a stock Trainer's single client; use Federation")
    strategy = type(trainer.strategy).__name__
    if not is_a(trainer.strategy, "SingleDeviceStrategy", "DDPStrategy") or "DeepSpeed" in strategy:
        raise UserError(f"{strategy} is not supported: each process must hold the whole model")
    if trainer.precision not in PRECISIONS:
        raise UserError(f"precision {trainer.precision} is not supported; choose from: {', '.join(PRECISIONS)}")
    trains_itself = callbacks.needs(Capability.GRADIENTS) or callbacks.having("on_probe")
    if trains_itself and (not module.automatic_optimization or len(trainer.optimizers) != 1):
        raise UserError(f"{type(module).__name__} uses manual optimization or several optimizers: not supported")
    if callbacks.needs(Capability.NO_BUFFERS):
        _check_guarantee(trainer, callbacks)


def averages_weights(trainer: Any) -> bool:
    return any(is_a(callback, "WeightAveraging", "StochasticWeightAveraging") for callback in trainer.callbacks)


def check_monitored(trainer: Any, callbacks: Composition) -> None:
    """Goes by where a metric was logged, whatever it is called."""
    from_training = {result.meta.name for result in trainer.fit_loop.epoch_loop._results.result_metrics}
    for watcher, monitor in _monitors(trainer, callbacks):
        if from_training & {monitor, monitor.removesuffix("_step"), monitor.removesuffix("_epoch")}:
            raise _monitor_error(watcher, monitor)


def _check_guarantee(trainer: Any, callbacks: Composition) -> None:
    monitors = list(_monitors(trainer, callbacks))
    for watcher, monitor in monitors:
        if not VALIDATION_NAME.search(monitor) or "train" in monitor.lower():
            raise _monitor_error(watcher, monitor)
    if monitors and _validates_on_training_records(trainer):
        raise UserError(
            f"{monitors[0][0]} monitors '{monitors[0][1]}', but the validation loader holds training records, which it"
            " would read without noise; validate on other records"
        )
    if callbacks.needs(Capability.EQUAL_WEIGHTS) and averages_weights(trainer):
        raise UserError("weight averaging would release weights from inside a round, before their noise; remove it")
    if not callbacks.needs(Capability.GRADIENTS):
        return
    if any(is_a(callback, "GradientAccumulationScheduler") for callback in trainer.callbacks):
        raise UserError("DP-SGD needs a fixed accumulate_grad_batches; remove the GradientAccumulationScheduler")
    dataset, orders = getattr(trainer.train_dataloader, "dataset", None), []
    while isinstance(dataset, Subset):
        orders.append(hash(tuple(torch.as_tensor(dataset.indices).tolist())))
        dataset = dataset.dataset
    if len(set(Processes(trainer).gather(tuple(orders)))) > 1:
        raise UserError("the processes split the training data differently, so records count twice; seed the split")


def _monitors(trainer: Any, callbacks: Composition) -> Iterator[tuple[str, str]]:
    """Whatever steers training by a metric. Under client-level noise a scheduler steers only the clipped update."""
    watchers = [(type(callback).__name__, getattr(callback, "monitor", None)) for callback in trainer.callbacks]
    if callbacks.needs(Capability.GRADIENTS):
        plateaus = [config for config in trainer.lr_scheduler_configs if config.reduce_on_plateau]
        watchers += [("a scheduler", config.monitor) for config in plateaus]
    return (
        (name, metric) for name, metric in watchers if isinstance(metric, str) and not PUBLIC_METRICS.fullmatch(metric)
    )


def _monitor_error(watcher: str, monitor: str) -> UserError:
    return UserError(
        f"{watcher} monitors '{monitor}', which has no noise, and would choose the private model by it; monitor a"
        " metric of validation_step with 'val' in its name"
    )


def _validates_on_training_records(trainer: Any) -> bool:
    training, *held_out = map(known_samples, (trainer.train_dataloader, *validation_loaders(trainer)))
    return training is not None and any(
        np.isin(record_ids(samples), record_ids(training)).any() for samples in held_out if samples is not None
    )
