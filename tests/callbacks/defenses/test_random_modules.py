"""Random modules on random batch forms: each is refused by name, or is trained as a loop over records would."""

import random

import pytest
import torch
from strangers import FORMS, LAYERS, LR, WORDS, RandomModule, by_product, error_against_loop, parameters

from fl_lightning import Federation, TrainerBridge
from fl_lightning.callbacks import DPSGD
from fl_lightning.errors import UserError

CAUSES = {"remembers": "centre changed during training", "centres the batch": "ties a batch's records together"}
CLIP = 0.3


def draw(seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    # Every layer and every form has its turn; the rest is drawn.
    layers = [list(LAYERS)[seed % len(LAYERS)], *rng.sample(list(LAYERS)[:-2], rng.randint(0, 2))]
    rng.shuffle(layers)
    form, lengths = list(FORMS)[seed % len(FORMS)], [3, 3, 3, *(rng.randint(1, 5) for _ in range(3))]
    options = {"tied": rng.random() < 0.3, "sparse": rng.random() < 0.3, "reduction": rng.choice(["mean", "sum"])}
    records = [
        (torch.randint(1, WORDS, (n,), generator=generator), torch.tensor(rng.randrange(WORDS))) for n in lengths
    ]
    return lambda: RandomModule(layers, form, **options), records, FORMS[form][0], layers


@pytest.mark.parametrize(
    ("seed", "way"), [(seed, way) for seed in range(24) for way in ("federation", ("poisson", "loader")[seed // 4 % 2])]
)
def test_a_random_module_is_refused_by_name_or_matches_the_loop_and_keeps_the_bound(seed, way):
    make, records, collate, layers = draw(seed)
    if cause := next((CAUSES[name] for name in layers if name in CAUSES), None):
        with pytest.raises(UserError, match=cause):
            by_product(make(), records, way, collate=collate)
        return
    if "dropout" not in layers:
        assert error_against_loop(make, records, way, collate=collate) < 1e-3

    def clipped_sum(chosen):
        seeded = () if way == "federation" else (TrainerBridge(seed=0),)
        moved = parameters(make()) - by_product(make(), chosen, way, *seeded, collate=collate, steps=1, clip=CLIP)
        return moved * len(chosen) / LR

    # The longest record pads all the others. It goes last, so that they keep their seeded dropout masks.
    outlier = (torch.arange(1, 10), torch.tensor(0))
    shift = float((clipped_sum([*records, outlier]) - clipped_sum(records)).norm())
    assert 0 < shift <= CLIP * 1.001


@pytest.mark.parametrize("way", ["federation", "poisson", "loader"])
def test_a_collate_function_that_mixes_records_cannot_carry_one_into_the_others(way):
    def mixing(rows):
        tokens, labels = FORMS["tuple"][0](rows)
        return torch.maximum(tokens, tokens.amax(0)), labels

    make, records, *_ = draw(8)
    sums = [
        (parameters(make()) - by_product(make(), chosen, way, collate=mixing, steps=1, check_gradients=False))
        * len(chosen)
        / LR
        for chosen in (records, [*records, (torch.full((5,), WORDS - 1), torch.tensor(0))])
    ]
    assert float((sums[0] - sums[1]).norm()) <= CLIP * 1.001


def test_dropout_is_drawn_for_each_record_and_under_secure_noise_follows_no_seed():
    def trained(secure_noise=False, noise=0):
        module = RandomModule(["dropout"], "tuple", tied=False, sparse=False, reduction="mean")
        records = [(torch.tensor([1, 2, 3]), torch.tensor(0)) for _ in range(6)]
        loader = torch.utils.data.DataLoader(records, collate_fn=FORMS["tuple"][0])
        dp = DPSGD(noise_multiplier=noise, clip=1e-2)
        Federation(rounds=1, callbacks=[dp], secure_noise=secure_noise).fit(module, [loader])
        return parameters(module)

    start = parameters(RandomModule(["dropout"], "tuple", tied=False, sparse=False, reduction="mean"))
    assert torch.equal(trained(), trained())
    assert float((trained() - start).norm()) < 0.99 * LR * 1e-2
    # Noise this small moves no weight by as much as other masks do.
    assert float((trained(True, 1e-6) - trained(True, 1e-6)).norm()) > 1e-5
