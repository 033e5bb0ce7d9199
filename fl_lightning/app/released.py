"""Reads the run and audit folders of release 0.1, whose summaries hold metrics but no typed attack results.

This is the only module of the app that names an attack.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fl_lightning.app.config.files import read_yaml
from fl_lightning.app.run.folder import RunFolder
from fl_lightning.engine.api import results
from fl_lightning.engine.api.results import AttackResult, Verdict
from fl_lightning.errors import UserError

Summary = Mapping[str, Any]
Who = results.Adversary

ATTACKS: dict[str, dict[str, Any]] = {
    "eavesdropper": {},
    "imprint": {},
    "gradient_inversion": {"iterations": 300, "restarts": 1},
    "membership": {},
}
AUDITED = (*ATTACKS, "canary")
"""What its audits ran. One of them that is resumed goes on with these alone."""
NON_MEMBERS = 0.2
"""The share of each client that its audits held out."""
DATA_SETTINGS = {"decide_from": "all", "patient_ids": "none"}
"""How it read a user's files. A run of it that is resumed saves these."""
TRIAL_SUFFIXES = {"canary": "canaries"}
LEAKAGE = {
    "imprint/worst/recovered": "images rebuilt by a malicious server",
    "gradient_inversion/worst/reidentified": "images picked out by a curious server",
    "eavesdropper/accuracy": "eavesdropper's accuracy",
    "membership/auc": "membership AUC",
}
"""The columns of its sweeps' `results.csv`, which scripts may read."""
SAFE_DELTA = 1e-5
"""Its statements do not say how many they protect, so only its default delta, or less, counts as proven."""


@dataclass(frozen=True)
class Adversary:
    """One column of its audits."""

    who: Who
    leaked: str
    leaks: str
    """The metric that says whether the attack beat its floor."""
    figures: Callable[[Summary], dict[str, Any]]


def _images(key: str) -> Callable[[Summary], dict[str, Any]]:
    def figures(summary: Summary) -> dict[str, Any]:
        names = "worst/recovered", "worst/reidentified", "reidentified_floor"
        rebuilt, picked, chance = (summary[f"{key}/{name}"] for name in names)
        detail = f"{rebuilt:.0%} of images rebuilt, {picked:.0%} picked out (chance {chance:.0%})"
        measure = "share of images rebuilt or picked out"
        return {"measure": measure, "amount": max(rebuilt, picked), "floor": chance, "detail": detail}

    return figures


def _membership(view: str) -> Callable[[Summary], dict[str, Any]]:
    def figures(summary: Summary) -> dict[str, Any]:
        auc, low, high = (summary[f"membership/{view}/auc{end}"] for end in ("", "_low", "_high"))
        detail = f"AUC {auc:.2f} ({low:.2f} to {high:.2f})"
        return {"measure": "membership AUC", "amount": auc, "floor": 0.5, "detail": detail}

    return figures


def _model_copy(summary: Summary) -> dict[str, Any]:
    copy, own = summary["eavesdropper/accuracy"], summary["eavesdropper/victim_accuracy"]
    return {
        "measure": "accuracy of the eavesdropper's copy",
        "amount": copy,
        "floor": summary.get("eavesdropper/hold/accuracy"),
        "detail": f"copy {copy:.0%} accurate, the client's own {own:.0%}",
        "about_individuals": False,
    }


ADVERSARIES = {
    "eavesdropper": Adversary(Who.EAVESDROPPER, "the model", "eavesdropper/leaks", _model_copy),
    "imprint": Adversary(Who.MALICIOUS_SERVER, "images", "imprint/worst/leaks", _images("imprint")),
    "gradient_inversion": Adversary(
        Who.CURIOUS_SERVER, "images", "gradient_inversion/worst/leaks", _images("gradient_inversion")
    ),
    "membership_update": Adversary(Who.CURIOUS_SERVER, "membership", "membership/update/leaks", _membership("update")),
    "membership_global": Adversary(Who.MODEL_USER, "membership", "membership/global/leaks", _membership("global")),
}
COLUMNS = {name: f"{column.who.capitalize()}: {column.leaked}" for name, column in ADVERSARIES.items()}
COLUMNS["canary"] = "Canaries: is epsilon true?"


