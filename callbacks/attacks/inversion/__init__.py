"""Gradient inversion: the callback and its optimization."""
