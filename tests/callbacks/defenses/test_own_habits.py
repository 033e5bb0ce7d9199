"""Ordinary habits of modules and callbacks that DP must neither break nor be broken by."""

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from strangers import FORMS, LR, ROWS, Stranger, by_loop, by_product, error_against_loop, parameters, quiet_trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate
from torchmetrics.classification import MulticlassAUROC, MulticlassF1Score

from fl_lightning import Federation, Gaussian, TrainerBridge, epsilon_of
from fl_lightning.callbacks import DPSGD, ClientDP
from fl_lightning.errors import UserError
from helpers import Spy, fit

WAYS = pytest.mark.parametrize("way", ["federation", "poisson"])
DATA = TensorDataset(*(torch.stack(column) for column in zip(*ROWS, strict=True)))


def having(**methods):
    return type("Own", (Stranger,), methods)


@pytest.mark.parametrize("kind", [DPSGD, ClientDP])
def test_a_module_may_hold_its_own_callback(kind):
    module = Stranger()
    module.dp = kind(noise_multiplier=4)
    Federation(rounds=2, callbacks=[module.dp]).fit(module, [DataLoader(DATA)])
    assert module.dp.epsilon == epsilon_of([Gaussian(4, 1, 2)], 1e-5)
    quiet_trainer(module.dp, max_epochs=2).fit(module, DataLoader(DATA, 8))
    assert module.dp.epsilon == epsilon_of([Gaussian(4, 1, 4)], 1e-5)


@pytest.mark.parametrize("kind", [DPSGD, ClientDP])
def test_a_parameter_that_a_client_unfreezes_is_refused_and_put_back(kind):
    module = having(
        on_train_epoch_start=lambda self: self.head.bias.requires_grad_(True),
        configure_optimizers=lambda self: torch.optim.SGD(self.parameters(), lr=LR),
    )()
    module.head.bias.requires_grad_(False)
    with pytest.raises(UserError, match=r"head\.bias changed during training"):
        Federation(callbacks=[kind(noise_multiplier=1)]).fit(module, [DataLoader(DATA)])
    assert torch.equal(module.head.bias, Stranger().head.bias)


def test_a_stored_optimizer_starts_anew_for_each_client():
    def updates(stored):
        module, spy = Stranger(), Spy()

        def build():
            optimizer = torch.optim.SGD(module.parameters(), lr=LR, momentum=0.9)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

        module.configure_optimizers = (lambda kept=build(): kept) if stored else build  # noqa: B008
        options = {"data": DataLoader(DATA), "clients": 3, "epochs": 2, "engine": "sequential"}
        fit(ClientDP(noise_multiplier=1), spy, module=module, **options)
        return torch.stack([update for notes in spy.rounds for update in notes.received.values()])

    assert torch.equal(updates(True), updates(False))


@pytest.mark.parametrize("poisson", [False, True])
def test_a_callback_that_looks_at_the_loader_changes_no_record(poisson):
    class Peeks(Callback):
        def on_train_batch_end(self, trainer, *_):
            next(iter(trainer.train_dataloader))

    def trained(*others):

        module, loader = Stranger(), DataLoader(DATA, 2)
        trainer = quiet_trainer(TrainerBridge(seed=0), DPSGD(noise_multiplier=0), *others, max_epochs=2)
        trainer.fit(module, DPSGD.poisson(loader) if poisson else loader)
        return parameters(module)

    assert torch.equal(trained(Peeks()), trained())


@pytest.mark.parametrize("kind", [DPSGD, ClientDP])
def test_a_buffer_filled_when_the_fit_ends_is_not_released(kind):
    module = having(on_fit_end=lambda self: self.mean.copy_(DATA.tensors[0].mean(0)))()
    module.register_buffer("mean", torch.zeros(6))
    try:
        quiet_trainer(kind(noise_multiplier=1), max_epochs=1).fit(module, DataLoader(DATA, 8))
    except UserError as error:
        assert "mean changed during training" in str(error)
    assert not module.mean.any()


class Scheduled(Stranger):
    def on_train_start(self):
        self.criterion = nn.CrossEntropyLoss(label_smoothing=0.1)

    def on_train_epoch_start(self):
        self.losses, self.scale = [], 0.5 + self.current_epoch

    def training_step(self, batch, batch_idx):
        self.losses.append(self.criterion(self(batch[0]) * self.scale, batch[1]))
        return self.losses[-1]

    def on_train_epoch_end(self):
        assert len(self.losses) == 1


@WAYS
def test_what_epoch_hooks_set_from_the_counters_alone_is_followed(way, caplog):
    reference = Scheduled()
    reference.on_train_start()
    for epoch in range(2):
        reference.losses, reference.scale = [], 0.5 + epoch
        by_loop(reference, ROWS, steps=1)
    assert torch.allclose(by_product(Scheduled(), ROWS, way), parameters(reference), atol=1e-6)
    assert "changed during training" not in caplog.text


