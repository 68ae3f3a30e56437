"""Tensors that a kernel reads and writes at logical coordinates, wherever their elements come from."""
