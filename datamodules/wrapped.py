"""Shares out the training set of any LightningDataModule."""

from dataclasses import dataclass, replace

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor

from fl_lightning.datamodules.options import DataOptions
from fl_lightning.datamodules.partition import partition, trim
from fl_lightning.datamodules.task import with_settings
from fl_lightning.engine.api.streams import Streams
from fl_lightning.engine.data.batches import inputs_of, labels_of
from fl_lightning.engine.data.federated import FederatedData, Task, check_patients_apart
from fl_lightning.engine.data.loaders import from_loaders
from fl_lightning.engine.data.samples import Samples
from fl_lightning.errors import UserError


@dataclass(kw_only=True, eq=False)
class WrappedDataModule(DataOptions):
    """Partitions `source`'s training loader. If it returns a list of loaders, each of them is a client."""

    source: LightningDataModule

    def federate(self, clients: int, seed: int) -> FederatedData:
        def split(train: Samples) -> list[Tensor]:
            if self.partition == "natural":
                raise UserError("data.partition=natural needs train_dataloader to return one loader a site")
            rows = Streams(0).shared("limit").permutation(len(train))[: self.train_samples]
            labels = torch.zeros(len(rows)) if self.partition in ("auto", "iid") else _labels(train.subset(rows))
            if labels is None:
                raise UserError(f"data.partition={self.partition} needs class labels in each batch; use iid")
            return [rows[part] for part in partition(labels, clients, self, seed, train.subset(rows).patients)]

        data = from_loaders(self.source, split, seed)
        check_patients_apart(data)
        parts = [
            trim(torch.arange(len(samples)), client, self, seed, samples.patients)
            for client, samples in enumerate(data.clients)
        ]
        if self.positive is not None or self.sensitivity is not None or self.class_weights is not None:
            held_out = data.validation or data.test
            data.task = with_settings(infer_task(data), self, _labels(held_out) if held_out else None)
        return replace(
            data,
            clients=[samples.subset(kept) for samples, (kept, _) in zip(data.clients, parts, strict=True)],
            client_tests={c: data.clients[c].subset(held) for c, (_, held) in enumerate(parts) if len(held)},
            test=data.test.head(self.test_samples) if data.test and self.test_samples else data.test,
            private=self.public != "all",
            held_out=data.validation or data.whole_test or data.test,
            held_out_is_public=self.public != "none",
            balances_classes=self.class_weights == "balanced",
            whole_test=None if self.test_samples else data.whole_test,
        )


def infer_task(data: FederatedData) -> Task:
    """Reads every label, to size a shipped model for data that does not describe itself."""
    found = [_labels(samples) for samples in data.sets()]
    if any(labels is None for labels in found):
        raise UserError("the shipped models need class labels in each batch; give your own by model.class_path")
    labels = torch.cat([labels for labels in found if labels is not None])
    classes = labels.shape[1] if labels.ndim == 2 else int(labels.max()) + 1
    shape = tuple(inputs_of(data.clients[0].head(1).whole()).shape[1:])
    return Task(shape, tuple(map(str, range(classes))), multilabel=labels.ndim == 2)


def _labels(samples: Samples) -> Tensor | None:
    parts = []
    for batch in samples.batches(256):
        labels = labels_of(batch)
        if labels is None or (labels != labels.long()).any():
            return None
        parts.append(labels.long().reshape(len(labels), -1).squeeze(1))
    return torch.cat(parts)
