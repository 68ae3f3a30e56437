"""Views of device memory. They apply the layout, and never touch memory outside their tensor.

Each access is as wide as the address allows. Bounds that the coordinates' ranges prove cost nothing.
"""

import copy
import functools
from collections.abc import Callable

from texelc.compiler.builder.control import branch, holds, repeat, when
from texelc.compiler.builder.index import (
    Bounds,
    Coords,
    Index,
    Indexish,
    address,
    at_least_zero,
    flatten,
    lane,
    transposed_digits,
    within,
)
from texelc.compiler.builder.values import Val, as_address, as_val, constant, create, join, once, select
from texelc.compiler.kernels.views.arrays import Array
from texelc.compiler.kernels.views.status import Status
from texelc.compiler.kernels.views.view import View, lanes_of, split_bounds
from texelc.dialects import mem
from texelc.dialects.attributes import to_attribute
from texelc.dialects.bindings import ir
from texelc.dialects.layout import TEXEL, WEAVE
from texelc.dialects.types import dtype_of
from texelc.runtime.sizes.dim import is_open

CACHE_LINE = 64
UNROLLED_LANES = 4
"""A wider vector with a ragged edge moves in a loop over its lanes, to keep kernels short."""


def _at_lane(offset: Index, bounds: Bounds, which: Indexish) -> tuple[Index, list[Index]]:
    return offset.at_lane(which), at_least_zero(*(bound.at_lane(which) for bound in bounds))


def _all_lanes(bounds: Bounds) -> list[Index] | None:
    """Bounds that hold just when these hold in every lane, if there are such."""
    steps = [bound.lane_step for bound in bounds]
    if None in steps:
        return None
    ends = (bound.at_lane(bound.lanes - 1 if (step or 0) < 0 else 0) for bound, step in zip(bounds, steps, strict=True))
    return at_least_zero(*ends)


def prefetch(view: "Stored", offset: Index) -> None:
    """Asks a CPU to bring the cache line at an offset into a tensor's memory."""
    ir.Operation.create("ocl.prefetch", operands=[view.memory, as_address(offset).value])


def load_words(memory: ir.Value, dtype: str, first: Index, count: int, *, aligned: bool) -> Val:
    """Reads a buffer as 32-bit words, whatever its elements. If `aligned`, `first` is a multiple of `count`."""
    operands = [Val(memory, dtype), as_address(first)]
    return create("ocl.load_words", dtype, count, operands, aligned=to_attribute(aligned))


