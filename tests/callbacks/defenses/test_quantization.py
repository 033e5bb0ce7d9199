import math
import random

import pytest
import torch

from fl_lightning.callbacks import DynamicQuantization, Eavesdropper, SecureAggregation, Shuffle
from fl_lightning.callbacks.defenses.quantization import decode, encode
from fl_lightning.engine.api.streams import Streams
from fl_lightning.errors import UserError
from helpers import Spy, classifier, digits, fit, weights


@pytest.mark.parametrize("bits", [1, 2, 3, 7, 8, 9, 16, 24, 31, 32])
def test_the_error_is_at_most_half_a_step_in_range_and_codes_fit_their_bits(bits):
    rng = random.Random(bits)
    for _ in range(10):
        beta = 10 ** rng.uniform(-6, 3)
        step = 2 * beta / 2**bits
        inside = torch.cat(
            [(2 * torch.rand(500, dtype=torch.float64) - 1) * beta, torch.tensor([-beta, 0, beta], dtype=torch.float64)]
        )
        codes = encode(inside, beta, bits)
        assert (decode(codes, beta, bits) - inside).abs().max() <= step / 2 * (1 + 1e-5)
        assert torch.equal(encode(decode(codes, beta, bits), beta, bits), codes)
        assert encode(torch.tensor([-5 * beta, 5 * beta]), beta, bits).tolist() == [0, 2**bits - 1]


def test_the_codes_follow_the_papers_formula():
    assert encode(torch.tensor([-1.0, -0.5, -0.01, 0.0, 0.49, 0.5, 1.0]), 1, 2).tolist() == [0, 1, 1, 2, 2, 3, 3]
    assert decode(torch.arange(4), 1, 2).tolist() == [-0.75, -0.25, 0.25, 0.75]


@pytest.mark.parametrize("bits", [3, 8, 12])
def test_an_upload_is_b_d_plus_one_bits(bits):
    spy, d = Spy(), len(weights(classifier()))
    outcome = fit(DynamicQuantization(bits=bits), spy)[1]
    assert spy.rounds[0].tapped[0].bits == bits * d + 1
    assert outcome.metrics["comm/uplink_bytes"] == 10 * math.ceil((bits * d + 1) / 8)
    assert outcome.metrics["comm/downlink_bytes"] == 10 * 4 * (d + 1)


def test_beta_zooms_out_exactly_when_some_client_saturated():
    spy, beta, ways = Spy(), 0.02, set()
    history = fit(DynamicQuantization(beta=beta, zoom_out=1.5, zoom_in=0.6), spy, rounds=12)[1].history
    for row, notes in zip(history, spy.rounds, strict=True):
        saturated = any(record["increment"].abs().max() > beta for record in notes.records.values())
        beta *= 1.5 if saturated else 0.6
        ways.add(saturated)
        assert row["quantization/beta"] == pytest.approx(beta)
    assert ways == {True, False}
    assert fit(DynamicQuantization(beta=0.1, zoom_out=1, zoom_in=1))[1].metrics["quantization/beta"] == 0.1


def test_adding_the_eavesdropper_changes_no_weight():
    alone, tapped = (
        weights(fit(DynamicQuantization(), *extra, rounds=4)[0]) for extra in ((), (Eavesdropper(gamma=0.5),))
    )
    assert torch.equal(alone, tapped)


def test_under_flop_an_eavesdropper_who_decodes_has_the_victims_model():
    metrics = fit(DynamicQuantization(beta=4), Eavesdropper(), data=digits(), protocol="flop", rounds=14)[1].metrics
    victim = metrics["eavesdropper/victim_accuracy"]
    assert victim > 0.7 and metrics["eavesdropper/raw/accuracy"] < 0.2 and metrics["eavesdropper/leaks"]
    assert metrics["eavesdropper/calibrated/accuracy"] == pytest.approx(victim, abs=0.03)
    assert metrics["eavesdropper/calibrated/error"] < 0.1 * metrics["eavesdropper/stale/error"]
    assert metrics["eavesdropper/accuracy"] >= metrics["eavesdropper/informed/accuracy"] > victim - 0.03


