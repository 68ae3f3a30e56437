"""Looks inside a plan, for `texelc compare` and `texelc report`."""
