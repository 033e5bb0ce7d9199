"""All that the fast engine offers to the rest."""

from fl_lightning.engine.accelerate.inference import ReplayedInference
from fl_lightning.engine.accelerate.kernels import noise
from fl_lightning.engine.accelerate.layer_clipping import LayerClippers
from fl_lightning.engine.accelerate.tracing.tape import Untraceable
from fl_lightning.engine.accelerate.training.proof import stacked_trainer

__all__ = ["LayerClippers", "ReplayedInference", "Untraceable", "noise", "stacked_trainer"]
