"""Sorts the attacks on a recipe under the six tests that the EDPB's Opinion 28/2024 names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fl_lightning.app.approval.figures import rounded_up
from fl_lightning.app.audit.findings import Findings
from fl_lightning.app.reports import evidence, words
from fl_lightning.app.reports.assessment import WHO_THEY_ARE
from fl_lightning.engine.api.results import AttackResult, Verdict

CRASHED = "its run failed; the log in this folder says why"
"""The error itself may quote a record."""


@dataclass(frozen=True)
class Topic:
    """A kind of attack.

    Args:
        name: As the Opinion has it.
        question: What it asks, in plain words.
        attacks: How the keys of the attacks that test it begin. The Opinion leaves that choice to us.
        gap: The part of the question that none of them tests.
    """

    name: str
    question: str
    attacks: tuple[str, ...] = ()
    gap: str = ""


SIX_TESTS = (
    Topic(
        "Attribute inference",
        "Can someone who knows the rest of a person's record work out a hidden fact in it?",
        ("attribute_inference",),
    ),
    Topic("Membership inference", "Can someone tell whether a person's data was used?", ("membership",)),
    Topic(
        "Exfiltration",
        "Can data be drawn out of a site, by tapping its line or by sending it a rigged model? Break-ins at its"
        " computers are not assessed.",
        ("eavesdropper", "imprint", "trap"),
    ),
    Topic("Regurgitation", "Does the model repeat what it was trained on?", ("exposure",)),
    Topic(
        "Model inversion",
        "Can someone run the model backwards, to find inputs like the training examples?",
        ("gradient_inversion",),
        "Only what the sites send in training was inverted. The finished model alone was not.",
    ),
    Topic("Reconstruction", "Can training examples be worked out from what the sites send?", ("analytic_inversion",)),
)
OF_EPSILON = Topic("A check of the proof", "Do planted records show more than the stated epsilon allows?")
OTHERS = Topic("Other attacks", "What do the config's further attacks find?")


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """One attack on the recipe.

    Args:
        result: What it found, or why it did not run.
        control: What it found without protection.
        is_covered: Whether the guarantee holds against its adversary.
        is_needed: False where the defences leave it nothing to attack.
    """

    result: AttackResult
    control: AttackResult | None
    is_covered: bool
    is_needed: bool

    @property
    def who(self) -> str:
        return WHO_THEY_ARE[self.result.adversary]

    @property
    def goal(self) -> str:
        return words.secrets([self.result.leaked])

    @property
    def ran(self) -> bool:
        return _ran(self.result)

    @property
    def leaks(self) -> bool:
        """A copy of a model that was trained privately tells no more about a person than the guarantee allows."""
        is_harmless = self.is_covered and not self.result.about_individuals
        return self.result.refutes_guarantee or (self.result.verdict is Verdict.LEAKS and not is_harmless)

    @property
    def verdict(self) -> str:
        if self.result.refutes_guarantee:
            return "The promise is false"
        if self.result.verdict is Verdict.LEAKS and not self.leaks:
            return "Succeeds, within the promise"
        return words.capitalized(self.result.verdict.word)

    @property
    def amount(self) -> str:
        return _shown(self.result, self.result.amount)

    @property
    def floor(self) -> str:
        return _shown(self.result, self.result.floor)

    @property
    def bound(self) -> str:
        if not self.is_covered:
            return "None: nothing is proven against this attacker"
        if self.result.bound is None:
            return "None for this figure"
        if self.result.bound == 1 != self.result.mean_bound:
            return "None on so few examples"
        return f"At most {_shown(self.result, rounded_up(self.result.bound))}"

    @property
    def bound_note(self) -> str:
        bound, mean = self.result.bound, self.result.mean_bound
        if not self.is_covered or bound is None or mean is None:
            return ""
        if (self.result.amount or 0) > bound:
            return "The result lies above it: by luck, or because something is wrong. Ask a specialist."
        return "on average" if mean == bound else f"On average, at most {_shown(self.result, rounded_up(mean))}"

    @property
    def unprotected(self) -> str:
        if self.control is None or not self.control.is_scored:
            return "Not tested"
        outcome = "Leaks" if self.control.verdict is Verdict.LEAKS else "Finds nothing"
        return f"{outcome}: {_shown(self.control, self.control.amount)}"


@dataclass(frozen=True)
class Test:
    """A topic, and the attacks that were meant to test it."""

    topic: Topic
    attempts: Sequence[Attempt]

    @property
    def ran(self) -> bool:
        return any(attempt.ran for attempt in self.attempts)

    @property
    def leaks(self) -> bool:
        return any(attempt.leaks for attempt in self.attempts)

    @property
    def is_partial(self) -> bool:
        return self.ran and bool(self.topic.gap or any(one.is_needed and not one.ran for one in self.attempts))

    @property
    def is_weak(self) -> bool:
        """Whether its attacks fail without protection too, so that their failure is not the protection's doing."""
        controls = [one.control for one in self.attempts if one.control and one.control.about_individuals]
        verdicts = {control.verdict for control in controls if control.is_scored}
        return self.ran and not self.leaks and bool(verdicts) and Verdict.LEAKS not in verdicts

    @property
    def outcome(self) -> str:
        """None of these means safe."""
        if not self.ran:
            return "Not tested"
        outcome = "Leaks" if self.leaks else "Not broken"
        got = [one.result.leaked for one in self.attempts if one.result.verdict is Verdict.LEAKS]
        if got and not self.leaks:
            outcome += f", but an attacker gets {words.secrets(got)}"
        return outcome + ", and tested only in part" * self.is_partial


