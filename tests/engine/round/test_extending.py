"""What others can build on: client state, extra tensors, aggregation rules, dropout, and the examples that use them."""

import math
import runpy

import pytest
import torch

from fl_lightning import (
    Adversary,
    Capability,
    Claim,
    Contract,
    FederatedCallback,
    Gaussian,
    Stage,
    Verdict,
    callbacks as c,
    epsilon_of,
)
from fl_lightning.errors import UserError
from helpers import ROOT, Spy, classifier, digits, fit, weights

SIZE = len(weights(classifier()))


def example(file, name):
    return runpy.run_path(str(ROOT / "examples" / file))[name]


Scaffold, Median = example("scaffold.py", "Scaffold"), example("median.py", "CoordinateMedian")


class Counts(FederatedCallback):
    """Each client counts its turns, and sends the count plus what the server sent."""

    contract = Contract(algorithm=True, keeps={Capability.ISOLATED_UPDATES})

    def __init__(self, scale=1.0):
        self.scale = scale

    def broadcast_extras(self):
        return {"offset": torch.full((3,), 10.0)}

    def extra_shapes(self):
        return {"count": (3,)}

    def on_local_end(self, turn):
        turn.state(self)["turns"] = turn.state(self).get("turns", 0) + 1
        turn.extras["count"] = self.scale * (turn.delivery.extras["offset"] + turn.state(self)["turns"])

    def on_release(self, total, server):
        return float(total.extras["count"][0])

    def on_commit(self, commit):
        commit.log("mean", commit.notes.released)


@pytest.mark.parametrize("protocol", ["flip", "flop"])
@pytest.mark.parametrize("other", [Spy, c.SecureAggregation, c.Shuffle, lambda: c.ImprintAttack(bins=8)])
def test_extras_reach_the_mean_and_the_byte_count_and_replays_keep_no_state(other, protocol):
    plain, plain_outcome = fit(other(), protocol=protocol)
    module, outcome = fit(Counts(), other(), protocol=protocol)
    assert [row["counts/mean"] for row in outcome.history] == pytest.approx([11, 12])
    assert (weights(module) - weights(plain)).abs().max() < 1e-6
    more = [
        outcome.metrics[name] - plain_outcome.metrics[name] for name in ("comm/uplink_bytes", "comm/downlink_bytes")
    ]
    assert more == [10 * 3 * (8 if other is c.SecureAggregation else 4), 10 * 3 * 4]


def test_attacks_see_extras_and_masks_hide_them():
    spies = Spy(), Spy()
    fit(Counts(), spies[0], rounds=1)
    fit(Counts(), c.SecureAggregation(), spies[1], rounds=1)
    assert spies[0].rounds[0].tapped[0].extras["count"].tolist() == [11] * 3
    assert spies[1].rounds[0].tapped[0].extras["count"].double().abs().min() > 2**40


def test_client_dp_clips_and_noises_extras_with_the_update():
    spy = Spy()
    outcome = fit(Counts(1e4), c.ClientDP(noise_multiplier=50, clip=0.1), spy, rounds=1)[1]
    notes = spy.rounds[0]
    assert float(notes.tapped[0].values.norm()) == pytest.approx(0.1)
    assert float(notes.summed.extras["count"].norm()) == pytest.approx(0.1, rel=1e-3)
    assert 0.2 < float((notes.released.extras["count"] - notes.summed.extras["count"]).norm()) < 5
    assert outcome.privacy[0].epsilon > 0


def test_dp_sgd_gives_no_epsilon_beside_extras_unless_they_promise_to_follow_from_the_weights():
    assert "extra tensors" in fit(Counts(), c.DPSGD(noise_multiplier=1), rounds=1)[1].privacy[0].reason
    assert fit(Scaffold(), c.DPSGD(noise_multiplier=1), rounds=1)[1].privacy[0].epsilon > 0


def test_an_extra_that_was_not_declared_is_refused():
    class Undeclared(Counts):
        def extra_shapes(self):
            return {"count": (2,)}

    with pytest.raises(UserError, match=r"has the shape \(3,\)"):
        fit(Undeclared())


class OwnCentralNoise(FederatedCallback):
    """As the release let one be written: it knows nothing of extras."""

    contract = Contract(Stage.RELEASE)

    def on_federation_start(self, setup):
        claim = Claim(mechanism="mine", unit="client", neighbouring="zero out", against="global model", delta=1e-5)
        setup.ledger.open(self.key, claim)

    def on_release(self, total, server):
        total.values = total.values + server.streams.private("mine").normal_like(total.values)


