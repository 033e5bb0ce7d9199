import itertools
from dataclasses import dataclass, field, fields

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from fl_lightning import Capability, Contract, FederatedCallback, Stage, setting
from fl_lightning.callbacks import DynamicQuantization
from fl_lightning.engine.api.views import Tap
from fl_lightning.errors import UserError
from helpers import Plain, Spy, classifier, digits, fit, weights


def toy(name, contract, **hooks):
    return type(name, (FederatedCallback,), {"contract": contract, **hooks})()


def doubling(linear=True):
    def encode(self, message, turn):
        message.values = 2 * message.values + 1

    def decode(self, message, server):
        message.values = (message.values - 1) / 2

    keeps = {Capability.LINEAR_SUM} if linear else set()
    return toy("Doubling", Contract(Stage.RANDOMIZE, keeps=keeps), on_upload=encode, on_decode=decode)


def hiding():
    return toy("Hiding", Contract(Stage.MASK, removes={Capability.INDIVIDUAL_UPDATES}))


def test_hooks_run_in_stage_order_whatever_the_listed_order_and_decode_in_reverse():
    calls = []

    def noting(name, stage, *hooks):
        needs = {Capability.WHOLE_COHORT} if stage is Stage.MIX else set()
        methods = {hook: lambda self, *_, hook=hook: calls.append(f"{name}.{hook}") for hook in hooks}
        return toy(name, Contract(stage, needs=needs), **methods)

    callbacks = [
        noting("z", Stage.CLIP, "on_upload", "on_decode", "on_broadcast", "on_train_start", "on_local_end"),
        noting("a", Stage.MASK, "on_upload", "on_decode"),
        noting(
            "m",
            Stage.MIX,
            "on_wire",
            "on_mix",
            "on_receive",
            "on_sum",
            "on_release",
            "on_probe",
            "on_commit",
            "on_score",
        ),
    ]
    expected = "z.on_broadcast z.on_train_start z.on_local_end z.on_upload a.on_upload m.on_wire m.on_mix a.on_decode"
    expected += " z.on_decode m.on_receive m.on_sum m.on_release m.on_probe m.on_commit m.on_score"
    for order in itertools.permutations(callbacks):
        calls.clear()
        fit(*order, data=digits(1, samples_per_client=4), rounds=1)
        assert calls == expected.split()


def test_misdeclared_callbacks_are_refused():
    with pytest.raises(UserError, match=r"unknown hook 'on_uplaod'; did you mean 'on_upload'"):
        toy("Typo", Contract(), on_uplaod=lambda *_: None)
    with pytest.raises(UserError, match="no stage"):
        fit(toy("Stageless", Contract(), on_upload=lambda *_: None))
    with pytest.raises(UserError, match="not a FederatedCallback"):
        fit(ModelCheckpoint())
    with pytest.raises(UserError, match="two callbacks have the key"):
        fit(hiding(), hiding())


def test_the_validator_names_both_callbacks_and_the_need():
    curious = toy("Curious", Contract(Stage.RECEIVE, needs={Capability.INDIVIDUAL_UPDATES}, attack=True))
    with pytest.raises(UserError, match="curious cannot run with hiding: it needs each client's own message"):
        fit(curious, hiding())
    with pytest.raises(UserError, match="hiding cannot run with doubling: it needs messages that can be summed"):
        fit(doubling(linear=False), hiding())


@pytest.mark.parametrize("protocol", ["flip", "flop"])
def test_both_routes_give_the_weighted_mean(protocol):
    data = digits(4, partition="dirichlet", train_samples=200)
    for extra, sees_updates in (((), True), ((hiding(),), False)):
        spy = Spy()
        fit(doubling(), *extra, spy, data=data, protocol=protocol, rounds=1)
        notes = spy.rounds[0]
        mean = sum(len(data.clients[c]) * record["increment"].double() for c, record in notes.records.items()) / 200
        assert (notes.summed.values - mean).abs().max() < 3e-7
        assert bool(notes.received) == sees_updates


class Shift(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(3))

    def forward(self, x):
        return x + self.offset.sum()


