"""Decides which launches become one, and builds the kernel that runs them."""
