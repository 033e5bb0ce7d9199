import itertools
import math

import pytest
import torch

from fl_lightning import callbacks as c
from fl_lightning.callbacks.defenses import staircase
from fl_lightning.engine.api.streams import Stream
from fl_lightning.errors import DivergedError, UserError
from fl_lightning.privacy.accounting import Gaussian, conversion, epsilon_of
from helpers import Spy, classifier, digits, fit, weights

STATIC = {"zoom_in": 1, "zoom_out": 1}
DEFENCES = {
    "quantization": c.DynamicQuantization,
    "dp_sgd": lambda: c.DPSGD(noise_multiplier=1),
    "central": lambda: c.ClientDP(noise_multiplier=1),
    "local": lambda: c.ClientDP(noise_multiplier=1, noise_at="client"),
    "adaptive": lambda: c.AdaptiveRDP(mode="paper"),
    "staircase": c.StaircaseResponse,
    "clients": c.Shuffle,
    "coordinates": lambda: c.Shuffle(across="coordinates"),
    "masks": c.SecureAggregation,
}
REFUSED = [
    {"quantization", "staircase"},
    {"central", "local"},
    {"central", "adaptive"},
    {"local", "adaptive"},
    {"clients", "coordinates"},
    {"coordinates", "masks"},
]


@pytest.mark.parametrize("pair", list(itertools.combinations(DEFENCES, 2)), ids="+".join)
def test_every_pair_composes_on_zero_updates_or_is_refused_with_the_reason(pair):
    def run():
        options = {"module": classifier(lr=0), "data": digits(2, samples_per_client=2, test_samples=2)}
        return fit(*(DEFENCES[name]() for name in pair), **options)[0]

    if set(pair) in REFUSED:
        with pytest.raises(UserError, match=r"it needs|two callbacks"):
            run()
    else:
        assert weights(run()).isfinite().all()


@pytest.mark.parametrize("protocol", ["flip", "flop"])
def test_client_dp_clips_the_increment_and_weighs_clients_equally(protocol):
    spy = Spy()
    fit(c.ClientDP(noise_multiplier=0, clip=0.01), spy, data=digits(partition="dirichlet"), protocol=protocol, rounds=1)
    increments = torch.stack([record["increment"].double() for record in spy.rounds[0].records.values()])
    assert increments.norm(dim=1).min() > 0.01
    assert (spy.rounds[0].released.values - 0.01 * torch.nn.functional.normalize(increments).mean(0)).abs().max() < 1e-8


@pytest.mark.parametrize("kind", [c.ClientDP, c.AdaptiveRDP])
@pytest.mark.parametrize("sampling", ["fixed", "poisson"])
def test_central_noise_is_what_the_ledger_recorded(kind, sampling):
    spy, callback = Spy(), kind(target_epsilon=3, clip=0.5)
    outcome = fit(callback, spy, rounds=4, clients_per_round=3, sampling=sampling)[1]
    for row, notes in zip(outcome.history, spy.rounds, strict=True):
        noise = 3 * notes.released.values - notes.summed.clients * notes.summed.values
        assert float(noise.std()) == pytest.approx(0.5 * row[f"{callback.key}/noise_multiplier"], rel=0.02)
    assert 2.99 < outcome.privacy[0].epsilon <= 3 and outcome.privacy[0].against == "global model"
    assert outcome.privacy[0].neighbouring == ("add or remove" if sampling == "poisson" else "zero out")


def test_local_noise_is_in_each_message_and_gets_no_credit_for_sampling():
    spy = Spy()
    outcome = fit(
        c.ClientDP(noise_multiplier=3, clip=0.2, noise_at="client"),
        spy,
        rounds=6,
        clients_per_round=2,
        sampling="poisson",
    )[1]
    sent = torch.cat([message.values for notes in spy.rounds for message in notes.tapped.values()])
    most = max(sum(client in notes.records for notes in spy.rounds) for client in range(5))
    assert float(sent.std()) == pytest.approx(0.6, rel=0.02)
    assert (outcome.privacy[0].epsilon, outcome.privacy[0].against) == (
        epsilon_of([Gaussian(3, 1, most)], 1e-5),
        "server",
    )


