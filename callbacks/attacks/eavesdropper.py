"""An outsider who taps clients' uplinks and tracks their models (Chakrabarti and Maity, section 2.4)."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, get_args

import torch
from scipy.stats import norm
from torch import Tensor

import fl_lightning as fl
from fl_lightning import leakage
from fl_lightning.callbacks.attacks.analytic.reader import UpdateReader
from fl_lightning.callbacks.attacks.analytic.scorer import ExtractionScorer, inputs_result, unscored_findings
from fl_lightning.callbacks.attacks.calibration import scale_by_loss, scale_of_model
from fl_lightning.callbacks.attacks.knowledge import Knowledge
from fl_lightning.callbacks.attacks.model_copy import BATCH_SIZE, ModelCopy
from fl_lightning.callbacks.attacks.observations import Observer
from fl_lightning.callbacks.attacks.preprocessing import StepPreprocessing
from fl_lightning.callbacks.attacks.scoring.candidates import originals_of
from fl_lightning.callbacks.attacks.scoring.report import LeakReport
from fl_lightning.callbacks.attacks.sites import SiteAttack, at_site, under, verdict_of
from fl_lightning.tasks import Objective
from fl_lightning.toolkit.data import Samples
from fl_lightning.toolkit.rounds import flatten

Strategy = Literal["raw", "stale", "calibrated", "informed", "hold"]
LEAK_MARGIN = 0.02
READS_UPDATE, HINTS_AT_UPDATE = 5.0, 3.5
"""Standard deviations above chance of a reading's correlation with the update. They allow for many rounds."""
MOST_SEPARATED, CALIBRATION_EXAMPLES = 16, 100
MOST_WEIGHTS = 2**25
"""It keeps several copies of each victim's model."""
CHECKED_UPDATES = 3
"""So many of the victim's first updates are checked for being more than noise."""
FOLLOWS_GRADIENT, LARGEST_SPREAD = 3.1, 0.2
"""Such an update correlates with its examples' gradient so many standard deviations above chance. A model with so few
weights that chance correlations spread more than the second figure cannot be judged."""


@dataclass(kw_only=True)
class Track:
    """What the outsider has made of one victim's messages, beside the truth.

    Args:
        victim: The victim's own model after its last round.
        estimates: Each strategy's copy of it.
        increments: Each strategy's last reading, where messages can be missed.
        correlation: That of the reading which stood out most from chance, in any round.
        holds_data: For the victim's first updates, whether each is more than noise.
        has_leaked: Whether the verdict was "leaks" in any round.
        scores: The copies' on the test set, while they are up to date, since each costs a whole evaluation.
    """

    victim: Tensor
    estimates: dict[str, Tensor]
    increments: dict[str, Tensor] = field(default_factory=dict)
    correlation: leakage.Correlation | None = None
    holds_data: list[bool] = field(default_factory=list)
    has_leaked: bool = False
    scores: dict[str, float] | None = None

    def __post_init__(self) -> None:
        self.correlation = self.correlation and leakage.Correlation(*self.correlation)

    def as_dict(self) -> dict[str, Any]:
        return vars(self) | {"correlation": self.correlation and list(self.correlation), "scores": None}

    def errors(self) -> dict[str, float]:
        """Each copy's squared distance from the victim's model."""
        return {name: float((model.double() - self.victim).square().sum()) for name, model in self.estimates.items()}