@pytest.mark.parametrize("recipe", [{"lr": 0.003}, {"lr": 0.003, "weight_decay": 5.0}])
def test_it_finds_the_scale_of_a_model_that_is_no_better_than_chance(recipe):
    callbacks = DynamicQuantization(beta=0.5), Eavesdropper(client=0, rebuild=False)
    module, outcome = fit(*callbacks, module=classifier(**recipe), protocol="flop", rounds=6)
    assert outcome.metrics["eavesdropper/victim_accuracy"] < 0.2
    assert outcome.metrics["eavesdropper/calibrated/error"] < 1e-3 * weights(module).square().sum()


def test_the_error_follows_theorem_2():
    """E|e_t|^2 = p sum_s (1-p)^(t-1-s) E|eps_s|^2 from an exact start, where eps is the quantization error."""
    p, errors, noises = 0.5, [], []
    for seed in range(80):
        callbacks = (
            DynamicQuantization(bits=10, beta=0.5, zoom_in=1, zoom_out=1),
            Eavesdropper(strategies=["informed"], rebuild=False),
        )
        data = digits(2, samples_per_client=4, test_samples=2)
        history = fit(*callbacks, data=data, protocol="flop", clients_per_round=1, rounds=8, seed=seed)[1].history
        if len(tracked := [row for row in history if "eavesdropper/informed/error" in row][:4]) == 4:
            errors.append([row["eavesdropper/informed/error"] for row in tracked])
            noises.append([row["quantization/error"] for row in tracked[1:]])
    noise = torch.tensor(noises).mean(0).tolist()
    expected = [p * sum((1 - p) ** (t - 1 - s) * noise[s] for s in range(t)) for t in range(4)]
    assert torch.tensor(errors).mean(0).tolist() == pytest.approx(expected, rel=0.15)


def test_under_flip_a_miss_repeats_a_share_of_the_last_guess():
    eavesdropper, spy = Eavesdropper(client=0, gamma=0.5, forgetting=0.3, strategies=["informed", "hold"]), Spy()
    fit(eavesdropper, spy, rounds=10)
    estimate, guess, kinds = spy.rounds[0].records[0]["trained"], 0, set()
    assert torch.equal(eavesdropper.tracks[0].estimates["hold"], estimate)
    for number, notes in enumerate(spy.rounds[1:], 2):
        luck = Streams(0, number).shared("tap eavesdropper", 0).uniform(1)
        guess = notes.records[0]["increment"] if luck < 0.5 else 0.3 * guess
        estimate = estimate + guess
        kinds.add(bool(luck < 0.5))
    assert kinds == {True, False}
    assert torch.allclose(eavesdropper.tracks[0].estimates["informed"], estimate, atol=1e-6)


@pytest.mark.parametrize("protocol", ["flip", "flop"])
@pytest.mark.parametrize("defence", [Shuffle(across="coordinates"), SecureAggregation()])
def test_no_strategy_beats_hold_against_shuffled_coordinates_or_masks(protocol, defence):
    margins = []
    for seed in range(5):
        callbacks = DynamicQuantization(), defence, Eavesdropper(rebuild=False)
        options = {"module": classifier(seed=seed), "data": digits(seed=seed), "epochs": 3, "seed": seed}
        metrics = fit(*callbacks, protocol=protocol, rounds=3, eval_every=3, **options)[1].metrics
        margins.append(metrics["eavesdropper/accuracy"] - metrics["eavesdropper/hold/accuracy"])
        assert metrics["eavesdropper/victim_accuracy"] > metrics["eavesdropper/hold/accuracy"] + 0.1
    assert sum(margins) / 5 <= 0.02


def test_a_missing_victim_or_public_split_is_refused():
    with pytest.raises(UserError, match="client 5, does not exist"):
        fit(Eavesdropper(client=5))
    with pytest.raises(UserError, match="public split of at least 10 "):
        fit(Eavesdropper(), data=digits(test_samples=18))
    assert "eavesdropper/accuracy" in fit(Eavesdropper(strategies=["raw"]), data=digits(test_samples=18))[1].metrics
