"""Runs an audit's rows, and holds what they showed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fl_lightning.app.audit import verdicts
from fl_lightning.app.audit.columns import Column, columns_of
from fl_lightning.app.audit.plan import AuditRow
from fl_lightning.app.audit.rows import row_of, seed_summaries
from fl_lightning.app.reports import evidence
from fl_lightning.app.run.folder import RunFolder
from fl_lightning.app.trials.runner import Runner
from fl_lightning.app.trials.trial import Result
from fl_lightning.engine.api.callback import FederatedCallback


@dataclass(frozen=True, kw_only=True)
class Findings:
    """What an audit found.

    Args:
        root: Holds the trials' folders.
        rows: As in `audit.json`, with the undefended one first.
        summaries: Each row's summary over its seeds, by its name.
        columns: By name.
        results: Each trial's.
    """

    root: Path
    rows: Sequence[Mapping[str, Any]]
    summaries: Mapping[str, Mapping[str, Any]]
    columns: Mapping[str, Column]
    results: Mapping[str, Result]

    @property
    def own(self) -> Mapping[str, Any]:
        """The row that gates and the page's first screen are about."""
        return next((row for row in self.rows if row["name"] == "own"), self.rows[0])

    @property
    def gated(self) -> Mapping[str, Any]:
        """That row, with the undefended one as its `baseline`."""
        return {**self.own, "baseline": self.rows[0]}

    @property
    def folders(self) -> dict[str, RunFolder]:
        """The first finished run of each row that has one, by its label."""
        finished = {row["label"]: [seed["folder"] for seed in row["seeds"] if not seed["failure"]] for row in self.rows}
        return {label: RunFolder(self.root / folders[0]) for label, folders in finished.items() if folders}

    @property
    def applying(self) -> list[Column]:
        """The columns whose attack applies to some row."""
        return [
            column
            for name, column in self.columns.items()
            if any(row["cells"][name]["verdict"] != verdicts.DOES_NOT_APPLY for row in self.rows)
        ]


def run_rows(
    setups: Sequence[AuditRow],
    attacks: Sequence[FederatedCallback],
    runner: Runner,
    only: Sequence[str] | None = None,
) -> Findings:
    trials = {trial.name: trial for setup in setups for trial in setup.trials}
    # Those with few attacks go last, where they leave no core waiting for long.
    ordered = sorted(trials, key=lambda name: -len(trials[name].config["callbacks"]))
    done = dict(zip(ordered, runner.run([trials[name] for name in ordered], title="Attacked runs"), strict=True))
    results = {name: done[name] for name in trials}
    reported = [found for result in results.values() for found in evidence.attack_results(result.summary).values()]
    columns = columns_of(attacks, reported)
    if only is not None:
        narrowed = {column.attack for name, column in columns.items() if name in only}
        columns = {name: column for name, column in columns.items() if name in only or column.attack not in narrowed}
    seeds = {setup.name: seed_summaries(setup, results, columns) for setup in setups}
    undefended = evidence.over_seeds(seeds["none"])
    seeds = {name: [evidence.beside_controls(seed, undefended) for seed in own] for name, own in seeds.items()}
    summaries = {name: evidence.over_seeds(own) for name, own in seeds.items()}
    rows = [row_of(s, seeds[s.name], summaries[s.name], summaries["none"], columns) for s in setups]
    return Findings(root=runner.root, rows=rows, summaries=summaries, columns=columns, results=results)
