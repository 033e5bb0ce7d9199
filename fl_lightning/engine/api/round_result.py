"""What the engine keeps of a round until it is committed and scored."""

from dataclasses import dataclass, field
from typing import Any

from fl_lightning.engine.api.messages import MeanUpdate
from fl_lightning.engine.api.views import Notes, Server
from fl_lightning.engine.data.capture import Capture


@dataclass(kw_only=True)
class Receipt:
    """What stays at a site after its turn. A simulation reads it for its metrics and its scores."""

    uplink_bytes: int
    downlink_bytes: int
    logged: dict[str, float]
    used: list[int] | None
    """The positions of the examples that it trained on; None for all of them."""
    states: dict[str, dict[str, Any]] = field(default_factory=dict)
    """What the client keeps for its next turn, by callback."""
    capture: Capture | None = None
    records: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each callback's `turn.record`."""


@dataclass(kw_only=True)
class RoundResult:
    server: Server
    mean: MeanUpdate
    notes: dict[str, Notes]
    receipts: dict[int, Receipt]
    flags: dict[int, dict[str, bool]]
    saw_only_noise: bool | None = None
    """Whether all that the server saw was noise. None where there is no attack, and so nobody asks."""
    replays: dict[str, dict[int, Receipt]] = field(default_factory=dict)
