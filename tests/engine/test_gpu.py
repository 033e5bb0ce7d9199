import pytest
import torch
from lightning.fabric import Fabric

from fl_lightning import callbacks as c
from fl_lightning.datamodules import NamedDataModule
from fl_lightning.engine.api.randomness import SecretStream
from helpers import classifier, fit, weights

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")


def on_gpu(*callbacks, precision="32-true", **options):
    fabric = Fabric(accelerator="cuda", devices=1, precision=precision)
    return fit(*callbacks, data=NamedDataModule(samples_per_client=32).federate(5, 0), fabric=fabric, **options)


@pytest.mark.parametrize("engine", ["sequential", "stacked"])
def test_a_gpu_gives_the_cpus_weights(engine):
    gpu = on_gpu(module=classifier("lenet5"), engine=engine, precision="64-true")[0]
    assert (weights(gpu) - weights(fit(module=classifier("lenet5"), precision="64-true")[0])).abs().max() < 1e-9


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_a_gpu_learns_and_leaks_in_each_precision(precision):
    callbacks = c.DynamicQuantization(), c.Eavesdropper(), c.ImprintAttack(), c.MembershipInference()
    metrics = on_gpu(*callbacks, precision=precision, rounds=10, epochs=4)[1].metrics
    assert metrics["global/accuracy"] > 0.5 and metrics["imprint/recovered"] > 0.5


def test_the_private_defences_run_on_a_gpu():
    callbacks = (
        c.DPSGD(target_epsilon=1),
        c.StaircaseResponse(),
        c.SecureAggregation(),
        c.Shuffle(),
        c.CanaryAudit(unit="record"),
    )
    assert on_gpu(*callbacks)[1].metrics["canary/epsilon_lower_bound"] < 1


def test_secret_noise_on_a_gpu_is_that_of_the_cpu():
    values = torch.randn(1001)
    on_cpu, on_gpu = (SecretStream(bytes(32)).add_noise(own, 1.0) for own in (values, values.cuda()))
    assert torch.allclose(on_gpu.cpu(), on_cpu, atol=2**-11)
