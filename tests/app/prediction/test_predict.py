import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn import metrics

from fl_lightning.app.prediction.model import load_model
from fl_lightning.errors import UserError
from helpers import ROOT, rows, summary

RNG = np.random.default_rng(0)
QUICK = "federation.rounds=3", "federation.clients=2", "wandb.mode=disabled", "output_dir=run"


def assert_repeats(predicted, truth, found, prefix="global"):
    positive = found["positive"]
    ill, called = [name == positive for name in truth], [row["prediction"] == positive for row in predicted]
    assert len(predicted) == found[f"{prefix}/examples"]
    assert metrics.recall_score(ill, called) == found[f"{prefix}/sensitivity"]
    assert metrics.recall_score(ill, called, pos_label=False) == found[f"{prefix}/specificity"]
    auc = metrics.roc_auc_score(ill, [float(row[positive]) for row in predicted])
    assert auc == pytest.approx(found[f"{prefix}/auc"], abs=1e-12)


def test_the_hospital_guide(cli, no_warnings):
    no_warnings.append("The threshold is rough")  # The guide's data has nine times as many validation images.
    arrays = {}
    for split, count in (("train", 200), ("val", 60), ("test", 100)):
        labels = RNG.integers(0, 2, count)
        images = RNG.integers(0, 200, (count, 12, 12)) + 30 * labels[:, None, None] * (np.arange(12) < 5)
        arrays |= {f"{split}_images": images.astype(np.uint8), f"{split}_labels": labels}
    arrays["train_images"][1] = arrays["train_images"][0]  # PneumoniaMNIST has such repeats
    np.savez("scans", **arrays)
    runpy.run_path(str(ROOT / "examples/site_tables.py"))["write_sites"](Path("scans.npz"), Path("hospitals"))
    config = ROOT / "examples/hospitals.yaml"
    options = "federation.rounds=5", "model.input_size=12", "model.feature_cache=cache", "wandb.mode=offline"
    status, output = cli("train", "--config", config, *options, "output_dir=run")
    assert status == 0 and "Site Zürich" in output, output
    found = summary("run")
    assert len(config.read_text().splitlines()) < 10 and config.read_text() in (ROOT / "docs/hospital.md").read_text()
    assert np.sum(found["confusion"]) == 100 and found["confusion"][1][1] == found["global/true_positives"]
    assert all(Path("run/media", name).exists() for name in ("roc.png", "confusion.png"))
    ids = [f"{number:07}".encode() for number in range(11, 40)]
    for path in Path("run").rglob("*"):
        if path.suffix in (".html", ".json", ".yaml", ".wandb"):
            assert not any(
                b'"%s"' % patient in path.read_bytes() or b" %s" % patient in path.read_bytes() for patient in ids
            )

    status, output = cli("predict", "run", "hospitals", "--output", "all.csv")
    assert status == 0 and f"from a probability of {found['global/threshold']:.3g}" in output
    tested = [row for row in rows(".", "all.csv") if "test_" in row["input"]]
    for prefix, predicted in (("global", tested), ("site/radiology", [row for row in tested if "dcm" in row["input"]])):
        labels = [arrays["test_labels"][int(Path(row["input"]).stem.removeprefix("test_"))] for row in predicted]
        assert_repeats(predicted, [found["classes"][label] for label in labels], found, prefix)
    model = load_model("run")
    assert model.privacy[0].items() < found["privacy"][0].items()
    assert model.threshold == found["global/threshold"]


def test_a_table_of_features_trains_a_linear_model_and_its_text_stays_text(cli):
    names, values = ["=cmd()", "<b>ill</b>"], RNG.normal(size=200)
    labels = [names[int(value + RNG.normal() > 0)] for value in values]
    lines = [f"{value:.2f};{'xy'[n % 2]};{labels[n]};<i>{n % 3}".replace(".", ",") for n, value in enumerate(values)]
    for split, part in (("train", lines[:150]), ("test", lines[150:])):
        Path("tables").mkdir(exist_ok=True)
        Path(f"tables/{split}.csv").write_text("\n".join(["dose;ward;label;site", *part]))
    options = "data.name=table", "data.root=tables", "data.positive=<B>ill</B>", "data.class_weights=balanced"
    status, output = cli("train", *QUICK, *options)
    assert status == 0 and summary("run")["global/auc"] > 0.7, output
    assert not any(tag in Path("run/report.html").read_text() for tag in ("<b>ill", "<i>1"))
    assert cli("predict", "run", "tables/test.csv")[0] == 0
    predicted = rows(".", "predictions.csv")
    assert {row["prediction"] for row in predicted} == {"'=cmd()", "<b>ill</b>"} and "'=cmd()" in predicted[0]
    assert_repeats(predicted, labels[150:], summary("run"))
    status, output = cli("predict", "run", "tables/test.csv", "--output", "tables/train.csv")
    assert status == 2 and "not replaced" in output


def test_your_own_class_loads_as_it_is_from_any_folder(cli, monkeypatch):
    Path("stored_own.py").write_text(
        "from torch import nn\n\n\nclass Net(nn.Sequential):\n"
        "    def __init__(self):\n        super().__init__(nn.Flatten(), nn.Linear(16, 2))\n"
    )
    images = RNG.integers(0, 4096, (60, 8, 8), dtype=np.uint16)
    np.savez("data", x_train=images[:40], y_train=np.arange(40) % 2, x_test=images[40:], y_test=np.arange(20) % 2)
    options = "data.name=npz", "data.root=data.npz", "data.image_size=4", "model.class_path=stored_own.py:Net"
    assert cli("train", *QUICK, *options)[0] == 0
    sys.modules["stored_own"].Net().load_state_dict(torch.load("run/weights.pt"))
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    monkeypatch.delitem(sys.modules, "stored_own")
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if Path(entry) != Path.cwd().parent])
    model = load_model("../run", allow_code=True)
    assert cli("predict", "../run", "../data.npz", "--allow-code")[0] == 0 and type(model.module).__name__ == "Net"
    assert_repeats(rows(".", "predictions.csv"), ["0", "1"] * 10, summary("../run"))
    Image.fromarray(images[40]).save("scan.png")
    torch.testing.assert_close(model("scan.png").probabilities[0], model("../data.npz").probabilities[0])

    Path("broken.png").write_text("text")
    for name, cause in (("missing.png", "does not exist"), ("broken.png", r"cannot read the image broken\.png")):
        with pytest.raises(UserError, match=cause):
            model(name)
    Path("../run/model.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match="newer than this release"):
        load_model("../run")


def test_a_resume_goes_by_the_datas_content_and_not_its_place(cli):
    images = RNG.integers(0, 256, (60, 6, 6), dtype=np.uint8)
    np.savez("data", images=images, labels=np.arange(60) % 3)
    assert cli("train", *QUICK, "data.name=npz", "data.root=data.npz", "model.name=linear")[0] == 0
    shutil.move("data.npz", "moved.npz")
    np.savez("data", images=images, labels=np.arange(60) // 20)
    before = Path("run/model.pt").read_bytes()
    status, output = cli("train", "--resume", "run", "federation.rounds=4")
    assert status == 2 and "fingerprint" in output and Path("run/model.pt").read_bytes() == before
    assert cli("train", "--resume", "run", "federation.rounds=4", "data.root=moved.npz")[0] == 0
