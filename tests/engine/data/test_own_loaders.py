"""A user's loader, batches and outputs mean under `Federation` what they mean under Lightning."""

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningDataModule
from strangers import FORMS, RandomModule, Stranger, quiet_trainer
from torch import nn
from torch.optim import SGD, lr_scheduler
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, TensorDataset, WeightedRandomSampler

from fl_lightning import Federation
from fl_lightning.callbacks import DPSGD, Eavesdropper
from fl_lightning.engine.data.batch_parts import resolve_parts
from fl_lightning.engine.data.batches import BatchParts
from fl_lightning.errors import UserError
from fl_lightning.toolkit.modules import logits_of

NUMBERED = TensorDataset(torch.arange(100.0)[:, None].expand(100, 6), torch.arange(100) % 3)


def batches_seen(data, *callbacks, **options):
    seen = []

    class Watches(Stranger):
        def on_train_batch_start(self, batch, batch_idx):
            seen.append(batch[0][:, 0].long().tolist())

    Federation(**{"rounds": 1, "batch_size": 30} | options, callbacks=callbacks).fit(Watches(), data)
    return seen


@pytest.mark.parametrize("shared_out", [False, True])
def test_a_samplers_weights_and_number_of_draws_are_followed(shared_out):
    loader = DataLoader(NUMBERED, 30, sampler=WeightedRandomSampler([1, 9] * 50, 2000))
    drawn = [number for batch in batches_seen(loader if shared_out else [loader], clients=2) for number in batch]
    assert len(drawn) == 2000
    assert sum(number % 2 for number in drawn) / 2000 == pytest.approx(0.9, abs=0.03)


def test_weights_without_replacement_draw_no_record_twice():
    (drawn,) = batches_seen([DataLoader(NUMBERED, sampler=WeightedRandomSampler([1, 99] * 50, 30, replacement=False))])
    assert len(set(drawn)) == 30
    assert sum(number % 2 for number in drawn) >= 27


@pytest.mark.parametrize(("size", "sizes"), [(30, [30, 30, 30]), (101, [100])])
def test_drop_last_is_followed_but_never_leaves_a_client_without_a_step(size, sizes):
    assert list(map(len, batches_seen([DataLoader(NUMBERED, size, drop_last=True)], batch_size=size))) == sizes


@pytest.mark.parametrize(
    "options",
    [
        {"batch_sampler": BatchSampler(range(0, 100, 4), 5, False)},
        {"batch_sampler": [list(range(0, 48, 4)), list(range(48, 100, 4))]},
        {"sampler": DistributedSampler(NUMBERED, 4, 0, shuffle=False)},
    ],
)
def test_only_the_records_that_a_sampler_draws_are_trained_on(options):
    assert sorted(batches_seen([DataLoader(NUMBERED, **options)])[0]) == list(range(0, 100, 4))


def test_what_is_not_followed_is_said(caplog):
    batches_seen([DataLoader(NUMBERED, 7, sampler=WeightedRandomSampler([1, 9] * 50, 100))], DPSGD(noise_multiplier=1))
    assert "not the loader's 7" in caplog.text
    assert "the sampler's weights are not used" in caplog.text


def test_a_data_modules_transfer_hook_runs_and_knows_the_stage():
    class Shifts(LightningDataModule):
        def train_dataloader(self):
            return DataLoader(NUMBERED)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] + 1000 * self.trainer.training, batch[1]

    assert min(map(min, batches_seen(Shifts(), clients=1))) == 1000


def test_a_data_modules_transfer_hook_takes_the_place_of_the_modules_as_under_a_trainer():
    seen = []

    class Shifts(LightningDataModule):
        def train_dataloader(self):
            return DataLoader(NUMBERED)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] + 1000, batch[1]

    class AlsoShifts(Stranger):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] + 50, batch[1]

        def on_train_batch_start(self, batch, batch_idx):
            seen.append(float(batch[0][:, 0].min()))

    Federation(rounds=1, clients=1).fit(AlsoShifts(), Shifts())
    assert min(seen) == 1000


