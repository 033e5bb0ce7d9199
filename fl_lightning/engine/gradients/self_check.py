"""Checks per-record gradients against the module's own batch gradient, and chooses the fastest route that is right.

No guarantee rests on this: it keeps DP-SGD from training, in silence, on something other than the module's loss.
"""

import logging
from dataclasses import replace
from functools import partial

from fl_lightning.engine.data.records import Records
from fl_lightning.engine.gradients.loss_check import LossCheck, TiedLossError
from fl_lightning.engine.gradients.record_step import RecordStep
from fl_lightning.engine.gradients.route_check import RouteCheck
from fl_lightning.engine.gradients.sample_gradients import Plan

log = logging.getLogger(__name__)

ATTEMPTS = 10
"""The batches that it may take to find records that can be compared."""


class RouteChooser:
    """Runs the self-check on the first batches of a fit, and keeps its result.

    What decides a gradient's value is found at each client, from its own records. Clients share only which of the
    routes to that value is the fastest, which is a fact about the module's code.

    Args:
        key: The callback's key, for messages.
        checks_loss: Whether to refuse a loss that is not made of one term a record.
    """

    def __init__(self, key: str, *, checks_loss: bool = True) -> None:
        self.key, self.attempts_left = key, ATTEMPTS if checks_loss else 0
        self._of_client: dict[int, Plan] = {}
        self._fastest: dict[Plan, Plan] = {}
        self._vmap_agrees: dict[Plan, bool] = {}
        self._ties_records = False

    def plan_for(self, step: RecordStep, records: Records, client: int = 0) -> Plan:
        """The check is of the client's own module. One that the server has put layers in front of goes the same way."""
        if not self._of_client:
            loss = LossCheck(step, records)
            loss.tried(lambda: loss.refuse_a_loss_of_pairs(self.key), otherwise=None)
        if client not in self._of_client:
            routes = RouteCheck(step, records)
            self._of_client[client] = routes.tried(routes.batching_of_one, otherwise=Plan())
        plain = self._of_client[client]
        if plain not in self._fastest:
            routes = RouteCheck(step, records)
            self._fastest[plain] = routes.tried(lambda: routes.with_layer_clipping(plain), otherwise=plain)
        plan = replace(self._fastest[plain], vectorizes=partial(self._vectorizes, plain, step, records))
        if self.attempts_left:
            self._check_loss(LossCheck(step, records), plan)
        # The patients' own losses say nothing of their batch's, so the module's own pass has to log that.
        return replace(plan, loss_logs=None) if self._ties_records else plan

    def _vectorizes(self, plain: Plan, step: RecordStep, records: Records) -> bool:
        """Checked when it is first needed, which in most runs is never."""
        if plain not in self._vmap_agrees:
            routes = RouteCheck(step, records)
            self._vmap_agrees[plain] = routes.tried(lambda: routes.vmap_agrees(plain), otherwise=False)
        return self._vmap_agrees[plain]

    def _check_loss(self, check: LossCheck, plan: Plan) -> None:
        try:
            is_settled = check.loss_is_a_sum(plan, self.key)
        except TiedLossError:
            if not (is_settled := check.splits_by_patient()):
                raise
            self._ties_records = True
            log.warning("%s: the loss ties a batch's records together, so it is taken over each patient's.", self.key)
        self.attempts_left = 0 if is_settled else self.attempts_left - 1
        if not is_settled and not self.attempts_left:
            log.warning("%s found no records to check on that the loss has one term a record.", self.key)
