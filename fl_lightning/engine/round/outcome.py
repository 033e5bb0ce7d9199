"""Sums a run up from its metrics, its callbacks and its ledger."""

from collections.abc import Mapping, Sequence

from fl_lightning.engine.api.contract import Capability
from fl_lightning.engine.api.reporting import Finding, Metrics, Outcome, last_values
from fl_lightning.engine.api.results import NO_CONTROL, Adversary, AttackResult
from fl_lightning.engine.round.bounds import bound_metrics, with_bound
from fl_lightning.engine.round.composition import Composition
from fl_lightning.privacy.ledger import Ledger
from fl_lightning.privacy.statement import LARGEST_USEFUL_EPSILON, Statement


def outcome_of(
    history: Sequence[Metrics],
    callbacks: Composition,
    ledger: Ledger,
    engine: str,
    doubts: Mapping[str, str | None] = {},
) -> Outcome:
    """`doubts` says, by an attack's key, why it has shown nothing where it found nothing."""
    metrics, statements = last_values(history), ledger.statements()
    shut_out = _shut_out(history, callbacks, statements)
    bounds: Metrics = {}
    findings: list[Finding] = []
    attacks: list[AttackResult] = []
    for callback in callbacks:
        own = _own_metrics(callback.key, metrics)
        results = callback.attack_results(_with_worst_verdict(callback.key, own, history))
        results = [result.untested_if(own.get("untested")).untested_if(doubts.get(callback.key)) for result in results]
        if not callback.contract.tests_guarantee:
            results = [_unless_too_weak(result, shut_out) for result in results]
        results = [with_bound(result, statements) for result in results]
        bounds |= {f"{callback.key}/{name}": bound for name, bound in bound_metrics(results, statements).items()}
        findings += [*map(finding_of, results), *callback.findings(own)]
        attacks += results
    # A bound rests on all that the run has spent, so it belongs to the last round.
    rows = [*history[:-1], *(last | bounds for last in history[-1:])]
    return Outcome(history=rows, privacy=statements, findings=findings, engine=engine, attacks=attacks)


def _shut_out(history: Sequence[Metrics], callbacks: Composition, statements: Sequence[Statement]) -> set[Adversary]:
    """Those who got no update that they could read: there was only noise or masks, or a guarantee covers them."""
    if all(row.get("cohort/only_noise") for row in history):
        return set(Adversary)
    guarantees = [one for one in statements if one.proven and (one.epsilon or 0) <= LARGEST_USEFUL_EPSILON]
    covered = {adversary for adversary in Adversary if any(map(adversary.is_bound_by, guarantees))}
    behind_masks = {Adversary.EAVESDROPPER} if callbacks.removers(Capability.UNMASKED_MESSAGES) else set()
    return {Adversary.MODEL_USER, *covered, *behind_masks}


def _unless_too_weak(result: AttackResult, shut_out: set[Adversary]) -> AttackResult:
    """An attack that finds nothing in an update which still shows its examples may just be too weak for the model."""
    return result.untested_if(NO_CONTROL if result.needs_control and result.adversary not in shut_out else None)


def finding_of(result: AttackResult) -> Finding:
    return Finding(f"{result.title} ({result.name})", result.sentence, alarm=result.refutes_guarantee)


def _own_metrics(key: str, metrics: Metrics) -> Metrics:
    return {name.removeprefix(f"{key}/"): value for name, value in metrics.items() if name.startswith(f"{key}/")}


def _with_worst_verdict(key: str, own: Metrics, history: Sequence[Metrics]) -> Metrics:
    """What leaked in one round stays leaked, whatever a later round shows."""
    verdicts = [row[f"{key}/leaks"] for row in history if row.get(f"{key}/leaks") is not None]
    return {"worst/leaks": max(verdicts)} | own if verdicts else own
