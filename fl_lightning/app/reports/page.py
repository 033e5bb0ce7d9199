"""`report.html`: one self-contained page for a run, a comparison of runs, or an audit."""

import base64
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from fl_lightning.app.reports import comparison, plots
from fl_lightning.app.reports.tables import short
from fl_lightning.app.run.folder import RunFolder
from fl_lightning.errors import UserError
from fl_lightning.files import write_file

ADVERSARIES = {
    "imprint/worst/leaks": "images to a malicious server",
    "gradient_inversion/worst/leaks": "images to a curious server",
    "eavesdropper/leaks": "a client's model to an eavesdropper",
    "membership/leaks": "who was in the training data",
}


def run_verdict(summary: Mapping[str, Any]) -> str:
    tested = {text: summary[metric] for metric, text in ADVERSARIES.items() if metric in summary}
    if leaked := [text for text, leaks in tested.items() if leaks]:
        attacks = f"It leaks {', and '.join(leaked)}."
    else:
        attacks = "Not broken by these attacks, which proves nothing." if tested else "No attack was scored."
    proven = [
        f"Epsilon {each['epsilon']:.3g} is proven for one {each['unit']}, against "
        + ("the server and anyone else." if each["against"] == "server" else "those who see only the global model.")
        for each in summary["privacy"]
        if each["epsilon"] is not None
    ]
    unfinished = [] if summary["finished"] else [f"Stopped after round {summary['round']}."]
    return " ".join([*unfinished, attacks, *(proven or ["It has no privacy guarantee."])])


def page(title: str, runs: Mapping[str, RunFolder], **audit: Any) -> bytes:
    """`runs` by label. `audit` holds the audit's own parts of the page, if this is one."""
    summaries = {label: folder.read_summary() for label, folder in runs.items()}
    measures = comparison.leakage_metrics(summaries.values())
    if len(runs) == 1:
        media = next(iter(runs.values())).media
        curves = {name: path.read_bytes() for name in plots.NAMES if (path := media / f"{name}.png").exists()}
    else:
        lines = {label: (folder.read_history(), "global/accuracy") for label, folder in runs.items()}
        curves = {"accuracy": png} if (png := plots.curves("Accuracy", "", lines, percent=True)) else {}
    environment = jinja2.Environment(loader=jinja2.PackageLoader("fl_lightning.app.reports"), autoescape=True)
    environment.filters |= {"inline": _inline, "short": short}
    views = [
        {
            "label": label,
            "summary": summaries[label],
            "verdict": run_verdict(summaries[label]),
            "config": folder.config.read_text(encoding="utf-8"),
            "grids": _grids(folder, most=6 if len(runs) == 1 else 1),
        }
        for label, folder in runs.items()
    ]
    trade_off = comparison.trade_off(summaries) if len(runs) > 1 else None
    template = environment.get_template("report.html")
    return template.render(
        title=title, runs=views, measures=measures, curves=curves, trade_off=trade_off, audit=audit
    ).encode()


def runs_page(folders: Sequence[RunFolder]) -> bytes:
    names = [folder.path.resolve().name for folder in folders]
    labels = names if len(set(names)) == len(names) else [str(folder.path) for folder in folders]
    return page(
        f"Run {names[0]}" if len(folders) == 1 else f"{len(folders)} runs compared",
        dict(zip(labels, folders, strict=True)),
    )


def compare(paths: Sequence[str], output: str | None) -> None:
    content = runs_page([RunFolder.existing(path) for path in paths])
    names = (Path("report.html" if number == 1 else f"report-{number}.html") for number in itertools.count(1))
    target = Path(output) if output else next(name for name in names if not name.exists())
    if target.is_dir() or not target.parent.is_dir():
        raise UserError(f"--output must be a file in a folder that exists, got {target}")
    write_file(target, content)
    print(f"The report is {target}")


def _grids(folder: RunFolder, most: int) -> dict[str, bytes]:
    """Each attack's first clients, from the last round that it attacked."""
    found: dict[str, list[tuple[int, int, Path]]] = {}
    for path in sorted(folder.media.glob("*_client_*_round_*.png")):
        if match := re.fullmatch(r"(.+)_client_(\d+)_round_(\d+)", path.stem):
            found.setdefault(match[1], []).append((-int(match[3]), int(match[2]), path))
    return {
        path.stem.replace("_", " "): path.read_bytes() for each in found.values() for *_, path in sorted(each)[:most]
    }


def _inline(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()
