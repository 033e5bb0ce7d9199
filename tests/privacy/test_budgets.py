"""A budget follows its callback and its checkpoint, and counts every use of a record or a patient."""

import json
import pickle

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from strangers import LR, Stranger, parameters, quiet_trainer
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

from fl_lightning import Federation, Gaussian, TrainerBridge, callbacks as c, epsilon_of
from fl_lightning.errors import UserError
from helpers import Spy, digits, fit

X, Y = torch.randn(24, 6, generator=torch.Generator().manual_seed(0)), torch.arange(24) % 3
DATA = TensorDataset(X, Y)


def epsilon(*events):
    return epsilon_of([Gaussian(*event) for event in events], 1e-5)


def train(*callbacks, module=None, loader=None, epochs=1, resume=None, **options):
    module = module or Stranger()
    quiet_trainer(*callbacks, max_epochs=epochs, **options).fit(
        module, loader or DataLoader(DATA, 24), ckpt_path=resume
    )
    return parameters(module)


@pytest.mark.parametrize("kind", [c.DPSGD, c.ClientDP])
def test_further_trainers_state_the_total_also_after_a_restart(kind):
    dp = kind(noise_multiplier=3)
    train(dp), train(dp, epochs=2)
    assert dp.epsilon == pytest.approx(epsilon((3, 1, 3)))
    restarted = kind(noise_multiplier=2)
    restarted.load_budget_state(json.loads(json.dumps(dp.budget_state())))
    train(restarted)
    assert restarted.epsilon == pytest.approx(epsilon((3, 1, 3), (2, 1, 1)))


@pytest.mark.parametrize("kind", [c.DPSGD, c.ClientDP, c.AdaptiveRDP])
def test_past_its_target_a_callback_trains_on_and_warns(kind, caplog):
    dp, bridges = kind(target_epsilon=2), [TrainerBridge(), TrainerBridge()]
    train(bridges[0], dp)
    assert "above target_epsilon" not in caplog.text
    train(bridges[1], dp)
    assert 2.8 < bridges[1].outcome.privacy[0].epsilon < 4
    assert "above target_epsilon" in caplog.text


def test_further_trainers_with_one_seed_repeat_neither_noise_nor_batches():
    dp, loader = c.DPSGD(noise_multiplier=100), c.DPSGD.poisson(DataLoader(DATA, 12))
    first, second = (train(TrainerBridge(seed=0), dp, loader=loader) - parameters(Stranger()) for _ in range(2))
    assert abs(float(torch.cosine_similarity(first, second, 0))) < 0.7
    assert dp.statement.seeded and dp.epsilon == epsilon((100, 0.5, 4))
    train(dp)
    assert (dp.statement.seeded, dp.statement.neighbouring) == (True, "zero out")


def test_an_interrupted_round_or_a_fit_without_noise_leaves_no_guarantee_for_later_trainers():
    class Fails(Stranger):
        def on_train_batch_start(self, batch, batch_idx):
            assert not batch_idx

    dp = c.DPSGD(noise_multiplier=3)
    with pytest.raises(AssertionError):
        train(dp, module=Fails(), loader=DataLoader(DATA, 8))
    train(dp)
    assert "middle of a round" in dp.statement.reason


def test_going_back_to_an_earlier_checkpoint_does_not_lower_what_the_callback_spent():
    dp = c.DPSGD(noise_multiplier=3)
    train(dp, ModelCheckpoint(".", "{epoch}", save_top_k=-1), epochs=4, enable_checkpointing=True)
    train(dp, epochs=2, resume="epoch=0.ckpt")
    assert dp.epsilon == pytest.approx(epsilon((3, 1, 5)))


def test_a_resume_neither_lowers_nor_relabels(tmp_path):
    path, small = tmp_path / "c", {"data": digits(4, samples_per_client=2), "eval_every": 99}
    before = fit(c.ClientDP(noise_multiplier=4, accountant="rdp"), rounds=5, checkpoint=path, **small)[1].privacy[0]
    after = fit(c.ClientDP(noise_multiplier=4), rounds=6, resume=path, clients_per_round=1, secure_noise=True, **small)
    assert after[1].privacy[0].epsilon == epsilon_of([Gaussian(4, 1, 6)], 1e-5, "rdp") > before.epsilon
    assert after[1].privacy[0].seeded
    with pytest.raises(UserError, match="cannot go on as 'server'"):
        fit(c.ClientDP(noise_multiplier=4, noise_at="client"), rounds=6, resume=path, **small)


