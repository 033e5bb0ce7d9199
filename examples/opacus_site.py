"""One site's DP-SGD in a plain PyTorch loop, with the numbers that `fl-lightning opacus -o sites.json` writes."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from opacus import GradSampleModule
from opacus.accountants import create_accountant
from opacus.optimizers import DPOptimizer
from opacus.utils.uniform_sampler import UniformWithReplacementSampler
from torch import Tensor, nn


class Site:
    """Keep one for the whole training, and `accountant.state_dict()` across restarts: the budget covers every round."""

    def __init__(self, numbers: Mapping[str, Any], network: nn.Module, lr: float) -> None:
        self.numbers, self.network, self.lr = numbers, GradSampleModule(network), lr
        self.accountant = create_accountant(numbers["accountant"])

    def train_round(self, inputs: Tensor, labels: Tensor) -> None:
        numbers, rate = self.numbers, self.numbers["sample_rate"]
        if sum(steps for *_, steps in self.accountant.history) + numbers["steps_per_round"] > numbers["steps"]:
            raise RuntimeError("this site's privacy budget is spent")
        optimizer = DPOptimizer(
            torch.optim.SGD(self.network.parameters(), lr=self.lr),
            noise_multiplier=numbers["noise_multiplier"],
            max_grad_norm=numbers["max_grad_norm"],
            expected_batch_size=numbers["expected_batch_size"],
        )
        optimizer.attach_step_hook(self.accountant.get_optimizer_hook_fn(sample_rate=rate))
        # make_private would round the rate to one over a whole number of batches.
        batches = UniformWithReplacementSampler(
            num_samples=len(labels), sample_rate=rate, steps=numbers["steps_per_round"]
        )
        for batch in batches:
            optimizer.zero_grad()
            # Opacus hooks each layer's backward pass, and torch warns if the first layer's input needs no gradient.
            drawn = inputs[batch].requires_grad_(inputs.is_floating_point())
            F.cross_entropy(self.network(drawn), labels[batch]).backward()
            optimizer.step()

    @property
    def epsilon(self) -> float:
        # By default the PRV accountant adds up to 0.01, which is much for a small epsilon.
        precision = {"eps_error": self.numbers["epsilon"] / 500} if self.numbers["accountant"] == "prv" else {}
        return self.accountant.get_epsilon(self.numbers["delta"], **precision)
