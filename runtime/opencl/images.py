"""Creates RGBA images, and copies tensors between them, buffers and the host.

A tensor lies in the top left corner of its image, in the layout that `Texture` describes. No copy touches
the rest of the image. In a buffer, texels lie row after row without gaps.
"""

from collections.abc import Sequence

import numpy as np
import pyopencl as cl

from texelc.runtime.common.errors import InputError
from texelc.runtime.format.layouts import Shape, image_bytes, image_for
from texelc.runtime.format.plan import ImageSpec

_CHANNEL_TYPES = {
    "float32": cl.channel_type.FLOAT,
    "float16": cl.channel_type.HALF_FLOAT,
    "uint8": cl.channel_type.UNORM_INT8,
}
_WHITE = 255


def image_format(dtype: str) -> cl.ImageFormat:
    """An image of "uint32" holds the codes of a quantised weight."""
    channel_type = cl.channel_type.UNSIGNED_INT32 if dtype == "uint32" else _CHANNEL_TYPES[dtype]
    return cl.ImageFormat(cl.channel_order.RGBA, channel_type)


def create(context: cl.Context, spec: ImageSpec, constant: np.ndarray | None = None) -> cl.Image:
    """A new image, which is read-only if it holds `constant` data."""
    flags = cl.mem_flags
    access = flags.READ_WRITE if constant is None else flags.READ_ONLY | flags.COPY_HOST_PTR
    return cl.create_image(context, access, image_format(spec.dtype), shape=(spec.width, spec.height), hostbuf=constant)


def create_over(buffer: cl.Buffer, spec: ImageSpec, pitch: int) -> cl.Image:
    """An image that shares the memory of a buffer. It needs `cl_khr_image2d_from_buffer`."""
    descriptor = cl.ImageDescriptor()
    descriptor.image_type = cl.mem_object_type.IMAGE2D
    descriptor.shape = (spec.width, spec.height)
    descriptor.pitches = (pitch, 0)
    descriptor.buffer = buffer
    return cl.Image(buffer.context, cl.mem_flags.READ_WRITE, image_format(spec.dtype), desc=descriptor)


def texel_type(image: cl.Image, what: str = "the image") -> str:
    if image.type == cl.mem_object_type.IMAGE2D and image.format.channel_order == cl.channel_order.RGBA:
        for dtype, channel_type in _CHANNEL_TYPES.items():
            if image.format.channel_data_type == channel_type:
                return dtype
    raise InputError(f"{what} must be a 2D RGBA image of FLOAT, HALF_FLOAT or UNORM_INT8, not {image.format}")


def corner(image: cl.Image, shape: Shape, what: str = "the image") -> ImageSpec:
    """The part of an image that a tensor occupies."""
    spec = image_for(shape, texel_type(image, what))
    if spec.width > image.width or spec.height > image.height:
        raise InputError(
            f"{what} is too small: it has {image.width}×{image.height} texels, "
            f"and a tensor of shape {shape} needs {spec.width}×{spec.height}"
        )
    return spec


def pack(tensor: np.ndarray, dtype: str) -> np.ndarray:
    """The texels of a tensor as `[height, width, 4]`. Lanes past the last channel are zero."""
    spec = image_for(tensor.shape, dtype)
    tensor = np.rint(np.nan_to_num(tensor).clip(0, 1) * np.float32(_WHITE)) if dtype == "uint8" else tensor
    texels = np.zeros((spec.height, spec.width, 4), dtype)
    if tensor.ndim == 4:
        batch, _, height, width = tensor.shape
        blocks = texels.reshape(batch, -1, height, width, 4)
        for lane in range(4):
            planes = tensor[:, lane::4]
            blocks[:, : planes.shape[1], :, :, lane] = planes
    else:
        rows = tensor.reshape(spec.height, -1)
        texels.reshape(spec.height, -1)[:, : rows.shape[1]] = rows
    return texels


def unpack(texels: np.ndarray, shape: Shape) -> np.ndarray:
    """The inverse of `pack`."""
    texels = texels / np.float32(_WHITE) if texels.dtype == np.uint8 else texels
    if len(shape) == 4:
        batch, channels, height, width = shape
        planes = texels.reshape(batch, -1, height, width, 4).transpose(0, 1, 4, 2, 3)
        return planes.reshape(batch, -1, height, width)[:, :channels].copy()
    return texels.reshape(len(texels), -1)[:, : shape[-1] if shape else 1].reshape(shape).copy()


def write(queue: cl.CommandQueue, image: cl.Image, tensor: np.ndarray) -> None:
    """Host to texture. Returns when the copy is complete."""
    spec = corner(image, tensor.shape)
    if tensor.size:
        texels = pack(tensor, spec.dtype)
        cl.enqueue_copy(queue, image, texels, origin=(0, 0), region=(spec.width, spec.height))


def read(queue: cl.CommandQueue, image: cl.Image, shape: Shape) -> np.ndarray:
    """Texture to host."""
    spec = corner(image, shape)
    if not image_bytes(spec):
        return np.empty(shape, "float32" if spec.dtype == "uint8" else spec.dtype)
    texels = np.empty((spec.height, spec.width, 4), spec.dtype)
    cl.enqueue_copy(queue, texels, image, origin=(0, 0), region=(spec.width, spec.height))
    return unpack(texels, shape)


def copy(
    queue: cl.CommandQueue,
    to: cl.Image | cl.Buffer,
    source: cl.Image | cl.Buffer,
    shape: Shape,
    wait_for: Sequence[cl.Event] | None = None,
) -> cl.Event:
    """Texture to texture, texture to buffer or buffer to texture, on the device."""
    specs = {corner(memory, shape) for memory in (to, source) if isinstance(memory, cl.Image)}
    if len(specs) != 1:
        raise InputError("a texture copy needs an image and a buffer, or two images of one channel type")
    spec = specs.pop()
    region = (spec.width, spec.height)
    if not image_bytes(spec):
        return cl.enqueue_marker(queue, wait_for=wait_for)
    if isinstance(to, cl.Image) and isinstance(source, cl.Image):
        return cl.enqueue_copy(
            queue, to, source, src_origin=(0, 0), dest_origin=(0, 0), region=region, wait_for=wait_for
        )
    size = (source if isinstance(to, cl.Image) else to).size
    if size < image_bytes(spec):
        raise InputError(f"the buffer is too small: it has {size} bytes, and needs {image_bytes(spec)}")
    return cl.enqueue_copy(queue, to, source, offset=0, origin=(0, 0), region=region, wait_for=wait_for)
