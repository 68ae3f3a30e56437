"""Rewrites the tensor ops into those that have fast schedules."""
