"""Local training of several clients of a plain classifier in one pass."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, cast

import torch
from lightning.fabric.plugins import Precision
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from fl_lightning.engine.api.layout import FlatModel
from fl_lightning.engine.api.setup import Setup
from fl_lightning.engine.api.views import Turn
from fl_lightning.engine.data.federated import FederatedData
from fl_lightning.engine.data.samples import ArraySamples
from fl_lightning.engine.local.preparation import preview_optimizer
from fl_lightning.engine.local.sequential import TRAINING_HOOKS, LocalTrainer, SequentialTrainer
from fl_lightning.engine.local.stacked.layers import STACKABLE, stacked_forward, stacked_parameters
from fl_lightning.engine.local.stacked.stack import train_stack
from fl_lightning.engine.round.composition import Composition
from fl_lightning.errors import UserError

STACK_LIMITS = {"cpu": (100, 10), "cuda": (4096, 16)}
"""The most examples in a step, and clients in a stack. On a CPU a stack must stay in the cache."""
MOST_VALUES = 2**26
STACKS_PER_THREAD = 3


def choose_trainer(
    wanted: str, model: FlatModel, data: FederatedData, setup: Setup, callbacks: Composition, precision: Precision
) -> tuple[str, LocalTrainer]:
    """`auto` stacks whenever it can. The rule never looks at a clock, so a run repeats."""
    module = setup.architecture
    sequential = SequentialTrainer(model, module, precision, setup._evaluator.guard)
    obstacle = _obstacle(module, data, callbacks, precision)
    if wanted == "stacked" and obstacle:
        raise UserError(f"federation.engine=stacked cannot be used: {obstacle}; use auto or sequential")
    if wanted == "sequential" or obstacle:
        return "sequential", sequential
    stacked = StackedTrainer(cast(Any, module).plain_network(), setup, precision.forward_context, sequential)
    if isinstance(stacked.network[0], nn.Conv2d):
        setup._evaluator.predictor = stacked.predictor
    return "stacked", stacked


def _obstacle(module: LightningModule, data: FederatedData, callbacks: Composition, precision: Precision) -> str | None:
    network = cast(Any, module).plain_network() if hasattr(module, "plain_network") else None
    if type(network) is not nn.Sequential:
        return f"{type(module).__name__} is not one of the shipped models"
    for layer in network:
        if layer._forward_hooks or layer._forward_pre_hooks:
            return f"the model's {type(layer).__name__} layers have hooks"
        unusual = getattr(layer, "bias", 0) is None or getattr(layer, "groups", 1) != 1
        if type(layer) not in STACKABLE or unusual or getattr(layer, "padding_mode", "zeros") != "zeros":
            return f"it cannot stack the model's {type(layer).__name__} layers"
    if not all(parameter.requires_grad for parameter in network.parameters()):
        return "some of the model's layers are frozen"
    for hook in TRAINING_HOOKS:
        for callback in callbacks.having(hook):
            return f"{callback.key} works inside each training step"
    if precision.precision == "16-mixed":
        return "fp16 needs a loss scale for each client"
    sources = {client.arrays if isinstance(client, ArraySamples) else None for client in data.clients}
    if len(sources) > 1 or None in sources:
        return "the clients' data is not held in one array"
    return None


class StackedTrainer:
    """Gives the sequential trainer's result, to rounding. A client that was sent extra layers is passed on to it.

    On a CPU each of torch's threads takes whole steps of whichever stack is waiting. That keeps every core busy to
    the end of a round, and each step is computed by one thread, so the result does not depend on their number.
    """

    def __init__(
        self,
        network: nn.Sequential,
        setup: Setup,
        autocast: Callable[[], AbstractContextManager],
        sequential: SequentialTrainer,
    ) -> None:
        self.network, self.setup, self.autocast, self.sequential = network, setup, autocast, sequential
        self.optimizer = preview_optimizer(sequential.module, setup.batchings[0])[0]
        self.threads = torch.get_num_threads() if setup.device.type == "cpu" else 1
        self.at_once = 1 if self.threads == 1 else STACKS_PER_THREAD * self.threads
        batch_size = max(batching.batch_size for batching in setup.batchings)
        examples, clients = STACK_LIMITS.get(setup.device.type, STACK_LIMITS["cpu"])
        self.stack_size = max(min(examples // batch_size, clients, MOST_VALUES // setup.layout.size), 1)

    def groups(self, cohort: Sequence[int]) -> list[list[int]]:
        """Clients of like size share a stack."""
        ordered = sorted(cohort, key=lambda client: -self.setup.batchings[client].records)
        count = math.ceil(len(ordered) / self.stack_size)
        return [ordered[len(ordered) * part // count : len(ordered) * (part + 1) // count] for part in range(count)]

    def predictor(self, weights: Tensor) -> Callable[[Tensor], Tensor]:
        """The network with these weights as a function of unscaled inputs, by the kernels that train it."""
        views = stacked_parameters(self.setup.layout, weights.to(self.setup.device)[None])
        layers, parameters = list(self.network), [view.contiguous() for view in views]
        return lambda inputs: stacked_forward(layers, parameters, inputs.to(self.setup.device)[None])[0]

    def train(self, groups: Sequence[Sequence[Turn]], callbacks: Composition) -> None:
        self.sequential.train(
            [[turn for turn in group if turn.delivery.injected_module is not None] for group in groups], callbacks
        )
        stacks = [
            plain for group in groups if (plain := [turn for turn in group if turn.delivery.injected_module is None])
        ]
        waiting = deque(train_stack(turns, self.network, self.optimizer, self.autocast) for turns in stacks)
        if self.threads == 1:
            _take_steps(waiting)
            return
        try:
            with ThreadPoolExecutor(self.threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
                for worker in [pool.submit(_take_steps, waiting) for _ in range(self.threads)]:
                    worker.result()
        finally:
            torch.set_num_threads(self.threads)


def _take_steps(waiting: deque[Iterator[bool]]) -> None:
    while True:
        try:
            stack = waiting.popleft()
        except IndexError:
            return
        with torch.enable_grad():
            if next(stack, False):
                waiting.append(stack)
