"""Top-k sparsification with error feedback (Stich, Cordonnier and Jaggi 2018)."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fl_lightning import Capability, Commit, Contract, FederatedCallback, Finding, Message, Stage, Turn, setting


def largest(values: Tensor, share: float) -> Tensor:
    """The values with all but this share of them, the largest in size, set to zero."""
    kept = values.abs().topk(max(round(share * len(values)), 1)).indices
    return torch.zeros_like(values).index_copy_(0, kept, values[kept])


@dataclass(kw_only=True, eq=False)
class Sparsification(FederatedCallback):
    """Sends only the largest values of each increment, with their positions.

    Runs first in the client's upload. It cuts the uplink and gives no epsilon: the largest values are the ones that
    say most about the data. With `error_feedback` a client keeps what it left out, and adds it to its next increment.
    A message that becomes dense again, by masks, noise at the client or FLOP, is counted at its full size.

    Example:
        Federation(callbacks=[Sparsification(share=0.05)])
    """

    key = "sparsification"
    contract = Contract(Stage.CLIP, needs={Capability.REAL_VALUES}, keeps={Capability.ISOLATED_UPDATES})

    share: float = setting(0.1, "The share of the values that is sent", above=0, at_most=1)
    error_feedback: bool = setting(True, "Add what was left out to the client's next increment")

    def on_upload(self, message: Message, turn: Turn) -> None:
        state, start = turn.state(self), message.layout.injected_size
        wanted = message.values.clone()
        if "residual" in state:
            wanted[start:] += state["residual"]
        message.values, message.sparse = largest(wanted, self.share), True
        left_out = wanted - message.values
        if self.error_feedback:
            state["residual"] = left_out[start:].clone()
        turn.record(self)["error"] = float(left_out.double().square().sum())

    def on_commit(self, commit: Commit) -> None:
        if records := commit.notes.records.values():
            commit.log("error", sum(record["error"] for record in records) / len(records))

    def findings(self, metrics: Mapping[str, Any]) -> Iterable[Finding]:
        yield Finding(
            "Sparsification", f"Keeps the largest {100 * self.share:g}% of the values. This proves no privacy."
        )
