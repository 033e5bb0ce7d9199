"""One file outside the package adds an objective, and everything else follows."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from fl_lightning import load_model
from helpers import ROOT

RANDOM = np.random.default_rng(0)
AGES = RANDOM.uniform(-1, 1, 900)
VISITS = RANDOM.poisson(np.exp(1 + 1.2 * AGES))
SETTINGS = (
    "data.name=table",
    "data.root=visits.csv",
    "data.task=counts.py:Counts",
    "federation.rounds=3",
    "wandb.mode=disabled",
)


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "examples/counts.py", tmp_path)
    rows = (f"{'ab'[row % 2]},{age:.4f},{visits}" for row, (age, visits) in enumerate(zip(AGES, VISITS, strict=True)))
    Path("visits.csv").write_text("\n".join(["site,age,label", *rows]))


@pytest.mark.usefixtures("no_warnings")
def test_it_gets_training_scores_by_site_a_page_and_predict(table, cli):
    assert cli("train", *SETTINGS, "client.lr=0.05", "output_dir=run")[0] == 0
    summary = json.loads(Path("run/summary.json").read_text())
    assert max(summary["site/a/miss"], summary["site/b/miss"]) == summary["clients/worst_miss"] < 1.7
    assert "global/accuracy" not in summary
    assert "Mean miss" in Path("run/report.html").read_text()
    assert Path("run/media/fit.png").exists()

    status, said = cli("predict", "run", "visits.csv", "--output", "out.csv")
    assert (status, "--allow-code" in said) == (2, True)
    assert cli("predict", "run", "visits.csv", "--output", "out.csv", "--allow-code")[0] == 0
    expected = [float(row["prediction"]) for row in csv.DictReader(Path("out.csv").read_text().splitlines())]
    assert expected == pytest.approx(np.exp(1 + 1.2 * AGES), rel=0.25)
    assert load_model("run", allow_code=True).predict("visits.csv").predictions == pytest.approx(expected)


def test_it_gets_an_audit(table, cli):
    narrow = "audit.columns=[membership]", "audit.defaults=false", "federation.rounds=1", "data.samples_per_client=64"
    assert cli("audit", *SETTINGS, *narrow, "output_dir=audit", "--jobs", "1")[0] == 0
    assert re.search(r"miss \d\.\d+; \d+ bytes sent", Path("audit/report.html").read_text())
    assert "membership" in Path("audit/audit.csv").read_text()


def test_it_refuses_a_label_by_its_row(table, cli):
    Path("visits.csv").write_text(Path("visits.csv").read_text() + "\na,0.5,-1")
    status, said = cli("train", *SETTINGS)
    assert status == 2
    assert "row 902: a count cannot be negative" in said
