"""Under client-level DP over named sites: what their held-out examples cost, and that the data still trains."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.optimize import brentq
from scipy.stats import norm
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from fl_lightning import Federation, NotApplicableError
from fl_lightning.callbacks import DPSGD, AdaptiveRDP, ClientDP, SecureAggregation, StaircaseResponse
from fl_lightning.datamodules import FolderDataModule, TableDataModule
from fl_lightning.engine.allowance import planned_allowance
from fl_lightning.engine.api.streams import Streams
from fl_lightning.engine.data import covering
from fl_lightning.models import Classifier, build_network
from fl_lightning.privacy.held_out import Allowance

pytestmark = pytest.mark.usefixtures("isolated")


def vitals(rows, sites=0, *, wild=0, **settings):
    """The label follows three narrow columns. With `wild`, the first site has that many more held-out rows."""
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(rows, 4))
    labels = scores[:, :3] @ [1, -1, 1] + 0.5 * rng.normal(size=rows) > 0
    values = (scores * [0.6, 0.06, 3, 12] + [37, 7.4, 140, 60]).round(3)
    lines = [
        [*values[row], int(labels[row]), "test" if row < rows / 5 else "train", f"s{row % (sites or 1)}"]
        for row in range(rows)
    ]
    lines += [[1e6 + row, -row, 0, 1e-3, 1, "test", "s0"] for row in range(wild)]
    table = [["temp", "ph", "sodium", "age", "label", "split", "site"], *lines]
    Path("t.csv").write_text("\n".join(",".join(map(str, line if sites else line[:-1])) for line in table))
    return TableDataModule(root="t.csv", **settings)


def covered(source, *callbacks, **options):
    federation = Federation(**{"rounds": 5, "clients": 2} | options, callbacks=callbacks, secure_noise=False)
    data = source.federate(2, 0)
    covering.cover_held_out(data, planned_allowance(data, callbacks, federation, federation), Streams(0))
    data.is_covered = True
    return federation, data


def linear(shape):
    return Classifier(build_network("linear", shape, 2), lr=1.0)


def fit(source, *callbacks, **options):
    federation, data = covered(source, *callbacks, **options)
    return federation.fit(linear(data.task.input_shape), data), data


def gaussian_epsilon(mu):
    def delta_at(epsilon):
        return norm.cdf(mu / 2 - epsilon / mu) - math.exp(epsilon) * norm.cdf(-mu / 2 - epsilon / mu)

    return brentq(lambda epsilon: delta_at(epsilon) - 1e-5, 0, 99)


@pytest.mark.parametrize(
    ("rows", "sites", "defence", "least"),
    [
        (800, 0, DPSGD(target_epsilon=1), 0.92),
        (1500, 30, ClientDP(target_epsilon=8), 0.88),
    ],
    ids=["records", "sites"],
)
def test_narrow_columns_train(rows, sites, defence, least):
    outcome, _ = fit(vitals(rows, sites), defence, rounds=10, steps=1 if not sites else 3, batch_size=1000)
    assert outcome.history[-1]["global/auc"] > least


def test_narrow_columns_train_without_any_statistics():
    data = vitals(800).federate(2, 0)
    covering.cover_held_out(data, Allowance(0.0), Streams(0))
    (inputs, labels), (tested, truth) = data.clients[0].whole(), data.whole_test.whole()
    assert roc_auc_score(truth, LogisticRegression().fit(inputs, labels).decision_function(tested)) > 0.9


@pytest.mark.parametrize("noise", [{"target_epsilon": 8}, {"noise_multiplier": 2}], ids=str)
def test_the_stated_epsilon_is_that_of_the_statistics_and_the_training_together(noise):
    defence = ClientDP(**noise)
    outcome, data = fit(vitals(600, 30, positive=1, sensitivity=0.9, class_weights="balanced"), defence)
    spent = dict(data.budget.state_dict()["spent"])
    assert spent.keys() == {"preprocessing", "class weights", "threshold"}
    total = gaussian_epsilon(math.hypot(*spent.values(), math.sqrt(5) / defence.sigma))
    assert outcome.privacy[0].epsilon == pytest.approx(total, rel=1e-4)
    restored = ClientDP(**noise)
    restored.load_budget_state(defence.budget_state())
    assert restored.epsilon == outcome.privacy[0].epsilon


@pytest.mark.parametrize("sampling", [{}, {"sampling": "poisson", "clients_per_round": 15}], ids=str)
@pytest.mark.parametrize("defence", [ClientDP, AdaptiveRDP])
def test_the_target_is_met_with_the_statistics(defence, sampling):
    (statement,) = fit(vitals(600, 30), defence(target_epsilon=8), rounds=3, **sampling)[0].privacy
    assert statement.held_out_epsilon > 0
    assert 7.9 < statement.epsilon <= 8


def test_the_renyi_filter_leaves_room_for_the_statistics():
    defence = AdaptiveRDP(target_epsilon=8)
    outcome, data = fit(vitals(600, 30), defence, rounds=3)
    multipliers = [metrics["adaptive_rdp/noise_multiplier"] for metrics in outcome.history]
    assert gaussian_epsilon(math.hypot(data.budget.mu, *(1 / noise for noise in multipliers))) <= 8


def test_a_site_with_many_wild_rows_moves_the_sums_by_at_most_mu(monkeypatch):
    noised, draws, moves = covering._noised, {}, []

    def record(streams, name, values, deviation):
        draws[name] = values, noised(streams, name, values, deviation)
        return draws[name][1]

    def replay(streams, name, values, deviation):
        moves.append(float((values - draws[name][0]).norm()) / deviation)
        return draws[name][1]

    monkeypatch.setattr(covering, "_noised", record)
    covered(vitals(600, 30, class_weights="balanced"), ClientDP(target_epsilon=8))
    monkeypatch.setattr(covering, "_noised", replay)
    _, data = covered(vitals(600, 30, wild=500, class_weights="balanced"), ClientDP(target_epsilon=8))
    # The site is swapped, and not left out.
    assert 0 < math.hypot(*moves) <= 2 * data.budget.mu


@pytest.mark.parametrize(
    ("settings", "factor"),
    [
        ({}, 1),
        ({"noise_at": "client"}, 8),
        ({"noise_at": "shared"}, 1),
        ({"noise_at": "shared", "honest_clients": 16}, 2),
    ],
    ids=str,
)
def test_the_noise_of_the_honest_sites_alone_hides_a_site(monkeypatch, settings, factor):
    deviations = []
    monkeypatch.setattr(covering, "_noised", lambda *draw: deviations.append(draw[3]) or draw[2])
    ranges = {name: [0, 200] for name in ("temp", "ph", "sodium", "age")}
    source = vitals(640, 64, ranges=ranges, class_weights="balanced")
    _, data = covered(source, ClientDP(target_epsilon=8, **settings), SecureAggregation())
    assert deviations == pytest.approx([factor / data.budget.mu])


@pytest.mark.parametrize(
    ("sites", "defences"),
    [
        (3, [ClientDP(target_epsilon=8)]),
        (30, [ClientDP(target_epsilon=8), DPSGD(target_epsilon=8)]),
        (0, [StaircaseResponse()]),
    ],
    ids=["few sites", "two units", "no delta"],
)
def test_without_a_budget_a_model_with_one_input_a_column_is_refused_with_the_remedy(sites, defences):
    source = vitals(300, sites)
    assert covered(source, *defences)[1].budget.mu == 0
    with pytest.raises(NotApplicableError, match=r"data\.ranges"):
        Federation(rounds=1, clients=2, callbacks=defences).fit(linear((4,)), vitals(300, sites))


@pytest.mark.parametrize("top", [1023, 4095, 65535])
def test_scans_without_a_vote_fill_their_scale(top):
    for number, scan in enumerate(np.random.default_rng(0).integers(0, top, (40, 8, 8), dtype=np.uint16)):
        folder = Path("scans", "ab"[number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(scan).save(folder / f"{number}.png")
    data = FolderDataModule(root="scans", image_size=8).federate(2, 0)
    covering.cover_held_out(data, Allowance(0.0), Streams(0))
    assert float(torch.cat([client.whole()[0] for client in data.clients]).mean()) == pytest.approx(0, abs=0.05)
