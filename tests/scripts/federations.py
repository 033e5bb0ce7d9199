"""Trains several federations in as many processes as its first argument says, and saves what each ends with."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch
from lightning.fabric import Fabric

from fl_lightning import callbacks as c
from helpers import classifier, digits, fit, weights

CASES = {
    "quantized": lambda: ([c.DynamicQuantization(), c.Eavesdropper(gamma=0.7)], {"protocol": "flop", "rounds": 4}),
    "batch norm": lambda: (
        [],
        {"module": classifier("cnn", norm="batch"), "data": digits(partition="dirichlet", train_samples=99)},
    ),
    "cohort of one": lambda: ([c.DynamicQuantization(), c.ImprintAttack(bins=64)], {"clients_per_round": 1}),
    "imprint": lambda: ([c.ImprintAttack(bins=64), c.SecureAggregation()], {}),
    "dp-sgd": lambda: ([c.DPSGD(target_epsilon=4), c.Shuffle(), c.CanaryAudit(canaries=50)], {"batch_size": 8}),
    "poisson": lambda: (
        [c.ClientDP(noise_multiplier=0.1)],
        {"clients_per_round": 1, "sampling": "poisson", "rounds": 6},
    ),
    "client canaries": lambda: ([c.AdaptiveRDP(clip=0.1), c.CanaryAudit(canaries=20)], {}),
    "stacks": lambda: ([c.GradientInversion(client=3, iterations=3)], {"data": digits(23, samples_per_client=9)}),
}


def run_all(fabric):
    results = {}
    for name, case in CASES.items():
        callbacks, options = case()
        module, outcome = fit(*callbacks, fabric=fabric, **options)
        results[name] = weights(module), outcome.metrics
    return results


if __name__ == "__main__":
    fabric = Fabric(accelerator="cpu", devices=int(sys.argv[1]), strategy="ddp")
    results = run_all(fabric)
    secure = weights(fit(c.ClientDP(noise_multiplier=1), secure_noise=True, clients_per_round=2, fabric=fabric)[0])
    torch.save((results, secure), f"rank{fabric.global_rank}.pt")
    fabric.barrier()
