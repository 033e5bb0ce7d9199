"""Samples, the structure of batches, loaders, and how cohorts and batches are drawn."""

from fl_lightning._moved import moved_names

__getattr__ = moved_names(__name__)
