"""Orders the dispatches, and chooses how each runs."""
