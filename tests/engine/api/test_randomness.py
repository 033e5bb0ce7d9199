"""Secret streams against the normal law, and who can repeat which stream."""

import math
import pickle
import random

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from scipy import stats

from fl_lightning import Federation, callbacks as c
from fl_lightning.engine.accelerate.kernels import noise as noise_kernel
from fl_lightning.engine.accelerate.kernels.loading import compiled
from fl_lightning.engine.api.randomness import BLOCK, SecretStream, add_normal
from fl_lightning.engine.api.streams import Streams, unseeded_globals
from helpers import Spy, classifier, digits, fit, weights

KEY, COUNT = bytes(range(32)), 4_000_001
needs_the_kernel = pytest.mark.skipif(compiled("noise") is None, reason="the kernel was not compiled")


@pytest.fixture(scope="module")
def noise():
    """In deviations, from a fixed key, so that the tests are seeded."""
    return ((SecretStream(KEY).add_noise(torch.full((COUNT,), 0.3), 2.5).double() - 0.3) / 2.5).numpy()


def test_the_words_are_the_key_stream_of_aes_across_blocks_and_calls():
    stream, count = SecretStream(KEY), BLOCK + 5
    drawn = torch.cat([stream.words(3), stream.words(count - 3)]).numpy().tobytes()
    counters = b"".join(number.to_bytes(16) for number in range(count // 2 + 1))
    assert drawn == Cipher(algorithms.AES(KEY), modes.ECB()).encryptor().update(counters)[: 8 * count]


@pytest.mark.parametrize(
    ("power", "moment", "variance"), [(1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96), (6, 15, 10170)]
)
def test_the_noise_has_the_normal_moments(noise, power, moment, variance):
    assert np.mean(noise**power) == pytest.approx(moment, abs=4 * math.sqrt(variance / COUNT))


@pytest.mark.parametrize("beyond", [1, 2, 3, 4, 4.5])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_noise_has_the_normal_tails(noise, beyond, sign):
    assert stats.binomtest(int((sign * noise > beyond).sum()), COUNT, stats.norm.sf(beyond)).pvalue > 1e-3


def test_the_noise_follows_the_normal_law(noise):
    assert stats.kstest(noise[:500_000], "norm").pvalue > 1e-3


@pytest.mark.parametrize("lag", [1, BLOCK // 2, BLOCK])
@pytest.mark.parametrize("power", [1, 2])
def test_values_of_one_pair_or_block_do_not_depend_on_each_other(noise, lag, power):
    assert abs(np.corrcoef(noise[:-lag] ** power, noise[lag:] ** power)[0, 1]) < 4 / math.sqrt(COUNT)


def test_the_most_extreme_words_give_finite_values_far_in_the_tail():
    def box_muller(words):
        values, spare = torch.zeros(2, len(words), dtype=torch.float64)
        add_normal(values, 1.0, words.double(), spare)
        return values

    assert box_muller(torch.tensor([0, 0])).tolist() == pytest.approx([math.sqrt(128 * math.log(2)), 0])
    assert box_muller(torch.tensor([-(2**63), 2**63 - 1, 5, 5])).isfinite().all()


@needs_the_kernel
def test_the_kernels_normal_values_are_torchs_to_the_last_bits():
    near_edges = [turn * 2**60 + off for turn in range(-8, 8) for off in (0, 1, 2**31, 2**32, 2**60 - 1)]
    edges = torch.tensor([*near_edges, *(2**power for power in range(63))])
    drawn = SecretStream(KEY).words(200_000).view(2, -1)
    words = torch.cat([torch.cartesian_prod(edges, edges).T, drawn], dim=1).flatten()
    expected, spare = torch.zeros(2, len(words), dtype=torch.float64)
    add_normal(expected, 1.0, words.double(), spare)
    torch.testing.assert_close(noise_kernel.standard_normals(words), expected, rtol=0, atol=1e-14)


@needs_the_kernel
@pytest.mark.parametrize("count", [1, 10, BLOCK + 3])
def test_one_key_gives_the_same_noisy_values_with_and_without_the_kernel(count, monkeypatch):
    values = torch.cat([torch.randn(count), torch.tensor([torch.nan, torch.inf, -3e38, 1e-42])])
    found = SecretStream(KEY).add_noise(values, 0.7)
    monkeypatch.setattr(noise_kernel, "fits", lambda _: False)
    torch.testing.assert_close(found, SecretStream(KEY).add_noise(values, 0.7), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("value", [0.0, 1e-9, 1 / 3, 1.0])
def test_the_floats_that_can_come_out_do_not_depend_on_the_value_under_the_noise(dtype, value):
    in_cells = SecretStream(KEY).add_noise(torch.full((10_000,), value, dtype=dtype), 1.5).double() * 2**12
    assert torch.equal(in_cells, in_cells.round())
    assert (in_cells % 2).mean() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("shape", [(), (0,), (3, 5)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_noise_keeps_a_tensors_form(shape, dtype):
    noisy = SecretStream().add_noise(torch.zeros(shape, dtype=dtype), 1)
    assert (noisy.shape, noisy.dtype) == (shape, dtype)


def test_plain_normal_values_follow_the_normal_law():
    drawn = SecretStream(KEY).normal_like(torch.empty(301, 333, dtype=torch.float64))
    assert stats.kstest(drawn.flatten(), "norm").pvalue > 1e-3


def test_every_permutation_is_as_likely():
    counts = SecretStream(KEY).permutations(24_000, 4).unique(dim=0, return_counts=True)[1]
    assert len(counts) == 24
    assert stats.chisquare(counts).pvalue > 1e-3


def test_a_keyed_stream_repeats_only_for_the_same_secret_round_and_purpose():
    streams = Streams(0, round=1, secure=True)
    same_secret = {"secure": True, "secret": streams.secret}
    others = [
        Streams(0, round=1, secure=True).keyed("mask", 0),
        Streams(0, round=2, **same_secret).keyed("mask", 0),
        Streams(0, round=1, key="replay", **same_secret).keyed("mask", 0),
        streams.keyed("mask", 1),
        streams.keyed("pad", 0),
    ]
    first = streams.keyed("mask", 0).words(1).item()
    assert streams.keyed("mask", 0).words(1).item() == first
    assert len({first, *(other.words(1).item() for other in others)}) == 6


def test_unseeded_globals_get_a_whole_new_state_and_are_put_back():
    def draw():
        return random.random(), np.random.rand(), torch.rand(2, dtype=torch.float64)[1].item()

    before = torch.get_rng_state()
    with unseeded_globals():
        state, first = torch.get_rng_state(), draw()
        # The generator's own record of its seed must not be enough to make its state again.
        assert not torch.equal(torch.manual_seed(torch.initial_seed()).get_state(), state)
    with unseeded_globals():
        second = draw()
    assert all(one != other for one, other in zip(first, second, strict=True))
    assert torch.equal(torch.get_rng_state(), before)


def by_default(*callbacks, **options):
    module = classifier()
    outcome = Federation(rounds=1, callbacks=callbacks, **options).fit(module, digits(samples_per_client=8))
    return weights(module), outcome


NOISY = {
    "dp_sgd": lambda: c.DPSGD(noise_multiplier=1),
    "central": lambda: c.ClientDP(noise_multiplier=1),
    "local": lambda: c.ClientDP(noise_multiplier=1, noise_at="client"),
    "adaptive": lambda: c.AdaptiveRDP(target_epsilon=3),
    "staircase": c.StaircaseResponse,
}


@pytest.mark.parametrize("make", NOISY.values(), ids=NOISY)
def test_by_default_no_two_private_runs_are_alike(make):
    (first, outcome), (second, _) = by_default(make()), by_default(make())
    assert (first != second).double().mean() > 0.9
    assert not outcome.privacy[0].seeded


HIDING = {
    "masks": c.SecureAggregation,
    "pad": lambda: c.DynamicQuantization(keyed=True),
    "order": lambda: c.Shuffle(across="coordinates"),
}


@pytest.mark.parametrize("make", HIDING.values(), ids=HIDING)
def test_keys_are_new_in_every_run_and_leave_the_model_as_it_would_be(make):
    spies = Spy(), Spy()
    first, second = (by_default(make(), spy)[0] for spy in spies)
    one, other = (spy.rounds[0].tapped[0].values for spy in spies)
    assert (one != other).double().mean() > 0.5
    assert torch.equal(first, second)


@pytest.mark.parametrize("options", [{}, {"clients_per_round": 2}, {"clients_per_round": 3, "sampling": "poisson"}])
def test_a_run_with_nothing_to_hide_repeats_bit_for_bit(options):
    options = options | {"batch_size": 3}
    assert torch.equal(by_default(**options)[0], by_default(secure_noise=False, **options)[0])


def test_no_secret_is_stored(tmp_path):
    federation = Federation(rounds=1, callbacks=[c.SecureAggregation()], checkpoint=tmp_path / "c")
    loop = federation.prepare(classifier(), digits(samples_per_client=8))
    loop.run((), tmp_path / "c")
    assert loop.setup.streams.secret not in pickle.dumps(torch.load(tmp_path / "c", weights_only=True))


@pytest.mark.parametrize("secure", [True, False])
def test_a_resumed_run_goes_on_as_it_began(secure, tmp_path):
    fit(c.ClientDP(noise_multiplier=1), rounds=1, checkpoint=tmp_path / "c", secure_noise=secure)
    first, second = (
        weights(fit(c.ClientDP(noise_multiplier=1), resume=tmp_path / "c", secure_noise=None)[0]) for _ in range(2)
    )
    assert torch.equal(first, second) is not secure
