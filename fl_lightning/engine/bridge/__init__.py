"""A stock Lightning Trainer as a federation of one client."""

from fl_lightning._moved import moved_names

__getattr__ = moved_names(__name__)
