"""Gives each client of a foreign recording its own examples, at the scale that it trained on."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from fl_lightning.app.config.schema import Config
from fl_lightning.app.examine import normalization, sites
from fl_lightning.app.examine.case import Case, batching_of
from fl_lightning.app.examine.explanation import Explainer, Step
from fl_lightning.app.examine.weights import Vectors
from fl_lightning.engine.api.layout import FlatModel
from fl_lightning.engine.data.samples import ArraySamples
from fl_lightning.errors import UserError
from fl_lightning.models import Classifier
from fl_lightning.recording.reader import Update

LEAST_DECAY = 1e-8
"""Rounding alone leaves less than this."""


def match_data(case: Case, config: Config, written: Mapping[str, Any]) -> None:
    """Changes the case's data, and says in its remarks what was decided."""
    clients, explainer = case.recording.clients, Explainer(case.module)
    firsts = {update.entry.client: update for update in reversed(case.recording.updates)}
    model = FlatModel(case.module)
    vectors, initial = Vectors(case.module, model.layout), model.read()

    def step_of(update: Update) -> Step:
        work = batching_of(update.entry, len(case.data.clients[0]), config, written, ours=False)
        return Step(*vectors.of_update(update, initial), work.steps)

    if _has_our_scale(case, config):
        channels = case.data.task.input_shape[0]  # type: ignore[union-attr]
        if (scale := normalization.given(config.examine, channels)) is None:
            examples = sites.pooled(case.data) or case.data.clients[0]
            scale = normalization.fitted(explainer, step_of(firsts[clients[0]]), examples)
            case.remarks.append(f"Pixels in [0, 1] are taken to have been normalized as {scale}; set those if not.")
        scale.apply_to(case.data)
    elif config.examine.mean or config.examine.std:
        raise UserError(
            "examine.mean and examine.std are for image files and a plain network; a data module has its own"
        )

    trusted = config.data.class_path is not None or "partition" in written["data"]
    numbers = sites.shares_of(
        clients,
        case.data,
        config.examine.sites,
        lambda c, own: explainer.cosine(step_of(firsts[c]), own),
        trusted=trusted,
    )
    if numbers is not None and len(case.data.clients) > len(clients) and config.examine.client is None:
        case.remarks.append(
            f"The data has {len(case.data.clients)} sites, and the recording only {len(clients)}. Nothing here is about"
            " the others; was a site's folder not copied?"
        )
    case.data = sites.rearranged(case.data, numbers, len(clients))
    if numbers is None:
        case.doubt = "the data does not say whose examples are whose"
        case.remarks.append(
            "Each client is scored against the whole training set, which understates every share. Give the data by"
            " site, or one client's with examine.client."
        )
    for number, client in enumerate(clients):
        held, recorded = len(case.data.clients[number]), firsts[client].entry.examples
        if numbers is not None and recorded is not None and recorded != held:
            case.remarks.append(f"Client {client} recorded {recorded} examples, and the data gives it {held}.")
    _describe_fit(case, config, explainer, step_of(firsts[clients[0]]))
    if case.doubt is None and not config.examine.trust_data:
        _check_examples(case, explainer, lambda client: step_of(firsts[client]))


def _describe_fit(case: Case, config: Config, explainer: Explainer, step: Step) -> None:
    """Says how well the first client's examples explain its update, and takes an unknown optimizer from that."""
    client, samples = case.recording.clients[0], case.data.clients[0]
    if math.isfinite(cosine := explainer.cosine(step, samples)):
        case.remarks.append(
            f"The first update of client {client} has a cosine of {cosine:.2f} with its examples' gradient."
        )
    if not isinstance(case.module, Classifier) or config.client.optimizer != "sgd":
        return
    name, rate = explainer.optimizer(step, samples) or ("sgd", None)
    if name == "adam":
        config.client.optimizer, case.module.optimizer_class = name, torch.optim.Adam
        del case.module.optimizer_options["momentum"]
        case.remarks.append("It is a step of Adam.")
    if rate is not None and config.client.lr is None:
        config.client.lr = case.module.optimizer_options["lr"] = rate
        case.remarks.append(f"That gives a learning rate of {rate:.3g}.")
    options, scale = case.module.optimizer_options, explainer.scale(step, samples)
    if scale is not None and scale.decay > LEAST_DECAY and options["lr"] and not options["weight_decay"]:
        options["weight_decay"] = scale.decay / (options["lr"] * step.steps)
        case.remarks.append("Its first layer shows weight decay, which the attacks take out.")


def _check_examples(case: Case, explainer: Explainer, first_step: Callable[[str], Step]) -> None:
    """Against other files, another crop or another scale, even an exact reconstruction would score as a failure."""
    for client, samples in zip(case.recording.clients, case.data.clients, strict=True):
        if not explainer.confirms(first_step(client), samples):
            case.doubt = (
                f"client {client}'s update does not confirm the data (if the files, the order of their classes and the"
                " preprocessing are surely the training's, set examine.trust_data=true)"
            )
            return


def _has_our_scale(case: Case, config: Config) -> bool:
    """Whether we made the model's inputs out of images, and so chose their range."""
    images = case.data.task is not None and len(case.data.task.input_shape) == 3
    plain = getattr(case.module, "backbone", None) is None or config.model.class_path is not None
    return images and plain and config.data.class_path is None and isinstance(case.data.clients[0], ArraySamples)
