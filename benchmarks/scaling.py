"""How a round's time and memory grow with clients, cohort, rounds and callbacks. Each case has a process of its own.

python benchmarks/scaling.py data/cifar10.npz [--accelerator cuda]
"""

import argparse
import multiprocessing
import resource
import statistics
from pathlib import Path

import torch
from lightning.fabric import Fabric

from fl_lightning import Federation
from fl_lightning.callbacks import ClientDP, DynamicQuantization, Eavesdropper
from fl_lightning.datamodules import NpzDataModule
from fl_lightning.engine.api.reporting import Reporter
from fl_lightning.models import Classifier, build_network

SMALL = {"batch_size": 5, "samples": 5}
A = {"clients": 50, "clients_per_round": 5, "epochs": 3, "batch_size": 128, "optimizer": "adam"}
CASES = {
    "1,000 clients, 50 a round": {"clients": 1000, "clients_per_round": 50, "rounds": 200, **SMALL},
    "10,000 clients, 50 a round": {"clients": 10_000, "clients_per_round": 50, "rounds": 200, **SMALL},
    "10,000 clients, 500 a round": {"clients": 10_000, "clients_per_round": 500, "rounds": 20, **SMALL},
    "A": {**A, "rounds": 50},
    "A, quantization, client DP, eavesdropper": {**A, "rounds": 50, "defended": True},
}


class Memory(Reporter):
    def __init__(self):
        self.resident = {}

    def on_round(self, report):
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        self.resident[report.round] = pages * resource.getpagesize() / 2**20


def measure(path, accelerator, *, clients, samples=None, optimizer="sgd", defended=False, **options):
    data, memory = NpzDataModule(root=path, samples_per_client=samples).federate(clients, 0), Memory()
    data.test = None
    callbacks = (
        [DynamicQuantization(), ClientDP(noise_multiplier=0.01, noise_at="client"), Eavesdropper()] if defended else []
    )
    federation = Federation(
        **options, callbacks=callbacks, fabric=Fabric(accelerator=accelerator, devices=1), reporters=[memory]
    )
    history = federation.fit(Classifier(build_network("lenet5", (3, 32, 32), 10), optimizer=optimizer), data).history
    seconds = [row["time/round_seconds"] for row in history[1:]]
    return (
        statistics.median(seconds),
        statistics.mean(seconds),
        memory.resident[20],
        memory.resident[len(history)],
        len(history),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="CIFAR-10 as a .npz")
    parser.add_argument("--accelerator", default="cpu", choices=["cpu", "cuda"])
    arguments = parser.parse_args()
    if arguments.accelerator == "cuda" and not torch.cuda.is_available():
        parser.exit(message="skipped: there is no CUDA GPU\n")
    print("| Case | Median s a round | Mean | MiB at round 20 | At the last round |\n|---|---|---|---|---|")
    for name, case in CASES.items():
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            median, mean, early, late, rounds = pool.apply(measure, (arguments.data, arguments.accelerator), case)
        print(f"| {name} | {median:.3f} | {mean:.3f} | {early:.0f} | {late:.0f} (round {rounds}) |", flush=True)
