"""What `summary.json` holds."""

import statistics
from dataclasses import asdict
from typing import Any

from rich.filesize import decimal

from fl_lightning.engine.api.reporting import Finding, Outcome


def summarize(outcome: Outcome, finished: bool) -> dict[str, Any]:
    history, summary = outcome.history, outcome.metrics
    if seconds := [row["time/round_seconds"] for row in history]:
        summary["time/round_seconds"] = statistics.median(seconds[1:] or seconds)
    accuracies = [name for name in summary if name.endswith("accuracy") and not name.startswith("train/")]
    return summary | {
        "finished": finished,
        "engine": outcome.engine,
        "best_of_last_5": {name: max([row[name] for row in history if name in row][-5:]) for name in accuracies},
        "privacy": [statement.as_dict() for statement in outcome.privacy],
        "attacks": [result.as_dict() for result in outcome.attacks],
        "findings": [asdict(finding) for finding in _findings(outcome, summary)],
    }


def _findings(outcome: Outcome, metrics: dict[str, Any]) -> list[Finding]:
    if not outcome.history:
        return []
    found = [Finding("Global model", _quality(metrics, "global") + f" after {metrics['round']} rounds.")]
    sites = [name.removesuffix("/loss") for name in metrics if name.startswith("site/") and name.endswith("/loss")]
    found += [Finding(f"Site {site.removeprefix('site/')}", _quality(metrics, site) + ".") for site in sites]
    if "clients/worst_accuracy" in metrics and not sites:
        mean, worst = metrics["clients/mean_accuracy"], metrics["clients/worst_accuracy"]
        found.append(Finding("Clients", f"{mean:.1%} accurate on their own test sets; the worst has {worst:.1%}."))
    found += outcome.findings
    found += [Finding("Privacy", statement.sentence) for statement in outcome.privacy]
    if not outcome.privacy:
        found.append(Finding("Privacy", "No guarantee: none of this run's defences gives differential privacy."))
    up, down = (decimal(metrics[f"comm/{link}_bytes"]) for link in ("uplink", "downlink"))
    speed = f"{metrics['time/round_seconds']:.2f} s a round ({outcome.engine} engine)"
    return [*found, Finding("Cost", f"{up} sent by the clients and {down} by the server; {speed}.")]


def _quality(metrics: dict[str, Any], prefix: str) -> str:
    if f"{prefix}/accuracy" not in metrics:
        return f"Loss {metrics[f'{prefix}/loss']:.4g}" if f"{prefix}/loss" in metrics else "Not evaluated"
    text = f"{metrics[f'{prefix}/accuracy']:.1%} accurate"
    if f"{prefix}/auc" in metrics:
        text += f" (balanced {metrics[f'{prefix}/balanced_accuracy']:.1%}, AUC {metrics[f'{prefix}/auc']:.3f})"
    return text
