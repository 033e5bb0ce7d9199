"""Checks a module and its data before the first round, and puts them on the device."""

import torch
from lightning.fabric import Fabric
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden

from fl_lightning.engine.data.federated import FederatedData
from fl_lightning.engine.data.sampling import Batching, Cohorts
from fl_lightning.engine.local.optimizers import configured_optimizer
from fl_lightning.engine.local.stand_in import StandInTrainer
from fl_lightning.engine.options import FederationOptions
from fl_lightning.engine.processes import Processes, on_cpu
from fl_lightning.errors import UserError

PRECISIONS = ("32-true", "64-true", "bf16-mixed", "16-mixed")
"""Weights in half precision would round most of an increment away."""


def cohorts_of(options: FederationOptions, data: FederatedData) -> Cohorts:
    clients = len(data.clients)
    size = options.clients_per_round or clients
    if size > clients:
        raise UserError(f"federation.clients_per_round is {size}, but there are only {clients} clients")
    for client, samples in enumerate(data.clients):
        if not len(samples):
            raise UserError(f"client {client} has no training examples")
    return Cohorts(clients, size, poisson=options.sampling == "poisson", dropout=options.dropout)


def prepare_module(module: LightningModule, data: FederatedData, fabric: Fabric, batching: Batching) -> None:
    name, precision = type(module).__name__, fabric.strategy.precision
    if precision.precision not in PRECISIONS:
        raise UserError(f"precision {precision.precision} is not supported; choose from: {', '.join(PRECISIONS)}")
    if not is_overridden("training_step", module, LightningModule):
        raise UserError(f"{name} has no training_step")
    with _preview(batching).driving(module):
        module.setup("fit")
        module.configure_model()
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise UserError(f"{name} has no trainable parameters")
    if not module.training:
        module.train()
    precision.convert_module(module).to(fabric.device)
    if fabric.world_size > 1:
        module.load_state_dict(Processes(fabric).from_first(on_cpu(module.state_dict())))
    with _preview(batching).driving(module):
        module.on_fit_start()
    preview_optimizer(module, batching)
    if fabric.device.type == "cuda":
        for arrays in data.arrays():
            if arrays.inputs.nbytes < torch.cuda.mem_get_info(fabric.device)[0] // 2:
                arrays.move(fabric.device)


def preview_optimizer(module: LightningModule, batching: Batching) -> tuple[torch.optim.Optimizer, list]:
    """The optimizer and schedulers that a client with this much work will build."""
    with _preview(batching).driving(module):
        return configured_optimizer(module)


def _preview(batching: Batching) -> StandInTrainer:
    steps = batching.steps
    return StandInTrainer(max_epochs=batching.passes, max_steps=steps, estimated_stepping_batches=steps)
