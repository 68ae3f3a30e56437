"""Reductions over any axes."""

import math
from collections.abc import Callable, Sequence
from decimal import Decimal

from texelc.compiler.importer.lowering import scalars as s
from texelc.compiler.importer.lowering import values
from texelc.compiler.importer.lowering.registry import Ints, axis_of, check, check_rank, numbers, op
from texelc.compiler.importer.lowering.scalars import Scalar, select
from texelc.compiler.importer.lowering.values import Value, cast, dtype_of, pointwise, reduce, reshape, widened
from texelc.compiler.importer.ops.arithmetic import power_by
from texelc.dialects.types import is_float

Reduction = Callable[[Value, Sequence[int]], Value]
"""The axes disappear. The result may have a wider type than the input."""


def keep_axes(reduced: Value, source: Value, axes: Sequence[int]) -> Value:
    """Puts back, with size 1, the axes that a reduction of `source` removed."""
    return reshape(reduced, [1 if axis in axes else size for axis, size in enumerate(source.shape)])


def _reduction(op_type: str) -> Callable[[Reduction], Reduction]:
    def register(function: Reduction) -> Reduction:
        @op(op_type)
        def lower(x: Value, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Value:
            chosen = sorted({axis_of(axis, len(x.shape)) for axis in numbers(axes)})
            if not chosen and not noop_with_empty_axes:
                chosen = list(range(len(x.shape)))
            result = cast(function(x, chosen), dtype_of(x))
            return keep_axes(result, x, chosen) if keepdims else result

        return function

    return register


@_reduction("ReduceSum")
def total(x: Value, axes: Sequence[int]) -> Value:
    return reduce(widened(x), axes, "add")


@_reduction("ReduceProd")
def product(x: Value, axes: Sequence[int]) -> Value:
    return reduce(widened(x), axes, "mul")


@_reduction("ReduceMax")
def greatest(x: Value, axes: Sequence[int]) -> Value:
    return reduce(x, axes, "max")


@_reduction("ReduceMin")
def least(x: Value, axes: Sequence[int]) -> Value:
    return reduce(x, axes, "min")


@_reduction("ReduceMean")
def mean(x: Value, axes: Sequence[int]) -> Value:
    count = math.prod(x.shape[axis] for axis in axes)
    summed = total(cast(x, "int64") if dtype_of(x) in ("int32", "uint32") else x, axes)
    return pointwise(lambda element: element / count, summed)


@_reduction("ReduceSumSquare")
def sum_of_squares(x: Value, axes: Sequence[int]) -> Value:
    return total(pointwise(lambda element: element * element, widened(x)), axes)


@_reduction("ReduceL1")
def l1_norm(x: Value, axes: Sequence[int]) -> Value:
    return total(pointwise(abs, x), axes)


def _whole_root(square: Scalar) -> Scalar:
    """Returns the square root of a uint64, rounded down. Newton's method refines float32's guess from above."""
    root = s.minimum(s.sqrt(square.cast("float32")).cast("uint64") + 1, 2**32 - 1)
    for _ in range(2):
        root = (root + square / s.maximum(root, 1)) / 2
    root = s.minimum(root, 2**32 - 1)
    return select(root * root > square, root - 1, root)


@_reduction("ReduceL2")
def l2_norm(x: Value, axes: Sequence[int]) -> Value:
    if is_float(dtype_of(x)):
        return pointwise(s.sqrt, sum_of_squares(x, axes))
    return pointwise(_whole_root, sum_of_squares(cast(x, "uint64"), axes))


@_reduction("ReduceLogSum")
def log_sum(x: Value, axes: Sequence[int]) -> Value:
    if is_float(dtype_of(x)):
        return pointwise(s.log, total(x, axes))
    summed = total(x if dtype_of(x) == "uint64" else cast(x, "int64"), axes)
    thresholds = [math.ceil(Decimal(power).exp()) for power in range(1, 45 if dtype_of(x) == "uint64" else 44)]
    return pointwise(lambda n: sum((n >= each).cast("int32") for each in thresholds), summed, dtype="int32")


@_reduction("ReduceLogSumExp")
def log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    if not is_float(dtype_of(x)):
        return _whole_log_sum_exp(x, axes)
    x = widened(x)
    shift = pointwise(lambda peak: select(abs(peak) < math.inf, peak, 0), greatest(x, axes))
    powers = pointwise(lambda element, peak: s.exp(element - peak), x, keep_axes(shift, x, axes))
    return pointwise(lambda summed, peak: s.log(summed) + peak, total(powers, axes), shift)


def _whole_log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    """Only the distances from the peak pass through float32. The result is cut towards zero, as a cast does."""

    def power(element: Scalar, peak: Scalar) -> Scalar:
        return s.exp(-(peak.cast("uint64") - element.cast("uint64")).cast("float32"))

    def result(peak: Scalar, summed: Scalar) -> Scalar:
        below = peak + s.floor(s.log(summed)).cast(peak.dtype)
        return select((below < 0) & (summed > 1), below + 1, below)

    peaks = greatest(x, axes)
    return pointwise(result, peaks, total(pointwise(power, x, keep_axes(peaks, x, axes), dtype="float32"), axes))


def _over_space(x: Value, function: Reduction) -> Value:
    check_rank(x, "the input", 2)
    axes = range(2, len(x.shape))
    return keep_axes(cast(function(x, axes), dtype_of(x)), x, axes)


@op("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return _over_space(x, mean)


@op("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return _over_space(x, greatest)


def lp_norm(x: Value, p: int, summed: Callable[[Value], Value]) -> Value:
    check(p > 0, f"p is {p}, but must be positive")
    return pointwise(power_by(1 / p), summed(pointwise(lambda element: power_by(p)(abs(element)), widened(x))))


@op("GlobalLpPool")
def global_lp_pool(x: Value, *, p: int = 2) -> Value:
    return _over_space(x, lambda _, axes: lp_norm(x, p, lambda powers: values.reduce(powers, axes, "add")))
