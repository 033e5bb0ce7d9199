"""DP-SGD with shared noise: the shares add up only if each upload is one multiple of one noisy gradient."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from fl_lightning import Batching, Setup, Turn, UserError

REMEDY = "Use plain SGD at the clients and federation.aggregator=fedavgm or fedadam, or use noise_at=client"


def check_one_step(setup: Setup, key: str) -> None:
    if any(batching.steps != 1 for batching in setup.batchings):
        raise UserError(
            f"{key}: with noise_at=shared a second local step would start from weights with too little noise; set"
            " client.steps=1, and raise federation.rounds"
        )


def noise_factors(batchings: Sequence[Batching]) -> list[float]:
    """For each client, how much less its gradient weighs in the mean than the heaviest client's.

    It adds that much more noise, so that all shares are equal in the sum.
    """
    weights = [batching.records / batching.expected_units for batching in batchings]
    return [max(weights) / weight for weight in weights]


class LinearStep:
    """Works out where SGD must take the weights, and refuses a step that ends elsewhere."""

    def __init__(self, optimizer: Optimizer, turn: Turn, key: str) -> None:
        self.key = key
        if not isinstance(optimizer, SGD):
            raise UserError(f"{key}: shared noise does not add up after {type(optimizer).__name__}'s step. {REMEDY}")
        if turn.delivery.server.counts[turn.client] != turn.batching.records:
            raise UserError(f"{key}: shared noise needs clients that are weighted by their sizes; use noise_at=client")
        self.rates = [_first_step_rate(group) for group in optimizer.param_groups]
        self._expected = [
            (parameter, parameter.detach().clone(), _move(parameter, group, rate))
            for group, rate in zip(optimizer.param_groups, self.rates, strict=True)
            for parameter in group["params"]
            if parameter.grad is not None
        ]

    @torch.no_grad()
    def check(self) -> None:
        for parameter, before, move in self._expected:
            rounding = 8 * torch.finfo(parameter.dtype).eps * (before.abs() + move.abs().max())
            if ((parameter - (before + move)).abs() > rounding).any():
                raise UserError(
                    f"{self.key}: a hook or gradient clipping changed the gradient while it had only a share of the"
                    f" noise, so the shares no longer add up. {REMEDY}"
                )


def unequal_rates(records: Iterable[dict[str, Any]]) -> str | None:
    """Why a round has no guarantee, if its clients scaled their shares differently."""
    if len({tuple(record["rates"]) for record in records}) > 1:
        return "the clients' learning rates differ, so their shares of the noise do not add up"
    return None


def _first_step_rate(group: dict[str, Any]) -> float:
    return float(group["lr"]) * (1 + group["momentum"] * group["nesterov"])


def _move(parameter: Tensor, group: dict[str, Any], rate: float) -> Tensor:
    assert parameter.grad is not None
    gradient = -parameter.grad if group["maximize"] else parameter.grad
    return -rate * (gradient + group["weight_decay"] * parameter.detach())
