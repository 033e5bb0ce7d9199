"""A new defence. Use it with: callbacks.top_k.class_path=examples/top_k.py:TopK callbacks.top_k.init_args.share=0.1"""

from dataclasses import dataclass

import torch

from fl_lightning import Capability, Commit, Contract, FederatedCallback, Message, Stage, Turn, setting


@dataclass(kw_only=True, eq=False)
class TopK(FederatedCallback):
    """Sends only the largest values of each update, and zero for the rest. It gives no epsilon."""

    contract = Contract(Stage.CLIP, needs={Capability.REAL_VALUES})

    share: float = setting(0.1, "The share of values that is kept", above=0, at_most=1)

    def on_upload(self, message: Message, turn: Turn) -> None:
        values = message.values
        kept = values.abs().topk(max(round(self.share * len(values)), 1)).indices
        message.values = torch.zeros_like(values).index_copy_(0, kept, values[kept])
        turn.record(self)["lost"] = float((values - message.values).norm())

    def on_commit(self, commit: Commit) -> None:
        if records := list(commit.notes.records.values()):
            commit.log("lost", sum(record["lost"] for record in records) / len(records))