def with_data(module, *columns):
    module.train_dataloader = module.val_dataloader = lambda: DataLoader(TensorDataset(*columns))
    return module


@pytest.mark.parametrize(
    ("classes", "finish", "loss"),
    [
        (1, lambda z: z.sigmoid(), lambda p, y: F.binary_cross_entropy(p, y[:, None].float())),
        (1, lambda z: torch.sigmoid(z).squeeze(1).clamp(1e-6, 1), lambda p, y: F.binary_cross_entropy(p, y.float())),
        (2, nn.Softmax(1), lambda p, y: F.nll_loss(p.log(), y)),
        (2, lambda z: z.log_softmax(1).exp(), lambda p, y: F.nll_loss(p.log(), y)),
        (2, lambda z: z.softmax(1)[:, 1], lambda p, y: F.binary_cross_entropy(p, y.float())),
        (2, lambda z: z.log_softmax(1), F.nll_loss),
    ],
)
def test_outputs_that_are_probabilities_get_the_modules_own_loss_and_accuracy(classes, finish, loss):
    class Probabilities(Stranger):
        def forward(self, x):
            return finish(self.head(x)[:, :classes])

        def training_step(self, batch, batch_idx):
            return loss(self(batch[0]), batch[1])

    x = torch.randn(100, 6)
    y = (x[:, 0] > 0.5).long()
    module = with_data(Probabilities(), x, y)
    metrics = Federation(rounds=3, clients=2).fit(module).metrics
    output = module(x).view(100, -1)
    predicted = output.argmax(1) if output.shape[1] > 1 else output[:, 0] > 0.5
    assert metrics["global/loss"] == pytest.approx(float(loss(module(x), y)), rel=1e-4)
    assert metrics["global/accuracy"] == pytest.approx(float((predicted == y).float().mean()))


def test_logits_that_happen_to_lie_between_0_and_1_stay_logits():
    gated = nn.Sequential(nn.Sigmoid(), nn.Linear(1, 1))
    nn.init.constant_(gated[1].weight, 0.5), nn.init.zeros_(gated[1].bias)
    assert logits_of(gated, torch.zeros(2, 1)).tolist() == [[0.25], [0.25]]


def test_the_modules_own_metrics_stand_and_keep_their_reduction():
    class Own(Stranger):
        def validation_step(self, batch, batch_idx):
            self.log("accuracy", 0.123)
            self.log("examples", float(len(batch[1])), reduce_fx="sum")

    metrics = Federation(rounds=1).fit(with_data(Own(), torch.randn(140, 6), torch.arange(140) % 3)).metrics
    assert (metrics["global/accuracy"], metrics["global/examples"]) == pytest.approx((0.123, 140))


class Tabular(Stranger):
    def forward(self, numeric, categorical):
        return self.head(numeric) + 9 * F.one_hot((categorical + 1) % 3, 3)

    def training_step(self, batch, batch_idx):
        return 1e-6 * F.cross_entropy(self(*batch[:2]), batch[2])


@pytest.mark.parametrize(("key", "warns"), [("attention_mask", False), ("decoder_input_ids", False), ("weights", True)])
def test_a_standard_hugging_face_batch_leaves_no_doubt(key, warns, caplog):
    resolve_parts(BatchParts(), Stranger(), {name: torch.ones(2, 3) for name in ("input_ids", key, "labels")})
    assert ("taken for the inputs" in caplog.text) == warns


def test_a_batch_of_three_parts_is_read_by_forward_or_as_the_user_says(caplog):
    numeric, categorical = torch.randn(30, 6), torch.arange(30) % 3
    module = with_data(Tabular(), numeric, categorical, (categorical + 1) % 3)
    assert Federation(rounds=1).fit(module).metrics["global/accuracy"] == 1
    assert "[0, 1] are taken for the inputs and [2] for the labels" in caplog.text

    module = with_data(Stranger(), numeric, categorical, Stranger()(numeric).argmax(1))
    module.training_step = lambda batch, batch_idx: F.cross_entropy(module(batch[0]), batch[2])
    module.configure_optimizers = lambda: SGD(module.parameters(), lr=0)
    assert Federation(rounds=1, batch_inputs=0, batch_labels=-1).fit(module).metrics["global/accuracy"] == 1
    with pytest.raises(UserError, match=r"batch_labels names 'y', but the parts of a batch are \[0, 1, 2\]"):
        Federation(batch_labels="y").fit(module)


