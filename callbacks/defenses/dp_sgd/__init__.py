"""DP-SGD: the callback, and the ways to each record's gradient."""

from fl_lightning._moved import moved_names

__getattr__ = moved_names(__name__)
