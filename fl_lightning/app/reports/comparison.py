"""Sets finished runs side by side: what each costs, and what each leaks."""

import io
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

Summary = Mapping[str, Any]

LEAKAGE = {
    "imprint/worst/recovered": "images rebuilt by a malicious server",
    "gradient_inversion/worst/reidentified": "images picked out by a curious server",
    "eavesdropper/accuracy": "eavesdropper's accuracy",
    "membership/auc": "membership AUC",
}
MOST_LABELS = 24
MARKERS = "os^Dv"


def leakage_metrics(summaries: Iterable[Summary]) -> dict[str, str]:
    """The leakage and epsilon metrics that some of the runs have, with their descriptions."""
    names = {name for summary in summaries for name, value in summary.items() if value is not None}
    epsilons = {
        name: f"epsilon ({name.removesuffix('/epsilon')})" for name in sorted(names) if name.endswith("/epsilon")
    }
    return {name: text for name, text in LEAKAGE.items() if name in names} | epsilons


def trade_off(runs: Mapping[str, Summary]) -> bytes | None:
    """Accuracy against each measure of leakage, one panel a measure. Up and to the left is better."""
    utility = "global/accuracy" if any("global/accuracy" in summary for summary in runs.values()) else "global/loss"
    runs = {label: summary for label, summary in runs.items() if summary.get(utility) is not None}
    measures = leakage_metrics(runs.values()) or {"comm/uplink_bytes": "bytes sent (no leakage was measured)"}
    if not runs:
        return None
    columns = min(len(measures), 2)
    rows = -(-len(measures) // columns)
    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings(action="ignore"):
        figure = Figure(
            figsize=(4 * columns + 2.6, max(3 * rows, 0.2 * min(len(runs), MOST_LABELS) + 0.4)), layout="constrained"
        )
        handles = {}
        for panel, (metric, description) in enumerate(measures.items(), 1):
            axes = figure.add_subplot(rows, columns, panel, xlabel=description, ylabel=utility.removeprefix("global/"))
            for index, (label, summary) in enumerate(runs.items()):
                if summary.get(metric) is not None:
                    style = f"{MARKERS[index // 10 % len(MARKERS)]}C{index % 10}"
                    (handles[label],) = axes.plot(summary[metric], summary[utility], style, alpha=0.8, markersize=8)
            if metric in LEAKAGE:
                axes.set_xlim(-0.04, 1.04)
            else:
                axes.set_xscale("log")
                axes.xaxis.set_major_formatter("{x:g}")
                axes.xaxis.set_minor_formatter("{x:g}" if axes.get_xlim()[1] < 12 * axes.get_xlim()[0] else "")
            if utility == "global/accuracy":
                axes.yaxis.set_major_formatter(PercentFormatter(1))
            axes.grid(alpha=0.25)
        if len(runs) <= MOST_LABELS:
            shown = [label for label in runs if label in handles]
            figure.legend(
                [handles[label] for label in shown],
                [each[:36] for each in shown],
                loc="outside right upper",
                frameon=False,
                fontsize="small",
            )
        png = io.BytesIO()
        figure.savefig(png, format="png", dpi=110)
    return png.getvalue()
