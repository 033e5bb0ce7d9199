"""A privacy budget that follows its callback from one fit to the next."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fl_lightning.privacy.ledger import Ledger


@dataclass(frozen=True, kw_only=True)
class Budget:
    """A callback's account in the ledger of its latest fit, or one that was stored."""

    ledger: Ledger | None = None
    key: str = ""
    fits: int = 1
    """How many fits have spent from it. Each must draw other seeded noise than those before."""
    stored: Mapping[str, Any] = field(default_factory=dict)

    def state(self) -> dict[str, Any]:
        if self.ledger is None:
            return dict(self.stored)
        spent = self.ledger.spent(self.key)
        used = any(spent[name] for name in ("gaussian", "pure", "earlier_filters", "reason"))
        return spent | {"fits": self.fits} if used else {}
