"""A run's model as it is handed on: what is stored beside its weights, `load_model`, and the `predict` command."""
