"""Holds each site's members and non-members, and turns the attackers' scores of them into trials."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fl_lightning import FederatedData, inputs_of
from fl_lightning.callbacks.attacks.examples import is_random
from fl_lightning.callbacks.attacks.membership.evidence import Evidence, UpdateAttacker
from fl_lightning.callbacks.attacks.membership.final_model import confidences_of, rmia
from fl_lightning.callbacks.attacks.membership.pairs import pair_agreement
from fl_lightning.callbacks.attacks.membership.rates import auc_of, chance_auc
from fl_lightning.callbacks.attacks.membership.report import SiteTrial, pooled
from fl_lightning.callbacks.attacks.membership.sources import are_unlike
from fl_lightning.callbacks.attacks.membership.targets import Strata, Targets
from fl_lightning.callbacks.attacks.sites import COHORT, TOGETHER
from fl_lightning.toolkit.rounds import isolated_globals

MOST_DRAWS, MOST_DRAWN_BYTES = 4, 2**27
FEWEST_AT_A_SITE = 200
"""The victims share `examples`, but each gets so many."""
UNLIKE_BY_CHANCE = 0.01
"""The chance that members and non-members of one source are taken for unlike, at any of the sites."""


@dataclass
class Experiment:
    """The scorer's side of the attack on one run. A site is a client's number, or `COHORT` for all of them.

    Args:
        key: The attack's, which names its random streams.
        data: The run's.
        attacker: Scores updates, and has the public examples.
        references: Gives the models that have seen public examples alone.
        strata: What members and non-members are matched by.
        examples: The most pairs of a member and a non-member, over all the sites.
        victims: How many sites are attacked at once.
        is_control: Whether chance alone chose the non-members among the training records.
    """

    key: str
    data: FederatedData
    attacker: UpdateAttacker
    references: Callable[[], list[Tensor]]
    strata: Strata | None
    examples: int
    victims: int
    is_control: bool = False
    _targets: dict[int, Targets] = field(default_factory=dict, init=False)
    _blind_aucs: dict[int, float | None] = field(default_factory=dict, init=False)

    def targets(self, site: int) -> Targets:
        site = 0 if len(self.data.clients) == 1 else site
        if site not in self._targets:
            streams = self.attacker.known.streams
            at_a_site = max(self.examples // self.victims, min(self.examples, FEWEST_AT_A_SITE))
            clients, most = (range(len(self.data.clients)), self.examples) if site == COHORT else ([site], at_a_site)
            # Sites that are attacked together draw other non-members from the test set.
            stream = streams.shared(self.key, site if site != COHORT and self.victims > 1 else None)
            with isolated_globals():
                streams.seed_globals(self.key, site)
                targets = _with_fixed_draws(Targets.of(self.data, clients, most, stream, self.strata))
            parts = [(client, self.attacker.known.transfer(samples)) for client, samples in targets.parts]
            self._targets[site] = replace(targets, parts=parts)
        return self._targets[site]

    def is_unlike(self, site: int) -> bool:
        """Whether its members and non-members differ in more than their membership."""
        return self._blind_auc(site) is not None

    def on_final_model(self, weights: Tensor, names: Mapping[int, str], took_part: Collection[int]) -> list[SiteTrial]:
        """The records of a site that never took part are no members."""

        def trial(site: int, name: str) -> SiteTrial:
            targets = self.targets(site)
            own, blind = confidences_of(targets, self.attacker.known, weights), self._on_references(targets)
            ratios = rmia(own, blind, are_log_odds=self.attacker.known.has_classes)
            scores = {"loss": own, "calibrated": own - blind.mean(0), "rmia": ratios}
            if model is not None and model.ties_examples:
                scores["pairs"] = targets.scores(pair_agreement(model, examples))
            return self._trial(name, site, scores, took_part)

        model = None if self.attacker.known.has_classes else self.attacker.known.model(weights)
        sites = {**names, COHORT: TOGETHER} if len(self.data.clients) > 1 else names
        examples = sum(len(self.targets(site).units) for site in sites)
        return [trial(site, name) for site, name in sites.items() if len(self.targets(site).pair_clients)]

    def on_updates(self, evidence: Mapping[int, Evidence], names: Mapping[int, str]) -> list[SiteTrial]:
        trials = [
            self._trial(name, site, self.attacker.conclude(self.targets(site), evidence[site]), [site])
            for site, name in names.items()
            if site in evidence
        ]
        return [*trials, pooled(trials)] if len(trials) > 1 else trials

    def on_sums(self, evidence: Evidence, names: Mapping[int, str]) -> list[SiteTrial]:
        scores = self.attacker.conclude(self.targets(COHORT), evidence)
        trials = [
            replace(self._trial(name, COHORT, scores, [site]), blind_auc=self._blind_auc(site))
            for site, name in names.items()
        ]
        took_part = evidence.examples or names
        return [*trials, self._trial(TOGETHER, COHORT, scores, took_part)] if len(took_part) > 1 else trials

    def _trial(self, name: str, site: int, scores: Mapping[str, Tensor], clients: Collection[int]) -> SiteTrial:
        targets = self.targets(site)
        fitting = {score: values for score, values in scores.items() if values.shape == targets.units.shape}
        shares_test_set = site != COHORT and site not in self.data.client_tests
        return SiteTrial(
            site=name,
            scores={score: targets.split(values, clients) for score, values in fitting.items()},
            blind_auc=self._blind_auc(site),
            patients=targets.patients,
            shared_ids=targets.other_ids if shares_test_set else None,
        )

    def _blind_auc(self, site: int) -> float | None:
        """For unlike sides, the highest AUC of the scores that hold no information on membership. None: alike."""
        site = 0 if len(self.data.clients) == 1 else site
        if self.is_control or (pairs := len(self.targets(site).pair_clients)) < 2:
            return None
        if site not in self._blind_aucs:
            targets, everyone = self.targets(site), range(len(self.data.clients))
            stream = self.attacker.known.streams.shared(f"{self.key} on noise")
            blind = [self._on_references(targets).mean(0), self.attacker.on_noise(targets, stream)]
            aucs = [auc_of(*targets.split(scores, everyone)) for scores in blind if scores is not None]
            highest = max(max(auc, 1 - auc) for auc in aucs)
            # Half of the risk is the examples' own test's, and the rest is for two scores that may err either way.
            risk = UNLIKE_BY_CHANCE / (self.victims + 1) / 2
            is_unlike = highest > chance_auc(pairs, pairs, risk / 4) or are_unlike(targets, risk)
            self._blind_aucs[site] = highest if is_unlike else None
        return self._blind_aucs[site]

    def _on_references(self, targets: Targets) -> Tensor:
        return torch.stack([confidences_of(targets, self.attacker.known, weights) for weights in self.references()])


def _with_fixed_draws(targets: Targets) -> Targets:
    """Each augmented example in several versions, whose scores are averaged, as far as memory allows.

    They are drawn once: a score compares a loss under two models, and a new draw between them would drown that.
    """
    if not any(is_random(samples) for _, samples in targets.parts):
        return targets
    size = inputs_of(targets.parts[0][1].head(1).whole()).nbytes * len(targets.units)
    if not (draws := min(MOST_DRAWN_BYTES // size, MOST_DRAWS)):
        return targets
    parts = [(client, own.fetch(torch.arange(len(own)).repeat_interleave(draws))) for client, own in targets.parts]
    return replace(targets, parts=parts, units=targets.units.repeat_interleave(draws))
