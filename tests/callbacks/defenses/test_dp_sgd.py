import copy
import sys

import dp_accounting as reference
import pytest
import torch
import torch.nn.functional as F
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from torch import nn
from torchmetrics import Accuracy

from fl_lightning.callbacks import DPSGD, AdaptiveRDP, ClientDP, StaircaseResponse
from fl_lightning.engine.gradients.sample_gradients import SampleGradients
from fl_lightning.errors import UserError
from fl_lightning.models import Classifier
from fl_lightning.models.networks import ResidualBlock
from fl_lightning.privacy.accounting import Gaussian, epsilon_of
from helpers import Plain, Spy, classifier, digits, fit, weights


class Penalized(Plain):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(()))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]) * self.temperature, batch[1]) + 0.1 * self.net[1].weight.square().sum()


class Bookkeeping(Plain):
    def __init__(self):
        super().__init__()
        self.accuracy, self.losses = Accuracy("multiclass", num_classes=10), []

    def training_step(self, batch, batch_idx):
        self.accuracy(self(batch[0]), batch[1])
        self.losses.append(super().training_step(batch, batch_idx))
        return self.losses[-1]

    def on_train_epoch_end(self):
        self.log("epoch_loss", torch.stack(self.losses).mean())
        self.log("batches", len(self.losses))
        self.losses.clear()


class Unvectorizable(Plain):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.log("loss", loss.item())
        return loss


def sample_gradients(module, images, labels):
    module = copy.deepcopy(module)
    module.log = lambda *_, **__: None
    losses = [
        module.training_step((image[None].to(module.dtype), label[None]), 0)
        for image, label in zip(images, labels, strict=True)
    ]
    return torch.stack(
        [torch.cat([g.flatten() for g in torch.autograd.grad(loss, module.parameters())]) for loss in losses]
    )


def one_step(module, count=8):
    """The update with half the examples clipped, the loop's, and the clip."""
    data, spy = digits(1, samples_per_client=count), Spy()
    gradients = sample_gradients(module, *data.clients[0].whole())
    precision = "64-true" if module.dtype == torch.float64 else "32-true"
    clip = float(gradients.norm(dim=1).quantile(0.5))
    fit(
        DPSGD(noise_multiplier=0, clip=clip),
        spy,
        module=copy.deepcopy(module),
        data=data,
        rounds=1,
        precision=precision,
    )
    expected = -0.1 * (gradients * (clip / gradients.norm(dim=1, keepdim=True)).clamp(max=1)).mean(0)
    return spy.rounds[0].records[0]["increment"], expected, clip


@pytest.mark.parametrize(
    ("build", "vectorizes"),
    [
        (lambda: classifier("lenet5"), True),
        (lambda: classifier("cnn"), True),
        (lambda: classifier("mlp", norm="group"), True),
        (lambda: Classifier(nn.Sequential(ResidualBlock(1, 4, 2, "group"), nn.Flatten(), nn.Linear(64, 10))), True),
        (Penalized, True),
        (Bookkeeping, True),
        (Unvectorizable, False),
    ],
)
@pytest.mark.parametrize("has_fast_engine", [True, False])
def test_the_update_equals_a_loop_over_examples(build, vectorizes, has_fast_engine, monkeypatch):
    plans, found_to_vectorize, add = [], [], SampleGradients.add

    def noted(self, *arguments, **options):
        add(self, *arguments, **options)
        plans.append(self.plan)
        found_to_vectorize.append(self.plan.vectorizes())

    monkeypatch.setattr(SampleGradients, "add", noted)
    if not has_fast_engine:
        monkeypatch.setitem(sys.modules, "fl_lightning.engine.accelerate.services", None)
    found, expected, _ = one_step(build())
    assert (plans[-1].by_layers is not None) is has_fast_engine
    assert found_to_vectorize[-1] is vectorizes
    assert (found - expected).abs().max() < 1e-6
    assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("name", ["lenet5", "cnn"])
def test_the_update_equals_opacus(name):
    module = classifier(name)
    found, _, clip = one_step(module)
    before, wrapped = weights(module), GradSampleModule(module.network)
    optimizer = DPOptimizer(
        torch.optim.SGD(wrapped.parameters(), 0.1), noise_multiplier=0, max_grad_norm=clip, expected_batch_size=8
    )
    images, labels = digits(1, samples_per_client=8).clients[0].whole()
    F.cross_entropy(wrapped(images), labels).backward()
    optimizer.step()
    assert (weights(module) - before - found).abs().max() < 1e-6