def test_a_third_partys_statement_cannot_leave_extras_or_buffers_out():
    with pytest.raises(UserError, match="adds no noise to the extra tensor 'count'"):
        fit(OwnCentralNoise(), Counts())
    with pytest.raises(UserError, match="running_mean would travel without noise"):
        fit(OwnCentralNoise(), module=classifier(norm="batch"))


@pytest.mark.parametrize("noise", [lambda: c.ClientDP(noise_multiplier=1), OwnCentralNoise])
def test_central_noise_comes_first_whatever_a_callback_is_called(noise):
    def trained(name):
        def boost(self, total, server):
            total.values = 10 * total.values

        booster = type(name, (FederatedCallback,), {"contract": Contract(Stage.BROADCAST), "on_release": boost})
        return weights(fit(booster(), noise(), rounds=1)[0]) - weights(classifier())

    assert torch.equal(trained("Aaa"), trained("Zzz"))
    assert torch.allclose(trained("Aaa"), 10 * (weights(fit(noise(), rounds=1)[0]) - weights(classifier())), atol=1e-4)


def test_a_callback_that_could_carry_the_mean_round_the_noise_voids_it():
    hooks = dict.fromkeys(("on_sum", "on_release"), lambda *_: None)
    carrier = type("Carrier", (FederatedCallback,), hooks)()
    assert "carrier lets each client steer" in fit(carrier, c.ClientDP(noise_multiplier=1))[1].privacy[0].reason


@pytest.mark.parametrize("clients", [4, 5])
@pytest.mark.usefixtures("no_warnings")
def test_the_median_example_gives_each_values_median(clients):
    spy = Spy()
    fit(Median(), c.DynamicQuantization(bits=16), spy, data=digits(clients, samples_per_client=8), rounds=1)
    updates = torch.stack(list(spy.rounds[0].received.values())).double()
    assert torch.allclose(spy.rounds[0].summed.values, updates.quantile(0.5, dim=0), atol=1e-12)


def test_a_rule_is_refused_with_masks_and_leaves_only_noise_at_the_client_standing():
    with pytest.raises(UserError, match="needs each client's own message"):
        fit(Median(), c.SecureAggregation())
    with pytest.raises(UserError, match="replaces the mean"):
        fit(Median(), c.ClientDP(target_epsilon=1))
    assert fit(Median(), c.ClientDP(noise_multiplier=1, noise_at="client"))[1].privacy[0].epsilon > 0


@pytest.mark.usefixtures("no_warnings")
def test_scaffold_beats_fedavg_on_uneven_clients_and_resumes_bit_for_bit(tmp_path):
    data = digits(10, partition="dirichlet", alpha=0.1)
    options = {"data": data, "steps": 10, "batch_size": 16, "eval_every": 100, "clients_per_round": 8}
    plain = fit(rounds=12, **options)[1]
    whole, outcome = fit(Scaffold(), rounds=12, **options)
    assert outcome.metrics["global/accuracy"] > plain.metrics["global/accuracy"] + 0.02
    fit(Scaffold(), rounds=9, checkpoint=tmp_path / "c", **options)
    assert torch.equal(weights(fit(Scaffold(), rounds=12, resume=tmp_path / "c", **options)[0]), weights(whole))


@pytest.mark.parametrize(
    ("file", "most"), [("scaffold.py", 50), ("median.py", 50), ("label_attack.py", 40), ("local_laplace.py", 40)]
)
def test_the_examples_are_short(file, most):
    assert len((ROOT / "examples" / file).read_text().splitlines()) < most


@pytest.mark.usefixtures("no_warnings")
def test_the_new_attack_and_the_new_defence_give_a_verdict_and_an_epsilon():
    attack, defence = example("label_attack.py", "CommonestLabel"), example("local_laplace.py", "LocalLaplace")
    data, spy = digits(10, partition="dirichlet", alpha=0.1), Spy()
    (result,) = fit(attack(), data=data)[1].attacks
    assert (result.adversary, result.verdict) == (Adversary.CURIOUS_SERVER, Verdict.LEAKS)
    outcome = fit(attack(), defence(), spy, data=data)[1]
    assert (outcome.attacks[0].verdict, outcome.privacy[0].epsilon) == (Verdict.NOT_BROKEN, 1.0)
    assert float(spy.rounds[0].tapped[0].values.abs().mean()) == pytest.approx(1 / 0.5, rel=0.03)


