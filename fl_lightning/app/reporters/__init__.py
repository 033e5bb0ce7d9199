"""Where a run is written while it trains: its folder, the terminal and W&B."""
