"""What each position in a round can see. A hook gets the view of its position and nothing more."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from fl_lightning.engine.api.callback import FederatedCallback
from fl_lightning.engine.api.layout import Layout
from fl_lightning.engine.api.messages import Message, Sum
from fl_lightning.engine.api.streams import Streams
from fl_lightning.engine.data.samples import Samples
from fl_lightning.engine.data.sampling import Batching
from fl_lightning.privacy.ledger import Ledger


@dataclass(frozen=True, kw_only=True)
class Server:
    """What the server knows at the start of a round."""

    round: int
    cohort: Sequence[int]
    weights: Tensor
    """The global model. Hooks must not write to it."""
    counts: Mapping[int, int]
    """Each client's weight in the mean, before normalizing."""
    announced: Mapping[str, float]
    made_up: Mapping[int, Callable[[], Tensor]]
    """The increments of the cohort's made-up clients."""
    streams: Streams

    def share(self, client: int) -> float:
        return self.counts[client] / self._total

    @cached_property
    def _total(self) -> int:
        return sum(self.counts.values())


@dataclass(kw_only=True)
class Delivery:
    """The model on its way to one client."""

    client: int
    server: Server
    weights: Tensor
    """Assign a new vector to send this client other weights."""
    front: nn.Module | None = None
    """A module that the client's inputs pass first. Its parameters are trained and sent back with the model's.

    It gets real inputs rather than cached features, unless it has `reads_inputs = False`.
    """


@dataclass(kw_only=True)
class Turn:
    """One client's part in one round, as that client knows it."""

    client: int
    delivery: Delivery
    data: Samples
    batching: Batching
    layout: Layout
    received: Tensor
    trained: Tensor
    """The client's model after local training; `received` until then."""
    epochs: list[list[Tensor]] = field(default_factory=list)
    passes: int = 0
    """The epochs begun so far."""
    batch_is_empty: bool = False
    """The current Poisson draw is empty, and the batch holds a placeholder that must not count."""
    logged: dict[str, float] = field(default_factory=dict)
    records: dict[str, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))
    planted: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Gradients of made-up records in the current step, one a row, that count like those of real ones."""
    scratch: dict[str, Any] = field(default_factory=dict)
    """For what a callback carries between its hooks within the turn. It is never gathered or saved."""

    @property
    def streams(self) -> Streams:
        return self.delivery.server.streams

    @property
    def cohort(self) -> Sequence[int]:
        return self.delivery.server.cohort

    @property
    def share(self) -> float:
        """This client's weight in the mean."""
        return self.delivery.server.share(self.client)

    def record(self, callback: FederatedCallback) -> dict[str, Any]:
        """The callback's record of this client. It goes to `on_commit` and `on_score`, never over the wire."""
        return self.records[callback.key]


def turn_of(trainer: Any) -> Turn:
    """The turn in progress, for use in Lightning's own hooks under `Federation` and under a stock `Trainer`."""
    return trainer.federated_turn


@dataclass(frozen=True, kw_only=True)
class Tap:
    """What an outsider on a client's link has: the round's number, its own luck, and the protocol's public code."""

    round: int
    luck: float
    """A uniform draw that belongs to this round and link."""
    decode: Callable[[Message, bool], Tensor]
    """Reads a message from public settings alone, or, given True, with what the downlink announced."""


@dataclass(frozen=True, kw_only=True)
class Probe:
    """Lets a malicious server try other models on this round's cohort, without training or spending budget."""

    server: Server
    batchings: Sequence[Batching]
    """Each client's work in a replay."""
    replay: Callable[[str, Callable[[Delivery], None]], Sum]
    """Runs the round again under a name, altering each delivery, and returns what the server would sum."""


@dataclass
class Notes:
    """What one callback's hooks recorded or returned in one round. The dicts are by client, in order."""

    records: dict[int, dict[str, Any]] = field(default_factory=dict)
    tapped: dict[int, Any] = field(default_factory=dict)
    received: dict[int, Any] = field(default_factory=dict)
    summed: Any = None
    released: Any = None
    probed: Any = None


@dataclass(frozen=True, kw_only=True)
class Commit:
    """The end of a round, for one callback."""

    round: int
    cohort: Sequence[int]
    notes: Notes
    ledger: Ledger
    log: Callable[[str, float | str | None], None]
    """Logs a metric under the callback's key."""
