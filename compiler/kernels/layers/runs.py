"""The sizes of a run of layers, which are all that its cost and its configs depend on.

A run is up to three layers, and at least two: a product that makes the inner channels, a window that keeps them apart,
and a pointwise product that sums over them. So a kernel can take the inner channels a chunk at a time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from math import prod
from typing import NamedTuple

from texelc.compiler.ir import ops
from texelc.compiler.ir.geometry import Geometry, is_depthwise
from texelc.dialects import nn
from texelc.dialects.bindings import ir
from texelc.dialects.types import Shape, shape_of
from texelc.dialects.typical import estimating
from texelc.runtime.sizes.dim import is_open


class Axis(NamedTuple):
    """An axis of pixels. Index `i` of the run's result reads `extent` indices from `i·step + start`, of `source`."""

    size: int
    source: int
    step: int = 1
    start: int = 0
    extent: int = 1
    is_open: bool = False
    """Its size is known only at run time. So a ragged last tile cannot move back, and reaches beyond the tensor."""

    def needed(self, tile: int) -> int:
        """Returns how many indices of the window's input a tile reads, with its halo."""
        return (tile - 1) * self.step + self.extent

    def _lows(self, tile: int, is_anywhere: bool) -> list[int]:
        """Lists where each tile starts to read. A ragged last one moves back, and that of a stripe may lie anywhere."""
        firsts = range(0, self.size, 1 if is_anywhere else tile)
        return [min(first, self.size - tile) * self.step + self.start for first in firsts]

    @lru_cache(maxsize=1024)  # noqa: B019
    def computed(self, tile: int, is_anywhere: bool) -> int:
        """Returns how many of the needed indices lie inside the tensor, at most."""
        if self.is_open:
            return self.needed(tile)
        lows = self._lows(tile, is_anywhere)
        return max(1, *(min(self.source, low + self.needed(tile)) - max(0, low) for low in lows))

    @lru_cache(maxsize=1024)  # noqa: B019
    def margins(self, tile: int, is_anywhere: bool) -> tuple[int, int]:
        """Returns how far the computed indices may lie before and after the needed ones, since they keep inside."""
        if self.is_open:
            return 0, max(0, -self.start)
        count = self.computed(tile, is_anywhere)
        shifts = [max(0, min(low, self.source - count)) - low for low in self._lows(tile, is_anywhere)]
        return max(0, -min(shifts)), max(0, max(shifts) + count - self.needed(tile))


def is_window(op: ir.OpView) -> bool:
    return isinstance(op, nn.PoolOp) or (isinstance(op, nn.ConvOp) and is_depthwise(op))


def channel_axis(op: ir.OpView) -> int:
    return (ops.traits_of(op).channel_axis or 0) % len(shape_of(op.result))


def _axes(op: ir.OpView, window: ir.OpView | None) -> tuple[Axis, ...]:
    """Returns the axes of pixels of an op's result, as they lie over the input of `window`."""
    axes = [Axis(size, size) for size in shape_of(op.result)]
    if window is not None and not isinstance(window, nn.MatmulOp):
        sources = enumerate(zip(shape_of(op.result)[2:], shape_of(window.input)[2:], strict=True))
        axes[2:] = [Axis(*sizes, *Geometry.of(window).reach(axis)) for axis, sizes in sources]
    with estimating(False):
        formulas = zip(
            shape_of(op.result),
            shape_of(window.input if isinstance(window, nn.ConvOp | nn.PoolOp) else op.result),
            strict=True,
        )
        axes = [axis._replace(is_open=is_open(*own)) for axis, own in zip(axes, formulas, strict=True)]
    del axes[channel_axis(op)]
    return tuple(axes)


def is_pointwise(op: ir.OpView) -> bool:
    if isinstance(op, nn.MatmulOp):
        return True
    window = Geometry.of(op)
    keeps_pixels = shape_of(op.input)[2:] == shape_of(op.result)[2:]
    return keeps_pixels and all(window.reach(axis) == (1, 0, 1) for axis in range(len(window.kernel)))