def test_records_that_changed_clients_at_a_resume_carry_the_largest_budget(tmp_path):
    loaders = [DataLoader(Subset(DATA, rows)) for rows in (range(4), range(4, 24))]
    options = {"callbacks": [c.DPSGD(noise_multiplier=3)], "batch_size": 24}
    Federation(rounds=1, checkpoint=tmp_path / "c", **options).fit(Stranger(), loaders)
    state = torch.load(tmp_path / "c", weights_only=True)
    state["ledger"]["dp_sgd"]["gaussian"] = {0: ((3.0, 1.0, 9),)}
    torch.save(state, tmp_path / "c")
    outcome = Federation(rounds=2, clients_per_round=1, seed=1, **options).fit(
        Stranger(), loaders[::-1], resume=tmp_path / "c"
    )
    assert outcome.privacy[0].epsilon == epsilon((3, 1, 10))


ITEMS = list(DATA)


@pytest.mark.parametrize(
    "loaders",
    [
        [DataLoader(DATA)] * 3,
        [DataLoader(TensorDataset(X[start:], Y[start:])) for start in (0, 5, 23)],
        [DataLoader(Subset(DATA, rows)) for rows in ([0, 1], [1, 2], [3, 1])],
        [DataLoader(ITEMS[:9]), DataLoader(ITEMS[8:]), DataLoader(ITEMS[7:10])],
    ],
)
def test_a_record_that_several_clients_hold_is_counted_at_each(loaders):
    def spent(**options):
        return Federation(rounds=2, batch_size=24, callbacks=[c.DPSGD(**options)]).fit(Stranger(), loaders).privacy[0]

    assert spent(noise_multiplier=4).epsilon == epsilon((4, 1, 6))
    assert 0.99 < spent(target_epsilon=1).epsilon <= 1


@pytest.mark.parametrize(
    "dataset", [ConcatDataset([DATA, Subset(DATA, [0] * 3 + [1] * 3 + [2, 3])]), ITEMS + ITEMS[:2] * 3 + ITEMS[2:4]]
)
def test_a_record_that_repeats_is_counted_as_a_group(dataset):
    ordinary, poisson, federated = (c.DPSGD(noise_multiplier=4) for _ in range(3))
    train(ordinary, loader=DataLoader(dataset, 16))
    train(poisson, loader=c.DPSGD.poisson(DataLoader(dataset, 16)))
    Federation(rounds=1, batch_size=16, callbacks=[federated]).fit(Stranger(), [DataLoader(dataset)])
    assert ordinary.epsilon == epsilon((1, 1, 1))
    assert poisson.epsilon == federated.epsilon == epsilon((4, 0.5, 2, 4))
    assert federated.statement.units == 24


class Scans(TensorDataset):
    def __init__(self, rows, patients):
        super().__init__(X[rows].clone(), Y[rows])
        self.patients = patients


SITE = Scans(slice(0, 12), ["ann"] * 5 + ["bo"] * 3 + list("cdef"))


@pytest.mark.parametrize("federated", [True, False])
def test_a_patients_gradients_are_averaged_and_clipped_as_one(federated):
    def summed(dataset, patients):
        dp, module = c.DPSGD(noise_multiplier=0, clip=0.01, unit="patient"), Stranger()
        if federated:
            Federation(rounds=1, batch_size=12, callbacks=[dp]).fit(module, [DataLoader(dataset)])
        else:
            train(dp, module=module, loader=c.DPSGD.poisson(DataLoader(dataset, 12)))
        return (parameters(Stranger()) - parameters(module)) * patients / LR

    module = Stranger()
    mean = torch.cat(
        [g.flatten() for g in torch.autograd.grad(module.training_step((X[:5], Y[:5]), 0), module.parameters())]
    )
    assert torch.allclose(summed(SITE, 6) - summed(Subset(SITE, range(5, 12)), 5), 0.01 * mean / mean.norm(), atol=2e-6)


