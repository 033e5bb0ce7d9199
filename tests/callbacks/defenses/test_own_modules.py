"""What a module or a callback does outside the noisy step is undone or refused, and a loss means what it says."""

import types

import numpy as np
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, StochasticWeightAveraging
from strangers import LR, ROWS, Stranger, by_loop, by_product, error_against_loop, parameters, quiet_trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fl_lightning import Contract, FederatedCallback, Federation, Stage
from fl_lightning.callbacks import DPSGD, ClientDP, FedProx, MembershipInference, StaircaseResponse
from fl_lightning.engine.module import guard
from fl_lightning.errors import UserError
from fl_lightning.models import Classifier
from helpers import Plain, Spy, digits, fit

WAYS = pytest.mark.parametrize("way", ["federation", "poisson"])
DATA = TensorDataset(*(torch.stack(column) for column in zip(*ROWS, strict=True)))


def with_step(step):
    return type("Own", (Stranger,), {"training_step": lambda self, batch, batch_idx: step(self, *batch)})


class Holder:
    peak = 1.0


def keeping(store, read, write):
    class Keeps(Stranger):
        on_class = [1.0]  # noqa: RUF012

        def __init__(self):
            super().__init__()
            self.kept = store()

        def forward(self, x):
            before = read(self)
            write(self, max(before, float(x.abs().max())))
            return self.head(x / before)

    return Keeps


STORES = {
    "number": (lambda: 1.0, lambda m: m.kept, lambda m, v: setattr(m, "kept", v)),
    "new attribute": (lambda: None, lambda m: getattr(m, "new", 1.0), lambda m, v: setattr(m, "new", v)),
    "list": (lambda: [1.0], lambda m: m.kept[-1], lambda m, v: m.kept.append(v)),
    "nested": (lambda: ({"a": [1.0]},), lambda m: m.kept[0]["a"][0], lambda m, v: m.kept[0]["a"].insert(0, v)),
    "tensor": (lambda: torch.ones(()), lambda m: float(m.kept), lambda m, v: m.kept.data.fill_(v)),
    "array": (lambda: np.ones(1), lambda m: float(m.kept[0]), lambda m, v: m.kept.fill(v)),
    "object": (Holder, lambda m: m.kept.peak, lambda m, v: setattr(m.kept, "peak", v)),
    "namespace": (lambda: types.SimpleNamespace(a=1.0), lambda m: m.kept.a, lambda m, v: setattr(m.kept, "a", v)),
    "hparams": (lambda: None, lambda m: m.hparams.get("a", 1.0), lambda m, v: m.hparams.update(a=v)),
    "class list": (lambda: None, lambda m: m.on_class[-1], lambda m, v: m.on_class.append(v)),
    "class": (lambda: None, lambda m: m.on_class[0], lambda m, v: setattr(type(m), "on_class", [v])),
    "layer": (lambda: None, lambda m: getattr(m.head, "a", 1.0), lambda m, v: setattr(m.head, "a", v)),
}


@WAYS
@pytest.mark.parametrize("store", STORES)
def test_an_attribute_passes_nothing_between_records_steps_or_into_the_model(store, way):
    kind = keeping(*STORES[store])
    module = kind()
    assert torch.allclose(by_product(module, ROWS, way), by_loop(Stranger(), ROWS), atol=1e-6)
    assert STORES[store][1](module) == 1


@pytest.mark.parametrize("store", STORES)
def test_an_attribute_passes_nothing_between_clients(store):
    def updates(outlier):
        spy, first = Spy(), [(ROWS[0][0] * outlier, ROWS[0][1])]
        module = keeping(*STORES[store])()
        fit(ClientDP(noise_multiplier=1), spy, module=module, data=[DataLoader(first), DataLoader(ROWS)], rounds=1)
        return spy.rounds[0].received[1], STORES[store][1](module)

    (plain, _), (after_outlier, left) = updates(1), updates(100)
    assert torch.equal(plain, after_outlier)
    assert left == 1


def test_the_user_is_told_which_attribute_is_undone(caplog):
    by_product(keeping(*STORES["number"])(), ROWS, "federation")
    assert caplog.text.count("kept changed during training") == 1


