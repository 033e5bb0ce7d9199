"""The membership attack's callback: it gathers scores, rates them, and gives the verdicts."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Literal

from torch import Tensor

import fl_lightning as fl
from fl_lightning.callbacks.attacks.examples import collatable, is_random
from fl_lightning.callbacks.attacks.knowledge import Knowledge
from fl_lightning.callbacks.attacks.membership.evidence import Evidence, UpdateAttacker
from fl_lightning.callbacks.attacks.membership.final_model import reference_models
from fl_lightning.callbacks.attacks.membership.overlap import without_overlap
from fl_lightning.callbacks.attacks.membership.rates import FALSE_ALARMS
from fl_lightning.callbacks.attacks.membership.report import ADVERSARY_BY_VIEW, TPR, log_views
from fl_lightning.callbacks.attacks.membership.targets import strata_of
from fl_lightning.callbacks.attacks.membership.trials import Experiment
from fl_lightning.callbacks.attacks.observations import Observation, Observer
from fl_lightning.callbacks.attacks.peer.view import ALONE, PeerView, lasting_peers
from fl_lightning.callbacks.attacks.sites import COHORT, SiteAttack, at_site, under, verdict_of
from fl_lightning.toolkit.rounds import isolated_globals

FEWEST = 10
"""About so many members and non-members are needed for a verdict."""
MOST_UNLABELLED = 32
MOST_WEIGHTS = 2**26
"""It holds each victim's update until the round ends."""
IN_CONTROL_RUN = (
    "in a control run that left a third of the records out, since the held-out examples are unlike them or among them"
)
TOO_LITTLE = f"it needs the last round, and {FEWEST} members and non-members"
OVERLAP = "the held-out examples are largely training records too, and no control run could be trained; hold out others"


