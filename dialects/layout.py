"""Where each element of a tensor lies in memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import TypeVar

from texelc.dialects.types import Shape
from texelc.runtime.format.layouts import dense_strides
from texelc.runtime.sizes.dim import is_long, lower, upper

SPACES = ("buffer", "texture", "texture:weight")
TEXEL = 4
WEAVE = 4, 4, 2
WINOGRAD = (1, 0, 0), (0.5, 0.5, 0.5), (-0.5, 0.5, -0.5), (0, 0, 1)

T = TypeVar("T")


@dataclass(frozen=True)
class Layout:
    """A memory space and an arrangement in it. The default is a dense row-major buffer.

    The logical axes are stored in `order`, slowest first. If `block` is over 1, `axis` is padded to a multiple of it
    and split, and the inner part goes last. For an NCHW tensor:

        Layout(order=(0, 2, 3, 1))                     NHWC
        Layout("texture", axis=1, block=4, width=W)    [N, C/4, H, W, 4], in an image of height N·C/4·H
    """

    space: str = "buffer"
    order: tuple[int, ...] = ()
    axis: int = 0
    block: int = 1
    width: int = 0
    """In a texture, the stored elements fill rows of this many texels."""
    strides: tuple[int, ...] = ()
    """In a larger buffer, the distance in elements along each logical axis. Replaces `order` and `block`."""
    offset: int = 0
    ring_axis: int = 0
    ring: int = 0
    """If not 0, only this many indices of `ring_axis` are stored, and index `i` lies at `i % ring`."""
    run_axis: int = 0
    run: int = 1
    """If over 1, `run_axis` is padded and split too, and its inner part goes after the block's. The codes of a
    quantised weight lie so: each run fills whole 32-bit words."""
    texel: int = TEXEL
    """In a texture, so many elements fill a texel. It holds four floats, or four words of codes."""
    winograd: bool = False
    """The last two axes are a 3×3 filter, which is stored as 4×4: each axis as `WINOGRAD` times it."""
    woven_axis: int = -1
    """If not negative, this axis is padded to blocks of 32, which are four by four pairs that lie transposed. The
    columns of a weight lie so for NVIDIA's matrix units, whose work-items then end with eight neighbours each."""

    @property
    def is_texture(self) -> bool:
        return self.space != "buffer"

    @property
    def splits(self) -> list[tuple[int, int]]:
        """Lists the axes that are split, each with the size of its inner part, the slowest first."""
        return [(axis, inner) for axis, inner in ((self.axis, self.block), (self.run_axis, self.run)) if inner > 1]

    def renamed(self, axes: Sequence[int]) -> "Layout":
        """Returns the same arrangement of a constant for its transpose, in which axis `i` is called `axes[i]`."""
        axis, run_axis = axes[self.axis] if self.block > 1 else 0, axes[self.run_axis] if self.run > 1 else 0
        woven_axis = axes[self.woven_axis] if self.woven_axis >= 0 else -1
        return replace(self, order=tuple(self.permute(axes)), axis=axis, run_axis=run_axis, woven_axis=woven_axis)

    def permute(self, items: Sequence[T]) -> list[T]:
        """Items that go with the logical axes, in stored order."""
        return [items[axis] for axis in self.order] if self.order else list(items)

    def fastest_axis(self, shape: Shape) -> int | None:
        """The logical axis along which neighbours in memory lie. None if the tensor has one element."""
        if self.run > 1:
            return self.run_axis
        if self.block > 1:
            return self.axis
        return next((axis for axis in reversed(self.axes(shape)) if is_long(shape[axis])), None)

    def axes(self, shape: Shape) -> list[int]:
        """The logical axes, slowest first."""
        axes = range(len(shape))
        return sorted(axes, key=lambda axis: -upper(self.strides[axis])) if self.strides else self.permute(axes)

    def padded_shape(self, shape: Shape) -> list[int]:
        """Returns how far each logical axis reaches in memory."""
        sizes = [*shape[:-2], 4, 4] if self.winograd else list(shape)
        for axis, multiple in (*self.splits, *[(self.woven_axis, prod(WEAVE))] * (self.woven_axis >= 0)):
            sizes[axis] += -shape[axis] % multiple
        return sizes

    def stored_shape(self, shape: Shape) -> Shape:
        sizes = [*shape[:-2], 4, 4] if self.winograd else list(shape)
        if self.woven_axis >= 0:
            sizes[self.woven_axis] = self.padded_shape(shape)[self.woven_axis]
        if self.ring:
            sizes[self.ring_axis] = self.ring
        for axis, inner in self.splits:
            sizes[axis] = -(-sizes[axis] // inner)
        return (*self.permute(sizes), *(inner for _, inner in self.splits))

    def distances(self, shape: Shape) -> Shape:
        """Returns the elements from one index, or block, of each logical axis to the next."""
        stored, axes = dense_strides(self.stored_shape(shape)), self.axes(shape)
        return self.strides or tuple(stored[axes.index(axis)] for axis in range(len(shape)))

    def elements(self, shape: Shape) -> int:
        """How many elements the storage spans, padding included."""
        if self.strides and all(shape):
            return self.offset + 1 + sum((n - 1) * s for n, s in zip(shape, self.strides, strict=True))
        return prod(self.stored_shape(shape))

    def image_size(self, shape: Shape) -> tuple[int, int]:
        """The width and height of a texture, in texels."""
        return self.width, -(-self.elements(shape) // (self.texel * self.width))

    def complaint(self, shape: Shape) -> str | None:
        """Why this cannot be the layout of a tensor of `shape`."""
        axes = list(range(len(shape)))
        if self.space not in SPACES:
            return f"the unknown space {self.space!r}"
        if self.order and sorted(self.order) != axes:
            return f"an order {list(self.order)} that is no permutation of its {len(shape)} axes"
        if self.block < 1 or (self.block > 1 and self.axis not in axes):
            return "a block that lies on none of its axes"
        if self.run < 1 or (self.run > 1 and (self.run_axis not in axes or self.strides)):
            return "a run that lies on none of its axes"
        if self.ring < 0 or (self.ring and self.ring_axis not in axes):
            return "a ring that lies on none of its axes"
        if self.strides and (len(self.strides) != len(shape) or self.block > 1 or self.ring):
            return "strides that do not give one distance for each plain axis"
        if self.winograd and (tuple(shape[-2:]) != (3, 3) or self.strides):
            return "a Winograd transform, which only a packed 3×3 filter can have"
        if self.woven_axis >= 0 and (self.woven_axis not in axes or self.woven_axis in dict(self.splits)):
            return "a weave that lies on none of its whole axes"
        if self.is_texture and (self.block * self.run % self.texel or lower(self.width) < 1):
            return "a texture that lacks a width or whole texels"
        return None