def test_an_attack_that_is_scored_on_members_leaves_nothing_of_them_in_the_model():
    class Caches(Plain):
        def forward(self, x):
            self.last = x
            return super().forward(x)

    module, _ = fit(ClientDP(noise_multiplier=0.1), MembershipInference(), module=Caches(), rounds=1)
    assert not hasattr(module, "last")


HOOKS = ["on_train_start", "on_train_epoch_start", "on_train_batch_start", "on_after_backward"]
HOOKS += ["on_before_optimizer_step", "on_train_batch_end", "on_train_epoch_end", "on_train_end"]


@WAYS
@pytest.mark.parametrize("hook", HOOKS)
def test_a_trained_parameter_written_by_hand_is_refused_and_put_back(hook, way):
    def write(self, *_):
        self.head.bias.data[0] = 77.0

    module = type("Writes", (Stranger,), {hook: write})()
    with pytest.raises(UserError, match=r"head\.bias changed during training"):
        by_product(module, ROWS, way)
    assert module.head.bias[0] != 77


class WithLargeFrozenWeights(Stranger):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Parameter(torch.randn(1024, 256).T, requires_grad=False)


WRITES = {
    "one value": lambda weight: weight.data[200, 1000].add_(1e-6),
    "two rows swapped": lambda weight: weight.data[:2].copy_(weight.data[:2].flip(0)),
    "through numpy": lambda weight: weight.data.numpy()[7].fill(0),
    "other memory": lambda weight: setattr(weight, "data", weight.data * 2),
    "the same memory in another shape": lambda weight: setattr(weight, "data", weight.data.T),
}


@pytest.mark.parametrize("write", WRITES)
def test_large_frozen_weights_written_by_hand_are_refused_and_put_back(write):
    hooks = {"on_train_batch_start": lambda self, *_: WRITES[write](self.frozen)}
    module = type("Writes", (WithLargeFrozenWeights,), hooks)()
    with pytest.raises(UserError, match="frozen changed during training"):
        by_product(module, ROWS, "federation", steps=1)
    assert torch.equal(module.frozen, WithLargeFrozenWeights().frozen)


def test_the_guard_does_not_read_its_copy_of_large_frozen_weights_while_they_keep_still(monkeypatch):
    compared, same_values = [], guard.same_values
    monkeypatch.setattr(guard, "same_values", lambda *pair: compared.append(pair[0].numel()) or same_values(*pair))
    by_product(WithLargeFrozenWeights(), ROWS, "federation")
    assert max(compared) == 18


@pytest.mark.parametrize("hook", ["on_train_epoch_end", "on_train_end"])
def test_under_a_trainer_nothing_is_written_after_a_clients_noise(hook):
    module = type("Writes", (Stranger,), {hook: lambda self: self.head.bias.data.fill_(77.0)})()
    with pytest.raises(UserError, match=r"head\.bias changed during training"):
        quiet_trainer(ClientDP(noise_multiplier=1), max_epochs=2).fit(module, DataLoader(DATA, 4))


@pytest.mark.parametrize("callback", [lambda: DPSGD(noise_multiplier=1), lambda: ClientDP(noise_multiplier=1)])
def test_a_checkpoint_holds_no_extra_state_from_training(callback):
    class Stores(keeping(*STORES["number"])):
        def get_extra_state(self):
            return self.kept

        def set_extra_state(self, state):
            self.kept = state

    trainer = quiet_trainer(callback(), ModelCheckpoint(".", "last"), max_epochs=1, enable_checkpointing=True)
    trainer.fit(Stores(), DataLoader(DATA, 4))
    assert torch.load("last.ckpt", weights_only=True)["state_dict"]["_extra_state"] == 1


def test_weight_averaging_may_follow_dp_sgd():
    dp = DPSGD(noise_multiplier=1)
    quiet_trainer(dp, StochasticWeightAveraging(0.1, 1), max_epochs=3).fit(Stranger(), DataLoader(DATA, 4))
    assert dp.epsilon > 0


