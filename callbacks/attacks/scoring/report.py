"""Scores what an attack rebuilt against the ground truth, and gives the verdict."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from scipy.stats import binom
from torch import Tensor

from fl_lightning import (
    Adversary,
    ArraySamples,
    AttackResult,
    Finding,
    Ledger,
    Samples,
    Scoring,
    Verdict,
    labels_of,
    leakage,
)
from fl_lightning.callbacks.attacks.knowledge import PixelRange
from fl_lightning.callbacks.attacks.scoring import guarantees
from fl_lightning.callbacks.attacks.scoring.candidates import Attempt, Scored, Subject, score, share
from fl_lightning.callbacks.attacks.scoring.display import show
from fl_lightning.leakage.matching import DECOYS
from fl_lightning.leakage.scores import blind_reconstructions
from fl_lightning.privacy.auditing import rate_at_least, rate_at_most

SIGNIFICANCE = 0.005
"""Re-identification counts as a leak when chance would reach it less often than this, in all the attack's tries."""


@dataclass(kw_only=True)
class LeakReport:
    """Logs the worst leak among a round's attempts, and keeps that of the worst round.

    Args:
        attack: The attack's key.
        ledger: Holds the statements that the leak is held against.
        public: Decoys, beside the test set.
        rounds: How many rounds are attacked, since each is another try.
        prefix: Goes before the name of every metric.
        lpips: Loads the perceptual distance, once there are images to score.
        worst: The scores of the round that leaked most.
        other_leaks: For labels and for tokens, the worst round's verdict, amount and floor.
    """

    attack: str
    ledger: Ledger
    public: Samples | None
    rounds: int = 1
    prefix: str = ""
    lpips: Callable[[], leakage.Lpips | None] = lambda: None
    worst: dict[str, Any] = field(default_factory=dict)
    other_leaks: dict[str, list[float]] = field(default_factory=dict)

    def add(self, scoring: Scoring, attempts: Sequence[Attempt], subject: Subject) -> None:
        """Scores one round. The floor is the best of as many tries on no information."""
        decoys = [subject.read(samples.head(DECOYS)) for samples in (scoring.data.test, self.public) if samples]
        shapes = [own.images.shape[1:] for attempt in attempts for own in attempt.candidates.values()]
        if not shapes:
            return
        crowd = leakage.Crowd(torch.cat(decoys) if decoys else torch.full((1, *shapes[0]), 0.5))
        results = [result for attempt in attempts if (result := score(scoring, attempt, subject, crowd))]
        if not results:
            return
        best = max(results, key=lambda result: _rank(result.every))
        scores = self._scores(scoring, best, subject, crowd, max(result.floor for result in results))
        metrics = self._metrics(results, scores, subject) | {"attacker": best.attempt.name}
        if not decoys:
            metrics["no_decoys"] = 1
        if reason := self._refutation(scoring, best, crowd):
            metrics["refutation"] = reason
        if not self.worst or _severity(metrics) >= _severity(self.worst):
            self.worst = metrics | {"round": scoring.round}
        for result in results:
            metrics[f"{result.attempt.name}/recovered"] = share(result.every.recovered) * (subject.kind != "features")
            metrics[f"{result.attempt.name}/reidentified"] = share(result.every.reidentified)
        for name in ("leaks", "recovered", "reidentified", "reidentified_floor"):
            metrics[f"worst/{name}"] = self.worst[name]
        for name, value in metrics.items():
            scoring.log(self.prefix + name, value)
        show(scoring, best, scores, subject, self.prefix)

    def finding(self, heading: str, who: str) -> Finding:
        """The worst round in plain words."""
        worst = self.worst
        subject, picked = worst.get("subject", "images"), f"{worst['reidentified']:.0%}"
        crowd = f"out of a crowd (chance: {worst['reidentified_floor']:.0%})"
        figures = f"rebuilt {_percent(worst['recovered'])} of {worst['images']} {subject} almost exactly,"
        figures += f" and picked {picked}"
        detail = f"round {worst['round']}, {worst['attacker']}"
        if subject == "features":
            figures = f"read features that pick {picked} of {worst['images']} examples"
            crowd += _exact_features(worst)
        else:
            detail += f"; PSNR {worst['psnr']:.1f} dB against {worst['psnr_floor']:.1f} blind"
        opening = f"LEAKS. The {who}" if worst["leaks"] else "The attack failed here, which is no proof of privacy. It"
        return Finding(heading, f"{opening} {figures} {crowd} ({detail}).")

    def _scores(
        self, scoring: Scoring, best: Scored, subject: Subject, crowd: leakage.Crowd, floor: float
    ) -> leakage.Scores:
        tries = {client: own.trusted for client, own in best.attempt.candidates.items()}
        blind = [blind_reconstructions(own.originals, crowd, tries[client]) for client, own in best.found.items()]
        joined = [leakage.Reconstructions.joined(parts) for parts in zip(*blind, strict=True)]
        if subject.kind != "images" or subject.pixels is None:
            return leakage.Scores.of(best.every, joined, floor)
        truth = [samples for sets in best.truth.values() for samples in sets]
        return leakage.Scores.of(best.every, joined, floor, self.lpips(), *_classifier(scoring, truth, subject.pixels))

    def _metrics(self, results: Sequence[Scored], scores: leakage.Scores, subject: Subject) -> dict[str, Any]:
        picked = max((result.every.reidentified for result in results), key=share)
        chance = max(max(result.floor, result.chance) for result in results)
        by_chance = binom.sf(int(picked.sum()) - 1, len(picked), chance)
        metrics: dict[str, Any] = scores.means() | {"reidentified": share(picked)}
        leaks = (
            metrics["recovered"] > metrics["recovered_floor"] or by_chance < SIGNIFICANCE / len(results) / self.rounds
        )
        if subject.kind != "images":
            del metrics["ssim"], metrics["ssim_floor"]
        if subject.kind == "features":
            metrics |= {"features_recovered": metrics["recovered"], "recovered": 0.0, "recovered_floor": 0.0}
        return metrics | {"leaks": int(leaks), "images": len(scores.reconstructions.psnr), "subject": subject.kind}

    def _refutation(self, scoring: Scoring, best: Scored, crowd: leakage.Crowd) -> str | None:
        """Whether more examples came out than a stated epsilon allows (Hayes, Mahloujifar and Balle 2023)."""
        statements, rates = guarantees.covering(self.ledger, at_server=True), []
        risk = guarantees.RISK / len(best.found)
        for client, found in best.found.items() if statements else ():
            own, used = best.attempt.candidates[client], len(found.originals)
            # An epsilon that rests on sampling bounds the share of all records, not of those that were drawn.
            records = sum(len(scoring.data.clients[owner]) for owner in own.clients or [client])
            blind = blind_reconstructions(found.originals, crowd, len(crowd.images))[-1]
            copies = rate_at_most(int(blind.recovered.sum()), used, risk)
            # To know only what the client's examples are like in general makes a guess land on one of them.
            lands = rate_at_most(crowd.lookalikes(found.originals), used, risk)
            picks = 1 - (1 - lands / used) ** len(own.images[: own.guesses])
            for hits, false_alarms in ((found.recovered, copies), (found.reidentified, picks)):
                rates.append((rate_at_least(int(hits.sum()), records, risk), false_alarms))
        return guarantees.refute(self.ledger, statements, self.attack, rates)


