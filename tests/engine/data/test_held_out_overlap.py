"""Training records in a validation or test loader are noticed, and are kept from the attacks."""

import copy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset
from victims import wide

from fl_lightning import Contract, FederatedCallback, TrainerBridge, inputs_of
from fl_lightning.engine.data.copies import trained_on
from fl_lightning.engine.data.loaders import as_federated, samples_of
from helpers import fit

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
IMAGES = torch.rand(220, 1, 8, 8, generator=torch.Generator().manual_seed(0))


class Scans(Dataset):
    def __init__(self, images, augments):
        self.images, self.augments = images.numpy().copy(), augments

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return torch.from_numpy(self.images[index]) + self.augments * torch.rand(()), index % 10


class Files(Dataset):
    def __init__(self, folder, joins):
        Path(folder).mkdir(exist_ok=True)
        self.folder, self.names = folder, [f"{folder}/{row}" if joins else f"{row}.png" for row in range(30)]
        for name in self.names if joins else ():
            Path(name).touch()

    def __len__(self):
        return len(self.names)


class Onlooker(FederatedCallback):
    contract = Contract(attack=True)

    def on_federation_start(self, setup):
        self.public = setup.public(self.key)

    def on_score(self, scoring):
        decoys = scoring.data.decoys or scoring.data.test
        self.seen = torch.cat([inputs_of(samples.whole()) for samples in (self.public, decoys)])


SPLITS = {
    "the same items": lambda: (Subset(both := Scans(IMAGES, False), range(40)), both),
    "another transform": lambda: (Subset(Scans(IMAGES, True), range(40)), Scans(IMAGES, False)),
    "copies": lambda: (Scans(IMAGES[:40], False), Scans(IMAGES.flip(0), False)),
}


@pytest.mark.parametrize("host", ["federation", "trainer"])
@pytest.mark.parametrize("split", SPLITS)
def test_attacks_get_no_training_record_as_a_public_example_or_a_decoy(split, host, caplog):
    (train, held_out), attack = (DataLoader(own, 20) for own in SPLITS[split]()), Onlooker()
    if host == "trainer":
        Trainer(max_epochs=1, callbacks=[TrainerBridge(), attack], accelerator="cpu", **QUIET).fit(
            wide(), train, held_out
        )
    else:
        fit(attack, module=wide(), data=as_federated(train, 2, 0, validation=held_out), rounds=1)
    assert sorted(attack.seen[:, 0, 0, 0].tolist()) == sorted(IMAGES[40:, 0, 0, 0].tolist())
    assert "40 of 220 validation or test examples are training records" in caplog.text


def test_where_validation_is_the_training_set_the_public_split_comes_from_the_test_set():
    train, test = (DataLoader(Scans(images, False), 20) for images in (IMAGES[:120], IMAGES[120:]))
    data = replace(as_federated(train, 2, 0, validation=train), test=samples_of(test))
    fit(attack := Onlooker(), module=wide(), data=data, rounds=1)
    assert sorted(attack.seen[:, 0, 0, 0].tolist()) == sorted(IMAGES[120:, 0, 0, 0].tolist())


@pytest.mark.parametrize("joins", [False, True])
@pytest.mark.parametrize(("folder", "shared"), [("train", 30), ("other", 0)])
def test_two_datasets_over_the_same_files_are_known_without_reading_one(joins, folder, shared):
    training, held_out = samples_of(Files("train", joins)), samples_of(Files(folder, joins))
    assert trained_on([held_out], [training], compare=False)[0].sum() == shared


@pytest.mark.parametrize(("values", "shared"), [(3, 0), (10_000, 100)])
def test_equal_rows_are_copies_unless_chance_explains_them(values, shared):
    rows = torch.randint(values, (100, 3), generator=torch.Generator().manual_seed(0)).float()
    training, held_out = (samples_of(TensorDataset(copy.deepcopy(rows))) for _ in range(2))
    assert trained_on([held_out], [training], compare=True)[0].sum() == shared
