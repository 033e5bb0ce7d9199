"""Beside each attack stands the most that any attack could achieve, where a guarantee holds against its adversary."""

import math
from dataclasses import replace

import pytest
import torch
from scipy.stats import norm
from torch.utils.data import TensorDataset, default_collate
from victims import attacked, rows, wide

from fl_lightning import Adversary, AmountScale, AttackResult, Claim, FederatedData, Gaussian, Verdict, callbacks as c
from fl_lightning.app.audit import verdicts
from fl_lightning.app.reports import evidence, words
from fl_lightning.callbacks.attacks.scoring.report import result_of
from fl_lightning.engine.api.results import result_from_metrics
from fl_lightning.engine.data.samples import DatasetSamples
from fl_lightning.engine.round.bounds import with_bound
from fl_lightning.privacy import Ledger

MU = 0.5


def stated(unit="record", against="server", honest_clients=None, **cohorts):
    ledger = Ledger(seeded=False, **cohorts)
    kind = {"unit": unit, "against": against, "honest_clients": honest_clients}
    ledger.open("noise", Claim(mechanism="noise", neighbouring="zero out", delta=1e-5, **kind))
    ledger.spend("noise", Gaussian(1 / MU))
    return ledger.statements()


def found(adversary=Adversary.CURIOUS_SERVER, floor=0.01, **scale):
    figures = {"verdict": Verdict.NOT_BROKEN, "amount": floor, "floor": floor, "scale": AmountScale(**scale)}
    return AttackResult(name="mine", adversary=adversary, leaked="rows", **figures)


def shifted(chance, by):
    return norm.cdf(norm.ppf(chance) + by)


@pytest.mark.parametrize(
    ("result", "unit", "expected"),
    [
        (found(), "record", shifted(0.01, MU)),
        (found(), "patient", shifted(0.01, MU)),
        (found(), "client", shifted(0.01, 2 * MU)),
        (found(unit="client"), "client", shifted(0.01, MU)),
        (found(copies=3), "record", shifted(0.01, 3 * MU)),
        (found(drawn=0.1), "record", 0.01 + 10 * (shifted(0.01, MU) - 0.01)),
        (found(kind="auc", floor=0.5), "record", norm.cdf(MU / math.sqrt(2))),
    ],
)
def test_the_bound_is_the_gaussian_mechanisms_closed_form(result, unit, expected):
    assert expected - 1e-9 <= with_bound(result, stated(unit)).bound <= expected + 0.002


def test_exposure_is_bounded_by_the_mean_bits_of_the_best_ranking():
    expected = norm.expect(lambda score: -norm.logsf(score + MU) / math.log(2))
    assert expected <= with_bound(found(kind="exposure", floor=1.44), stated()).bound <= expected + 0.15


@pytest.mark.parametrize("result", [found(unit="patient"), found(unit="client"), found(kind="other"), found(floor=20)])
def test_a_records_guarantee_bounds_no_larger_unit_and_no_unknown_scale(result):
    assert with_bound(result, stated()).bound is None


def test_a_patient_is_bounded_by_the_patients_epsilon():
    statement = replace(stated()[0], patient_epsilon=4.0, patient_records=2)
    assert with_bound(found(unit="patient"), [statement]).bound == pytest.approx(0.01 * math.exp(4), abs=1e-4)


CURIOUS = {Adversary.MODEL_USER, Adversary.EAVESDROPPER, Adversary.CURIOUS_SERVER}


@pytest.mark.parametrize(
    ("statements", "covered"),
    [
        (stated(), set(Adversary)),
        (stated(against="global model", secret_cohorts=False), {Adversary.MODEL_USER, Adversary.PEER}),
        (stated(against="global model", secret_cohorts=True), {Adversary.MODEL_USER}),
        (stated(against="curious server", honest_clients=5, fewest_senders=5), CURIOUS),
        (stated(against="curious server", honest_clients=4, fewest_senders=5), CURIOUS | {Adversary.PEER}),
        ([replace(stated()[0], epsilon=None)], set()),
    ],
)
def test_bounds_and_pages_agree_on_whom_a_guarantee_holds_against(statements, covered):
    summary = {"privacy": [statement.as_dict() for statement in statements]}
    assert {who for who in Adversary if with_bound(found(who), statements).bound} == covered
    assert {who for who in Adversary if evidence.guarantees_against(summary, who)} == covered


def test_the_bound_allows_for_luck_on_few_examples():
    few, many = (with_bound(found(tested=count), stated()) for count in (8, 10**6))
    assert few.bound >= 3 / 8
    assert many.bound == pytest.approx(few.mean_bound, abs=0.001)


def test_an_attack_that_only_logs_gets_a_bound_in_its_cell():
    logged = result_from_metrics("mine", Adversary.EAVESDROPPER, {"leaks": 0, "found": 0.02, "found_floor": 0.01})
    summary = {"attacks": [with_bound(logged, stated()).as_dict()], "privacy": [stated()[0].as_dict()]}
    cell = verdicts.cell("mine", evidence.over_seeds([summary, summary]), None, {})
    assert "It scored 0.02, and guessing 0.01." in words.detail(cell)
    assert "no attack could score more than 0.0339" in words.detail(cell)


def test_a_run_logs_the_bounds_of_the_adversaries_that_its_guarantee_covers():
    attack, options = c.MembershipInference(gradient_rounds=0), {"module": wide(30, 2), "data": rows(40, 40)}
    metrics, outcome = attacked(attack, c.ClientDP(target_epsilon=1), **options)
    assert metrics["global/auc"] < metrics["global/auc_bound"] < 1
    assert not metrics.keys() & {"update/auc_bound", "auc_bound"}
    assert "no attack could score more than" in outcome.findings[-1].text


def visits(patients, repeats):
    """The rows of each patient are nearly the same."""
    generator = torch.Generator().manual_seed(0)

    def draw(first, count, repeats):
        values = torch.randn(count, 8, generator=generator).repeat_interleave(repeats, 0)
        own = TensorDataset(values + 0.01 * torch.randn(values.shape, generator=generator), (values[:, 0] > 0).long())
        own.patients = torch.arange(first, first + count).repeat_interleave(repeats).tolist()
        return DatasetSamples(own, torch.arange(len(own)), default_collate)

    return FederatedData(clients=[draw(0, patients, repeats)], test=draw(1000, 60, 1), public=draw(2000, 40, 1))


@pytest.mark.parametrize("attack", [c.AnalyticInversion, c.AttributeInference])
@pytest.mark.parametrize(("repeats", "unit"), [(1, "record"), (3, "patient")])
def test_where_patients_have_several_records_only_a_patients_epsilon_is_a_bound(attack, repeats, unit):
    noise = c.DPSGD(target_epsilon=1, unit="record")
    _, outcome = attacked(attack(), noise, module=wide(8, 2), data=visits(30, repeats))
    assert outcome.attacks[0].bound_from.partition(",")[0].endswith(f"for a {unit}")


def test_rows_that_anyone_could_copy_do_not_pass_the_bound():
    worst = {
        "recovered": 0.3,
        "reidentified": 0.0,
        "reidentified_floor": 0.02,
        "common": 0.4,
        "images": 200,
        "leaks": 0,
    }
    metrics = {f"worst/{name}": value for name, value in worst.items()}
    result = with_bound(result_of("mine", Adversary.CURIOUS_SERVER, "rows", metrics), stated())
    assert result.amount < result.bound
