"""Builders of real architectures with seeded weights; `models` is the way in."""
