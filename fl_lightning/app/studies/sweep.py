"""The `sweep` command: a W&B sweep file, run here without an account."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fl_lightning.app.config.files import load_layers, merged, nested, read_yaml
from fl_lightning.app.config.schema import Config
from fl_lightning.app.reports.tables import csv_bytes, short
from fl_lightning.app.run.folder import RunFolder
from fl_lightning.app.studies import sweep_space
from fl_lightning.app.studies.trials import Result, Trial, run_trials, study, study_path
from fl_lightning.errors import RunError, UnknownKeyError, UserError
from fl_lightning.files import write_file


def sweep(file: str, overrides: Sequence[str], *, count: int | None, jobs: int | None) -> None:
    definition = read_yaml(Path(file))
    values = sweep_space.trial_values(definition, count)
    configs, fixed = sweep_space.base_arguments(definition.get("command") or ())
    base = merged(load_layers(configs, [*fixed, *overrides]))
    root = study_path(f"sweep-{Path(file).stem}", base.pop("output_dir", None), base, definition)
    swept = {f"trial-{number:03}": each for number, each in enumerate(values, 1)}

    trials, results = [], {}
    for name, each in swept.items():
        config = merged([base, *(nested(key, value) for key, value in each.items())])
        try:
            Config.from_dict(config)
            trials.append(Trial(name, config))
        except UnknownKeyError as error:
            raise UserError(f"{file}: {error}") from None
        except UserError as error:
            results[name] = Result(RunFolder(root / name), failure=str(error))
    if not trials:
        raise UserError(f"{file}: no trial is valid: {next(iter(results.values())).failure}")

    with study(root, "sweep.yaml", {"file": file, "parameters": definition["parameters"]}):
        results |= run_trials(trials, root, jobs)
        _conclude(root, swept, results, definition.get("metric") or {})
    if all(result.failure for result in results.values()):
        raise RunError(f"every trial failed; their logs are in {root}")


def _conclude(
    root: Path, swept: Mapping[str, Mapping[str, Any]], results: Mapping[str, Result], metric: Mapping[str, Any]
) -> None:
    from fl_lightning.app.reporters.terminal import print_table
    from fl_lightning.app.reports import comparison

    finished = {name: result.summary for name, result in results.items() if not result.failure}
    goal, keys = metric.get("name", "global/accuracy"), list(next(iter(swept.values())))
    measures = {"global/accuracy": None, goal: None} | dict.fromkeys(comparison.leakage_metrics(finished.values()))
    header = ["trial", *keys, *measures, "status"]
    rows = [
        [name, *values.values(), *map(results[name].summary.get, measures), _status(results[name])]
        for name, values in swept.items()
    ]
    write_file(root / "results.csv", csv_bytes(header, rows))
    labelled = {f"{name[6:]}: {', '.join(map(short, swept[name].values()))}": each for name, each in finished.items()}
    if png := comparison.trade_off(labelled):
        write_file(root / "privacy_utility.png", png)
    print_table(([short(cell) for cell in row] for row in rows), header)
    if scored := {name: each[goal] for name, each in finished.items() if each.get(goal) is not None}:
        best = (max if metric.get("goal", "minimize" if metric else "maximize") == "maximize" else min)(
            scored, key=scored.__getitem__
        )
        print(f"Best {goal}: {short(scored[best])}, in {best}")
    print(f"Results are in {root}")


def _status(result: Result) -> str:
    return f"failed: {result.failure}" if result.failure else "finished"
