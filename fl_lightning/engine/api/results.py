"""What an attack found, in a form that reports, sweeps and audits read without knowing the attack."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from functools import partial
from typing import Any, Literal, Self

from fl_lightning.privacy.statement import Statement

REFUTED = "THE GUARANTEE IS FALSE"
BUT = "; but "
"""In a result's detail, it parts the figures from the reason why they show nothing."""
NO_CONTROL = "the updates are more than noise, and the attack is not known to work on this model without a defence"
TOO_WEAK = "the attack finds nothing without a defence either, so it is too weak for this model or batch size"


class Adversary(StrEnum):
    """Who attacks. It decides which privacy statements cover a result."""

    EAVESDROPPER = "eavesdropper"
    """Taps a client's uplink."""
    CURIOUS_SERVER = "curious server"
    """Follows the protocol, and studies what it receives."""
    MALICIOUS_SERVER = "malicious server"
    """Also chooses the model that each client trains."""
    PEER = "another site"
    """Follows the protocol, and studies the global models beside its own updates."""
    MODEL_USER = "model's users"
    """Sees only the global model."""

    def is_bound_by(self, statement: Statement) -> bool:
        """Whether a statement is made against this adversary, or against one who sees all that it does."""
        if statement.against == "server" or self is Adversary.MODEL_USER:
            return True
        if self is Adversary.PEER:
            return statement.covers_peers
        return statement.against == "curious server" and self is not Adversary.MALICIOUS_SERVER


class Verdict(StrEnum):
    """What an attack shows. None of these means safe."""

    LEAKS = "leaks"
    """It beat what no information would score."""
    NOT_BROKEN = "not broken by these attacks"
    """It did not, and if it is on updates, a defence stood in its way. A stronger attack may succeed."""
    DOES_NOT_APPLY = "does not apply"
    """This adversary sees nothing to attack."""
    FAILED = "failed"
    """It did not run, had nothing to score, or may be too weak for the model. That says nothing about protection."""

    @property
    def word(self) -> str:
        """How every table and page shows it. The value is what files store."""
        return {Verdict.NOT_BROKEN: "not broken", Verdict.FAILED: "not tested"}.get(self, self.value)


@dataclass(frozen=True, kw_only=True)
class AmountScale:
    """What an attack's amount is, so that a privacy guarantee can bound it.

    Args:
        kind: `share` is a mean over units of a score from 0 to 1, whose floor is what a unit scores if it is not
            trained on. `auc` ranks members against non-members. `exposure` is in bits (Carlini et al. 2019).
            `epsilon` is a lower bound on that. `other` has no bound.
        unit: Whom each score is about.
        tested: How many units the amount is over. The bound then allows for luck on so few.
        drawn: Where only the units in one round's batches are scored, their share of all.
        copies: How many records hold each secret.
        most: The highest amount that the attack can score, if there is one.
        metrics: Those that are on this scale, without the attack's key. Each gets a `METRIC_bound`.
        rates: So do these true-positive rates, each given with its false-positive rate.
    """

    kind: Literal["share", "auc", "exposure", "epsilon", "other"] = "share"
    unit: Literal["record", "patient", "client"] = "record"
    tested: int | None = None
    drawn: float = 1.0
    copies: int = 1
    most: float | None = None
    metrics: tuple[str, ...] = ()
    rates: tuple[tuple[str, float], ...] = ()


