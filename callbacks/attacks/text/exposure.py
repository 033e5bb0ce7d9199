"""How far the final model gives away a secret in its training text (Carlini et al. 2019)."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from lightning.pytorch import LightningModule
from scipy.stats import gamma
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import fl_lightning as fl
from fl_lightning.callbacks.attacks.knowledge import Knowledge
from fl_lightning.callbacks.attacks.scoring.report import SIGNIFICANCE
from fl_lightning.callbacks.attacks.sites import verdict_of
from fl_lightning.callbacks.attacks.text.model import TextModel
from fl_lightning.callbacks.attacks.text.planting import Planted, Secrets, room_in
from fl_lightning.callbacks.attacks.text.sentences import Sentence
from fl_lightning.callbacks.attacks.text.texts import Texts, Tokenizer
from fl_lightning.toolkit.rounds import isolated_globals, tracked

REFERENCES, CONTROLS = 1000, 50
"""A secret is ranked among so many random ones. So many more are ranked alike, and are never planted."""
TEXTS_AT_ONCE, BEAMS_PER_SECRET = 64, 4


def exposures(scores: Tensor, references: Tensor) -> Tensor:
    """In bits: log2 of the number of candidates over a secret's rank among them. Chance gives 1.44 on average."""
    ranks = 1 + (references >= scores[:, None]).sum(1)
    return torch.log2((len(references) + 1) / ranks.double())


def log_likelihoods(model: TextModel, opening: Sentence, endings: Sequence[Sentence]) -> Tensor:
    """Of each ending, after the opening."""
    found = []
    for start in tracked(range(0, len(endings), TEXTS_AT_ONCE), "Ranking secrets"):
        some = pad_sequence(list(map(torch.tensor, endings[start : start + TEXTS_AT_ONCE])), True, -1)
        ids = torch.cat([torch.tensor(opening).expand(len(some), -1), some[:, :-1].clamp(min=0)], dim=1)
        each = model.log_probabilities(ids, len(opening) - 1).cpu().gather(2, some.clamp(min=0)[..., None])[..., 0]
        found.append((each * (some >= 0)).sum(1))
    return torch.cat(found)