@pytest.mark.parametrize("protocol", ["flip", "flop"])
def test_one_client_can_get_other_weights_and_extra_layers(protocol):
    optimized = {}

    def alter(self, delivery):
        if delivery.client == 1:
            delivery.weights, delivery.injected_module = delivery.weights + 0.05, Shift()

    def note(self, trainer, module):
        held = {id(each) for group in trainer.optimizers[0].param_groups for each in group["params"]}
        optimized[trainer.federated_turn.client] = held == {id(each) for each in module.parameters()}, len(held)

    spy, server = (
        Spy(),
        toy("Malicious", Contract(Stage.BROADCAST, attack=True), on_broadcast=alter, on_train_start=note),
    )
    module, _ = fit(server, spy, module=Plain(), protocol=protocol, rounds=1)
    increments = [record["increment"].double() for record in spy.rounds[0].records.values()]
    assert optimized == {0: (True, 4), 1: (True, 5), 2: (True, 4), 3: (True, 4), 4: (True, 4)}
    assert (
        torch.allclose(spy.rounds[0].summed.injected["front.offset"], increments[1][:3] / 5) and increments[1][0] != 0
    )
    mean = sum(each[-len(increments[0]) :] for each in increments) / 5
    assert (weights(module) - weights(Plain()) - mean).abs().max() < 1e-6
    assert list(module.state_dict()) == list(Plain().state_dict())


def test_records_reach_only_their_own_callback_and_never_the_wire():
    spy = Spy()
    fit(DynamicQuantization(bits=4), spy, rounds=1)
    message = spy.rounds[0].tapped[0]
    assert list(spy.rounds[0].records) == [0, 1, 2, 3, 4] and "saturated" not in spy.rounds[0].records[0]
    assert message.values.dtype == torch.uint8 and message.flags == {"saturated": False}
    assert [each.name for each in fields(Tap)] == ["round", "uniform_draw", "decode"]


def test_an_attack_that_writes_to_what_it_sees_changes_nothing():
    def spoil(self, seen, view):
        seen.values.zero_()

    hooks = dict.fromkeys(("on_wire", "on_receive", "on_sum", "on_release"), spoil)
    assert torch.equal(weights(fit(toy("Vandal", Contract(Stage.WIRE, attack=True), **hooks))[0]), weights(fit()[0]))


def test_a_replay_has_the_same_cohort_and_data_but_fresh_noise_and_no_effect():
    def noise(self, message, turn):
        message.values = message.values + 0.01 * turn.streams.private("noise", turn.client).normal_like(message.values)

    sums = []
    prober = toy(
        "Prober", Contract(attack=True), on_probe=lambda _, p: sums.extend(p.replay(n, lambda _: None) for n in "ab")
    )
    spy = Spy()
    fit(prober, spy, rounds=1, clients_per_round=3, batch_size=8)
    assert torch.equal(sums[0].values, spy.rounds[0].summed.values)
    noisy = toy("Noisy", Contract(Stage.RANDOMIZE), on_upload=noise)
    probed = weights(fit(noisy, prober, DynamicQuantization(bits=16))[0])
    assert (sums[-1].values - sums[-2].values).std() == pytest.approx(0.01 * (2 / 5) ** 0.5, rel=0.05)
    assert torch.equal(probed, weights(fit(noisy, DynamicQuantization(bits=16))[0]))


@dataclass(kw_only=True, eq=False)
class Counting(FederatedCallback):
    step: int = setting(1, "Added in each round", at_least=1)
    seen: list = field(default_factory=list)

    def on_federation_start(self, setup):
        self.total = 0

    def on_commit(self, commit):
        self.total += self.step
        commit.log("total", self.total)

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state_dict):
        self.total = state_dict["total"]


def test_state_is_saved_and_a_second_fit_starts_afresh(tmp_path):
    counting = Counting(step=2)
    fit(counting, rounds=3, checkpoint=tmp_path / "c")
    assert fit(Counting(step=2), rounds=5, resume=tmp_path / "c")[1].metrics["counting/total"] == 10
    assert fit(counting, rounds=1)[1].metrics["counting/total"] == 2
    with pytest.raises(UserError, match="other callbacks"):
        fit(rounds=5, resume=tmp_path / "c")
    with pytest.raises(UserError, match="another model"):
        fit(counting, module=classifier("cnn"), rounds=5, resume=tmp_path / "c")
