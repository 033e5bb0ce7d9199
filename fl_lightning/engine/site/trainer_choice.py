"""Chooses between the sequential trainer and the fast engine's."""

import logging

from lightning.fabric.plugins import Precision

from fl_lightning.engine.acceleration import fast_engine
from fl_lightning.engine.api.layout import FlatModel
from fl_lightning.engine.api.setup import Setup
from fl_lightning.engine.data.federated import FederatedData
from fl_lightning.engine.round.composition import Composition
from fl_lightning.engine.site.sequential import LocalTrainer, SequentialTrainer
from fl_lightning.errors import UserError

log = logging.getLogger(__name__)


def choose_trainer(
    wanted: str, model: FlatModel, data: FederatedData, setup: Setup, callbacks: Composition, precision: Precision
) -> tuple[str, LocalTrainer]:
    """`auto` stacks whenever it can, and otherwise says why not. The rule never looks at a clock, so a run repeats."""
    guard, is_only_site = setup._evaluator.guard, setup.cohorts.clients == 1
    sequential = SequentialTrainer(model, setup.architecture, precision, guard, is_only_site=is_only_site)
    if wanted == "sequential":
        return "sequential", sequential
    reason = "the fast engine is not installed"
    if (engine := fast_engine()) is not None:
        try:
            return "stacked", engine.stacked_trainer(
                sequential, data.clients, setup, callbacks, insists=wanted == "stacked"
            )
        except engine.Untraceable as error:
            reason = str(error)
    if wanted == "stacked":
        raise UserError(f"federation.engine=stacked cannot be used: {reason}; use auto or sequential")
    name = type(setup.architecture).__name__
    log.info("The clients of %s train one at a time, which affects only the speed: %s.", name, reason)
    return "sequential", sequential