class Stored(View):
    """A tensor in a buffer."""

    limit: float | None = None
    """If this is set, a finite element that is stored must be below it."""

    def __init__(self, tensor: ir.Value, memory: ir.Value, private: Callable[[int, str], Array]) -> None:
        super().__init__(tensor)
        self.memory, self.layout, self._private = memory, mem.layout_of(memory), private
        self._array = Array(memory, self.dtype)
        self.fits_half = dtype_of(memory) == "float16"
        self._extent = self.layout.padded_shape(self.shape)

    @functools.cached_property
    def in_halves(self) -> View:
        if dtype_of(self.memory) != "float16":
            return super().in_halves
        halves = copy.copy(self)
        halves.dtype, halves._array = "float16", Array(self.memory, "float16")
        return halves

    def _unwoven(self, coords: Coords) -> list[Index]:
        woven = self.layout.woven_axis
        return [transposed_digits(at, WEAVE) if axis == woven else at for axis, at in enumerate(coords)]

    def offset(self, coords: Coords) -> Index:
        layout, coords = self.layout, self._unwoven(coords)
        if layout.strides:
            return address(coords, layout.strides) + layout.offset
        if layout.ring:
            coords[layout.ring_axis] %= layout.ring
        inner = []
        for axis, size in layout.splits:
            inner.append(coords[axis] % size)
            coords[axis] //= size
        return flatten(layout.permute(coords) + inner, layout.stored_shape(self.shape))

    def bounds(self, coords: Coords) -> list[Index]:
        """Under which it is safe to read."""
        return within(self._unwoven(coords), self._extent)

    def _is_one_access(self, offset: Index) -> bool:
        return offset.lanes == 1 or offset.lane_step == 1

    def _read(self, offset: Index) -> Val:
        return self._array[offset]

    def _piece_width(self, offset: Index, varying: Bounds, lanes: int) -> int:
        """The widest equal pieces of a vector that are each one access, with one test of the bounds."""
        width = lanes
        while width > 1:
            pieces = (_at_lane(offset, varying, lane(width) + start) for start in range(0, lanes, width))
            if all(self._is_one_access(piece) and not split_bounds(bounds)[1] for piece, bounds in pieces):
                break
            width //= 2
        return width

    def _load(self, coords: Coords) -> Val:
        return self._load_at(self.offset(coords), self.bounds(coords))

    def words(self, coords: Coords) -> Val | None:
        """Loads four halves or more as they lie, two to a word, if that is one access that needs no test."""
        offset = self.offset(coords)
        is_whole = offset.lanes >= TEXEL and offset.lane_step == 1 and offset.at_lane(0).is_multiple(offset.lanes)
        if not is_whole or dtype_of(self.memory) != "float16" or self.layout.is_texture or self.bounds(coords):
            return None
        first, count = offset.at_lane(0) // 2, offset.lanes // 2
        return once((self, "words", offset.key), lambda: load_words(self.memory, "int32", first, count, aligned=True))

    def _load_at(self, offset: Index, bounds: Bounds) -> Val:
        uniform, varying = split_bounds(bounds)
        lanes = lanes_of([offset], varying)
        if uniform:
            zero = constant(0, self.dtype, lanes)
            return branch(uniform, [zero], lambda: [self._load_at(offset, varying).spread(lanes)])[0]
        if not varying and self._is_one_access(offset):
            return self._read(offset)
        width = self._piece_width(offset, varying, lanes)

        def in_pieces() -> list[Val]:
            if width > 1 or not varying or lanes <= UNROLLED_LANES:
                pieces = (_at_lane(offset, varying, lane(width) + start) for start in range(0, lanes, width))
                return [join([self._load_at(*piece).spread(width) for piece in pieces])]
            spill = self._private(lanes, self.dtype)
            repeat(lanes, lambda one: spill.__setitem__(one, self._load_at(*_at_lane(offset, varying, one))), unroll=1)
            return [spill[lane(lanes)]]

        if width < TEXEL and self._is_one_access(offset) and (inside := _all_lanes(varying)) is not None:
            like = constant(0, self.dtype, lanes)
            return branch(inside, [like], lambda: [self._read(offset).spread(lanes)], in_pieces)[0]
        return in_pieces()[0]

    def store(self, coords: Coords, value: Val, bounds: Bounds) -> None:
        """Writes the lanes that lie inside the tensor and within `bounds`."""
        self._store_at(self.offset(coords), value, [*bounds, *within(coords, self.shape)])

    def _checked(self, value: Val) -> Val:
        if self.limit is not None:
            Status.current().note_stored(value, self.limit)
        return value

    def _store_at(self, offset: Index, value: Val, bounds: Bounds) -> None:
        uniform, varying = split_bounds(bounds)
        if any(bound.high < 0 for bound in uniform):
            return
        lanes = lanes_of([offset], varying)
        value = value.spread(lanes)
        is_whole = lanes == 1 or offset.lane_step == 1

        def in_pieces() -> list[Val]:
            if width > 1 or (not varying and not is_whole) or lanes <= UNROLLED_LANES:
                for start in range(0, lanes, width):
                    piece, inside = _at_lane(offset, varying, lane(width) + start)
                    self._store_at(piece, value.part(start, width), inside)
                return []
            spill = self._private(lanes, self.dtype)
            spill[lane(lanes)] = value

            def store_lane(one: Index) -> None:
                piece, inside = _at_lane(offset, varying, one)
                self._store_at(piece, spill[one], inside)

            repeat(lanes, store_lane, unroll=1)
            return []

        def whole() -> list[Val]:
            self._array[offset] = self._checked(value)
            return []

        with when(uniform):
            if is_whole and not varying:
                whole()
                return
            width = self._piece_width(offset, varying, lanes) if offset.lanes > 1 else 1
            if width < TEXEL and is_whole and (all_inside := _all_lanes(varying)) is not None:
                branch(all_inside, [], whole, in_pieces)
            else:
                in_pieces()