def test_a_modules_own_bookkeeping_sees_each_batch_once():
    assert fit(DPSGD(noise_multiplier=1), module=Bookkeeping(), steps=1)[1].metrics["train/batches"] == 1


def test_a_model_built_to_overflow_the_norm_is_still_clipped():
    module = classifier()
    with torch.no_grad():
        module.network[1].weight *= 1e20
        module.network[3].weight *= 1e-20
    spy = Spy()
    fit(DPSGD(noise_multiplier=0, clip=1), spy, module=module, data=digits(1, samples_per_client=1), rounds=1)
    assert 0 < spy.rounds[0].records[0]["increment"].norm() <= 0.1001


@pytest.mark.parametrize(("clipping", "divisor"), [("sample", 8), ("batch", 1)])
def test_the_noise_in_the_message_is_what_the_ledger_recorded(clipping, divisor):
    class Idle(Plain):
        def training_step(self, batch, batch_idx):
            return 0 * super().training_step(batch, batch_idx)

    spy = Spy()
    outcome = fit(DPSGD(target_epsilon=2, clip=0.7, clipping=clipping), spy, module=Idle(), batch_size=8, rounds=4)[1]
    sent = torch.stack([message.values for notes in spy.rounds for message in notes.tapped.values()])
    sigma = outcome.metrics["dp_sgd/noise_multiplier"]
    assert float(sent.std()) == pytest.approx(0.1 * sigma * 0.7 * 4**0.5 / divisor, rel=0.02)
    assert torch.corrcoef(sent).fill_diagonal_(0).abs().max() < 0.15
    event = Gaussian(sigma, 0.25, 16) if clipping == "sample" else Gaussian(sigma / 2, 1, 4)
    assert 1.99 < outcome.metrics["dp_sgd/epsilon"] == epsilon_of([event], 1e-5) <= 2


@pytest.mark.parametrize(("announced", "deviation"), [(0.0, 100), (float("nan"), 100), (300.0, 300)])
def test_a_server_may_announce_more_noise_but_never_less(announced, deviation, monkeypatch):
    monkeypatch.setattr(DPSGD, "announce", lambda _: {"gradient_noise": announced})
    spy = Spy()
    fit(DPSGD(noise_multiplier=100), spy, data=digits(1, samples_per_client=32), rounds=1)
    assert float(spy.rounds[0].tapped[0].values.std()) == pytest.approx(0.1 * deviation / 32, rel=0.03)


def test_epsilon_covers_every_step_of_the_client_that_spent_most():
    data, spy = digits(3), Spy()
    data.clients = [client.head(size) for client, size in zip(data.clients, (20, 50, 100), strict=True)]
    outcome = fit(DPSGD(noise_multiplier=1.5), spy, data=data, rounds=5, clients_per_round=2, batch_size=10)[1]
    epsilons = []
    for client, size in enumerate((20, 50, 100)):
        steps = sum(client in notes.records for notes in spy.rounds) * size // 10
        event = reference.PoissonSampledDpEvent(10 / size, reference.GaussianDpEvent(1.5))
        epsilons.append(reference.pld.PLDAccountant().compose(event, steps).get_epsilon(1e-5))
    assert outcome.metrics["dp_sgd/epsilon"] == pytest.approx(max(epsilons), rel=0.01)


def test_batches_are_really_poisson():
    spy = Spy()
    fit(DPSGD(noise_multiplier=1), spy, data=digits(1, samples_per_client=50), steps=400, batch_size=2, rounds=1)
    sizes = torch.tensor([len(batch) for epoch in spy.rounds[0].records[0]["epochs"] for batch in epoch]).float()
    assert len(sizes) == 400 and (sizes == 0).any()
    assert (float(sizes.mean()), float(sizes.var())) == pytest.approx((2, 2 * 0.96), rel=0.2)


def test_huge_noise_gives_chance_and_no_noise_gives_plain_training_without_an_epsilon():
    options = {"data": digits(samples_per_client=64), "batch_size": 64, "epochs": 10, "rounds": 4}
    plain, outcome = fit(**options)
    assert outcome.metrics["global/accuracy"] > 0.5
    assert fit(DPSGD(noise_multiplier=1000), **options)[1].metrics["global/accuracy"] < 0.25
    module, outcome = fit(DPSGD(noise_multiplier=0, clip=1e6), **options)
    assert (weights(module) - weights(plain)).abs().max() < 1e-5
    assert outcome.metrics["dp_sgd/epsilon"] is None and "adds no noise" in outcome.privacy[0].sentence


