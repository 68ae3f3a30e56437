"""Which rows of its inputs a dispatch reads to compute each row of its result.

A "row" is an index of one axis. The answer is a table with one entry for each row. For an open axis, an entry holds at
every size at which its row exists.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np

from texelc.compiler.ir import ops
from texelc.compiler.ir.dispatch import Dispatch
from texelc.compiler.ir.geometry import Geometry
from texelc.compiler.ir.module import body_of, generality_of
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.types import dtype_of, shape_of
from texelc.runtime.sizes.dim import Size, at, common_factor, is_long, is_open, lower, symbols_in, upper
from texelc.runtime.sizes.formulas import evaluator

_EQUALLY_LONG = 1 << 62
"""As the `whole` of `ops.follow_axis`, it lets an axis cross a reshape only unchanged."""
_INDEX_LIMIT = 1 << 31
_MOST_TRIED = 1 << 16
ROOM = 2
"""The stripes of a plan that is made unasked cover so many times its typical sizes."""

Interval = tuple[np.ndarray, np.ndarray]
"""The least and the greatest value, for each row of the result or for all of them."""


@dataclass(frozen=True, eq=False)
class Reach:
    """Row `r` of the result reads no index of `axis` below `low[r]` or above `high[r]`. Neither ever falls."""

    axis: int
    low: np.ndarray
    high: np.ndarray

    def moved(self, axis: int | None = None, step: int = 1, start: int = 0, extent: int = 1) -> "Reach":
        axis = self.axis if axis is None else axis
        return Reach(axis, self.low * step + start, self.high * step + start + extent - 1)

    def within(self, size: int) -> "Reach":
        low = np.minimum.accumulate(self.low[::-1])[::-1]
        return Reach(self.axis, low.clip(0, size - 1), np.maximum.accumulate(self.high).clip(0, size - 1))


def most_rows(module: ir.Module, size: Size) -> int:
    """Returns how much of an axis stripes cover: all of it, unless the plan need serve only sizes near the typical."""
    if not is_open(size) or (generality := generality_of(module)).serves_all:
        return upper(size)
    own = {
        each.name: (generality.example or generality.typical).get(each.name, each.middle) for each in symbols_in([size])
    }
    return max(2, at(size, {each.name: min(each.high, ROOM * own[each.name]) for each in symbols_in([size])}))


class _Sizes:
    """The values that open sizes can have, in a dispatch whose result has so many `rows`."""

    def __init__(self, module: ir.Module, rows: Size) -> None:
        self.most, self._rows = partial(most_rows, module), rows

    def interval(self, size: Size) -> Interval:
        """A size that follows the rows is not small where a late row exists. That bounds a clamped index."""
        symbols, count = symbols_in([size, self._rows]), self.most(self._rows)
        if len(symbols) != 1 or not is_open(self._rows) or (own := symbols[0]).high > _MOST_TRIED:
            return np.array(lower(size)), np.array(upper(size))
        evaluate = evaluator([self._rows, size])
        rows, sizes = np.array([evaluate({own.name: value}) for value in range(own.low, own.high + 1)]).T
        first = np.searchsorted(np.maximum.accumulate(rows), np.arange(count), "right").clip(0, len(rows) - 1)
        return np.minimum.accumulate(sizes[::-1])[::-1][first], np.array(upper(size))


Reads = Iterator[tuple[ir.Value, Reach | None]]
"""Tensors that an op reads. None stands for all of the tensor."""


def _extremes(function: Callable[[np.ndarray, np.ndarray], np.ndarray], lhs: Interval, rhs: Interval) -> Interval:
    corners = np.broadcast_arrays(*(function(a, b) for a in lhs for b in rhs))
    return np.min(corners, axis=0), np.max(corners, axis=0)


_MONOTONIC = {
    "arith.addi": np.add,
    "arith.subi": np.subtract,
    "arith.muli": np.multiply,
    "arith.minsi": np.minimum,
    "arith.maxsi": np.maximum,
}


def _interval(op: ir.OpView, operands: list[Interval]) -> Interval | None:
    name = ops.name_of(op)
    if name == "arith.index_cast":
        return operands[0]
    if name in _MONOTONIC:
        return _extremes(_MONOTONIC[name], *operands)
    if name in ("arith.divsi", "arith.divui") and operands[0][0].min() >= 0 and operands[1][0].min() > 0:
        return _extremes(np.floor_divide, *operands)
    return None


def _gathers(op: ir.OpView, rows: Reach, sizes: _Sizes) -> Reads:
    """Follows the integer arithmetic in the body of a `linalg.generic` to each `tensor.extract`."""
    output, shape = ops.axis_maps(op)[-1], shape_of(op.result)
    loops = {loop: (np.array(0), np.array(upper(size) - 1)) for loop, size in zip(output, shape, strict=True)}
    loops[output[rows.axis]] = rows.low, rows.high
    known: dict[ir.Value, Interval | None] = {}
    is_checked = ops.CHECK in ops.body_names(op)  # The stale rows of a ring could fail a check.

    def interval_of(value: ir.Value) -> Interval | None:
        if dtype_of(value) not in ("index", "int32", "int64"):
            return None
        number = ops.scalar_constant(value)
        found = known.get(value) if number is None else (np.array(number), np.array(number))
        return found if found and found[0].min() >= -_INDEX_LIMIT and found[1].max() < _INDEX_LIMIT else None

    for inner in ops.nested(op):
        name, intervals = ops.name_of(inner), [interval_of(value) for value in inner.operands]
        if name == "linalg.index":
            known[inner.result] = loops.get(get(inner, "dim"))
        elif name == "size.value":
            known[inner.result] = sizes.interval(get(inner, "value"))
        elif name == "scf.for" and intervals[0] and intervals[1]:
            known[body_of(inner).arguments[0]] = intervals[0][0].min(), intervals[1][1].max() - 1
        elif name == "tensor.extract":
            varying = (
                Reach(axis, *np.broadcast_arrays(*each))
                for axis, each in enumerate(intervals[1:])
                if each and max(end.ndim for end in each)
            )
            yield inner.operands[0], None if is_checked else next(varying, None)
        elif len(inner.results) == 1 and all(intervals):
            known[inner.result] = _interval(inner, [each for each in intervals if each])


def _generic(op: ir.OpView, rows: Reach, sizes: _Sizes) -> Reads:
    maps = ops.axis_maps(op)
    loop = maps[-1][rows.axis]
    for operand, axes in zip(op.operands, maps, strict=True):
        yield operand, rows.moved(axes.index(loop)) if loop is not None and loop in axes else None
    if ops.gathered(op):
        yield from _gathers(op, rows, sizes)


def _window(op: ir.OpView, rows: Reach, sizes: _Sizes) -> Reads:
    yield op.input, rows.moved(None, *Geometry.of(op).reach(rows.axis - 2)) if rows.axis >= 2 else None
    yield from ((weight, None) for weight in list(op.operands)[1:])


def _along(op: ir.OpView, operand: ir.Value, axis: int) -> int | None:
    """The axis of a matmul's operand that lines up with `axis` of its result, unless it is broadcast."""
    axis += len(shape_of(operand)) - len(shape_of(op.result))
    return axis if axis >= 0 and is_long(shape_of(operand)[axis]) else None