def test_empty_poisson_rounds_are_noised_and_counted():
    spy = Spy()
    outcome = fit(
        c.ClientDP(noise_multiplier=2),
        spy,
        data=digits(100),
        clients_per_round=1,
        sampling="poisson",
        rounds=12,
        eval_every=12,
    )[1]
    empty = [notes for notes in spy.rounds if not notes.records]
    assert empty and all(float(notes.released.values.std()) == pytest.approx(2, rel=0.03) for notes in empty)
    assert outcome.privacy[0].epsilon == epsilon_of([Gaussian(2, 0.01, 12)], 1e-5)


def test_a_quantizer_that_follows_the_data_voids_central_dp_and_a_static_one_is_clipped_again():
    outcome = fit(c.ClientDP(noise_multiplier=1), c.DynamicQuantization())[1]
    assert outcome.metrics["client_dp/epsilon"] is None and "steer" in outcome.privacy[0].reason
    for callback in (c.ClientDP(target_epsilon=1), c.AdaptiveRDP()):
        with pytest.raises(UserError, match="zoom_in=1 and zoom_out=1"):
            fit(callback, c.DynamicQuantization())
    spy = Spy()
    outcome = fit(
        c.ClientDP(noise_multiplier=1, clip=0.1),
        c.DynamicQuantization(bits=1, **STATIC),
        spy,
        data=digits(1, samples_per_client=4),
    )[1]
    assert outcome.privacy[0].epsilon > 0
    assert float(spy.rounds[0].received[0].norm()) > 10 and float(spy.rounds[0].summed.values.norm()) == pytest.approx(
        0.1
    )
    hidden = fit(c.ClientDP(noise_multiplier=1), c.DynamicQuantization(**STATIC), c.SecureAggregation())[1]
    assert "cannot clip it again" in hidden.privacy[0].reason
    assert fit(c.ClientDP(noise_multiplier=1, noise_at="client"), c.DynamicQuantization())[1].privacy[0].epsilon > 0


@pytest.mark.parametrize("options", [{}, {"decay": 0.3, "gamma": 100}, {"decay": 1, "gamma": 0, "start": 3}])
def test_the_certified_schedule_spends_exactly_its_budget(options):
    callback = c.AdaptiveRDP(target_epsilon=5, clip=0.01, **options)
    noises = [row["adaptive_rdp/noise_multiplier"] for row in fit(callback, rounds=8, eval_every=8)[1].history]
    order = torch.tensor([callback._filter.order], dtype=torch.float64).numpy()
    spent = float((sum(order / (2 * z**2) for z in noises) + conversion(order, 1e-5))[0])
    assert 4.99 < spent <= 5 and len(set(noises)) > 1


def test_paper_mode_has_an_epsilon_only_when_its_noise_ignores_the_data():
    options = {"data": digits(100, samples_per_client=1), "rounds": 10, "eval_every": 10}
    metrics = fit(c.AdaptiveRDP(mode="paper", decay=1, gamma=0), **options)[1].metrics
    assert (metrics["adaptive_rdp/paper_score"], metrics["adaptive_rdp/epsilon"]) == pytest.approx(
        (1.47, 10.9), abs=0.05
    )
    spy = Spy()
    first, second = fit(c.AdaptiveRDP(mode="paper", decay=0.9, gamma=1e6, clip=100), spy)[1].history
    variance = torch.stack([record["increment"] for record in spy.rounds[0].records.values()]).var()
    assert second["adaptive_rdp/sigma"] == pytest.approx(
        0.9 * first["adaptive_rdp/sigma"] / (1 + 1e6 * float(variance)), rel=1e-3
    )
    assert second["adaptive_rdp/epsilon"] is None


