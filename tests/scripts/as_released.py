"""Run with the release on the path: stores what its users would have, for today's code to open."""

import ast
import json
from pathlib import Path

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

import fl_lightning
from fl_lightning import callbacks
from fl_lightning.app.cli import main
from fl_lightning.app.terminal import TerminalReporter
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


for name, overrides in RUNS.items():
    assert main(["train", *SMALL, *overrides, f"output_dir=whole/{name}"]) == 0
TerminalReporter.on_round = stop_in_round_three
for name, overrides in RUNS.items():
    assert main(["train", *SMALL, *overrides, f"output_dir=stopped/{name}"]) == 130

torch.manual_seed(0)
dp, saver = callbacks.DPSGD(target_epsilon=3), ModelCheckpoint(".", "{epoch}", save_top_k=-1)
trainer = Trainer(max_epochs=2, callbacks=[dp, callbacks.DynamicQuantization(), saver], logger=False, accelerator="cpu")
loader = NamedDataModule(train_samples=128).train_dataloader()
trainer.fit(Classifier(build_network("mlp", (1, 8, 8), 10)), callbacks.DPSGD.poisson(loader))

home, names = Path(fl_lightning.__file__).parent, {}
for folder in (home, home / "callbacks", home / "datamodules"):
    for path in folder.rglob("*.py"):
        parts = [part for part in path.relative_to(home.parent).with_suffix("").parts if part != "__init__"]
        defined = (node.name for node in ast.parse(path.read_bytes()).body if hasattr(node, "name"))
        if not parts[-1].startswith("_"):
            names[".".join(parts)] = [name for name in defined if not name.startswith("_")]
Path("release.json").write_text(
    json.dumps({"names": names, "sigma": dp.sigma, "epsilon": dp.epsilon, "home": str(home)})
)
