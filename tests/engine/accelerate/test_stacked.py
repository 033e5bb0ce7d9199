import pytest
import torch

from fl_lightning.callbacks import DPSGD, DynamicQuantization, FedProx, ImprintAttack
from fl_lightning.engine.accelerate.kernels import conv_pool
from fl_lightning.errors import UserError
from helpers import Plain, Spy, classifier, digits, fit, weights

RECIPES = {
    "sgd": {},
    "momentum": {"momentum": 0.9, "weight_decay": 0.01, "lr": 0.02},
    "adam": {"optimizer": "adam"},
    "adamw": {"optimizer": "adamw", "weight_decay": 0.1},
}


@pytest.mark.parametrize(
    ("name", "norm", "size", "recipe"),
    [
        ("lenet5", None, 32, "adam"),
        ("lenet5", None, 32, "sgd"),
        ("lenet5", None, 9, "momentum"),
        ("lenet5", "group", 8, "sgd"),
        ("cnn", None, 8, "adam"),
        ("vgg", "none", 8, "sgd"),
        ("mlp", "group", 8, "adamw"),
    ],
)
def test_the_engines_agree_for_unequal_clients(name, norm, size, recipe):
    data, runs = digits(7, partition="dirichlet", alpha=0.2, train_samples=90, image_size=size), []
    assert len({len(client) for client in data.clients}) > 3
    for engine in ("sequential", "stacked"):
        module, spy = classifier(name, norm=norm, shape=(1, size, size), **RECIPES[recipe]), Spy()
        outcome = fit(
            DynamicQuantization(),
            spy,
            module=module,
            data=data,
            engine=engine,
            precision="64-true",
            epochs=2,
            batch_size=6,
        )[1]
        assert outcome.engine == engine
        trained = torch.stack([record["trained"] for notes in spy.rounds for record in notes.records.values()])
        codes = torch.stack([message.values for notes in spy.rounds for message in notes.tapped.values()])
        runs.append((trained, codes, outcome.metrics))
    assert (runs[0][0] - runs[1][0]).abs().max() < 1e-9
    assert torch.equal(runs[0][1], runs[1][1])
    for metric in ("train/loss", "global/loss", "global/accuracy"):
        assert runs[0][2][metric] == pytest.approx(runs[1][2][metric], abs=1e-9)


def test_the_result_does_not_depend_on_the_threads():
    def train(threads):
        torch.set_num_threads(threads)
        module = fit(module=classifier("lenet5"), data=digits(7, samples_per_client=60), batch_size=50)[0]
        assert torch.get_num_threads() == threads
        return weights(module)

    assert torch.equal(train(1), train(3))


def test_without_the_compiled_kernel_the_result_is_the_same(monkeypatch):
    with_kernel = weights(fit(module=classifier("lenet5"), precision="64-true")[0])
    monkeypatch.setattr(conv_pool, "kernel", lambda: None)
    assert (weights(fit(module=classifier("lenet5"), precision="64-true")[0]) - with_kernel).abs().max() < 1e-12


@pytest.mark.parametrize(
    ("module", "callbacks", "cause"),
    [
        (Plain, (FedProx(),), "fedprox works inside each training step"),
        (classifier, (DPSGD(noise_multiplier=1),), "dp_sgd works inside each training step"),
    ],
)
def test_auto_falls_back_where_stacked_is_refused(module, callbacks, cause):
    assert fit(*callbacks, module=module(), rounds=1)[1].engine == "sequential"
    with pytest.raises(UserError, match=cause):
        fit(*callbacks, module=module(), engine="stacked")


def test_the_engines_agree_on_a_shipped_model_with_batch_normalization():
    expected, found = (
        weights(fit(module=classifier("cnn", norm="batch"), engine=engine, precision="64-true")[0])
        for engine in ("sequential", "stacked")
    )
    assert (found - expected).abs().max() < 1e-9


def test_a_stack_trains_in_bf16():
    options = {"data": digits(3, samples_per_client=16), "precision": "bf16-mixed", "rounds": 1}
    start = weights(classifier("lenet5"))
    expected, found = (
        weights(fit(module=classifier("lenet5"), engine=engine, **options)[0]) - start
        for engine in ("sequential", "stacked")
    )
    assert 0 < (found - expected).norm() < 0.2 * expected.norm()


def test_an_attack_on_a_replay_leaves_the_engine_stacked():
    assert fit(ImprintAttack(bins=8), rounds=1)[1].engine == "stacked"
