import logging
import math
import random
from dataclasses import replace

import dp_accounting as reference
import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.special import expit, log_ndtr, ndtr, ndtri
from scipy.stats import binom

from fl_lightning.callbacks.defenses.adaptive_rdp import first_sigma
from fl_lightning.callbacks.defenses.dp_sgd.callback import thesis_score
from fl_lightning.errors import RunError, UserError
from fl_lightning.privacy.accounting import Gaussian, calibrate, epsilon_of
from fl_lightning.privacy.auditing import epsilon_lower_bound, p_value
from fl_lightning.privacy.ledger import Claim, Ledger
from fl_lightning.privacy.renyi_filter import RenyiFilter

DELTA = 1e-5
CLAIM = Claim(mechanism="a test", unit="record", neighbouring="add or remove", against="server", delta=DELTA)
logging.getLogger("absl").setLevel(logging.ERROR)


def exact(noise, steps):
    mu = math.sqrt(steps) / noise

    def excess(epsilon):
        return ndtr(mu / 2 - epsilon / mu) - math.exp(epsilon + log_ndtr(-mu / 2 - epsilon / mu)) - DELTA

    return brentq(excess, 0, mu * mu + 10 * mu)


@pytest.mark.parametrize("seed", range(24))
def test_epsilon_lies_between_the_tight_value_and_the_reference_rdp(seed):
    rng = random.Random(seed)
    noise, steps = math.exp(rng.uniform(math.log(0.6), math.log(30))), round(10 ** rng.uniform(0, 3))
    rate = 1.0 if seed % 4 == 0 else 10 ** rng.uniform(-3, -0.3)
    event = reference.SelfComposedDpEvent(
        reference.PoissonSampledDpEvent(rate, reference.GaussianDpEvent(noise)), steps
    )
    pld = reference.pld.PLDAccountant(value_discretization_interval=1e-3 if noise < 2 else 1e-4)
    tight = exact(noise, steps) if rate == 1 else pld.compose(event).get_epsilon(DELTA)
    assert (
        tight
        <= epsilon_of([Gaussian(noise, rate, steps)], DELTA, "rdp")
        <= 1.1 * reference.rdp.RdpAccountant().compose(event).get_epsilon(DELTA)
    )


@pytest.mark.parametrize(
    ("sigma", "thesis", "tight", "rdp", "tight_for_batches"),
    [(1e-6, 8.31e6, 7.5e13, 8.25e13, 3.0e14), (1e-3, 8.31e3, 7.5e7, 8.25e7, 3.0e8), (1, 8.31, 126.4, 131.7, 403.5)],
)
def test_the_thesiss_epsilon_beside_the_true_one(sigma, thesis, tight, rdp, tight_for_batches):
    assert thesis_score(sigma, 320, 64, 15, DELTA) == pytest.approx(thesis, rel=1e-3)
    assert exact(sigma, 150) == pytest.approx(tight, rel=2e-3)
    assert epsilon_of([Gaussian(sigma, 1, 150)], DELTA, "rdp") == pytest.approx(rdp, rel=1e-3)
    assert tight_for_batches <= epsilon_of([Gaussian(sigma / 2, 1, 150)], DELTA, "rdp") <= 1.101 * tight_for_batches


@pytest.mark.parametrize(
    ("alpha", "rounds", "score", "tight", "rdp"),
    [(2, 10, 1.47, 10.9, 11.7), (10, 20, 1.32, 51.2, 53.9), (32, 20, 0.74, 124.6, 129.8)],
)
def test_rdp_fls_score_beside_the_true_epsilon(alpha, rounds, score, tight, rdp):
    sigma = first_sigma(1, alpha, DELTA)
    assert rounds * sigma == pytest.approx(score, abs=0.005)
    assert exact(10 * sigma, rounds) == pytest.approx(tight, abs=0.06)
    assert epsilon_of([Gaussian(10 * sigma, 1, rounds)], DELTA, "rdp") == pytest.approx(rdp, abs=0.06)


def test_extreme_noise():
    assert epsilon_of([Gaussian(1e-9, 0.01, 100)], DELTA, "rdp") == pytest.approx(5.5e19)
    assert epsilon_of([Gaussian(0, 0.01, 100)], DELTA, "rdp") == math.inf
    assert epsilon_of([Gaussian(50, 0.01, 10)], DELTA, "rdp") == pytest.approx(0.0037, abs=2e-4)
    assert epsilon_of([Gaussian(50, 0.01, 1)], 0.1, "rdp") == 0


@pytest.mark.parametrize("target", [0.5, 1e3, 1e9])
def test_calibration_meets_the_target_for_the_worst_schedule(target):
    schedules = [(0.5, 4), (0.1, 400), (0.05, 10)]
    noise = calibrate(target, DELTA, schedules)
    assert 0.99 * target < max(epsilon_of([Gaussian(noise, *each)], DELTA) for each in schedules) <= target


def test_a_target_out_of_reach_is_refused():
    with pytest.raises(UserError, match="cannot be reached"):
        calibrate(1e-9, DELTA, [(1, 100)])


def test_the_filters_order_and_budget():
    budget, noise = RenyiFilter.for_target(5, DELTA, rate=1, steps=20)
    assert (budget.order, budget.budget / budget.order, noise) == pytest.approx((5.2, 0.551, 4.26), abs=0.006)