def _matmul(op: ir.OpView, rows: Reach, sizes: _Sizes) -> Reads:
    axis = _along(op, op.lhs, rows.axis)
    yield op.lhs, None if axis is None else rows.moved(axis)
    yield op.rhs, None


def _reshape(op: ir.OpView, rows: Reach, sizes: _Sizes) -> Reads:
    """Two axes lie along each other if the axes before them hold equally many elements. One may be the finer."""
    source, result = shape_of(op.input), shape_of(op.result)
    starts = (
        axis for axis, size in enumerate(source) if is_long(size) and prod(source[:axis]) == prod(result[: rows.axis])
    )
    if (axis := next(starts, None)) is None:
        yield op.input, None
        return
    own, theirs = prod(result[rows.axis + 1 :]), prod(source[axis + 1 :])
    common = common_factor(own, theirs)
    own, theirs = own // common, theirs // common
    yield (
        op.input,
        None if is_open(own, theirs) else Reach(axis, rows.low * own // theirs, ((rows.high + 1) * own - 1) // theirs),
    )


def _slice(op: ir.OpView, rows: Reach, sizes: _Sizes) -> Reads:
    yield op.operands[0], rows.moved(None, get(op, "static_strides")[rows.axis], get(op, "static_offsets")[rows.axis])


def _pad(op: ir.OpView, rows: Reach, sizes: _Sizes) -> Reads:
    yield op.operands[0], rows.moved(start=-get(op, "static_low")[rows.axis])


def _concat(op: ir.OpView, rows: Reach, sizes: _Sizes) -> Reads:
    start = 0
    for part in op.operands:
        yield part, None if is_open(start) else rows.moved(start=-start)
        start += shape_of(part)[rows.axis] if get(op, "dim") == rows.axis else 0


_RULES: dict[str, Callable[[ir.OpView, Reach, _Sizes], Reads]] = {
    ops.GENERIC: _generic,
    "nn.conv": _window,
    "nn.pool": _window,
    "nn.matmul": _matmul,
    "nn.reshape": _reshape,
    "tensor.extract_slice": _slice,
    "tensor.pad": _pad,
    "tensor.concat": _concat,
}


def _union(a: Reach | None, b: Reach | None) -> Reach | None:
    if a is None or b is None or a.axis != b.axis:
        return None
    return Reach(a.axis, np.minimum(a.low, b.low), np.maximum(a.high, b.high))


def stripe_axes(dispatch: Dispatch) -> dict[int, int]:
    """Each axis of the result along which the kernel can run in stripes, with that axis of the computed tensor."""
    shape, anchor = shape_of(dispatch.computed), dispatch.anchor
    axes = [axis for axis, size in enumerate(shape) if is_long(size) and axis != dispatch.channel_axis]
    if dispatch.traits.stripes is None or len(dispatch.writes) > 1:
        return {}
    if dispatch.traits.stripes == "space":
        axes = [axis for axis in axes if axis >= 2]
    elif anchor is not None and dispatch.traits.stripes == "rows":
        axes = [axis for axis in axes if axis == len(shape) - 2 or _along(anchor, anchor.rhs, axis) is None]
    return {found: axis for axis in axes if (found := dispatch.output_axis(axis, _EQUALLY_LONG)) is not None}


def reaches(dispatch: Dispatch, axis: int) -> dict[int, Reach | None]:
    """What the rows along `axis` of the result read of each argument. None stands for all of it."""
    sizes = _Sizes(dispatch.function.operation.parent, count := shape_of(dispatch.result)[axis])
    every = np.arange(sizes.most(count))
    needs: dict[ir.Value, Reach | None] = {dispatch.result: Reach(axis, every, every)}
    for op in (op for op in reversed(dispatch.ops) if op.result in needs):
        rows = needs[op.result]
        whole, rule = ((tensor, None) for tensor in ops.tensor_inputs(op)), _RULES.get(ops.name_of(op))
        for tensor, reach in rule(op, rows, sizes) if rule and rows else whole:
            reach = reach and reach.within(sizes.most(shape_of(tensor)[reach.axis]))
            needs[tensor] = _union(needs[tensor], reach) if tensor in needs else reach
    return {number: needs.get(tensor) for tensor, number in dispatch.reads.items()}
