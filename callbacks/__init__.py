"""The shipped defences and attacks. They work under `Federation` and under a stock Lightning `Trainer`."""

from fl_lightning.callbacks.attacks.canary import CanaryAudit
from fl_lightning.callbacks.attacks.eavesdropper import Eavesdropper
from fl_lightning.callbacks.attacks.imprint.attack import ImprintAttack
from fl_lightning.callbacks.attacks.inversion.attack import GradientInversion
from fl_lightning.callbacks.attacks.membership import MembershipInference
from fl_lightning.callbacks.defenses.adaptive_rdp import AdaptiveRDP
from fl_lightning.callbacks.defenses.client_dp import ClientDP
from fl_lightning.callbacks.defenses.dp_sgd.callback import DPSGD
from fl_lightning.callbacks.defenses.quantization import DynamicQuantization
from fl_lightning.callbacks.defenses.secure_aggregation import SecureAggregation
from fl_lightning.callbacks.defenses.shuffle import Shuffle
from fl_lightning.callbacks.defenses.staircase import StaircaseResponse
from fl_lightning.engine.api.callback import FederatedCallback
from fl_lightning.engine.bridge.trainer_bridge import TrainerBridge

__all__ = [
    "DPSGD",
    "AdaptiveRDP",
    "CanaryAudit",
    "ClientDP",
    "DynamicQuantization",
    "Eavesdropper",
    "FederatedCallback",
    "GradientInversion",
    "ImprintAttack",
    "MembershipInference",
    "SecureAggregation",
    "Shuffle",
    "StaircaseResponse",
    "TrainerBridge",
]
