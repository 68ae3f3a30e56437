"""Where the elements of an input or output lie in the caller's memory."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from texelc.runtime.common.errors import InputError
from texelc.runtime.format.plan import ImageSpec, Port, PortLayout, Strided, Texture
from texelc.runtime.format.schema import stored_as
from texelc.runtime.sizes.dim import Dim, is_long, upper

FLOAT_TYPES = ("float32", "float16")
TEXEL_TYPES = (*FLOAT_TYPES, "uint8")
NARROW_TYPES = {"bfloat16": "uint16"} | dict.fromkeys(("int4", "uint4", "int2", "uint2"), "uint8")
"""Numpy has these types once `ml_dtypes` is imported. A port holds the bits of each element in the second type."""
MAX_ELEMENTS = 2**31 - 1
"""Elements of one tensor: kernels index with 32 bits."""

Shape = tuple[int, ...]


@stored_as("padded")
@dataclass(frozen=True)
class Padded:
    """Padding in elements on the two fastest axes, as the Arm Compute Library describes it.

    In NCHW order `left` and `right` pad W, and `top` and `bottom` pad H. In NHWC order they pad C and W.
    """

    top: int = 0
    right: int = 0
    bottom: int = 0
    left: int = 0
    order: Literal["NCHW", "NHWC"] = "NCHW"
    offset: int = 0
    """Bytes before the padding starts."""

    def __post_init__(self) -> None:
        if self.order not in ("NCHW", "NHWC"):
            raise InputError(f'the order of a padded tensor is "NCHW" or "NHWC", not {self.order!r}')
        if not all(map(is_count, (self.top, self.right, self.bottom, self.left, self.offset))):
            raise InputError(f"padding and offset must be integers of at least 0: {self}")

    def strided(self, shape: Shape, dtype: np.typing.DTypeLike) -> Strided:
        """The byte strides of a tensor of this ONNX shape, and the offset of its first element."""
        axes, stored = self._stored(shape)
        steps = dense_strides(stored, np.dtype(dtype).itemsize)
        strides = tuple(steps[len(stored) - len(axes) + axes.index(axis)] for axis in range(len(shape)))
        return Strided(strides, self.offset + self.top * steps[-2] + self.left * steps[-1])

    def nbytes(self, shape: Shape, dtype: np.typing.DTypeLike) -> int:
        """The size of a buffer that holds such a tensor and its padding."""
        return self.offset + math.prod(self._stored(shape)[1]) * np.dtype(dtype).itemsize

    def _stored(self, shape: Shape) -> tuple[list[int], Shape]:
        """The ONNX axes from slowest to fastest, and the padded shape, which has at least two axes."""
        axes = list(range(len(shape)))
        if self.order == "NHWC" and len(shape) > 2:
            axes.append(axes.pop(1))
        *outer, rows, columns = [1] * (2 - len(shape)) + [shape[axis] for axis in axes]
        return axes, (*outer, self.top + rows + self.bottom, self.left + columns + self.right)


Layout = Strided | Padded | Texture


def is_count(value: object) -> bool:
    return isinstance(value, int | np.integer | Dim) and not isinstance(value, bool) and bool(value >= 0)


def _plain(size: int) -> int:
    return size if isinstance(size, Dim) else int(size)


def dense_strides(shape: Shape, itemsize: int = 1) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))


def resolve(layout: Layout | None, name: str, shape: Shape, dtype: str) -> PortLayout | None:
    """Checks a layout and gives it the one form that plans use, in which a dense buffer is None."""
    if layout is None:
        return None
    if isinstance(layout, Texture):
        if layout.dtype not in TEXEL_TYPES or dtype not in FLOAT_TYPES:
            raise InputError(
                f'"{name}" is {dtype} in a texture of {layout.dtype}: a tensor in a texture must be float32 or '
                "float16, and the texture one of those or uint8"
            )
        return layout if math.prod(shape) else None
    if isinstance(layout, Padded):
        layout = layout.strided(shape, dtype)
    if not isinstance(layout, Strided):
        raise InputError(f'the layout of "{name}" must be a Strided, Padded or Texture, not {layout!r}')
    itemsize = np.dtype(dtype).itemsize
    if not isinstance(layout.strides, tuple | list) or len(layout.strides) != len(shape):
        raise InputError(f'"{name}" has {len(shape)} axes, but its strides are {layout.strides}')
    if not math.prod(shape):
        return None
    dense = dense_strides(shape, itemsize)
    # An axis of one element is never stepped along.
    strides = [given if upper(size) > 1 else own for size, given, own in zip(shape, layout.strides, dense, strict=True)]
    if not all(map(is_count, (*strides, layout.offset))):
        raise InputError(f'the strides and offset of "{name}" must be integers of at least 0: {layout}')
    if any(step % itemsize for step in (*strides, layout.offset)):
        raise InputError(
            f'"{name}" is misaligned: its offset and strides must be multiples of {itemsize} bytes: {layout}'
        )
    resolved = Strided(tuple(map(_plain, strides)), _plain(layout.offset))
    return None if resolved == Strided(dense) else resolved


def overlaps_itself(port: Port) -> bool:
    """Whether two elements may share an address, as they do in a broadcast input."""
    if not isinstance(port.layout, Strided):
        return False
    reach = np.dtype(port.dtype).itemsize
    for stride, size in sorted(zip(port.layout.strides, port.shape, strict=True)):
        if is_long(size) and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def byte_range(port: Port) -> tuple[int, int]:
    """The first byte of its buffer that a port uses, and the byte after its last."""
    itemsize, count = np.dtype(port.dtype).itemsize, math.prod(port.shape)
    if not isinstance(port.layout, Strided) or not count:
        return 0, count * itemsize
    last = sum(stride * (size - 1) for stride, size in zip(port.layout.strides, port.shape, strict=True))
    return port.layout.offset, port.layout.offset + last + itemsize


def texel_axis(shape: Shape) -> int:
    """Returns the axis along which each texel of a caller's image holds four neighbours."""
    return 1 if len(shape) == 4 else len(shape) - 1


def image_for(shape: Shape, dtype: str) -> ImageSpec:
    """Returns the smallest image that holds a tensor in the layout `Texture(dtype)`."""
    texels = list(shape or (1,))
    texels[texel_axis(shape)] = -(-texels[texel_axis(shape)] // 4)
    return ImageSpec(texels[-1], math.prod(texels[:-1]), dtype)


def image_bytes(image: ImageSpec) -> int:
    return image.width * image.height * texel_bytes(image.dtype)


def texel_bytes(dtype: str) -> int:
    return 4 * np.dtype(dtype).itemsize


def describe_layout(layout: PortLayout | None) -> str:
    if isinstance(layout, Strided):
        return f"strides {layout.strides} at offset {layout.offset}"
    return "dense" if layout is None else f"a {layout.dtype} texture"