class Texture(Stored):
    """A tensor in an image. Unless it `fills_image`, it may lie in a corner, and cannot rely on the border."""

    def __init__(
        self, tensor: ir.Value, memory: ir.Value, private: Callable[[int, str], Array], fills_image: bool
    ) -> None:
        super().__init__(tensor, memory, private)
        layout, shape = self.layout, self.shape
        is_picture = layout.order == (0, 2, 3, 1) and layout.axis == 1 and not layout.ring and not is_open(*shape)
        self._has_border = (
            fills_image
            and is_picture
            and layout.image_size(shape) == (shape[3] * self._extent[1] // TEXEL, shape[2])
            and shape[0] == 1
        )

    def masked(self, coords: Coords, bounds: Bounds, fill: float = 0) -> Val:
        """Where each row of a picture is a row of the image, the sampler's border is its zero padding."""
        if fill or not bounds or not self._has_border or lanes_of(coords[2:]) > 1 or not self._is_one_access(coords[1]):
            return super().masked(coords, bounds, fill)
        spatial = {bound.key for bound in within(coords[2:], self.shape[2:])}
        if coords[1].lanes != TEXEL or not spatial.issuperset(bound.key for bound in bounds):
            return super().masked(coords, bounds, fill)
        x, y = coords[3] * (self._extent[1] // TEXEL) + coords[1].at_lane(0) // TEXEL, coords[2]
        operands, flag = (
            [Val(self.memory, self.dtype), as_address(x), as_address(y)],
            {"ocl.bordered": ir.UnitAttr.get()},
        )
        return once(
            (self, "bordered", x.key, y.key), lambda: create("ocl.read_image", self.dtype, TEXEL, operands, **flag)
        )

    def _position(self, offset: Index) -> tuple[Index, Index]:
        texel = offset // TEXEL
        return texel % self.layout.width, texel // self.layout.width

    def _is_one_access(self, offset: Index) -> bool:
        in_one_texel = offset.lane_step == 1 and offset.lanes == TEXEL and offset.at_lane(0).is_multiple(TEXEL)
        return offset.lanes == 1 or in_one_texel

    def _read(self, offset: Index) -> Val:
        x, y = self._position(offset)
        operands = [Val(self.memory, self.dtype), as_address(x), as_address(y)]
        texel = once((self, "texel", x.key, y.key), lambda: create("ocl.read_image", self.dtype, TEXEL, operands))
        if offset.lanes == TEXEL:
            return texel
        channel = offset % TEXEL
        value = texel[channel.low]
        for other in range(channel.low + 1, channel.high + 1):
            value = select(as_val(channel).eq(other), texel[other], value)
        return value

    def _store_at(self, offset: Index, value: Val, bounds: Bounds) -> None:
        """Writes whole texels, with zero in the lanes past the last channel."""
        for start in range(0, offset.lanes, TEXEL):
            piece, inside = _at_lane(offset, bounds, lane(TEXEL) + start)
            if piece.lanes != TEXEL or not self._is_one_access(piece):
                raise AssertionError("a schedule stores to a texture in something other than whole texels")
            uniform, varying = split_bounds(inside)
            any_lane = [*uniform, *at_least_zero(*(bound.at_lane(0) for bound in varying))]
            if any(bound.high < 0 for bound in any_lane):
                continue
            with when(any_lane):
                texel = value.spread(offset.lanes).part(start, TEXEL)
                texel = self._checked(select(holds(varying), texel, 0) if varying else texel)
                if dtype_of(self.memory) == "float16":  # an image may round towards zero, and such errors add up
                    texel = texel.cast("float16").cast(self.dtype)
                x, y = self._position(piece)
                ir.Operation.create(
                    "ocl.write_image", [], [texel.value, self.memory, as_address(x).value, as_address(y).value]
                )
