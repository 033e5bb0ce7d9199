"""What the bridge learns from a Trainer's loaders: how records are drawn, and examples for the attacks."""

import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
)

from fl_lightning.engine.api.streams import Streams
from fl_lightning.engine.bridge.poisson_loader import PoissonLoader
from fl_lightning.engine.data import batches
from fl_lightning.engine.data.federated import MIN_PUBLIC, public_size
from fl_lightning.engine.data.loaders import samples_of
from fl_lightning.engine.data.samples import Samples
from fl_lightning.engine.data.sampling import Batching
from fl_lightning.engine.processes import on_cpu
from fl_lightning.errors import UserError

log = logging.getLogger(__name__)

MOST_HELD_OUT, MOST_HELD_OUT_BYTES = 2500, 2**29


@dataclass(eq=False)
class BatchSamples(Samples):
    """Examples kept as one batch, as the training step would get them."""

    examples: Any
    indices: Tensor

    @classmethod
    def of(cls, parts: list[Any]) -> Self:
        examples = batches.concatenate(parts) if parts else torch.zeros(0)
        return cls(examples, torch.arange(batches.size_of(examples)))

    def batch(self, positions: Tensor) -> Any:
        return batches.select(self.examples, self.indices[positions])

    def subset(self, positions: Tensor) -> Self:
        return replace(self, indices=self.indices[positions])


def batching_of(trainer: Trainer, every_n_steps: int | None) -> Batching:
    loader, accumulated = trainer.train_dataloader, trainer.accumulate_grad_batches
    per_epoch = trainer.num_training_batches / accumulated
    per_epoch = math.ceil(per_epoch) if math.isfinite(per_epoch) else max(trainer.max_steps, 1)
    steps = min(every_n_steps or per_epoch, per_epoch)
    if isinstance(loader, PoissonLoader):
        if accumulated > 1:
            raise UserError(
                "Poisson batches cannot be accumulated: a record could enter a step twice. Raise batch_size"
            )
        return Batching(len(loader.samples), loader.batch_size, steps, steps / per_epoch, poisson=True)
    size = getattr(loader, "batch_size", None) or getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    size = (size or 1) * accumulated * trainer.world_size
    try:
        records = len(samples_of(loader)) if isinstance(loader, DataLoader) else size * per_epoch
    except UserError:
        records = size * per_epoch
    uses = _uses_per_pass(loader, trainer.world_size, per_epoch)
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


def held_out(trainer: Trainer, module: LightningModule) -> tuple[Samples | None, Samples | None]:
    """The public split and the test set, from the validation loader or, saying so, from the training data."""
    source = trainer.fit_loop.epoch_loop.val_loop._data_source
    loader = trainer.val_dataloaders or (source.dataloader() if source.is_defined() else None)
    loader = loader[0] if isinstance(loader, list | tuple) and loader and isinstance(loader[0], DataLoader) else loader
    validation = _examples(_batches_of(loader, may_iterate=True), module)
    if size := public_size(len(validation)):
        return validation.head(size), validation.subset(torch.arange(size, len(validation)))
    training = _examples(_batches_of(trainer.train_dataloader, may_iterate=False), module)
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


def _batches_of(loader: Any, *, may_iterate: bool) -> Iterable[Any]:
    """Goes by the dataset where there is one: iterating would move the loader's own random state."""
    try:
        samples = loader.samples if isinstance(loader, PoissonLoader) else None
        samples = samples_of(loader) if isinstance(loader, DataLoader) and loader.batch_sampler else samples
    except UserError:
        samples = None
    if samples is None:
        return loader if may_iterate and loader is not None else ()
    return samples.subset(Streams(0).shared("public").permutation(len(samples))).batches(50)


def _examples(source: Iterable[Any], module: LightningModule) -> BatchSamples:
    def limited() -> Iterator[Any]:
        count = size = 0
        for batch in source:
            batch = module._apply_batch_transfer_handler(module._on_before_batch_transfer(batch))
            yield on_cpu(batch)
            count, size = count + batches.size_of(batch), size + batches.inputs_of(batch).nbytes
            if count >= MOST_HELD_OUT or (size > MOST_HELD_OUT_BYTES and public_size(count)):
                return

    return BatchSamples.of(list(limited()))