def obstacle(anchors: Sequence[ir.OpView]) -> str | None:
    """Returns why some anchors, each of which feeds the next, are no run."""
    roles = "".join("w" if is_window(op) else "p" for op in anchors)
    if roles not in ("pw", "wp", "pp", "pwp") or len({isinstance(op, nn.MatmulOp) for op in anchors}) > 1:
        return "a kernel takes a product, a window and a pointwise product, or two of them"
    for op in anchors:
        if isinstance(op, nn.MatmulOp) and len(shape_of(op.rhs)) > 2:
            return "a product's weight has batches"
        if isinstance(op, nn.ConvOp) and shape_of(op.weight)[1 if is_depthwise(op) else 0] > 1:
            return "a convolution has groups of several channels"
    if any(is_open(shape_of(each)[channel_axis(op)]) for op in anchors for each in (op.operands[0], op.result)):
        return "the number of its channels is open"
    return None if roles[-1] == "w" or is_pointwise(anchors[-1]) else "the last product is not pointwise"


@dataclass(frozen=True)
class Run:
    """A layer that the run lacks has a size of 0."""

    axes: tuple[Axis, ...]
    """These are all axes of the result but that of the channels."""
    first_axes: tuple[Axis, ...]
    inputs: int
    """The first product has those axes, and takes so many channels."""
    terms: int
    channels: int
    taps: int
    outputs: int
    per_term: int = 1
    """A product takes so many channels at once: four if they are bytes."""
    stripe: tuple[int, int] | None = None
    """This is one of the `axes`, and how much of it a launch computes."""

    @staticmethod
    def of(anchors: Sequence[ir.OpView]) -> "Run":
        first, last, along = anchors[0], anchors[-1], channel_axis(anchors[0])
        window = next(filter(is_window, anchors), None)
        terms = None if is_window(first) else ops.traits_of(first).terms
        return Run(
            _axes(last, window),
            _axes(first, first),
            shape_of(first.operands[0])[along] if terms else 0,
            terms(first) if terms else 0,
            shape_of(first.result)[along],
            prod(Geometry.of(window).kernel) if window else 0,
            0 if is_window(last) else shape_of(last.result)[along],
            4 if any(nn.BYTES in op.attributes for op in anchors) else 1,
        )

    @cached_property
    def covered(self) -> Shape:
        """Gives how much of each axis one launch computes."""
        return tuple(self.stripe[1] if self.stripe and self.stripe[0] == n else a.size for n, a in enumerate(self.axes))

    @cached_property
    def tiled(self) -> tuple[int, int]:
        """Gives the two axes along which a tile has a height and a width. A height that it lacks is -1."""
        longer = [number for number, axis in enumerate(self.axes) if axis.is_open or axis.size > 1] or [
            len(self.axes) - 1
        ]
        spatial = [number for number in longer if number] if self.taps else longer
        height, width = (-1, *(spatial or [len(self.axes) - 1]))[-2:]
        return height, width

    def tile(self, height: int, width: int) -> Shape:
        sizes = [1] * len(self.axes)
        if self.tiled[0] >= 0:
            sizes[self.tiled[0]] = height
        sizes[self.tiled[1]] = width
        return tuple(sizes)

    def _is_striped(self, axis: int) -> bool:
        return self.stripe is not None and self.stripe[0] == axis

    def computed(self, tile: Shape) -> Shape:
        """Returns the pixels that the first product computes for a tile."""
        return tuple(axis.computed(tile[number], self._is_striped(number)) for number, axis in enumerate(self.axes))

    def read(self, tile: Shape) -> Shape:
        """Returns the pixels of its input that the first product reads for a tile."""
        return tuple(axis.needed(size) for axis, size in zip(self.first_axes, self.computed(tile), strict=True))

    def margins(self, tile: Shape) -> tuple[int, int]:
        along = self.tiled[1]
        return self.axes[along].margins(tile[along], self._is_striped(along))

    @cached_property
    def needed(self) -> Callable[[Shape], Shape]:
        """Gives the pixels that hold the first product's result: a tile with its halo, and margins in its width."""
        return cache(self._needed)

    def _needed(self, tile: Shape) -> Shape:
        sizes = [axis.needed(size) for axis, size in zip(self.axes, tile, strict=True)]
        sizes[self.tiled[1]] += sum(self.margins(tile))
        return tuple(sizes)

    @property
    def inner_elements(self) -> list[int]:
        """Lists the sizes of the tensors that stay inside the kernel."""
        before, after = (prod(getattr(axis, name) for axis in self.axes) * self.channels for name in ("source", "size"))
        return [before] * bool(self.terms) + [after] * bool(self.taps and self.outputs)

    @property
    def weights(self) -> int:
        return self.channels * (self.terms + self.taps + self.outputs)
