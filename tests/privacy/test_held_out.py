"""The held-out people's budget: what one of them can move, what is paid for it, and what the estimates find."""

import math

import pytest
import torch
from scipy.optimize import brentq
from scipy.stats import cauchy, norm

from fl_lightning.engine.api.randomness import Stream
from fl_lightning.models import Projection
from fl_lightning.privacy.estimates import quantile, scales
from fl_lightning.privacy.held_out import Allowance, HeldOutBudget, NoisySums
from fl_lightning.privacy.statement import Claim

CLAIM = Claim(mechanism="DP-SGD", unit="patient", neighbouring="add or remove", against="server", delta=1e-5)
ESTIMATES = {
    "scales": lambda rows, sums: scales(rows, sums).centres,
    "quantile": lambda rows, sums: quantile(rows[:, 0].nan_to_num(0, 0, 0), 0.1, sums),
    "projection": lambda rows, sums: Projection(3, 2).fit_with_noise(rows, sums).centre,
}


def seeded():
    stream = Stream(0)
    return lambda name, values, deviation: stream.add_noise(values, deviation)


@pytest.mark.parametrize("wild", [1e12, -3.0, 0.0, math.nan, math.inf])
@pytest.mark.parametrize("estimate", ESTIMATES.values(), ids=ESTIMATES)
def test_a_person_with_many_wild_rows_reaches_an_estimate_through_sums_that_they_move_by_at_most_mu(estimate, wild):
    rows, mu, draws, moves = torch.randn(200, 3).double() * 5 + 40, 0.7, [], []
    noise = seeded()

    def record(name, values, deviation):
        draws.append((values, noise(name, values, deviation)))
        return draws[-1][1]

    def replay(name, values, deviation):
        exact, noisy = draws[len(moves)]
        moves.append(float((values - exact).norm()) / deviation)
        return noisy

    without = estimate(rows, NoisySums(mu, torch.arange(200), record))
    more, people = torch.cat([rows, torch.full((30, 3), wild)]), torch.arange(230).clamp(max=200)
    torch.testing.assert_close(estimate(more, NoisySums(mu, people, replay)), without, rtol=0, atol=0)
    assert math.hypot(*moves) <= mu * (1 + 1e-9)


def test_all_purposes_together_cost_the_epsilon_of_one_gaussian_mechanism():
    purposes, mu = ["preprocessing", "class weights", "threshold"], 0.3
    budget = HeldOutBudget(Allowance(mu), purposes, seeded())
    for purpose in purposes:
        budget.fit(purpose, torch.arange(9), lambda sums: sums.people(1.0), name=None)

    def delta_at(epsilon):
        return norm.cdf(mu / 2 - epsilon / mu) - math.exp(epsilon) * norm.cdf(-mu / 2 - epsilon / mu)

    assert budget.epsilon(CLAIM) == pytest.approx(brentq(lambda epsilon: delta_at(epsilon) - 1e-5, 0, 9), rel=1e-4)


@pytest.mark.parametrize(("name", "draws"), [("the same", 1), (None, 2)])
def test_a_stored_result_is_free_and_a_new_draw_is_paid_for(name, draws):
    first, second = (HeldOutBudget(Allowance(0.3), ["threshold"], seeded()) for _ in range(2))
    for budget in (first, second):
        budget.take_up(first.state_dict())
        budget.fit("threshold", torch.arange(9), lambda sums: sums.people(1.0), name=name)
    assert [mu for _, mu in second.state_dict()["spent"]] == pytest.approx([0.3] * draws)


@pytest.mark.parametrize(("centre", "spread"), [(130, 20), (0.02, 0.005), (-40, 10), (250_000, 80_000), (0, 1)])
def test_scales_are_found_at_any_magnitude(centre, spread):
    values = torch.randn(3000, 1).double() * spread + centre
    found = scales(values, NoisySums(0.27, torch.arange(3000), seeded()))
    cauchy_centre, cauchy_width = cauchy.fit(values.numpy(), loc=centre, scale=spread)
    assert float(found.centres) == pytest.approx(cauchy_centre, abs=0.1 * spread)
    assert float(found.widths) == pytest.approx(cauchy_width, rel=0.1)


def test_160_people_at_epsilon_1_give_the_scales_of_eight_narrow_columns():
    centres = torch.tensor([37, 7.4, 140, 2015, -40, 0.02, 250_000, 1.02]).double()
    spreads = torch.tensor([0.6, 0.06, 3, 8, 4, 0.002, 30_000, 0.008]).double()
    values, noise = centres + spreads * Stream(1).add_noise(torch.zeros(160, 8).double(), 1.0), seeded()
    runs = [scales(values, NoisySums(0.263, torch.arange(160), noise)) for _ in range(10)]
    assert (torch.stack([run.centres - centres for run in runs]) / spreads).abs().quantile(0.95) < 1
    assert (torch.stack([run.widths for run in runs]) / spreads / 0.61).log().abs().quantile(0.95) < math.log(4)


@pytest.mark.parametrize(("shared", "others"), [(0, 300), (0, 0.002), (1, 2), (1, 0), (0.01, 0.05)])
def test_the_width_does_not_vanish_around_a_value_that_most_people_share(shared, others):
    values = torch.tensor([shared] * 800 + [others] * 200, dtype=torch.float64)[:, None]
    found = scales(values, NoisySums(1.0, torch.arange(1000), seeded()))
    assert 0.03 < float(found.widths) / abs(others - shared) < 2


@pytest.mark.parametrize(("centre", "people", "expected"), [(37, 100, True), (0, 100, False), (37, 2000, False)])
def test_scales_are_unreliable_where_few_people_have_many_columns_that_need_them(centre, people, expected):
    values = torch.randn(people, 100).double() + centre
    assert scales(values, NoisySums(0.27, torch.arange(people), seeded())).are_unreliable == expected


def test_a_quantile_has_about_its_share_below_it():
    values = torch.randn(2000).double().exp().log1p() * 3
    found = quantile(values, 0.1, NoisySums(0.27, torch.arange(2000), seeded()))
    assert float((values < found).double().mean()) == pytest.approx(0.1, abs=0.04)