def test_whole_patients_are_drawn_and_one_at_two_sites_is_counted_at_both():
    other, spy = Scans(slice(12, 24), ["ann"] * 2 + list("ghijklmnop")), Spy()
    options = {
        "module": Stranger(),
        "data": [DataLoader(SITE), DataLoader(other)],
        "rounds": 1,
        "batch_size": 6,
        "steps": 40,
    }
    statement = fit(c.DPSGD(noise_multiplier=5, unit="patient"), spy, **options)[1].privacy[0]
    of_ann = [int((batch < 5).sum()) for epoch in spy.rounds[0].records[0]["epochs"] for batch in epoch]
    assert set(of_ann) == {0, 5}
    assert (statement.unit, statement.units, statement.epsilon) == ("patient", 16, epsilon((5, 0.5, 80)))

    statement = fit(c.DPSGD(noise_multiplier=5), **options)[1].privacy[0]
    assert (statement.epsilon, statement.patient_records) == (epsilon((5, 0.5, 40)), 7)
    assert statement.patient_epsilon == epsilon((5, 0.5, 40, 5), (5, 0.5, 40, 2))
    assert "up to 7 records" in statement.sentence


def test_the_patient_as_the_unit_needs_ids_and_poisson_batches():
    with pytest.raises(UserError, match="attribute `patients`"):
        fit(c.DPSGD(noise_multiplier=1, unit="patient"))
    with pytest.raises(UserError, match=r"DPSGD\.poisson"):
        train(c.DPSGD(noise_multiplier=1, unit="patient"), loader=DataLoader(SITE))
    assert "A record is one image" in fit(c.DPSGD(noise_multiplier=1), rounds=1)[1].privacy[0].sentence


def test_a_blank_update_that_a_quantizer_fills_counts_for_two_clips():
    static = c.DynamicQuantization(zoom_in=1, zoom_out=1)
    statement = fit(c.ClientDP(noise_multiplier=4), static)[1].privacy[0]
    assert (statement.neighbouring, statement.epsilon) == ("replace", epsilon((2, 1, 2)))
    assert 0.99 < fit(c.ClientDP(target_epsilon=1), static)[1].privacy[0].epsilon <= 1


def federate(dp, **options):
    Federation(rounds=1, batch_size=24, callbacks=[dp], **options).fit(module := Stranger(), [DataLoader(DATA)])
    return parameters(module)


@pytest.mark.parametrize("hosts", [(federate, federate), (federate, train), (train, federate)])
def test_a_second_fit_under_either_host_states_the_total(hosts):
    dp = c.DPSGD(noise_multiplier=3)
    for host in hosts:
        host(dp)
    assert dp.epsilon == pytest.approx(epsilon((3, 1, 2)))


def test_a_second_seeded_fit_draws_other_noise():
    dp = c.DPSGD(noise_multiplier=100)
    first, second = (federate(dp, secure_noise=False) - parameters(Stranger()) for _ in range(2))
    assert abs(float(torch.cosine_similarity(first, second, 0))) < 0.7


def test_a_federation_goes_on_from_a_stored_budget_which_never_lowers_it():
    dp, restarted = c.DPSGD(noise_multiplier=3), c.DPSGD(noise_multiplier=3)
    federate(dp)
    after_one = json.loads(json.dumps(dp.budget_state()))
    restarted.load_budget_state(after_one)
    assert restarted.epsilon == pytest.approx(epsilon((3, 1, 1)))
    federate(restarted)
    restarted.load_budget_state(after_one)
    federate(restarted)
    assert restarted.epsilon == pytest.approx(epsilon((3, 1, 3)))


def test_what_is_not_a_budget_is_refused():
    with pytest.raises(UserError, match="not what budget_state gives"):
        c.DPSGD(noise_multiplier=3).load_budget_state({"epsilon": 1})


def test_a_budget_goes_into_a_spawned_process_and_comes_back():
    dp = c.DPSGD(noise_multiplier=3)
    train(dp)
    train(dp, epochs=2, strategy="ddp_spawn", devices=1)
    assert dp.epsilon == pytest.approx(epsilon((3, 1, 3)))
    stored = pickle.dumps(dp)
    train(dp)
    assert pickle.loads(stored).epsilon == pytest.approx(epsilon((3, 1, 3)))
    assert dp.epsilon == pytest.approx(epsilon((3, 1, 4)))
