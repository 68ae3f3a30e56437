"""Sizes that are known only at run time, and formulas of them."""
