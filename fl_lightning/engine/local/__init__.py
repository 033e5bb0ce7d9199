"""A client's local training, and the stand-in trainer that its module sees."""
