"""What a run's page leads with: its key figures, and its attacks from the strongest finding down."""

from collections.abc import Iterator
from dataclasses import dataclass

from fl_lightning.app.reports import evidence, words
from fl_lightning.app.reports.evidence import Summary
from fl_lightning.app.reports.quality import is_number
from fl_lightning.app.reports.scores import PARTS_OF_ACCURACY, main_score, scores_under
from fl_lightning.engine.api.results import AttackResult, Verdict
from fl_lightning.privacy.statement import ADVERSARIES

MOST_SCORES = 2
DIAGNOSTIC_RATES = ("global/sensitivity", "global/specificity")
"""A good accuracy or AUC can hide a threshold at which one of these is poor."""
WHOLE_EXAMPLES = ("images", "inputs", "sentences")
"""To lose these is worse than to lose a fact about an example, such as its label."""


@dataclass(frozen=True)
class KeyFigure:
    """`tone` is the class that colours it."""

    value: str
    meaning: str
    tone: str = ""


def key_figures(summary: Summary) -> list[KeyFigure]:
    return [*_scores(summary), _attacks(summary), _guarantee(summary)]


def strongest_first(summary: Summary) -> list[AttackResult]:
    """Leaks, then attacks that ran and failed, then those that did not run."""
    return sorted(evidence.attack_results(summary).values(), key=_strength, reverse=True)


def _strength(result: AttackResult) -> tuple[float, ...]:
    leaks, ran = result.verdict is Verdict.LEAKS, result.verdict is Verdict.NOT_BROKEN
    gain = (result.amount or 0) - (result.floor or 0)
    return result.refutes_guarantee, leaks, ran, result.about_individuals, result.leaked in WHOLE_EXAMPLES, gain


def _scores(summary: Summary) -> Iterator[KeyFigure]:
    others = [name for name in scores_under(summary) if name not in ("loss", *PARTS_OF_ACCURACY)]
    names = [main_score([summary]), *(f"global/{name}" for name in others)]
    shown = [name for name in dict.fromkeys(names) if is_number(summary.get(name))][:MOST_SCORES]
    for name in [*shown, *(name for name in DIAGNOSTIC_RATES if is_number(summary.get(name)))]:
        when = f" after round {summary['round']}" if "round" in summary else ""
        yield KeyFigure(words.figure(name, summary[name]), words.metric_name(name) + when)


def _attacks(summary: Summary) -> KeyFigure:
    """Never green: an attack that fails proves nothing."""
    verdicts = [result.verdict for result in evidence.attack_results(summary).values()]
    leaks = verdicts.count(Verdict.LEAKS)
    ran = leaks + verdicts.count(Verdict.NOT_BROKEN)
    if not ran:
        return KeyFigure("Not tested", "no attack has a verdict", "not")
    more = f"; {len(verdicts) - ran} more gave no verdict" if len(verdicts) > ran else ""
    return KeyFigure(f"{leaks} of {ran}", f"attacks found a leak{more}", "leaks" if leaks else "not")


def _guarantee(summary: Summary) -> KeyFigure:
    if not (proven := evidence.proven(summary)):
        return KeyFigure("None", "privacy guarantee", "not")
    best = proven[0]
    value = f"Epsilon {best['epsilon']:.3g}"
    if evidence.is_seeded(summary):
        return KeyFigure(value, "with seeded noise, so not for release", "not")
    if not evidence.guarantees(summary):
        return KeyFigure(value, "too large to promise anything", "not")
    who = ADVERSARIES[best["against"]]
    return KeyFigure(value, f"for one {best['unit']}, against {who}", "proven" if best["against"] == "server" else "")
