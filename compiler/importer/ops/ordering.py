"""Ops that compare or accumulate the elements along one axis."""

import math
import operator
from collections.abc import Callable

from texelc.compiler.importer.lowering import scalars as s
from texelc.compiler.importer.lowering import values
from texelc.compiler.importer.lowering.registry import Site, axis_of, check, number, op
from texelc.compiler.importer.lowering.scalars import Scalar, as_scalar, select
from texelc.compiler.importer.lowering.sorting import picked, sorted_indices
from texelc.compiler.importer.lowering.values import Reader, Value, cast, dtype_of, indexed, replaced, reshape
from texelc.compiler.importer.ops.norms import as_rows
from texelc.compiler.importer.ops.reductions import keep_axes
from texelc.runtime.sizes.dim import upper

_RADIX = 32
"""Terms that one pass of a cumulative op combines."""


def _index_of_extreme(x: Value, axis: int, kind: str, last: int = 0) -> Value:
    """Two plain reductions, which a schedule can split: the extreme, then its first or last place. NaN wins."""
    size = x.shape[axis]
    check(size or not values.size_of(values.reduce(x, [axis], kind)), "an empty axis has no extreme element")

    def place(at: list[Scalar], read: Reader, read_extreme: Reader) -> Scalar:
        element = read(*at)
        hit = element.eq(read_extreme(*replaced(at, axis))) | s.is_nan(element)
        return select(hit, at[axis], -1 if last else size)

    places = indexed(x.shape, "int32", place, x, values.reduce(x, [axis], kind))
    return values.reduce(places, [axis], "max" if last else "min")


def _arg(kind: str) -> Callable[..., Value]:
    def lower(x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
        axis = axis_of(axis, len(x.shape))
        index = cast(_index_of_extreme(x, axis, kind, select_last_index), "int64")
        return keep_axes(index, x, [axis]) if keepdims else index

    return lower


op("ArgMax")(_arg("max"))
op("ArgMin")(_arg("min"))


@op("Hardmax")
def hardmax(x: Value, *, axis: int | None = None, site: Site) -> Value:
    rows, along = as_rows(x, axis, site)
    if not values.size_of(x):
        return x
    peaks = _index_of_extreme(rows, along, "max")
    marks = indexed(rows.shape, dtype_of(x), lambda at, read: read(*replaced(at, along)).eq(at[along]), peaks)
    return reshape(marks, x.shape)


@op("TopK")
def top_k(x: Value, k: Value | int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Value]:
    """NaN counts as the largest value, and ties go to the lower index."""
    along, count = axis_of(axis, len(x.shape)), number(k)
    check(0 <= count <= x.shape[along], f"cannot take {count} of {x.shape[along]} elements")
    best = sorted_indices(x, along, count, descending=bool(largest))
    return [picked(x, along, best), cast(best, "int64")]


def _accumulate(
    x: Value, axis: int, step: int, skip: int, combine: Callable[[Scalar, Scalar], Scalar], neutral: float
) -> Value:
    """Combines up to `_RADIX` elements that lie `step` apart, from `skip` steps away."""
    size = x.shape[axis]
    terms = min(_RADIX, -(-upper(size) // abs(step)))

    def body(at: list[Scalar], read: Reader) -> Scalar:
        def turn(number: Scalar, total: Scalar) -> list[Scalar]:
            place = at[axis] + (terms - 1 + skip - number) * step
            return [select(s.inside([place], [size]), combine(total, read(*replaced(at, axis, place))), total)]

        return s.loop(terms, [as_scalar(neutral, dtype_of(x))], turn)[0]

    return indexed(x.shape, dtype_of(x), body, x, turns=terms)


def _cumulative(combine: Callable[[Scalar, Scalar], Scalar], neutral: float) -> Callable[..., Value]:
    def lower(x: Value, axis: Value | int, *, exclusive: int = 0, reverse: int = 0) -> Value:
        along, direction = axis_of(number(axis), len(x.shape)), 1 if reverse else -1
        result = _accumulate(values.widened(x), along, direction, int(bool(exclusive)), combine, neutral)
        covered = _RADIX
        while covered < upper(x.shape[along]):
            result = _accumulate(result, along, direction * covered, 0, combine, neutral)
            covered *= _RADIX
        return cast(result, dtype_of(x))

    return lower


cumulative_sum = op("CumSum")(_cumulative(operator.add, 0))
op("CumProd")(_cumulative(operator.mul, 1))


def _log_add_exp(a: Scalar, b: Scalar) -> Scalar:
    # Equal infinities have no difference.
    return s.maximum(a, b) + s.log1p(s.exp(-abs(select(a.eq(b), 0, a - b))))


@op("LogCumSumExp")
def log_cum_sum_exp(x: Value, *, axis: int = 0) -> Value:
    return _cumulative(_log_add_exp, -math.inf)(x, axis)


@op("Det")
def determinant(x: Value) -> Value:
    """Gaussian elimination. Each step takes the row with the largest first element, and leaves a smaller matrix."""
    check(len(x.shape) > 1 and x.shape[-1] == x.shape[-2], f"needs square matrices, not {list(x.shape)}")
    batch, rest = x.shape[:-2], values.widened(x)
    result = values.full(batch, 1, dtype_of(rest))

    def scaled(at: list[Scalar], read: Reader, read_pivot: Reader, read_result: Reader) -> Scalar:
        pivot = read(*at, read_pivot(*at), 0)
        return read_result(*at) * select(read_pivot(*at).eq(0), pivot, -pivot)

    def eliminated(at: list[Scalar], read: Reader, read_pivot: Reader) -> Scalar:
        *outer, row, column = at
        chosen = read_pivot(*outer)
        source, pivot = select(chosen.eq(row + 1), s.as_scalar(0, "int32"), row + 1), read(*outer, chosen, 0)
        factor = select(pivot.eq(0), 0, read(*outer, source, 0) / pivot)
        return read(*outer, source, column + 1) - factor * read(*outer, chosen, column + 1)

    for size in reversed(range(x.shape[-1])):
        pivots = _index_of_extreme(values.pointwise(abs, values.row(rest, 0, len(batch) + 1)), len(batch), "max")
        result = indexed(batch, dtype_of(rest), scaled, rest, pivots, result)
        rest = indexed((*batch, size, size), dtype_of(rest), eliminated, rest, pivots)
    return cast(result, dtype_of(x))
