"""What a summary shows: its attacks' results and its privacy statements, for one run or over several seeds."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from fl_lightning.engine.api.results import BUT, REFUTED, Adversary, AttackResult, Verdict
from fl_lightning.errors import RunError

Summary = Mapping[str, Any]
Cells = Mapping[str, Mapping[str, Any]]
"""One set-up's verdicts, by column."""

LARGEST_USEFUL_EPSILON = 10
WORST_FIRST = (Verdict.LEAKS, Verdict.FAILED, Verdict.NOT_BROKEN, Verdict.DOES_NOT_APPLY)
WHO = {
    Adversary.EAVESDROPPER: "an eavesdropper",
    Adversary.CURIOUS_SERVER: "a curious server",
    Adversary.MALICIOUS_SERVER: "a malicious server",
    Adversary.PEER: "another site",
    Adversary.MODEL_USER: "a user of the model",
}
STRENGTH = {"global model": 0, "curious server": 1, "server": 2}
"""A statement holds against its own adversary and every weaker one."""
NEEDED_AGAINST = {
    Adversary.EAVESDROPPER: "curious server",
    Adversary.CURIOUS_SERVER: "curious server",
    Adversary.MALICIOUS_SERVER: "server",
    Adversary.MODEL_USER: "global model",
}
NEVER_AVERAGED = ("/leaks", "/refuted", "/epsilon")
"""Over several seeds, these metrics take their largest value."""


def attack_results(summary: Summary) -> dict[str, AttackResult]:
    """By name."""
    return {stored["name"]: AttackResult.from_dict(stored) for stored in summary.get("attacks", ())}


def beside_controls(summary: Summary, undefended: Summary) -> dict[str, Any]:
    """The summary, with each attack judged by what it got without a defence."""
    controls = attack_results(undefended)
    results = [AttackResult.from_dict(stored) for stored in summary["attacks"]]
    return {**summary, "attacks": [result.beside(controls.get(result.name)).as_dict() for result in results]}


def refutations(summary: Summary) -> list[AttackResult]:
    return [result for result in attack_results(summary).values() if result.refutes_guarantee]


def not_run(cells: Cells) -> dict[str, Mapping[str, Any]]:
    """The cells that leave a secret untested: their attack failed, or cannot work on this model and has no stand-in."""
    ran = [cell for cell in cells.values() if cell["verdict"] not in (Verdict.FAILED, Verdict.DOES_NOT_APPLY)]
    tested = set(map(_secret_of, ran))

    def is_untested(cell: Mapping[str, Any]) -> bool:
        if cell["verdict"] != Verdict.DOES_NOT_APPLY:
            return cell["verdict"] == Verdict.FAILED
        is_needed = cell.get("about_individuals", True) and not cell.get("nothing_to_attack")
        return is_needed and _secret_of(cell) not in tested

    return {name: cell for name, cell in cells.items() if is_untested(cell)}


def _secret_of(cell: Mapping[str, Any]) -> tuple[str, str]:
    return cell["adversary"], "inputs" if cell["leaked"] == "images" else cell["leaked"]


def causes(cells: Cells) -> list[str]:
    """A line for each cause of an attack that did not run."""
    names: dict[str, list[str]] = {}
    for name, cell in not_run(cells).items():
        names.setdefault(cell["detail"].rpartition(BUT)[2], []).append(name)
    return [f"{', '.join(own)}: {cause}" for cause, own in names.items()]


def raise_if_refuted(runs: Mapping[str, Summary]) -> None:
    """Fails the command, once its results are written, if an attack did better than some run's epsilon allows."""
    refuted = [f"{label} ({result.name})" for label, summary in runs.items() for result in refutations(summary)]
    if refuted:
        raise RunError(f"{REFUTED}: attacks refuted the guarantee of: {'; '.join(refuted)}")


def statements(summary: Summary) -> list[dict[str, Any]]:
    """The privacy statements, each with `proven`. None of them stands once an attack has refuted one."""
    stated = [dict(statement) for statement in summary.get("privacy", ())]
    if not (refuted := refutations(summary)):
        return stated
    reason = f"{refuted[0].name} refuted it"
    withdrawn = {"epsilon": None, "proven": False, "reason": reason, "sentence": f"No guarantee: {reason}."}
    return [statement if statement["epsilon"] is None else statement | withdrawn for statement in stated]


