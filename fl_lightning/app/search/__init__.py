"""Tunes a mechanism of differential privacy on validation data. `recommend` and the audit share it."""
