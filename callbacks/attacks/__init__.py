"""Callbacks that play an adversary, and score what it got."""

from fl_lightning.callbacks.attacks.canary import CanaryAudit
from fl_lightning.callbacks.attacks.eavesdropper import Eavesdropper
from fl_lightning.callbacks.attacks.imprint.attack import ImprintAttack
from fl_lightning.callbacks.attacks.inversion.attack import GradientInversion
from fl_lightning.callbacks.attacks.membership import MembershipInference

__all__ = ["CanaryAudit", "Eavesdropper", "GradientInversion", "ImprintAttack", "MembershipInference"]
