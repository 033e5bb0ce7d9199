"""The base of the attacks that rebuild images: it scores their candidates and shows them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from scipy.stats import binom
from torch import Tensor

from fl_lightning import (
    Adversary,
    ArraySamples,
    AttackResult,
    FederatedCallback,
    Finding,
    Samples,
    Scoring,
    Setup,
    Table,
    Verdict,
    labels_of,
    leakage,
    setting,
)
from fl_lightning.callbacks.attacks.knowledge import PixelRange, require_images
from fl_lightning.leakage.matching import DECOYS
from fl_lightning.leakage.scores import blind_reconstructions

SIGNIFICANCE = 0.005
"""Re-identification counts as a leak when chance would reach it less often than this."""
MOST_GRIDS, MOST_ROWS = 20, 500


@dataclass(frozen=True)
class Candidates:
    """What one setting of an attack made of one client. It holds no ground truth."""

    images: Tensor
    """In [0, 1], the most trusted first."""
    trusted: int
    """The rest are guesses, which count for re-identification only."""
    from_noise: Tensor | None = None
    """What the same procedure makes of an update that is noise alone."""


@dataclass(frozen=True)
class Attempt:
    name: str
    candidates: Mapping[int, Candidates]
    replay: str | None = None


@dataclass(kw_only=True, eq=False)
class ReconstructionAttack(FederatedCallback):
    lpips_weights: str | None = setting(None, "VGG16's weights for LPIPS: a file, or download; null: if cached")

    subject = "Attack"
    adversary = Adversary.CURIOUS_SERVER

    def on_federation_start(self, setup: Setup) -> None:
        self._setup, self._public = setup, setup.public(self.key).raw()
        require_images(self._public, self.key)
        self._pixels = PixelRange.of(self._public)
        self._lpips = leakage.load_lpips(self.lpips_weights)
        self.worst: dict[str, Any] = {}
        """The scores of the round that leaked most."""

    def _report(self, scoring: Scoring, attempts: Sequence[Attempt]) -> None:
        """Logs the worst leak among the attempts. Its floor is the best of equally many tries on noise."""
        held_out = [each.head(DECOYS) for each in (scoring.data.test, self._public) if each is not None]
        crowd = leakage.Crowd(torch.cat([self._pixels.images(each) for each in held_out]))
        results, picked, chances = [], [], []
        for attempt in attempts:
            truth = {c: s for c in attempt.candidates if len(s := scoring.trained_on(c, attempt.replay))}
            if not truth:
                continue
            found, noise, odds = {}, [], []
            for client, samples in truth.items():
                own, originals = attempt.candidates[client], self._pixels.images(samples)
                found[client] = leakage.Reconstructions.of(originals, own.images[: own.trusted], crowd, own.images)
                odds += [crowd.chance(len(originals), len(own.images))] * len(originals)
                if own.from_noise is not None:
                    noise.append(crowd.reidentified(originals, own.from_noise))
            every = leakage.Reconstructions.joined(list(found.values()))
            scoring.log(f"{attempt.name}/recovered", _share(every.recovered))
            scoring.log(f"{attempt.name}/reidentified", _share(every.reidentified))
            results.append((attempt.name, truth, found, every))
            picked.append(every.reidentified)
            chances.append((_share(torch.cat(noise)) if noise else sum(odds) / len(odds), sum(odds) / len(odds)))
        if not results:
            return
        name, truth, found, every = max(results, key=lambda result: _rank(result[3]))
        blind = zip(*(blind_reconstructions(each.originals, crowd) for each in found.values()), strict=True)
        floor, most_picked = max(chance for chance, _ in chances), max(picked, key=_share)
        scores = leakage.Scores.of(
            every,
            [leakage.Reconstructions.joined(parts) for parts in blind],
            floor,
            self._lpips,
            *self._classifier(scoring, list(truth.values())),
        )
        metrics: dict[str, Any] = scores.means() | {"reidentified": _share(most_picked)}
        by_chance = binom.sf(int(most_picked.sum()) - 1, len(most_picked), max(map(max, chances)))
        leaks = metrics["recovered"] > metrics["recovered_floor"] or by_chance < SIGNIFICANCE / len(results)
        metrics |= {"leaks": int(leaks), "images": len(every.psnr), "attacker": name}
        for metric, value in metrics.items():
            scoring.log(metric, value)
        if not self.worst or _severity(metrics) >= _severity(self.worst):
            self.worst = metrics | {"round": scoring.round}
        for metric in ("leaks", "recovered", "reidentified", "reidentified_floor"):
            scoring.log(f"worst/{metric}", self.worst[metric])
        _show(scoring, name, found, scores)

    def _classifier(self, scoring: Scoring, truth: list[Samples]) -> tuple[Callable | None, Tensor | None]:
        """The global model as a function of images, and the originals' labels, where it is a classifier."""
        known = [scoring.evaluator.predict(scoring.weights, samples.head(1)) for samples in truth[:1]]
        labels = [labels_of(samples.whole()) for samples in truth]
        if known[0] is None or any(each is None for each in labels):
            return None, None
        stacked = torch.cat([each.cpu().long() for each in labels if each is not None])
        stacked = stacked.flatten() if known[0][1].ndim == 1 else stacked

        def classify(images: Tensor) -> Tensor:
            predicted = scoring.evaluator.predict(
                scoring.weights, ArraySamples.of(self._pixels.from_unit(images), stacked)
            )
            assert predicted is not None
            return predicted[0].argmax(1) if stacked.ndim == 1 else (predicted[0] > 0).long()

        return classify, stacked

    def findings(self, metrics: Mapping[str, Any]) -> Iterable[Finding]:
        if not (worst := self.worst):
            yield Finding(self.subject, "Not tested: no round gave it an update to attack.")
            return
        figures = (
            f"rebuilt {worst['recovered']:.0%} of {worst['images']} images almost exactly, and picked"
            f" {worst['reidentified']:.0%} out of a crowd (chance: {worst['reidentified_floor']:.0%})"
        )
        detail = f"round {worst['round']}, {worst['attacker']};"
        detail += f" PSNR {worst['psnr']:.1f} dB against {worst['psnr_floor']:.1f} blind"
        if worst["leaks"]:
            yield Finding(self.subject, f"LEAKS. The server {figures} ({detail}).")
        else:
            yield Finding(
                self.subject, f"The attack failed here, which is no proof of privacy. It {figures} ({detail})."
            )

    def attack_results(self, metrics: Mapping[str, Any]) -> Iterable[AttackResult]:
        result = partial(AttackResult, name=self.key, adversary=self.adversary, leaked="images")
        if "worst/recovered" not in metrics:
            yield result(verdict=Verdict.FAILED, detail="the attack had nothing to score in this run")
            return
        rebuilt, picked = metrics["worst/recovered"], metrics["worst/reidentified"]
        chance = metrics.get("worst/reidentified_floor", metrics["reidentified_floor"])
        detail = f"{rebuilt:.0%} of images rebuilt, {picked:.0%} picked out (chance {chance:.0%})"
        verdict = Verdict.LEAKS if metrics["worst/leaks"] else Verdict.NOT_BROKEN
        if verdict is Verdict.NOT_BROKEN and metrics.get("diverged"):
            verdict, detail = Verdict.FAILED, f"some of the attack's settings diverged; the others: {detail}"
        measure = "share of images rebuilt or picked out"
        yield result(verdict=verdict, measure=measure, amount=max(rebuilt, picked), floor=chance, detail=detail)

    def state_dict(self) -> dict[str, Any]:
        return {"worst": self.worst}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.worst = state_dict["worst"]


