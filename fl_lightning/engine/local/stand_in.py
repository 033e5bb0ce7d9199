"""The trainer that a client's LightningModule sees while a federation runs it."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor
from torchmetrics import Metric

from fl_lightning.errors import UserError


class StandInTrainer:
    """Answers what modules and callbacks commonly ask of a `Trainer`, and collects what they log.

    It reports one process: each rank trains other clients, so nothing may be synchronized across ranks.
    """

    global_rank = local_rank = node_rank = 0
    world_size = num_devices = num_nodes = accumulate_grad_batches = 1
    is_global_zero = True
    logger = datamodule = progress_bar_callback = gradient_clip_val = gradient_clip_algorithm = None
    sanity_checking = testing = predicting = should_stop = barebones = False

    def __init__(self, *, training: bool = True, **attributes: Any) -> None:
        self.training, self.validating = training, not training
        self.current_epoch = self.global_step = 0
        self.loggers: list = []
        self.optimizers: list = []
        self.lr_scheduler_configs: list = []
        self.skip_backward = self.skip_step = False
        """A callback that computes a step's gradients by itself sets these, to spare the module's own pass."""
        self.examples = 1
        self.callback_metrics: dict[str, Any] = {}
        self._logged: dict[str, list[tuple[Any, int]]] = defaultdict(list)
        self._metrics: dict[str, Metric] = {}
        vars(self).update(attributes)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"trainer.{name} does not exist while a federation runs the module")

    def log(self, name: str, value: Any, *_: Any, **__: Any) -> None:
        if isinstance(value, Metric):
            self._metrics[name] = value
        else:
            # Kept as a tensor: reading it now would stall a GPU at every step.
            self.callback_metrics[name] = value.detach() if isinstance(value, Tensor) else value
            self._logged[name].append((self.callback_metrics[name], self.examples))

    def means(self) -> dict[str, float]:
        """Each logged value's mean over the examples so far."""
        means = {
            name: float(sum(value * examples for value, examples in values)) / sum(examples for _, examples in values)
            for name, values in self._logged.items()
        }
        return means | {name: float(metric.compute()) for name, metric in self._metrics.items() if metric.update_called}

    def restart_means(self) -> None:
        self._logged.clear()
        for metric in self._metrics.values():
            metric.reset()

    @contextmanager
    def driving(self, module: LightningModule) -> Iterator[None]:
        """Attaches to a module, and leaves it as it was found."""
        submodules = list(module.modules())
        hosts = {each: each._trainer for each in submodules if isinstance(each, LightningModule)}
        metrics = {each: each.sync_on_compute for each in submodules if isinstance(each, Metric)}
        for host in hosts:
            vars(host).update(_trainer=self, log=self.log)
        for metric in metrics:
            metric.sync_on_compute = False
            metric.reset()
        try:
            yield
        finally:
            for host, trainer in hosts.items():
                vars(host).update(_trainer=trainer)
                del vars(host)["log"]
            for metric, synchronized in metrics.items():
                metric.sync_on_compute = synchronized
                metric.reset()


def loss_of(output: Any) -> Tensor | None:
    """The loss in a step's return value. None skips the step, as under a Trainer."""
    if isinstance(output, Mapping):
        if "loss" not in output:
            raise UserError("training_step returned a dict without the key 'loss'")
        return output["loss"]
    return output


def call_step(step: Any, batch: Any, batch_idx: int) -> Any:
    """Calls a module's step method, which, as under a Trainer, may leave `batch_idx` out of its signature."""
    return step(batch, batch_idx) if _takes_index(getattr(step, "__func__", step)) else step(batch)


@functools.lru_cache(maxsize=64)
def _takes_index(method: Callable) -> bool:
    arguments = inspect.getfullargspec(inspect.unwrap(method))
    return bool(arguments.varargs) or len([name for name in arguments.args if name != "self"]) > 1
