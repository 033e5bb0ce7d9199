"""Scores what an attack rebuilt against the ground truth, and gives the verdict."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from operator import attrgetter
from typing import Any

import torch
from scipy.stats import binom
from torch import Tensor

from fl_lightning import Adversary, AmountScale, AttackResult, Scoring, Verdict, leakage
from fl_lightning.callbacks.attacks.examples import InputScale, Transferred
from fl_lightning.callbacks.attacks.knowledge import Knowledge
from fl_lightning.callbacks.attacks.scoring import guarantees
from fl_lightning.callbacks.attacks.scoring.candidates import Candidates, Matched, match, share
from fl_lightning.callbacks.attacks.scoring.display import show
from fl_lightning.callbacks.attacks.sites import TOGETHER, at_site, patients_with_repeats, under, verdict_of
from fl_lightning.leakage import DECOYS, Reconstructions
from fl_lightning.privacy import rate_at_least, rate_at_most
from fl_lightning.tasks import Image, Scored
from fl_lightning.toolkit.batches import map_inputs
from fl_lightning.toolkit.data import Samples
from fl_lightning.toolkit.rounds import Victims

SIGNIFICANCE = 0.005
"""Re-identification counts as a leak when chance would reach it less often than this, in all the attack's tries."""
HINT = 0.1
"""Certain guesses that chance would match less often than this prove no leak, but rule out "not broken"."""
TOO_FEW = "its guesses point at the site's examples, and there are too few of them or of the decoys to rule out chance"
NO_DECOYS = "to judge that, it needs held-out examples as decoys"
COMMON = "most records equal a held-out one, so a copy cannot be told from a guess"
UNLIKE = "the held-out examples are too unlike the site's to serve as decoys; hold some of the site's own out"


@dataclass(frozen=True)
class SiteLeak:
    """What one setting got of one site's records, or of several sites' together.

    Args:
        parts: The setting's candidates, of every site that it attacked.
        client: None for all of those.
        risk: That it is taken for a leak by chance.
    """

    parts: Sequence[Matched]
    client: int | None
    risk: float

    @property
    def setting(self) -> str:
        return self.parts[0].candidates.setting

    @cached_property
    def rows(self) -> Tensor:
        owners = torch.cat([own.owners for own in self.parts])
        return torch.ones_like(owners, dtype=torch.bool) if self.client is None else owners == self.client

    def mean(self, column: Callable[[Matched], Tensor]) -> float:
        return share(torch.cat(list(map(column, self.parts)))[self.rows])

    @cached_property
    def figures(self) -> dict[str, float]:
        """Exact copies of features rebuild no input, and have a figure of their own."""
        copied, is_input = self.mean(lambda own: own.found.recovered), self.parts[0].candidates.subject.inputs is None
        copies = {"recovered": copied} if is_input else {"recovered": 0.0, "features_recovered": copied}
        if self.parts[0].has_clear_patch is not None:
            copies["patches"] = self.mean(attrgetter("has_clear_patch"))
        if certain := self.parts[0].certain:
            copies |= {"certain": certain.records, "certain_decoys": certain.decoys}
        return copies | {
            "images": int(self.rows.sum()),
            "reidentified": self.mean(lambda own: own.found.reidentified),
            "reidentified_floor": self.mean(lambda own: own.floor),
            "psnr": self.mean(lambda own: own.found.psnr),
        }

    @cached_property
    def leaks(self) -> bool:
        if self._beats(self.figures["reidentified"], self.figures["reidentified_floor"]):
            return True
        if any(own.certain and own.certain.risk < self.risk for own in self.parts):
            return True
        copied = self.mean(lambda own: own.found.recovered)
        return copied > 0 and self._beats(copied, self.common)

    @property
    def common(self) -> float:
        """The share of records that anyone could copy. A small site's share says little, so all sites' counts too."""
        return max(self.mean(lambda own: own.is_common), share(torch.cat([own.is_common for own in self.parts])))

    @cached_property
    def undecided(self) -> str | None:
        """Why it says nothing that it did not leak, if so."""
        if self.leaks:
            return None
        if self._beats(self.figures["reidentified"], self.mean(lambda own: own.floor_if_alike)):
            return UNLIKE
        if any(own.certain and own.certain.risk_if_alike < self.risk for own in self.parts):
            return UNLIKE
        floor = self.figures["reidentified_floor"]
        is_beyond_reach = self.figures["reidentified"] > floor and not self._beats(1.0, floor)
        if is_beyond_reach or any(own.certain and own.certain.risk < HINT for own in self.parts):
            return TOO_FEW
        return COMMON if self.common > 0.5 else next((own.doubt for own in self.parts if own.doubt), None)

    @property
    def rank(self) -> tuple[float, ...]:
        """A pool counts only where no site in it leaks by itself."""
        gain = self.figures["reidentified"] - self.figures["reidentified_floor"]
        copied = self.mean(lambda own: own.found.recovered)
        return self.leaks, bool(self.undecided), self.client is not None, copied, gain, self.figures["psnr"]

    def drawn(self, scoring: Scoring) -> float:
        """The share of its sites' records that it is about."""
        records = sum(map(len, self._training_sets(scoring)))
        return self.figures["images"] / max(records, self.figures["images"])

    def patients(self, scoring: Scoring) -> int | None:
        """About how many it is over, where some have several records. One of those can give the others away."""
        patients = patients_with_repeats(self._training_sets(scoring))
        return patients and max(round(patients * self.drawn(scoring)), 1)

    def _training_sets(self, scoring: Scoring) -> list[Samples]:
        sites = {site for own in self.parts for site in own.candidates.clients if self.client in (None, site)}
        return [scoring.data.clients[site] for site in sites]

    def _beats(self, found: float, floor: float) -> bool:
        count = self.figures["images"]
        return bool(binom.sf(round(found * count) - 1, count, floor) < self.risk)


