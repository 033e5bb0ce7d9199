"""The server's two routes to a sum: decode each message and add, or add the messages and decode."""

import torch
from torch import Tensor

from fl_lightning.engine.api.contract import Capability
from fl_lightning.engine.api.layout import Layout
from fl_lightning.engine.api.messages import Message, Sum
from fl_lightning.engine.api.views import Notes, Server
from fl_lightning.engine.processes import Processes
from fl_lightning.engine.round.composition import Composition
from fl_lightning.errors import UserError

Slot = tuple[Layout, str]
"""A running sum's layout, and what it adds up: `increments`, `hidden` or `modular` messages, or `broadcasts`."""


class Inbox:
    """Streams messages into float64 sums, so that memory does not grow with the cohort."""

    def __init__(self, server: Server, callbacks: Composition, notes: dict[str, Notes]) -> None:
        self.server, self.callbacks, self.notes = server, callbacks, notes
        self.hidden = bool(callbacks.removers(Capability.INDIVIDUAL_UPDATES))
        self.sums: dict[Slot, Tensor] = {}

    def add(self, client: int, message: Message, broadcast: Tensor | None) -> None:
        """`broadcast` is what this client was sent, where its message holds a whole model (FLOP)."""
        if self.hidden:
            kind = "modular" if message.modular else "hidden"
            self._add((message.layout, kind), message.vector(), 1 if message.weighted else self.server.share(client))
            if broadcast is not None:
                self._add((message.layout, "broadcasts"), broadcast, self.server.share(client))
            return
        self._decode(message)
        # Rounded to the model's dtype and weighted by a whole number, terms add up exactly in any order.
        increment = message.vector().to(self.server.weights.dtype)
        message.set_vector(increment if broadcast is None else increment.double() - broadcast)
        for callback in reversed(self.callbacks.having("on_receive")):
            seen = callback.on_receive(message.copy() if callback.contract.attack else message, self.server)
            if seen is not None:
                self.notes[callback.key].received[client] = seen
        self._add((message.layout, "increments"), message.vector(), self.server.counts[client])

    def close(self, slots: list[Slot], layout: Layout, processes: Processes) -> Sum:
        """Adds up `slots`, the sums that any process holds, and returns the mean increment."""
        for slot in slots:
            processes.add_up(self._running(slot))
        if self.hidden and len({each for each, _ in slots}) > 1:
            raise UserError("the clients' models differ in shape, so their hidden messages cannot be summed")
        mean = self.server.weights.new_zeros(layout.size, dtype=torch.float64)
        injected: dict[str, Tensor] = {}
        for each, kind in slots:
            if kind == "broadcasts":
                continue
            if kind == "increments":
                part = self.sums[each, kind].div_(sum(self.server.counts.values()))
            else:
                part = self._decoded_sum(each, kind)
            mean += part[each.injected_size :]
            views = each.named(part) if each.injected else {}
            injected |= {name: injected.get(name, 0) + views[name] for name, _ in each.injected}
        split = layout.trained_size
        return Sum(values=mean[:split], buffers=mean[split:], injected=injected, clients=len(self.server.cohort))

    def _decoded_sum(self, layout: Layout, kind: str) -> Tensor:
        total = self.sums[layout, kind]
        message = Message.of(total, layout, sender=None)
        message.weighted, message.modular = True, kind == "modular"
        self._decode(message)
        return message.vector() - self.sums.get((layout, "broadcasts"), 0)

    def _decode(self, message: Message) -> None:
        for callback in reversed(self.callbacks.having("on_decode")):
            callback.on_decode(message, self.server)

    def _add(self, slot: Slot, vector: Tensor, weight: float) -> None:
        self._running(slot).add_(vector, alpha=weight)

    def _running(self, slot: Slot) -> Tensor:
        if slot not in self.sums:
            dtype = torch.int64 if slot[1] == "modular" else torch.float64
            self.sums[slot] = self.server.weights.new_zeros(slot[0].size, dtype=dtype)
        return self.sums[slot]
