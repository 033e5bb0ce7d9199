"""The shipped experiments. `--config NAME` finds them by name."""
