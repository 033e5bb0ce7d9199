"""Membership inference: was this example among the training data?"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from scipy.stats import binomtest, norm
from torch import Tensor
from torchmetrics.functional.classification import binary_auroc, binary_roc

from fl_lightning import (
    Adversary,
    AttackResult,
    Capability,
    Contract,
    FederatedCallback,
    Finding,
    FlatModel,
    Message,
    NotApplicableError,
    Samples,
    Scoring,
    Server,
    Setup,
    Stage,
    Verdict,
    class_labels,
    example_losses,
    inputs_of,
    labels_of,
    logits_of,
    placed,
    setting,
)

REFERENCE_MODELS, REFERENCE_STEPS, REFERENCE_BATCH = 2, 150, 32
FEWEST = 10
"""With fewer members and non-members than this, an attack is not scored."""


def confidence(logits: Tensor, labels: Tensor) -> Tensor:
    """The log odds of the true label (Carlini et al. 2022): the loss, on a scale that keeps small ones apart."""
    logits = logits.double().nan_to_num()
    if labels.ndim == 2:
        return (logits * (2 * labels - 1)).mean(1)
    return logits.gather(1, labels[:, None])[:, 0] - logits.scatter(1, labels[:, None], -math.inf).logsumexp(1)


def rate_attack(members: Tensor, others: Tensor, level: float = 0.95) -> dict[str, float]:
    """AUC with Hanley and McNeil's interval, and the true-positive rate at 1% false ones with Clopper-Pearson's."""
    # Ranks, because torchmetrics would squash scores through a sigmoid, and tie the large ones.
    ranks = torch.cat([members, others]).unique(return_inverse=True)[1]
    scores, truth = ranks / len(ranks), (torch.arange(len(ranks)) < len(members)).long()
    auc, (false_rates, true_rates, _) = float(binary_auroc(scores, truth)), binary_roc(scores, truth)
    tpr, m, n = float(true_rates[false_rates <= 0.01].max()), len(members), len(others)
    variance = auc * (1 - auc) + (m - 1) * (auc / (2 - auc) - auc**2) + (n - 1) * (2 * auc**2 / (1 + auc) - auc**2)
    margin = float(norm.ppf((1 + level) / 2)) * math.sqrt(max(variance, 0) / (m * n))
    low, high = binomtest(round(tpr * m), m).proportion_ci(level)
    rates = {"auc": auc, "auc_low": max(auc - margin, 0.0), "auc_high": min(auc + margin, 1.0)}
    return rates | {"tpr_at_1pct_fpr": tpr, "tpr_at_1pct_fpr_low": float(low), "tpr_at_1pct_fpr_high": float(high)}


@dataclass(kw_only=True, eq=False)
class MembershipInference(FederatedCallback):
    """Tells training examples from others by their loss, calibrated for each example's difficulty (Watson et al. 2022).

    The `global` attack sees the final model, and calibrates by reference models trained on the public split. The
    `update` attack is the server's, where it sees single updates: it adds up how much each of the victim's updates
    raised an example's confidence. Members and non-members are matched by class. The headline is the worst case.

    Example:
        Federation(callbacks=[MembershipInference()])
    """

    key = "membership"
    contract = Contract(Stage.RECEIVE, needs={Capability.SEVERAL_CLIENTS}, attack=True)

    client: int = setting(0, "The victim of the attack on updates", at_least=0)
    examples: int = setting(1000, "The most members that are tested, and as many non-members", at_least=FEWEST)

    def on_federation_start(self, setup: Setup) -> None:
        setup.check_client(self.client, self.key)
        self._setup, self._public = setup, setup.public(self.key)
        batch = placed(self._public.head(2).whole(), setup.device, self._setup.initial.dtype)
        if class_labels(logits_of(setup.build(setup.initial).eval(), inputs_of(batch)), labels_of(batch)) is None:
            raise NotApplicableError(
                f"{self.key} needs a classifier: a module whose forward maps inputs to logits, and labels"
            )
        self.gains: list[Tensor] = []
        self._groups: dict[tuple[int, ...], list[list[Samples]]] = {}

    def on_receive(self, update: Message, server: Server) -> tuple[Tensor, Tensor] | None:
        if update.sender != self.client:
            return None
        trained = server.weights + update.vector()[update.layout.injected_size :].to(server.weights)
        return server.weights, self._setup.layout.repair(trained)

    def on_score(self, scoring: Scoring) -> None:
        if seen := scoring.notes.received.get(self.client):
            before, after = (self._confidences(scoring, weights, [self.client]) for weights in seen)
            earlier = self.gains or [torch.zeros(())] * 2
            self.gains = [total + new - old for total, new, old in zip(earlier, after, before, strict=True)]
        if not scoring.last:
            return
        everyone = range(len(scoring.data.clients))
        plain = self._confidences(scoring, scoring.weights, everyone)
        references = [self._confidences(scoring, self._reference(n), everyone) for n in range(REFERENCE_MODELS)]
        calibrated = [own - torch.stack(others).mean(0) for own, *others in zip(plain, *references, strict=True)]
        attacks = [("global", plain), ("global", calibrated), ("update", self.gains)]
        attacks = [(name, scores) for name, scores in attacks if scores and len(scores[0]) >= FEWEST]
        # The worst of several attacks is reported, so each interval is widened for their number.
        rated = [(name, rate_attack(scores[0], scores[1], level=1 - 0.05 / len(attacks))) for name, scores in attacks]
        for view in ("global", "update", ""):
            own = [rates for name, rates in rated if view in (name, "")]
            for metric in ("auc", "tpr_at_1pct_fpr") if own else ():
                worst = max(own, key=lambda rates: rates[metric])
                for name in (metric, f"{metric}_low", f"{metric}_high"):
                    scoring.log(f"{view}/{name}".lstrip("/"), worst[name])
            if own:
                scoring.log(f"{view}/leaks".lstrip("/"), int(any(rates["auc_low"] > 0.5 for rates in own)))

    def _confidences(self, scoring: Scoring, weights: Tensor, clients: Sequence[int]) -> list[Tensor]:
        """Of the members and of the non-members."""
        if tuple(clients) not in self._groups:
            self._groups[tuple(clients)] = self._matched_groups(scoring, clients)
        found = []
        for group in self._groups[tuple(clients)]:
            predictions = [scoring.evaluator.predict(weights, samples) for samples in group if len(samples)]
            found.append(torch.cat([torch.zeros(0), *(confidence(*each) for each in predictions if each is not None)]))
        return found

    def _matched_groups(self, scoring: Scoring, clients: Sequence[int]) -> list[list[Samples]]:
        """A client's own test split is the fairest comparison. Without any, the global test set is dealt out."""
        data, stream = scoring.data, self._setup.streams.shared(self.key)
        own = [client for client in clients if client in data.client_tests]
        chosen = [
            (own or clients)[index] for index in stream.permutation(len(own or clients))[: self.examples].tolist()
        ]
        if own:
            pools = [data.client_tests[client] for client in chosen]
        elif data.test is not None:
            pools = [data.test.subset(part) for part in stream.permutation(len(data.test)).tensor_split(len(chosen))]
        else:
            return [[], []]
        groups: list[list[Samples]] = [[], []]
        most = math.ceil(self.examples / len(chosen))
        for client, pool in zip(chosen, pools, strict=True):
            if len(pool):
                pair = [each.subset(stream.permutation(len(each))[: 4 * most]) for each in (data.clients[client], pool)]
                for group, samples, positions in zip(groups, pair, _same_classes(pair[0], pair[1], most), strict=True):
                    group.append(samples.subset(positions))
        return groups

    def _reference(self, number: int) -> Tensor:
        model, stream = self._setup.build(self._setup.initial), self._setup.streams.shared(f"{self.key} {number}")
        optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], lr=3e-3)
        with torch.enable_grad():
            for _ in range(REFERENCE_STEPS):
                batch = self._public.batch(stream.permutation(len(self._public))[:REFERENCE_BATCH])
                batch = placed(batch, self._setup.device, self._setup.initial.dtype)
                logits: Any = logits_of(model, inputs_of(batch))
                optimizer.zero_grad()
                example_losses(logits, class_labels(logits, labels_of(batch))).mean().backward()  # type: ignore[arg-type]
                optimizer.step()
        return FlatModel(model, with_buffers=bool(self._setup.layout.buffers)).read()

    def findings(self, metrics: Mapping[str, Any]) -> Iterable[Finding]:
        if "auc" not in metrics:
            yield Finding("Membership", f"Not tested: it needs the last round, and {FEWEST} members and non-members.")
            return
        verdict = "LEAKS." if metrics["leaks"] else "The attack failed here, which is no proof of privacy."
        yield Finding(
            "Membership",
            f"{verdict} AUC {metrics['auc']:.2f} ({metrics['auc_low']:.2f} to {metrics['auc_high']:.2f}; chance: 0.50)."
            f" It finds {metrics['tpr_at_1pct_fpr']:.1%} of training examples at 1% false alarms.",
        )

    def attack_results(self, metrics: Mapping[str, Any]) -> Iterable[AttackResult]:
        for view, adversary in (("update", Adversary.CURIOUS_SERVER), ("global", Adversary.MODEL_USER)):
            result = partial(AttackResult, name=f"{self.key}_{view}", adversary=adversary, leaked="membership")
            if f"{view}/leaks" not in metrics:
                yield result(verdict=Verdict.FAILED, detail="the attack had nothing to score in this run")
                continue
            auc, low, high = (metrics[f"{view}/auc{end}"] for end in ("", "_low", "_high"))
            yield result(
                verdict=Verdict.LEAKS if metrics[f"{view}/leaks"] else Verdict.NOT_BROKEN,
                measure="membership AUC",
                amount=auc,
                floor=0.5,
                detail=f"AUC {auc:.2f} ({low:.2f} to {high:.2f})",
            )

    def state_dict(self) -> dict[str, Any]:
        return {"gains": self.gains}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.gains = state_dict["gains"]


def _same_classes(members: Samples, others: Samples, most: int) -> list[Tensor]:
    """Positions in each set, paired by label: a site's mix of classes must not pass for membership."""
    labels: list[Any] = [labels_of(samples.whole()) for samples in (members, others)]
    waiting: dict[tuple, list[int]] = {}
    for position, label in enumerate(labels[1].reshape(len(others), -1).tolist()):
        waiting.setdefault(tuple(label), []).append(position)
    rows = enumerate(map(tuple, labels[0].reshape(len(members), -1).tolist()))
    pairs = [(position, waiting[label].pop()) for position, label in rows if waiting.get(label)][:most]
    return list(torch.tensor(pairs, dtype=torch.long).view(-1, 2).T)
