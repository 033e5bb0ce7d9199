"""The trainer that a client's LightningModule sees while a federation runs it."""

import functools
import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any, Self, TypeVar

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import Tensor
from torchmetrics import Metric

from fl_lightning.engine.data.batches import hooked_by, placed, tensors_of
from fl_lightning.engine.data.sampling import Batching
from fl_lightning.engine.lightning_classes import MODULES, has_own
from fl_lightning.errors import UserError

TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
REDUCTIONS: dict[str, Callable] = {"sum": sum, "max": max, "min": min}
Hook = TypeVar("Hook", bound=Callable)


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
        self.callbacks: list = []
        self.optimizers: list = []
        self.lr_scheduler_configs: list = []
        self.watched: dict[int, list[float]] = {}
        """For each scheduler that watches a training metric, by its place, the values that it has been given."""
        self.announced: Mapping[str, float] = {}
        self.skip_backward = self.skip_step = False
        """A callback that computes a step's gradients by itself sets these, to spare the module's own pass."""
        self.examples: int | None = 1
        """The weight of what is logged now. None outside a batch."""
        self.callback_metrics: dict[str, Any] = {}
        self._logged: dict[tuple[tuple[str, ...], str], list[tuple[Any, int]]] = defaultdict(list)
        self._metrics: dict[int, Metric] = {}
        vars(self).update(attributes)

    @classmethod
    def for_work(cls, work: Batching, round: int = 1, **attributes: Any) -> Self:
        """At the start of a client's turn."""
        return cls(**_counters_before(work, round), **attributes)

    @classmethod
    def idle(cls, *, training: bool = True) -> Self:
        """For a step outside any turn, which may still ask for its learning rate or for the run's length."""
        lengths = dict.fromkeys(("max_epochs", "max_steps", "estimated_stepping_batches", "num_training_batches"), 1)
        schedule = idle_schedule()
        return cls(
            training=training, optimizers=[schedule.scheduler.optimizer], lr_scheduler_configs=[schedule], **lengths
        )

    @property
    def strategy(self) -> Any:
        """Where the module's `optimizers()` looks, such as to log the learning rate."""
        return SimpleNamespace(_lightning_optimizers=self.optimizers or [idle_optimizer()])

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"trainer.{name} does not exist while a federation runs the module")

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        *_: Any,
        batch_size: Any = None,
        **__: Any,
    ) -> None:
        """Stands in for the module's `log` in training, where Lightning's own would cost more than a small step."""
        # Kept as a tensor: reading it now would stall a GPU at every step.
        value = value.detach() if isinstance(value, Tensor) else value
        if isinstance(value, Metric):
            self._metrics[id(value)] = value
        if self.examples is None:
            self.callback_metrics[name] = value.compute() if isinstance(value, Metric) else value
            return
        is_forked = bool(on_epoch) and on_step is not False
        latest = value._forward_cache if isinstance(value, Metric) else value
        if on_step is not False and latest is not None:
            self.callback_metrics |= dict.fromkeys([name, f"{name}_step"] if is_forked else [name], latest)
        if on_epoch:
            names = (name, f"{name}_epoch") if is_forked else (name,)
            reduction = str(getattr(reduce_fx, "__name__", reduce_fx)).lower()
            self._logged[names, reduction].append((value, batch_size or self.examples))

    def end_batches(self) -> None:
        """Reduces what was logged `on_epoch`, as a Trainer does before the epoch's last hook."""
        self.examples = None
        self.callback_metrics |= self._epoch_values()
        self._logged.clear()

    def means(self) -> dict[str, float]:
        """A Trainer's `callback_metrics`: the last step's value, or the epoch's for what was logged `on_epoch`."""
        return {name: float(value) for name, value in (self.callback_metrics | self._epoch_values()).items()}

    def restart_means(self) -> None:
        """Resets the metrics that were logged, as between two epochs."""
        for metric in self._metrics.values():
            metric.reset()

    def _epoch_values(self) -> dict[str, Any]:
        reduced = {names: _reduced(values, reduction) for (names, reduction), values in self._logged.items()}
        return {name: value for names, value in reduced.items() for name in names}

    @contextmanager
    def driving(self, module: LightningModule) -> Iterator[None]:
        """Attaches to a module, and leaves it as it was found. Its metrics start and end empty."""
        with attached(module, self, log=self.log) as metrics, ExitStack() as cleanup:
            for metric in metrics:
                metric.reset()
                cleanup.callback(metric.reset)
            yield


def idle_optimizer() -> torch.optim.Optimizer:
    """For a pass that trains nothing, in which the module may still ask for its learning rate."""
    return torch.optim.SGD([{"params": [torch.zeros(())], "lr": math.nan}])


