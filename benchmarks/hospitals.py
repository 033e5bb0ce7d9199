"""Measures docs/hospital.md's figures: four X-ray sites, and the four hospitals of UCI Heart Disease.

    python benchmarks/hospitals.py DATA [xrays] [heart]

DATA holds pneumoniamnist.npz, and heart/processed.SITE.data from https://archive.ics.uci.edu/dataset/45 (Janosi,
Steinbrunn, Pfisterer and Detrano; CC BY 4.0). Further key=value arguments go to every run.
"""

import contextlib
import csv
import io
import json
import random
import runpy
import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fl_lightning.app.cli import main

EXAMPLES = Path(__file__).parent.parent / "examples"
SEEDS = range(5)
SPLITS = range(30)
HEART_SITES = ("cleveland", "hungarian", "switzerland", "va")
HEART_COLUMNS = (
    "age",
    "sex",
    "cp",
    "trestbps",
    "chol",
    "fbs",
    "restecg",
    "thalach",
    "exang",
    "oldpeak",
    "slope",
    "ca",
    "thal",
)
HEART = (
    "data={name: table, columns: {label: disease, site: hospital}, categorical: [cp, restecg, slope, thal]}",
    "federation.rounds=20",
    "client={steps: 1, batch_size: 1000, lr: 0.5}",
)
HEART_RANGES = (
    "data.ranges={age: [18, 100], sex: [0, 1], cp: [1, 2, 3, 4], trestbps: [80, 220], chol: [0, 600], fbs: [0, 1],"
    " restecg: [0, 1, 2], thalach: [60, 220], exang: [0, 1], oldpeak: [-3, 7], slope: [1, 2, 3], ca: [0, 3],"
    " thal: [3, 6, 7]}"
)
"""What a cardiologist knows before seeing any patient."""
PLAIN = ("data={name: table, columns: {label: disease, site: hospital}}",)
EPSILON_1 = "callbacks.dp_sgd.target_epsilon=1"
HEART_RUNS = {
    "no defence": HEART,
    "epsilon 1, declared ranges": (*HEART, EPSILON_1, HEART_RANGES),
    "epsilon 1, no ranges": (*HEART, EPSILON_1),
    "epsilon 1, held-out patients public": (*HEART, EPSILON_1, "data.public=held_out"),
    "epsilon 1, all other settings at their defaults": (*PLAIN, EPSILON_1),
}


def train(*arguments: object) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        with contextlib.redirect_stderr(io.StringIO()) as notices:
            status = main(["train", *map(str, arguments), "wandb.mode=disabled", f"output_dir={folder}/run"])
        if status:
            raise SystemExit(notices.getvalue())
        return json.loads(Path(folder, "run", "summary.json").read_bytes())


def report(name: str, summaries: Sequence[dict[str, Any]]) -> None:
    aucs = [summary["global/auc"] for summary in summaries]
    rates = (
        statistics.fmean(summary[f"global/{rate}"] for summary in summaries) for rate in ("sensitivity", "specificity")
    )
    print(
        f"| {name} | {statistics.fmean(aucs):.3f} ({min(aucs):.3f} to {max(aucs):.3f}) | "
        + " | ".join(f"{rate:.1%}" for rate in rates)
        + " |",
        flush=True,
    )


def xrays(data: Path, scratch: Path, overrides: Sequence[str]) -> None:
    runpy.run_path(str(EXAMPLES / "site_tables.py"))["write_sites"](data / "pneumoniamnist.npz", scratch / "sites")
    common = (
        "--config",
        EXAMPLES / "hospitals.yaml",
        f"data.root={scratch}/sites",
        f"model.feature_cache={scratch}/cache",
    )
    report("X-rays, no defence", [train(*common, *overrides, "callbacks.dp_sgd=null")])
    for epsilon in (3, 1):
        runs = [
            train(*common, f"callbacks.dp_sgd.target_epsilon={epsilon}", f"seed={seed}", *overrides) for seed in SEEDS
        ]
        report(f"X-rays, epsilon {epsilon} for a patient", runs)


def write_heart_table(data: Path, path: Path, seed: int) -> None:
    """All 920 rows, with their missing values. A quarter, drawn by `seed`, is the test set."""
    rng = random.Random(seed)
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["hospital", "split", *HEART_COLUMNS, "disease"])
        for site in HEART_SITES:
            for *values, grade in csv.reader((data / "heart" / f"processed.{site}.data").read_text().split()):
                table.writerow(
                    [site, "test" if rng.random() < 0.25 else "train", *values, "yes" if int(grade) else "no"]
                )


def heart(data: Path, scratch: Path, overrides: Sequence[str]) -> None:
    for seed in SPLITS:
        write_heart_table(data, scratch / f"{seed}.csv", seed)
    for name, settings in HEART_RUNS.items():
        runs = [train(*settings, *overrides, f"data.root={scratch}/{seed}.csv", f"seed={seed}") for seed in SPLITS]
        report(f"Heart Disease, {name}", runs)


if __name__ == "__main__":
    words = sys.argv[2:]
    studies = [study for study in (xrays, heart) if study.__name__ in words] or [xrays, heart]
    print("| Run | Test AUC (range) | Sensitivity | Specificity |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary:
        for study in studies:
            study(Path(sys.argv[1]), Path(temporary), [word for word in words if "=" in word])
