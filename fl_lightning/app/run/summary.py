"""What `summary.json` holds."""

import statistics
from dataclasses import asdict
from typing import Any

from rich.filesize import decimal

from fl_lightning.app.reports.scores import listed, scores_under, sites_in
from fl_lightning.app.reports.words import capitalized
from fl_lightning.engine.api.reporting import Finding, Outcome
from fl_lightning.tasks import Objective

MOST_SCORES = 15


def summarize(outcome: Outcome, finished: bool) -> dict[str, Any]:
    history, summary = outcome.history, outcome.metrics
    objective = outcome.task.objective if outcome.task else Objective()
    if seconds := [row["time/round_seconds"] for row in history]:
        summary["time/round_seconds"] = statistics.median(seconds[1:] or seconds)
    accuracies = [name for name in summary if name.endswith("accuracy") and not name.startswith("train/")]
    return (
        summary
        | {"classes": ()}
        | objective.facts(None)
        | {
            "finished": finished,
            "engine": outcome.engine,
            "main_metric": objective.main_metric if objective.measures else None,
            "best_of_last_5": {name: max([row[name] for row in history if name in row][-5:]) for name in accuracies},
            "privacy": [statement.as_dict() for statement in outcome.privacy],
            "attacks": [result.as_dict() for result in outcome.attacks],
            "findings": [asdict(finding) for finding in _findings(outcome, summary, objective)],
        }
    )


def _findings(outcome: Outcome, metrics: dict[str, Any], objective: Objective) -> list[Finding]:
    if not outcome.history:
        return []
    when = f" after {metrics['round']} round{'s' * (metrics['round'] != 1)}"
    found = [Finding("Global model", _quality(metrics, "global", objective, when))]
    for site in (sites := sites_in(metrics)):
        found.append(Finding(f"Site {site.removeprefix('site/')}", _quality(metrics, site, objective)))
    if not sites and (clients := scores_under(metrics, "clients")):
        found.append(Finding("Clients", f"On their own test sets: {listed(clients, MOST_SCORES)}."))
    found += outcome.findings
    found += [Finding("Privacy", statement.sentence) for statement in outcome.privacy]
    if not outcome.privacy:
        found.append(Finding("Privacy", "No guarantee: none of this run's defences gives differential privacy."))
    up, down = (decimal(metrics[f"comm/{link}_bytes"]) for link in ("uplink", "downlink"))
    speed = f"{metrics['time/round_seconds']:.2f} s a round ({outcome.engine} engine)"
    return [*found, Finding("Cost", f"{up} sent by the clients and {down} by the server; {speed}.")]


def _quality(metrics: dict[str, Any], prefix: str, objective: Objective, when: str = "") -> str:
    """The task's sentences, and the scores that they leave out."""
    own = {name.removeprefix(f"{prefix}/"): value for name, value in metrics.items() if name.startswith(f"{prefix}/")}
    scores = scores_under(metrics, prefix)
    described = own.keys() & {"loss", *objective.measures}
    text = capitalized(objective.describe(own)) if described else "Validated" if scores else "Not evaluated"
    first, stop, rest = text.partition(". ")
    others = {name: value for name, value in scores.items() if name not in described}
    return f"{first}{when}{stop}{rest}." + (f" Other scores: {listed(others, MOST_SCORES)}." if others else "")
