"""Checks a module and its data before the first round, and puts them on the device."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from lightning.fabric import Fabric
from lightning.pytorch import LightningModule

from fl_lightning.engine.api.contract import Capability
from fl_lightning.engine.data.federated import FederatedData
from fl_lightning.engine.data.samples import DatasetSamples, LoaderHabits
from fl_lightning.engine.data.sampling import PLAIN, Batching, Cohorts, numbered_patients
from fl_lightning.engine.devices import precise_device
from fl_lightning.engine.lightning_classes import has_own
from fl_lightning.engine.module.optimizers import configured_optimizer
from fl_lightning.engine.module.stand_in import StandInTrainer
from fl_lightning.engine.options import FederationOptions, LocalWork
from fl_lightning.engine.processes import Processes, on_cpu
from fl_lightning.engine.round.composition import Composition
from fl_lightning.engine.site.module_state import add_attributes_of_hooks
from fl_lightning.errors import UserError

log = logging.getLogger(__name__)

PRECISIONS = ("32-true", "64-true", "bf16-mixed", "16-mixed")
"""Weights in half precision would round most of an increment away."""


def cohorts_of(options: FederationOptions, sizes: Sequence[int]) -> Cohorts:
    """`sizes` holds the number of each client's examples."""
    clients = len(sizes)
    size = options.clients_per_round or clients
    if size > clients:
        raise UserError(f"federation.clients_per_round is {size}, but there are only {clients} clients")
    if 0 in sizes:
        raise UserError(f"client {sizes.index(0)} has no training examples")
    return Cohorts(clients, size, poisson=options.sampling == "poisson", dropout=options.dropout)


def batchings_of(data: FederatedData, work: LocalWork, rounds: int, callbacks: Composition) -> list[Batching]:
    """Follows the user's own loaders as far as the callbacks allow, and says where it does not."""
    poisson, private = callbacks.needs(Capability.POISSON_BATCHES), callbacks.needs(Capability.GRADIENTS)
    batchings = []
    notices: dict[str, None] = {}
    for samples in data.clients:
        habits = samples.habits if isinstance(samples, DatasetSamples) else PLAIN
        notices |= dict.fromkeys(_not_followed(habits, work, private=private))
        if private:
            habits = PLAIN if poisson else LoaderHabits(drop_last=habits.drop_last)
        elif habits.weights is not None:
            habits = replace(habits, weights=habits.weights[samples.indices].double())
        batching = Batching.of(len(samples), work, poisson=poisson, habits=habits)
        patients = numbered_patients(samples) if callbacks.needs(Capability.WHOLE_PATIENTS) else None
        batchings.append(
            replace(batching, patients=patients, scheduled_rounds=rounds if work.schedule == "run" else None)
        )
    for notice in notices:
        log.warning(notice)
    return batchings


def _not_followed(habits: LoaderHabits, work: LocalWork, *, private: bool) -> Iterator[str]:
    if habits.batch_size not in (None, work.batch_size):
        yield f"Clients train in batches of {work.batch_size}, not the loader's {habits.batch_size}; set batch_size."
    if habits.batch_sampler is not None:
        yield f"Clients train on the records of {habits.batch_sampler}, but in shuffled batches of their own."
    if private and habits.weights is not None:
        yield "DP-SGD draws every record alike, so the sampler's weights are not used. Weigh the loss instead."


def warn_of_restarting_schedules(module: LightningModule, batching: Batching, rounds: int) -> None:
    counts_steps = any(not config.reduce_on_plateau for config in preview_optimizer(module, batching)[1])
    if rounds > 1 and batching.scheduled_rounds is None and counts_steps:
        log.warning(
            "%s's learning-rate schedule starts anew in every round, and so gets no further than %d steps. Set"
            " schedule=run (client.schedule in a config) to make it follow the rounds.",
            type(module).__name__,
            batching.steps,
        )


def prepare_module(module: LightningModule, data: FederatedData, fabric: Fabric, batching: Batching) -> None:
    name, precision = type(module).__name__, fabric.strategy.precision
    if precision.precision not in PRECISIONS:
        raise UserError(f"precision {precision.precision} is not supported; choose from: {', '.join(PRECISIONS)}")
    if precision.precision == "64-true" and precise_device(fabric.device) != fabric.device:
        raise UserError(f"{fabric.device.type} has no float64; choose the precision 32-true, or the CPU")
    if not has_own(module, "training_step"):
        raise UserError(f"{name} has no training_step")
    with StandInTrainer.for_work(batching).driving(module):
        module.setup("fit")
        module.configure_model()
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise UserError(f"{name} has no trainable parameters")
    if not module.training:
        module.train()
    precision.convert_module(module).to(fabric.device)
    if fabric.world_size > 1:
        module.load_state_dict(Processes(fabric).from_first(on_cpu(module.state_dict())))
    with StandInTrainer.for_work(batching).driving(module):
        module.on_fit_start()
        add_attributes_of_hooks(module)
    preview_optimizer(module, batching)
    if fabric.device.type == "cuda":
        for arrays in data.arrays():
            if arrays.inputs.nbytes < torch.cuda.mem_get_info(fabric.device)[0] // 2:
                arrays.move(fabric.device)


def preview_optimizer(module: LightningModule, batching: Batching) -> tuple[torch.optim.Optimizer, list]:
    """The optimizer and schedulers that a client with this much work will build."""
    with StandInTrainer.for_work(batching).driving(module):
        return configured_optimizer(module)