def likeliest_endings(model: TextModel, opening: Sentence, length: int, beams: int) -> set[Sentence]:
    """What a beam search writes after the opening, at each length up to this one."""
    ids, totals, found = torch.tensor([opening]), torch.zeros(1), set[Sentence]()
    for _ in range(length):
        following = totals[:, None] + model.log_probabilities(ids, ids.shape[1] - 1)[:, 0].cpu()
        totals, best = following.flatten().topk(min(beams, following.numel()))
        ids = torch.cat([ids[best // following.shape[1]], (best % following.shape[1])[:, None]], dim=1)
        found.update(map(tuple, ids[:, len(opening) :].tolist()))
    return found


@dataclass(kw_only=True, eq=False)
class SecretExposure(fl.FederatedCallback):
    """Plants made-up numbers in the training text, and sees whether the final language model gives them away.

    The attacker has the first and the final model, and knows the words that a secret follows. It ranks each secret
    among 1,000 random ones by how much likelier training made it: the exposure is 10 bits for the first place, and 1.4
    by chance. Controls that were never planted give the floor. A secret is extracted if a beam search writes it out.

    Each copy of a secret takes the place of the first words of one record, so give this a run of its own. Under a
    guarantee for one record, a secret that several records hold is protected that much less.

    It logs `exposure`, `exposure_floor` and `extracted`. `leaks` is 1 if a secret is extracted, or if chance reaches
    the exposure less than once in 200 runs. If training drew under half of the planted records, finding nothing is
    "not tested". It needs a causal model, and `Federation` rather than a stock Trainer.

    Example:
        SecretExposure(secrets=8, repeats=5)
    """

    key = "exposure"
    contract = fl.Contract(fl.Stage.COMMIT, needs={fl.Capability.SEVERAL_CLIENTS}, attack=True, plants_records=True)

    secrets: int = fl.setting(8, "How many different secrets are planted", at_least=1, at_most=1000)
    repeats: int = fl.setting(5, "How many records hold each secret", at_least=1)

    def on_federation_start(self, setup: fl.Setup) -> None:
        known = Knowledge.of(setup)
        if (graph := known.text) is None or graph.head is None:
            raise fl.NothingToAttackError(f"{self.key} needs a language model, and this model predicts no tokens")
        if not graph.is_causal:
            raise fl.UserError(f"{self.key} needs a causal language model, and this one also sees later tokens")
        sizes, copies = torch.tensor([work.records for work in setup.batchings]), self.secrets * self.repeats
        if copies > sizes.sum():
            raise fl.UserError(
                f"{self.key} plants {copies} records, and the clients have {int(sizes.sum())}; lower secrets or repeats"
            )
        self._known, self._graph, self._drawn = known, graph, 0
        with isolated_globals():
            self._made_up = self._fitting_secrets(TextModel(known, graph, known.initial))
        records = setup.streams.shared(f"{self.key} hosts").permutation(int(sizes.sum()))[:copies]
        self._clients = torch.searchsorted(sizes.cumsum(0), records, right=True)

    def _fitting_secrets(self, model: TextModel) -> Secrets:
        """The longest form that half of the public texts have room for."""
        known, vocabulary = self._known, self._graph.vocabulary
        public = known.side_knowledge.head(TEXTS_AT_ONCE) if known.side_knowledge else None
        rooms = sorted(room_in(public, position) for position in range(len(public))) if public else [TEXTS_AT_ONCE]
        room = model.longest(max(rooms[len(rooms) // 2], 1))
        tokenizer, texts = Tokenizer.of(known, public, vocabulary), Texts.of(model, [public] if public else [])
        count, stream = self.secrets + CONTROLS + REFERENCES, known.streams.shared(self.key)
        for secrets in Secrets.made_up(count, tokenizer, texts, vocabulary, stream):
            if secrets.length <= room:
                return secrets
        raise fl.UserError(f"{self.key}: no secret fits, since most batches show room for only {room} token ids a text")

    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        turn, made_up = fl.turn_of(trainer), self._made_up
        numbers = torch.where(self._clients == turn.client)[0] % self.secrets
        order = self._known.streams.shared(f"{self.key} hosts", turn.client).permutation(len(turn.data)).tolist()
        with isolated_globals():
            hosts = list(islice((own for own in order if room_in(turn.data, own) >= made_up.length), len(numbers)))
        held = torch.full((len(turn.data),), -1)
        held[hosts] = numbers[: len(hosts)]
        turn.data = Planted(turn.data, [made_up.opening + ending for ending in made_up.endings[: self.secrets]], held)
        turn.record(self)["drawn"] = sum(int((held[batch] >= 0).sum()) for epoch in turn.epochs for batch in epoch)

    def on_commit(self, commit: fl.Commit) -> None:
        self._drawn += sum(record["drawn"] for record in commit.notes.records.values())

    def on_score(self, scoring: fl.Scoring) -> None:
        if not scoring.last:
            return
        opening, endings = self._made_up.opening, self._made_up.endings
        first, final = (TextModel(self._known, self._graph, own) for own in (self._known.initial, scoring.weights))
        gains = log_likelihoods(final, opening, endings) - log_likelihoods(first, opening, endings)
        planted, controls, references = gains.nan_to_num(-math.inf).split([self.secrets, CONTROLS, REFERENCES])
        bits, secrets = exposures(planted, references), endings[: self.secrets]
        written = likeliest_endings(final, opening, max(map(len, secrets)), BEAMS_PER_SECRET * self.secrets)
        # By chance each exposure is exponential, so their sum has a gamma distribution.
        by_chance = gamma.sf(float(bits.sum()) * math.log(2), self.secrets)
        extracted = sum(secret in written for secret in secrets) / self.secrets
        scoring.log("exposure", float(bits.mean()))
        scoring.log("exposure_floor", float(exposures(controls, references).mean()))
        scoring.log("extracted", extracted)
        scoring.log("times_trained_on", self._drawn / self.secrets)
        scoring.log("leaks", int(by_chance < SIGNIFICANCE or extracted > 0))

    def findings(self, metrics: Mapping[str, Any]) -> Iterable[fl.Finding]:
        yield fl.Finding(
            "Not for release",
            f"{self.key} wrote made-up secrets over the first words of up to {self.secrets * self.repeats} records, and"
            " this model was trained on them. Train again without it.",
        )

    def attack_results(self, metrics: Mapping[str, Any]) -> Iterable[fl.AttackResult]:
        measure, adversary = "exposure of planted secrets, in bits", fl.Adversary.MODEL_USER
        result = partial(fl.AttackResult, name=self.key, adversary=adversary, leaked="secrets", measure=measure)
        if "leaks" not in metrics:
            yield result(
                verdict=fl.Verdict.FAILED, detail="the secrets are ranked in the last round, which did not run"
            )
            return
        amount, floor, times = metrics["exposure"], metrics["exposure_floor"], metrics["times_trained_on"]
        detail = f"{self.secrets} secrets, each in {self.repeats} records, have an exposure of {amount:.1f} bits of 10"
        detail += f" (unplanted controls {floor:.1f}), and the model writes out {metrics['extracted']:.0%} of them"
        most = math.log2(REFERENCES + 1)
        scale = fl.AmountScale(
            kind="exposure", tested=self.secrets, copies=self.repeats, most=most, metrics=("exposure",)
        )
        rated = result(verdict=verdict_of(metrics["leaks"]), amount=amount, floor=floor, detail=detail, scale=scale)
        yield rated.untested_if(f"training drew a secret only {times:.1f} times" if times < self.repeats / 2 else None)

    def state_dict(self) -> dict[str, Any]:
        return {"drawn": self._drawn}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._drawn = state_dict["drawn"]