@pytest.mark.parametrize("granularity", ["coordinate", "layer", "model"])
@pytest.mark.parametrize("protocol", ["flip", "flop"])
def test_shuffling_leaves_the_weighted_mean_unchanged(granularity, protocol):
    def mean(*callbacks):
        spy, data = Spy(), digits(partition="dirichlet", train_samples=100)
        fit(
            c.DynamicQuantization(),
            *callbacks,
            spy,
            module=classifier(norm="batch"),
            data=data,
            protocol=protocol,
            rounds=1,
        )
        return torch.cat([spy.rounds[0].summed.values, spy.rounds[0].summed.buffers])

    plain = mean()
    assert (mean(c.Shuffle(granularity=granularity)) - plain).abs().max() < 1e-7
    assert torch.equal(mean(c.Shuffle(across="coordinates", granularity=granularity)), plain)


def test_the_shuffler_deals_each_piece_on_its_own():
    dealt = {}

    class Watching(c.Shuffle):
        def on_mix(self, messages, server):
            for number, message in enumerate(messages):
                message.values = torch.full_like(message.values, number)
            super().on_mix(messages, server)
            dealt[self.granularity] = torch.stack([message.values for message in messages])

    for granularity in ("coordinate", "layer", "model"):
        fit(Watching(granularity=granularity), rounds=1)
        assert (dealt[granularity].sort(0).values == torch.arange(5)[:, None]).all()
    changes = {name: int((rows.diff() != 0).any(0).sum()) for name, rows in dealt.items()}
    assert changes["model"] == 0 < changes["layer"] <= 5 and changes["coordinate"] > 10_000


@pytest.mark.parametrize("clients", [1, 2, 7])
def test_masked_sums_equal_plain_ones_to_the_fixed_point_step(clients):
    spies = Spy(), Spy()
    for spy, extra in zip(spies, ((), (c.SecureAggregation(),)), strict=True):
        fit(*extra, spy, data=digits(clients, partition="dirichlet", train_samples=70), rounds=1)
    plain, masked = (spy.rounds[0] for spy in spies)
    assert (plain.summed.values - masked.summed.values).abs().max() <= clients * 2**-33
    assert not masked.received and masked.tapped[0].values.dtype == torch.int64
    if clients > 1:
        assert float(masked.tapped[0].values.double().std()) == pytest.approx(2**64 / 12**0.5, rel=0.02)


def test_an_overflow_of_the_ring_raises():
    with pytest.raises(DivergedError, match="overflows"):
        fit(c.SecureAggregation(), module=classifier(lr=1e13), rounds=1)


@pytest.mark.parametrize(("points", "groups", "step", "epsilon"), [(1501, 10, 30, 5), (21, 3, 2, 0.5), (8, 2, 0, 2)])
def test_the_staircases_largest_log_ratio_is_its_epsilon(points, groups, step, epsilon):
    sizes, indices = staircase.group_sizes(points, groups, step), torch.arange(points)
    outputs = staircase.index_at_rank(indices[:, None], indices[None], points)
    assert sum(sizes) == points and torch.equal(outputs, (indices[:, None] - indices).abs().argsort(dim=1, stable=True))
    table = (
        torch.zeros(points, points)
        .double()
        .scatter_(1, outputs, staircase.rank_probabilities(sizes, epsilon).expand(points, -1))
    )
    assert float((table.amax(0) / table.amin(0)).log().max()) == pytest.approx(epsilon, abs=1e-9)


def test_the_staircase_draws_from_its_table_and_counts_every_weight_and_round():
    small = c.StaircaseResponse(epsilon_per_weight=2, radius=1, precision=1, groups=3, step=2)
    counts = torch.bincount(small.respond(torch.full((200_000,), -5.0), Stream(0)), minlength=21) / 200_000
    assert (counts - staircase.rank_probabilities(staircase.group_sizes(21, 3, 2), 2)).abs().max() < 0.003
    published = c.StaircaseResponse().respond(torch.full((100_000,), 0.075), Stream(0))
    assert float(published.double().mean() - 750) / 750 == pytest.approx(0.45, abs=0.01)
    metrics = fit(c.StaircaseResponse(), rounds=3)[1].metrics
    assert metrics["staircase/epsilon"] == len(weights(classifier())) * 3 * 5
    assert metrics["comm/uplink_bytes"] == 15 * math.ceil(11 * len(weights(classifier())) / 8)
