"""Gradient inversion by an honest but curious server."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from fl_lightning import Commit, Contract, Scoring, Server, Setup, Stage, setting
from fl_lightning.callbacks.attacks.examples import InputScale
from fl_lightning.callbacks.attacks.inversion.inverter import Inversion, Inverter
from fl_lightning.callbacks.attacks.knowledge import Knowledge
from fl_lightning.callbacks.attacks.observations import Observation
from fl_lightning.callbacks.attacks.preprocessing import StepPreprocessing
from fl_lightning.callbacks.attacks.reconstruction import PassiveAttack
from fl_lightning.callbacks.attacks.scoring.candidates import Candidates, Subject


@dataclass(kw_only=True, eq=False)
class GradientInversion(PassiveAttack):
    """Adjusts made-up inputs until training on them, by the module's own loss, gives the update that a client sent.

    Runs at a server that follows the protocol. It starts from what analytic inversion finds, and from the patches that
    a deep network's update spans. It fits masks and other targets too, follows the client's local steps, and uses
    BatchNorm's statistics where they are sent. Where updates are hidden it attacks their sum, or one that a shuffler
    left whole. It is strong on few examples and weak on many. An attack that fails proves nothing.

    Three methods run in turn, and `attacker` names the one that leaked most. `analytic` reads the linear layers.
    `row_space` fits the patches that deep convolutions' updates span. `cosine` matches the whole gradient (Geiping et
    al. 2020). Restarts are chosen by `gradient_loss`, never by the truth. Beyond `max_steps` steps, or with another
    optimizer than SGD, one gradient at a fitted point along the update stands in for all (Zhu et al. 2023).

    Example:
        Trainer(callbacks=[TrainerBridge(every_n_steps=1), GradientInversion()])
    """

    contract = Contract(Stage.RECEIVE, attack=True)

    max_clients: int = setting(3, "With no victim named, attack so many sites, the smallest first", at_least=1)
    method: Literal["cosine", "dlg"] = setting("cosine", "Geiping et al.'s cosine loss, or DLG's squared distance")
    iterations: int = setting(1000, "Optimization steps in each restart", at_least=1)
    restarts: int = setting(2, "Random starts; those with the lowest gradient loss are kept", at_least=1)
    total_variation: float = setting(0.005, "Weight of the cosine method's smoothness priors", at_least=0)
    max_images: int | None = setting(None, "The most examples fitted at once; null: 16 images or 128 rows", at_least=1)
    partial_iterations: int | None = setting(
        None, "Optimization steps where an update holds more examples than that; null: as many", at_least=1
    )
    max_steps: int = setting(8, "The most local steps that it follows one by one", at_least=1)

    @classmethod
    def audit_settings(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        return given or {"iterations": 500, "partial_iterations": 150, "restarts": 1, "max_clients": 1}

    def on_federation_start(self, setup: Setup) -> None:
        known = Knowledge.of(setup, StepPreprocessing(setup, fits_inputs=True)).with_real_inputs(self.key)
        self._start(known)
        self._subject = Subject(InputScale.of(known, known.examples))
        self._inverter = Inverter(known, self._subject.scale, self)

    def _study(self, seen: list[Observation], server: Server) -> list[Inversion]:
        # Of the updates that a shuffler left whole, the server cannot tell whose is which.
        return [self._inverter.invert(seen[-1], lambda purpose: server.streams.shared(f"{self.key} {purpose}"))]

    def on_commit(self, commit: Commit) -> None:
        super().on_commit(commit)
        if found := self._found_in(commit.notes):
            commit.log("gradient_loss", min(inversion.mismatch for inversion in found))

    def on_score(self, scoring: Scoring) -> None:
        super().on_score(scoring)
        candidates = [
            Candidates(name, self._subject, found.clients, inputs, doubt=found.doubt)
            for found in self._found_in(scoring.notes)
            for name, inputs in found.tries.items()
        ]
        self._leaks.add(scoring, candidates)