@dataclass
class LeakReport:
    """Logs the worst leak among a round's settings and sites, and keeps that of the worst round.

    Args:
        attack: The attack's key.
        known: Gives decoys beside the test set, and the statements that a leak is held against.
        victims: Each is another try, for which the floors allow.
        rounds: How many rounds are attacked, likewise.
        prefix: Goes before the name of every metric.
        lpips: Loads the perceptual distance, once there are images to score.
        means_over_cohort: Whether the whole cohort is attacked, and the round's means cover it and not one site.
        adversary: Says which statements bound the attack.
        worst: The scores of the round that leaked most, at its most exposed site.
        other_leaks: For labels and for tokens, the worst round's verdict, amount, floor and site.
    """

    attack: str
    known: Knowledge
    victims: Victims
    rounds: int = 1
    prefix: str = ""
    lpips: Callable[[], leakage.Lpips | None] = lambda: None
    means_over_cohort: bool = False
    adversary: Adversary = Adversary.CURIOUS_SERVER
    worst: dict[str, Any] = field(default_factory=dict)
    other_leaks: dict[str, list[Any]] = field(default_factory=dict)

    @property
    def sites(self) -> int:
        takes_all = self.means_over_cohort and self.victims.client is None
        return self.known.cohorts.clients if takes_all else self.victims.tries

    def state_dict(self) -> dict[str, Any]:
        return {"worst": self.worst, "other_leaks": self.other_leaks}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.worst, self.other_leaks = state["worst"], dict(state["other_leaks"])

    def add(self, scoring: Scoring, candidates: Sequence[Candidates]) -> None:
        """Scores one round. The floor is the best of as many tries on no information."""
        test = scoring.data.decoys or scoring.data.test
        held_out = [samples.head(DECOYS) for samples in (test, self.known.side_knowledge) if samples]
        if not (leaks := self._site_leaks(self._matched(scoring, candidates, held_out))):
            return
        worst = max(leaks, key=lambda leak: leak.rank)
        rivals = [leak for leak in leaks if leak.client == worst.client]
        at_worst_site = worst.figures | _best_reidentified(rivals)
        if self.means_over_cohort:
            rivals = list({id(leak.parts): leak for leak in leaks}.values())  # Each setting's last is its widest.
        shown = max(rivals, key=_amounts) if self.means_over_cohort else worst
        scores, subject = self._scores(scoring, shown.parts), shown.parts[0].candidates.subject
        per_image = {name: values[shown.rows] for name, values in scores.per_image.items()}
        metrics: dict[str, Any] = replace(scores, per_image=per_image).means() | shown.figures
        metrics |= _best_reidentified(rivals) | {"leaks": int(worst.leaks), "attacker": shown.setting}
        metrics |= {"subject": subject.kind, "no_decoys": None if held_out else 1}
        metrics["refutation"] = self._refutation(scoring, worst.parts)
        for leak in rivals:
            metrics |= {f"{leak.setting}/{name}": leak.figures[name] for name in ("recovered", "reidentified")}

        at_worst_site |= {name: metrics[name] for name in ("leaks", "psnr_floor")} | {"round": scoring.round}
        at_worst_site |= {name: metrics[name] for name in ("cells", "cells_floor") if name in metrics}
        site = TOGETHER if worst.client is None else scoring.site_name(worst.client)
        latest = at_worst_site | {"attacker": worst.setting, "undecided": worst.undecided, "site": site}
        latest |= {"client": worst.client, "drawn": worst.drawn(scoring), "common": worst.common}
        latest["patients"] = worst.patients(scoring)
        self.worst = max(filter(None, (latest, self.worst)), key=_severity)
        metrics |= {f"worst/{name}": value for name, value in self.worst.items()} | {"site": self.worst.get("site")}
        for name, value in metrics.items():
            if value is not None:
                scoring.log(self.prefix + name, value)
        show(scoring, shown.parts, scores, self.prefix)

    def _matched(
        self, scoring: Scoring, candidates: Sequence[Candidates], held_out: Sequence[Samples]
    ) -> list[list[Matched]]:
        """By setting. Those of different replays may be of the same records, and are kept apart."""
        galleries, by_setting = {}, dict[tuple, list[Matched]]()
        for own in candidates:
            if own.subject not in galleries:
                decoys = [own.subject.read(self.known.transfer(samples)) for samples in held_out]
                grey = torch.full((1, *own.subject.scale.modality.shape), 0.5)
                galleries[own.subject] = leakage.Gallery(torch.cat(decoys or [grey]), own.subject.scale.modality)
            if matched := match(own, galleries[own.subject], scoring, self.known):
                by_setting.setdefault((own.setting, own.replay), []).append(matched)
        return list(by_setting.values())

    def _site_leaks(self, settings: Sequence[Sequence[Matched]]) -> list[SiteLeak]:
        """Each setting at each site alone, and at all together, where a small leak that they share shows best."""
        sites = [torch.cat([own.owners for own in parts]).unique().tolist() for parts in settings]
        tested = max(self.sites, len({client for own in sites for client in own}))
        tries = len({parts[0].candidates.setting for parts in settings}) * self.rounds * (tested + (tested > 1))
        return [
            SiteLeak(parts, client, SIGNIFICANCE / tries)
            for parts, own in zip(settings, sites, strict=True)
            for client in ([*own, None] if len(own) > 1 else own)
        ]

    def _scores(self, scoring: Scoring, parts: Sequence[Matched]) -> leakage.Scores:
        scale = parts[0].candidates.subject.scale
        measures = leakage.Measures(scale.modality, self.lpips() if isinstance(scale.modality, Image) else None)
        # The global model takes images from before the step's preprocessing.
        if isinstance(scale.modality, Image) and self.known.has_classes and not self.known.skips_preprocessing:
            measures = _with_classifier(measures, scoring, [samples for own in parts for samples in own.truth], scale)
        found, *blind = map(Reconstructions.joined, zip(*([own.found, *own.blind] for own in parts), strict=True))
        return leakage.Scores.of(found, blind, share(torch.cat([own.floor for own in parts])), measures)

    def _refutation(self, scoring: Scoring, parts: Sequence[Matched]) -> str | None:
        """Whether more examples came out than a stated epsilon allows (Hayes, Mahloujifar and Balle 2023)."""
        statements, rates = guarantees.covering(self.known.ledger, self.adversary), []
        risk = guarantees.RISK / max(len(parts), self.sites)
        for matched in parts if statements else ():
            own, found, used = matched.candidates, matched.found, len(matched.owners)
            # An epsilon that rests on sampling bounds the share of all records, not of those that were drawn.
            records = max(sum(len(scoring.data.clients[owner]) for owner in own.clients), used)
            copies = rate_at_most(int(matched.is_common.sum()), used, risk)
            # To know only what the client's examples are like in general makes a guess land on one of them.
            lands = rate_at_most(max(matched.lookalikes, matched.gallery.lookalikes(found.originals)), used, risk)
            picks = max(1 - (1 - lands / used) ** len(own.images[: own.guesses]), share(matched.floor))
            for hits, false_alarms in ((found.recovered, copies), (found.reidentified, picks)):
                rates.append((rate_at_least(int(hits.sum()), records, risk), false_alarms))
        return guarantees.refute(self.known.ledger, statements, self.attack, rates)


