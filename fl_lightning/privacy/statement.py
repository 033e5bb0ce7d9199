"""A privacy statement: whom it protects and from whom, how well, and what that means for one person."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import numpy as np

from fl_lightning.privacy.accounting import History, worst_risk
from fl_lightning.privacy.profile import GaussianProfile, PrivacyProfile, TabulatedProfile

FALSE_ALARMS = 0.01
LARGEST_USEFUL_EPSILON = 10
ROC_STEPS = 500
ADVERSARIES = {
    "server": "the server and anyone else",
    "curious server": "a server that follows the protocol, and any outsider",
    "global model": "those who see only the global model",
}


@dataclass(frozen=True, kw_only=True)
class Claim:
    """Whom a mechanism protects, and from whom.

    Args:
        mechanism: Its name, as the statement's sentence gives it.
        unit: What is protected: one record, all the records of one patient, or one client's whole data set.
        neighbouring: The change to that unit which the guarantee hides.
        against: `server` covers the wire and the global model too. `curious server` does so as long as the server
            follows the protocol. `global model` trusts the server and the links.
        delta: The chance that the guarantee fails.
        units: How many units there are. None: the clients, or their records.
        honest_clients: How many of each round's clients must add their share of the noise, and keep it secret.
        search_mu: What choosing the settings has cost everybody, held-out people too: one Gaussian release of this
            sensitivity over its noise.
    """

    mechanism: str
    unit: Literal["record", "patient", "client"]
    neighbouring: Literal["add or remove", "zero out", "replace"]
    against: Literal["server", "curious server", "global model"]
    delta: float
    units: int | None = None
    honest_clients: int | None = None
    search_mu: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Statement(Claim):
    """A guarantee over all rounds so far, or the reason why there is none. It has the fields of its `Claim` too.

    Args:
        callback: The key of the callback that makes it.
        epsilon: The largest among the protected units. None: there is no guarantee.
        reason: Why there is none.
        seeded: Whether any of the noise followed the seed. Such noise is for experiments, and not for release.
        patient_epsilon: Where the unit is a record and patients are known, the epsilon of the most exposed patient.
        patient_records: The most records that one patient has.
        histories: The releases behind `epsilon`, where they tell more about the risk than it does.
        renyi: The order and the loss behind `epsilon`, where it comes from a Renyi filter.
        held_out_epsilon: What the held-out people paid for noisy statistics. `epsilon` is at least this.
        held_out_mu: The same as a Gaussian mechanism's sensitivity over its noise.
        uncovered: What was fitted on held-out examples without noise, and so lies outside the guarantee.
        covers_local: Whether it holds for each site's own model too. None: the sites keep no state of their own.
        covers_peers: Whether it holds against another site, which knows the cohort and any noise that it adds itself.
        assumptions: Sentences on what it rests on that nobody in the run could check.
    """

    callback: str
    epsilon: float | None
    reason: str | None = None
    seeded: bool = False
    patient_epsilon: float | None = None
    patient_records: int | None = None
    histories: tuple[History, ...] = ()
    renyi: tuple[float, float] | None = None
    held_out_epsilon: float | None = None
    held_out_mu: float = 0.0
    uncovered: tuple[str, ...] = ()
    covers_local: bool | None = None
    covers_peers: bool = False
    assumptions: tuple[str, ...] = ()

    @property
    def proven(self) -> bool:
        """Whether there is an epsilon, at a delta too small to let one of the units be exposed outright."""
        return self.epsilon is not None and self.delta * (self.units or 1) < 1

    def true_positive_rate(self, false_positive_rate: float, changes: int = 1) -> float:
        """The largest share of members that any attacker finds, if it accuses this share of non-members.

        It also bounds the chance of a reconstruction that would succeed blindly with this chance. `changes` is how
        many of the changes that the guarantee hides lie between a member and a non-member.
        """
        return self._worst(lambda profile: _after(changes, profile, false_positive_rate))

    def auc(self, changes: int = 1) -> float:
        """The largest area under any membership attack's ROC curve, rounded up."""
        rates = np.arange(1, ROC_STEPS + 1) / ROC_STEPS
        return self._worst(lambda profile: float(np.mean([_after(changes, profile, rate) for rate in rates])))

    def changes_for(self, unit: str, copies: int = 1) -> int:
        """How many of the changes that it hides it takes to remove so many of these units, from one client."""
        if self.unit != "client":
            return copies
        # To change a part of a client is to take the client out, and to put another in.
        return 1 if unit == "client" or self.neighbouring == "replace" else 2

    @property
    def risk(self) -> dict[str, float] | None:
        """The most that any membership attack achieves: its `advantage`, and `tpr_at_1pct_fpr`."""
        if self.epsilon is None:
            return None
        advantage = self._worst(lambda profile: profile.advantage())
        return {"advantage": advantage, "tpr_at_1pct_fpr": self.true_positive_rate(FALSE_ALARMS)}

    @property
    def sentence(self) -> str:
        """The statement in plain words."""
        if self.epsilon is None:
            return f"No guarantee from {self.mechanism}: {self.reason}."
        whom = {
            "record": "any one training record",
            "patient": "all the records of any one patient",
            "client": "any one client's whole data set",
        }[self.unit]
        who = ADVERSARIES[self.against]
        opening = f"Epsilon {self.epsilon:.4g} (delta {self.delta:g}) by {self.mechanism}, for {whom}, against {who}:"
        return " ".join([opening, self._meaning(self.epsilon), *self._caveats()])

    def as_dict(self) -> dict[str, Any]:
        """Plain values, as `summary.json` holds them."""
        stored = {field.name: getattr(self, field.name) for field in fields(self)}
        del stored["histories"], stored["renyi"], stored["held_out_mu"], stored["assumptions"]
        derived = {"uncovered": list(self.uncovered), "proven": self.proven, "risk": self.risk}
        return stored | derived | {"sentence": self.sentence}

    def as_released(self, *, with_local: bool = False) -> dict[str, Any]:
        """As `model.json` holds it: with nothing that counts people, and proven only if the model may be handed on."""
        counts = ("units", "patient_epsilon", "patient_records")
        stored = replace(self, patient_epsilon=None).as_dict()
        is_proven = (
            self.proven and not self.seeded and not self.uncovered and (not with_local or bool(self.covers_local))
        )
        return {name: value for name, value in stored.items() if name not in counts} | {"proven": is_proven}

    def _worst(self, measure: Callable[[PrivacyProfile], float]) -> float:
        if self.epsilon is None:
            return 1.0
        bounds = [measure(TabulatedProfile.of_pair(self.epsilon, self.delta))]
        if self.histories:
            bounds.append(worst_risk(self.histories, self.delta, measure))
        if self.renyi is not None:
            bounds.append(measure(TabulatedProfile.of_renyi(*(np.array([number]) for number in self.renyi))))
        return max(min(bounds), measure(GaussianProfile(self.held_out_mu)))

    def _meaning(self, epsilon: float) -> str:
        # Rounded up, so that the words never promise more than the figure.
        found = math.ceil(1000 * self.true_positive_rate(FALSE_ALARMS) - 1e-9) / 1000
        risk = f"At {FALSE_ALARMS:.0%} false alarms, any attacker finds at most {found:.1%} of the {self.unit}s used."
        if epsilon > LARGEST_USEFUL_EPSILON:
            return f"the bound is valid, but too large to promise anything in practice. {risk}"
        change = {"add or remove": "leaving {} out", "zero out": "blanking {} out", "replace": "swapping {}"}
        changed = change[self.neighbouring].format("the patient" if self.unit == "patient" else "it")
        factor = f"{math.exp(epsilon):,.{2 if epsilon < 2 else 0}f}"
        exception = f", but for a probability of {self.delta:g}" if self.delta else ""
        odds = f"{changed} changes the odds of what they see by at most {factor} times{exception}"
        return f"{odds}. {risk}"

    def _caveats(self) -> list[str]:
        caveats = ["It promises nothing against the server or a tap on a link."] * (self.against == "global model")
        if self.honest_clients is not None:
            caveats.append(
                f"In each round at least {self.honest_clients} clients must add their share of the noise and keep it"
                " secret. It promises nothing against a server that invents clients or sends them different models."
            )
        if not self.proven:
            caveats.append(f"It proves nothing: that delta lets one of so many {self.unit}s be exposed outright.")
        if self.patient_epsilon is not None:
            caveats.append(
                f"Patients have up to {self.patient_records} records, and for the most exposed of them epsilon is"
                f" {self.patient_epsilon:.4g}."
            )
        elif self.unit == "record":
            caveats.append("A record is one image or row: a person with several is less protected.")
        if self.covers_local:
            caveats.append("It covers each site's own model too, whose local state took the same noisy steps.")
        elif self.covers_local is not None:
            caveats.append(
                "It covers what is sent and the shared weights. It does not cover a site's own model or that model's"
                " scores: the local state has no noise."
            )
        if self.uncovered:
            fitted = " and ".join(filter(None, [", ".join(self.uncovered[:-1]), self.uncovered[-1]]))
            caveats.append(f"It does not cover the held-out examples, which gave the {fitted} without noise.")
        elif self.held_out_epsilon is not None:
            caveats.append("It holds for the held-out people too: what was fitted on them got noise of its own.")
        if self.search_mu:
            caveats.append("It includes the search that chose the settings.")
        caveats += self.assumptions
        if self.seeded:
            caveats.append("The noise was seeded, so it can be subtracted: this is an experiment, not for release.")
        else:
            caveats.append("The noise was secret.")
        return caveats


def _after(changes: int, profile: PrivacyProfile, rate: float) -> float:
    """Each change can raise a test's rate as far as the profile lets it, which is group privacy."""
    for _ in range(changes):
        rate = profile.true_positive_rate(rate)
    return rate
