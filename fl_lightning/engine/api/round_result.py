"""What the engine keeps of a round until it is committed and scored."""

from dataclasses import dataclass, field
from typing import Any

from fl_lightning.engine.api.messages import MeanUpdate
from fl_lightning.engine.api.views import Notes, Server
from fl_lightning.engine.data.capture import Capture


@dataclass(kw_only=True)
class Receipt:
    """The engine's own record of one client's turn."""

    uplink_bytes: int
    downlink_bytes: int
    logged: dict[str, float]
    used: list[int] | None
    """The positions of the examples that it trained on; None for all of them."""
    states: dict[str, dict[str, Any]] = field(default_factory=dict)
    """What the client keeps for its next turn, by callback."""
    capture: Capture | None = None


@dataclass(kw_only=True)
class RoundResult:
    server: Server
    mean: MeanUpdate
    notes: dict[str, Notes]
    receipts: dict[int, Receipt]
    replays: dict[str, dict[int, Receipt]] = field(default_factory=dict)
