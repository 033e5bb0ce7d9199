"""The server's routes to the mean: decode each message and add, add the messages and decode, or apply a rule."""

from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from fl_lightning.engine.api.contract import Capability
from fl_lightning.engine.api.layout import EXTRAS_PREFIX, Layout
from fl_lightning.engine.api.messages import MeanUpdate, Message
from fl_lightning.engine.api.setup import Setup
from fl_lightning.engine.api.views import Notes, Server
from fl_lightning.engine.processes import Processes, on_cpu
from fl_lightning.engine.round.composition import Composition
from fl_lightning.engine.server.noise import is_noise
from fl_lightning.errors import UserError

VALUES_AT_ONCE = 2**22

SumKey = tuple[Layout, str]
"""A running sum's layout, and what it adds up: `increments`, `hidden` or `modular` messages, or `broadcasts`."""


class Arrival(NamedTuple):
    client: int
    message: Message
    broadcast: Tensor | None
    """What this client was sent, where its message holds a whole model (FLOP)."""


class Aggregator:
    """Streams messages into float64 sums, so that memory does not grow with the cohort.

    Only a shuffler or an aggregation rule makes it hold the whole cohort.
    """

    def __init__(
        self, server: Server, setup: Setup, callbacks: Composition, notes: dict[str, Notes], processes: Processes
    ) -> None:
        self.server, self.setup, self.callbacks = server, setup, callbacks
        self.notes, self.processes = notes, processes
        self.hidden = bool(callbacks.removers(Capability.INDIVIDUAL_UPDATES))
        self.rules = callbacks.having("on_aggregate")
        self.holds_cohort = callbacks.needs(Capability.WHOLE_COHORT) or bool(self.rules)
        self.held: list[Arrival] = []
        self.sums: dict[SumKey, Tensor] = {}
        self.flags: dict[int, dict[str, bool]] = {}
        # A linear model's plain update can pass for noise, where its inputs are standardized and unrelated.
        is_linear = sum(len(shape) > 1 for _, shape in setup.layout.parameters) < 2
        is_undefended = all(callback.contract.attack for callback in callbacks)
        self.saw_only_noise = callbacks.has_attacks and not (is_linear and is_undefended)
        """Whether each update, or else their sum, was noise. It is measured only for attacks' verdicts."""

    def add(self, arrival: Arrival) -> None:
        if self.holds_cohort:
            if self.hidden and not arrival.message.weighted:
                self._weigh(arrival.message, arrival.client)
            self.held.append(arrival)
        else:
            self._accumulate(arrival)

    def finish(self) -> MeanUpdate:
        """The mean increment over every process's clients."""
        cohort = self._mixed_cohort() if self.holds_cohort else []
        if self.rules and cohort:
            return self._mean_update([self._apply_rule(cohort)])
        for arrival in self.processes.my_part(cohort, [1] * len(cohort)):
            self._accumulate(arrival)
        mean = self._mean_update(self._weighted_means())
        self.sums.clear()  # The mean is made in their memory, which is then freed with it.
        if self.hidden and self.server.cohort:
            self._check_for_noise(mean.values)
        return mean

    def _check_for_noise(self, increment: Tensor) -> None:
        self.saw_only_noise = self.saw_only_noise and is_noise(increment, self.setup.layout.parameters)

    def _weigh(self, message: Message, client: int) -> None:
        """A cohort in float64 would take twice its size, so only the sum of what rounding leaves out is kept so."""
        exact = message.vector().to(torch.float64, copy=True).mul_(self.server.share(client))
        message.set_vector(exact.to(self.server.weights.dtype, copy=True))
        message.weighted = True
        self._running((message.layout, "hidden")).add_(exact.sub_(message.vector()))

    def _mixed_cohort(self) -> list[Arrival]:
        arrivals = self._gathered_cohort()
        messages = [arrival.message for arrival in arrivals]
        for callback in self.callbacks.having("on_mix"):
            callback.on_mix(messages, self.server)
        return [arrival._replace(message=message) for arrival, message in zip(arrivals, messages, strict=True)]

    def _gathered_cohort(self) -> list[Arrival]:
        """Every process's arrivals on this device. No other reference stays, so what a shuffler replaces is freed."""
        held, self.held, device = self.held, [], self.setup.device
        parts = self.processes.gather(on_cpu(held) if self.processes.count > 1 else held)
        by_client = {
            client: Arrival(client, message.to(device), None if broadcast is None else broadcast.to(device))
            for part in parts
            for client, message, broadcast in part
        }
        return [by_client[client] for client in self.server.cohort]

    def _accumulate(self, arrival: Arrival) -> None:
        client, message, broadcast = arrival
        if not self.hidden:
            # Rounded to the model's dtype and weighted by a whole number, terms add up exactly in any order.
            increment = self._receive(arrival)
            _add(self._running((message.layout, "increments")), increment, self.server.counts[client])
            return
        self.flags[client] = message.flags
        share, kind = self.server.share(client), "modular" if message.modular else "hidden"
        _add(self._running((message.layout, kind)), message.vector(), 1 if message.weighted else share)
        if broadcast is not None:
            _add(self._running((message.layout, "broadcasts")), broadcast, share)

    def _receive(self, arrival: Arrival) -> Tensor:
        """One client's increment, after the callbacks have decoded and seen it."""
        client, message, broadcast = arrival
        self._decode(message)
        self.flags[client] = message.flags
        decoded = message.vector().to(self.server.weights.dtype)
        message.set_vector(decoded if broadcast is None else decoded.double() - broadcast)
        if client not in self.server.synthetic_clients:
            self._check_for_noise(message.values[message.layout.injected_size :])
        for callback in self.callbacks.receivers():
            seen = callback.on_receive(message.copy() if callback.contract.attack else message, self.server)
            if seen is not None:
                self.notes[callback.key].received[client] = seen
        return message.vector()

    def _decode(self, message: Message) -> None:
        for callback in reversed(self.callbacks.having("on_decode")):
            callback.on_decode(message, self.server)

    def _apply_rule(self, cohort: list[Arrival]) -> tuple[Layout, Tensor]:
        rule, layout = self.rules[0], cohort[0].message.layout
        if any(arrival.message.layout != layout for arrival in cohort):
            raise UserError(f"the clients' models differ in shape, so {rule.key} cannot aggregate them")
        increment = rule.on_aggregate(torch.stack([self._receive(arrival).double() for arrival in cohort]), self.server)
        if not isinstance(increment, Tensor) or increment.shape != (layout.size,):
            raise UserError(f"{rule.key}: on_aggregate must return one tensor of shape ({layout.size},)")
        return layout, increment.to(torch.float64, copy=True)

    def _weighted_means(self) -> list[tuple[Layout, Tensor]]:
        """The part of the mean that the clients of each layout make up."""
        slots = list(dict.fromkeys(slot for part in self.processes.gather(list(self.sums)) for slot in part))
        for slot in slots:
            self.processes.add_up(self._running(slot))
        if self.hidden and len({layout for layout, _ in slots}) > 1:
            raise UserError("the clients' models differ in shape, so their hidden messages cannot be summed")
        return [(layout, self._decoded_sum(layout, kind)) for layout, kind in slots if kind != "broadcasts"]

    def _decoded_sum(self, layout: Layout, kind: str) -> Tensor:
        if kind == "increments":
            return self.sums[layout, kind].div_(sum(self.server.counts.values()))
        message = Message.of(self.sums[layout, kind], layout, sender=None)
        message.weighted, message.modular = True, kind == "modular"
        self._decode(message)
        return message.vector() - self.sums.get((layout, "broadcasts"), 0)

    def _mean_update(self, parts: list[tuple[Layout, Tensor]]) -> MeanUpdate:
        terms = [part[layout.injected_size :].double() for layout, part in parts]
        mean = reduce(torch.add, terms or [self.server.weights.new_zeros(self.setup.layout.size, dtype=torch.float64)])
        injected: dict[str, Tensor] = {}
        for layout, part in parts:
            views = layout.named(part) if layout.injected else {}
            injected |= {name: injected.get(name, 0) + views[name] for name, _ in layout.injected}
        extras = {
            name: injected.pop(EXTRAS_PREFIX + name, mean.new_zeros(shape))
            for name, shape in self.callbacks.extra_shapes()
        }
        split, clients = self.setup.layout.trained_size, len(self.server.cohort)
        return MeanUpdate(values=mean[:split], buffers=mean[split:], injected=injected, clients=clients, extras=extras)

    def _running(self, slot: SumKey) -> Tensor:
        if slot not in self.sums:
            dtype = torch.int64 if slot[1] == "modular" else torch.float64
            self.sums[slot] = self.server.weights.new_zeros(slot[0].size, dtype=dtype)
        return self.sums[slot]


def _add(total: Tensor, term: Tensor, weight: float) -> None:
    """In pieces on the CPU, which would first copy the whole term into the total's dtype."""
    if not total.is_cpu or len(total) <= VALUES_AT_ONCE:
        total.add_(term, alpha=weight)
        return
    for piece, added in zip(total.split(VALUES_AT_ONCE), term.split(VALUES_AT_ONCE), strict=True):
        piece.add_(added, alpha=weight)
