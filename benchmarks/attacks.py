"""Measures the attacks on real data, and prints the rows of docs/attack-results.md. Seconds are CPU time.

python benchmarks/attacks.py --root DATA [--only REGEX] [--seeds N] [--keep FOLDER]
python benchmarks/attacks.py --root DATA --picture docs/images/traps.png
"""

import argparse
import json
import logging
import re
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from attack_cases import cases
from attack_runs import (
    Case,
    run,
)
from PIL import Image

from fl_lightning import (
    Reporter,
    RoundReport,
    Verdict,
    callbacks as c,
    leakage,
)
from fl_lightning.files import write_file


def draw_traps(root: str, file: Path) -> None:
    """Eight X-rays, above what one step of the shipped ResNet-18 gives away of them."""

    class Drawing(Reporter):
        def on_round(self, report: RoundReport) -> None:
            rows = report.tables["trap_weights/images_table"].rows
            sides = ([torch.from_numpy(row[side]).permute(2, 0, 1) / 255 for row in rows] for side in (1, 2))
            cells = dict(zip(("original", "rebuilt"), sides, strict=True))
            Image.fromarray(leakage.image_grid(cells, "From one update of an unchanged ResNet-18")).save(file)

    case = Case("", lambda: [c.TrapWeights()], (), "xrays among decoys", "resnet18", clients=1, records=8)
    run(replace(case, options={"reporters": [Drawing()]}), root, 0)


def measure(case: Case, root: str, seed: int) -> dict[str, float]:
    """One seed's figures: the case's metrics or, without any, which attacks say that it leaks."""
    start = time.process_time()
    outcome = run(case, root, seed)
    verdicts = {result.name: int(result.verdict is Verdict.LEAKS) for result in outcome.attacks}
    verdicts["refuted"] = int(any(result.refutes_guarantee for result in outcome.attacks))
    verdicts["(above its bound)"] = int(
        any(one.bound is not None and one.amount > one.bound for one in outcome.attacks)
    )
    verdicts["(not tested)"] = int(any(result.verdict is Verdict.FAILED for result in outcome.attacks))
    figures = {name.partition("/")[2]: outcome.metrics[name] for name in case.metrics} or verdicts
    return figures | {"seconds": time.process_time() - start}


def summary(case: Case, seeds: Sequence[dict[str, float]]) -> str:
    columns = {name: [figures[name] for figures in seeds] for name in seeds[0]}
    heading = f"{case.name} | {len(seeds)} seeds, {statistics.median(columns.pop('seconds')):.1f} s each"
    if not case.metrics:
        return f"{heading} | says leaks: " + ", ".join(f"{name} {sum(values)}" for name, values in columns.items())
    return f"{heading} | " + "; ".join(
        f"{name} {statistics.mean(values):.3f}"
        f" (median {statistics.median(values):.3f}, {min(values):.3f} to {max(values):.3f})"
        for name, values in columns.items()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", default="data", help="the folder of the data sets")
    parser.add_argument("--only", default="", help="a regular expression that picks rows by name")
    parser.add_argument("--seeds", type=int, help="instead of each row's own number")
    parser.add_argument("--keep", type=Path, help="a folder for each run's figures; those in it are not run again")
    parser.add_argument("--picture", type=Path, help="draw what traps get from a ResNet-18 into this file, and stop")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    if arguments.picture:
        draw_traps(arguments.root, arguments.picture)
        return
    if arguments.keep:
        arguments.keep.mkdir(parents=True, exist_ok=True)

    def figures_of(case: Case, seed: int) -> dict[str, float]:
        if arguments.keep is None:
            return measure(case, arguments.root, seed)
        file = arguments.keep / (re.sub(r"\W+", "_", case.name) + f"-{seed}.json")
        if not file.exists():
            write_file(file, json.dumps(measure(case, arguments.root, seed)).encode())
        return json.loads(file.read_text())

    for case in cases():
        if re.search(arguments.only, case.name):
            print(summary(case, [figures_of(case, seed) for seed in range(arguments.seeds or case.seeds)]), flush=True)


if __name__ == "__main__":
    main()
