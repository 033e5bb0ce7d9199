"""The shipped defences, attacks and algorithms. They work under `Federation` and under a stock Lightning `Trainer`."""

from fl_lightning import FederatedCallback as FederatedCallback, TrainerBridge as TrainerBridge
from fl_lightning.callbacks import algorithms, attacks, defenses
from fl_lightning.callbacks.algorithms import *  # noqa: F403
from fl_lightning.callbacks.attacks import *  # noqa: F403
from fl_lightning.callbacks.defenses import *  # noqa: F403

__all__ = ["FederatedCallback", "TrainerBridge"]
__all__ += defenses.__all__
__all__ += attacks.__all__
__all__ += algorithms.__all__
