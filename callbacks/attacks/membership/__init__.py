"""Membership inference: was this example, or this patient, among the training data?"""

from fl_lightning.callbacks.attacks.membership.attack import FEWEST, MembershipInference
from fl_lightning.callbacks.attacks.membership.final_model import (
    REFERENCE_BATCH,
    REFERENCE_MODELS,
    REFERENCE_STEPS,
    confidence,
)
from fl_lightning.callbacks.attacks.membership.rates import rate_attack

__all__ = [
    "FEWEST",
    "REFERENCE_BATCH",
    "REFERENCE_MODELS",
    "REFERENCE_STEPS",
    "MembershipInference",
    "confidence",
    "rate_attack",
]