def tests_of(audit: Findings | None, summary: evidence.Summary) -> list[Test]:
    """The six, whether they ran or not, and then whatever else did. `summary` has the recipe's statements."""
    attempts: dict[Topic, list[Attempt]] = {topic: [] for topic in (*SIX_TESTS, OF_EPSILON, OTHERS)}
    if audit is not None:
        controls = evidence.attack_results(audit.summaries["none"])
        for name, result in _results(audit).items():
            column = audit.columns[name]
            key = column.attack.removeprefix("peer_")
            topic = next((topic for topic in SIX_TESTS if key.startswith(topic.attacks)), OTHERS)
            attempt = Attempt(
                result=result,
                control=controls.get(name),
                is_covered=bool(evidence.guarantees_against(summary, result.adversary)),
                is_needed=not audit.own["cells"][name].get("nothing_to_attack"),
            )
            attempts[OF_EPSILON if column.tests_guarantee else topic].append(attempt)
    return [Test(topic, own) for topic, own in attempts.items() if own or topic is not OTHERS]


def _results(audit: Findings) -> Mapping[str, AttackResult]:
    """By column. An audit's cell calls an attack proven that the guarantee covers; here it keeps its own verdict."""
    found, results = evidence.attack_results(audit.summaries["own"]), {}
    crashes = [trial.failure for trial in audit.results.values() if trial.failure]
    for name, cell in audit.own["cells"].items():
        if name in found and _ran(found[name]):
            results[name] = found[name]
            continue
        reason = found[name].detail if name in found else cell["detail"]
        results[name] = AttackResult(
            name=name,
            adversary=audit.columns[name].adversary,
            leaked=cell["leaked"],
            verdict=Verdict.FAILED,
            detail=CRASHED if any(crash in reason for crash in crashes) else reason,
        )
    return results


def _ran(result: AttackResult) -> bool:
    return result.verdict in (Verdict.LEAKS, Verdict.NOT_BROKEN)


def _shown(result: AttackResult, value: float | None) -> str:
    if value is None:
        return "none"
    return f"{100 * value:.3g}%" if result.measure.startswith("share") else f"{value:.3g}"
