"""All that a callback sees: its base class and contract, the views, the messages and the results."""