@dataclass(kw_only=True, eq=False)
class Eavesdropper(SiteAttack):
    """Taps what a client sends, and tries to copy its model, read its update and find the data in it.

    Runs on the wire. It knows when the victim takes part and, as in the paper, starts from the victim's exact model
    after the victim's first round. It never sees the downlink. The strategies read a message as:

    - `raw`: the codes as they are, which is the paper's eavesdropper;
    - `stale`: decoded with the first range, a public setting;
    - `calibrated`: decoded with the scale that has the lowest loss on public examples, or fits the initial weights;
    - `informed`: decoded with the true range;
    - `hold`: nothing. It keeps the warm start, and is what the others must beat.

    It `leaks` if `update_correlation` is 5 standard errors beyond chance, or 3.5 with a copy that beats `hold` and the
    best constant answer by 2 points, or if a copy has a quarter of `hold`'s `error`, the squared distance from the
    victim. `accuracy` is the best copy's, beside `victim_accuracy`. Other tasks log their main metric, or `loss`.

    Example:
        Trainer(callbacks=[DynamicQuantization(), Eavesdropper()])
    """

    contract = fl.Contract(fl.Stage.WIRE, attack=True)

    gamma: float = fl.setting(1.0, "Chance of catching each message", at_least=0, at_most=1)
    forgetting: float = fl.setting(0.5, "Under flip, a missed increment is guessed as this times the last", at_least=0)
    strategies: list[Strategy] = fl.setting(list(get_args(Strategy)), "Ways of reading a message")
    rebuild: bool = fl.setting(True, "Also rebuild the victim's examples from the first message that it catches")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.strategies:
            raise fl.SettingError(f"strategies is empty; choose from: {', '.join(get_args(Strategy))}")
        self._read_with: Knowledge | None = None
        self._objective = Objective()

    def on_federation_start(self, setup: fl.Setup) -> None:
        self._choose_victims(setup, MOST_WEIGHTS)
        self._objective = Objective() if setup.task is None else setup.task.objective
        self._setup = known = Knowledge.of(setup, StepPreprocessing(setup))
        if "calibrated" in self.strategies:
            self._public = setup.public(f"{self.key}'s calibrated strategy").head(CALIBRATION_EXAMPLES)
        self._leaks = LeakReport(self.key, known, self._victims, prefix="data/")
        if self.rebuild:
            self._reader = UpdateReader(known, searches=1, most=MOST_SEPARATED)
            self._scorer, self._read_with = ExtractionScorer(self._leaks), known
        self.tracks: dict[int, Track] = {}
        self._tapped: list[int] = []
        self._constant: tuple[Samples | None, float | None] = None, None
        """A test set, and what a constant answer scores on it."""

    def on_local_end(self, turn: fl.Turn) -> None:
        # A tap sees who sends, but `on_wire` gets one message at a time.
        self._tapped = self._victims.followed_with(turn.cohort)
        if turn.client in self._tapped:
            start = turn.layout.injected_size
            turn.record(self).update(victim=turn.trained[start:].clone(), received=turn.received[start:])

    def on_wire(self, message: fl.Message, tap: fl.Tap) -> dict[str, Any] | None:
        if message.sender is None or message.sender not in self._tapped or tap.uniform_draw >= self.gamma:
            return None
        track, start, initial = self.tracks.get(message.sender), message.layout.injected_size, self._setup.initial

        def read(strategy: str) -> Tensor:
            return message.vector() if strategy == "raw" else tap.decode(message, strategy == "informed")

        readings = {name: read(name)[start:].to(initial, copy=True) for name in self.strategies if name != "hold"}
        if "calibrated" in readings and track is not None:
            readings["calibrated"] = self._calibrated(track, readings["calibrated"], message.sender, tap.round)
        rebuilt = None
        if self.rebuild and (track is None or track.correlation is None) and readings:
            seen = Observer(self._setup).wire(message, tap, initial, informed="informed" in readings)
            rebuilt = self._reader.read(seen, self._setup.streams.shared(self.key))
        return {"readings": readings, "rebuilt": rebuilt}

    def _calibrated(self, track: Track, reading: Tensor, victim: int, rounds: int) -> Tensor:
        split = self._setup.layout.trained_size

        def rescaled(scale: float) -> Tensor:
            return torch.cat([reading[:split] * scale, reading[split:]])

        def loss(scale: float) -> float:
            return self._setup.loss(self._after(track.estimates["calibrated"], rescaled(scale)), self._public)

        if self._setup.protocol == "flip":
            return rescaled(scale_by_loss(loss))
        optimizer, initial = self._setup.optimizer(self._setup.batchings[victim]), self._setup.initial[:split]
        # Adam's weight decay is no factor, and its steps soon outweigh it.
        is_a_factor = not optimizer.shows_signs or optimizer.option("decoupled_weight_decay")
        kept = 1 + float(optimizer.decay_of(torch.ones(1))) if is_a_factor else 1.0
        return rescaled(scale_of_model(reading[:split], initial * kept**rounds, loss))

    def _after(self, estimate: Tensor, reading: Tensor) -> Tensor:
        """An estimate once it has taken a reading in: eq. 4 under FLIP, Appendix C under FLOP."""
        return self._setup.layout.repair(estimate.to(reading) + reading if self._setup.protocol == "flip" else reading)

    def on_commit(self, commit: fl.Commit) -> None:
        super().on_commit(commit)
        for client, record in commit.notes.records.items():
            self._advance(client, record, commit.notes.tapped.get(client, {}).get("readings"))

    def _advance(self, client: int, record: Mapping[str, Tensor], readings: dict[str, Tensor] | None) -> None:
        track = self.tracks.get(client)
        found = self._correlations(readings or {}, record, self._setup.initial if track is None else track.victim)
        if track is None:
            estimates: dict[str, Tensor] = dict.fromkeys(self.strategies, record["victim"])
            track = self.tracks[client] = Track(victim=record["victim"], estimates=estimates)
        else:
            if readings is None:
                readings = {name: self.forgetting * last for name, last in track.increments.items()}  # Eq. 3
            if self._setup.protocol == "flip" and self.gamma < 1:
                track.increments = readings
            moved = {name: self._after(track.estimates[name], reading) for name, reading in readings.items()}
            track.victim, track.estimates, track.scores = record["victim"], track.estimates | moved, None
        found += [track.correlation] if track.correlation is not None else []
        track.correlation = max(found, key=lambda scored: scored.z, default=None)

    def _correlations(
        self, readings: Mapping[str, Tensor], record: Mapping[str, Tensor], known: Tensor
    ) -> list[leakage.Correlation]:
        """What the readings say about the message, beyond the victim's last model."""
        layout = self._setup.layout
        sent = record["victim"] - record["received"] if self._setup.protocol == "flip" else record["victim"]
        sizes = [math.prod(shape) for _, shape in layout.parameters + layout.buffers]
        # The other strategies differ from these by a scale, which a correlation does not see.
        distinct = {name: readings[name] for name in ("stale", "informed") if name in readings} or readings
        return [leakage.update_correlation(reading, sent, known, sizes) for reading in distinct.values()]

    def on_score(self, scoring: fl.Scoring) -> None:
        super().on_score(scoring)
        if rebuilt := [heard["rebuilt"] for heard in scoring.notes.tapped.values() if heard["rebuilt"]]:
            self._scorer.score(scoring, rebuilt)
        for client, record in scoring.notes.records.items():
            track = self.tracks[client]
            if not any(track.holds_data) and len(track.holds_data) < CHECKED_UPDATES:
                examples, _ = originals_of(scoring.truth(client), self._setup)
                track.holds_data = [*track.holds_data, self._may_hold_data(record, examples.cached())]
        displaced = self.tracks.keys() - set(self._victims.followed)
        if not self.tracks or not (scoring.evaluating or displaced):
            return
        leaks = {client: self._leaks_now(scoring, track) for client, track in self.tracks.items()}
        for client, track in self.tracks.items():
            track.has_leaked |= leaks[client]
        worst = max(dict.fromkeys([*self._victims.followed, *self.tracks]), key=self._severity)
        self.tracks = {client: own for client, own in self.tracks.items() if client not in displaced - {worst}}
        if scoring.evaluating:
            self._log(scoring, worst, leaks=leaks[worst])

    def _may_hold_data(self, record: Mapping[str, Tensor], examples: Samples) -> bool:
        """False only if the update shows no trace of the examples' gradient, where one would have shown."""
        if not len(examples):
            return True
        model, size = ModelCopy(self._setup, record["received"], examples), self._setup.layout.trained_size
        parts = model.gradient(examples.head(2 * BATCH_SIZE).whole()).values()
        update, sizes = (record["victim"] - record["received"])[:size], [part.numel() for part in parts]
        found = leakage.update_correlation(update, flatten(parts), torch.zeros(size), sizes)
        return found.z > FOLLOWS_GRADIENT or found.spread > LARGEST_SPREAD

    def _severity(self, client: int) -> tuple[float, ...]:
        """Rounded, so that the most exposed of the sites that are read equally well is named in every round."""
        if (track := self.tracks.get(client)) is None:
            return (-1,)
        return track.has_leaked, -1 if track.correlation is None else round(track.correlation.value, 1)

    def _threshold(self, deviations: float) -> float:
        """The number of standard deviations that is as rare among all the tapped sites as this one is at one."""
        return float(norm.isf(norm.sf(deviations) / self._victims.tries))

    def _leaks_now(self, scoring: fl.Scoring, track: Track) -> bool:
        # To read noise, however well, is to learn nothing.
        if track.correlation is None or not any(track.holds_data):
            return False
        if track.correlation.z > self._threshold(READS_UPDATE):
            return True
        errors = track.errors()
        if min(errors.values()) < errors.get("hold", 0) / 4:
            return True
        # The warm start is a gift, and noise is accurate by luck, so a better copy counts only beside a real reading.
        if track.correlation.z <= self._threshold(HINTS_AT_UPDATE):
            return False
        scores, metric = track.scores or self._copy_scores(scoring, track), self._objective.main_metric
        if metric not in scores:
            return False
        gain, measure = scores[metric] - scores[f"{metric}_floor"], self._objective.measure(metric)
        margin = LEAK_MARGIN * (1 if measure.percent else abs(scores[f"{metric}_floor"]))
        return (gain if measure.higher_is_better else -gain) > margin

    def _log(self, scoring: fl.Scoring, client: int, *, leaks: bool) -> None:
        track = self.tracks[client]
        metrics: dict[str, Any] = {f"{name}/error": error for name, error in track.errors().items()}
        metrics |= (track.scores or self._copy_scores(scoring, track)) | {"site": scoring.site_name(client)}
        if track.correlation is not None:
            metrics |= {
                "leaks": int(leaks or (track.has_leaked and client not in self._victims.followed)),
                "update_correlation": track.correlation.value,
                "update_correlation_floor": track.correlation.floor(self._threshold(READS_UPDATE)),
            }
        for name, value in metrics.items():
            scoring.log(name, value)

    def _copy_scores(self, scoring: fl.Scoring, track: Track) -> dict[str, float]:
        """By the task's main metric, or else by the module's own loss."""
        test, evaluator, metric = scoring.data.test, scoring.evaluator, self._objective.main_metric
        if not test:
            return {}

        scored: list[tuple[Tensor, float | None]] = []

        def score(weights: Tensor) -> float | None:
            """Without a defence on the wire, most strategies make the very same copy."""
            for other, value in scored:
                if torch.equal(other, weights.to(other)):
                    return value
            value = evaluator.loss(weights, test) if metric == "loss" else evaluator.score(weights, test).get(metric)
            scored.append((weights, value))
            return value

        found = {name: value for name, model in track.estimates.items() if (value := score(model)) is not None}
        if (own := score(track.victim)) is None or not found:
            return {}
        if self._constant[0] is not test:
            predicted = evaluator.predict(track.victim, test)
            self._constant = test, None if predicted is None else self._objective.constant_on(predicted).get(metric)
        blind = [value for value in (found.get("hold"), self._constant[1]) if value is not None]
        track.scores = {f"{name}/{metric}": value for name, value in found.items()} | {f"victim_{metric}": own}
        track.scores |= {metric: self._best(found.values()), f"{metric}_floor": self._best(blind or found.values())}
        return track.scores

    def _best(self, scores: Iterable[float]) -> float:
        sign = 1 if self._objective.measure(self._objective.main_metric).higher_is_better else -1
        return max(scores, key=lambda score: -math.inf if math.isnan(score) else sign * score)

    def findings(self, metrics: Mapping[str, Any]) -> Iterable[fl.Finding]:
        return unscored_findings(self.key, metrics)

    def attack_results(self, metrics: Mapping[str, Any]) -> Iterable[fl.AttackResult]:
        result = partial(
            fl.AttackResult,
            name=self.key,
            adversary=fl.Adversary.EAVESDROPPER,
            leaked="the model",
            measure="correlation of the tap's reading with the update",
            about_individuals=False,
            needs_control=False,
        )
        if "leaks" in metrics:
            amount, floor = metrics.get("update_correlation"), metrics.get("update_correlation_floor")
            details = [] if amount is None else [f"update read at a correlation of {amount:.2f} (chance {floor:.2f})"]
            if (metric := self._objective.main_metric) in metrics:
                measure, own = self._objective.measure(metric), metrics[f"victim_{metric}"]
                best = max(self.strategies, key=lambda strategy: metrics.get(f"{strategy}/{metric}") == metrics[metric])
                copied = f"its copy has {measure.words} {measure.figure(metrics[metric])} ({best})"
                details += [f"{copied}, the client's own model {measure.figure(own)}"]
            verdict = verdict_of(metrics.get("worst/leaks", metrics["leaks"]))
            yield result(verdict=verdict, amount=amount, floor=floor, detail="; ".join(details) + at_site(metrics))
        else:
            yield result(verdict=fl.Verdict.FAILED, detail="it caught no message" if metrics else "no victim took part")
        if self.rebuild:
            inputs = inputs_result(
                f"{self.key}_data", fl.Adversary.EAVESDROPPER, self._read_with, under("data/", metrics), "data/"
            )
            # A tap that cannot read the update leaves nothing to invert, on any model.
            yield replace(inputs, needs_control=bool(metrics.get("worst/leaks", True)))

    def state_dict(self) -> dict[str, Any]:
        tracks = {client: own.as_dict() for client, own in self.tracks.items()}
        return super().state_dict() | self._leaks.state_dict() | {"tracks": tracks}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._leaks.load_state_dict(state_dict)
        self.tracks = {client: Track(**stored) for client, stored in state_dict["tracks"].items()}
