import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fl_lightning.app.audit import plan as audit_plan, verdicts as audit_verdicts
from fl_lightning.errors import UserError
from helpers import SMALL, rows, wandb_history

HOSTILE = "<script>document.title='run'<"


def test_an_audit_shows_what_leaks_what_is_proven_and_what_failed(cli, monkeypatch):
    defaults = audit_plan._defaults
    broken = audit_plan.SetUp("broken", "Diverging", {"secure_aggregation": {}}, {"client": {"lr": 1e30}})
    kept = ("shuffle", "dp_sgd-8", "client_dp-8")
    monkeypatch.setattr(
        audit_plan, "_defaults", lambda swap: [*(each for each in defaults(swap) if each.name in kept), broken]
    )
    options = (
        *SMALL,
        "callbacks.quantization={}",
        "callbacks.gradient_inversion.iterations=2",
        "output_dir=audit",
        "wandb.mode=offline",
    )
    status, output = cli("audit", *options, "--fail-if", "global/accuracy<0.01")
    assert status == 0, output
    audit = json.loads(Path("audit/audit.json").read_text())
    cells = {setup["name"]: {key: cell["verdict"] for key, cell in setup["cells"].items()} for setup in audit["setups"]}
    assert [cells[name]["imprint"] for name in ("none", "own", "shuffle", "client_dp-8")] == ["leaks"] * 4
    assert (
        set(cells["dp_sgd-8"].values()) == {"proven", "not broken by these attacks"}
        and cells["dp_sgd-8"]["imprint"] == "proven"
    )
    assert cells["client_dp-8"]["membership_global"] == "proven" != cells["client_dp-8"]["membership_update"]
    assert cells["shuffle"]["gradient_inversion"] == cells["shuffle"]["membership_update"] == "does not apply"
    assert set(cells["broken"].values()) == {"failed", "does not apply"} and "Diverging" in audit["verdict"][-1]
    guaranteed = [setup for setup in audit["setups"] if setup["epsilon"]]
    assert audit["recommended"] == max(guaranteed, key=lambda setup: setup["accuracy"])["name"]
    page = re.sub(r"base64,[^\"]+", "", Path("audit/report.html").read_text(encoding="utf-8"))
    assert not re.search(r"\bsafe\b", page + output) and len(rows("audit", "audit.csv")) == 6
    assert any(name.startswith("audit") for name in wandb_history("audit")[0])

    status, output = cli("audit", "--resume", "audit", "--fail-if", "leaks:imprint", "--fail-if", "epsilon>8")
    assert status == 1 and "7 of them done" in output and "--fail-if leaks:imprint, epsilon>8" in output


def test_conditions_are_checked_first_and_what_was_not_measured_fails_them():
    failed = {"cells": {"imprint": {"verdict": "failed"}}, "privacy": [], "epsilon": None, "metrics": {}}
    assert all(
        audit_verdicts.parse_condition(text)(failed)
        for text in ("leaks", "unproven", "epsilon>8", "imprint/recovered>0.1")
    )
    for text in ("safe", "leaks:nobody", "epsilon=8"):
        with pytest.raises(UserError, match="cannot read --fail-if"):
            audit_verdicts.parse_condition(text)


def test_a_huge_epsilon_is_not_called_proven():
    summary = {
        "imprint/worst/leaks": 0,
        "imprint/worst/recovered": 0,
        "imprint/worst/reidentified": 0,
        "imprint/reidentified_floor": 0,
    }
    for epsilon, verdict in (
        (8, "proven"),
        (1e6, "not broken by these attacks"),
        (None, "not broken by these attacks"),
    ):
        privacy = [{"epsilon": epsilon, "against": "server", "unit": "record", "sentence": ""}]
        assert audit_verdicts.cell("imprint", summary | {"privacy": privacy}, None, {})["verdict"] == verdict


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
    cli("train", *options, "callbacks.dp_sgd.target_epsilon=2", "output_dir=second")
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


def test_a_reproduction_sets_our_figures_beside_the_papers_and_marks_the_rest(cli):
    options = "data.name=digits", *SMALL, "federation.clients=5", "output_dir=paper"
    status, output = cli("reproduce", "quantization", "--only", "fig1f_flop$", "--seeds", 2, *options)
    table = rows("paper", "eavesdropper.csv")
    assert status == 0 and (table[0]["Seeds"], table[0]["Paper: global, victim, raw"]) == ("2", "60.47, 57.82, 10.00")
    assert re.fullmatch(r"[\d.]+ ± [\d.]+", table[0]["Global, %"]) and table[1]["Seeds"] == "not run"
    assert "reproduce quantization --only '^fig2_flop$'" in output and Path("paper/eavesdropper_curves.png").exists()


def test_every_row_of_every_reproduction_is_a_valid_config():
    from fl_lightning.app.config.schema import Config
    from fl_lightning.app.studies.papers import PAPERS
    from fl_lightning.app.studies.reproduce import _trials

    for tables in PAPERS.values():
        seen = {}
        for row in (row for table in tables for row in table.rows):
            config = Config.from_dict(_trials(row, {})[0].config).as_dict()
            assert seen.setdefault(row.name, config) == config


def test_an_attack_that_diverged_or_scored_nothing_is_failed_not_unbroken():
    summary = dict.fromkeys(("worst/leaks", "worst/recovered", "worst/reidentified", "reidentified_floor"), 0)
    summary = {f"imprint/{name}": value for name, value in (summary | {"diverged": 1}).items()}
    for key in ("imprint", "membership_update", "eavesdropper"):
        assert audit_verdicts.cell(key, summary, None, {})["verdict"] == "failed"


def test_the_cost_shows_balanced_accuracy_where_a_run_has_it():
    one_answer = {"comm/uplink_bytes": 1000, "global/accuracy": 0.625, "global/balanced_accuracy": 0.5}
    cost = audit_verdicts.cost(one_answer, {"global/accuracy": 0.875})
    assert cost == "62.5% accurate (-25.0 points), balanced 50.0%; 1.0 kB sent"
