"""Callbacks that play an adversary, and score what it got."""

from fl_lightning.callbacks.attacks.analytic.attack import AnalyticInversion
from fl_lightning.callbacks.attacks.canary import CanaryAudit
from fl_lightning.callbacks.attacks.eavesdropper import Eavesdropper
from fl_lightning.callbacks.attacks.imprint.attack import ImprintAttack
from fl_lightning.callbacks.attacks.inversion.attack import GradientInversion
from fl_lightning.callbacks.attacks.membership.attack import MembershipInference
from fl_lightning.callbacks.attacks.traps.attack import TrapWeights

__all__ = [
    "AnalyticInversion",
    "CanaryAudit",
    "Eavesdropper",
    "GradientInversion",
    "ImprintAttack",
    "MembershipInference",
    "TrapWeights",
]
