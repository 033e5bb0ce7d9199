"""Scores for an attacker who has only the final model. They need no more than each example's loss."""

import math
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from fl_lightning import Stream, UserError, inputs_of
from fl_lightning.callbacks.attacks.knowledge import Knowledge
from fl_lightning.callbacks.attacks.membership.targets import Targets
from fl_lightning.callbacks.attacks.model_copy import PROBED_EXAMPLES, ModelCopy
from fl_lightning.toolkit.data import Samples
from fl_lightning.toolkit.rounds import FlatModel, isolated_globals, tracked

REFERENCE_MODELS, REFERENCE_STEPS, REFERENCE_BATCH = 2, 150, 32
REFERENCE_VALUES = 2**17
"""A batch of large inputs, such as volumes, holds about so many values, but no fewer examples than a client's."""
SMALLEST_LOSS = 1e-9
OFFLINE_SLOPE = 0.3
"""RMIA's `a`: a reference model that had trained on an example would give it the probability a p + 1 - a."""


def log_odds(logits: Tensor, labels: Tensor) -> Tensor:
    """The log odds of the true label (Carlini et al. 2022): the loss, on a scale that keeps small ones apart."""
    logits, labels = logits.double().nan_to_num(), labels.clamp(min=0)
    if labels.ndim == 2:
        return (logits * (2 * labels - 1)).mean(1)
    return logits.gather(1, labels[:, None])[:, 0] - logits.scatter(1, labels[:, None], -math.inf).logsumexp(1)


def confidences(known: Knowledge, weights: Tensor) -> Callable[[Samples], Tensor]:
    """Measures how well some weights fit each example: by a classifier's log odds, or else by its own loss."""
    if not known.has_classes:
        model = known.model(weights)
        # A signed logarithm keeps small losses apart, as log odds do.
        return lambda samples: -torch.asinh(model.losses(samples) / SMALLEST_LOSS)
    weights = known.layout.repair(weights.to(known.initial, copy=True))

    def measure(samples: Samples) -> Tensor:
        if (predicted := known.predict(weights, samples)) is None or len(predicted) != len(samples):
            raise UserError(
                "membership needs a row and a label for each example of a batch, and some batches lack them; a"
                " collate function that drops examples must always drop the same ones"
            )
        return log_odds(predicted.outputs, predicted.labels)

    return measure


def confidences_of(
    targets: Targets, known: Knowledge, weights: Tensor, clients: Collection[int] | None = None
) -> Tensor:
    """A classifier's do not depend on an example's batch, so small parts of the targets share a pass."""
    return targets.scores(confidences(known, weights), clients, in_any_batch=known.has_classes)


def rmia(own: Tensor, references: Tensor, *, are_log_odds: bool) -> Tensor:
    """The likelihood ratio of offline RMIA (Zarifzadeh et al. 2024), from confidences.

    RMIA's score is this ratio's rank among those of other examples, which leaves the ROC curve as it is.
    """
    if are_log_odds:
        likelihood, if_out = own.sigmoid(), references.sigmoid().mean(0)
    else:
        # A loss of any other kind has its own zero and scale.
        best, scale = max(own.max(), references.max()), references.std().clamp(min=1e-30)
        likelihood, if_out = ((own - best) / scale).exp(), ((references - best) / scale).exp().mean(0)
    return likelihood / (((1 + OFFLINE_SLOPE) * if_out + 1 - OFFLINE_SLOPE) / 2)


def reference_models(known: Knowledge, key: str) -> list[Tensor]:
    """They are the same whichever round first needs them, as a resumed run's must be."""
    with isolated_globals():
        known.streams.seed_globals(f"{key} references", device=known.device)
        if is_pretrained_language_model(known):
            return [known.initial, tuned_like_a_client(known)]
        streams = [known.streams.shared(f"{key} {number}") for number in range(REFERENCE_MODELS)]
        return [train_reference(known, stream) for stream in tracked(streams, "Reference models")]


def train_reference(known: Knowledge, stream: Stream) -> Tensor:
    """A model that has seen public examples alone, and so shows how hard each example is (Watson et al. 2022)."""
    model, public = ModelCopy(known, known.initial, as_trained=True), known.examples
    optimizer = torch.optim.Adam(model.trained.values(), lr=3e-3, fused=model.device.type in ("cpu", "cuda"))
    fitting = REFERENCE_VALUES // max(inputs_of(public.head(1).whole()).numel(), 1)
    size = min(REFERENCE_BATCH, max(fitting, *(work.batch_size for work in known.batchings)))
    batches = (public.batch(stream.permutation(len(public))[:size]) for _ in range(REFERENCE_STEPS))
    return _trained(model, optimizer, batches)


def is_pretrained_language_model(known: Knowledge) -> bool:
    """Whether the first model predicts public texts far better than chance. Training it anew would only spoil it."""
    if known.text is None or known.text.head is None:
        return False
    losses = known.model(known.initial).losses(known.examples.head(PROBED_EXAMPLES))
    return float(losses.nanmedian()) < 0.8 * math.log(known.text.vocabulary)


def tuned_like_a_client(known: Knowledge) -> Tensor:
    """The first model after one pass over public texts, which shows what any text of their kind gains."""
    model, work = ModelCopy(known, known.initial, as_trained=True), known.batchings[0]
    like = known.optimizer(work).optimizer
    optimizer = type(like)(model.trained.values(), lr=like.param_groups[0]["lr"])  # type: ignore[call-arg]
    return _trained(model, optimizer, known.examples.batches(min(work.batch_size, REFERENCE_BATCH)))


def _trained(model: ModelCopy, optimizer: torch.optim.Optimizer, batches: Iterable[Any]) -> Tensor:
    with torch.enable_grad(), model.stepping() as loss:
        for batch in batches:
            gradients = model.gradient_of(loss(model.prepared(batch)))
            for parameter, gradient in zip(model.trained.values(), gradients, strict=True):
                parameter.grad = gradient
            optimizer.step()
    return FlatModel.like(model.module, model.setup.layout).read()
