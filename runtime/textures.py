"""Copies tensors between RGBA images, buffers and the host, for callers who bind their own images."""

from texelc.runtime.opencl.images import (
    copy,
    corner,
    create,
    create_over,
    image_format,
    pack,
    read,
    texel_type,
    unpack,
    write,
)

__all__ = ["copy", "corner", "create", "create_over", "image_format", "pack", "read", "texel_type", "unpack", "write"]