def _best_reidentified(leaks: Sequence[SiteLeak]) -> dict[str, float]:
    """The best of the settings, beside the highest of their floors."""
    return {name: max(leak.figures[name] for leak in leaks) for name in ("reidentified", "reidentified_floor")}


def result_of(name: str, adversary: Adversary, leaked: str, own: Mapping[str, Any], prefix: str = "") -> AttackResult:
    """The verdict in the metrics that a `LeakReport` logged, given without its `prefix`."""
    subject = own.get("subject", "images")
    leaked = leaked if subject == "images" else "inputs"
    measure = f"share of {leaked} rebuilt or re-identified"
    result = partial(AttackResult, name=name, adversary=adversary, leaked=leaked, measure=measure)
    if "worst/recovered" not in own:
        return result(verdict=Verdict.FAILED, detail="no round gave it an update to attack")
    worst = {**own, **under("worst/", own)}
    rebuilt, picked, chance = worst["recovered"], worst["reidentified"], worst["reidentified_floor"]
    count = f"{worst['images']:g} " if "images" in worst else ""
    detail = f"{_percent(rebuilt)} of {count}{subject} rebuilt, {picked:.0%} re-identified (chance {chance:.0%})"
    how = [f"round {worst['round']:g}, {worst['attacker']}"] if "round" in worst else []
    if subject == "features":
        detail = f"{picked:.0%} of {count}examples re-identified by their features (chance {chance:.0%})"
        if copied := worst.get("features_recovered"):
            detail += f", and the features of {_percent(copied)} copied exactly"
    elif "patches" in worst:
        detail += f", {worst['patches']:.0%} by a clear patch"
    elif "cells" in worst:
        how.append(f"{worst['cells']:.0%} of cells right against {worst['cells_floor']:.0%} blind")
    elif "psnr" in worst:
        how.append(f"PSNR {worst['psnr']:.1f} dB against {worst['psnr_floor']:.1f} blind")
    if "certain" in worst:
        detail += f"; its certain guesses name {worst['certain']:g} of them and {worst['certain_decoys']:g} decoys"
    detail += at_site(own) + (f" ({'; '.join(how)})" if how else "")
    shares = f"{prefix}recovered", f"{prefix}reidentified"
    scale = AmountScale(tested=worst.get("images"), drawn=worst.get("drawn", 1.0), metrics=shares)
    if worst.get("patients"):
        scale = replace(scale, unit="patient", tested=worst["patients"])
    # In a table of few values, blind guesses copy far more rows than they single out.
    floor = max(chance, worst.get("common", 0)) if rebuilt > picked else chance
    return (
        result(verdict=verdict_of(worst["leaks"]), amount=max(rebuilt, picked), floor=floor, detail=detail, scale=scale)
        .untested_if("some of the attack's settings diverged" if own.get("diverged") else None)
        .untested_if(NO_DECOYS if own.get("no_decoys") and picked > chance else None)
        .untested_if(worst.get("undecided"))
        .refuting_if(own.get("refutation"))
    )


