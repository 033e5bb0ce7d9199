"""The membership attack's callback: it gathers scores, rates them, and gives the verdicts."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fl_lightning import (
    Adversary,
    AttackResult,
    Contract,
    FederatedCallback,
    Finding,
    MeanUpdate,
    Message,
    Scoring,
    Server,
    Setup,
    Stage,
    Verdict,
    setting,
)
from fl_lightning.callbacks.attacks.knowledge import transfer_of
from fl_lightning.callbacks.attacks.layers import Layers
from fl_lightning.callbacks.attacks.membership.evidence import Evidence, UpdateAttacker
from fl_lightning.callbacks.attacks.membership.final_model import REFERENCE_MODELS, Confidences, train_reference
from fl_lightning.callbacks.attacks.membership.report import View, log_views
from fl_lightning.callbacks.attacks.membership.targets import Targets
from fl_lightning.callbacks.attacks.model_copy import ModelCopy
from fl_lightning.callbacks.attacks.observations import Observation, Observer
from fl_lightning.callbacks.attacks.scoring.guarantees import with_refutation

FEWEST = 10
"""With fewer members and non-members than this, an attack is not scored."""
MOST_UNLABELLED = 32
MOST_FROM_SOURCE = 0.7
"""Below this AUC the page warns that unlike training and test sets may account for a leak. The verdict stays."""


@dataclass(kw_only=True, eq=False)
class MembershipInference(FederatedCallback):
    """Holds someone's record, and tries to tell whether that record or patient was used in training.

    `update` is a server that sees the victim's updates, and `sum` one that sees only the cohort's sum or shuffled
    updates. Over all rounds it scores by the first linear layer's row space, by whitened gradients, and by what
    updates do to an example's loss. `global` has only the final model, and scores by its loss: plain, calibrated by
    reference models, and by RMIA. It serves any module whose step gives a loss. The headline is the worst case.

    Args:
        client: The victim of the attack on updates.
        examples: The most members that are tested, and as many non-members.
        gradient_rounds: In how many rounds it takes every tested example's gradient, which is the slow part. None: all.

    Example:
        Federation(callbacks=[MembershipInference()])
    """

    key = "membership"
    contract = Contract(Stage.RECEIVE, attack=True)

    client: int = setting(0, "The victim of the attack on updates", at_least=0)
    examples: int = setting(1000, "The most members that are tested, and as many non-members", at_least=FEWEST)
    gradient_rounds: int | None = setting(
        None, "Take examples' gradients in the first so many rounds; null: all", at_least=0
    )

    @classmethod
    def audit_settings(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"gradient_rounds": 3, **given}

    def on_federation_start(self, setup: Setup) -> None:
        setup.check_client(self.client, self.key)
        self._transfer = transfer_of(setup, training=False)
        self._setup, self._public, self._observer = setup, self._transfer(setup.public(self.key)), Observer(setup)
        dense = Layers.of(ModelCopy(setup, setup.initial), self._public).dense
        self._attacker = UpdateAttacker(setup, self._public, dense[0] if dense else None)
        self._evidence = Evidence()
        self._targets: dict[tuple[int, ...], Targets] = {}

    def on_mix(self, messages: list[Message], server: Server) -> None:
        self._observer.hold(messages)

    def on_receive(self, update: Message, server: Server) -> Observation | None:
        return self._observer.update(update, server) if update.sender == self.client else None

    def on_sum(self, total: MeanUpdate, server: Server) -> list[Observation]:
        seen = self._observer.hidden(total, server)
        return seen if len(seen) <= 1 + MOST_UNLABELLED else seen[:1]

    def on_score(self, scoring: Scoring) -> None:
        seen = [*scoring.notes.received.values(), *(scoring.notes.summed or [])]
        if not seen and not scoring.last:
            return
        predicted = scoring.evaluator.predict(scoring.weights, self._public.head(2))
        confidences = Confidences(self._setup, scoring.evaluator, classifies=predicted is not None)
        targets_at = partial(self._targets_at, scoring, predicted is not None and predicted[1].ndim == 2)
        everyone = range(len(scoring.data.clients))
        targets = targets_at([self.client] if self._observer.sees_updates else everyone)
        if self._evidence.fingerprint not in (None, targets.fingerprint):
            self._evidence = Evidence()  # A Trainer that was resumed shows other examples first.
        self._evidence.fingerprint = targets.fingerprint
        if seen and len(targets.pair_clients) >= FEWEST:
            in_full = self.gradient_rounds is None or self._evidence.rounds < self.gradient_rounds
            stream = self._setup.streams.shared(f"{self.key} {scoring.round}") if in_full else None
            self._attacker.study(
                [part.to(self._setup.device) for part in seen], targets, self._evidence, confidences, stream
            )
        if scoring.last:
            self._conclude(scoring, confidences, targets, targets_at(everyone))

    def _targets_at(self, scoring: Scoring, multilabel: bool, clients: Sequence[int]) -> Targets:
        if tuple(clients) not in self._targets:
            stream = self._setup.streams.shared(self.key)
            targets = Targets.of(scoring.data, clients, self.examples, stream, multilabel=multilabel)
            parts = [(client, self._transfer(samples)) for client, samples in targets.parts]
            self._targets[tuple(clients)] = replace(targets, parts=parts)
        return self._targets[tuple(clients)]

    def _conclude(self, scoring: Scoring, confidences: Confidences, at_server: Targets, everyone: Targets) -> None:
        if len(everyone.pair_clients) < FEWEST and len(at_server.pair_clients) < FEWEST:
            return
        streams = (self._setup.streams.shared(f"{self.key} {number}") for number in range(REFERENCE_MODELS))
        references = [confidences.of(train_reference(self._setup, self._public, stream)) for stream in streams]
        own = everyone.scores(confidences.of(scoring.weights))
        blind = torch.stack([everyone.scores(reference) for reference in references])
        final = {"loss": own, "calibrated": own - blind.mean(0), "rmia": confidences.rmia(own, blind)}
        clients = range(len(scoring.data.clients))
        views = [_view("global", everyone, final, blind.mean(0), clients)]
        if scores := self._attacker.conclude(at_server, self._evidence):
            name, blind = "update" if self._observer.sees_updates else "sum", at_server.scores(references[0])
            # A released checkpoint does not say who took part.
            took_part = self._evidence.examples or [self.client]
            view = _view(name, at_server, scores, blind, took_part)
            stream = self._setup.streams.shared(f"{self.key} on noise")
            if (on_noise := self._attacker.on_noise(at_server, self._evidence, stream)) is not None:
                view = replace(view, on_noise=at_server.split(on_noise, took_part))
            views.append(view)
        scoring.log("non_members", "own" if scoring.data.client_tests else "test set")
        log_views(scoring, self._setup.ledger, self.key, [view for view in views if len(view.blind[0]) >= FEWEST])

    def findings(self, metrics: Mapping[str, Any]) -> Iterable[Finding]:
        if "auc" not in metrics:
            yield Finding("Membership", f"Not tested: it needs the last round, and {FEWEST} members and non-members.")
            return
        verdict = "LEAKS." if metrics["leaks"] else "The attack failed here, which is no proof of privacy."
        whom = "patients" if metrics.get("unit") == "patient" else "examples"
        chance = f"chance: up to {metrics['auc_floor']:.2f}" if "auc_floor" in metrics else "chance: 0.50"
        yield Finding(
            "Membership",
            f"{verdict} AUC {metrics['auc']:.2f} ({metrics['auc_low']:.2f} to {metrics['auc_high']:.2f}; {chance})."
            f" It finds at least {metrics['tpr_at_1pct_fpr_low']:.1%} of training {whom} at 1% false alarms.",
        )

    def attack_results(self, metrics: Mapping[str, Any]) -> Iterable[AttackResult]:
        at_server = "sum" if "sum/leaks" in metrics else "update"
        columns = ("update", at_server, Adversary.CURIOUS_SERVER), ("global", "global", Adversary.MODEL_USER)
        for column, view, adversary in columns:
            result = partial(
                AttackResult,
                name=f"{self.key}_{column}",
                adversary=adversary,
                leaked="membership",
                measure="membership AUC",
            )
            if f"{view}/leaks" not in metrics:
                yield result(verdict=Verdict.FAILED, detail="the attack had nothing to score in this run")
                continue
            auc, low, high = (metrics[f"{view}/auc{end}"] for end in ("", "_low", "_high"))
            detail = f"AUC {auc:.2f} ({low:.2f} to {high:.2f})" + " from the sum" * (view == "sum")
            detail += ", by patient" * (metrics.get("unit") == "patient")
            verdict = Verdict.LEAKS if metrics[f"{view}/leaks"] else Verdict.NOT_BROKEN
            if verdict is Verdict.LEAKS and metrics.get("non_members") == "test set" and auc < MOST_FROM_SOURCE:
                detail += "; a test set from another source raises it too, which data.client_test_fraction rules out"
            found = result(verdict=verdict, amount=auc, floor=metrics.get(f"{view}/auc_floor", 0.5), detail=detail)
            yield with_refutation(found, metrics, f"{view}/")

    def state_dict(self) -> dict[str, Any]:
        return {"evidence": self._evidence.as_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "evidence" in state_dict:
            self._evidence = Evidence(**Evidence(**state_dict["evidence"]).as_dict())
        elif state_dict["gains"]:
            self._evidence = Evidence(totals={"confidence": torch.cat(state_dict["gains"]).double()})


def _view(name: str, targets: Targets, scores: Mapping[str, Tensor], blind: Tensor, clients: Collection[int]) -> View:
    fitting = {score: values for score, values in scores.items() if values.shape == blind.shape}
    split = {score: targets.split(values, clients) for score, values in fitting.items()}
    return View(name, split, targets.split(blind, clients), targets.patients)
