"""Ops that compare or accumulate the elements along one axis."""

import math
import operator
from collections.abc import Callable

from texelc.compiler.importer.lowering import scalars as s
from texelc.compiler.importer.lowering import values
from texelc.compiler.importer.lowering.registry import Site, axis_of, check, number, op
from texelc.compiler.importer.lowering.scalars import Scalar, as_scalar, select
from texelc.compiler.importer.lowering.values import Reader, Value, cast, dtype_of, indexed, replaced, reshape
from texelc.compiler.importer.ops.norms import as_rows
from texelc.compiler.importer.ops.reductions import keep_axes

_RADIX = 32
"""Terms that one pass of a cumulative op combines."""
_HEAT = 128
"""The least number of candidates that TopK ranks against each other at once."""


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


def _heats(x: Value, axis: int, entrants: Value, heat: int, k: int, largest: int) -> Value:
    """Sorts each run of `heat` entrants, and keeps its first `k`. An entrant is an index into `x`, or -1 for none."""
    count = entrants.shape[axis]

    def entrant(at: list[Scalar], place: Scalar, read: Reader) -> Scalar:
        return select(place < count, read(*replaced(at, axis, place)), -1)

    def rank(at: list[Scalar], read: Reader, read_entrant: Reader) -> Scalar:
        own = read_entrant(*at)
        mine = read(*replaced(at, axis, own))

        def turn(step: Scalar, ahead: Scalar) -> list[Scalar]:
            rival = entrant(at, at[axis] // heat * heat + step, read_entrant)
            theirs = read(*replaced(at, axis, rival))
            high, low = (theirs, mine) if largest else (mine, theirs)
            better = (high > low) | (s.is_nan(high) & ~s.is_nan(low))
            tied = high.eq(low) | (s.is_nan(high) & s.is_nan(low))
            return [ahead + ((rival >= 0) & (better | (tied & (rival < own)))).cast("int32")]

        return select(own < 0, heat, s.loop(heat, [as_scalar(0, "int32")], turn)[0])

    def winner(at: list[Scalar], read_rank: Reader, read_entrant: Reader) -> Scalar:
        def turn(step: Scalar, found: Scalar) -> list[Scalar]:
            place = at[axis] // k * heat + step
            hit = entrant(at, place, read_rank).eq(at[axis] % k)
            return [select(hit, read_entrant(*replaced(at, axis, place)), found)]

        return s.loop(heat, [as_scalar(-1, "int32")], turn)[0]

    ranks = indexed(entrants.shape, "int32", rank, x, entrants, turns=heat)
    return indexed(replaced(x.shape, axis, -(-count // heat) * k), "int32", winner, ranks, entrants, turns=heat)


@op("TopK")
def top_k(x: Value, k: Value | int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Value]:
    """A tournament, so the work grows with the axis times `k`. NaN is largest, and ties go to the lower index."""
    along, count = axis_of(axis, len(x.shape)), number(k)
    check(0 <= count <= x.shape[along], f"cannot take {count} of {x.shape[along]} elements")
    numbered = indexed([x.shape[along], *[1] * (len(x.shape) - along - 1)], "int32", lambda at: at[0])
    best = values.expand(numbered, x.shape)
    while count:
        best = _heats(x, along, best, min(best.shape[along], max(_HEAT, 4 * count)), count, largest)
        if best.shape[along] == count:
            break
    best = values.part(best, along, 0, count)
    found = indexed(best.shape, dtype_of(x), lambda at, read, index: read(*replaced(at, along, index(*at))), x, best)
    return [found, cast(best, "int64")]


def _accumulate(
    x: Value, axis: int, step: int, skip: int, combine: Callable[[Scalar, Scalar], Scalar], neutral: float
) -> Value:
    """Combines up to `_RADIX` elements that lie `step` apart, from `skip` steps away."""
    size = x.shape[axis]
    terms = min(_RADIX, -(-size // abs(step)))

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
        while covered < x.shape[along]:
            result = _accumulate(result, along, direction * covered, 0, combine, neutral)
            covered *= _RADIX
        return cast(result, dtype_of(x))

    return lower


op("CumSum")(_cumulative(operator.add, 0))
op("CumProd")(_cumulative(operator.mul, 1))


def _log_add_exp(a: Scalar, b: Scalar) -> Scalar:
    # Equal infinities have no difference.
    return s.maximum(a, b) + s.log1p(s.exp(-abs(select(a.eq(b), 0, a - b))))


@op("LogCumSumExp")
def log_cum_sum_exp(x: Value, *, axis: int = 0) -> Value:
    return _cumulative(_log_add_exp, -math.inf)(x, axis)
