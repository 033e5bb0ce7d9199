"""The `recommend` command: from requirements to a recipe."""
