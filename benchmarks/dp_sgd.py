"""Times one DP-SGD step of LeNet-5 at batch 128 on one thread: ours by each route, and Opacus in each mode."""

import statistics
import time
import warnings
from types import SimpleNamespace

import torch
from opacus import PrivacyEngine
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fl_lightning import FederatedData, Federation
from fl_lightning.callbacks import DPSGD
from fl_lightning.engine.data.samples import ArraySamples
from fl_lightning.models import Classifier, build_network

BATCH, STEPS, REPEATS = 128, 8, 7
PIXELS, LABELS = torch.randint(0, 256, (BATCH, 3, 32, 32), dtype=torch.uint8), torch.arange(BATCH) % 10


class OwnModule(Classifier):
    """A subclass may change the step, so it is treated as any user's module."""


def ours(kind, private=True):
    """A whole round of the engine, whose Poisson batches hold all 128 examples."""
    federation = Federation(
        rounds=1,
        steps=STEPS,
        batch_size=BATCH,
        engine="sequential",
        callbacks=[DPSGD(noise_multiplier=1)] if private else [],
    )
    loop = federation.prepare(
        kind(build_network("lenet5", (3, 32, 32), 10)), FederatedData(clients=[ArraySamples.of(PIXELS, LABELS)])
    )
    return lambda: loop.runner.run_round(loop.runner.open(1, loop.weights, [0]))


def opacus(mode):
    network, images = build_network("lenet5", (3, 32, 32), 10), PIXELS / 127.5 - 1
    parts = PrivacyEngine().make_private(
        module=network,
        optimizer=torch.optim.SGD(network.parameters(), lr=0.1),
        criterion=nn.CrossEntropyLoss(),
        data_loader=DataLoader(TensorDataset(images, LABELS), BATCH),
        noise_multiplier=1,
        max_grad_norm=1,
        grad_sample_mode=mode,
    )
    own = SimpleNamespace(
        model=parts[0], optimizer=parts[1], loss=parts[2] if mode == "ghost" else nn.CrossEntropyLoss()
    )

    def steps():
        for _ in range(STEPS):
            own.optimizer.zero_grad()
            own.loss(own.model(images), LABELS).backward()
            own.optimizer.step()

    return steps


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    runs = {
        "no DP": ours(Classifier, private=False),
        "ours, shipped model": ours(Classifier),
        "ours, any module": ours(OwnModule),
        "Opacus, default (hooks)": opacus("hooks"),
        "Opacus, ghost": opacus("ghost"),
    }
    times = {name: [] for name in runs}
    for _ in range(REPEATS):
        for name, run in runs.items():
            started = time.perf_counter()
            run()
            times[name].append((time.perf_counter() - started) / STEPS * 1000)
    medians = {name: statistics.median(turns) for name, turns in times.items()}
    print("| Step | ms | Speed against Opacus's default |\n|---|---|---|")
    for name, median in medians.items():
        print(f"| {name} | {median:.0f} | {medians['Opacus, default (hooks)'] / median:.1f} |")