def attack_results(summary: Summary) -> list[AttackResult]:
    """The results of the shipped attacks that were scored, and of any other callback that logged `leaks`."""
    found = [_shipped(name, summary) for name, column in ADVERSARIES.items() if column.leaks in summary]
    if "canary/refuted" in summary:
        found.append(_canaries(summary))
    for key in [name.removesuffix("/leaks") for name in summary if name.endswith("/leaks")]:
        if "/" not in key and key not in ATTACKS:
            own = {name.removeprefix(f"{key}/"): summary[name] for name in summary if name.startswith(f"{key}/")}
            found.append(results.result_from_metrics(key, Who.CURIOUS_SERVER, own))
    return found


def as_begun(setup: Any, root: Path, attacks: Collection[str], given: Collection[str]) -> Any:
    """An audit's row, whose trials keep the attacks they began with, and the settings of those not `given`."""
    trials, left_out = [], dict(setup.left_out)
    for trial in setup.trials:
        if (saved := RunFolder(root / trial.name).config).exists():
            planned, begun = trial.config["callbacks"], read_yaml(saved)["callbacks"]
            for key in (planned.keys() & attacks) - begun.keys():
                left_out[key] = UserError("an earlier version left this attack out; audit again in a new folder")
            callbacks = {key: section for key, section in planned.items() if key in begun or key not in attacks}
            callbacks |= {key: begun[key] for key in attacks if key in begun and not (key in given and key in planned)}
            trial = replace(trial, config={**trial.config, "callbacks": callbacks})
        trials.append(trial)
    return replace(setup, trials=tuple(trials), left_out=left_out)


def had_column(name: str, attack: str) -> bool:
    """Its trials hold nothing for the results that its attacks have gained since."""
    return name in COLUMNS or attack not in AUDITED


def is_proven(statement: Mapping[str, Any]) -> bool:
    return statement["epsilon"] is not None and statement.get("delta", 0) <= SAFE_DELTA


def _shipped(name: str, summary: Summary) -> AttackResult:
    column = ADVERSARIES[name]
    figures, verdict = column.figures(summary), Verdict.LEAKS if summary[column.leaks] else Verdict.NOT_BROKEN
    if verdict is Verdict.NOT_BROKEN and summary.get(f"{name}/diverged"):
        verdict = Verdict.FAILED
        figures["detail"] = f"some of the attack's settings diverged; the others: {figures['detail']}"
    return AttackResult(name=name, adversary=column.who, leaked=column.leaked, verdict=verdict, **figures)


def _canaries(summary: Summary) -> AttackResult:
    names = "epsilon_lower_bound", "most_provable", "claimed_epsilon", "refuted"
    found, most, claimed, refuted = (summary[f"canary/{name}"] for name in names)
    if claimed is None:
        verdict, detail = Verdict.DOES_NOT_APPLY, "no epsilon is claimed"
    elif refuted:
        verdict, detail = Verdict.LEAKS, f"THE GUARANTEE IS FALSE: epsilon is at least {found:.2f}, not {claimed:.3g}"
    else:
        doubt = f"; inconclusive, since they can prove at most {most:.1f}" if most < claimed else ""
        verdict, detail = Verdict.NOT_BROKEN, f"at least {found:.2f}, against {claimed:.3g} claimed{doubt}"
    return AttackResult(
        name="canary",
        adversary=Who.CURIOUS_SERVER,
        leaked="canaries",
        verdict=verdict,
        measure="epsilon that the canaries prove",
        amount=found,
        floor=0.0,
        detail=detail,
        refutes_guarantee=bool(refuted),
    )