def is_seeded(summary: Summary) -> bool:
    """Whether an epsilon rests on noise that follows the seed."""
    return any(statement.get("seeded") for statement in statements(summary) if statement["epsilon"] is not None)


def proven(summary: Summary, against: str = "global model") -> list[dict[str, Any]]:
    """The statements that hold against this adversary, the smallest epsilon first."""
    holding = [one for one in statements(summary) if one["proven"] and STRENGTH[one["against"]] >= STRENGTH[against]]
    return sorted(holding, key=lambda one: one["epsilon"])


def guarantees(summary: Summary, against: str = "global model") -> list[dict[str, Any]]:
    """Those of them whose epsilon is small enough to mean something."""
    return [one for one in proven(summary, against) if one["epsilon"] <= LARGEST_USEFUL_EPSILON]


def guarantees_against(summary: Summary, adversary: Adversary) -> list[dict[str, Any]]:
    """Another site is neither stronger nor weaker than a server, so each statement says whether it covers one."""
    if adversary is Adversary.PEER:
        return [one for one in guarantees(summary) if one["against"] == "server" or one.get("covers_peers")]
    return guarantees(summary, NEEDED_AGAINST[adversary])


def bound_of(statement: Mapping[str, Any]) -> str:
    """An epsilon means nothing without its delta and its unit."""
    return f"epsilon {statement['epsilon']:.3g} (delta {statement.get('delta', 0):g}) for a {statement['unit']}"


def numbers(summary: Summary) -> dict[str, float]:
    return {name: value for name, value in summary.items() if type(value) in (int, float)}


def over_seeds(summaries: Sequence[Summary]) -> dict[str, Any]:
    """One summary for a setting's seeds: means, with their standard deviations under `std`, and the worst verdicts."""
    by_metric: dict[str, list[float]] = {}
    by_attack: dict[str, list[AttackResult]] = {}
    for summary in summaries:
        for name, value in numbers(summary).items():
            by_metric.setdefault(name, []).append(value)
        for name, result in attack_results(summary).items():
            by_attack.setdefault(name, []).append(result)
    finished = [summary for summary in summaries if summary.get("finished")] or summaries
    combined = {name: value for summary in reversed(summaries) for name, value in summary.items()}
    for name, values in by_metric.items():
        combined[name] = max(values) if name.endswith(NEVER_AVERAGED) else statistics.mean(values)
    return combined | {
        "std": {name: statistics.stdev(values) for name, values in by_metric.items() if len(values) > 1},
        "attacks": [_worst(results).as_dict() for results in by_attack.values()],
        "privacy": [max(same, key=_weakness) for same in zip(*map(statements, finished), strict=False)],
    }


def _weakness(statement: Mapping[str, Any]) -> tuple[bool, bool, float]:
    return statement["epsilon"] is None, not statement["proven"], statement["epsilon"] or 0


def _worst(results: Sequence[AttackResult]) -> AttackResult:
    """The worst seed's verdict and words, with the mean amount. A leak in one seed is a leak."""
    worst = min(results, key=lambda r: (not r.refutes_guarantee, WORST_FIRST.index(r.verdict), -(r.amount or 0)))
    if len(results) == 1 or worst.verdict is Verdict.DOES_NOT_APPLY:
        return worst
    amounts = [result.amount for result in results if result.amount is not None]
    floors = [result.floor for result in results if result.floor is not None]
    alike = sum(result.verdict is worst.verdict for result in results)
    spread = f", {statistics.mean(amounts):.3g} ± {statistics.stdev(amounts):.2g} over all" if len(amounts) > 1 else ""
    return replace(
        worst,
        amount=None if worst.amount is None else statistics.mean(amounts),
        floor=None if worst.floor is None else statistics.mean(floors),
        **_weakest_bound(results),
        detail=f"in {alike} of {len(results)} seeds{spread}; the worst: {worst.detail}",
    )


def _weakest_bound(results: Sequence[AttackResult]) -> dict[str, Any]:
    """It must hold for the mean amount, so a seed that has an amount and no bound leaves none."""
    scored = [result for result in results if result.amount is not None] or results
    weakest = max(scored, key=lambda result: (result.bound is None, result.bound))
    return {"bound": weakest.bound, "mean_bound": weakest.mean_bound, "bound_from": weakest.bound_from}
