"""Which plans a model has: when another is compiled, for which sizes, and where it is kept."""
