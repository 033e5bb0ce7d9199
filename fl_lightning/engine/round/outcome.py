"""Sums a run up from its metrics, its callbacks and its ledger."""

from collections.abc import Sequence
from dataclasses import replace

from fl_lightning.engine.api.reporting import Finding, Metrics, Outcome, last_values
from fl_lightning.engine.api.results import AttackResult, Verdict
from fl_lightning.engine.round.composition import Composition
from fl_lightning.privacy.ledger import Ledger


def outcome_of(history: Sequence[Metrics], callbacks: Composition, ledger: Ledger, engine: str) -> Outcome:
    metrics = last_values(history)
    all_findings: list[Finding] = []
    attacks: list[AttackResult] = []
    for callback in callbacks:
        own = _own_metrics(callback.key, metrics)
        findings = list(callback.findings(own))
        results = list(callback.attack_results(_with_worst_verdict(callback.key, own, history)))
        if reason := own.get("untested"):
            results = [_failed_unless_it_leaks(result, reason) for result in results]
            findings = findings and [*findings, Finding(findings[0].subject, f"Not fully tested: {reason}.")]
        findings = findings or [_finding_of(result) for result in results]
        if not any(finding.alarm for finding in findings):
            findings += [_alarm_of(result) for result in results if result.refutes_guarantee]
        all_findings += findings
        attacks += results
    return Outcome(
        history=list(history), privacy=ledger.statements(), findings=all_findings, engine=engine, attacks=attacks
    )


def findings(callbacks: Composition, metrics: Metrics) -> list[Finding]:
    return outcome_of([metrics], callbacks, Ledger(), "").findings


def _own_metrics(key: str, metrics: Metrics) -> Metrics:
    return {name.removeprefix(f"{key}/"): value for name, value in metrics.items() if name.startswith(f"{key}/")}


def _with_worst_verdict(key: str, own: Metrics, history: Sequence[Metrics]) -> Metrics:
    """What leaked in one round stays leaked, whatever a later round shows."""
    verdicts = [row[f"{key}/leaks"] for row in history if row.get(f"{key}/leaks") is not None]
    return {"worst/leaks": max(verdicts)} | own if verdicts else own


def _failed_unless_it_leaks(result: AttackResult, reason: str) -> AttackResult:
    if result.verdict is not Verdict.NOT_BROKEN:
        return result
    return replace(result, verdict=Verdict.FAILED, detail=f"{result.detail}; {reason}")


def _finding_of(result: AttackResult) -> Finding:
    opening = {
        Verdict.LEAKS: "LEAKS",
        Verdict.NOT_BROKEN: "The attack failed here, which is no proof of privacy",
        Verdict.DOES_NOT_APPLY: "Does not apply",
        Verdict.FAILED: "Not tested",
    }
    subject = f"{result.adversary.capitalize()}: {result.leaked}"
    return Finding(subject, ": ".join(filter(None, (opening[result.verdict], result.detail))) + ".")


def _alarm_of(result: AttackResult) -> Finding:
    return Finding(result.name, f"THE GUARANTEE IS FALSE: {result.detail}.", alarm=True)
