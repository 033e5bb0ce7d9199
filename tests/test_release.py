"""Programs and stored runs of the release keep working. They are made by the release itself, from the history."""

import importlib
import json
import os
import runpy
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from strangers import quiet_trainer

from fl_lightning import Delivery, Tap, callbacks
from fl_lightning.datamodules import NamedDataModule
from helpers import ROOT, SCRIPTS, SMALL, classifier, python, saved_weights, summary

RELEASE = "1943f83"


@pytest.fixture
def released(tmp_path):
    archive = (
        subprocess.run(["git", "-C", ROOT, "archive", RELEASE], capture_output=True) if shutil.which("git") else None
    )
    if archive is None or archive.returncode:
        pytest.skip("it needs git, and a clone with its history")
    Path("release.tar").write_bytes(archive.stdout)
    shutil.unpack_archive("release.tar", "release")
    python(SCRIPTS / "as_released.py", env=os.environ | {"PYTHONPATH": str(tmp_path / "release")})
    stored = json.loads(Path("release.json").read_text())
    assert Path(stored["home"]).is_relative_to(tmp_path)
    return stored


def test_what_was_written_for_or_stored_by_the_release_works(released, cli, capsys):
    missing = [
        f"{module}.{name}"
        for module, names in released["names"].items()
        for name in names
        if not hasattr(importlib.import_module(module), name)
    ]
    assert missing == []

    for name in ("dp_sgd", "central", "attacked"):
        status, output = cli("train", "--resume", f"stopped/{name}")
        assert status == 0, output
        assert torch.equal(saved_weights(f"stopped/{name}"), saved_weights(f"whole/{name}")), name
        resumed, whole = summary(f"stopped/{name}"), summary(f"whole/{name}")
        assert [s["epsilon"] for s in resumed["privacy"]] == pytest.approx([s["epsilon"] for s in whole["privacy"]])
        assert whole.keys() <= resumed.keys()
    assert cli("report", "whole/attacked", "whole/dp_sgd", "stopped/central")[0] == 0
    assert "malicious server" in Path("report.html").read_text(encoding="utf-8").lower()

    dp, loader = callbacks.DPSGD(target_epsilon=3), NamedDataModule(train_samples=128).train_dataloader()
    trainer = quiet_trainer(dp, callbacks.DynamicQuantization(), max_epochs=2)
    trainer.fit(classifier(), callbacks.DPSGD.poisson(loader), ckpt_path="epoch=0.ckpt")
    assert (dp.sigma, dp.epsilon) == pytest.approx((released["sigma"], released["epsilon"]))

    assert cli("train", *SMALL, "callbacks.top_k.class_path=release/examples/top_k.py:TopK", "output_dir=top_k")[0] == 0
    runpy.run_path("release/examples/plain_trainer.py")
    assert "at epsilon" in capsys.readouterr().out


def test_renamed_fields_keep_their_released_names():
    delivery, layer = Delivery(client=0, server=None, weights=None, front="first"), object()
    assert delivery.injected_module == "first"
    delivery.front = layer
    assert delivery.injected_module is layer
    assert replace(delivery, front="second").injected_module == "second"
    assert Tap(round=1, uniform_draw=0.25, decode=None).luck == 0.25