@dataclass(kw_only=True, eq=False)
class MembershipInference(SiteAttack):
    """Holds someone's record, and tries to tell whether that record or patient was used in training.

    `update` is a server that sees the victim's updates, and `sum` one that sees only the cohort's sum or shuffled
    updates. `peer` is another site, which takes its own update out of each step. Over all rounds it scores by the first
    linear layer's row space, by whitened gradients, and by what updates do to an example's loss. `global` has only the
    final model, and scores by its loss: plain, calibrated by reference models, and by RMIA. It serves any module whose
    step gives a loss. The headline is the worst case.

    Where the training examples are augmented at random, or the held-out ones come from another source or were
    trained on, it attacks a control run: the same rounds once more, without a third of each site's records, which are
    then the non-members.

    Members and non-members are matched by class, and held-out copies of training records are dropped. Under a loss
    that compares examples, such as Cox's, `global` also scores by `pairs`: the share of public partners with which the
    loss rises when the two exchange their inputs. `_low` and `_high` are 95% limits over all scores and sites.

    Example:
        Federation(callbacks=[MembershipInference()])
    """

    key = "membership"
    contract = fl.Contract(fl.Stage.RECEIVE, attack=True)

    view: Literal["server", "peer", "both"] = fl.setting("server", "Where updates are seen; peer: at another site")
    examples: int = fl.setting(1000, "The most members that are tested, and as many non-members", at_least=FEWEST)
    gradient_rounds: int | None = fl.setting(
        None, "Take examples' gradients, the slow part, in the first so many rounds; null: all", at_least=0
    )

    @classmethod
    def audit_settings(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"gradient_rounds": 3, **given}

    def on_federation_start(self, setup: fl.Setup) -> None:
        if self.view == "peer" and setup.cohorts.clients < 2:
            raise fl.NothingToAttackError(f"{self.key}: {ALONE}")
        self._choose_victims(setup, MOST_WEIGHTS)
        self._public, self._observer = collatable(setup.public(self.key)), Observer(setup)
        self._setup = Knowledge.of(setup, training=False)
        self._peer = PeerView(self, self._observer)
        self._peers = [] if self.view == "server" else lasting_peers(setup, self.client)
        self._evidence: dict[int, Evidence] = {}
        self._peer_evidence: dict[int, Evidence] = {}
        self._took_part: set[int] = set()
        self._experiment: Experiment | None = None
        self._uses_control: bool | None = None
        self._is_depleted = False
        self._control_state: dict[str, Any] = {}

    def skips(self, hook: str) -> bool:
        return not self._peers if hook == "on_release" else self._observer.sees_updates

    def on_local_end(self, turn: fl.Turn) -> None:
        self._peer.note_own(turn, self._peers)

    def on_mix(self, messages: list[fl.Message], server: fl.Server) -> None:
        self._observer.hold(messages)

    def on_receive(self, update: fl.Message, server: fl.Server) -> Observation | None:
        is_victim = self.view != "peer" and update.sender in self._victims.followed_with(server.cohort)
        return self._observer.update(update, server) if is_victim else None

    def on_sum(self, total: fl.MeanUpdate, server: fl.Server) -> list[Observation]:
        seen = self._observer.hidden(total, server) if self.view != "peer" else []
        return seen if len(seen) <= 1 + MOST_UNLABELLED else seen[:1]

    def on_release(self, total: fl.MeanUpdate, server: fl.Server) -> None:
        self._peer.note_step(total, server, self._peers)

    def on_commit(self, commit: fl.Commit) -> None:
        super().on_commit(commit)
        self._took_part.update(commit.cohort)
        kept = COHORT, *self._victims.followed
        self._evidence = {site: own for site, own in self._evidence.items() if site in kept}

    def on_score(self, scoring: fl.Scoring) -> None:
        super().on_score(scoring)
        experiment = self._experiment = self._experiment or self._plan(scoring)
        if self._uses_control:
            # A Trainer's checkpoint under a guarantee holds no attack's state, so a resumed control run starts over.
            while self._control_state.get("round", 0) < scoring.round:
                self._control_state, notes = scoring.play_control(self._control_state, self)
                self._study(experiment, notes, self._control_state["round"])
        else:
            self._study(experiment, scoring.notes, scoring.round)
        if scoring.last:
            self._conclude(scoring, experiment, self._control_state.get("weights", scoring.weights))

    def _plan(self, scoring: fl.Scoring) -> Experiment:
        training = scoring.data.clients if scoring.control is None else scoring.control.records
        known = self._setup
        disjoint = without_overlap(scoring.data, self._public, training, known.streams.shared(f"{self.key} overlap"))
        self._is_depleted = disjoint.is_depleted
        with isolated_globals():
            # It is the same whichever round first needs it, as a resumed run's must be.
            known.streams.seed_globals(f"{self.key} attacker", device=known.device)
            attacker = UpdateAttacker(replace(known, side_knowledge=known.transfer(disjoint.public)))
        victims = self._victims.among(range(len(scoring.data.clients)))
        strata = strata_of(known, disjoint.public)
        references = cache(partial(reference_models, attacker.known, self.key))
        experiment = Experiment(self.key, disjoint.data, attacker, references, strata, self.examples, len(victims))
        if (control := scoring.control) is None:
            self._uses_control = False
            return experiment
        if self._uses_control is None:
            # A site's own test set is cut from its training set, and is augmented as that is.
            dealt = [client for client in victims if client not in scoring.data.client_tests]
            is_augmented = any(is_random(control.records[client]) for client in dealt)
            self._uses_control = is_augmented or self._is_depleted or any(map(experiment.is_unlike, (*victims, COHORT)))
        return replace(experiment, data=control.data(), is_control=True) if self._uses_control else experiment

    def _study(self, experiment: Experiment, notes: fl.Notes, number: int) -> None:
        by_site = {COHORT: notes.summed} if notes.summed else {site: [seen] for site, seen in notes.received.items()}
        self._add_evidence(self._evidence, by_site, experiment, number)
        are_two = self._setup.cohorts.clients == 2
        by_site = {seen.clients[0] if are_two else COHORT: [seen] for seen in self._peer.seen(notes)}
        self._add_evidence(self._peer_evidence, by_site, experiment, number)

    def _add_evidence(
        self, kept: dict[int, Evidence], by_site: Mapping[int, list[Observation]], experiment: Experiment, number: int
    ) -> None:
        for site, seen in by_site.items():
            targets = experiment.targets(site)
            if site not in kept or kept[site].fingerprint not in (None, targets.fingerprint):
                kept[site] = Evidence()  # A Trainer that was resumed shows other examples first.
            evidence = kept[site]
            evidence.fingerprint = targets.fingerprint
            if len(targets.pair_clients):
                in_full = self.gradient_rounds is None or evidence.rounds < self.gradient_rounds
                stream = self._setup.streams.shared(f"{self.key} {number}") if in_full else None
                on_device = [part.to(self._setup.device) for part in seen]
                experiment.attacker.study(on_device, targets, evidence, stream)

    def _conclude(self, scoring: fl.Scoring, experiment: Experiment, weights: Tensor) -> None:
        names = {client: scoring.site_name(client) for client in self._victims.followed}
        views = {"global": experiment.on_final_model(weights, names, self._took_part)}
        if self._observer.sees_updates:
            views["update"] = experiment.on_updates(self._evidence, names)
        elif COHORT in self._evidence:
            views["sum"] = experiment.on_sums(self._evidence[COHORT], names)
        if COHORT in self._peer_evidence:
            others = {site: name for site, name in names.items() if site not in self._peers}
            views["peer"] = experiment.on_sums(self._peer_evidence[COHORT], others)
        elif self._peer_evidence:
            views["peer"] = experiment.on_updates(self._peer_evidence, names)
        if self.view != "server":
            scoring.log("peer/untested", self._peer.doubt)
            scoring.log("peer/sites", self._setup.cohorts.clients - 1)
        source = "own" if scoring.data.client_tests else "test set"
        scoring.log("non_members", "control run" if self._uses_control else source)
        log_views(scoring, self._setup.ledger, self.key, views, may_refute=not self._uses_control)
        if self._is_depleted and not self._uses_control:
            scoring.log("untested", OVERLAP)

    def attack_results(self, metrics: Mapping[str, Any]) -> Iterable[fl.AttackResult]:
        at_server = "sum" if "sum/leaks" in metrics else "update"
        columns = {"server": ["update"], "peer": ["peer"], "both": ["update", "peer"]}[self.view]
        for column in (*columns, "global"):
            view, adversary = at_server if column == "update" else column, ADVERSARY_BY_VIEW[column]
            name, measure = f"{self.key}_{column}", "membership AUC"
            result = partial(fl.AttackResult, name=name, adversary=adversary, leaked="membership", measure=measure)
            if metrics.get(f"{view}/sites") == 0:
                yield result(verdict=fl.Verdict.DOES_NOT_APPLY, detail=ALONE)
                continue
            if f"{view}/leaks" not in metrics:
                yield result(verdict=fl.Verdict.FAILED, detail=metrics.get("untested") or TOO_LITTLE)
                continue
            own = under(f"{view}/", metrics)
            floor = own.get("auc_floor", 0.5)
            interval = f"{own['auc_low']:.2f} to {own['auc_high']:.2f}"
            detail = f"AUC {own['auc']:.2f} ({interval}; luck can reach {floor:.2f})"
            if found := own.get("tpr_at_1pct_fpr_low"):
                detail += f", at least {found:.1%} of members found at 1% false alarms"
            detail += ", from the sum" * (view == "sum" or own.get("sites", 1) > 1)
            detail += ", by patient" * (metrics.get("unit") == "patient")
            detail += at_site(own) + f", {IN_CONTROL_RUN}" * (metrics.get("non_members") == "control run")
            detail += f"; {own['pooled']}" if own.get("pooled") else ""
            scale = _scale_of(view, metrics)
            rated = result(verdict=verdict_of(own["leaks"]), amount=own["auc"], floor=floor, detail=detail, scale=scale)
            yield rated.untested_if(own.get("undecided") or own.get("untested")).refuting_if(own.get("refutation"))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "sites": {site: evidence.as_dict() for site, evidence in self._evidence.items()},
            "seen_by_peers": {site: evidence.as_dict() for site, evidence in self._peer_evidence.items()},
            "took_part": sorted(self._took_part),
            "uses_control": self._uses_control,
            "control": self._control_state,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._uses_control, self._control_state = state_dict["uses_control"], state_dict["control"]
        self._took_part = set(state_dict["took_part"])
        self._evidence, self._peer_evidence = (
            {site: Evidence(**Evidence(**stored).as_dict()) for site, stored in state_dict.get(name, {}).items()}
            for name in ("sites", "seen_by_peers")
        )


def _scale_of(view: str, metrics: Mapping[str, Any]) -> fl.AmountScale:
    return fl.AmountScale(
        kind="auc",
        unit=metrics.get("unit", "record"),
        tested=metrics.get(f"{view}/tested"),
        metrics=("auc", f"{view}/auc"),
        rates=((TPR, FALSE_ALARMS), (f"{view}/{TPR}", FALSE_ALARMS)),
    )
