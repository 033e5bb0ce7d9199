"""The audit: each defence against each attack."""

from fl_lightning._moved import moved_names

__getattr__ = moved_names(__name__)