@WAYS
@pytest.mark.parametrize("interface", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm_trains_and_keeps_its_norm_at_one(interface, way):
    module = Stranger()
    interface(module.head)
    before = float(module.training_step(DATA.tensors, 0))
    by_product(module, ROWS, way, clip=0.2, steps=25)
    assert float(module.eval().training_step(DATA.tensors, 0)) < 0.9 * before
    assert float(torch.linalg.matrix_norm(module.head.weight, 2)) == pytest.approx(1, abs=0.1)


class Listed(Stranger):
    def __init__(self):
        super().__init__()
        self.decayed = [self.head.weight]

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + 0.1 * sum(p.square().sum() for p in self.decayed)


class Masked(Stranger):
    def __init__(self):
        super().__init__()
        self.head.weight.register_hook(lambda gradient: gradient * (torch.arange(6) % 2))


class Transfers(Stranger):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] * 2, batch[1]


@WAYS
@pytest.mark.parametrize(
    ("make", "reference"),
    [
        (Listed, None),
        (Masked, None),
        (Transfers, with_step(lambda m, x, y: F.cross_entropy(m(2 * x), y))),
        (with_step(lambda m, x, y: F.cross_entropy(m(x), y[:, None].squeeze())), Stranger),
        (with_step(lambda m, x, y: F.cross_entropy(m(x), y[:, None].squeeze(), reduction="sum")), Stranger),
        (with_step(lambda m, x, y: F.cross_entropy(m(x), y, torch.tensor([1.0, 9, 1]), reduction="none").mean()), None),
        (
            with_step(lambda m, x, y: F.cross_entropy(m(x), y, reduction="sum") + m.head.bias.abs().sum()),
            with_step(lambda m, x, y: F.cross_entropy(m(x), y) + m.head.bias.abs().sum() / len(ROWS)),
        ),
    ],
)
def test_ordinary_steps_match_the_loop(make, reference, way):
    assert error_against_loop(make, ROWS, way, reference=reference) < 1e-4


def test_a_module_and_a_trainer_from_pytorch_lightning():
    methods = {name: vars(Stranger)[name] for name in ("forward", "training_step", "configure_optimizers")}

    def old():
        module = type("Old", (pytorch_lightning.LightningModule,), methods)()
        module.head = Stranger().head
        return module

    assert error_against_loop(old, ROWS, "federation", reference=Stranger) < 1e-4
    module, dp = old(), DPSGD(noise_multiplier=0, clip=0.3)
    quiet_trainer(dp, kind=pytorch_lightning.Trainer, max_epochs=2).fit(module, DataLoader(DATA, 8))
    assert torch.allclose(parameters(module), by_loop(Stranger(), ROWS), atol=1e-6)


def by_hand_weights(module, x, y):
    weights = torch.tensor([1.0, 9, 1])[y]
    return (weights * F.cross_entropy(module(x), y, reduction="none")).sum() / weights.sum()


def contrastive(module, x, y):
    return F.cross_entropy(module(x) @ module(x + 0.1).T, torch.arange(len(x)))


@WAYS
@pytest.mark.parametrize(
    ("step", "remedy"),
    [
        (lambda m, x, y: nn.CrossEntropyLoss(torch.tensor([1.0, 9, 1]))(m(x), y), 'reduction="none"'),
        (lambda m, x, y: F.nll_loss(m(x).log_softmax(1), y, torch.tensor([1.0, 9, 1])), 'reduction="none"'),
        (by_hand_weights, r"\(weights \* losses\)\.mean\(\)"),
        (lambda m, x, y: F.cross_entropy(m(x), y) + m(x).softmax(1).mean(0).square().sum() * 9, "ties a batch's"),
    ],
)
def test_a_loss_that_is_no_sum_over_records_is_refused_with_the_line_that_works(step, remedy, way):
    with pytest.raises(UserError, match=remedy):
        by_product(with_step(step)(), ROWS, way)
    assert torch.allclose(
        by_product(with_step(step)(), ROWS, way, check_gradients=False), by_loop(with_step(step)(), ROWS), atol=1e-5
    )


@WAYS
@pytest.mark.parametrize("checks", [True, False])
def test_a_loss_with_no_gradient_for_one_record_is_refused_with_no_way_around(way, checks):
    with pytest.raises(UserError, match="only noise would be trained"):
        by_product(with_step(contrastive)(), ROWS, way, check_gradients=checks)


