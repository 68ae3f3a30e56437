"""Reductions over any axes."""

import math
from collections.abc import Callable, Sequence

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


def _floating(x: Value) -> Value:
    """Integers go through float32, which every device has."""
    return widened(x) if is_float(dtype_of(x)) else cast(x, "float32")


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


@_reduction("ReduceL2")
def l2_norm(x: Value, axes: Sequence[int]) -> Value:
    def whole_root(square: Scalar) -> Scalar:
        # The device's square root of a perfect square may fall just short.
        root = s.round_even(s.sqrt(square))
        return select(root * root > square, root - 1, root)

    return pointwise(s.sqrt if is_float(dtype_of(x)) else whole_root, sum_of_squares(_floating(x), axes))


@_reduction("ReduceLogSum")
def log_sum(x: Value, axes: Sequence[int]) -> Value:
    return pointwise(s.log, total(_floating(x), axes))


@_reduction("ReduceLogSumExp")
def log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    x = _floating(x)
    shift = pointwise(lambda peak: select(abs(peak) < math.inf, peak, 0), greatest(x, axes))
    powers = pointwise(lambda element, peak: s.exp(element - peak), x, keep_axes(shift, x, axes))
    return pointwise(lambda summed, peak: s.log(summed) + peak, total(powers, axes), shift)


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
