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
    leakage,
    setting,
)
from fl_lightning.callbacks.attacks.analytic.reader import UpdateReader
from fl_lightning.callbacks.attacks.analytic.scorer import ReadingScorer, inputs_result
from fl_lightning.callbacks.attacks.knowledge import public_if_any
from fl_lightning.callbacks.attacks.layers import Layers
from fl_lightning.callbacks.attacks.observations import Observer
from fl_lightning.callbacks.attacks.scoring.report import LeakReport
from fl_lightning.callbacks.attacks.scoring.signal import may_hold_data

Strategy = Literal["raw", "stale", "calibrated", "informed", "hold"]
LEAK_MARGIN = 0.02
READS_UPDATE, HINTS_AT_UPDATE = 5.0, 3.5
"""Standard deviations above chance of a reading's correlation with the update. They allow for many rounds."""
MOST_SEPARATED = 16
CHECKED_UPDATES = 3
"""So many of the victim's first updates are checked for being more than noise."""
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
    """Taps what one client sends, and tries to copy its model, read its update and find the data in it.

    Runs on the wire. It knows when the victim takes part and, as in the paper, starts from the victim's exact model
    after the victim's first round. It never sees the downlink. The strategies read a message as:

    - `raw`: the codes as they are, which is the paper's eavesdropper;
    - `stale`: decoded with the first range, a public setting;
    - `calibrated`: decoded with the scale that has the lowest loss on 100 public examples;
    - `informed`: decoded with the true range;
    - `hold`: nothing. It keeps the warm start, and is what the others must beat.

    Args:
        client: The victim.
        gamma: The chance of catching each message.
        forgetting: Under FLIP, a missed increment is guessed as this times the last.
        strategies: Those to try. Only `calibrated` needs a public split.
        rebuild: Whether to run analytic inversion on the first message that it catches.

    Example:
        Trainer(callbacks=[DynamicQuantization(), Eavesdropper()])
    """

    contract = Contract(Stage.WIRE, attack=True)

    client: int = setting(0, "The victim", at_least=0)
    gamma: float = setting(1.0, "Chance of catching each message", at_least=0, at_most=1)
    forgetting: float = setting(0.5, "Under flip, a missed increment is guessed as this times the last", at_least=0)
    strategies: list[Strategy] = setting(list(get_args(Strategy)), "Ways of reading a message")
    rebuild: bool = setting(True, "Also rebuild the victim's examples from the first message that it catches")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.strategies:
            raise SettingError(f"strategies is empty; choose from: {', '.join(get_args(Strategy))}")
        self._layers: Layers | None = None

    def on_federation_start(self, setup: Setup) -> None:
        setup.check_client(self.client, self.key)
        self._setup, public = setup, public_if_any(setup)
        if "calibrated" in self.strategies:
            self._public = setup.public(f"{self.key}'s calibrated strategy").head(MIN_PUBLIC)
        self._leaks = LeakReport(attack=self.key, ledger=setup.ledger, public=public, prefix="data/")
        if self.rebuild:
            self._reader = UpdateReader(setup, public, searches=1, most=MOST_SEPARATED)
            self._layers = self._reader.layers
            self._scorer = ReadingScorer(setup=setup, layers=self._layers, report=self._leaks)
        self.victim: Tensor | None = None
        self.estimates: dict[str, Tensor] = {}
        self.increments: dict[str, Tensor] = {}
        self.correlation: leakage.Correlation | None = None
        """That of the reading which stood out most from chance, in any round."""
        self._holds_data: list[bool] = []
        self._scores: dict[str, float] | None = None

    def on_local_end(self, turn: Turn) -> None:
        if turn.client == self.client:
            start = turn.layout.injected_size
            turn.record(self).update(victim=turn.trained[start:].clone(), received=turn.received[start:])

    def on_wire(self, message: Message, tap: Tap) -> dict[str, Any] | None:
        if message.sender != self.client or tap.uniform_draw >= self.gamma:
            return None
        read: dict[str, Callable[[], Tensor]] = {
            "raw": message.vector,
            "stale": lambda: tap.decode(message, False),
            "calibrated": lambda: tap.decode(message, False),
            "informed": lambda: tap.decode(message, True),
        }
        start, initial = message.layout.injected_size, self._setup.initial
        readings = {name: read[name]()[start:].to(initial, copy=True) for name in self.strategies if name in read}
        if "calibrated" in readings and self.estimates:
            readings["calibrated"] = self._calibrated(readings["calibrated"])
        rebuilt = None
        if self.rebuild and self.correlation is None and readings:
            seen = Observer(self._setup).wire(message, tap, initial, informed="informed" in readings)
            rebuilt = self._reader.read(seen, self._setup.streams.shared(self.key))
        return {"readings": readings, "rebuilt": rebuilt}

    def _calibrated(self, reading: Tensor) -> Tensor:
        split = self._setup.layout.trained_size

        def rescaled(scale: float) -> Tensor:
            return torch.cat([reading[:split] * scale, reading[split:]])

        return rescaled(best_scale(lambda s: self._setup.loss(self._after("calibrated", rescaled(s)), self._public)))

    def _after(self, strategy: str, reading: Tensor) -> Tensor:
        """A strategy's estimate once it has taken a reading in: eq. 4 under FLIP, Appendix C under FLOP."""
        estimate = self.estimates[strategy].to(reading) + reading if self._setup.protocol == "flip" else reading
        return self._setup.layout.repair(estimate)

    def on_commit(self, commit: Commit) -> None:
        if self.client not in commit.notes.records:
            return
        record, readings = commit.notes.records[self.client], commit.notes.tapped.get(self.client, {}).get("readings")
        self._compare(readings or {}, record)
        self.victim, self._scores = record["victim"], None
        if not self.estimates:
            self.estimates = dict.fromkeys(self.strategies, record["victim"])
            return
        if readings is None:
            readings = {name: self.forgetting * increment for name, increment in self.increments.items()}  # Eq. 3
        if self._setup.protocol == "flip" and self.gamma < 1:
            self.increments = readings
        self.estimates = self.estimates | {name: self._after(name, reading) for name, reading in readings.items()}

    def _compare(self, readings: Mapping[str, Tensor], record: Mapping[str, Tensor]) -> None:
        """Scores the readings by what they say about the message, beyond the victim's last model."""
        layout = self._setup.layout
        sent = record["victim"] - record["received"] if self._setup.protocol == "flip" else record["victim"]
        known = self._setup.initial if self.victim is None else self.victim
        sizes = [math.prod(shape) for _, shape in layout.parameters + layout.buffers]
        # The other strategies differ from these by a scale, which a correlation does not see.
        distinct = {name: readings[name] for name in ("stale", "informed") if name in readings} or readings
        found = [leakage.update_correlation(reading, sent, known, sizes) for reading in distinct.values()]
        if found:
            self.correlation = max([*found, *filter(None, [self.correlation])], key=lambda scored: scored.z)

    def on_score(self, scoring: Scoring) -> None:
        if rebuilt := scoring.notes.tapped.get(self.client, {}).get("rebuilt"):
            self._scorer.score(scoring, [rebuilt])
        record = scoring.notes.records.get(self.client)
        if record and not any(self._holds_data) and len(self._holds_data) < CHECKED_UPDATES:
            examples = scoring.trained_on(self.client)
            self._holds_data = [
                *self._holds_data,
                may_hold_data(self._setup, record["received"], record["victim"], examples),
            ]
        if not scoring.evaluating or self.victim is None:
            return
        # Nothing moves between the victim's rounds, and each evaluation costs as much as the global model's.
        self._scores = self._scores or self._score(scoring, self.victim)
        for name, value in self._scores.items():
            scoring.log(name, value)

    def _score(self, scoring: Scoring, victim: Tensor) -> dict[str, float]:
        errors = {name: float((model.double() - victim).square().sum()) for name, model in self.estimates.items()}
        scores = {f"{name}/error": error for name, error in errors.items()} | self._accuracies(scoring, victim)
        if self.correlation is None:
            return scores
        # The warm start is a gift, and noise is accurate by luck, so a better copy counts only beside a real reading.
        more_accurate = scores.get("accuracy", 0) > scores.get("accuracy_floor", 0) + LEAK_MARGIN
        leaks = self.correlation.z > (HINTS_AT_UPDATE if more_accurate else READS_UPDATE)
        leaks = leaks or min(errors.values()) < errors.get("hold", 0) / 4
        return scores | {
            # To read noise, however well, is to learn nothing.
            "leaks": int(leaks and any(self._holds_data)),
            "update_correlation": self.correlation.value,
            "update_correlation_floor": self.correlation.floor(READS_UPDATE),
        }

    def _accuracies(self, scoring: Scoring, victim: Tensor) -> dict[str, float]:
        test, evaluator = scoring.data.test, scoring.evaluator
        own = evaluator.score(victim, test) if test is not None else {}
        if test is None or "accuracy" not in own:
            return {}
        accuracies = {name: evaluator.score(model, test)["accuracy"] for name, model in self.estimates.items()}
        predicted = evaluator.predict(victim, test)
        constant = 0.0 if predicted is None else float((predicted[1] == predicted[1].mode(0).values).double().mean())
        return {f"{name}/accuracy": accuracy for name, accuracy in accuracies.items()} | {
            "victim_accuracy": own["accuracy"],
            "accuracy": max(accuracies.values()),
            "accuracy_floor": max(accuracies.get("hold", 0.0), constant),
        }

    def findings(self, metrics: Mapping[str, Any]) -> Iterable[Finding]:
        if "leaks" not in metrics:
            cause = f"it caught no message of client {self.client}"
            yield Finding(
                "Eavesdropper", f"Not tested: {cause if metrics else f'client {self.client} never took part'}."
            )
            return
        leaks = metrics.get("worst/leaks", metrics["leaks"])
        text = "LEAKS." if leaks else "The wire told it nothing clear, which is no proof of privacy."
        if "update_correlation" in metrics:
            text += f" Its reading of client {self.client}'s update has a correlation of"
            text += f" {metrics['update_correlation']:.2f} (chance: up to {metrics['update_correlation_floor']:.2f})."
        if "accuracy" in metrics:
            ranked = sorted(self.strategies, key=lambda strategy: -metrics[f"{strategy}/accuracy"])
            others = ", ".join(f"{name} {metrics[f'{name}/accuracy']:.1%}" for name in ranked[1:])
            text += f" Its copy of the model is {metrics['accuracy']:.1%} accurate ({ranked[0]}); the client's own is"
            text += f" {metrics['victim_accuracy']:.1%}." + f" Other strategies: {others}." * bool(others)
        yield Finding("Eavesdropper", text)
        if self.rebuild:
            yield from self._scorer.findings("Eavesdropper's data", "tap", metrics)

    def attack_results(self, metrics: Mapping[str, Any]) -> Iterable[AttackResult]:
        result = partial(
            AttackResult,
            name=self.key,
            adversary=Adversary.EAVESDROPPER,
            leaked="the model",
            measure="correlation of the tap's reading with the update",
            about_individuals=False,
        )
        if "leaks" in metrics:
            amount, floor = metrics.get("update_correlation"), metrics.get("update_correlation_floor")
            details = [f"update read at a correlation of {amount:.2f}"] if amount is not None else []
            if "accuracy" in metrics:
                details += [
                    f"copy {metrics['accuracy']:.0%} accurate, the client's own {metrics['victim_accuracy']:.0%}"
                ]
            verdict = Verdict.LEAKS if metrics.get("worst/leaks", metrics["leaks"]) else Verdict.NOT_BROKEN
            yield result(verdict=verdict, amount=amount, floor=floor, detail="; ".join(details))
        else:
            yield result(verdict=Verdict.FAILED, detail="the attack had nothing to score in this run")
        if self.rebuild:
            yield inputs_result(f"{self.key}_data", Adversary.EAVESDROPPER, self._layers, metrics, "data/")

    def state_dict(self) -> dict[str, Any]:
        return {
            "victim": self.victim,
            "estimates": self.estimates,
            "increments": self.increments,
            "correlation": None if self.correlation is None else list(self.correlation),
            "holds_data": self._holds_data,
            "worst": self._leaks.worst,
            "other_leaks": self._leaks.other_leaks,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.victim = state_dict["victim"]
        self.estimates = state_dict["estimates"]
        self.increments = state_dict["increments"]
        self.correlation = leakage.Correlation(*stored) if (stored := state_dict.get("correlation")) else None
        self._leaks.worst, self._leaks.other_leaks = (
            state_dict.get("worst", {}),
            dict(state_dict.get("other_leaks", {})),
        )
        self._holds_data, self._scores = state_dict.get("holds_data", []), None