def test_a_mean_over_tokens_trains_and_says_how_records_count(caplog):
    tagger = with_step(lambda m, x, y: F.cross_entropy(m(x).flatten(0, 1), y.flatten()))
    records = [(torch.randn(5, 6), torch.where(torch.arange(5) <= n % 5, n % 3, -100)) for n in range(8)]
    assert error_against_loop(tagger, records, "federation") < 1e-4
    assert "records count equally" in caplog.text


@pytest.mark.parametrize("clipping", ["sample", "batch"])
@pytest.mark.parametrize("poison", [float("inf"), float("nan"), 1e30])
@pytest.mark.parametrize("kind", ["shipped", "own", "raises"])
def test_weights_that_overflow_on_one_record_neither_stop_the_run_nor_break_the_clip(kind, poison, clipping):
    def trained(records):
        network = nn.Sequential(nn.Linear(6, 3), nn.ReLU(), nn.Linear(3, 3))
        with torch.no_grad():
            # Only a record whose first value is above 50 opens the ReLU.
            network[0].weight.zero_()[:, 0], network[0].bias[:] = 1e20, -5e21
            network[2].weight.copy_(torch.eye(3) * (poison if poison == 1e30 else 1e19)).neg_()[0].neg_()
            network[2].bias.zero_()
        step = {"raises": lambda m, x, y: F.binary_cross_entropy(m(x).softmax(1)[:, 0], (y == 1).float())}.get(kind)
        module = Classifier(network, lr=LR) if kind == "shipped" else (with_step(step) if step else Stranger)()
        module.head = None if kind == "shipped" else network
        spy = Spy()
        dp = DPSGD(noise_multiplier=0, clip=0.3, clipping=clipping)
        fit(dp, spy, module=module, data=[DataLoader(records)], rounds=1, batch_size=99)
        return spy.rounds[0].received[0] / LR * (len(records) if clipping == "sample" else 1)

    target = (torch.tensor([100.0 if poison == 1e30 else poison, 0, 0, 0, 0, 0]), torch.tensor(1))
    if kind == "raises" and poison != 1e30:
        target[0][0] = 1e4
    assert float((trained([*ROWS, target]) - trained(ROWS)).norm()) <= (0.3 if clipping == "sample" else 0.6) * 1.001


def test_a_norm_that_cancels_in_float32_is_still_clipped():
    data = digits(12, samples_per_client=1)
    layers = nn.Conv2d(1, 32, 4, 4), nn.Conv2d(32, 32, 1), nn.GroupNorm(32, 32), nn.Flatten(), nn.Linear(128, 10)
    network, spy = nn.Sequential(*layers).requires_grad_(False), Spy()
    layers[0].bias.fill_(3e3), layers[1].bias.zero_(), layers[4].weight.mul_(10)
    layers[1].weight.sub_(layers[1].weight.mean(1, keepdim=True)).mul_(1e-3).requires_grad_(True)
    fit(DPSGD(noise_multiplier=0), spy, module=Classifier(network, lr=1.0), data=data, rounds=1)
    assert 0.9 < max(float(update.norm()) for update in spy.rounds[0].received.values()) <= 1.001


@pytest.mark.parametrize("defence", [ClientDP(noise_multiplier=1, noise_at="client"), StaircaseResponse()])
def test_a_client_whose_update_is_not_finite_sends_a_blank_one(defence):
    records = [(torch.full((6,), torch.inf), torch.tensor(0)), *ROWS]
    assert parameters(fit(defence, module=Stranger(), data=[DataLoader(records)])[0]).isfinite().all()


def proximal(key, hook):
    def start(self, trainer, module):
        self.start = [p.detach().clone() for p in module.parameters()]

    def pull(self, trainer, module, *_):
        for p, start in zip(module.parameters(), self.start, strict=True):
            p.grad += 0.7 * (p.detach() - start)

    return type(
        key, (FederatedCallback,), {"contract": Contract(Stage.LOCAL_TRAINING), "on_train_start": start, hook: pull}
    )()


