"""Turns an audit's trials into cells and a verdict. No word here is "safe"."""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rich.filesize import decimal

from fl_lightning.errors import NotApplicableError, UserError

Summary = Mapping[str, Any]

LEAKS, NOT_BROKEN, PROVEN = "leaks", "not broken by these attacks", "proven"
DOES_NOT_APPLY, FAILED = "does not apply", "failed"
LARGEST_USEFUL_EPSILON = 10


@dataclass(frozen=True)
class Adversary:
    title: str
    callback: str
    leaks: str
    """The metric that says whether the attack beat its floor."""
    amount: Callable[[Summary], str]
    sees_only_global_model: bool = False


def _images(key: str) -> Callable[[Summary], str]:
    return lambda s: (
        f"{s[f'{key}/worst/recovered']:.0%} of images rebuilt, {s[f'{key}/worst/reidentified']:.0%} picked out"
        f" (chance {s[f'{key}/reidentified_floor']:.0%})"
    )


def _membership(view: str) -> Callable[[Summary], str]:
    return lambda s: "AUC {:.2f} ({:.2f} to {:.2f})".format(
        *(s[f"membership/{view}/auc{end}"] for end in ("", "_low", "_high"))
    )


def _model_copy(s: Summary) -> str:
    return f"copy {s['eavesdropper/accuracy']:.0%} accurate, the client's own {s['eavesdropper/victim_accuracy']:.0%}"


ADVERSARIES = {
    "eavesdropper": Adversary("Eavesdropper: the model", "eavesdropper", "eavesdropper/leaks", _model_copy),
    "imprint": Adversary("Malicious server: images", "imprint", "imprint/worst/leaks", _images("imprint")),
    "gradient_inversion": Adversary(
        "Curious server: images", "gradient_inversion", "gradient_inversion/worst/leaks", _images("gradient_inversion")
    ),
    "membership_update": Adversary(
        "Curious server: membership", "membership", "membership/update/leaks", _membership("update")
    ),
    "membership_global": Adversary(
        "Model's users: membership", "membership", "membership/global/leaks", _membership("global"), True
    ),
}
COLUMNS = {key: adversary.title for key, adversary in ADVERSARIES.items()} | {"canary": "Canaries: is epsilon true?"}


def guarantees(summary: Summary, *, against_server: bool = False) -> list[Mapping[str, Any]]:
    """The statements whose epsilon is small enough to mean something, the smallest first."""
    useful = [each for each in summary.get("privacy", ()) if each["epsilon"] is not None]
    useful = [each for each in useful if each["epsilon"] <= LARGEST_USEFUL_EPSILON]
    return sorted(
        (each for each in useful if each["against"] == "server" or not against_server), key=lambda each: each["epsilon"]
    )


def cell(key: str, summary: Summary, failure: str | None, left_out: Mapping[str, UserError]) -> dict[str, Any]:
    adversary = ADVERSARIES[key]
    if (refusal := left_out.get(adversary.callback, left_out.get(key))) is not None:
        return {
            "verdict": DOES_NOT_APPLY if isinstance(refusal, NotApplicableError) else FAILED,
            "detail": str(refusal),
        }
    if failure:
        return {"verdict": FAILED, "detail": failure}
    if adversary.leaks not in summary:
        return {"verdict": FAILED, "detail": "the attack had nothing to score in this run"}
    amount = adversary.amount(summary)
    covering = guarantees(summary, against_server=not adversary.sees_only_global_model)
    # A copy of a model that was trained privately tells the eavesdropper no more than the guarantee allows.
    if summary[adversary.leaks] and not (key == "eavesdropper" and covering):
        return {"verdict": LEAKS, "detail": amount}
    if not covering and summary.get(f"{adversary.callback}/diverged"):
        return {"verdict": FAILED, "detail": f"some of the attack's settings diverged; the others: {amount}"}
    if covering:
        bound = f"epsilon {covering[0]['epsilon']:.3g} for a {covering[0]['unit']}"
        copied = bool(summary[adversary.leaks])
        detail = f"{bound}; {'it gets the model, which this covers: ' * copied}{amount}"
        return {"verdict": PROVEN, "detail": detail, "statement": covering[0]["sentence"], "model_copied": copied}
    return {"verdict": NOT_BROKEN, "detail": amount}