def test_a_leak_in_one_round_is_not_overwritten_by_a_later_one():
    hooks = {"on_wire": lambda *_: None, "on_score": lambda _, scoring: scoring.log("leaks", int(scoring.round == 1))}
    outcome = fit(type("Early", (FederatedCallback,), {"contract": Contract(attack=True), **hooks})())[1]
    assert (outcome.attacks[0].adversary, outcome.attacks[0].verdict) == (Adversary.EAVESDROPPER, Verdict.LEAKS)
    assert outcome.findings[0].text.startswith("LEAKS")


def test_keeping_a_twentieth_with_error_feedback_costs_few_bytes_and_few_points():
    options = {"data": digits(), "rounds": 30, "eval_every": 30}
    plain, sparse = (fit(*callbacks, **options)[1].metrics for callbacks in ((), (c.Sparsification(share=0.05),)))
    assert sparse["comm/uplink_bytes"] < 0.11 * plain["comm/uplink_bytes"]
    assert sparse["global/accuracy"] > plain["global/accuracy"] - 0.03


def test_error_feedback_loses_nothing_and_resumes(tmp_path):
    spy = Spy()
    whole, _ = fit(c.Sparsification(share=0.01), spy, rounds=3, checkpoint=tmp_path / "whole")
    unsent = sum(notes.records[0]["increment"] - notes.received[0] for notes in spy.rounds)
    kept = torch.load(tmp_path / "whole", weights_only=True)["client_states"][0]["sparsification"]["residual"]
    assert torch.allclose(unsent, kept, atol=1e-7)
    fit(c.Sparsification(share=0.01), rounds=2, checkpoint=tmp_path / "c")
    assert torch.equal(weights(fit(c.Sparsification(share=0.01), rounds=3, resume=tmp_path / "c")[0]), weights(whole))


@pytest.mark.parametrize(
    ("others", "options", "bits"),
    [
        ((), {}, round(0.01 * SIZE) * (32 + 15)),
        ((c.DynamicQuantization(),), {}, round(0.01 * SIZE) * (8 + 15) + 1),
        ((c.SecureAggregation(),), {}, SIZE * 64),
        ((c.ClientDP(noise_multiplier=1, noise_at="client"),), {}, SIZE * 32),
        ((), {"protocol": "flop"}, SIZE * 32),
    ],
)
def test_a_sparse_message_is_counted_at_its_real_size(others, options, bits):
    outcome = fit(c.Sparsification(share=0.01), *others, rounds=1, **options)[1]
    assert outcome.metrics["comm/uplink_bytes"] == 5 * math.ceil(bits / 8)


def test_what_a_quantized_sparse_message_leaves_out_stays_zero():
    spy = Spy()
    fit(c.Sparsification(share=0.01), c.DynamicQuantization(), spy, rounds=1)
    assert int(spy.rounds[0].received[0].count_nonzero()) == round(0.01 * SIZE)


def test_dropped_clients_get_the_model_and_send_nothing_and_masks_still_cancel():
    options = {"data": digits(10, samples_per_client=2), "rounds": 20, "eval_every": 20, "dropout": 0.3}
    plain, outcome = fit(**options)
    sent = sum(row["cohort/size"] for row in outcome.history)
    assert sent / 200 == pytest.approx(0.7, abs=0.1)
    assert (outcome.metrics["comm/uplink_bytes"], outcome.metrics["comm/downlink_bytes"]) == (
        sent * SIZE * 4,
        200 * SIZE * 4,
    )
    assert (weights(fit(c.SecureAggregation(), **options)[0]) - weights(plain)).abs().max() < 1e-4


def test_under_dropout_each_guarantee_holds_with_no_credit_for_it():
    spy = Spy()
    outcome = fit(c.ClientDP(noise_multiplier=2, clip=0.5), spy, rounds=6, dropout=0.7)[1]
    assert any(not notes.records for notes in spy.rounds)
    for notes in spy.rounds:
        noise = 5 * 0.3 * notes.released.values - notes.summed.clients * notes.summed.values
        assert float(noise.std()) == pytest.approx(1, rel=0.03)
    assert outcome.privacy[0].epsilon == epsilon_of([Gaussian(2, 1, 6)], 1e-5)
    spy = Spy()
    outcome = fit(c.DPSGD(noise_multiplier=2), spy, rounds=6, dropout=0.5)[1]
    most = max(sum(client in notes.records for notes in spy.rounds) for client in range(5))
    assert outcome.privacy[0].epsilon == epsilon_of([Gaussian(2, 1, most)], 1e-5)
