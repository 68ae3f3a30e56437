"""Copies tensors between RGBA images, buffers and the host, for callers who bind their own images."""

from texelc.runtime.opencl.images import copy, read, write

__all__ = ["copy", "read", "write"]
