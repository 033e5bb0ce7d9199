"""The server's half of one round: it opens the round, takes the replies and releases their mean."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from fl_lightning.engine.api.callback import FederatedCallback
from fl_lightning.engine.api.contract import Capability
from fl_lightning.engine.api.layout import flatten
from fl_lightning.engine.api.messages import MeanUpdate
from fl_lightning.engine.api.setup import Setup
from fl_lightning.engine.api.streams import Streams
from fl_lightning.engine.api.views import Delivery, Notes, Server
from fl_lightning.engine.processes import Processes, on_cpu
from fl_lightning.engine.round.composition import Composition
from fl_lightning.engine.round.wire import Reply, Request
from fl_lightning.engine.server.aggregation import Aggregator, Arrival
from fl_lightning.errors import UserError

Alter = Callable[[Delivery], None]


class ServerRound:
    """Knows the sites by their replies alone. It changes no state; the commit does that.

    Args:
        setup: The run's.
        callbacks: The server's.
        processes: Those that share the server's work.
        streams: The round's, which also give its number.
        weights: The global model.
        chosen: The clients that were drawn for the round.
        alter: Changes each delivery. The round is then a malicious server's replay, and releases nothing.
        announced: The host's own numbers for the clients, beside the callbacks'.
    """

    def __init__(
        self,
        setup: Setup,
        callbacks: Composition,
        processes: Processes,
        *,
        streams: Streams,
        weights: Tensor,
        chosen: Sequence[int],
        alter: Alter | None = None,
        announced: Mapping[str, float] = {},
    ) -> None:
        self.setup, self.callbacks, self.processes, self.alter = setup, callbacks, processes, alter
        self.view = self._open(streams, weights, chosen, announced)
        self.notes = {callback.key: Notes() for callback in callbacks}
        self.aggregator = Aggregator(self.view, setup, callbacks, self.notes, processes)
        self._broadcasts: dict[int, tuple[Tensor, Tensor]] = {}
        """Under FLOP: the injected parameters and the weights that each client was sent, until it replies."""

    @property
    def alters_requests(self) -> bool:
        return self.alter is not None or bool(self.callbacks.having("on_broadcast"))

    def request_for(self, client: int) -> Request:
        view, delivery = self.view, self._delivery_for(client)
        if self.setup.protocol == "flop":
            layers = delivery.injected_module
            injected = [tensor for tensor in layers.parameters() if tensor.requires_grad] if layers is not None else []
            self._broadcasts[client] = flatten([view.weights[:0], *injected]), delivery.weights
        return Request(
            client=client,
            round=view.round,
            cohort=view.cohort,
            counts=view.counts,
            weights=delivery.weights,
            announced=delivery.server.announced,
            extras=delivery.extras,
            injected_module=delivery.injected_module,
        )

    def add(self, reply: Reply) -> None:
        """Mixes and decodes a reply, as far as the callbacks do, and adds it to the sum."""
        for key, record in reply.records.items():
            self.notes[key].records[reply.client] = record
        self.aggregator.add(Arrival(reply.client, reply.message, self._broadcast_behind(reply)))

    def close(self) -> MeanUpdate:
        """The increment for the server's optimizer."""
        mean = self.aggregator.finish()
        self.view.streams.seed_private_globals("server", device=self.setup.device)
        for callback in self.callbacks.watching("on_sum"):
            self.notes[callback.key].summed = callback.on_sum(mean.copy(), self.view)
        if self.alter is None:
            trusts_server = self.setup.ledger.trusts_server
            for callback in sorted(self.callbacks.watching("on_release"), key=self._place_in_release):
                (self._add_central_noise if trusts_server(callback.key) else self._release)(callback, mean)
        return mean

    def _place_in_release(self, callback: FederatedCallback) -> tuple[bool, bool]:
        """Central noise goes before any other change at the server, and an attack sees what is released in the end."""
        contract = callback.contract
        return not self.setup.ledger.trusts_server(callback.key), contract.attack and not contract.tests_guarantee

    def _open(self, streams: Streams, weights: Tensor, chosen: Sequence[int], announced: Mapping[str, float]) -> Server:
        dropped = self.setup.cohorts.dropped(streams, chosen)
        senders = [client for client in chosen if client not in dropped]
        equal = self.callbacks.needs(Capability.EQUAL_WEIGHTS)
        counts = {client: 1 if equal else self.setup.batchings[client].records for client in senders}
        synthetic: dict[int, Callable[[], Tensor]] = {}
        for callback in self.callbacks.having("on_sample"):
            synthetic |= callback.on_sample(senders, streams)
        return Server(
            round=streams.round,
            cohort=(*senders, *synthetic),
            weights=weights,
            counts=counts | dict.fromkeys(synthetic, 1),
            announced={**announced, **self.callbacks.announced()},
            synthetic_clients=synthetic,
            streams=streams,
            extras=self.callbacks.broadcast_extras(),
            dropped=sorted(dropped),
        )

    def _delivery_for(self, client: int) -> Delivery:
        view = self.view
        delivery = Delivery(client=client, server=view, weights=view.weights, extras=dict(view.extras))
        if self.alters_requests:
            view.streams.seed_globals("broadcast", client)
        for callback in self.callbacks.having("on_broadcast"):
            callback.on_broadcast(delivery)
        if self.alter is not None:
            self.alter(delivery)
        if delivery.injected_module is not None:
            delivery.injected_module.to(delivery.weights)
        return delivery

    def _broadcast_behind(self, reply: Reply) -> Tensor | None:
        """What a FLOP message holds beside the increment, in its layout. Extra tensors start from zero."""
        if self.setup.protocol != "flop":
            return None
        injected, weights = self._broadcasts.pop(reply.client)
        extras = weights.new_zeros(reply.message.layout.injected_size - len(injected))
        return torch.cat([injected, extras, weights]) if reply.message.layout.injected else weights

    def _add_central_noise(self, callback: FederatedCallback, mean: MeanUpdate) -> None:
        extras = {name: extra.clone() for name, extra in mean.extras.items()}
        self._release(callback, mean)
        unnoised = [name for name, extra in extras.items() if torch.equal(extra, mean.extras[name])]
        if unnoised and self.setup.ledger.claims(callback.key):
            raise UserError(
                f"{callback.key} states an epsilon, but adds no noise to the extra tensor '{unnoised[0]}'; noise"
                " `total.released()` and pass it to `total.set_released`"
            )

    def _release(self, callback: FederatedCallback, mean: MeanUpdate) -> None:
        returned = callback.on_release(mean.copy() if callback.contract.attack else mean, self.view)
        if self.processes.count > 1 and (returned is not None or not callback.contract.attack):
            # Operating systems, and unlike GPUs from one seed, draw other noise. The processes must agree on one model.
            released, returned = self.processes.from_first(on_cpu((mean.released(), returned)))
            mean.set_released(released.to(self.setup.device))
        self.notes[callback.key].released = returned
