"""Callbacks that change training and claim no protection."""

from fl_lightning.callbacks.algorithms.fedprox import FedProx

__all__ = ["FedProx"]
