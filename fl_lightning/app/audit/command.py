"""The `audit` command: each defence against each attack, on one page."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fl_lightning.app.audit import verdicts
from fl_lightning.app.config.files import load_layers, merged, read_yaml
from fl_lightning.app.config.schema import Config
from fl_lightning.app.reports.tables import csv_bytes
from fl_lightning.app.run.folder import json_bytes
from fl_lightning.app.studies.trials import Result, run_trials, study, study_path
from fl_lightning.errors import RunError, UserError
from fl_lightning.files import write_file

if TYPE_CHECKING:
    from fl_lightning.app.audit.plan import SetUp

MARKER = "audit.yaml"
FORMAT_VERSION = 1


def audit(
    configs: Sequence[str], overrides: Sequence[str], *, resume: str | None, jobs: int | None, fail_if: Sequence[str]
) -> None:
    conditions = {text: verdicts.parse_condition(text) for text in fail_if}
    if resume and not (Path(resume) / MARKER).is_file():
        raise UserError(f"{resume} is not an audit's folder: it has no {MARKER}")
    saved = [read_yaml(Path(resume) / MARKER), {"output_dir": resume}] if resume else []
    config = Config.from_dict(merged([*saved, *load_layers(configs, overrides)]))
    asked = config.as_dict() | {"output_dir": None}
    root = study_path(f"audit-{Path(configs[-1]).stem}" if configs else "audit", config.output_dir, asked)

    from fl_lightning.app.audit.plan import plan

    setups = plan(config)
    with study(root, MARKER, asked):
        results = run_trials([trial for setup in setups for trial in setup.trials], root, jobs)
        rows = [_row(setup, results) for setup in setups]
        _publish(root, config, rows, results)

    own = next((row for row in rows if row["name"] == "own"), rows[0])
    if refuted := [row["label"] for row in rows if row["cells"]["canary"]["verdict"] == verdicts.LEAKS]:
        raise RunError(f"canaries refuted the guarantee of: {'; '.join(refuted)}")
    if met := [text for text, holds in conditions.items() if holds(own)]:
        raise RunError(f"'{own['label']}' meets, or could not be measured for, --fail-if {', '.join(met)}")
    if all(row["failure"] for row in rows):
        raise RunError(f"every trial failed; their logs are in {root}")


def _row(setup: SetUp, results: Mapping[str, Result]) -> dict[str, Any]:
    main, canaries = results[setup.name], results.get(f"{setup.name}-canaries")
    summary = dict(main.summary)
    if canaries and canaries.summary.get("canary/refuted"):
        summary["privacy"] = canaries.summary["privacy"]
    cells = {key: verdicts.cell(key, summary, main.failure, setup.left_out) for key in verdicts.ADVERSARIES}
    cells["canary"] = (
        verdicts.canary_cell(canaries.summary, canaries.failure) if canaries else verdicts.canary_cell(None, None)
    )
    epsilons = [each["epsilon"] for each in summary.get("privacy", ()) if each["epsilon"] is not None]
    return {
        "name": setup.name,
        "label": setup.label,
        "note": setup.note,
        "defences": setup.defences,
        "failure": main.failure,
        "accuracy": summary.get("global/accuracy"),
        "epsilon": min(epsilons, default=None),
        "cost": verdicts.cost(main.summary, results["none"].summary),
        "cells": cells,
        "privacy": summary.get("privacy", []),
        "metrics": {name: value for name, value in summary.items() if "/" in name},
    }


def _publish(root: Path, config: Config, rows: Sequence[Mapping[str, Any]], results: Mapping[str, Result]) -> None:
    from fl_lightning.app.reporters.terminal import console, print_table
    from fl_lightning.app.reporters.weights_and_biases import start_run, tolerating_outage
    from fl_lightning.app.reports import page as report

    lines, recommended = verdicts.verdict(rows)
    content = {"format_version": FORMAT_VERSION, "verdict": lines, "recommended": recommended, "setups": rows}
    write_file(root / "audit.json", json_bytes(content))
    header = ["Defence", "Cost", *verdicts.COLUMNS.values()]
    table = [
        [row["label"], row["cost"], *("{verdict}: {detail}".format(**each) for each in row["cells"].values())]
        for row in rows
    ]
    write_file(root / "audit.csv", csv_bytes(header, table))
    runs = {row["label"]: results[row["name"]].folder for row in rows if not row["failure"]}
    title = f"Audit of {config.model.class_path or config.model.name} on {config.data.class_path or config.data.name}"
    write_file(root / "report.html", report.page(title, runs, verdict=lines, setups=rows, adversaries=verdicts.COLUMNS))

    if (run := start_run(config.wandb, root, config.as_dict())) is not None:
        import wandb

        with tolerating_outage():
            run.log({"audit": wandb.Table(columns=list(header), data=table)})
            run.summary["verdict"] = lines
            run.finish()

    def brief(row: Mapping[str, Any]) -> str:
        by_verdict: dict[str, list[str]] = {}
        for key, each in row["cells"].items():
            by_verdict.setdefault(each["verdict"], []).append(key)
        return (
            f"failed: {row['failure']}"
            if row["failure"]
            else "\n".join(f"{word}: {', '.join(keys)}" for word, keys in by_verdict.items())
        )

    print_table(([row["label"], row["cost"], brief(row)] for row in rows), ["Defence", "Cost", "Attacks"])
    for line in lines:
        console().print(line)
    print(f"The report is {root / 'report.html'}")