def canary_cell(summary: Summary | None, failure: str | None) -> dict[str, Any]:
    if failure:
        return {"verdict": FAILED, "detail": failure}
    if summary is None or summary["canary/claimed_epsilon"] is None:
        return {"verdict": DOES_NOT_APPLY, "detail": "no epsilon is claimed"}
    found, most, claimed = (
        summary[f"canary/{name}"] for name in ("epsilon_lower_bound", "most_provable", "claimed_epsilon")
    )
    if summary["canary/refuted"]:
        return {
            "verdict": LEAKS,
            "detail": f"THE GUARANTEE IS FALSE: epsilon is at least {found:.2f}, not {claimed:.3g}",
        }
    doubt = f"; inconclusive, since they can prove at most {most:.1f}" if most < claimed else ""
    return {"verdict": NOT_BROKEN, "detail": f"at least {found:.2f}, against {claimed:.3g} claimed{doubt}"}


def cost(summary: Summary, undefended: Summary) -> str:
    if not summary:
        return FAILED
    sent = f"{decimal(summary['comm/uplink_bytes'])} sent"
    if "global/accuracy" not in summary:
        return f"loss {summary['global/loss']:.4g}; {sent}" if "global/loss" in summary else sent
    accuracy, before = summary["global/accuracy"], undefended.get("global/accuracy")
    change = f" ({100 * (accuracy - before):+.1f} points)" if before is not None and summary is not undefended else ""
    # On unequal classes, plain accuracy flatters a model that noise has left with one answer.
    balanced = f", balanced {summary['global/balanced_accuracy']:.1%}" if "global/balanced_accuracy" in summary else ""
    return f"{accuracy:.1%} accurate{change}{balanced}; {sent}"


def verdict(rows: Sequence[Mapping[str, Any]]) -> tuple[list[str], str | None]:
    """The audit's conclusions, and the name of the most accurate set-up that has a guarantee."""

    def having(key: str, word: str) -> list[str]:
        return [row["label"] for row in rows if row["cells"][key]["verdict"] == word]

    lines = [f"THE GUARANTEE IS FALSE under: {'; '.join(names)}."] if (names := having("canary", LEAKS)) else []
    by_accuracy = sorted(rows, key=lambda row: -(row["accuracy"] or 0))
    best = next((row for row in by_accuracy if guarantees(row)), None)
    strong = next((row for row in by_accuracy if guarantees(row, against_server=True)), None)
    if best is None:
        lines.append("No set-up finished with a guarantee.")
    else:
        lines.append(
            f"Most accurate with a guarantee: {best['label']}, {best['cost']}. {guarantees(best)[0]['sentence']}"
        )
    if strong is not None and strong is not best:
        sentence = guarantees(strong, against_server=True)[0]["sentence"]
        lines.append(
            f"Most accurate with a guarantee against the server: {strong['label']}, {strong['cost']}. {sentence}"
        )
    if names := having("imprint", LEAKS):
        lines.append(f"A malicious server gets images under: {'; '.join(names)}.")
    if failed := [row["label"] for row in rows if any(each["verdict"] == FAILED for each in row["cells"].values())]:
        lines.append(f"Failed in whole or in part, which says nothing about protection: {'; '.join(failed)}.")
    return lines, best["name"] if best else None


_COMPARISON = re.compile(r"\s*([\w/.]+)\s*(<=|>=|<|>)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*")
_OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def parse_condition(text: str) -> Callable[[Mapping[str, Any]], bool]:
    """A `--fail-if` condition on one set-up. Whatever could not be measured meets it."""
    word, _, column = text.partition(":")
    if word == "leaks" and not column:
        return lambda row: any(each["verdict"] in (LEAKS, FAILED) for each in row["cells"].values())
    if word == "leaks" and column in COLUMNS:
        return lambda row: (
            (each := row["cells"][column])["verdict"] in (LEAKS, FAILED) or each.get("model_copied", False)
        )
    if text == "unproven":
        return lambda row: not guarantees(row)
    if not (match := _COMPARISON.fullmatch(text)):
        raise UserError(
            f"cannot read --fail-if '{text}'; use leaks, leaks:COLUMN ({', '.join(COLUMNS)}), unproven, or a"
            " comparison such as 'epsilon>8' or 'global/accuracy<0.9'"
        )

    def holds(row: Mapping[str, Any]) -> bool:
        value = row[match[1]] if match[1] in ("epsilon", "accuracy") else row["metrics"].get(match[1])
        return not isinstance(value, int | float) or _OPERATORS[match[2]](value, float(match[3]))

    return holds
