"""Samples, the structure of batches, loaders, and how cohorts and batches are drawn."""