@dataclass(frozen=True, kw_only=True)
class AttackResult:
    """One adversary's result on one kind of secret. It is a column of an audit.

    Args:
        name: Names the column, also in `--fail-if leaks:NAME`. It starts with the callback's key.
        adversary: Who attacks.
        leaked: What the attack is after, as a noun: "images", "membership".
        verdict: Whether it got that.
        measure: What `amount` counts, as an axis label: "share of images rebuilt".
        amount: The figure that the verdict rests on. More means a worse leak.
        floor: The same figure for an attacker with no information.
        detail: The figures in a few words, or why there are none.
        about_individuals: False where what leaks is no fact about one record or client, such as a copy of the model.
            A privacy statement can then hold although the verdict is `LEAKS`.
        refutes_guarantee: The attack did better than a stated epsilon allows. Every command then fails loudly.
        needs_control: Finding nothing in updates that are more than noise is `FAILED`, until the same attack leaks
            without a defence. False for an attack that would, on any model. It is not stored.
        scale: What `amount` is: by default, a share of records. It is not stored.
        bound: The most that any attack could achieve on as many units, luck included. The engine sets this and the
            next two, where a guarantee holds against this adversary for this unit.
        mean_bound: The same without luck: the most on average. None for an epsilon.
        bound_from: That guarantee, in a few words.
    """

    name: str
    adversary: Adversary
    leaked: str
    verdict: Verdict
    measure: str = ""
    amount: float | None = None
    floor: float | None = None
    detail: str = ""
    about_individuals: bool = True
    refutes_guarantee: bool = False
    needs_control: bool = field(default=True, compare=False, repr=False)
    scale: AmountScale = field(default=AmountScale(), compare=False, repr=False)
    bound: float | None = None
    mean_bound: float | None = None
    bound_from: str = ""

    @property
    def title(self) -> str:
        """Who is after what."""
        return f"{self.adversary.capitalize()}: {self.leaked}"

    @property
    def is_scored(self) -> bool:
        """Whether the attack ran to its end, even if its verdict cannot be trusted."""
        return self.amount is not None or self.verdict in (Verdict.LEAKS, Verdict.NOT_BROKEN)

    @property
    def sentence(self) -> str:
        """The verdict and its figures, for the closing table and the pages."""
        openings = {
            Verdict.LEAKS: "LEAKS",
            Verdict.NOT_BROKEN: "Not broken, which is no proof of privacy",
            Verdict.DOES_NOT_APPLY: "Not tested, as it does not apply",
            Verdict.FAILED: "Not tested",
        }
        opening = REFUTED if self.refutes_guarantee else openings[self.verdict]
        found = ": ".join(filter(None, (opening, self.detail.removeprefix(f"{REFUTED}: "))))
        return f"{found}. {self.bound_sentence}".strip()

    @property
    def bound_sentence(self) -> str:
        """What was achieved, the floor, and the most that any attack could achieve. Empty without a bound."""
        if self.bound is None or self.amount is None:
            return ""
        most = f"{self.bound:.3g}"
        if self.mean_bound is not None:
            most = f"{self.mean_bound:.3g} on average" + f", or {most} with luck" * (self.mean_bound != self.bound)
        scored = f"It scored {self.amount:.3g}, and guessing {self.floor:.3g}."
        passed = " It lies above that: by luck, or its floor or unit is wrong, or the guarantee is false."
        limit = f"Under {self.bound_from}, no attack could score more than {most}."
        return f"{scored} {limit}" + passed * (self.amount > self.bound)

    @property
    def brief(self) -> str:
        """The verdict and the figure that it rests on, for a table's cell."""
        amount = "" if self.amount is None else f": {self.amount:.3g}"
        bound = "" if self.bound is None else f", bound {self.bound:.3g}"
        floor = "" if self.amount is None or self.floor is None else f" (floor {self.floor:.2g}{bound})"
        return self.verdict.word + amount + floor

    def untested_if(self, doubt: str | None) -> Self:
        """A leak stands whatever the doubt, but an attack that found nothing has then shown nothing."""
        if not doubt or self.verdict is not Verdict.NOT_BROKEN:
            return self
        return replace(self, verdict=Verdict.FAILED, detail=f"{self.detail}{BUT}{doubt}")

    def beside(self, control: "AttackResult | None") -> Self:
        """Settles a verdict that lacked only a control, which is the same attack's result without a defence."""
        figures, _, doubt = self.detail.rpartition(BUT)
        if doubt != NO_CONTROL or control is None:
            return self
        if control.verdict is Verdict.LEAKS:
            return replace(self, verdict=Verdict.NOT_BROKEN, detail=figures)
        return replace(self, detail=f"{figures}{BUT}{TOO_WEAK}") if control.is_scored else self

    def refuting_if(self, reason: str | None) -> Self:
        """Given how the attack beat a stated epsilon, the result that fails every command."""
        if not reason:
            return self
        return replace(self, verdict=Verdict.LEAKS, refutes_guarantee=True, detail=f"{REFUTED}: {reason}")

    def as_dict(self) -> dict[str, Any]:
        """Plain values, for JSON."""
        stored = {name: value for name, value in asdict(self).items() if name not in ("scale", "needs_control")}
        return stored | {"adversary": str(self.adversary), "verdict": str(self.verdict)}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Undoes `as_dict`."""
        return cls(**{**stored, "adversary": Adversary(stored["adversary"]), "verdict": Verdict(stored["verdict"])})


def result_from_metrics(name: str, adversary: Adversary, metrics: Mapping[str, Any]) -> AttackResult:
    """The result of an attack that only logs: `leaks` is its verdict, and a metric with a `_floor` its amount.

    That is read as a share, or as an AUC if its name ends so. The metrics `unit` and `tested` fill in its scale.
    """
    result = partial(AttackResult, name=name, adversary=adversary, leaked=name)
    if (leaks := metrics.get("worst/leaks", metrics.get("leaks"))) is None:
        return result(verdict=Verdict.FAILED, detail="the attack logged no `leaks` in this run")
    measure = next((metric for metric in metrics if f"{metric}_floor" in metrics), None)
    amount, floor = (metrics[measure], metrics[f"{measure}_floor"]) if measure else (leaks, 0)
    shown = measure is not None and amount is not None and floor is not None
    detail = f"{measure} {amount:.3g} (floor {floor:.3g})" if shown else f"it logged leaks = {leaks:g}"
    verdict = Verdict.LEAKS if leaks else Verdict.NOT_BROKEN
    result = partial(result, measure=f"{name}/{measure or 'leaks'}", scale=_scale_of(measure, metrics))
    return result(verdict=verdict, amount=amount, floor=floor, detail=detail)


def _scale_of(measure: str | None, metrics: Mapping[str, Any]) -> AmountScale:
    unit, tested = metrics.get("unit", "record"), metrics.get("tested")
    if measure is None or unit not in ("record", "patient", "client"):
        return AmountScale(kind="other")
    kind: Literal["auc", "share"] = "auc" if measure.lower().endswith("auc") else "share"
    return AmountScale(kind=kind, unit=unit, tested=tested if isinstance(tested, int) else None, metrics=(measure,))