class Proximal(Stranger):
    def training_step(self, batch, batch_idx):
        squares = sum(
            (p - q.detach()).square().sum() for p, q in zip(self.parameters(), START.parameters(), strict=True)
        )
        return super().training_step(batch, batch_idx) + 0.7 / 2 * squares


START = Stranger()


@WAYS
@pytest.mark.parametrize("key", ["Aaa", "Zzz"])
@pytest.mark.parametrize("hook", ["on_after_backward", "on_before_optimizer_step"])
def test_a_callbacks_gradient_term_is_kept_whatever_its_key_or_hook(hook, key, way):
    found = by_product(Stranger(), ROWS, way, proximal(key, hook), clip=100, steps=4)
    assert torch.allclose(found, by_loop(Proximal(), ROWS, clip=100, steps=4), atol=1e-5)


@pytest.mark.parametrize("private", [False, True])
def test_fedprox_equals_the_loss_term(private):
    callbacks = [FedProx(mu=0.7), *[DPSGD(noise_multiplier=0, clip=100)] * private]
    module = Stranger()
    Federation(rounds=1, steps=4, batch_size=8, callbacks=callbacks).fit(module, [DataLoader(DATA)])
    assert torch.allclose(parameters(module), by_loop(Proximal(), ROWS, clip=100, steps=4), atol=1e-5)
    assert (parameters(module) - by_loop(Stranger(), ROWS, clip=100, steps=4)).norm() > 0.05


@WAYS
def test_gradient_hooks_cannot_bring_data_round_the_noise(way):
    class Stashes(Stranger):
        mean = torch.zeros(6)

        def on_train_batch_start(self, batch, batch_idx):
            self.mean = batch[0].mean(0)

        def on_after_backward(self):
            self.head.weight.grad += self.mean

    class Smuggler(FederatedCallback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            self.mean = batch[0].mean(0)

        def on_before_optimizer_step(self, trainer, module, optimizer):
            module.head.weight.grad += self.mean

    class Adversarial(Stranger):
        def on_after_backward(self):
            self.training_step(DATA.tensors, 0).backward()

    assert torch.allclose(by_product(Stashes(), ROWS, way), by_loop(Stranger(), ROWS), atol=1e-6)
    with pytest.raises(UserError, match="Smuggler is handed the batch"):
        by_product(Stranger(), ROWS, way, Smuggler())
    with pytest.raises(UserError, match="run again between the backward pass"):
        by_product(Adversarial(), ROWS, way)
    assert not nn.modules.module._global_forward_pre_hooks


@WAYS
def test_a_tensor_that_only_the_optimizer_knows_is_refused(way):
    class Hidden(Stranger):
        def configure_optimizers(self):
            return torch.optim.SGD([*self.parameters(), torch.zeros(5, requires_grad=True)], lr=LR)

    with pytest.raises(UserError, match=r"shape \(5,\) that is not among"):
        by_product(Hidden(), ROWS, way)


@pytest.mark.parametrize(
    ("name", "hook", "held_out", "cause"),
    [
        ("train_value_loss", "training_step", True, "monitors 'train_value_loss'"),
        ("val_loss", "training_step", True, "monitors 'val_loss'"),
        ("val_loss", "validation_step", False, "validation loader holds training records"),
    ],
)
def test_early_stopping_goes_by_where_a_metric_comes_from(name, hook, held_out, cause):
    def step(self, batch, batch_idx):
        self.log(name, loss := F.cross_entropy(self(batch[0]), batch[1]))
        return loss

    module = type("Logs", (Stranger,), {"validation_step": lambda *_: None, hook: step})()
    validation = DataLoader(TensorDataset(*(t.clone() for t in DATA.tensors)) if held_out else DATA)
    with pytest.raises(UserError, match=cause):
        quiet_trainer(DPSGD(noise_multiplier=1), EarlyStopping(name), max_epochs=2).fit(
            module, DataLoader(DATA, 4), validation
        )


def test_records_come_through_worker_processes():
    module = Stranger()
    quiet_trainer(DPSGD(noise_multiplier=0, clip=0.3), max_epochs=2).fit(module, DataLoader(DATA, 8, num_workers=1))
    assert torch.allclose(parameters(module), by_loop(Stranger(), ROWS), atol=1e-6)
