"""One client's DP-SGD step (Abadi et al. 2016, algorithm 1), from its turn alone."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from fl_lightning import Turn
from fl_lightning.callbacks.defenses.dp_sgd.gradient_window import GradientWindow
from fl_lightning.callbacks.defenses.dp_sgd.shared_step import LinearStep
from fl_lightning.toolkit.gradients import Plan, RecordStep, RouteChooser, SampleGradients, Sums, add_clipped
from fl_lightning.toolkit.modules import StandInTrainer
from fl_lightning.toolkit.rounds import flatten, unseeded_globals


@dataclass(kw_only=True)
class PrivateStep:
    """What is carried from hook to hook within a client's turn.

    Args:
        trainer: A stock Trainer, or a federation's stand-in.
        module: What is trained.
        turn: The client's.
        window: Keeps other code from the data while it may change the gradient.
        routes: Chooses how each record's gradient is computed. None clips the batch's mean gradient.
        clip: The largest norm of one record's gradient, or of that mean.
        deviation: Of the noise that this client adds.
    """

    trainer: Any
    module: LightningModule
    turn: Turn
    window: GradientWindow
    routes: RouteChooser | None
    clip: float
    deviation: float
    plan: Plan | None = None
    sums: Sums = field(default_factory=dict)
    by_others: Sums = field(default_factory=dict)
    """What other hooks have added to the gradients of this step's earlier batches."""
    linear: LinearStep | None = None

    @property
    def trained(self) -> list[nn.Parameter]:
        """Only these share the clip and get noise: the gradient of any other is never used."""
        held = {id(parameter) for group in self.trainer.optimizers[0].param_groups for parameter in group["params"]}
        return [
            parameter for parameter in self.module.parameters() if parameter.requires_grad and id(parameter) in held
        ]

    def accumulate(self, batch_idx: int) -> int:
        """Adds the batch's gradients to the sums. Returns how many of its records add nothing."""
        if batch_idx % self.trainer.accumulate_grad_batches == 0:
            self.sums, self.by_others = {}, {}
        if isinstance(self.trainer, StandInTrainer):
            self.trainer.skip_backward = True
        if batch_idx == 0:
            self.window.guard.accept_modes()
        if self.turn.batch_is_empty:
            self.window.skips_own_pass = self.plan is None or self.plan.copies > 1
            return 0
        bookkeeping = self.window.guard.undo_and_tell()
        gradients = self._add_gradients(batch_idx)
        bookkeeping.redo()
        # The module's own pass would raise whatever lost a record, or made it need a copy.
        self.window.skips_own_pass = gradients.raised or len(gradients.records) < gradients.plan.copies
        if isinstance(self.trainer, StandInTrainer):
            self.trainer.skip_step = gradients.has_logged or self.window.skips_own_pass
        return gradients.lost

    def _add_gradients(self, batch_idx: int) -> SampleGradients:
        trainer, records = self.trainer, self.turn.batch_records
        assert records is not None
        step = RecordStep(
            module=self.module,
            trained=self.trained,
            guard=self.window.guard,
            autocast=trainer.precision_plugin.forward_context,
            batch_idx=batch_idx,
            batch_size=self.turn.batching.batch_size / (trainer.accumulate_grad_batches * trainer.world_size),
        )
        # Dropout masks go by position: if their seed were known, one record's presence would redraw all the others'.
        unseeded = self.turn.streams.hides_training
        if self.routes is None:
            gradients = SampleGradients(step, records, Plan())
            with unseeded_globals() if unseeded else nullcontext():
                gradients.add_unclipped(self.sums, 1 / trainer.accumulate_grad_batches)
        else:
            self.plan = self.routes.plan_for(step, records, self.turn.client)
            gradients = SampleGradients(step, records, self.plan)
            gradients.add(self.sums, self.clip, log_loss=isinstance(trainer, StandInTrainer), unseeded=unseeded)
        return gradients

    def discard_raw_gradient(self, *, noisy_one_follows: bool) -> None:
        """A parameter that could have a gradient gets zeros, unless it is about to get the noisy one."""
        self.window.open()
        about_to_get_one = set(self.trained if noisy_one_follows else ())
        for parameter in self.module.parameters():
            earlier = self.by_others.get(parameter)
            needs_zeros = earlier is None and parameter.requires_grad and parameter not in about_to_get_one
            parameter.grad = torch.zeros_like(parameter) if needs_zeros else earlier

    def clipped_sum(self) -> Tensor:
        """Over all of the step's records, planted ones too, as one vector."""
        if self.routes is not None:
            (self.plan or Plan()).add_planted(self.sums, self.turn.planted, self.clip)
            return self._summed_over_processes()
        mean = self._summed_over_processes() / self.trainer.world_size
        mean += self._flat({p: rows.sum(0) / self.turn.batching.batch_size for p, rows in self.turn.planted})
        clipped: Sums = {}
        add_clipped(clipped, [(mean, mean[None])], self.clip)
        return clipped[mean]

    def add_noise(self, gradient: Tensor, number: int) -> Tensor:
        """For the turn's step of that number. All of a Trainer's processes get the first one's noise."""
        noisy = self.turn.streams.private(f"dp_sgd {number}", self.turn.client).add_noise(gradient, self.deviation)
        if self.trainer.world_size > 1:
            torch.distributed.broadcast(noisy, src=0)
        return noisy

    def average_into_grads(self, noisy: Tensor) -> None:
        """Divides by the expected size of a batch, since its real size is private."""
        if self.routes is not None:
            noisy /= self.turn.batching.expected_units
        trained = self.trained
        for parameter, part in zip(trained, noisy.split([p.numel() for p in trained]), strict=True):
            gradient = part.view(parameter.shape)
            if parameter.grad is not None:
                parameter.grad += gradient
            elif parameter.is_contiguous() and parameter.dtype == gradient.dtype:
                parameter.grad = gradient
            else:
                parameter.grad = torch.empty_like(parameter).copy_(gradient)
        self.sums, self.by_others, self.window.holds_noisy_gradient = {}, {}, True

    def end_batch(self) -> None:
        if self.window.is_open:
            self.by_others = {p: p.grad.clone() for p in self.module.parameters() if p.grad is not None}
            self.window.close()
        if self.linear is not None:
            self.linear.check()

    def _summed_over_processes(self) -> Tensor:
        gradient = self._flat(self.sums)
        if self.trainer.world_size > 1:
            torch.distributed.all_reduce(gradient)
        return gradient

    def _flat(self, gradients: Mapping[Any, Tensor]) -> Tensor:
        return flatten(gradients[p] if p in gradients else torch.zeros_like(p) for p in self.trained)
