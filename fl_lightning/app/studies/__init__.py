"""Commands that run many trials: sweeps and reproductions."""
