"""Trap weights: a malicious server that changes the model's weights, and not its architecture."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fl_lightning import (
    Capability,
    Contract,
    Delivery,
    DivergedError,
    MeanUpdate,
    NotApplicableError,
    Probe,
    Setup,
    Stage,
)
from fl_lightning.callbacks.attacks.analytic import rows
from fl_lightning.callbacks.attacks.analytic.scorer import subject_of
from fl_lightning.callbacks.attacks.knowledge import Knowledge
from fl_lightning.callbacks.attacks.model_copy import ModelCopy
from fl_lightning.callbacks.attacks.observations import examples_in
from fl_lightning.callbacks.attacks.preprocessing import StepPreprocessing
from fl_lightning.callbacks.attacks.reconstruction import MaliciousServerAttack
from fl_lightning.callbacks.attacks.scoring.candidates import Candidates, Subject
from fl_lightning.callbacks.attacks.traps.graph import TrapPlace
from fl_lightning.callbacks.attacks.traps.rehearsal import Rehearsed, best_trap, range_for
from fl_lightning.callbacks.attacks.traps.weights import Trap, TrapBuilder
from fl_lightning.tasks import Image
from fl_lightning.toolkit.rounds import Victims, tracked

log = logging.getLogger(__name__)

NO_PLACE = (
    "a trained linear layer that gets one row for each example, or a hidden convolution of 8 or more channels with a"
    " bias or a normalization"
)
NOT_LAID = f"no traps could be laid; they need, besides the last layer, {NO_PLACE}"
MISFIRED = "no defence added noise, so these traps failed on the site's training or compression, and others may not"


@dataclass(kw_only=True, eq=False)
class TrapWeights(MaliciousServerAttack):
    """Sends one client specially chosen weights, under which parts of its update each copy a single example.

    Runs at the server, which sees only the sum before its own noise. The other clients get a model whose units never
    fire, so secure aggregation, shuffling and central DP do not stop it. The traps are in the first linear layer, or
    in a convolution, where they copy patches. No layer is added, so a client cannot tell from the architecture. It
    attacks replays of the round, with several settings, so training and epsilon are as without it. A victim that
    misses one of `rounds` has a stand-in. An attack that fails proves nothing.

    In a convolution, all units measure the same thing against rising thresholds, so two neighbours' updates differ by
    about one patch. The server first rehearses on public images, to find weights that the client's steps do not spoil,
    and announces a quantizer's range that fits them. The setting `patches` compares in pixels, and `patch_features` in
    the convolution's inputs. The metric `patches` is the share of images that a clear patch re-identifies.

    Example:
        Trainer(max_epochs=1, callbacks=[TrapWeights()]).fit(module, train_loader, val_loader)
    """

    contract = Contract(Stage.SUM, attack=True)
    leaked = "inputs"

    def on_federation_start(self, setup: Setup) -> None:
        setup.public(self.key)
        self._start(Knowledge.of(setup, StepPreprocessing(setup)))
        self._stand_ins = Victims(setup, None, 1, self.key)
        known, dense = self._known, self._known.layers.dense
        model = ModelCopy(known, known.initial, as_trained=True)
        self._places = TrapPlace.all_in(model, known.examples.raw().head(2).whole())
        self._trains_convolutions = any(
            isinstance(layer, nn.modules.conv._ConvNd) and layer.weight.requires_grad
            for layer in model.module.modules()
        )
        # A linear layer that is the last one has no gate, and so holds no traps.
        self._has_linear = len(dense) > bool(self._places)
        if not self._places and not self._has_linear:
            raise NotApplicableError(f"{self.key} needs {NO_PLACE}")

    def on_probe(self, probe: Probe) -> list[Candidates | None]:
        victims = self._due_in(probe.server)
        if not victims and probe.server.round in (self.rounds or ()):
            victims = self._stand_ins.among(probe.server.cohort)
        found = [own for victim in victims if self._has_linear for own in self._in_linear_layer(probe, victim)]
        rehearsed: dict[tuple[int, int], Rehearsed] = {}
        for victim in tracked(victims if self._places else (), "Sites under trap weights"):
            work = probe.batchings[victim]
            # Victims with about as many steps and examples share a rehearsal.
            if (size := (work.steps.bit_length(), examples_in(work).bit_length())) not in rehearsed:
                stream = probe.server.streams.shared(f"{self.key} convolution")
                rehearsed[size] = best_trap(self._known, self._places, work, stream)
            found += self._in_convolution(probe, victim, rehearsed[size])
        return found

    def _in_convolution(self, probe: Probe, victim: int, rehearsed: Rehearsed) -> Sequence[Candidates | None]:
        work, is_quantized = probe.batchings[victim], "range" in probe.server.announced
        trap = rehearsed.trap.for_quantizer() if is_quantized else rehearsed.trap
        examples = trap.examples_caught_from(work)
        weights = trap.weights(examples, trap.damping(self._known.optimizer(work)))
        # A quantizer's range is the server's to announce. Patches are read at any scale, so decoding needs no change.
        fitted = range_for(trap, weights, work) if is_quantized else None
        send = partial(_send, victim, switched_off=trap.switched_off(weights), quantizer_range=fitted)
        replay = f"patches {victim}"
        increment = self._increment(probe, replay, victim, partial(send, trap=weights))
        if trap.shuts_by_bias and (increment is None or not trap.biases_fell(increment)):
            replay = f"reversed {replay}"
            increment = self._increment(probe, replay, victim, partial(send, trap=trap.reversed(weights)))
        if increment is None:
            return [None]
        update = self._known.layout.named(increment)[trap.name]
        doubt = rehearsed.doubt or (None if self._may_be_noisy(update) else MISFIRED)
        return trap.candidates(update, examples, clients=[victim], replay=replay, doubt=doubt)

    def _may_be_noisy(self, update: Tensor) -> bool:
        """Whether a defence explains a failure. FedProx or top-k spoil these traps too, but others may suit them."""
        removers = self._known.removers
        is_stated = any(statement.against != "global model" for statement in self._known.ledger.statements())
        if is_stated or removers(Capability.GRADIENTS) or removers(Capability.PLAIN_INCREMENTS):
            return True
        is_sparse = (update == update.median()).double().mean() > 0.5
        return not is_sparse and bool({*removers(Capability.EXACT_UPDATES)} - {*removers(Capability.REAL_VALUES)})

    def _increment(self, probe: Probe, replay: str, victim: int, send: Callable[[Delivery], None]) -> Tensor | None:
        try:
            mean = probe.replay(replay, send, scored=[victim])
        except DivergedError as error:
            log.warning("%s: the patches setting broke its own replay (%s).", self.key, error)
            return None
        return torch.cat([mean.values, mean.buffers])

    def _in_linear_layer(self, probe: Probe, victim: int) -> list[Candidates | None]:
        server = probe.server
        work, stream = probe.batchings[victim], server.streams.shared(self.key)
        optimizer = self._known.optimizer(work)
        builder = TrapBuilder.best(self._known, stream, optimizer)
        subject, found = self._subject(builder), list[Candidates | None]()
        examples, noisy = examples_in(work), bool(server.announced.get("gradient_noise"))
        traps, others = builder.traps(examples, work.steps, noisy=noisy), builder.switched_off(noisy=noisy)
        if "range" in server.announced:
            # An example counts in a mean over its batch, and the builder measures a mean over all of them.
            reach = 0.7 * server.announced["range"] / optimizer.one_step.steady_gain * work.batch_size / examples
            traps += builder.fitted(examples, reach)
        while traps:
            trap = traps.pop(0)
            owners = server.real_clients if trap.kind == "plain" else [victim]
            replay = trap.name if self._victims.client is not None else f"{trap.name} {victim}"
            try:
                send = partial(_send, victim, trap=trap.weights, switched_off=others)
                mean = probe.replay(replay, send, scored=owners)
            except DivergedError as error:
                if milder := builder.milder(trap, examples):
                    traps.insert(0, milder)
                    continue
                log.warning("%s: the %s setting broke its own replay (%s).", self.key, trap.name, error)
                found.append(None)
                continue
            share = server.share(victim)
            decay = share * optimizer.decay_of(trap.weights) + (1 - share) * optimizer.decay_of(others)
            vectors = self._read(trap, self._victims_rows(mean, decay, share), builder)
            images = subject.scaled(vectors)
            doubt = NOT_LAID if trap.kind == "plain" and self._trains_convolutions else None
            found.append(
                Candidates(trap.name, subject, owners, images, 4 * examples, examples, replay=replay, doubt=doubt)
            )
        return found

    def _subject(self, builder: TrapBuilder) -> Subject:
        subject = subject_of(builder.model, self._known.layers.dense[0].name, self._known.examples)
        if subject.inputs is None or not isinstance(subject.inputs.modality, Image) or builder.decoder is None:
            return subject
        return Subject(subject.inputs, decode=builder.decoder)

    def _victims_rows(self, mean: MeanUpdate, decay: Tensor, share: float) -> Tensor:
        increment = torch.cat([mean.values, mean.buffers]) - decay
        update = self._known.layers.dense[0].matrix(self._known.layout.named(increment))
        # A quantizer has no level at zero, so the others add an offset. A row that nobody filled shows it.
        idle = rows.idle_rows(update)
        return update - (1 - share) * update[idle].mean() if idle.any() else update

    def _read(self, trap: Trap, update: Tensor, builder: TrapBuilder) -> Tensor:
        """Candidates for the layer's inputs, the most trusted first."""
        public = builder.features
        if builder.norm is not None and builder.norm.over_batch:
            return rows.from_deviations(
                update, self._known.layers.dense[0].matrix(self._known.layout.named(trap.weights)), public
            )
        if self._known.layers.dense[0].bias is None:
            update = rows.with_row_factors(update, public, update)
        if trap.kind == "cumulative":
            update = update - F.pad(update[1:], (0, 0, 0, 1))
            sizes = update.norm(dim=1)
            update = update[sizes > 1e-3 * sizes.max()]
        ratios = rows.row_ratios(update, public)
        directions = [rows.class_directions(update, public)] if trap.kind == "plain" else []
        return torch.cat([ratios.repeated, *directions, ratios.others])


def _send(
    victim: int, delivery: Delivery, *, trap: Tensor, switched_off: Tensor, quantizer_range: float | None = None
) -> None:
    delivery.weights = trap if delivery.client == victim else switched_off
    if quantizer_range is not None:
        delivery.server = replace(delivery.server, announced={**delivery.server.announced, "range": quantizer_range})
