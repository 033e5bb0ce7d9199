"""Federates what an ordinary Lightning project has: a data module, loaders or datasets."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.utils.data import (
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
    check_enough,
    take_public,
)
from fl_lightning.engine.data.samples import DatasetSamples, Samples
from fl_lightning.errors import UserError

Split = Callable[[Samples], Sequence[Tensor]]


def as_federated(source: Any, clients: int, seed: int) -> FederatedData:
    """`source` is federated data, a data module, one loader to share out, or a list with a loader for each client."""
    if isinstance(source, FederatedData):
        return source
    if isinstance(source, Federable):
        return source.federate(clients, seed)
    if isinstance(source, list | tuple):
        return FederatedData(clients=[samples_of(loader) for loader in source])

    def split(train: Samples) -> Sequence[Tensor]:
        check_enough(len(train), clients)
        return Streams(seed).shared("partition").permutation(len(train)).tensor_split(clients)

    return from_loaders(source, split, seed)


def from_loaders(source: Any, split: Split, seed: int) -> FederatedData:
    """Shares out the training set of a loader, or of anything with Lightning's `*_dataloader` methods."""
    loaders: dict[str, Any] = {"train": source}
    if hasattr(source, "train_dataloader"):
        Streams(seed).seed_globals("data")
        source.prepare_data()
        source.setup("fit")
        if not is_overridden("train_dataloader", source):
            raise UserError(f"{type(source).__name__} has no train_dataloader; pass the data to fit")
        loaders = {"train": source.train_dataloader()}
        if is_overridden("val_dataloader", source):
            loaders["val"] = source.val_dataloader()
        if is_overridden("test_dataloader", source):
            if isinstance(source, LightningDataModule):
                source.setup("test")
            loaders["test"] = source.test_dataloader()
    train = loaders.pop("train")
    if isinstance(train, list | tuple):
        clients = [samples_of(loader) for loader in train]
    else:
        pooled = samples_of(train)
        clients = [pooled.subset(positions) for positions in split(pooled)]
    held_out = {name: samples_of(loader) for name, loader in loaders.items()}
    public, test = take_public(held_out.get("val"), held_out.get("test"))
    return FederatedData(clients=clients, test=test, public=public)


def samples_of(source: Any) -> Samples:
    if isinstance(source, Samples):
        return source
    dataset: Any = source.dataset if isinstance(source, DataLoader) else source
    if isinstance(dataset, IterableDataset | list | tuple | dict) and not isinstance(source, DataLoader):
        raise UserError(f"expected one DataLoader or map-style dataset, got {type(source).__name__}")
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise UserError(f"{type(dataset).__name__} has no length and no index; clients need a map-style dataset")
    if not isinstance(source, DataLoader):
        return DatasetSamples(dataset, torch.arange(len(dataset)))
    sampler: Any = source.sampler
    # A sampler over some indices is a usual way to split one dataset into training and validation loaders.
    chosen = sampler.indices if isinstance(sampler, SubsetRandomSampler) else sampler
    if isinstance(sampler, SequentialSampler | RandomSampler | DistributedSampler):
        chosen = range(len(dataset))
    elif isinstance(sampler, WeightedRandomSampler):
        chosen = torch.where(sampler.weights > 0)[0]
    if not isinstance(chosen, Sequence | Tensor | np.ndarray):
        raise UserError(f"cannot tell which records {type(sampler).__name__} uses; pass a loader over a Subset of them")
    return DatasetSamples(dataset, torch.as_tensor(chosen, dtype=torch.long).unique(), source.collate_fn)
