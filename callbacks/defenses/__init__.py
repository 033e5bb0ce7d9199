"""Callbacks that protect the clients."""

from fl_lightning.callbacks.defenses.adaptive_rdp import AdaptiveRDP
from fl_lightning.callbacks.defenses.client_dp import ClientDP
from fl_lightning.callbacks.defenses.dp_sgd.callback import DPSGD
from fl_lightning.callbacks.defenses.quantization import DynamicQuantization
from fl_lightning.callbacks.defenses.secure_aggregation import SecureAggregation
from fl_lightning.callbacks.defenses.shuffle import Shuffle
from fl_lightning.callbacks.defenses.sparsification import Sparsification
from fl_lightning.callbacks.defenses.staircase import StaircaseResponse

__all__ = [
    "DPSGD",
    "AdaptiveRDP",
    "ClientDP",
    "DynamicQuantization",
    "SecureAggregation",
    "Shuffle",
    "Sparsification",
    "StaircaseResponse",
]