def result_of(
    name: str, adversary: Adversary, leaked: str, metrics: Mapping[str, Any], prefix: str = ""
) -> AttackResult:
    """The verdict in the metrics that a `LeakReport` logged."""
    own = {metric.removeprefix(prefix): value for metric, value in metrics.items() if metric.startswith(prefix)}
    measure = f"share of {leaked} rebuilt or picked out"
    result = partial(AttackResult, name=name, adversary=adversary, leaked=leaked, measure=measure)
    if "worst/recovered" not in own:
        return result(verdict=Verdict.FAILED, detail="the attack had nothing to score in this run")
    rebuilt, picked = own["worst/recovered"], own["worst/reidentified"]
    chance, subject = own.get("worst/reidentified_floor", own["reidentified_floor"]), own.get("subject", "images")
    detail = f"{_percent(rebuilt)} of {subject} rebuilt, {picked:.0%} picked out (chance {chance:.0%})"
    if subject == "features":
        detail = f"{picked:.0%} of examples picked out by their features (chance {chance:.0%}){_exact_features(own)}"
    verdict = Verdict.LEAKS if own["worst/leaks"] else Verdict.NOT_BROKEN
    if verdict is Verdict.NOT_BROKEN and own.get("diverged"):
        verdict, detail = Verdict.FAILED, f"some of the attack's settings diverged; the others: {detail}"
    elif verdict is Verdict.NOT_BROKEN and own.get("no_decoys") and picked > chance:
        verdict, detail = Verdict.FAILED, f"{detail}; to judge that, it needs held-out examples as decoys"
    return guarantees.with_refutation(
        result(verdict=verdict, amount=max(rebuilt, picked), floor=chance, detail=detail), own
    )


def _percent(part: float) -> str:
    """One exact copy among hundreds is a leak, and must not read as 0%."""
    return f"{100 * part:.1g}%" if 0 < part < 0.009 else f"{part:.0%}"


def _exact_features(metrics: Mapping[str, Any]) -> str:
    copied = metrics.get("features_recovered")
    return f", and the features of {_percent(copied)} copied exactly" if copied else ""


def _classifier(scoring: Scoring, truth: list[Samples], pixels: PixelRange) -> tuple[Callable | None, Tensor | None]:
    """The global model as a function of images, and the originals' labels, where it classifies images alone."""
    labels = [labels_of(samples.whole()) for samples in truth]
    known = scoring.evaluator.predict(scoring.weights, truth[0].head(1))
    if known is None or any(part is None for part in labels):
        return None, None
    stacked = torch.cat([part.cpu().long() for part in labels if part is not None])
    stacked = stacked.flatten() if known[1].ndim == 1 else stacked

    def logits(images: Tensor) -> Tensor | None:
        predicted = scoring.evaluator.predict(scoring.weights, ArraySamples.of(pixels.from_unit(images), stacked))
        return None if predicted is None else predicted[0]

    def classify(images: Tensor) -> Tensor:
        output = logits(images)
        assert output is not None
        return output.argmax(1) if stacked.ndim == 1 else (output > 0).long()

    return (None, None) if logits(pixels.images(truth[0].head(1))) is None else (classify, stacked)


def _rank(found: leakage.Reconstructions) -> tuple[float, ...]:
    return share(found.recovered), share(found.reidentified), float(found.psnr.mean())


def _severity(metrics: Mapping[str, Any]) -> tuple[float, ...]:
    return metrics["leaks"], metrics["recovered"], metrics["reidentified"]
