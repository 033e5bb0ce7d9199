"""Writes an audit's findings to its folder, to W&B and to the terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from fl_lightning.app.audit import verdicts
from fl_lightning.app.audit.columns import grouped
from fl_lightning.app.audit.findings import Findings
from fl_lightning.app.audit.gates import Condition
from fl_lightning.app.audit.plan import AuditPlanner, AuditRow
from fl_lightning.app.config.schema import Config
from fl_lightning.app.reporters.terminal import console, print_table
from fl_lightning.app.reporters.weights_and_biases import log_audit
from fl_lightning.app.reports import evidence, plots, words
from fl_lightning.app.reports.assessment import Assessment, Check
from fl_lightning.app.reports.page import page
from fl_lightning.app.reports.quality import HeldOut
from fl_lightning.app.reports.tables import csv_bytes
from fl_lightning.app.run.folder import json_bytes
from fl_lightning.app.search.held_out import held_out_sets
from fl_lightning.app.search.mechanisms import MECHANISMS
from fl_lightning.app.search.spending import spent_in
from fl_lightning.app.trials.quick import stored_ledgers
from fl_lightning.engine.api.results import Verdict
from fl_lightning.files import write_file
from fl_lightning.text import say

FORMAT_VERSION = 1


def publish(
    findings: Findings, planner: AuditPlanner, setups: Sequence[AuditRow], conditions: Sequence[Condition]
) -> None:
    config, root, rows = planner.config, findings.root, findings.rows
    held_out = held_out_sets(config, planner.checker.data, planner.checker.task)
    lines, recommended = verdicts.verdict(rows, held_out.get("global"))
    spent = spent_in(root, findings.results.values()) if stored_ledgers(root) else []

    titles = {name: column.title for name, column in findings.columns.items()}
    content = {"format_version": FORMAT_VERSION, "verdict": lines, "recommended": recommended, "setups": rows}
    ranked_by = held_out["global"].ranking_metric(rows[0]["metrics"]) if "global" in held_out else None
    write_file(root / "audit.json", json_bytes(content | {"columns": titles, "ranked_by": ranked_by, "totals": spent}))
    header = ["Defence", "Cost", *titles.values()]
    table = [
        [row["label"], row["cost"], *(f"{words.verdict(cell)}: {words.detail(cell)}" for cell in row["cells"].values())]
        for row in rows
    ]
    write_file(root / "audit.csv", csv_bytes(header, table))
    assessment = _assessment(findings, conditions, held_out, recommended)
    curve = _privacy_and_utility(findings, setups, held_out.get("global"))
    title = f"Audit of {words.model_name(config)} on {words.data_name(config)}"
    parts = {"assessment": assessment, "curve": curve, "spending": words.spending(spent), "verdict": lines}
    # Whoever names set-ups, and has no defence in the config itself, came to see those set-ups.
    leads_with_table = any(config.audit.setups.values()) and not findings.own["defences"]
    write_file(root / "report.html", audit_page(title, findings, config, leads_with_table=leads_with_table, **parts))
    log_audit(config, root, header, table, lines, {row["label"]: findings.summaries[row["name"]] for row in rows})

    printed = ([row["label"], f"{row['cost']}\n{row['guarantee']}".strip(), _brief(row)] for row in rows)
    print_table(printed, ["Defence", "Cost", "Attacks"])
    if bounded := [_beside_bound(name, cell) for name, cell in findings.own["cells"].items() if cell.get("bound")]:
        print_table(bounded, [f"Attack on: {findings.own['label']}", "Achieved", "Floor", "Bound", "By"])
    for line in (*lines, *words.spending(spent)):
        console().print(line)
    say(f"The report is {root / 'report.html'}")


def _assessment(
    findings: Findings, conditions: Sequence[Condition], held_out: Mapping[str, HeldOut], recommended: str | None
) -> Assessment:
    own = findings.own
    breaches = [(condition, condition.breach(findings.gated)) for condition in conditions]
    best = next((row for row in findings.rows if row["name"] == recommended and row is not own), None)
    advice = None
    if best is not None:
        advice = f"The best alternative with a guarantee: {best['label']}, {best['cost'].rpartition('; ')[0]}."
        if got := [cell["leaked"] for cell in best["cells"].values() if cell["verdict"] == Verdict.LEAKS]:
            advice += f" Attacks on that still got {words.secrets(got)}."
    return Assessment(
        subject="This set-up",
        description=f"The config as it stands, with {words.listed(list(own['defences'])) or 'no defence'}.",
        checks=[Check(condition.wanted, why or "It holds.", why is None) for condition, why in breaches],
        summary=findings.summaries[own["name"]],
        baseline=findings.summaries["none"],
        cells=own["cells"],
        held_out=held_out,
        failure=own["failure"],
        advice=advice,
    )


def _privacy_and_utility(findings: Findings, setups: Sequence[AuditRow], test: HeldOut | None) -> bytes | None:
    if test is None:
        return None
    metric, lines = test.ranking_metric(findings.rows[0]["metrics"]), dict[str, list[tuple[float, float]]]()
    for setup, row in zip(setups, findings.rows, strict=True):
        if (stated := evidence.guarantees(row)) and row["metrics"].get(metric) is not None:
            name = MECHANISMS[setup.mechanism].label if setup.mechanism else setup.label
            lines.setdefault(f"{name}, for a {stated[0]['unit']}", []).append((row["epsilon"], row["metrics"][metric]))
    levels = {"no protection": findings.rows[0]["metrics"].get(metric), "a constant answer": test.constant(metric)}
    return plots.privacy_and_utility(metric, lines, levels)


def audit_page(title: str, findings: Findings, config: Config, **parts: Any) -> bytes:
    """`parts` go to the template. With a `verdict` among them, the page also compares all the rows."""
    shown = {}
    for row in (row for row in findings.rows if row["label"] in findings.folders):
        # The plots mark a leak only where the table does, so not for a copy of a model that a guarantee covers.
        covered = {name for name, cell in row["cells"].items() if cell["verdict"] == verdicts.PROVEN}
        summary = findings.summaries[row["name"]]
        attacks = [
            result | {"verdict": verdicts.NOT_BROKEN} if result["name"] in covered else result
            for result in summary["attacks"]
        ]
        shown[row["label"]] = {**summary, "attacks": attacks}
    return page(
        title,
        findings.folders,
        summaries=shown,
        images=config.report.images,
        setups=findings.rows,
        adversaries={name: column.title for name, column in findings.columns.items()},
        groups=grouped(findings.applying),
        explained=[column for columns in grouped(findings.applying).values() for column in columns],
        compared=[findings.rows[0], findings.own][: 1 + (findings.own is not findings.rows[0])],
        idle=[name for name, column in findings.columns.items() if column not in findings.applying],
        seeds=config.audit.seeds,
        **parts,
    )


def _beside_bound(name: str, cell: Mapping[str, Any]) -> list[str]:
    return [name, *(f"{cell[figure]:.3g}" for figure in ("amount", "floor", "bound")), cell["bound_from"]]


def _brief(row: Mapping[str, Any]) -> str:
    by_verdict: dict[str, list[str]] = {}
    for name, cell in row["cells"].items():
        by_verdict.setdefault(words.verdict(cell), []).append(name)
    lines = [f"{word}: {', '.join(names)}" for word, names in by_verdict.items() if word != Verdict.FAILED.word]
    if Verdict.FAILED.word in by_verdict:
        failed = {name: row["cells"][name] for name in by_verdict[Verdict.FAILED.word]}
        lines += [
            f"{Verdict.FAILED.word}: {cause}"
            for cause in ([row["failure"]] if row["failure"] else evidence.causes(failed))
        ]
    return "\n".join(lines)
