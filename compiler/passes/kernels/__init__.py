"""Builds the kernels and their launches."""
