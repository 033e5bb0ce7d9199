"""Finds how a step treats a batch of one, and which fast routes give its records' gradients as a loop does."""

import logging
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from fl_lightning.engine.acceleration import fast_engine
from fl_lightning.engine.data.structure import form_of
from fl_lightning.engine.gradients.clipping import Sums, clip_factors
from fl_lightning.engine.gradients.probe import MISMATCH, ROUNDING, Probe, as_vector, is_close, norm_of
from fl_lightning.engine.gradients.sample_gradients import STEP_ERRORS, Plan, SampleGradients
from fl_lightning.engine.lightning_classes import has_own
from fl_lightning.errors import UserError

log = logging.getLogger(__name__)


class RouteCheck(Probe):
    def batching_of_one(self) -> Plan:
        """Copies of one record change a gradient in even steps or not at all, unless a batch of one is mishandled."""
        try:
            one: Tensor | None = self.gradient([0])
        except UserError:
            raise
        except STEP_ERRORS:
            one = None
        two, three = self.gradient([0] * 2), self.gradient([0] * 3)
        averages, sums = is_close(two, three, ROUNDING), is_close(1.5 * two, three, ROUNDING)
        if one is not None and not (averages or sums) and is_close(one, 2 * two - three, ROUNDING):
            # What counts once a batch is a penalty only if it is the same for other records.
            last = len(self.records) - 1
            once = 2 * self.gradient([last]) - self.gradient([last] * 2)
            return Plan(shares_penalty=norm_of(once - (2 * one - two)) <= MISMATCH * norm_of(one))
        if one is not None and (is_close(one, 2 * two - three, MISMATCH) or not (averages or sums)):
            return Plan()
        return Plan(copies=2, scale=0.5 if sums and not averages else 1.0)

    def with_layer_clipping(self, plan: Plan) -> Plan:
        """The plan with clipping by layers, if that gives for two records what ordinary backward passes do."""
        self._warn_of_unreached(plan)
        if (engine := fast_engine()) is None or plan.shares_penalty:
            return plan
        pair, by_layers = self._alike_units(), replace(plan, by_layers=engine.LayerClippers())
        if not self._recording_agrees(
            SampleGradients(self.step, self.records, by_layers, pair), self._exact(plan, pair)
        ):
            return plan
        return replace(by_layers, loss_logs=self._loss_logs(by_layers, pair))

    def vmap_agrees(self, plan: Plan) -> bool:
        """Whether `torch.func` gives for two records what ordinary backward passes do."""
        if any(isinstance(own, Metric) and own.is_differentiable is not False for own in self.step.module.modules()):
            return False
        if any(parameter._backward_hooks for parameter in self.step.trained):
            return False
        pair = self._alike_units()
        gradients, exact = SampleGradients(self.step, self.records, plan, pair), self._exact(plan, pair)
        self.seed(0)
        with self.mode.applied():
            group = gradients.by_form([0, 1])[0]
            rows = gradients.vectorized([0, 1] if len(group) > 1 else [0, 0], group, randomness="same")
        return rows is not None and all(
            is_close(as_vector(own[row] for _, own in rows), exact[row], ROUNDING) for row in range(len(group))
        )

    def _exact(self, plan: Plan, units: list[list[int]]) -> list[Tensor]:
        return [self.gradient(unit * plan.copies).mul_(plan.scale) for unit in units]

    def _alike_units(self) -> list[list[int]]:
        """Two of one form. Where there are no two, one is taken twice."""
        if len(self.units) < len(self.records):
            return [min(self.units, key=len)] * 2
        alike = self.alike_records()
        forms = [form_of(self.records.batch([position])) for position in alike]
        self.step.guard.undo()
        return ([[position] for position, form in zip(alike, forms, strict=True) if form == forms[0]] * 2)[:2]

    def _recording_agrees(self, gradients: SampleGradients, exact: list[Tensor]) -> bool:
        """The records are clipped, so their norms must be right too."""
        sums: Sums = {}
        norms = torch.tensor([norm_of(gradient) for gradient in exact], dtype=torch.float64)
        clip = float(norms.max()) / 2
        if not clip > 0 or gradients.add_by_layers(sums, clip, [0, 1], dropout=False):
            return False
        found = as_vector(sums.pop(own) if own in sums else torch.zeros_like(own) for own in self.step.trained)
        first, second = clip_factors(norms, clip).tolist()
        return is_close(found, (exact[0] * first).add_(exact[1], alpha=second), ROUNDING)

    def _loss_logs(self, plan: Plan, pair: list[list[int]]) -> list[tuple[str, dict[str, Any]]] | None:
        """Only where no hook is handed what the step returns, and a batch's loss is the mean of its records'."""
        module = self.step.module
        callbacks = getattr(module._trainer, "callbacks", ())
        hosts = [host for host in (module, *callbacks) if has_own(host, "on_train_batch_end")]
        # One of them is DP-SGD itself.
        if len(hosts) > 1 or plan.copies > 1 or self.records.has_hooks:
            return None
        if len(self.units) < len(self.records):
            pair = [[position] for position in self.alike_records()[:2]]
        if len(pair) < 2:
            return None
        if (logs := plan.by_layers.loss_logs(module, self.records.batch(pair[0] + pair[1]))) is None:
            return None
        with self.step.muted(), self.mode.applied(), torch.no_grad():
            first, second, both = (self.step.loss(self.records.batch(own)) for own in (*pair, pair[0] + pair[1]))
        return logs if is_close((first + second) / 2, both, ROUNDING) else None  # type: ignore[operator, arg-type]

    def _warn_of_unreached(self, plan: Plan) -> None:
        names = {id(parameter): name for name, parameter in self.step.module.named_parameters()}
        found = self.step.gradients_or_none(lambda: self.records.batch(self.units[0] * plan.copies))
        if unreached := [
            names[id(p)] for p, gradient in zip(self.step.trained, found, strict=True) if gradient is None
        ]:
            log.warning(
                "%s and %d more parameters got no gradient, but DP-SGD adds noise to all that the optimizer holds."
                " Freeze them with requires_grad_(False) if they are not to be trained.",
                unreached[0],
                len(unreached) - 1,
            )
