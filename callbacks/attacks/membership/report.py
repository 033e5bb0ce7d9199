"""Rates the membership scores, logs the worst case, and holds it against the privacy statements."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from fl_lightning import Ledger, Scoring, leakage
from fl_lightning.callbacks.attacks.membership.rates import FALSE_ALARMS, chance_auc, proven_rates, rate_attack
from fl_lightning.callbacks.attacks.scoring import guarantees

SIGNIFICANCE = 0.005
"""The chance that any of the scores says "leaks" without information."""
TPR = "tpr_at_1pct_fpr"


@dataclass(frozen=True)
class View:
    """One adversary's scores, each as a pair of the members' and the non-members'.

    Args:
        name: `global`, `update` or `sum`.
        scores: By name.
        blind: The confidence of a model that saw neither. It tells them apart only if they come from unlike sources.
        patients: Whether each score is a patient's.
        on_noise: The scores that an update of pure noise gives. They tell them apart if the members are augmented.
    """

    name: str
    scores: Mapping[str, tuple[Tensor, Tensor]]
    blind: tuple[Tensor, Tensor]
    patients: bool
    on_noise: tuple[Tensor, Tensor] | None = None


def log_views(scoring: Scoring, ledger: Ledger, attack: str, views: Sequence[View]) -> None:
    """The best of several scores is reported, so every limit and floor allows for their number."""
    views = [view for view in views if view.scores]
    tries, rated = sum(len(view.scores) for view in views), []
    statements = {
        view.name: guarantees.covering(ledger, at_server=view.name != "global", patients=view.patients)
        for view in views
    }
    for view in views:
        by_score = {name: rate_attack(*pair, level=1 - 0.05 / tries) for name, pair in view.scores.items()}
        floor, unlike = _floor(view, SIGNIFICANCE / tries)
        rated.append(
            _worst([rates | {"auc_floor": floor, "leaks": _leaks(rates, floor)} for rates in by_score.values()])
        )
        metrics: dict[str, float | str] = {f"{name}/auc": rates["auc"] for name, rates in by_score.items()}
        # What tells two sources apart is no breach of a guarantee.
        if statements[view.name] and not unlike:
            rates = [pair for scores in view.scores.values() for pair in proven_rates(*scores, guarantees.RISK)]
            if reason := guarantees.refute(ledger, statements[view.name], attack, rates):
                metrics["refutation"] = reason
        for name, value in (metrics | _headline(rated[-1])).items():
            scoring.log(f"{view.name}/{name}", value)
        title = f"Membership ({view.name}): {len(view.blind[0])} members and as many non-members"
        scoring.log_picture(f"{view.name}_roc", leakage.roc_picture(view.scores, title))
    if rated:
        scoring.log("unit", "patient" if any(view.patients for view in views) else "record")
        for name, value in _headline(_worst(rated)).items():
            scoring.log(name, value)


def _floor(view: View, risk: float) -> tuple[float, bool]:
    """The AUC that needs no information, and whether members and non-members differ in more than their membership."""
    chance = chance_auc(len(view.blind[0]), len(view.blind[1]), risk)
    blind = rate_attack(*view.blind)["auc"]
    # The score on noise does not lift the floor: a real leak of augmented members would then pass for none.
    augmented = view.on_noise is not None and rate_attack(*view.on_noise)["auc"] > chance
    floor = max(chance, blind, 1 - blind)
    return floor, augmented or floor > chance


def _leaks(rates: Mapping[str, float], floor: float) -> int:
    """Either the members stand out as a whole, or a few of them do."""
    return int(rates["auc"] > floor or rates[f"{TPR}_low"] > 2 * FALSE_ALARMS)


def _worst(rated: Sequence[Mapping[str, float]]) -> dict[str, float]:
    by_auc = max(rated, key=lambda rates: (rates["leaks"], rates["auc"]))
    by_tpr = max(rated, key=lambda rates: rates[f"{TPR}_low"])
    return {**by_auc, **{name: value for name, value in by_tpr.items() if name.startswith(TPR)}}


def _headline(rates: Mapping[str, float]) -> dict[str, float]:
    """The observed true-positive rate can be many times the real one, so its name goes to the proven one."""
    return {**rates, TPR: rates[f"{TPR}_low"], f"{TPR}_observed": rates[TPR]}
