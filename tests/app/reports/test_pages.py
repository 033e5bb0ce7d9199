import base64
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fl_lightning import leakage
from fl_lightning.app.reports import lead
from helpers import SMALL, rows, summary

HOSTILE = "<script>document.title='run'<"


@pytest.fixture
def hostile_runs(cli):
    rng = np.random.default_rng(0)
    for site in ("=cmd()", "[bold]$^$"):
        for label in (HOSTILE, "plain"):
            Path("tree", site, label).mkdir(parents=True)
            for number in range(10):
                Image.fromarray(rng.integers(0, 255, (8, 8), dtype=np.uint8)).save(
                    Path("tree", site, label, f"{number}.png")
                )
    options = *SMALL, "data.name=folder", "data.root=tree", "data.partition=natural", "data.client_test_fraction=0.3"
    status, output = cli("train", *options, "output_dir=<b>first")
    assert status == 0 and "Site [bold]$^$" in output, output
    cli("train", *options, "callbacks.dp_sgd.target_epsilon=2", "secure_noise=true", "output_dir=second")
    assert cli("report", "<b>first", "second") == (0, "The report is report.html\n")


def test_names_stay_text_and_a_folder_that_is_no_run_is_refused(hostile_runs, cli):
    page = Path("report.html").read_text(encoding="utf-8")
    assert (
        "<script" not in page and "<b>first" not in page and "&lt;script&gt;" in page and "Epsilon 2 is proven" in page
    )
    assert page.index("Verdict") < page.index("Accuracy against leakage") < page.index("Privacy statements")
    assert all(source.startswith("data:") for source in re.findall(r'(?:src|href)="([^"]*)"', page))
    assert "site/=cmd()/accuracy" in rows("second")[0]
    status, output = cli("report", "second", "tree")
    assert status == 2 and "tree is not a run folder" in output


def test_images_can_be_kept_off_every_page(cli):
    cli(
        "train",
        *SMALL,
        "callbacks.imprint.attacker=paper",
        "federation.rounds=1",
        "report.images=false",
        "output_dir=run",
    )
    cli("report", "run", "-o", "kept_off.html")
    Path("run/config.yaml").write_text(Path("run/config.yaml").read_text().replace("images: false", "images: true"))
    cli("report", "run", "-o", "shown.html")
    cli("report", "run", "-o", "asked.html", "--no-images")
    pages = "run/report.html", "kept_off.html", "asked.html", "shown.html"
    assert ["<figure>" in Path(name).read_text(encoding="utf-8") for name in pages] == [False, False, False, True]


@pytest.mark.parametrize("width", [400, 1400])
def test_the_page_loads_in_a_browser_without_errors_and_fits(hostile_runs, width, tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH")
    # A frame, because a headless window cannot be as narrow as a phone.
    probe = "const d = this.contentDocument; document.body.textContent = JSON.stringify(["
    probe += "d.documentElement.scrollWidth, d.title,"
    probe += " [...d.images].every(i => i.naturalWidth), d.body.innerText.includes('\\x3cscript\\x3e')])"
    Path("frame.html").write_text(
        f'<link rel="icon" href="data:,"><iframe src="report.html" width="{width}" onload="{probe}"></iframe>'
    )
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update"
    flags += " --disable-sync --allow-file-access-from-files --enable-logging=stderr --dump-dom"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [
        browser,
        *flags.split(),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    done = subprocess.run([*command, (tmp_path / "frame.html").as_uri()], capture_output=True, text=True, timeout=120)
    used, title, images_load, shows_name = json.loads(re.search(r"<body>(.*)</body>", done.stdout)[1])
    assert used <= width and title.startswith("2 runs") and images_load and shows_name and "CONSOLE" not in done.stderr


def test_a_runs_page_leads_with_its_figures_and_its_worst_leak_and_ends_with_failed_attacks(cli):
    attacks = (
        "callbacks.eavesdropper.client=0",
        "callbacks.imprint.attacker=paper",
        "callbacks.shuffle.across=coordinates",
    )
    cli("train", *SMALL, *attacks, "federation.rounds=1", "wandb.mode=disabled", "output_dir=run")
    page, worst = Path("run/report.html").read_text(encoding="utf-8"), summary("run")["imprint/site"]
    parts = ["accuracy after round 1", "The strongest finding", "(imprint)", "Curves", "that failed", "(eavesdropper)"]
    assert sorted(parts, key=page.index) == parts
    first_picture = base64.b64decode(re.search('base64,([^"]*)', page)[1])
    assert first_picture == Path(f"run/media/imprint_client_{worst}_round_1.png").read_bytes()


def test_a_diagnosis_leads_with_both_of_its_rates():
    scores = {"accuracy": 0.8, "auc": 0.94, "sensitivity": 0.97, "specificity": 0.56}
    run = {f"global/{name}": value for name, value in scores.items()} | {"attacks": [], "privacy": []}
    assert [figure.value for figure in lead.key_figures(run)[:4]] == ["80.0%", "0.940", "97.0%", "56.0%"]


def test_an_attack_that_rebuilds_no_image_has_no_original_in_its_row_of_results(cli, monkeypatch):
    drawn, draw = [], leakage.image_grid
    monkeypatch.setattr(leakage, "image_grid", lambda rows, title: drawn.append(rows) or draw(rows, title))
    cli(
        "train",
        *SMALL,
        "model.name=cnn",
        "callbacks.eavesdropper.client=0",
        "federation.rounds=1",
        "wandb.mode=disabled",
    )
    assert set(drawn[0]["identified"]) <= {"yes", "no"}
