"""Rewrites a model for one state into a model for a batch of states, each of its own length."""