def test_the_ledger_reports_the_largest_budget_and_enforces_a_preset_one():
    ledger = Ledger()
    ledger.open("a", CLAIM)
    ledger.open("b", CLAIM, preset=(5.2, 5.0))
    for party, event in ((0, Gaussian(2, 0.1, 5)), (1, Gaussian(2, 0.1, 7)), (0, Gaussian(1, 0.1, 5))):
        ledger.spend("a", event, party)
    assert ledger.epsilon("a") == epsilon_of([Gaussian(2, 0.1, 5), Gaussian(1, 0.1, 5)], DELTA)
    ledger.spend("b", Gaussian(4.27, 1, 20))
    with pytest.raises(RunError, match="more than its budget"):
        ledger.spend("b", Gaussian(4.27))


@pytest.mark.parametrize(("canaries", "most"), [(100, 3.5), (1000, 5.8), (10000, 7.8)])
def test_the_most_that_canaries_can_prove(canaries, most):
    assert epsilon_lower_bound(DELTA, canaries=canaries, guesses=canaries, correct=canaries) == pytest.approx(
        most, abs=0.06
    )


def test_without_delta_the_audit_is_randomized_response():
    assert p_value(2, 0, canaries=50, guesses=20, correct=20) == pytest.approx(expit(2) ** 20)
    assert epsilon_lower_bound(DELTA, canaries=1000, guesses=1000, correct=500) == 0


@pytest.mark.parametrize("noise", [1e-6, 1e-3, 0.3, 1, 7, 300])
@pytest.mark.parametrize("steps", [1, 150])
def test_without_sampling_epsilon_is_the_exact_value_and_never_below_it(noise, steps):
    if noise >= 1e-3:
        assert exact(noise, steps) * (1 - 1e-9) <= epsilon_of([Gaussian(noise, 1, steps)], DELTA)
    assert epsilon_of([Gaussian(noise, 1, steps)], DELTA) == pytest.approx(exact(noise, steps), rel=1e-5)


def sampled(noise, rate, steps):
    return reference.SelfComposedDpEvent(reference.PoissonSampledDpEvent(rate, reference.GaussianDpEvent(noise)), steps)


@pytest.mark.parametrize(
    "events",
    [
        [(1.1, 0.01, 1000)],
        [(0.5, 0.1, 100)],
        [(0.3, 0.01, 50)],
        [(10, 0.05, 20)],
        [(2, 0.9, 1)],
        [(2, 0.1, 50), (5, 1, 3)],
    ],
)
def test_under_sampling_epsilon_agrees_with_the_reference_pld(events):
    accountant = reference.pld.PLDAccountant(value_discretization_interval=1e-3 if events[0][0] < 1 else 1e-4)
    wanted = accountant.compose(reference.ComposedDpEvent([sampled(*event) for event in events])).get_epsilon(DELTA)
    assert wanted * 0.9995 <= epsilon_of([Gaussian(*event) for event in events], DELTA) <= wanted * 1.01


@pytest.mark.parametrize(("group", "rate"), [(2, 0.07), (5, 0.3)])
def test_a_group_of_records_agrees_with_the_reference_mixture(group, rate):
    drawn = list(range(group + 1))
    event = reference.dp_event.MixtureOfGaussiansDpEvent(4, drawn, binom.pmf(drawn, group, rate).tolist())
    wanted = reference.pld.PLDAccountant(value_discretization_interval=1e-2).compose(event, 30).get_epsilon(DELTA)
    assert epsilon_of([Gaussian(4, rate, 30, group)], DELTA) == pytest.approx(wanted, rel=0.01)


@pytest.mark.parametrize("schedule", [(64 / 940, 250), (1, 20)])
@pytest.mark.parametrize("target", [1, 3, 8])
def test_the_same_target_needs_at_least_4_percent_less_noise(target, schedule):
    assert calibrate(target, DELTA, [schedule]) <= 0.96 * calibrate(target, DELTA, [schedule], "rdp")


def statement_after(*events, claim=CLAIM):
    ledger = Ledger()
    ledger.open("a", claim)
    for party, event in enumerate(events):
        ledger.spend("a", event, party)
    return ledger.statement("a")


def test_the_risk_of_a_gaussian_is_its_closed_form_and_under_sampling_the_references():
    risk = statement_after(Gaussian(2, 1, 4)).risk
    assert risk == pytest.approx({"advantage": 2 * ndtr(0.5) - 1, "tpr_at_1pct_fpr": ndtr(ndtri(0.01) + 1)})
    statement = statement_after(Gaussian(1.733, 64 / 940, 250), Gaussian(9, 0.01, 3))
    profile, grid = reference.pld.PLDAccountant().compose(sampled(1.733, 64 / 940, 250)), [n / 20 for n in range(60)]
    found = min(math.exp(epsilon) * 0.01 + profile.get_delta(epsilon) for epsilon in grid)
    assert statement.risk == pytest.approx({"advantage": profile.get_delta(0), "tpr_at_1pct_fpr": found}, rel=0.02)
    assert "finds at most 5.2% of the records" in statement.sentence
    assert "seeded, so it can be subtracted: this is an experiment, not for release" in statement.sentence


def test_a_delta_that_lets_one_unit_be_exposed_proves_nothing():
    assert statement_after(Gaussian(2), claim=replace(CLAIM, units=1000)).proven
    loose = statement_after(Gaussian(2), claim=replace(CLAIM, units=1000, delta=0.001))
    assert not loose.as_dict()["proven"]
    assert "It proves nothing" in loose.sentence


@pytest.mark.parametrize(("noise", "rate"), [(0.1, 0.01), (0.7, 0.5), (4.0, 0.07), (30.0, 0.9)])
def test_the_quadrature_at_fractional_orders_gives_opacuss_series(noise, rate):
    from opacus.accountants.analysis.rdp import compute_rdp

    orders = [1.1, 2.0, 2.5, 10.9]
    expected = compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=orders)
    assert Gaussian(noise, rate).rdp(np.array(orders)) == pytest.approx(expected, rel=1e-6)
