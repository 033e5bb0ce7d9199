"""The base of the shipped data modules: a corpus in memory, its held-out sets, and the clients' shares."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from fl_lightning.datamodules.corpus import Corpus, Split
from fl_lightning.datamodules.options import DataOptions
from fl_lightning.datamodules.partition import partition, trim
from fl_lightning.engine.api.streams import Streams
from fl_lightning.engine.data.federated import FederatedData, Task, take_public
from fl_lightning.engine.data.samples import ArraySamples, Samples
from fl_lightning.errors import UserError
from fl_lightning.settings import setting

TEST_FRACTION = 0.2
VALIDATION_FRACTION = 0.1


@dataclass(kw_only=True, eq=False)
class FederatedDataModule(DataOptions, LightningDataModule):
    """Subclasses implement `load`. `Federation` calls `federate`; a stock Trainer gets the pooled data."""

    batch_size: int = setting(64, "Batch size of the loaders for a stock Trainer", at_least=1)

    def __post_init__(self) -> None:
        LightningDataModule.__init__(self)
        super().__post_init__()

    def load(self) -> Corpus:
        raise NotImplementedError

    @cached_property
    def corpus(self) -> Corpus:
        """The loaded data, with `test` as the split that is reported."""
        corpus = self.load()
        train, validation, test = corpus.train, corpus.validation, corpus.test
        if test is None and validation is not None and self.evaluate_on == "test":
            validation, test = None, validation
        if test is None and validation is None:
            train, test = train.held_out(TEST_FRACTION, "test")
        if self.evaluate_on == "validation":
            if validation is None and corpus.shuffled:
                cut = round(len(train) * (1 - VALIDATION_FRACTION))
                train, validation = train[:cut], train[cut:]
            elif validation is None:
                train, validation = train.held_out(VALIDATION_FRACTION, "validation")
            validation, test = None, validation
        if test is None or not len(test):
            raise UserError(f"{self.root} has too few examples ({len(train)}) to hold any out for testing")

        def prepared(split: Split, limit: int | None) -> Split:
            if limit is not None and limit < len(split):
                fair = slice(limit) if corpus.shuffled else Streams(0).shared("limit").permutation(len(split))[:limit]
                split = split[fair]
            return split.resized(self.image_size)

        return replace(
            corpus,
            train=prepared(train, self.train_samples),
            validation=prepared(validation, self.test_samples) if validation else None,
            test=prepared(test, self.test_samples),
        )

    @property
    def task(self) -> Task:
        corpus, train = self.corpus, self.corpus.train
        return Task(tuple(train.inputs.shape[1:]), corpus.class_names, train.labels.ndim == 2, corpus.medical)

    def federate(self, clients: int, seed: int) -> FederatedData:
        corpus, train = self.corpus, _samples(self.corpus.train)
        assert corpus.test is not None
        public, test = take_public(_samples(corpus.validation) if corpus.validation else None, _samples(corpus.test))
        natural = self.partition == "natural"
        if not natural:
            parts = partition(corpus.train.labels, clients, self, seed)
        elif corpus.train.sites is None:
            raise UserError("data.partition=natural needs data that comes by site: a folder tree site/class/image")
        else:
            parts = [torch.where(corpus.train.sites == site)[0] for site in range(len(corpus.site_names))]

        shares: list[Samples] = []
        tests: dict[int, Samples] = {}
        for client, part in enumerate(parts):
            if not len(part):
                raise UserError(f"site '{corpus.site_names[client]}' has no training images")
            kept, held = trim(part, client, self, seed)
            shares.append(train.subset(kept))
            if len(held):
                tests[client] = train.subset(held)
            elif natural and corpus.test.sites is not None and test is not None:
                own = torch.where(corpus.test.sites[test.indices] == client)[0]
                tests |= {client: test.subset(own)} if len(own) else {}
        return FederatedData(
            clients=shares,
            test=test,
            public=public,
            client_tests=tests,
            site_names=corpus.site_names if natural else (),
            task=self.task,
            private=corpus.private,
        )

    def train_dataloader(self) -> DataLoader:
        return self._loader(self.corpus.train, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return self._loader(self.corpus.validation or self.corpus.test, shuffle=False)

    def test_dataloader(self) -> DataLoader:
        return self._loader(self.corpus.test, shuffle=False)

    def _loader(self, split: Split | None, *, shuffle: bool) -> DataLoader:
        assert split is not None
        rows: list = list(range(len(split)))
        return DataLoader(rows, self.batch_size, shuffle, collate_fn=_Collate(_samples(split)))  # type: ignore[arg-type]


@dataclass
class _Collate:
    samples: ArraySamples

    def __call__(self, rows: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        return self.samples.batch(torch.tensor(rows))


def _samples(split: Split) -> ArraySamples:
    return ArraySamples.of(split.inputs, split.labels)
