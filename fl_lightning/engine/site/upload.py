"""From a trained client to the message that it sends."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

import torch
from torch import Tensor

from fl_lightning.engine.api.callback import FederatedCallback
from fl_lightning.engine.api.contract import Capability, Stage
from fl_lightning.engine.api.layout import EXTRAS_PREFIX, Entries, flatten
from fl_lightning.engine.api.messages import Message
from fl_lightning.engine.api.round_result import Receipt
from fl_lightning.engine.api.setup import Setup
from fl_lightning.engine.api.views import Turn
from fl_lightning.engine.data.batches import tensors_of
from fl_lightning.engine.processes import on_cpu
from fl_lightning.engine.round.composition import Composition
from fl_lightning.errors import DivergedError, UserError

log = logging.getLogger(__name__)


def upload(turn: Turn, callbacks: Composition, setup: Setup) -> Message:
    """Clips, noises, quantizes and masks the client's increment, as far as the callbacks do."""
    for callback in callbacks.having("on_local_end"):
        callback.on_local_end(turn)
    _attach_extras(turn, callbacks.extra_shapes())
    increment = turn.trained - turn.received
    if callbacks.needs(Capability.EQUAL_WEIGHTS) and callbacks.needs(Capability.NO_BUFFERS):
        increment = _blank_if_not_finite(increment, turn)
    _check_finite(increment, turn)
    message = Message.of(increment, turn.layout, turn.client)

    encoders = callbacks.having("on_upload")
    clippers = [callback for callback in encoders if callback.contract.stage <= Stage.CLIP]
    if encoders:
        turn.streams.seed_private_globals("upload", turn.client, setup.device)
    for callback in clippers:
        callback.on_upload(message, turn)
    if setup.protocol == "flop":
        message.set_vector(turn.received + message.vector() if clippers else turn.trained.clone())
        message.sparse = False
    later = encoders[len(clippers) :]
    before_masks = list(takewhile(lambda callback: not _hides_update(callback), later))
    for callback in before_masks:
        callback.on_upload(message, turn)
    for listener in turn.on_sent:
        listener(_decoded(message, [*clippers, *before_masks], turn, setup))
    for callback in later[len(before_masks) :]:
        callback.on_upload(message, turn)
    if encoders and message.values.is_floating_point():
        _check_finite(message.values, turn)
    return message


def receipt_of(turn: Turn, message: Message) -> Receipt:
    batches, work = [positions for epoch in turn.epochs for positions in epoch], turn.batching
    saw_all = not work.poisson and work.habits.is_plain and work.steps * work.batch_size >= work.records
    return Receipt(
        uplink_bytes=math.ceil(message.bits / 8),
        downlink_bytes=turn.delivery.nbytes,
        logged=turn.logged,
        used=None if saw_all or not batches else torch.cat(batches).unique().tolist(),
        states=on_cpu(turn.states) if turn.states else {},
        capture=turn.capture,
        records=on_cpu(dict(turn.records)) if turn.records else {},
    )


def _hides_update(callback: FederatedCallback) -> bool:
    return not callback.contract.removes.isdisjoint({Capability.INDIVIDUAL_UPDATES, Capability.UNMASKED_MESSAGES})


def _decoded(message: Message, encoders: Sequence[FederatedCallback], turn: Turn, setup: Setup) -> Tensor:
    """The increment in a client's own message. It can decode that, since it knows all that went into it."""
    message = message.copy()
    for callback in reversed(encoders):
        callback.on_decode(message, turn.delivery.server)
    return message.vector().double() - turn.received if setup.protocol == "flop" else message.vector()


def _attach_extras(turn: Turn, declared: Entries) -> None:
    """Puts the extra tensors into the turn's vectors, as increments from zero. One that was not set is zeros."""
    for name, extra in turn.extras.items():
        if (name, tuple(extra.shape)) not in declared:
            raise UserError(
                f"turn.extras['{name}'] has the shape {tuple(extra.shape)}, but extra_shapes declares {dict(declared)}"
            )
    if not declared:
        return
    like, start = turn.received, turn.layout.injected_size
    extras = flatten(turn.extras.get(name, torch.zeros(shape)).to(like) for name, shape in declared)
    entries = tuple((EXTRAS_PREFIX + name, shape) for name, shape in declared)
    turn.layout = replace(turn.layout, injected=turn.layout.injected + entries)
    turn.received = torch.cat([like[:start], torch.zeros_like(extras), like[start:]])
    turn.trained = torch.cat([turn.trained[:start], extras, turn.trained[start:]])


def _blank_if_not_finite(increment: Tensor, turn: Turn) -> Tensor:
    """Under a guarantee for whole clients: a server could choose weights that overflow on one record alone."""
    if _is_finite(increment) or not _is_finite(turn.received):
        return increment
    log.warning("Round %d: client %d's update is not finite, and counts as blank.", turn.streams.round, turn.client)
    turn.trained = turn.received
    return torch.zeros_like(increment)


def _is_finite(values: Tensor) -> bool:
    return all(map(math.isfinite, torch.aminmax(values)))


def _check_finite(values: Tensor, turn: Turn) -> None:
    if not _is_finite(values):
        raise DivergedError(
            f"round {turn.streams.round}: the update of client {turn.client} is not finite; {_likely_cause(turn)}"
        )


def _likely_cause(turn: Turn) -> str:
    for position, item in enumerate(turn.data.indices.tolist()):
        for part in tensors_of(turn.data.batch(torch.tensor([position]))):
            if part.is_floating_point() and not part.isfinite().all():
                return f"item {item} of its data holds NaN or infinity, so fill in or drop the missing features"
    return "lower the learning rate"