@pytest.mark.parametrize("form", ["time-major", "mapping", "dataclass", "packed"])
def test_ragged_batches_are_evaluated_and_tapped_in_both_loops(form):
    records = [(torch.randint(1, 11, (1 + n % 7 + n // 100,)), torch.tensor(n % 3)) for n in range(200)]
    module = RandomModule(["lstm"], form, tied=False, sparse=False, reduction="mean")
    loader = DataLoader(records, 100, collate_fn=FORMS[form][0])
    module.train_dataloader = module.val_dataloader = lambda: loader
    metrics = (
        Federation(rounds=2, clients=2, batch_size=100, callbacks=[Eavesdropper(strategies=["raw"])])
        .fit(module)
        .metrics
    )
    assert 0 < metrics["global/loss"] < 3
    trainer = quiet_trainer(Eavesdropper(strategies=["raw"]), max_epochs=2, limit_val_batches=0)
    trainer.fit(module)
    assert trainer.callback_metrics["eavesdropper/raw/error"] < 1e-9


@pytest.mark.parametrize(
    ("scheduler", "rates"),
    [
        (lambda o: lr_scheduler.StepLR(o, 1, 0.5), [1, 1, 0.5, 0.5, 0.25, 0.25]),
        (
            lambda o: {"scheduler": lr_scheduler.LambdaLR(o, lambda s: s / 8), "interval": "step"},
            [s / 8 for s in range(6)],
        ),
    ],
)
def test_a_schedule_follows_the_rounds_if_asked_and_otherwise_warns(scheduler, rates, caplog):
    seen = []

    class Scheduled(Stranger):
        def configure_optimizers(self):
            return [optimizer := SGD(self.parameters(), lr=1e-3)], [scheduler(optimizer)]

        def on_before_optimizer_step(self, optimizer):
            seen.append(1e3 * optimizer.param_groups[0]["lr"])

    Federation(rounds=3, batch_size=50, schedule="run").fit(Scheduled(), [DataLoader(NUMBERED, 50)])
    assert seen == pytest.approx(rates)
    assert not caplog.text
    Federation(rounds=3, batch_size=50).fit(Scheduled(), [DataLoader(NUMBERED, 50)])
    assert "starts anew in every round" in caplog.text


def test_a_step_that_reshapes_its_inputs_before_forward_is_scored_as_a_classifier():
    class Flattens(Stranger):
        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self(batch[0].flatten(1)), batch[1])

    x, y = torch.randn(60, 2, 3), torch.arange(60) % 3
    metrics = Federation(rounds=1).fit(module := with_data(Flattens(), x, y)).metrics
    assert metrics["global/accuracy"] == pytest.approx(float((module(x.flatten(1)).argmax(1) == y).float().mean()))


def test_a_step_without_an_index_may_call_its_module_anything():
    class Terse(Stranger):
        def training_step(me, batch):
            return F.cross_entropy(me(batch[0]), batch[1])

    loaders, terse, usual = [DataLoader(NUMBERED, 50)], Terse(), Stranger()
    for module in (terse, usual):
        Federation(rounds=1, batch_size=50).fit(module, loaders)
    assert torch.equal(terse.head.weight, usual.head.weight)


def test_monais_random_transforms_follow_the_seed(monai):

    def seen(seed):
        noise = monai.transforms.RandGaussianNoised(0, prob=1, std=100)
        to_pair = monai.transforms.Compose([noise, lambda item: (torch.as_tensor(item[0].numpy()), item[1])])
        dataset = monai.data.Dataset([dict(enumerate(NUMBERED[row])) for row in range(10)], to_pair)
        return batches_seen([DataLoader(dataset, 30)], seed=seed)

    assert seen(0) == seen(0)
    assert sorted(seen(0)[0]) != sorted(seen(1)[0])
