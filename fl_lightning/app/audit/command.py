"""The `audit` command: each defence against each attack, on one page."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fl_lightning.app import released
from fl_lightning.app.audit import gates, verdicts
from fl_lightning.app.audit.rows import row_of, seed_summaries
from fl_lightning.app.config.files import load_layers, merged, read_yaml
from fl_lightning.app.config.schema import Config
from fl_lightning.app.reports import evidence
from fl_lightning.app.reports.tables import csv_bytes
from fl_lightning.app.run.folder import RunFolder, json_bytes
from fl_lightning.app.studies.trials import run_trials, study, study_path
from fl_lightning.errors import RunError, UserError
from fl_lightning.files import write_file

if TYPE_CHECKING:
    from fl_lightning.app.audit.columns import Column

MARKER = "audit.yaml"
FORMAT_VERSION = 1


def audit(
    configs: Sequence[str], overrides: Sequence[str], *, resume: str | None, jobs: int | None, fail_if: Sequence[str]
) -> None:
    if resume and not (Path(resume) / MARKER).is_file():
        raise UserError(f"{resume} is not an audit's folder: it has no {MARKER}")
    saved = [read_yaml(Path(resume) / MARKER), {"output_dir": resume}] if resume else []
    config = Config.from_dict(merged([*saved, *load_layers(configs, overrides)]))
    asked = config.as_dict() | {"output_dir": None}
    root = study_path(f"audit-{Path(configs[-1]).stem}" if configs else "audit", config.output_dir, asked)

    # Imported here so that a mistake in the config is reported before torch has loaded.
    from fl_lightning.app.audit.columns import attack_sections, build, columns_of
    from fl_lightning.app.audit.plan import plan

    began_under_release = (root / MARKER).is_file() and "audit" not in read_yaml(root / MARKER)
    sections = attack_sections(config, released.AUDITED if began_under_release else None)
    attacks = build(config, sections)
    conditions = gates.parse_conditions(fail_if, config, [*columns_of(attacks)])
    if began_under_release:
        config.data.client_test_fraction = config.data.client_test_fraction or released.NON_MEMBERS
    setups = plan(config, sections)
    if began_under_release:
        setups = [released.as_begun(setup, root, sections, config.callbacks) for setup in setups]

    with study(root, MARKER, asked):
        results = run_trials(list({t.name: t for setup in setups for t in setup.trials}.values()), root, jobs)
        reported = [found for result in results.values() for found in evidence.attack_results(result.summary).values()]
        columns = columns_of(attacks, reported)
        if began_under_release:
            columns = {name: column for name, column in columns.items() if released.had_column(name, column.attack)}
        seeds = {setup.name: seed_summaries(setup, results, columns) for setup in setups}
        summaries = {name: evidence.over_seeds(own) for name, own in seeds.items()}
        rows = [row_of(s, seeds[s.name], summaries[s.name], summaries["none"], columns) for s in setups]
        _publish(root, config, rows, summaries, columns)

    evidence.raise_if_refuted({setup.label: summaries[setup.name] for setup in setups})
    gates.enforce(conditions, next((row for row in rows if row["name"] == "own"), rows[0]))
    if all(result.failure for result in results.values()):
        raise RunError(f"every trial failed; their logs are in {root}")


def _publish(
    root: Path,
    config: Config,
    rows: Sequence[Mapping[str, Any]],
    summaries: Mapping[str, Mapping[str, Any]],
    columns: Mapping[str, Column],
) -> None:
    from fl_lightning.app.reporters.terminal import console, print_table
    from fl_lightning.app.reporters.weights_and_biases import log_audit

    lines, recommended = verdicts.verdict(rows)
    titles = {name: column.title for name, column in columns.items()}
    content = {"format_version": FORMAT_VERSION, "verdict": lines, "recommended": recommended, "setups": rows}
    write_file(root / "audit.json", json_bytes(content | {"columns": titles}))
    header = ["Defence", "Cost", *titles.values()]
    table = [
        [row["label"], row["cost"], *("{verdict}: {detail}".format(**cell) for cell in row["cells"].values())]
        for row in rows
    ]
    write_file(root / "audit.csv", csv_bytes(header, table))
    write_file(root / "report.html", _page(root, config, rows, summaries, columns, lines))
    log_audit(config, root, header, table, lines)

    printed = ([row["label"], f"{row['cost']}\n{row['guarantee']}".strip(), _brief(row)] for row in rows)
    print_table(printed, ["Defence", "Cost", "Attacks"])
    for line in lines:
        console().print(line)
    print(f"The report is {root / 'report.html'}")


def _page(
    root: Path,
    config: Config,
    rows: Sequence[Mapping[str, Any]],
    summaries: Mapping[str, Mapping[str, Any]],
    columns: Mapping[str, Column],
    lines: Sequence[str],
) -> bytes:
    from fl_lightning.app.audit.columns import grouped
    from fl_lightning.app.reports.page import page

    runs, shown = {}, {}
    for row in rows:
        if finished := [seed["folder"] for seed in row["seeds"] if not seed["failure"]]:
            runs[row["label"]] = RunFolder(root / finished[0])
            # The plots mark a leak only where the table does, so not for a copy of a model that a guarantee covers.
            covered = {name for name, cell in row["cells"].items() if cell["verdict"] == verdicts.PROVEN}
            attacks = [
                result | {"verdict": verdicts.NOT_BROKEN} if result["name"] in covered else result
                for result in summaries[row["name"]]["attacks"]
            ]
            shown[row["label"]] = {**summaries[row["name"]], "attacks": attacks}
    idle = [name for name in columns if all(row["cells"][name]["verdict"] == verdicts.DOES_NOT_APPLY for row in rows)]
    return page(
        f"Audit of {config.model.class_path or config.model.name} on {config.data.class_path or config.data.name}",
        runs,
        summaries=shown,
        images=config.report.images,
        verdict=lines,
        setups=rows,
        adversaries={name: column.title for name, column in columns.items()},
        groups=grouped(column for name, column in columns.items() if name not in idle),
        idle=idle,
        seeds=config.audit.seeds,
    )


def _brief(row: Mapping[str, Any]) -> str:
    by_verdict: dict[str, list[str]] = {}
    for name, cell in row["cells"].items():
        by_verdict.setdefault(cell["verdict"], []).append(name)
    lines = [f"{word}: {', '.join(names)}" for word, names in by_verdict.items() if word != verdicts.FAILED]
    if verdicts.FAILED in by_verdict:
        lines.append(f"failed: {row['failure'] or ', '.join(by_verdict[verdicts.FAILED])}")
    return "\n".join(lines)
