"""Runs and inspects a user's module outside a Trainer."""

from fl_lightning.engine.evaluation import Evaluator as Evaluator
from fl_lightning.engine.lightning_classes import has_own as has_own
from fl_lightning.engine.module.copying import copy_of as copy_of
from fl_lightning.engine.module.first_layer import LayerInput as LayerInput
from fl_lightning.engine.module.guard import ModuleGuard as ModuleGuard
from fl_lightning.engine.module.stand_in import (
    StandInTrainer as StandInTrainer,
    call_step as call_step,
    has_transfer_hooks as has_transfer_hooks,
    ignores_batch as ignores_batch,
    loss_of as loss_of,
    transferred as transferred,
)
from fl_lightning.engine.outputs import (
    logits_of as logits_of,
)
from fl_lightning.engine.site.preparation import preview_optimizer as preview_optimizer
