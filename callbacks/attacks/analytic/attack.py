"""Analytic inversion by an honest but curious server, or by an outsider on the wire."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

import fl_lightning as fl
from fl_lightning.callbacks.attacks.analytic import scorer
from fl_lightning.callbacks.attacks.analytic.reader import Extraction, UpdateReader
from fl_lightning.callbacks.attacks.knowledge import Knowledge
from fl_lightning.callbacks.attacks.observations import Observation
from fl_lightning.callbacks.attacks.preprocessing import StepPreprocessing
from fl_lightning.callbacks.attacks.reconstruction import PassiveAttack

MOST_UNLABELLED = 8


@dataclass(kw_only=True, eq=False)
class AnalyticInversion(PassiveAttack):
    """Calculates a client's inputs, class counts and words from the update that it sends, and changes nothing.

    The first linear layer gives its inputs away: the examples themselves or, behind convolutions or a backbone, their
    features. The last one gives the class counts, and a text model its tokens and sentences. Where updates are masked
    or shuffled it attacks their sum, and any that are left whole. It needs no public data. A failure proves nothing.

    Tokens show in the span of a layer's update, in the rows of a trained output layer, and in those of an untied
    embedding. Whole sentences need a causal model, one step of SGD without dropout, and fewer tokens than the layer is
    wide or LoRA's rank. They are shown as words if the module, data set or collate function has a `tokenizer`.

    With `view="wire"` it is an outsider who knows the first model and the public settings. Each search for a separation
    by sparsity takes about a second for 16 examples.

    It tries the ratios of rows that one example fired alone, then the zeros that ReLU leaves (SPEAR, Dimitrov et al.
    2024), and else independent components, which are never exact. Class counts follow iLRG (Ma et al. 2023).

    Example:
        Trainer(callbacks=[TrainerBridge(every_n_steps=1), AnalyticInversion()])
    """

    contract = fl.Contract(fl.Stage.RECEIVE, attack=True)

    max_clients: int = fl.setting(16, "With no victim named, attack so many sites, the smallest first", at_least=1)
    view: Literal["server", "wire", "peer"] = fl.setting("server", "Where the update is seen; peer: at another site")  # type: ignore[assignment]
    searches: int = fl.setting(
        4, "The most searches that separate examples by sparsity; 0: row ratios only", at_least=0
    )
    max_examples: int = fl.setting(64, "The most examples that it tries to separate by sparsity", at_least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._read_with: Knowledge | None = None

    @classmethod
    def audit_settings(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"searches": 1, "max_examples": 32, **given}

    def on_federation_start(self, setup: fl.Setup) -> None:
        self._start(known := Knowledge.of(setup, StepPreprocessing(setup)))
        self._due: list[int] = []
        self._reader = UpdateReader(known, searches=self.searches, most=self.max_examples)
        self._scorer, self._read_with = scorer.ExtractionScorer(self._leaks), known
        self._last_overheard: Tensor = setup.initial

    def _read(self, seen: Observation, round_number: int) -> Extraction:
        return self._reader.read(seen, self._known.streams.shared(f"{self.key} {round_number}", seen.clients[0]))

    def on_local_end(self, turn: fl.Turn) -> None:
        super().on_local_end(turn)
        # A tap sees who sends, but `on_wire` gets one message at a time.
        self._due = self._due_in(turn.delivery.server) if self.view == "wire" else []

    def on_wire(self, message: fl.Message, tap: fl.Tap) -> dict[str, Any] | None:
        if self.view != "wire" or message.sender is None or message.sender >= self._known.cohorts.clients:
            return None
        followed = self._victims.followed or self._due
        follows_model = self._known.protocol == "flop" and message.sender in followed
        if not follows_model and message.sender not in self._due:
            return None
        seen = self._observer.wire(message, tap, self._last_overheard, informed=False)
        reading = self._read(seen, tap.round) if message.sender in self._due else None
        return {"reading": reading, "model": seen.weights_after(1) if follows_model else None}

    def _study(self, seen: list[Observation], server: fl.Server) -> list[Extraction]:
        return [self._read(one, server.round) for one in seen[: 1 + MOST_UNLABELLED]]

    def _found_in(self, notes: fl.Notes) -> list[Extraction]:
        overheard = [heard["reading"] for heard in notes.tapped.values() if heard["reading"] is not None]
        return overheard + super()._found_in(notes)

    def on_commit(self, commit: fl.Commit) -> None:
        super().on_commit(commit)
        if models := [heard["model"] for heard in commit.notes.tapped.values() if heard["model"] is not None]:
            self._last_overheard = torch.stack(models).mean(0).to(self._known.device)

    def on_score(self, scoring: fl.Scoring) -> None:
        super().on_score(scoring)
        self._scorer.score(scoring, self._found_in(scoring.notes))

    def findings(self, metrics: Mapping[str, Any]) -> Iterable[fl.Finding]:
        return scorer.unscored_findings(self.key, metrics)

    def attack_results(self, metrics: Mapping[str, Any]) -> Iterable[fl.AttackResult]:
        yield scorer.inputs_result(self.key, self.adversary, self._read_with, metrics)
        yield scorer.labels_result(f"{self.key}_labels", self.adversary, self._read_with, metrics)

    def state_dict(self) -> dict[str, Any]:
        overheard = None if self._last_overheard is self._known.initial else self._last_overheard
        return super().state_dict() | {"overheard": overheard}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if state_dict["overheard"] is not None:
            self._last_overheard = state_dict["overheard"].to(self._known.device)
