"""Trap weights: the callback, and the weights that it sends."""
