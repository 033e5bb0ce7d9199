"""Local training of several clients of a plain classifier in one pass."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, cast

import torch
from lightning.fabric.plugins import Precision
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from fl_lightning.engine.composition import Composition
from fl_lightning.engine.data import ArraySamples, FederatedData, scaled
from fl_lightning.engine.evaluation import example_losses
from fl_lightning.engine.layout import FlatModel
from fl_lightning.engine.preparation import preview_optimizer
from fl_lightning.engine.sequential import TRAINING_HOOKS, LocalTrainer, SequentialTrainer
from fl_lightning.engine.setup import Setup
from fl_lightning.engine.stacked_layers import STACKABLE, stacked_forward
from fl_lightning.engine.views import Turn
from fl_lightning.errors import UserError

CPU_STACK = 5
GPU_STACK = 64


def choose_trainer(
    wanted: str, model: FlatModel, module: LightningModule, data: FederatedData, setup: Setup, precision: Precision
) -> tuple[str, LocalTrainer]:
    """`auto` stacks whenever it can. The rule never looks at a clock, so a run repeats."""
    sequential = SequentialTrainer(model, module, precision)
    obstacle = _obstacle(module, data, setup._composition, precision)
    if wanted == "stacked" and obstacle:
        raise UserError(f"federation.engine=stacked cannot be used: {obstacle}; use auto or sequential")
    if wanted == "sequential" or obstacle:
        return "sequential", sequential
    return "stacked", StackedTrainer(cast(Any, module).plain_network(), setup, precision.forward_context, sequential)


def _obstacle(module: LightningModule, data: FederatedData, callbacks: Composition, precision: Precision) -> str | None:
    network = module.plain_network() if hasattr(module, "plain_network") else None
    if type(network) is not nn.Sequential:
        return f"{type(module).__name__} is not one of the shipped models"
    for layer in network:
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
    """Gives the sequential trainer's result, to rounding. A client that was sent extra layers is passed on to it."""

    def __init__(
        self,
        network: nn.Sequential,
        setup: Setup,
        autocast: Callable[[], AbstractContextManager],
        sequential: SequentialTrainer,
    ) -> None:
        self.network, self.setup, self.autocast, self.sequential = network, setup, autocast, sequential
        self.optimizer = preview_optimizer(sequential.module, setup.batchings[0])[0]

    def groups(self, cohort: Sequence[int]) -> list[list[int]]:
        """Clients of like size share a stack, the longest turn first."""
        ordered = sorted(cohort, key=lambda client: -self.setup.batchings[client].records)
        most = GPU_STACK if self.setup.device.type == "cuda" else CPU_STACK
        count = math.ceil(len(ordered) / most)
        return [ordered[len(ordered) * part // count : len(ordered) * (part + 1) // count] for part in range(count)]

    def train(self, turns: Sequence[Turn], callbacks: Composition) -> None:
        self.sequential.train([turn for turn in turns if turn.delivery.front is not None], callbacks)
        plain = sorted((turn for turn in turns if turn.delivery.front is None), key=lambda turn: -turn.batching.steps)
        if plain:
            with torch.enable_grad():
                self._train(plain)

    def _train(self, turns: Sequence[Turn]) -> None:
        received = torch.stack([turn.received for turn in turns])
        parameters = [view.contiguous() for view in self.setup.layout.named(received).values()]
        optimizer = _StackedOptimizer(self.optimizer, parameters)
        rows, sizes = _schedule(turns)
        examples = cast(ArraySamples, turns[0].data)
        shares = ((torch.arange(rows.shape[2]) < sizes[..., None]) / sizes[..., None].clamp(min=1).double()).to(received)
        active, widths = (sizes > 0).sum(1).tolist(), sizes.amax(1).tolist()
        rows, losses = rows.to(received.device), received.new_zeros(sizes.shape)
        for step, (clients, width) in enumerate(zip(active, widths, strict=True)):
            inputs, labels = examples.take(rows[step, :clients, :width].flatten())
            inputs = scaled(inputs.to(received.device)).to(received.dtype).unflatten(0, (clients, width))
            leaves = [parameter[:clients].detach().requires_grad_() for parameter in parameters]
            with self.autocast():
                logits = stacked_forward(self.network, leaves, inputs)
                each = example_losses(logits.flatten(0, 1), labels.to(received.device)).view(clients, width)
            loss = (each * shares[step, :clients, :width]).sum(1)
            optimizer.step(torch.autograd.grad(loss.sum(), leaves))
            losses[step, :clients] = loss.detach()

        trained = torch.cat([parameter.flatten(1) for parameter in parameters], dim=1)
        for turn, weights, own_losses, own_sizes in zip(turns, trained, losses.T.tolist(), sizes.T.tolist(), strict=True):
            last_epoch = range(turn.batching.steps - len(turn.epochs[-1]), turn.batching.steps)
            seen = sum(own_sizes[step] for step in last_epoch)
            turn.trained = weights
            turn.logged = {"loss": sum(own_losses[step] * own_sizes[step] for step in last_epoch) / seen}


def _schedule(turns: Sequence[Turn]) -> tuple[Tensor, Tensor]:
    """Rows of the shared arrays (steps, K, B), padded with the client's own first row, and the real sizes (steps, K)."""
    steps, nothing = turns[0].batching.steps, torch.zeros(0, dtype=torch.long)
    batches = [[batch for epoch in turn.epochs for batch in epoch] for turn in turns]
    batches = [own + [nothing] * (steps - len(own)) for own in batches]
    positions = pad_sequence([batch for own in batches for batch in own], batch_first=True).unflatten(0, (-1, steps))
    rows = torch.stack([turn.data.indices[own] for turn, own in zip(turns, positions, strict=True)], dim=1)
    return rows, torch.tensor([[len(batch) for batch in own] for own in batches]).T


class _StackedOptimizer:
    """torch's own SGD or Adam update on the first rows of each parameter: those of the clients still training."""

    def __init__(self, template: torch.optim.Optimizer, parameters: list[Tensor]) -> None:
        self.kind, self.options, self.parameters = type(template), template.defaults, parameters
        moments = bool(self.options["momentum"]) if self.kind is torch.optim.SGD else 2
        self.moments = [[torch.zeros_like(each) for each in parameters] for _ in range(moments)]
        self.steps = [torch.zeros((), device=each.device) for each in parameters]

    def step(self, gradients: Sequence[Tensor]) -> None:
        clients, options = len(gradients[0]), self.options
        parameters, *moments = ([each[:clients] for each in kind] for kind in (self.parameters, *self.moments))
        grads = [gradient.contiguous() for gradient in gradients]
        common = {"lr": options["lr"], "weight_decay": options["weight_decay"], "maximize": False, "fused": True}
        if self.kind is torch.optim.SGD:
            buffers: Any = moments[0] if moments else [None] * len(grads)
            sgd(parameters, grads, buffers, momentum=options["momentum"], dampening=0, nesterov=False, **common)
        else:
            (beta1, beta2), decoupled = options["betas"], self.kind is torch.optim.AdamW
            common |= {"beta1": beta1, "beta2": beta2, "eps": options["eps"], "decoupled_weight_decay": decoupled}
            adam(parameters, grads, moments[0], moments[1], [], self.steps, amsgrad=False, **common)
