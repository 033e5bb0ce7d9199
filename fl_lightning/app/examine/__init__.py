"""The `examine` command: attacks on the recorded updates of a federation that runs elsewhere."""