@WAYS
@pytest.mark.parametrize(
    "source",
    [
        lambda module: float(DATA.tensors[0].max()),
        lambda module: float(next(iter(module.train_dataloader()))[0].max()),
        lambda module: float(module.trainer.callback_metrics.get("seen", 1.0)),
        lambda module: module.seen,
    ],
)
def test_what_epoch_hooks_take_from_the_data_is_undone_and_named(source, way, caplog):
    class Adapts(Stranger):
        scale = seen = 1.0

        def train_dataloader(self):
            return DataLoader(DATA)

        def on_train_epoch_start(self):
            self.scale = source(self)

        def training_step(self, batch, batch_idx):
            self.seen = float(batch[0].max())
            self.log("seen", self.seen)
            return F.cross_entropy(self(batch[0] / self.scale), batch[1])

    assert torch.allclose(by_product(Adapts(), ROWS, way), by_loop(Stranger(), ROWS), atol=1e-6)
    assert "scale" in caplog.text


@WAYS
def test_an_attribute_that_is_made_from_the_data_and_needed_is_refused_by_name(way):
    kind = having(
        on_train_start=lambda self: setattr(self, "centre", DATA.tensors[0].mean(0)),
        forward=lambda self, x: self.head(x - self.centre),
    )
    with pytest.raises(UserError, match="centre is made during training"):
        by_product(kind(), ROWS, way)


class Measures(Stranger):
    def __init__(self):
        super().__init__()
        self.f1, self.auroc = MulticlassF1Score(3, average=None), MulticlassAUROC(3)

    def training_step(self, batch, batch_idx):
        self.auroc.update(self(batch[0]), batch[1])
        self.log_dict({"f1": self.f1(self(batch[0]), batch[1])[0], "auroc": self.auroc.compute()})
        return super().training_step(batch, batch_idx)


needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")


class Scripted(Stranger):
    def __init__(self):
        super().__init__()
        self.head = torch.jit.script(self.head)


@WAYS
@pytest.mark.parametrize("make", [Measures, pytest.param(Scripted, marks=needs_torchscript)])
def test_metrics_of_any_shape_and_scripted_layers_train(make, way):
    assert error_against_loop(make, ROWS, way, reference=Stranger) < 1e-4


@WAYS
def test_only_what_the_optimizer_holds_shares_the_clip(way):
    def frozen():
        module = Stranger()
        module.head.weight.requires_grad_(False)
        return module

    bias_only = having(configure_optimizers=lambda self: torch.optim.SGD([self.head.bias], lr=LR))
    assert error_against_loop(bias_only, ROWS, way, reference=frozen) < 1e-4


def test_a_parameter_that_no_gradient_reaches_is_named(caplog):
    def step(self, batch, index):
        return F.cross_entropy(batch[0] @ self.head.weight.T.detach() + self.head.bias, batch[1])

    by_product(having(training_step=step)(), ROWS, "federation")
    assert "head.weight and 0 more" in caplog.text


@WAYS
def test_a_penalty_beside_a_summed_loss_counts_once_a_batch(way):
    def step(self, batch, index):
        return F.cross_entropy(self(batch[0]), batch[1], reduction="sum") + self.head.weight.square().sum()

    plain = having(training_step=step)()
    gradients = torch.autograd.grad(plain.training_step(default_collate(ROWS), 0), plain.parameters())
    expected = torch.cat([gradient.flatten() for gradient in gradients]) * LR / len(ROWS)
    trained = by_product(having(training_step=step)(), ROWS, way, clip=1e6, steps=1)
    assert torch.allclose(parameters(plain) - trained, expected, atol=1e-5)


@WAYS
def test_a_record_that_only_works_in_a_batch_adds_nothing_and_is_reported(way, caplog):
    def skipping(items):
        return default_collate([item for item in items if item is not None])

    found = by_product(Stranger(), [*ROWS, None], way, collate=skipping, steps=1) - parameters(Stranger())
    assert torch.allclose(found * 9 / 8, by_loop(Stranger(), ROWS, steps=1) - parameters(Stranger()), atol=1e-6)
    assert "some records add nothing" in caplog.text


def test_a_loss_that_means_nothing_on_one_record_is_refused_on_any_batch_form():
    def masked(self, batch, index):
        mask = batch[1] == 0
        return (self(batch[0]).square().sum(1) * mask).sum() / mask.sum()

    def contrastive(self, batch, index):
        codes = self(batch[0].mean(1))
        return F.cross_entropy(codes @ codes.T, torch.arange(len(codes)))

    with pytest.raises(UserError, match=r"clamp\(min=1\)"):
        by_product(having(training_step=masked)(), ROWS, "federation")
    ragged = [(torch.randn(length, 6), torch.tensor(0)) for length in range(1, 6)]
    with pytest.raises(UserError, match="ties a batch's records together"):
        by_product(having(training_step=contrastive)(), ragged, "federation", collate=FORMS["tuple"][0])


def test_a_step_that_squeezes_survives_poisson_batches_of_one_or_none():
    kind = having(training_step=lambda self, batch, index: F.cross_entropy(self(batch[0]), batch[1][:, None].squeeze()))
    dp = DPSGD(noise_multiplier=1)
    Federation(rounds=2, batch_size=1, callbacks=[dp]).fit(kind(), [DataLoader(DATA)])
    quiet_trainer(dp, max_epochs=2).fit(kind(), DPSGD.poisson(DataLoader(DATA, 1)))
    assert dp.epsilon == epsilon_of([Gaussian(1, 1 / 8, 32)], 1e-5)
