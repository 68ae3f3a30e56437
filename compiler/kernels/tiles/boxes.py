"""Finds the boxes of a stream: rectangles of its tile that NVIDIA's copy engine can fetch, each with one instruction.

In a box, the rows lie a fixed distance apart in their tensor, and those inside its bounds come first. So do the
vectors of a row. So a convolution's weights are boxes, but its padded pixels are not.
"""

import itertools
from typing import NamedTuple

from texelc.compiler.builder.control import clamp, holds
from texelc.compiler.builder.index import Atom, Index, as_index, lane, variable
from texelc.compiler.builder.rounding import ceil_div
from texelc.compiler.builder.values import as_address, as_val, create, minimum, once, select, statement
from texelc.compiler.kernels.tiles.streams import Stream
from texelc.compiler.kernels.views.arrays import Array
from texelc.dialects.attributes import to_attribute
from texelc.dialects.bindings import ir
from texelc.dialects.ocl_ptx import BOX_ROWS
from texelc.dialects.types import dtype_of, itemsize
from texelc.runtime.sizes.dim import is_open

VECTOR_BYTES = 16


def _holds_variable(atom: Atom, unknown: Index) -> bool:
    return _depends(atom.source, unknown) if atom.kind in ("div", "mod") else atom is unknown.terms[0][0]


def _depends(index: Index, unknown: Index) -> bool:
    return any(_holds_variable(atom, unknown) for atom, _ in index.terms)


def _limit(bound: Index, unknown: Index) -> Index | None:
    """Returns the number below which a variable must lie for `bound >= 0`, if the bound is of that kind."""
    (atom, factor), *others = (term for term in bound.terms if _holds_variable(term[0], unknown))
    if others or is_open(factor) or factor > 0 or atom.kind == "mod":
        return None
    end = (bound - Index([(atom, factor)])) // -factor + 1
    return end if atom.kind == "var" else _limit(end * atom.divisor - 1 - atom.source, unknown)


class Box(NamedTuple):
    memory: ir.Value
    offset: Index
    stride: int
    """These are the elements before its corner, and the bytes from one row to the next."""
    shape: tuple[int, int]
    limits: tuple[list[Index], list[Index]]
    """Only the rows and the vectors below all of these are read. The others are zeros."""
    bounds: list[Index]
    """Unless these hold, all are zeros."""
    to: Index
    """This is its corner in a buffer of local memory."""

    @property
    def size(self) -> int:
        """Its bytes in local memory."""
        return self.shape[0] * self.shape[1] * VECTOR_BYTES

    def copy(self, shared: Array, buffer: Index, signals: Array, signal: Index) -> None:
        """Has a warp start the copy, which counts its bytes off at a signal."""
        inside = [as_val(size) for size in self.shape]
        for axis, limits in enumerate(self.limits):
            for limit in limits:
                inside[axis] = minimum(inside[axis], as_val(clamp(limit, 0, self.shape[axis])).cast("index"))
        rows = select(holds(self.bounds), inside[0], 0) if self.bounds else inside[0]
        given = {"rows": self.shape[0], "row": self.shape[1] * VECTOR_BYTES, "stride": self.stride}
        attributes = {name: to_attribute(value) for name, value in given.items()}
        shape = once(("box", *given.values()), lambda: create("ocl.describe_box", "uint64", 1, [], **attributes))
        operands = [shared.memory, as_val(buffer + self.to).value, self.memory, as_address(self.offset).value]
        operands += [shape.value, rows.value, inside[1].value, signals.memory, as_val(signal).value]
        statement("ocl.copy_box", operands)


def _box(stream: Stream, step: Index, top: int, rows: int, first: int) -> Box | None:
    """Returns the box from a row and a vector of the tile. Each variable has two values or more."""
    vectors = min(stream.panel, stream.inner // stream.lanes - first)
    row, vector = variable(None, 0, rows - 1), variable(None, 0, max(1, vectors - 1))
    source = stream.source(step, top + row, (first + vector) * stream.lanes + lane(stream.lanes))
    if source is None:
        return None
    (memory, offset, bounds), size = source, itemsize(dtype_of(source[0]))
    stride = dict(offset.terms).get(row.terms[0][0], 0)
    offset = offset - row * stride - vector * (VECTOR_BYTES // size)
    if is_open(stride) or stride <= 0 or _depends(offset, row) or _depends(offset, vector):
        return None
    limits: tuple[list[Index], list[Index]] = [], [as_index(vectors)] * (vectors < stream.panel)
    uniform = []
    for given in bounds:
        holds_for_all_or_none = _depends(given, row) and not _depends(given // rows, row)
        bound = given // rows if holds_for_all_or_none else given
        match [axis for axis, unknown in enumerate((row, vector)) if _depends(bound, unknown)]:
            case []:
                uniform.append(bound)
            case [axis] if (limit := _limit(bound, (row, vector)[axis])) is not None:
                limits[axis].append(limit)
            case _:
                return None
    to = stream.offset(as_index(top), as_index(first * stream.lanes)).at_lane(0)
    return Box(memory, offset, stride * size, (rows, stream.panel), limits, uniform, to)


def boxes_of(stream: Stream, step: Index) -> list[Box] | None:
    """Returns the boxes that make up the tile of a step, or None if some part of it is no box."""
    if not stream.panel or stream.vector_bytes != VECTOR_BYTES:
        return None
    rows = stream.outer // ceil_div(stream.outer, BOX_ROWS)
    corners = itertools.product(range(0, stream.outer, rows), range(0, stream.inner // stream.lanes, stream.panel))
    boxes = [_box(stream, step, top, rows, first) for top, first in corners]
    return list(filter(None, boxes)) if all(boxes) else None
