"""DP-SGD at the client (Abadi et al. 2016), and the batch clipping of Noor's thesis."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.optim import LBFGS, Optimizer
from torch.utils.data import DataLoader

from fl_lightning import (
    Batching,
    Capability,
    Claim,
    Commit,
    Constants,
    Contract,
    Gaussian,
    Injected,
    PoissonLoader,
    Setup,
    Stage,
    StandInTrainer,
    UserError,
    flatten,
    setting,
    turn_of,
)
from fl_lightning.callbacks.defenses.dp_sgd import sample_gradients
from fl_lightning.callbacks.defenses.gaussian import GaussianDefense
from fl_lightning.callbacks.defenses.guarantees import refuse_batch_norm, warn_of_large_delta


def thesis_score(sigma: float, records: int, batch_size: int, rounds: int, delta: float) -> float:
    """Noor's eq. 5.1, with q and T from the pooled data. It lacks the 1/sigma^2 term, and is no epsilon."""
    steps = max(records // batch_size, 1) * rounds
    return batch_size / records * math.sqrt(2 * steps * math.log(1 / delta)) / sigma


@dataclass(kw_only=True, eq=False)
class DPSGD(GaussianDefense):
    """Clips and noises every gradient step, so that no single training record can be told from what a client sends.

    Runs during local training. Its epsilon is for one record, against the server and everyone else. It does not hide
    what a client's records have in common, such as a site's scanner or its mix of diagnoses.

    `Federation` draws Poisson batches for it. Under a stock Trainer, wrap the loader in `DPSGD.poisson`; an ordinary
    loader trains too, and gets the larger epsilon that holds without sampling.

    Example:
        dp = DPSGD(target_epsilon=8, clip=1.0)
        Trainer(max_epochs=10, callbacks=[dp]).fit(module, DPSGD.poisson(loader))
        print(dp.statement.sentence)
    """

    key = "dp_sgd"

    clipping: Literal["sample", "batch"] = setting("sample", "Clip each example's gradient, or the batch's mean")

    @staticmethod
    def poisson(loader: DataLoader) -> PoissonLoader:
        """The loader's data in Poisson batches, whose mean size is its batch size."""
        return PoissonLoader(loader)

    @property
    def contract(self) -> Contract:
        poisson = {Capability.POISSON_BATCHES} if self.clipping == "sample" else set()
        return Contract(
            Stage.LOCAL_TRAINING,
            needs={Capability.GRADIENTS, Capability.NO_BUFFERS, *poisson},
            removes={Capability.GRADIENTS},
            keeps={Capability.ISOLATED_UPDATES},
        )

    @property
    def _sensitivity(self) -> int:
        """One record can swing a batch's clipped mean from one side of the ball to the other."""
        return 2 if self.clipping == "batch" else 1

    def on_federation_start(self, setup: Setup) -> None:
        refuse_batch_norm(setup.architecture, self.key)
        if setup.precision == "16-mixed":
            raise UserError(f"{self.key} cannot run in fp16, which skips steps as the data dictates; use bf16-mixed")
        self._batchings, first = setup.batchings, setup.batchings[0]
        self._records = sum(batching.records for batching in setup.batchings)
        warn_of_large_delta(self.delta, self._records, "record", self.key)
        claim = Claim(
            mechanism="DP-SGD" if self.clipping == "sample" else "batch-clipped DP-SGD",
            unit="record",
            neighbouring="add or remove" if first.poisson else "zero out" if self.clipping == "sample" else "replace",
            against="server",
            delta=self.delta,
        )
        obstacle = None
        if not first.poisson and first.uses_per_pass is None:
            obstacle = (
                "the loader may use a record any number of times; use a plain DataLoader, or DPSGD.poisson(loader)"
            )
        if senders := setup.removers(Capability.POST_PROCESSING):
            obstacle = (
                f"{senders[0]} uploads extra tensors, which may hold records without noise. If it computes them from"
                " the trained weights alone, its contract can say so with keeps={Capability.POST_PROCESSING}"
            )

        def schedules(rounds: int) -> Iterator[tuple[float, int]]:
            for batching, appearances in zip(
                setup.batchings, setup.cohorts.appearances(setup.streams, rounds), strict=True
            ):
                rate, steps = _releases(batching, batching.steps, batching.passes)
                if appearances:
                    yield rate, math.ceil(steps * appearances)

        self._open(setup, claim, obstacle, schedules, self._sensitivity)

    def announce(self) -> Mapping[str, float]:
        return {"gradient_clip": self.clip, "gradient_noise": self.sigma * self.clip}

    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        if any(isinstance(optimizer, LBFGS) for optimizer in trainer.optimizers):
            raise UserError(f"{self.key} cannot run with LBFGS, whose line search reads the loss without noise")
        for config in trainer.lr_scheduler_configs:
            if config.reduce_on_plateau and "val" not in str(config.monitor):
                raise UserError(
                    f"{self.key} cannot run with a scheduler that monitors '{config.monitor}', which has no noise;"
                    " use a fixed schedule, or monitor a validation metric with 'val' in its name"
                )

    def on_train_batch_start(self, trainer: Any, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        turn = turn_of(trainer)
        if "constants" not in turn.scratch:
            # A buffer that takes one record in would change the gradients of all the others.
            host = pl_module.host if isinstance(pl_module, Injected) else pl_module
            turn.scratch["constants"] = Constants(host, with_buffers=True)
        if self.clipping == "batch":
            return
        if self.key not in turn.scratch:
            turn.scratch[self.key] = (
                sample_gradients.SampleGradients(pl_module, trainer.precision_plugin.forward_context),
                {},
            )
        gradients, sums = turn.scratch[self.key]
        replaces_step = isinstance(trainer, StandInTrainer) and gradients.route == "layerwise"
        if isinstance(trainer, StandInTrainer):
            trainer.skip_backward, trainer.skip_step = True, replaces_step
        if not turn.batch_is_empty:
            gradients.add(sums, batch, batch_idx, self.clip, log_loss=replaces_step)

    def on_before_optimizer_step(self, trainer: Any, pl_module: LightningModule, optimizer: Optimizer) -> None:
        turn = turn_of(trainer)
        turn.scratch["constants"].check()
        record, size = turn.record(self), turn.batching.batch_size
        trained = [parameter for parameter in pl_module.parameters() if parameter.requires_grad]
        if self.clipping == "sample":
            sums = turn.scratch[self.key][1]
            if turn.planted:
                sample_gradients.add_clipped(sums, turn.planted, self.clip)
            gradient = _flat(trained, sums)
            sums.clear()
            if trainer.world_size > 1:
                torch.distributed.all_reduce(gradient)
        else:
            means = {p: p.grad for p in trained if p.grad is not None and not turn.batch_is_empty}
            gradient = _flat(trained, means) + _flat(trained, {p: rows.sum(0) / size for p, rows in turn.planted})
            gradient *= sample_gradients.clip_factors(gradient.double().norm(), self.clip)

        record.update(steps=record.get("steps", 0) + 1, passes=turn.passes)
        gradient += self._noise(gradient, turn.streams.private(f"{self.key} {record['steps']}", turn.client))
        if trainer.world_size > 1:
            torch.distributed.broadcast(gradient, src=0)
        if self.clipping == "sample":
            gradient /= size
        for parameter, part in zip(trained, gradient.split([each.numel() for each in trained]), strict=True):
            # Fused optimizers take a gradient's memory layout to be its parameter's.
            parameter.grad = torch.empty_like(parameter).copy_(part.view(parameter.shape))

    def _noise(self, like: Tensor, stream: Any) -> Tensor:
        return stream.normal_like(like).mul_(self.sigma * self.clip)

    def on_commit(self, commit: Commit) -> None:
        for client, record in commit.notes.records.items():
            rate, steps = _releases(self._batchings[client], record["steps"], record["passes"])
            commit.ledger.spend(self.key, Gaussian(self.sigma / self._sensitivity, rate, int(steps)), client)
        self._log(commit)
        if self.clipping == "batch" and self.sigma:
            batch_size = self._batchings[0].batch_size
            commit.log("paper_score", thesis_score(self.sigma, self._records, batch_size, commit.round, self.delta))


def _releases(batching: Batching, steps: int, passes: float) -> tuple[float, float]:
    """The rate and number of the noisy releases that one record can enter."""
    return (batching.rate, steps) if batching.poisson else (1.0, passes * (batching.uses_per_pass or 1))


def _flat(parameters: list[Any], gradients: Mapping[Any, Tensor]) -> Tensor:
    return flatten(gradients[each] if each in gradients else torch.zeros_like(each) for each in parameters)
