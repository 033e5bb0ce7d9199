"""Analytic inversion: inputs, class counts and tokens, read off an update without optimizing any input."""
