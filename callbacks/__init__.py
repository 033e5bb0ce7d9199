"""The shipped defences and attacks. They work under `Federation` and under a stock Lightning `Trainer`."""

from fl_lightning.callbacks.attacks.eavesdropper import Eavesdropper
from fl_lightning.callbacks.defenses.quantization import DynamicQuantization
from fl_lightning.engine.callback import FederatedCallback

__all__ = ["DynamicQuantization", "Eavesdropper", "FederatedCallback"]
