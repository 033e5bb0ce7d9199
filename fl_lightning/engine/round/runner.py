"""One round, from the broadcast to the release. It changes nothing; the commit does that."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fl_lightning.engine.api.contract import Capability, Stage
from fl_lightning.engine.api.layout import entries_of, flatten
from fl_lightning.engine.api.messages import Message, Sum
from fl_lightning.engine.api.setup import Setup
from fl_lightning.engine.api.views import Delivery, Notes, Server, Tap, Turn
from fl_lightning.engine.data.samples import Samples
from fl_lightning.engine.local.sequential import LocalTrainer
from fl_lightning.engine.processes import Processes, on_cpu
from fl_lightning.engine.round.aggregation import Inbox, Slot
from fl_lightning.engine.round.composition import Composition
from fl_lightning.errors import DivergedError

Alter = Callable[[Delivery], None]


@dataclass(kw_only=True)
class Receipt:
    """The engine's own record of one client's turn."""

    uplink_bytes: int
    downlink_bytes: int
    logged: dict[str, float]
    used: list[int] | None
    """The positions of the examples that it trained on; None for all of them."""


@dataclass(kw_only=True)
class RoundResult:
    server: Server
    total: Sum
    notes: dict[str, Notes]
    receipts: dict[int, Receipt]
    replays: dict[str, dict[int, Receipt]] = field(default_factory=dict)


@dataclass(kw_only=True)
class RoundRunner:
    setup: Setup
    callbacks: Composition
    clients: Sequence[Samples]
    trainer: LocalTrainer
    processes: Processes

    def open(self, number: int, weights: Tensor, cohort: Sequence[int], stream_key: str = "") -> Server:
        streams = replace(self.setup.streams, round=number, key=stream_key)
        equal = self.callbacks.needs(Capability.EQUAL_WEIGHTS)
        counts = {client: 1 if equal else self.setup.batchings[client].records for client in cohort}
        made_up: dict[int, Callable[[], Tensor]] = {}
        for callback in self.callbacks.having("on_sample"):
            made_up |= callback.on_sample(cohort, streams)
        return Server(
            round=number,
            cohort=(*cohort, *made_up),
            weights=weights,
            counts=counts | dict.fromkeys(made_up, 1),
            announced={name: value for each in self.callbacks for name, value in each.announce().items()},
            made_up=made_up,
            streams=streams,
        )

    def run_round(self, server: Server, turns: Iterable[Turn] | None = None, alter: Alter | None = None) -> RoundResult:
        """Trains this process's part of the cohort, or takes `turns` that were trained elsewhere."""
        notes = {callback.key: Notes() for callback in self.callbacks}
        inbox = Inbox(server, self.callbacks, notes)
        holds_cohort = self.callbacks.needs(Capability.WHOLE_COHORT)
        receipts, held, failure = {}, {}, None
        try:
            for turn in self._train(server, alter) if turns is None else turns:
                message = self._upload(turn, notes)
                receipts[turn.client] = self._receipt(turn, message)
                self._wire(turn.client, message, server, notes)
                broadcast = turn.received if self.setup.protocol == "flop" else None
                if holds_cohort:
                    held[turn.client] = message, broadcast
                else:
                    inbox.add(turn.client, message, broadcast)
        except DivergedError as error:
            failure = str(error)
        if holds_cohort:
            self._mix(held, failure, inbox)
        receipts, slots = self._gather(receipts, failure, inbox)
        total = inbox.close(slots, self.setup.layout, self.processes)

        server.streams.seed_globals("server", device=self.setup.device)
        for callback in self.callbacks.having("on_sum"):
            notes[callback.key].summed = callback.on_sum(total.copy(), server)
        if alter is None:
            total = self._release(total, server, notes)
        return RoundResult(server=server, total=total, notes=notes, receipts=receipts)

    def replay(self, server: Server, name: str, alter: Alter) -> RoundResult:
        """The same cohort, data and defences with other models and fresh noise, up to the sum."""
        rehearsal = replace(self, callbacks=self.callbacks.defences())
        cohort = [client for client in server.cohort if client not in server.made_up]
        return rehearsal.run_round(rehearsal.open(server.round, server.weights, cohort, name), alter=alter)

    def deliver(self, client: int, server: Server, alter: Alter | None = None) -> Turn:
        delivery = Delivery(client=client, server=server, weights=server.weights)
        if alter is not None or self.callbacks.having("on_broadcast"):
            server.streams.seed_globals("broadcast", client)
        for callback in self.callbacks.having("on_broadcast"):
            callback.on_broadcast(delivery)
        if alter is not None:
            alter(delivery)
        like = 0 if client in server.made_up else client
        data, layout, received = self.clients[like], self.setup.layout, delivery.weights
        if delivery.front is not None:
            delivery.front.to(received)
            added = {f"front.{name}": each for name, each in delivery.front.named_parameters() if each.requires_grad}
            layout = replace(layout, injected=entries_of(added.items()))
            data = data.raw() if getattr(delivery.front, "reads_inputs", True) else data
            received = flatten([*added.values(), received])
        return Turn(
            client=client,
            delivery=delivery,
            data=data,
            batching=self.setup.batchings[like],
            layout=layout,
            received=received,
            trained=received,
        )

    def _train(self, server: Server, alter: Alter | None) -> Iterator[Turn]:
        real = [client for client in server.cohort if client not in server.made_up]
        groups, batchings = self.trainer.groups(real), self.setup.batchings
        costs = [sum(batchings[client].steps * batchings[client].batch_size for client in group) for group in groups]
        mine = self.processes.my_part(groups, costs)
        # The layers of an altered model may be large, so those clients are made one group at a time.
        at_once = self.trainer.at_once if alter is None and not self.callbacks.having("on_broadcast") else 1
        for start in range(0, len(mine), at_once):
            wave = [
                [self.deliver(client, server, alter) for client in group] for group in mine[start : start + at_once]
            ]
            turns = [turn for group in wave for turn in group]
            for turn in turns:
                turn.epochs = turn.batching.draw(server.streams, turn.client)
            self.trainer.train(wave, self.callbacks)
            yield from turns
        for client in list(server.made_up)[self.processes.rank :: self.processes.count]:
            turn = self.deliver(client, server)
            turn.trained = turn.received + server.made_up[client]()
            yield turn

    def _upload(self, turn: Turn, notes: dict[str, Notes]) -> Message:
        for callback in self.callbacks.having("on_local_end"):
            callback.on_local_end(turn)
        increment = turn.trained - turn.received
        _check_finite(increment, turn)
        message = Message.of(increment, turn.layout, turn.client)
        encoders = self.callbacks.having("on_upload")
        clippers = [callback for callback in encoders if callback.contract.stage <= Stage.CLIP]
        if encoders:
            turn.streams.seed_globals("upload", turn.client, self.setup.device)
        for callback in clippers:
            callback.on_upload(message, turn)
        if self.setup.protocol == "flop":
            message.set_vector(turn.received + message.vector() if clippers else turn.trained.clone())
        for callback in encoders[len(clippers) :]:
            callback.on_upload(message, turn)
        if encoders and message.values.is_floating_point():
            _check_finite(message.values, turn)
        for key, record in turn.records.items():
            notes[key].records[turn.client] = record
        return message

    def _wire(self, client: int, message: Message, server: Server, notes: dict[str, Notes]) -> None:
        for callback in self.callbacks.having("on_wire"):
            luck = float(server.streams.shared(f"tap {callback.key}", client).uniform(1))
            tap = Tap(round=server.round, luck=luck, decode=self._decode_as_outsider)
            if (seen := callback.on_wire(message.copy(), tap)) is not None:
                notes[callback.key].tapped[client] = seen

    def _decode_as_outsider(self, message: Message, informed: bool) -> Tensor:
        message = message.copy()
        for callback in reversed(self.callbacks.having("on_overheard")):
            callback.on_overheard(message, informed)
        return message.vector()

    def _mix(self, mine: dict[int, tuple[Message, Tensor | None]], failure: str | None, inbox: Inbox) -> None:
        server, device = inbox.server, self.setup.device
        parts = self.processes.gather((on_cpu(mine) if self.processes.count > 1 else mine, failure))
        _raise_first(failure for _, failure in parts)
        held = {client: pair for part, _ in parts for client, pair in part.items()}
        messages = [held[client][0].to(device) for client in server.cohort]
        for client, message in zip(server.cohort, messages, strict=True):
            if inbox.hidden and not message.weighted:
                message.set_vector(message.vector().double() * server.share(client))
                message.weighted = True
        for callback in self.callbacks.having("on_mix"):
            callback.on_mix(messages, server)
        for client, message in self.processes.my_part(list(zip(server.cohort, messages, strict=True)), [1] * len(held)):
            broadcast = held[client][1]
            inbox.add(client, message, broadcast if broadcast is None else broadcast.to(device))

    def _gather(
        self, receipts: dict[int, Receipt], failure: str | None, inbox: Inbox
    ) -> tuple[dict[int, Receipt], list[Slot]]:
        """Gives every process all the notes and receipts, in client order."""
        mine = {key: on_cpu((each.records, each.tapped, each.received)) for key, each in inbox.notes.items()}
        parts = self.processes.gather((mine, receipts, list(inbox.sums), failure))
        _raise_first(part[3] for part in parts)
        for key, notes in inbox.notes.items():
            by_kind = zip(*(part[0][key] for part in parts), strict=True)
            notes.records, notes.tapped, notes.received = (_merged(dicts) for dicts in by_kind)
        return _merged(part[1] for part in parts), list(dict.fromkeys(slot for part in parts for slot in part[2]))

    def _release(self, total: Sum, server: Server, notes: dict[str, Notes]) -> Sum:
        for callback in self.callbacks.having("on_release"):
            released = callback.on_release(total.copy() if callback.contract.attack else total, server)
            if server.streams.secure:
                # Each process drew other noise from its operating system, and they must agree on one model.
                values, released = self.processes.from_first(on_cpu((total.values, released)))
                total.values = values.to(self.setup.device)
            notes[callback.key].released = released
        return total

    def _receipt(self, turn: Turn, message: Message) -> Receipt:
        delivery = turn.delivery
        front = delivery.front.state_dict().values() if delivery.front is not None else ()
        downlink = delivery.weights.nbytes + sum(each.nbytes for each in front) + 4 * len(delivery.server.announced)
        batches = [positions for epoch in turn.epochs for positions in epoch]
        saw_all = not turn.batching.poisson and turn.batching.steps * turn.batching.batch_size >= turn.batching.records
        return Receipt(
            uplink_bytes=math.ceil(message.bits / 8),
            downlink_bytes=downlink,
            logged=turn.logged,
            used=None if saw_all or not batches else torch.cat(batches).unique().tolist(),
        )


def _check_finite(values: Tensor, turn: Turn) -> None:
    if not all(map(math.isfinite, torch.aminmax(values))):
        raise DivergedError(
            f"round {turn.streams.round}: the update of client {turn.client} is not finite; lower the learning rate"
        )


def _raise_first(failures: Iterable[str | None]) -> None:
    for failure in failures:
        if failure is not None:
            raise DivergedError(failure)


def _merged(parts: Iterable[dict]) -> dict:
    return dict(sorted((item for part in parts for item in part.items()), key=lambda item: item[0]))