def test_batch_clipping_bounds_the_step_and_logs_the_thesiss_figure_apart():
    spy, dp = Spy(), DPSGD(noise_multiplier=1e-6, clip=0.01, clipping="batch")
    metrics = fit(dp, spy, data=digits(samples_per_client=64), batch_size=64, steps=1, rounds=15, eval_every=15)[
        1
    ].metrics
    assert float(spy.rounds[0].records[0]["increment"].norm()) == pytest.approx(0.1 * 0.01, rel=1e-3)
    assert metrics["dp_sgd/paper_score"] == pytest.approx(8.31e6, rel=1e-3) and metrics["dp_sgd/epsilon"] > 3e13


def test_hooks_and_keys_are_as_at_the_start_after_many_rounds_and_a_second_fit():
    module, dp = classifier("cnn"), DPSGD(noise_multiplier=1)

    def traces():
        return [(set(vars(each)), len(each._forward_hooks), len(each._backward_hooks)) for each in module.modules()]

    before, keys = traces(), list(module.state_dict())
    for _ in range(2):
        fit(dp, module=module, data=digits(1, samples_per_client=4), rounds=20, eval_every=20)
    assert traces() == before
    assert list(module.state_dict()) == keys


PRIVATE = [DPSGD(noise_multiplier=1), ClientDP(noise_multiplier=1), AdaptiveRDP(), StaircaseResponse()]


@pytest.mark.parametrize("callback", PRIVATE)
@pytest.mark.parametrize(
    "layer",
    [
        nn.BatchNorm2d(1, affine=False),
        nn.BatchNorm2d(1, track_running_stats=False).eval(),
        nn.InstanceNorm2d(1, track_running_stats=True),
    ],
)
def test_layers_that_keep_or_mix_statistics_are_refused(callback, layer):
    module = Plain()
    module.net.insert(0, layer)
    with pytest.raises(UserError, match=r"BatchNorm.*model\.norm=group"):
        fit(callback, module=module)


@pytest.mark.parametrize("callback", PRIVATE)
def test_no_buffer_carries_data_past_the_noise(callback):
    class Remembering(Unvectorizable):
        def __init__(self):
            super().__init__()
            self.register_buffer("last", torch.zeros(64))

        def training_step(self, batch, batch_idx):
            self.last = batch[0][0].flatten()
            return super().training_step(batch, batch_idx)

    if isinstance(callback, DPSGD):
        with pytest.raises(UserError, match="last changed during training"):
            fit(callback, module=Remembering())
        return
    spy = Spy()
    module, _ = fit(callback, spy, module=Remembering(), data=digits(2, samples_per_client=3), rounds=1)
    assert not module.last.any() and not spy.rounds[0].tapped[0].buffers.numel()


@pytest.mark.parametrize("kind", [DPSGD, ClientDP])
@pytest.mark.parametrize("name", ["clip", "target_epsilon", "delta", "noise_multiplier"])
@pytest.mark.parametrize("value", [float("nan"), float("inf"), -1.0, True])
def test_bad_settings_are_refused_by_name(kind, name, value):
    with pytest.raises(UserError, match=f"^{name}"):
        kind(**({} if name == "noise_multiplier" else {"target_epsilon": 1}) | {name: value})


def test_both_or_neither_way_of_setting_the_noise_is_refused_and_a_large_delta_warns(caplog):
    for options in ({}, {"noise_multiplier": 1, "target_epsilon": 1}):
        with pytest.raises(UserError, match="exactly one"):
            DPSGD(**options)
    fit(DPSGD(noise_multiplier=1, delta=0.01), rounds=1)
    assert "above one over the 160 records" in caplog.text


def test_secure_noise_does_not_repeat_and_has_the_same_size():
    spies = [Spy(), Spy()]
    for spy in spies:
        fit(DPSGD(noise_multiplier=100), spy, secure_noise=True, rounds=1)
    first, second = (spy.rounds[0].tapped[0].values for spy in spies)
    assert float((first - second).std()) == pytest.approx(0.1 * 100 / 32 * 2**0.5, rel=0.02)


@pytest.mark.parametrize("callback", PRIVATE)
def test_a_frozen_parameter_that_is_written_by_hand_is_refused(callback):
    class Averaging(Plain):
        def on_train_batch_end(self, *_):
            self.teacher.data += self.net[3].bias.data

    module = Averaging()
    module.teacher = nn.Parameter(torch.zeros(10), requires_grad=False)
    with pytest.raises(UserError, match="teacher changed during training"):
        fit(callback, module=module)
