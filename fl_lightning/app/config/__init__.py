"""Config files, overrides and their schema."""
