"""Run with the release on the path: stores what its users would have, for today's code to open."""

import gc
import json
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from matplotlib.figure import Figure
from PIL import Image

import fl_lightning
from fl_lightning import callbacks, datamodules, models
from fl_lightning.app.cli import main
from fl_lightning.datamodules import NamedDataModule
from fl_lightning.models import Classifier, build_network

SMALL = ["model.name=mlp", "data.samples_per_client=16", "federation.rounds=4", "wandb.mode=disabled"]
RUNS = {
    "dp_sgd": ["callbacks.dp_sgd.target_epsilon=3", "client.batch_size=8", "callbacks.secure_aggregation={}"],
    "central": ["callbacks.adaptive_rdp.target_epsilon=3", "federation.aggregator=fedadam"],
    "attacked": ["callbacks={quantization: {}, eavesdropper: {}, imprint: {bins: 8}, membership: {}}"],
}


def stop_in_round_three(self, report):
    if report.round == 3:
        raise KeyboardInterrupt


def store(name, *settings):
    assert main(["train", *settings, f"output_dir=whole/{name}"]) == 0
    with mock.patch("fl_lightning.app.terminal.TerminalReporter.on_round", stop_in_round_three):
        assert main(["train", *settings, f"output_dir=stopped/{name}"]) == 130


gc.freeze()
Figure.savefig = lambda _, file, **__: Image.new("RGB", (1, 1)).save(file, "png")  # Today's code only copies a plot.
for name, overrides in RUNS.items():
    store(name, *SMALL, *overrides)

torch.manual_seed(0)
dp, saver = callbacks.DPSGD(target_epsilon=3), ModelCheckpoint(".", "{epoch}", save_top_k=-1)
trainer = Trainer(max_epochs=2, callbacks=[dp, callbacks.DynamicQuantization(), saver], logger=False, accelerator="cpu")
loader = NamedDataModule(train_samples=128).train_dataloader()
trainer.fit(Classifier(build_network("mlp", (1, 8, 8), 10)), callbacks.DPSGD.poisson(loader))

if hasattr(fl_lightning, "load_model"):
    pressures = np.random.default_rng(0).normal(130, 20, 300).round()
    rows = [
        f"P{n // 2},{value},{'ab'[n % 2]},{'high' if value > 135 else 'normal'}" for n, value in enumerate(pressures)
    ]
    Path("clinic.csv").write_text("\n".join(["patient,pressure,unité,label", *rows]), encoding="cp1252")
    for name, overrides in (("seeded", []), ("secret", ["secure_noise=true"])):
        table = ["data.name=table", "data.root=clinic.csv", "callbacks.dp_sgd.target_epsilon=3", *overrides]
        store(name, "federation.rounds=4", "wandb.mode=disabled", *table)
        assert main(["predict", f"whole/{name}", "clinic.csv", "--output", f"{name}.csv"]) == 0

names = {package.__name__: package.__all__ for package in (fl_lightning, callbacks, datamodules, models)}
stored = {"names": names, "sigma": dp.sigma, "epsilon": dp.epsilon, "home": fl_lightning.__file__}
Path("release.json").write_text(json.dumps(stored))
