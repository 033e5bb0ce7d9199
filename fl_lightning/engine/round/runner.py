"""One round with both halves in this process, from the broadcast to the release. It changes nothing."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from torch import Tensor

from fl_lightning.engine.api.messages import Message
from fl_lightning.engine.api.round_result import Receipt, RoundResult
from fl_lightning.engine.api.views import Server, Tap, Turn
from fl_lightning.engine.processes import on_cpu
from fl_lightning.engine.round.wire import Reply
from fl_lightning.engine.server.round import Alter, ServerRound
from fl_lightning.engine.site.sites import Sites


class RoundRunner:
    """Carries requests and replies between the halves, which share the sites' set-up and callbacks.

    Unlike a real server, it also sees the wire from outside, and the receipts that stay at the sites.
    """

    def __init__(self, sites: Sites, announced: Mapping[str, float] = {}) -> None:
        self.announced = announced
        """The host's own numbers for the clients, in this round and its replays."""
        self.sites, self.setup, self.callbacks, self.processes = sites, sites.setup, sites.callbacks, sites.processes

    def open(self, number: int, weights: Tensor, chosen: Sequence[int], alter: Alter | None = None) -> ServerRound:
        return ServerRound(
            self.setup,
            self.callbacks,
            self.processes,
            streams=self.sites.streams_of(number),
            weights=weights,
            chosen=chosen,
            alter=alter,
            announced=self.announced,
        )

    def run_round(self, server: ServerRound, turns: Iterable[Turn] | None = None) -> RoundResult:
        """Trains the cohort, or takes `turns` that were trained elsewhere."""
        receipts = {}
        with self.processes.failing_together():
            for turn in self._trained(server) if turns is None else turns:  # receive, train
                reply, receipts[turn.client] = self.sites.reply(turn)  # clip, noise, quantize, mask
                turn.trained = turn.received  # frees a copy of the model before the server makes its own
                self._tap(reply, server)
                server.add(reply)  # mix, decode
                del turn, reply  # each holds a copy of the model
        mean = server.close()  # central noise, then whatever else changes the mean
        receipts, flags = self._gather(server, receipts)
        noise = all(self.processes.gather(server.aggregator.saw_only_noise)) if self.callbacks.has_attacks else None
        return RoundResult(
            server=server.view, mean=mean, notes=server.notes, receipts=receipts, flags=flags, saw_only_noise=noise
        )

    def replay(self, real: Server, name: str, alter: Alter) -> RoundResult:
        """The same cohort, data and defences with other models and fresh noise, up to the mean."""
        runner = self.with_sites(callbacks=self.callbacks.defences(), stream_key=name)
        return runner.run_round(runner.open(real.round, real.weights, real.real_clients, alter))

    def with_sites(self, **changes: Any) -> Self:
        return type(self)(replace(self.sites, **changes), self.announced)

    def _trained(self, server: ServerRound) -> Iterable[Turn]:
        view, sites = server.view, self.sites
        is_scored = server.alter is not None or any(one.contract.attack for one in self.callbacks.having("on_score"))
        # The layers of an altered model may be large, so those requests are made for one group at a time.
        at_once = 1 if server.alters_requests else sites.trainer.at_once
        groups = sites.my_groups(view.real_clients)
        for start in range(0, len(groups), at_once):
            yield from sites.train(
                [
                    [sites.receive(server.request_for(client), view.synthetic_clients) for client in group]
                    for group in groups[start : start + at_once]
                ],
                captures=is_scored,
            )
        for client in list(view.synthetic_clients)[self.processes.rank :: self.processes.count]:
            turn = sites.receive(server.request_for(client), view.synthetic_clients)
            turn.trained = turn.received + view.synthetic_clients[client]()
            yield turn

    def _tap(self, reply: Reply, server: ServerRound) -> None:
        for callback in self.callbacks.watching("on_wire"):
            draw = float(server.view.streams.shared(f"tap {callback.key}", reply.client).uniform(1))
            tap = Tap(round=reply.round, uniform_draw=draw, decode=self._decode_as_outsider)
            if (seen := callback.on_wire(reply.message.copy(), tap)) is not None:
                server.notes[callback.key].tapped[reply.client] = seen

    def _decode_as_outsider(self, message: Message, informed: bool) -> Tensor:
        message = message.copy()
        for callback in reversed(self.callbacks.having("on_overheard")):
            callback.on_overheard(message, informed)
        return message.vector()

    def _gather(self, server: ServerRound, receipts: dict[int, Receipt]) -> tuple[dict, dict]:
        """Gives every process all the notes, with the sites' own records. Returns all the receipts and flags."""
        mine = {key: on_cpu((own.tapped, own.received)) for key, own in server.notes.items()}
        notes, all_receipts, flags = zip(*self.processes.gather((mine, receipts, server.aggregator.flags)), strict=True)
        receipts = _merged(all_receipts)
        for key, own in server.notes.items():
            own.tapped, own.received = map(_merged, zip(*(part[key] for part in notes), strict=True))
            own.records = {client: one.records[key] for client, one in receipts.items() if key in one.records}
        return receipts, _merged(flags)


def _merged(parts: Iterable[dict]) -> dict:
    """In client order."""
    return dict(sorted((item for part in parts for item in part.items()), key=lambda item: item[0]))
