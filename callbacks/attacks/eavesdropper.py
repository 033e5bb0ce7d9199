"""An outsider who taps one client's uplink and tracks its model (Chakrabarti and Maity, section 2.4)."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, get_args

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from fl_lightning import (
    MIN_PUBLIC,
    Adversary,
    AttackResult,
    Commit,
    Contract,
    FederatedCallback,
    Finding,
    Message,
    Scoring,
    SettingError,
    Setup,
    Stage,
    Tap,
    Turn,
    Verdict,
    setting,
)

Strategy = Literal["raw", "stale", "calibrated", "informed", "hold"]
LEAK_MARGIN = 0.02
OCTAVES = range(-20, 9)
"""The calibrated scale is sought between these powers of two times the first, public range."""


def best_scale(loss: Callable[[float], float]) -> float:
    """The scale with the lowest loss: the best power of two, refined between its neighbours."""

    def at(octave: float) -> float:
        value = loss(2.0**octave)
        return value if math.isfinite(value) else 1e30

    coarse = min(OCTAVES, key=at)
    fine = minimize_scalar(at, bounds=(coarse - 1, coarse + 1), method="bounded", options={"xatol": 0.01})
    return 2.0 ** min(coarse, float(fine.x), key=at)


@dataclass(kw_only=True, eq=False)
class Eavesdropper(FederatedCallback):
    """Tracks one client's model from its uplink alone, by several strategies at once.

    Runs on the wire. It knows when the victim takes part and, as in the paper, starts from the victim's exact model
    after the victim's first round. It never sees the downlink. The strategies read a message as:

    - `raw`: the codes as they are, which is the paper's eavesdropper;
    - `stale`: decoded with the first range, a public setting;
    - `calibrated`: decoded with the scale that has the lowest loss on 100 public examples;
    - `informed`: decoded with the true range;
    - `hold`: nothing. It keeps the warm start, and is what the others must beat.

    Example:
        Trainer(callbacks=[DynamicQuantization(), Eavesdropper()])
    """

    contract = Contract(Stage.WIRE, attack=True)

    client: int = setting(0, "The victim", at_least=0)
    gamma: float = setting(1.0, "Chance of catching each message", at_least=0, at_most=1)
    forgetting: float = setting(0.5, "Under flip, a missed increment is guessed as this times the last", at_least=0)
    strategies: list[Strategy] = setting(list(get_args(Strategy)), "Ways of reading a message")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.strategies:
            raise SettingError(f"strategies is empty; choose from: {', '.join(get_args(Strategy))}")

    def on_federation_start(self, setup: Setup) -> None:
        setup.check_client(self.client, self.key)
        self._setup = setup
        if "calibrated" in self.strategies:
            self._public = setup.public(f"{self.key}'s calibrated strategy").head(MIN_PUBLIC)
        self.victim: Tensor | None = None
        self.estimates: dict[str, Tensor] = {}
        self.increments: dict[str, Tensor] = {}
        self._scores: dict[str, float] | None = None

    def on_local_end(self, turn: Turn) -> None:
        if turn.client == self.client:
            turn.record(self)["victim"] = turn.trained[turn.layout.injected_size :].clone()

    def on_wire(self, message: Message, tap: Tap) -> dict[str, Tensor] | None:
        if message.sender != self.client or not self.estimates or tap.uniform_draw >= self.gamma:
            return None
        read: dict[str, Callable[[], Tensor]] = {
            "raw": message.vector,
            "stale": lambda: tap.decode(message, False),
            "calibrated": lambda: tap.decode(message, False),
            "informed": lambda: tap.decode(message, True),
        }
        start, like = message.layout.injected_size, next(iter(self.estimates.values()))
        readings: dict[str, Tensor] = {
            name: read[name]()[start:].to(like, copy=True) for name in self.strategies if name in read
        }
        if "calibrated" in readings:
            readings["calibrated"] = self._calibrated(readings["calibrated"])
        return readings

    def _calibrated(self, reading: Tensor) -> Tensor:
        split = self._setup.layout.trained_size

        def rescaled(scale: float) -> Tensor:
            return torch.cat([reading[:split] * scale, reading[split:]])

        return rescaled(best_scale(lambda s: self._setup.loss(self._after("calibrated", rescaled(s)), self._public)))

    def _after(self, strategy: str, reading: Tensor) -> Tensor:
        """A strategy's estimate once it has taken a reading in: eq. 4 under FLIP, Appendix C under FLOP."""
        estimate = self.estimates[strategy] + reading if self._setup.protocol == "flip" else reading
        return self._setup.layout.repair(estimate)

    def on_commit(self, commit: Commit) -> None:
        if self.client not in commit.notes.records:
            return
        self.victim, self._scores = commit.notes.records[self.client]["victim"], None
        if not self.estimates:
            self.estimates = dict.fromkeys(self.strategies, self.victim)
            return
        readings = commit.notes.tapped.get(self.client)
        if readings is None:
            readings = {name: self.forgetting * increment for name, increment in self.increments.items()}  # Eq. 3
        if self._setup.protocol == "flip" and self.gamma < 1:
            self.increments = readings
        self.estimates = self.estimates | {name: self._after(name, reading) for name, reading in readings.items()}

    def on_score(self, scoring: Scoring) -> None:
        if not scoring.evaluating or self.victim is None:
            return
        # Nothing moves between the victim's rounds, and each evaluation costs as much as the global model's.
        self._scores = self._scores or self._score(scoring, self.victim)
        for name, value in self._scores.items():
            scoring.log(name, value)

    def _score(self, scoring: Scoring, victim: Tensor) -> dict[str, float]:
        scores = {f"{s}/error": float((e.double() - victim).square().sum()) for s, e in self.estimates.items()}
        test = scoring.data.test
        own = scoring.evaluator.score(victim, test) if test is not None else {}
        if test is None or "accuracy" not in own:
            return scores
        accuracies = {s: scoring.evaluator.score(e, test)["accuracy"] for s, e in self.estimates.items()}
        by_strategy = {f"{strategy}/accuracy": accuracy for strategy, accuracy in accuracies.items()}
        best, held = max(accuracies.values()), accuracies.get("hold", 0.0)
        # The warm start is a gift, so only what the wire adds counts: accuracy, or a copy that is twice as close.
        leaks = best > held + LEAK_MARGIN or min(scores.values()) < scores.get("hold/error", 0) / 4
        verdict = {} if scores.get("hold/error") == 0 else {"leaks": int(leaks)}
        return {"victim_accuracy": own["accuracy"], "accuracy": best, **verdict, **by_strategy, **scores}

    def findings(self, metrics: Mapping[str, Any]) -> Iterable[Finding]:
        if not metrics:
            yield Finding("Eavesdropper", f"Not tested: the victim, client {self.client}, never took part.")
        elif "accuracy" in metrics and "leaks" not in metrics:
            yield Finding("Eavesdropper", f"Not tested: client {self.client} sent nothing after the warm start.")
        elif "accuracy" not in metrics:
            best = min(self.strategies, key=lambda strategy: metrics[f"{strategy}/error"])
            yield Finding("Eavesdropper", f"Came within a squared error of {metrics[f'{best}/error']:.3g} ({best}).")
        else:
            ranked = sorted(self.strategies, key=lambda strategy: -metrics[f"{strategy}/accuracy"])
            others = ", ".join(f"{name} {metrics[f'{name}/accuracy']:.1%}" for name in ranked[1:])
            yield Finding(
                "Eavesdropper",
                ("LEAKS. " if metrics["leaks"] else "The wire added little to its warm start. ")
                + f"Its copy of client {self.client}'s model is {metrics['accuracy']:.1%} accurate ({ranked[0]}); the"
                f" client's own is {metrics['victim_accuracy']:.1%}."
                + (f" Other strategies: {others}." * bool(others)),
            )

    def attack_results(self, metrics: Mapping[str, Any]) -> Iterable[AttackResult]:
        result = partial(
            AttackResult, name=self.key, adversary=Adversary.EAVESDROPPER, leaked="the model", about_individuals=False
        )
        if "leaks" not in metrics:
            yield result(verdict=Verdict.FAILED, detail="the attack had nothing to score in this run")
            return
        yield result(
            verdict=Verdict.LEAKS if metrics.get("worst/leaks", metrics["leaks"]) else Verdict.NOT_BROKEN,
            measure="accuracy of the eavesdropper's copy",
            amount=metrics["accuracy"],
            floor=metrics.get("hold/accuracy"),
            detail=f"copy {metrics['accuracy']:.0%} accurate, the client's own {metrics['victim_accuracy']:.0%}",
        )

    def state_dict(self) -> dict[str, Any]:
        return {"victim": self.victim, "estimates": self.estimates, "increments": self.increments}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.victim = state_dict["victim"]
        self.estimates = state_dict["estimates"]
        self.increments = state_dict["increments"]
        self._scores = None
