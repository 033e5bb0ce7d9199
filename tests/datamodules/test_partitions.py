import random

import numpy as np
import pytest
import torch

from fl_lightning.datamodules.options import DataOptions
from fl_lightning.datamodules.partition import partition
from fl_lightning.errors import UserError
from helpers import digits


def split(labels, clients, seed=0, **options):
    return partition(labels, clients, DataOptions(**options), seed)


@pytest.mark.parametrize("kind", ["iid", "dirichlet", "shards"])
def test_any_partition_is_disjoint_complete_and_leaves_no_client_empty(kind):
    for seed in range(30):
        rng = random.Random(seed)
        count = rng.randint(1, 300)
        labels, clients = torch.randint(rng.randint(1, 12), (count,)), rng.randint(1, count)
        parts = split(labels, clients, seed, partition=kind, alpha=10 ** rng.uniform(-3, 2))
        assert len(parts) == clients and all(map(len, parts))
        assert torch.cat(parts).sort().values.tolist() == list(range(count))


@pytest.mark.parametrize(("alpha", "clients", "classes"), [(0.01, 100, 10), (0.3, 1000, 100)])
def test_extreme_dirichlet_splits_end_with_no_empty_client(alpha, clients, classes):
    assert min(map(len, split(torch.arange(50_000) % classes, clients, partition="dirichlet", alpha=alpha))) >= 1


def test_dirichlet_shares_have_their_variance_and_shards_have_few_classes():
    labels = torch.arange(100_000) % 100
    shares = np.array(
        [
            torch.bincount(labels[part], minlength=100) / 1000
            for part in split(labels, 10, partition="dirichlet", alpha=0.5)
        ]
    )
    assert shares.var() == pytest.approx(0.1 * 0.9 / (10 * 0.5 + 1), rel=0.15)
    assert max(len(labels[part].unique()) for part in split(labels, 50, partition="shards")) == 2


def test_more_clients_than_samples_is_refused():
    with pytest.raises(UserError, match=r"more clients \(4\) than training samples \(3\)"):
        split(torch.zeros(3), 4)


def test_clients_their_tests_the_public_split_and_the_test_set_share_no_image():
    data = digits(client_test_fraction=0.2, samples_per_client=100)
    images = torch.cat([samples.whole()[0] for samples in data.sets()])
    assert len(images.unique(dim=0)) == len(images) and len(data.public) >= 100
    assert [len(client) for client in data.clients] == [100] * 5 and all(
        len(test) in (53, 54) for test in data.client_tests.values()
    )
    assert data.clients[0].arrays.inputs.dtype == torch.uint8 and (images.min(), images.max()) == (-1, 1)
    assert torch.equal(digits(seed=1).test.indices, data.test.indices)


def test_validation_data_is_neither_trained_on_nor_part_of_the_test_set():
    tuning, final = digits(evaluate_on="validation"), digits()
    images = torch.cat([samples.whole()[0] for samples in (*tuning.clients, tuning.test, final.test)])
    assert len(images.unique(dim=0)) == len(images)
