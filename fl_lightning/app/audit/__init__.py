"""The audit: each defence against each attack."""
