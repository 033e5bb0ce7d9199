"""Gradient inversion by an honest but curious server."""

import logging
import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from fl_lightning import (
    Capability,
    Commit,
    Contract,
    Message,
    NotApplicableError,
    Scoring,
    Server,
    Setup,
    Stage,
    class_labels,
    example_losses,
    inputs_of,
    labels_of,
    logits_of,
    preview_optimizer,
    setting,
)
from fl_lightning.callbacks.attacks.inversion import gradient_matching
from fl_lightning.callbacks.attacks.inversion.soft_gates import SoftGates
from fl_lightning.callbacks.attacks.knowledge import Response
from fl_lightning.callbacks.attacks.reconstruction import Attempt, Candidates, ReconstructionAttack

log = logging.getLogger(__name__)


@dataclass(kw_only=True, eq=False)
class GradientInversion(ReconstructionAttack):
    """Optimizes images until their gradient matches one client's update.

    Runs at a server that follows the protocol and sees that client's own update, so it is refused where updates are
    hidden. It is strong on few images and few steps, and weak on many. An attack that fails proves nothing.

    Example:
        Trainer(callbacks=[TrainerBridge(every_n_steps=1), GradientInversion()])
    """

    contract = Contract(Stage.RECEIVE, needs={Capability.INDIVIDUAL_UPDATES}, attack=True)
    subject = "Curious server"

    client: int = setting(0, "The victim", at_least=0)
    rounds: list[int] | None = setting(None, "The rounds to attack; null: the victim's first", at_least=1)
    method: Literal["cosine", "dlg"] = setting("cosine", "Geiping et al.'s cosine loss, or DLG's squared distance")
    iterations: int = setting(3000, "Optimization steps in each restart", at_least=1)
    restarts: int = setting(2, "Random starts; the lowest gradient loss wins", at_least=1)
    total_variation: float = setting(0.005, "Weight of the cosine method's smoothness priors", at_least=0)
    max_images: int = setting(16, "The most images that it fits at once", at_least=1)

    @classmethod
    def audit_settings(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        return given or {"iterations": 300, "restarts": 1}

    def on_federation_start(self, setup: Setup) -> None:
        setup.check_client(self.client, self.key)
        setup.check_rounds(self.rounds or (), self.key)
        super().on_federation_start(setup)
        self._attacked = False
        if self._predictions(setup.build(setup.initial)) is None:
            raise NotApplicableError(
                f"{self.key} needs a classifier: a module whose forward maps images to logits, and labels"
            )

    def on_receive(self, update: Message, server: Server) -> dict | None:
        due = not self._attacked if self.rounds is None else server.round in self.rounds
        if update.sender != self.client or not due:
            return None
        with torch.enable_grad():
            fit = self._invert(update.values[update.layout.injected_size :].to(server.weights), server)
        return {"images": fit.images.float().cpu(), "mismatch": fit.mismatch}

    def _invert(self, increment: Tensor, server: Server) -> gradient_matching.Fit:
        work, weights = self._setup.batchings[self.client], server.weights.clone()
        if work.steps > 1:
            # The gradient halfway along the update stands in for the steps' mean (Zhu et al. 2023).
            weights[: len(increment)] += increment / 2
        model = self._setup.build(weights)
        target = -increment / (Response.of(preview_optimizer(model, work)[0], 1).gain * work.steps)
        count = min(work.records, work.steps * work.batch_size, self.max_images)
        labels, trained = self._labels(model, target, count), [p for p in model.parameters() if p.requires_grad]

        def gradient(images: Tensor) -> Tensor:
            # L-BFGS's line search needs the true derivative.
            with SoftGates() if self.method == "cosine" else nullcontext():
                logits: Any = logits_of(model, self._pixels.from_unit(images))
            loss = example_losses(logits, labels).mean()
            parts = torch.autograd.grad(loss, trained, create_graph=True, materialize_grads=True)
            return torch.cat([part.reshape(-1) for part in parts])

        prior, fits = gradient_matching.ImagePrior(self._pixels.images(self._public).to(target)), []
        for restart in range(self.restarts):
            stream = server.streams.shared(f"{self.key} {restart}")
            start = 0.05 * stream.normal_like(prior.mean.expand(count, *prior.mean.shape))
            if self.method == "dlg":
                fit = gradient_matching.match_distance(gradient, target, prior.mean + start, self.iterations)
            else:
                fit = gradient_matching.match_cosine(
                    gradient, target, start, self.iterations, self.total_variation, prior
                )
            fits.append(fit)
        finite = [fit for fit in fits if math.isfinite(fit.mismatch) and fit.images.isfinite().all()]
        if not finite:
            log.warning("%s diverged in round %d. That is a failed attack, not protection.", self.key, server.round)
        return min(finite, key=lambda fit: fit.mismatch, default=gradient_matching.Fit(start[:0], math.inf))

    def _predictions(self, model: LightningModule) -> tuple[Tensor, bool] | None:
        """The mean prediction on public images, and whether the task is multi-label."""
        batch, like = self._public.head(64).whole(), next(model.parameters())
        with torch.no_grad():
            logits = logits_of(model, inputs_of(batch).to(like))
        labels = class_labels(logits, labels_of(batch))
        if logits is None or labels is None:
            return None
        return (logits.sigmoid() if labels.ndim == 2 else logits.softmax(1)).mean(0), labels.ndim == 2

    def _labels(self, model: LightningModule, target: Tensor, count: int) -> Tensor:
        predictions, layout = self._predictions(model), self._setup.layout
        assert predictions is not None
        mean, multilabel = predictions
        gradients = layout.named(nn.functional.pad(target, (0, layout.size - len(target))))
        outputs = [gradients[name] for name, shape in layout.parameters if shape[:1] == mean.shape]
        # Without a bias, a row of the last weight has the bias gradient's sign, since its inputs are not negative.
        output = outputs[-1].reshape(len(mean), -1).mean(1) if outputs else torch.zeros_like(mean)
        return gradient_matching.infer_labels(output, mean, count, multilabel=multilabel)

    def on_commit(self, commit: Commit) -> None:
        if seen := commit.notes.received.get(self.client):
            self._attacked = True
            commit.log("gradient_loss", seen["mismatch"])

    def on_score(self, scoring: Scoring) -> None:
        if seen := scoring.notes.received.get(self.client):
            self._report(
                scoring, [Attempt(self.method, {self.client: Candidates(seen["images"], len(seen["images"]))})]
            )

    def state_dict(self) -> dict:
        return super().state_dict() | {"attacked": self._attacked}

    def load_state_dict(self, state_dict: dict) -> None:
        super().load_state_dict(state_dict)
        self._attacked = state_dict["attacked"]
