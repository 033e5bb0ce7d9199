"""The ledger: what each mechanism spent, and the statement that follows from it."""

import functools
import logging
import math
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np

from fl_lightning.errors import RunError
from fl_lightning.privacy.accounting import Gaussian, conversion, epsilon_of

log = logging.getLogger(__name__)

History = tuple[tuple[float, float, int], ...]
"""One party's (noise multiplier, rate, steps), merged and sorted."""

EVERYONE = -1


@dataclass(frozen=True, kw_only=True)
class Claim:
    """Whom a mechanism protects, and from whom."""

    mechanism: str
    unit: Literal["record", "client"]
    neighbouring: Literal["add or remove", "zero out", "replace"]
    against: Literal["server", "global model"]
    """`server` covers the wire and the global model too. `global model` trusts the server and the links to it."""
    delta: float


@dataclass(frozen=True, kw_only=True)
class Statement(Claim):
    """A guarantee over all rounds so far, or the reason why there is none."""

    callback: str
    epsilon: float | None
    reason: str | None = None

    @property
    def sentence(self) -> str:
        if self.epsilon is None:
            return f"No guarantee from {self.mechanism}: {self.reason}."
        whom = "any one training record" if self.unit == "record" else "any one client's whole data set"
        who = "the server and anyone else" if self.against == "server" else "those who see only the global model"
        change = {"add or remove": "leaving it out", "zero out": "blanking it out", "replace": "swapping it"}
        if self.epsilon <= 10:
            factor = f"{math.exp(self.epsilon):,.{2 if self.epsilon < 2 else 0}f}"
            exception = f", but for a probability of {self.delta:g}" if self.delta else ""
            meaning = f"{change[self.neighbouring]} changes the odds of what they see by at most {factor} times"
            meaning += exception
        else:
            meaning = "the bound is valid, but too large to promise anything in practice"
        caveat = "" if self.against == "server" else " It promises nothing against the server or a tap on a link."
        return (
            f"Epsilon {self.epsilon:.4g} (delta {self.delta:g}) by {self.mechanism}, for {whom}, against {who}:"
            f" {meaning}.{caveat}"
        )

    def as_dict(self) -> dict[str, Any]:
        return {**asdict(self), "sentence": self.sentence}


@dataclass
class _Account:
    claim: Claim
    reason: str | None
    preset: tuple[float, float] | None
    gaussian: dict[int, History] = field(default_factory=dict)
    pure: dict[int, float] = field(default_factory=dict)
    worst: float = 0.0
    suspended: str | None = None


class Ledger:
    """Keeps an account for each mechanism, and in it a budget for each party. The largest is reported."""

    def __init__(self) -> None:
        self._accounts: dict[str, _Account] = {}

    def open(
        self, key: str, claim: Claim, *, void: str | None = None, preset: tuple[float, float] | None = None
    ) -> None:
        """`void` says why there is no guarantee. `preset` is a Renyi filter's (order, epsilon), which is enforced."""
        self._accounts[key] = _Account(claim, void, preset)
        if void is not None:
            log.warning("%s gives no guarantee: %s.", key, void)

    def trusts_server(self, key: str) -> bool:
        """Whether this callback has an account that rests on noise at the server."""
        return key in self._accounts and self._accounts[key].claim.against == "global model"

    def claims(self, key: str) -> bool:
        """Whether this callback's account has not been voided."""
        return self._accounts[key].reason is None

    def void(self, key: str, reason: str) -> None:
        self._accounts[key].reason = self._accounts[key].reason or reason

    def suspend(self, key: str, reason: str) -> None:
        """Withholds the guarantee without voiding it: the reason is not saved, so a resumed run has it back."""
        self._accounts[key].suspended = reason

    def spend(self, key: str, event: Gaussian, party: int = EVERYONE) -> None:
        account = self._accounts[key]
        if account.reason is not None:
            return
        steps = {(noise, rate): count for noise, rate, count in account.gaussian.get(party, ())}
        kind = event.noise_multiplier, event.rate
        steps[kind] = steps.get(kind, 0) + event.steps
        history = account.gaussian[party] = tuple(sorted((*kind, count) for kind, count in steps.items()))
        if account.preset is None:
            account.worst = max(account.worst, _epsilon(history, account.claim.delta))
            return
        orders, account.worst = np.array([account.preset[0]]), account.preset[1]
        spent = sum(Gaussian(*each).rdp(orders) for each in history) + conversion(orders, account.claim.delta)
        if spent[0] > account.worst * (1 + 1e-9):
            raise RunError(f"{key} would spend epsilon {spent[0]:.4g}, more than its budget of {account.worst:g}")

    def spend_pure(self, key: str, epsilon: float, party: int = EVERYONE) -> None:
        """Spends on a mechanism with delta 0, whose losses add up."""
        account = self._accounts[key]
        account.pure[party] = account.pure.get(party, 0.0) + epsilon
        account.worst = max(account.worst, account.pure[party])

    def epsilon(self, key: str) -> float | None:
        account = self._accounts[key]
        return account.worst if not (account.reason or account.suspended) and math.isfinite(account.worst) else None

    def statements(self) -> list[Statement]:
        return [
            Statement(
                **asdict(account.claim),
                callback=key,
                epsilon=self.epsilon(key),
                reason=account.reason
                or account.suspended
                or (None if math.isfinite(account.worst) else "it adds no noise"),
            )
            for key, account in self._accounts.items()
        ]

    def state_dict(self) -> dict[str, Any]:
        return {
            key: {"gaussian": dict(each.gaussian), "pure": dict(each.pure), "worst": each.worst, "reason": each.reason}
            for key, each in self._accounts.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, account in self._accounts.items():
            if key not in state:
                account.reason = "the run was trained without it before the checkpoint"
                continue
            account.gaussian, account.pure = dict(state[key]["gaussian"]), dict(state[key]["pure"])
            account.reason = state[key]["reason"] or account.reason
            epsilons = [_epsilon(history, account.claim.delta) for history in account.gaussian.values()]
            # Worked out again where it can be, since delta may differ from the saved run's.
            account.worst = max(epsilons) if epsilons and account.preset is None else state[key]["worst"]


@functools.lru_cache(maxsize=4096)
def _epsilon(history: History, delta: float) -> float:
    return epsilon_of([Gaussian(*each) for each in history], delta)
