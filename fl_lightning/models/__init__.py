"""Networks, and the default client LightningModule."""

from fl_lightning.models.classifier import Classifier
from fl_lightning.models.networks import NETWORKS, build_network

__all__ = ["NETWORKS", "Classifier", "build_network"]
