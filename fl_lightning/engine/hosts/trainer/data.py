"""What the bridge learns from a Trainer's loaders: how records are drawn, and examples for the attacks."""

import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
)

from fl_lightning.engine.api.streams import Streams
from fl_lightning.engine.data import batches
from fl_lightning.engine.data.capture import BatchSamples
from fl_lightning.engine.data.copies import trained_on, warn_of_training_records
from fl_lightning.engine.data.federated import MIN_PUBLIC, public_size
from fl_lightning.engine.data.loaders import flattened, samples_of
from fl_lightning.engine.data.samples import DatasetSamples, Samples
from fl_lightning.engine.data.sampling import Batching, numbered_patients
from fl_lightning.engine.hosts.trainer.poisson_loader import PoissonLoader
from fl_lightning.engine.hosts.trainer.record_loader import RecordLoader
from fl_lightning.engine.processes import on_cpu
from fl_lightning.errors import UserError

log = logging.getLogger(__name__)

MOST_HELD_OUT, MOST_HELD_OUT_BYTES = 2500, 2**29
BATCH_SIZE = 50


def known_samples(loader: Any) -> DatasetSamples | None:
    """A loader's records, or None where it does not show them."""
    if isinstance(loader, PoissonLoader):
        return loader.samples
    try:
        samples = samples_of(loader) if isinstance(loader, DataLoader | RecordLoader) else None
    except UserError:
        return None
    return samples if isinstance(samples, DatasetSamples) else None


def transferred(module: LightningModule, batch: Any) -> Any:
    """The batch after all that the Trainer does to it on its way to `training_step`."""
    batch = module._on_before_batch_transfer(module.trainer.precision_plugin.convert_input(batch))
    return module._apply_batch_transfer_handler(batch)


def as_stepped(samples: DatasetSamples, module: LightningModule) -> DatasetSamples:
    """Records whose batches are as `training_step` gets them, but on the CPU."""
    return replace(samples, collate=lambda items: on_cpu(transferred(module, samples.collate(items))))


def batching_of(trainer: Trainer, every_n_steps: int | None, *, by_patient: bool = False) -> Batching:
    loader, accumulated = trainer.train_dataloader, trainer.accumulate_grad_batches
    per_epoch = trainer.num_training_batches / accumulated
    per_epoch = math.ceil(per_epoch) if math.isfinite(per_epoch) else max(trainer.max_steps, 1)
    steps = min(every_n_steps or per_epoch, per_epoch)
    if isinstance(loader, PoissonLoader):
        if accumulated > 1:
            raise UserError(
                "Poisson batches cannot be accumulated: a record could enter a step twice. Raise batch_size"
            )
        loader.patients = numbered_patients(loader.samples) if by_patient else None
        return Batching(
            len(loader.samples), loader.batch_size, steps, steps / per_epoch, poisson=True, patients=loader.patients
        )
    if by_patient:
        raise UserError("unit=patient draws whole patients, which this loader does not; use DPSGD.poisson(loader)")
    size = getattr(loader, "batch_size", None) or getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    size = (size or 1) * accumulated * trainer.world_size
    uses = _uses_per_pass(getattr(loader, "wrapped_loader", loader), trainer.world_size, per_epoch)
    samples = known_samples(loader) if type(getattr(loader, "batch_sampler", None)) is BatchSampler else None
    records = size * per_epoch if samples is None else len(samples)
    return Batching(records, min(size, records), steps, steps / per_epoch, uses_per_pass=uses)


def _uses_per_pass(loader: Any, processes: int, steps: int) -> int | None:
    if type(loader) is not DataLoader or type(loader.batch_sampler) is not BatchSampler:
        return None
    sampler: Any = loader.batch_sampler.sampler
    if type(sampler) is DistributedSampler and sampler.num_replicas == processes:
        if sampler.drop_last or len(sampler.dataset) % processes == 0:  # type: ignore[arg-type]
            return 1
        # Padding repeats the first records at the end. Twice in one step doubles the sensitivity, which costs four.
        return None if len(sampler.dataset) < processes else 2 if steps > 1 else 4  # type: ignore[arg-type]
    once = (
        type(sampler) is SequentialSampler
        or (type(sampler) is RandomSampler and not sampler.replacement and len(sampler) <= len(sampler.data_source))
        or (type(sampler) is SubsetRandomSampler and len(set(map(int, sampler.indices))) == len(sampler))
    )
    return 1 if once and processes == 1 else None


def validation_loaders(trainer: Trainer) -> list[Any]:
    source, loaders = trainer.fit_loop.epoch_loop.val_loop._data_source, trainer.val_dataloaders
    loaders = source.dataloader() if loaders is None and source.is_defined() else loaders
    return [] if loaders is None else flattened(loaders)


def held_out(trainer: Trainer, module: LightningModule) -> tuple[Samples | None, Samples | None]:
    """The public split and the test set, from the validation loader or, saying so, from the training data."""
    loader = next(iter(validation_loaders(trainer)), ())
    validation = _examples(loader, _untrained(loader, trainer.train_dataloader), module, may_iterate=True)
    if size := public_size(len(validation)):
        return validation.head(size), validation.subset(torch.arange(size, len(validation)))
    training = _examples(trainer.train_dataloader, known_samples(trainer.train_dataloader), module, may_iterate=False)
    if not len(training):
        return None, validation if len(validation) else None
    log.warning(
        "The validation loader has %d examples, fewer than %d, so the attacks take training examples as their public"
        " data%s. That favours the attacker.",
        len(validation),
        MIN_PUBLIC + 50,
        "" if len(validation) else " and are tested on training examples",
    )
    return training.head(500), validation if len(validation) else training


def _untrained(loader: Any, train_loader: Any) -> DatasetSamples | None:
    """A validation loader's records, less the training records among them as far as others are left."""
    samples, training = known_samples(loader), known_samples(train_loader)
    if not samples or not training or not (is_trained := trained_on([samples], [training], compare=True)[0]).any():
        return samples
    warn_of_training_records(is_trained)
    rest = samples.subset(torch.where(~is_trained)[0])
    return rest if public_size(len(rest)) else samples


def _examples(loader: Any, samples: DatasetSamples | None, module: LightningModule, *, may_iterate: bool) -> Samples:
    """Goes by the dataset where there is one: iterating would move the loader's own random state."""
    if samples is None:
        return BatchSamples.of(list(_first_batches(loader if may_iterate else (), module)))
    samples = samples.subset(Streams(0).shared("public").permutation(len(samples))).head(MOST_HELD_OUT)
    parts = list(_first_batches(samples.batches(BATCH_SIZE), module))
    if batches.can_concatenate(parts) and batches.size_of(parts[0]) == min(
        BATCH_SIZE, samples.batch_size, len(samples)
    ):
        return BatchSamples.of(parts)
    # Ragged, packed and time-major batches can only be made anew from their records.
    return as_stepped(samples, module)


def _first_batches(source: Iterable[Any], module: LightningModule) -> Iterator[Any]:
    count = size = 0
    for batch in source:
        batch = transferred(module, batch)
        yield on_cpu(batch)
        count, size = count + batches.size_of(batch), size + batches.inputs_of(batch).nbytes
        if count >= MOST_HELD_OUT or (size > MOST_HELD_OUT_BYTES and public_size(count)):
            return
