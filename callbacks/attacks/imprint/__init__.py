"""The imprint attack: the callback, its settings and the injected layers."""

from fl_lightning._moved import moved_names

__getattr__ = moved_names(__name__)