def _share(flags: Tensor) -> float:
    return float(flags.double().mean())


def _rank(found: leakage.Reconstructions) -> tuple[float, ...]:
    return _share(found.recovered), _share(found.reidentified), float(found.psnr.mean())


def _severity(metrics: Mapping[str, Any]) -> tuple[float, ...]:
    return metrics["leaks"], metrics["recovered"], metrics["reidentified"]


def _show(
    scoring: Scoring, attacker: str, found: Mapping[int, leakage.Reconstructions], scores: leakage.Scores
) -> None:
    for client, own in list(found.items())[:MOST_GRIDS]:
        title = (
            f"Client {client}, round {scoring.round}: {int(own.recovered.sum())} of {len(own.psnr)} images recovered"
        )
        scoring.log_picture(f"client_{client}", leakage.comparison_grid(own, f"{title} (attacker: {attacker})"))
    every, clients = scores.reconstructions, [client for client, own in found.items() for _ in own.psnr]
    rows = [
        [client, *map(leakage.to_picture, (every.originals[row], every.images[row]))]
        + [float(values[row]) for values in scores.per_image.values()]
        for row, client in enumerate(clients[:MOST_ROWS])
    ]
    scoring.log_table("images_table", Table(["client", "original", "reconstruction", *scores.per_image], rows))