def _percent(part: float) -> str:
    """One exact copy among hundreds is a leak, and must not read as 0%."""
    return f"{100 * part:.1g}%" if 0 < part < 0.009 else f"{part:.0%}"


def _with_classifier(
    measures: leakage.Measures, scoring: Scoring, truth: list[Samples], scale: InputScale
) -> leakage.Measures:
    """Adds what the global model answers when other images take the originals' places in their batches."""

    def scored(images: Tensor) -> Scored:
        waiting = iter(scale.from_unit(images))

        def swap(batch: Any) -> Any:
            return map_inputs(batch, lambda given: torch.stack([next(waiting) for _ in given]).to(given))

        parts = [scoring.evaluator.predict(scoring.weights, Transferred(samples.raw(), swap)) for samples in truth]
        return Scored.joined([part for part in parts if part is not None])

    labels = scored(torch.cat(list(map(scale.read, truth)))).labels

    def classify(images: Tensor) -> Tensor:
        logits = scored(images).outputs
        return logits.argmax(1) if labels.ndim == 1 else (logits > 0).to(labels)

    return replace(measures, classifier=classify, labels=labels)


def _amounts(leak: SiteLeak) -> tuple[float, ...]:
    return leak.figures["recovered"], leak.figures["reidentified"], leak.figures["psnr"]


def _severity(worst: Mapping[str, Any]) -> tuple[float, ...]:
    return worst["leaks"], bool(worst.get("undecided")), worst["recovered"], worst["reidentified"]