def idle_schedule() -> LRSchedulerConfig:
    """Likewise, with a scheduler."""
    return LRSchedulerConfig(torch.optim.lr_scheduler.ConstantLR(idle_optimizer(), factor=1))


def _counters_before(work: Batching, round: int) -> dict[str, Any]:
    rounds, earlier = (work.scheduled_rounds, round - 1) if work.scheduled_rounds else (1, 0)
    return {
        "max_epochs": work.passes * rounds,
        "max_steps": work.steps * rounds,
        "estimated_stepping_batches": work.steps * rounds,
        "current_epoch": int(work.passes) * earlier,
        "global_step": work.steps * earlier,
    }


def counters_after(work: Batching, round: int) -> dict[str, Any]:
    """What a Trainer would say in the validation that ends a client's last epoch of this round."""
    counters = _counters_before(work, round)
    counters["current_epoch"] += math.ceil(work.passes) - 1
    counters["global_step"] += work.steps
    return counters


def _reduced(values: list[tuple[Any, int]], reduction: str) -> Any:
    if isinstance(last := values[-1][0], Metric):
        return last.compute()
    if reduction in REDUCTIONS:
        return REDUCTIONS[reduction](value for value, _ in values)
    return sum(value * examples for value, examples in values) / sum(examples for _, examples in values)


@contextmanager
def attached(module: LightningModule, trainer: Any, **methods: Callable) -> Iterator[list[Metric]]:
    """Gives a module a trainer of one process, and these methods. Yields its metrics, which are not synchronized."""
    layers = list(module.modules())
    given = {"_trainer": trainer, "_current_fx_name": None, "_metric_attributes": None, **methods}
    metrics = [layer for layer in layers if isinstance(layer, Metric)]
    patches: list[tuple[Any, str, Any]]
    patches = [(layer, *item) for layer in layers if isinstance(layer, MODULES) for item in given.items()]
    patches += [(metric, name, False) for metric in metrics for name in ("sync_on_compute", "dist_sync_on_step")]
    with patched(patches):
        yield metrics


@contextmanager
def patched(replacements: Sequence[tuple[Any, str, Any]]) -> Iterator[None]:
    """Gives each object another method or attribute of that name, for a while."""
    originals = [{name: vars(owner)[name]} if name in vars(owner) else {} for owner, name, _ in replacements]
    for owner, name, replacement in replacements:
        vars(owner)[name] = replacement
    try:
        yield
    finally:
        for (owner, name, _), original in zip(replacements, originals, strict=True):
            vars(owner).update(original) if original else vars(owner).pop(name, None)


def transferred(module: LightningModule, batch: Any, *, device: torch.device, dtype: torch.dtype) -> Any:
    """The batch after the module's transfer hooks, on its device and with its floats in its dtype."""
    own = [hook for hook in TRANSFER_HOOKS if has_own(module, hook) and not has_own(hooked_by(), hook)]
    if "on_before_batch_transfer" in own:
        batch = module.on_before_batch_transfer(batch, 0)
    if "transfer_batch_to_device" in own:
        batch = module.transfer_batch_to_device(batch, device, 0)
    batch = placed(batch, device, dtype)
    return module.on_after_batch_transfer(batch, 0) if "on_after_batch_transfer" in own else batch


def has_transfer_hooks(module: Any) -> bool:
    """Whether a module or a data module changes batches on their way to the device."""
    return any(has_own(module, hook) for hook in TRANSFER_HOOKS)


def ignores_batch(hook: Hook) -> Hook:
    """Marks a callback's hook that does not read its `batch`. It may get None, if nobody else needs the batch."""
    vars(hook)["ignores_batch"] = True
    return hook


def logged_size(batch: Any) -> int:
    """The weight that a Trainer gives to what is logged for a batch: the length of its first tensor."""
    return next((len(tensor) if tensor.ndim else 1 for tensor in tensors_of(batch)), 1)


def loss_of(output: Any) -> Tensor | None:
    """The loss in a step's return value. None skips the step, as under a Trainer."""
    if isinstance(output, Mapping):
        if "loss" not in output:
            raise UserError("training_step returned a dict without the key 'loss'")
        return output["loss"]
    return output


def call_step(step: Any, batch: Any, batch_idx: int) -> Any:
    """Calls a module's step method, which, as under a Trainer, may leave `batch_idx` out of its signature."""
    takes_index = _takes_index(getattr(step, "__func__", step), is_bound=inspect.ismethod(step))
    return step(batch, batch_idx) if takes_index else step(batch)


@functools.lru_cache(maxsize=64)
def _takes_index(method: Callable, *, is_bound: bool) -> bool:
    arguments = inspect.getfullargspec(inspect.unwrap(method))
    return bool(arguments.varargs) or len([name for name in arguments.args[is_bound:] if name != "self"]) > 1
