"""An attack that is too weak for a model does not call its updates unbroken."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from victims import Network, PureNoise, attacked, rows, wide

from fl_lightning import (
    Adversary,
    AttackResult,
    Contract,
    FederatedCallback,
    FederatedData,
    Stage,
    Verdict,
    callbacks as c,
)
from fl_lightning.app.reports.evidence import beside_controls
from fl_lightning.engine.server.noise import is_noise
from fl_lightning.toolkit.data import ArraySamples


class Blind(FederatedCallback):
    contract = Contract(Stage.RECEIVE, attack=True)

    def on_sum(self, total, server):
        return None

    def on_score(self, scoring):
        scoring.log("leaks", 0)


class NoiseButAtOneSite(PureNoise):
    def on_local_end(self, turn):
        if turn.client:
            super().on_local_end(turn)


class NoiseFromRoundTwo(PureNoise):
    def on_local_end(self, turn):
        if turn.streams.round > 1:
            super().on_local_end(turn)


def blind(*defences, **options):
    return attacked(Blind(), *defences, module=wide(30, 2), data=rows(40, 40), rounds=2, **options)[1].attacks[0]


@pytest.mark.parametrize("protocol", ["flip", "flop"])
@pytest.mark.parametrize(
    ("defences", "verdict"),
    [
        (list, Verdict.FAILED),
        (lambda: [c.DynamicQuantization()], Verdict.FAILED),
        (lambda: [c.SecureAggregation()], Verdict.FAILED),
        (lambda: [c.ClientDP(noise_multiplier=5)], Verdict.FAILED),
        (lambda: [NoiseButAtOneSite()], Verdict.FAILED),
        (lambda: [NoiseFromRoundTwo()], Verdict.FAILED),
        (lambda: [PureNoise()], Verdict.NOT_BROKEN),
        (lambda: [PureNoise(), c.SecureAggregation()], Verdict.NOT_BROKEN),
    ],
)
def test_finding_nothing_counts_only_behind_noise(defences, verdict, protocol):
    assert blind(*defences(), protocol=protocol).verdict is verdict


@pytest.mark.parametrize(("noise", "verdict"), [(5, Verdict.NOT_BROKEN), (0.4, Verdict.FAILED)])
def test_a_useful_guarantee_counts_where_the_model_is_too_small_to_measure_its_noise(noise, verdict):
    options = {"module": Network(nn.Linear(30, 2)), "data": rows(32)}
    assert attacked(Blind(), c.DPSGD(noise_multiplier=noise), **options)[1].attacks[0].verdict is verdict


def test_an_inversion_that_fails_on_an_undefended_segmenter_is_not_tested():
    def scans(count):
        images = torch.randn(count, 1, 8, 8)
        return ArraySamples.of(images, (images[:, 0] > 0).long())

    torch.manual_seed(0)
    module = Network(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 2, 1))
    data = FederatedData(clients=[scans(32)], test=scans(50), public=scans(50))
    (result,) = attacked(c.GradientInversion(iterations=2, restarts=1), module=module, data=data)[1].attacks
    assert result.verdict is Verdict.FAILED
    assert "not known to work on this model" in result.sentence


@pytest.mark.parametrize(
    ("control", "doubt", "verdict", "ending"),
    [
        (Verdict.LEAKS, None, Verdict.NOT_BROKEN, "leaks = 0"),
        (Verdict.FAILED, None, Verdict.FAILED, "too weak for this model or batch size"),
        (Verdict.LEAKS, "it diverged", Verdict.FAILED, "it diverged"),
    ],
)
def test_an_audits_undefended_row_settles_the_verdict(control, doubt, verdict, ending):
    found = blind(c.SecureAggregation())
    if doubt:
        found = replace(found, verdict=Verdict.NOT_BROKEN).untested_if(doubt)
    undefended = AttackResult(name="blind", adversary=Adversary.CURIOUS_SERVER, leaked="", verdict=control, amount=1)
    (settled,) = beside_controls({"attacks": [found.as_dict()]}, {"attacks": [undefended.as_dict()]})["attacks"]
    assert settled["verdict"] == verdict
    assert settled["detail"].endswith(ending)


@pytest.mark.parametrize("seed", range(5))
def test_noise_hides_a_direction_up_to_the_edge_of_its_spectrum(seed):
    """A direction of strength s stands out of an n x n matrix of unit noise at s + n / s, once s exceeds sqrt(n)."""
    torch.manual_seed(seed)
    noise, direction = torch.randn(100, 100), nn.functional.normalize(torch.randn(100), dim=0)
    for strength, is_hidden in ((10, True), (30, False)):
        update = noise + strength * direction.outer(direction)
        assert is_noise(update.flatten(), (("weight", (100, 100)),)) == is_hidden


def test_a_model_too_small_to_show_a_direction_is_not_taken_for_noise():
    assert not is_noise(torch.randn(60), (("weight", (2, 30)),))


def test_a_softmaxs_update_on_unrelated_inputs_is_not_taken_for_noise():
    torch.manual_seed(0)
    errors = torch.full((100, 10), 0.1) - torch.eye(10).repeat(10, 1)
    assert not is_noise((errors.T @ torch.randn(100, 500)).flatten(), (("weight", (10, 500)),))


@pytest.mark.parametrize("shape", [(10, 500), (500, 10), (256, 2048)])
def test_noise_stays_within_both_edges_of_its_spectrum(shape):
    torch.manual_seed(0)
    assert is_noise(torch.randn(shape).flatten(), (("weight", shape),))


def test_an_undefended_linear_model_whose_update_is_like_noise_is_not_called_unbroken():
    class Regression(Network):
        def training_step(self, batch, batch_idx):
            return nn.functional.mse_loss(self(batch[0]), batch[1])

    def table(count):
        return ArraySamples.of(torch.randn(count, 500), torch.randn(count, 10))

    torch.manual_seed(0)
    data = FederatedData(clients=[table(200)], test=table(50), public=table(50))
    outcome = attacked(Blind(), module=Regression(nn.Linear(500, 10)), data=data, batch_size=200)[1]
    assert outcome.attacks[0].verdict is Verdict.FAILED
