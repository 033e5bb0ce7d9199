"""A new aggregation rule. Use it with: callbacks.median.class_path=examples/median.py:CoordinateMedian"""

from torch import Tensor

from fl_lightning import Contract, FederatedCallback, Server


class CoordinateMedian(FederatedCallback):
    """Takes each value's median over the clients (Yin et al. 2018), which a minority of them cannot drag away."""

    contract = Contract(algorithm=True)

    def on_aggregate(self, updates: Tensor, server: Server) -> Tensor:
        ordered, count = updates.sort(dim=0).values, len(updates)
        return (ordered[(count - 1) // 2] + ordered[count // 2]) / 2
