"""SCAFFOLD (Karimireddy et al. 2020, option II): callbacks.scaffold.class_path=examples/scaffold.py:Scaffold"""

from typing import Any

import torch

import fl_lightning as fl


class Scaffold(fl.FederatedCallback):
    """Corrects each plain SGD step by how far the client's gradients stray from the federation's mean."""

    # The controls follow from trained weights and released means alone, so both kinds of DP still hold.
    contract = fl.Contract(algorithm=True, keeps={fl.Capability.POST_PROCESSING, fl.Capability.ISOLATED_UPDATES})

    def on_federation_start(self, setup: fl.Setup) -> None:
        self.control, self.layout, self.clients = torch.zeros_like(setup.initial), setup.layout, setup.cohorts.clients

    def broadcast_extras(self) -> dict[str, torch.Tensor]:
        return {"control": self.control}

    def extra_shapes(self) -> dict[str, torch.Size]:
        return {"control_change": self.control.shape}

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: torch.optim.Optimizer) -> None:
        turn = fl.turn_of(trainer)
        turn.scratch["distance"] = turn.scratch.get("distance", 0) + optimizer.param_groups[0]["lr"]
        correction = self.layout.named(turn.delivery.extras["control"] - turn.state(self).get("control", 0))
        for name, parameter in fl.trained_parameters(pl_module).items():
            if name in correction and parameter.grad is not None:
                parameter.grad += correction[name].to(parameter.device)

    def on_local_end(self, turn: fl.Turn) -> None:
        mean_gradient = (turn.received - turn.trained)[turn.layout.injected_size :] / turn.scratch.get("distance", 1)
        turn.extras["control_change"] = change = mean_gradient - turn.delivery.extras["control"]
        turn.state(self)["control"] = turn.state(self).get("control", 0) + change

    def on_release(self, total: fl.MeanUpdate, server: fl.Server) -> torch.Tensor:
        return total.extras["control_change"] * total.clients / self.clients

    def on_commit(self, commit: fl.Commit) -> None:
        self.control = self.control + commit.notes.released.to(self.control)

    def state_dict(self) -> dict[str, Any]:
        return {"control": self.control}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.control = state_dict["control"].to(self.control)
