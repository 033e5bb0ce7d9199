"""The base of the shipped data modules: a corpus, its held-out sets, and the clients' shares."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fl_lightning.datamodules.corpus import Corpus, Split
from fl_lightning.datamodules.images.reading import ImageReading
from fl_lightning.datamodules.options import DataOptions
from fl_lightning.datamodules.partition import partition, trim
from fl_lightning.datamodules.splitting import (
    TEST_FRACTION as TEST_FRACTION,
    VALIDATION_FRACTION as VALIDATION_FRACTION,
    fitted,
    prepare,
    read,
)
from fl_lightning.datamodules.task import with_settings
from fl_lightning.engine.data.federated import FederatedData, Task, take_public
from fl_lightning.engine.data.samples import Arrays, ArraySamples, Samples
from fl_lightning.errors import UserError
from fl_lightning.settings import setting


@dataclass(kw_only=True, eq=False)
class FederatedDataModule(DataOptions, LightningDataModule):
    """Subclasses implement `load`. `Federation` calls `federate`; a stock Trainer gets the pooled data.

    It takes the config's `data` keys.
    """

    batch_size: int = setting(64, "Batch size of the loaders for a stock Trainer", at_least=1)

    def __post_init__(self) -> None:
        LightningDataModule.__init__(self)
        super().__post_init__()

    def load(self) -> Corpus:
        """Every example, decoded, in the splits that the files give it."""
        return read(fitted(self.catalogue(), self), self)

    def catalogue(self) -> Corpus:
        """Stands in for `load` where examples are costly to decode: a corpus with a `source`, and nothing read."""
        raise NotImplementedError

    @cached_property
    def corpus(self) -> Corpus:
        """The examples that a run uses, with `test` as the split that is reported."""
        has_own_load = getattr(self.load, "__func__", None) is not FederatedDataModule.load
        return prepare(self.load() if has_own_load else self.catalogue(), self)

    @property
    def task(self) -> Task:
        corpus, train = self.corpus, self.corpus.train
        task = Task(tuple(train.inputs.shape[1:]), corpus.class_names, train.labels.ndim == 2, corpus.medical)
        held_out = corpus.validation or corpus.test
        return with_settings(task, self, held_out.labels if held_out else None)

    @property
    def by_site(self) -> bool:
        """Whether each site is one client."""
        return self.partition == "natural"

    def federate(self, clients: int, seed: int) -> FederatedData:
        corpus = self.corpus
        train = self._samples(corpus.train)
        whole_test = self._samples(corpus.test) if corpus.test else None
        validation = self._samples(corpus.validation) if corpus.validation else None
        public, test = take_public(validation, whole_test)
        shares: list[Samples] = []
        tests: dict[int, Samples] = {}
        whole_tests: dict[int, Samples] = {}
        for client, part in enumerate(self._parts(clients, seed)):
            patients = None if corpus.train.patients is None else corpus.train.patients[part]
            kept, held = trim(part, client, self, seed, patients)
            shares.append(train.subset(kept))
            if len(held):
                tests[client] = train.subset(held)
            elif self.by_site and corpus.test and corpus.test.sites is not None:
                tests |= _site_test(test, corpus.test.sites, client)
                whole_tests |= _site_test(whole_test, corpus.test.sites, client)
        return FederatedData(
            clients=shares,
            test=test,
            public=public,
            client_tests=tests,
            site_names=corpus.site_names if self.by_site else (),
            task=self.task,
            private=corpus.private and self.public != "all",
            validation=(validation or whole_test) if self.sensitivity else None,
            whole_test=whole_test,
            whole_client_tests=whole_tests,
            preprocessing=self._preprocessing(),
            decided_by_training=corpus.decided_by_training,
        )

    def train_dataloader(self) -> DataLoader:
        return self._loader(self.corpus.train, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return self._loader(self.corpus.validation or self.corpus.test, shuffle=False)

    def test_dataloader(self) -> DataLoader:
        return self._loader(self.corpus.test, shuffle=False)

    def _parts(self, clients: int, seed: int) -> list[Tensor]:
        train, names = self.corpus.train, self.corpus.site_names
        if not self.by_site:
            return partition(train.labels, clients, self, seed, train.patients)
        if train.sites is None:
            raise UserError(
                "data.partition=natural needs data that comes by site: a folder tree site/class/image, site folders"
                " with a table each, or data.columns.site"
            )
        parts = [torch.where(train.sites == site)[0] for site in range(len(names))]
        for name, part in zip(names, parts, strict=True):
            if not len(part):
                raise UserError(f"site '{name}' has no training examples")
        return parts

    def _preprocessing(self) -> dict[str, Any]:
        corpus, inputs = self.corpus, self.corpus.train.inputs
        reading = corpus.reading
        if inputs.ndim == 4 and inputs.dtype == torch.uint8:
            reading = ImageReading.ending_at(inputs.shape[1:], reading if isinstance(reading, ImageReading) else None)
        return reading.as_dict() if reading else {"kind": "rows"}

    def _samples(self, split: Split) -> ArraySamples:
        patients = None if self.corpus.some_patients_unknown else split.patients
        return ArraySamples(Arrays(split.inputs, split.labels, patients=patients), torch.arange(len(split)))

    def _loader(self, split: Split | None, *, shuffle: bool) -> DataLoader:
        assert split is not None
        rows = _Rows(self._samples(split), self.corpus.decided_by_training)
        return DataLoader(rows, self.batch_size, shuffle, collate_fn=rows.collate)


@dataclass(eq=False)
class _Rows(Dataset):
    """Its items are row numbers, so that a batch is one look-up."""

    samples: ArraySamples
    decided_by_training: str | None

    @property
    def patients(self) -> Tensor | None:
        return self.samples.patients

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> int:
        return range(len(self))[index]

    def collate(self, rows: list[int]) -> tuple[Tensor, Tensor]:
        return self.samples.batch(torch.tensor(rows))


def _site_test(test: Samples | None, sites: Tensor, site: int) -> dict[int, Samples]:
    assert test is not None
    own = torch.where(sites[test.indices] == site)[0]
    return {site: test.subset(own)} if len(own) else {}
