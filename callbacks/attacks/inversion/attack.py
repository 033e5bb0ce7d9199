"""Gradient inversion by an honest but curious server."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from fl_lightning import (
    Commit,
    Contract,
    MeanUpdate,
    Message,
    NotApplicableError,
    Notes,
    Scoring,
    Server,
    Setup,
    Stage,
    setting,
)
from fl_lightning.callbacks.attacks.inversion.inverter import Inversion, Inverter
from fl_lightning.callbacks.attacks.observations import Observation, Observer
from fl_lightning.callbacks.attacks.reconstruction import ReconstructionAttack
from fl_lightning.callbacks.attacks.scoring.candidates import COHORT, Attempt, Candidates


@dataclass(kw_only=True, eq=False)
class GradientInversion(ReconstructionAttack):
    """Adjusts made-up images until training on them gives the update that a client sent.

    Runs at a server that follows the protocol. It starts from the labels, features and images that analytic inversion
    finds, follows the client's local steps, and uses BatchNorm's statistics where they are sent. Where updates are
    hidden it attacks their sum, or one that a shuffler left whole. It is strong on few images and weak on many. An
    attack that fails proves nothing.

    Args:
        client: The victim.
        rounds: The rounds to attack. None: the victim's first.
        method: `cosine`, or `dlg` for the squared distance of one gradient, as published.
        iterations: Optimization steps in each restart.
        restarts: Random starts. Those that fit about as well as the best, and agree on the order, are averaged.
        total_variation: The weight of the cosine method's image priors.
        max_images: The most images that it fits at once.
        max_steps: The most local steps that it follows. For more, it takes one gradient halfway along the update.

    Example:
        Trainer(callbacks=[TrainerBridge(every_n_steps=1), GradientInversion()])
    """

    contract = Contract(Stage.RECEIVE, attack=True)
    subject = "Curious server"

    client: int = setting(0, "The victim", at_least=0)
    rounds: list[int] | None = setting(None, "The rounds to attack; null: the victim's first", at_least=1)
    method: Literal["cosine", "dlg"] = setting("cosine", "Geiping et al.'s cosine loss, or DLG's squared distance")
    iterations: int = setting(1000, "Optimization steps in each restart", at_least=1)
    restarts: int = setting(2, "Random starts; those with the lowest gradient loss are kept", at_least=1)
    total_variation: float = setting(0.005, "Weight of the cosine method's smoothness priors", at_least=0)
    max_images: int = setting(16, "The most images that it fits at once", at_least=1)
    max_steps: int = setting(8, "The most local steps that it follows one by one", at_least=1)

    @classmethod
    def audit_settings(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        return given or {"iterations": 150, "restarts": 1}

    def on_federation_start(self, setup: Setup) -> None:
        setup.check_client(self.client, self.key)
        setup.check_rounds(self.rounds or (), self.key)
        super().on_federation_start(setup)
        self._attacked, self._observer = False, Observer(setup)
        self._inverter = Inverter(
            setup=setup,
            public=self._public,
            pixels=self._pixels,
            published=self.method == "dlg",
            iterations=self.iterations,
            restarts=self.restarts,
            smoothness=self.total_variation,
            most_images=self.max_images,
            most_steps=self.max_steps,
        )
        if not self._inverter.has_classifier():
            raise NotApplicableError(
                f"{self.key} needs a classifier: a module whose forward maps images to logits, and labels"
            )

    def _invert(self, seen: Observation, server: Server) -> Inversion:
        return self._inverter.invert(seen, lambda purpose: server.streams.shared(f"{self.key} {purpose}"))

    def _is_due(self, server: Server) -> bool:
        return not self._attacked if self.rounds is None else server.round in self.rounds

    def on_mix(self, messages: list[Message], server: Server) -> None:
        self._observer.hold(messages)

    def on_receive(self, update: Message, server: Server) -> Inversion | None:
        if update.sender != self.client or not self._is_due(server):
            return None
        return self._invert(self._observer.update(update, server), server)

    def on_sum(self, total: MeanUpdate, server: Server) -> Inversion | None:
        seen = self._observer.hidden(total, server) if self._is_due(server) else []
        return self._invert(seen[-1], server) if seen else None

    def on_commit(self, commit: Commit) -> None:
        if found := self._inversion_in(commit.notes):
            self._attacked = True
            commit.log("gradient_loss", found.mismatch)

    def on_score(self, scoring: Scoring) -> None:
        if found := self._inversion_in(scoring.notes):
            owner = found.clients[0] if len(found.clients) == 1 else COHORT
            tries = {self.method: found.images} | ({"analytic": found.start} if len(found.start) else {})
            candidates = {
                name: Candidates(images, len(images), clients=found.clients) for name, images in tries.items()
            }
            self._report(scoring, [Attempt(name, {owner: own}) for name, own in candidates.items()])

    def _inversion_in(self, notes: Notes) -> Inversion | None:
        return notes.received.get(self.client) or notes.summed

    def state_dict(self) -> dict:
        return super().state_dict() | {"attacked": self._attacked}

    def load_state_dict(self, state_dict: dict) -> None:
        super().load_state_dict(state_dict)
        self._attacked = state_dict["attacked"]
