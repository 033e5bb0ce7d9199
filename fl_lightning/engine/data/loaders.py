"""Federates what an ordinary Lightning project has: a data module, loaders or datasets."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from fl_lightning.engine.api.streams import Streams
from fl_lightning.engine.data.federated import (
    Federable,
    FederatedData,
    check_patients_apart,
    iid_shares,
    take_public,
)
from fl_lightning.engine.data.samples import DatasetSamples, LoaderHabits, Samples
from fl_lightning.engine.lightning_classes import DATA_MODULES, has_own
from fl_lightning.errors import UserError

log = logging.getLogger(__name__)

Split = Callable[[Samples], Sequence[Tensor]]
TRANSFER_HOOKS = ("on_before_batch_transfer", "on_after_batch_transfer")


def as_federated(source: Any, clients: int, seed: int) -> FederatedData:
    """`source` is federated data, a data module, one loader to share out, or a list with a loader for each client."""
    if isinstance(source, FederatedData):
        return source
    if isinstance(source, Federable):
        return source.federate(clients, seed)
    if isinstance(source, list | tuple):
        return FederatedData(clients=[samples_of(loader) for loader in source])
    return from_loaders(source, lambda train: iid_shares(train, clients, seed), seed)


def from_loaders(source: Any, split: Split, seed: int) -> FederatedData:
    """Shares out the training set of a loader, or of anything with Lightning's `*_dataloader` methods."""
    loaders = _loaders_of(source, seed) if hasattr(source, "train_dataloader") else {"train": source}
    train = loaders.pop("train")
    if isinstance(train, list | tuple):
        clients = [_with_hooks(samples_of(loader), source, "train") for loader in train]
    else:
        pooled = _with_hooks(samples_of(train), source, "train")
        clients = [pooled.subset(positions) for positions in split(pooled)]
    held_out = {name: _with_hooks(samples_of(_first(loader, name)), source, name) for name, loader in loaders.items()}
    public, test = take_public(held_out.get("val"), held_out.get("test"))
    validation, whole_test = held_out.get("val"), held_out.get("test") or held_out.get("val")
    data = FederatedData(clients=clients, test=test, public=public, validation=validation, whole_test=whole_test)
    check_patients_apart(data)
    return data


def samples_of(source: Any) -> Samples:
    """The records that a loader or a dataset gives, with the loader's way of collating and drawing them."""
    if isinstance(source, Samples):
        return source
    source = getattr(source, "wrapped_loader", source)
    dataset: Any = source.dataset if isinstance(source, DataLoader) else source
    if isinstance(dataset, IterableDataset | list | tuple | dict) and not isinstance(source, DataLoader):
        raise UserError(f"expected one DataLoader or map-style dataset, got {type(source).__name__}")
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise UserError(f"{type(dataset).__name__} has no length and no index; clients need a map-style dataset")
    if not isinstance(source, DataLoader):
        return DatasetSamples(dataset, torch.arange(len(dataset)))
    if source.batch_sampler is None:
        raise UserError("a DataLoader with batch_size=None does not show its records; give it a batch size")
    indices, habits = _drawn_by(source.batch_sampler)
    return DatasetSamples(dataset, indices.sort().values, source.collate_fn, habits)


def _drawn_by(batch_sampler: Any) -> tuple[Tensor, LoaderHabits]:
    if type(batch_sampler) is not BatchSampler:
        indices = torch.tensor([int(index) for batch in batch_sampler for index in batch]).unique()
        return indices, LoaderHabits(batch_sampler=type(batch_sampler).__name__)
    sampler: Any = batch_sampler.sampler
    habits = LoaderHabits(batch_size=batch_sampler.batch_size, drop_last=batch_sampler.drop_last)
    if isinstance(sampler, WeightedRandomSampler):
        indices, weights = torch.where(sampler.weights > 0)[0], sampler.weights
    elif isinstance(sampler, RandomSampler) and (sampler.replacement or len(sampler) != len(sampler.data_source)):
        indices, weights = torch.arange(len(sampler.data_source)), torch.ones(len(sampler.data_source))
    else:
        return _indices_of(sampler), habits
    return indices, replace(habits, weights=weights, replacement=sampler.replacement, draws=len(sampler) / len(indices))


def _indices_of(sampler: Any) -> Tensor:
    if isinstance(sampler, SequentialSampler | RandomSampler):
        return torch.arange(len(sampler))
    if isinstance(sampler, DistributedSampler):
        # With as many replicas as processes it serves DDP, and otherwise it cuts out one client's part.
        processes = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        whole = sampler.num_replicas == processes
        return torch.arange(len(sampler.dataset)) if whole else torch.tensor(list(sampler))  # type: ignore[arg-type]
    # A sampler over some indices is a usual way to split one dataset into training and validation loaders.
    chosen = sampler.indices if isinstance(sampler, SubsetRandomSampler) else sampler
    if not isinstance(chosen, Sequence | Tensor | np.ndarray):
        raise UserError(f"cannot tell which records {type(sampler).__name__} uses; pass a loader over a Subset of them")
    return torch.as_tensor(chosen, dtype=torch.long)


def _loaders_of(source: Any, seed: int) -> dict[str, Any]:
    Streams(seed).seed_globals("data")
    source.prepare_data()
    source.setup("fit")
    if not has_own(source, "train_dataloader"):
        raise UserError(f"{type(source).__name__} has no train_dataloader; pass the data to fit")
    loaders = {"train": source.train_dataloader()}
    if has_own(source, "val_dataloader"):
        loaders["val"] = source.val_dataloader()
    if has_own(source, "test_dataloader"):
        if isinstance(source, DATA_MODULES):
            source.setup("test")
        loaders["test"] = source.test_dataloader()
    return {name: loader for name, loader in loaders.items() if loader is not None}


def _first(loaders: Any, name: str) -> Any:
    if not isinstance(loaders, list | tuple) or not loaders:
        return loaders
    if len(loaders) > 1:
        log.warning("Only the first of the %d loaders of %s_dataloader is used.", len(loaders), name)
    return loaders[0]


def _with_hooks(samples: Samples, source: Any, stage: str) -> Samples:
    """A data module's transfer hooks become a part of collating. A LightningModule's own run when it is trained."""
    hooked = isinstance(source, DATA_MODULES) and any(has_own(source, hook) for hook in TRANSFER_HOOKS)
    if not hooked or not isinstance(samples, DatasetSamples):
        return samples
    return replace(samples, collate=_HookedCollate(samples.collate, source, stage))


@dataclass(frozen=True)
class _HookedCollate:
    collate: Callable[[list], Any]
    data_module: Any
    stage: str

    def __call__(self, items: list) -> Any:
        module, batch, trainer = self.data_module, self.collate(items), self.data_module.trainer
        stages = {"training": "train", "validating": "val", "testing": "test", "sanity_checking": "", "predicting": ""}
        module.trainer = SimpleNamespace(**{flag: stage == self.stage for flag, stage in stages.items()})
        try:
            return module.on_after_batch_transfer(module.on_before_batch_transfer(batch, 0), 0)
        finally:
            module.trainer = trainer
