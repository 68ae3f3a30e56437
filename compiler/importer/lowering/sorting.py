"""Sorts the elements along an axis, for TopK and any other op that needs an order.

Each element becomes one 64-bit key, with its value above its index. So no two keys are equal, ties go to the lower
index, and the kernels need to know nothing of element types or directions.
"""

import math

import numpy as np

from texelc.compiler.importer.lowering import values
from texelc.compiler.importer.lowering.scalars import Scalar, extremes, select, widen
from texelc.compiler.importer.lowering.values import Reader, Value, dtype_of, indexed, pointwise, reshape
from texelc.compiler.ir.sorting import least_keys
from texelc.dialects.types import bits, is_float, is_unsigned
from texelc.runtime.sizes.dim import upper


def _ordinal(x: Scalar, descending: bool) -> Scalar:
    """Returns a signed integer that sorts as `x` does. NaN is the greatest float, and the two zeros are equal."""
    signed = "int64" if bits(x.dtype) == 64 else "int32"
    least, greatest = extremes(signed)
    if is_float(x.dtype):
        pattern = widen(x).reinterpret(signed)
        magnitude, infinity = pattern & greatest, np.array(np.inf, widen(x).dtype).view(signed).item()
        ordinal = select(magnitude > infinity, greatest, select(pattern < 0, -magnitude, magnitude))
    else:
        ordinal = x.cast(signed) ^ least if is_unsigned(x.dtype) else x.cast(signed)
    return ~ordinal if descending else ordinal


def _least(keys: Value, count: int) -> Value:
    """Returns the `count` least keys of each row, in order."""
    if arrays := values.constants(values.size_of(keys), [keys]):
        return np.sort(arrays[0])[:, :count]
    if count == 1:
        return reshape(values.reduce(keys, [1], "min"), (keys.shape[0], 1))
    return least_keys(values.tensor(keys), count)


def _order(ordinals: Value, count: int) -> Value:
    """Returns the indices of the `count` least int32 elements of each row."""

    def key(at: list[Scalar], read: Reader) -> Scalar:
        return read(*at).cast("int64") << 32 | at[1].cast("int64")

    return values.cast(_least(indexed(ordinals.shape, "int64", key, ordinals), count), "int32")


def picked(x: Value, axis: int, indices: Value) -> Value:
    """Returns the elements of `x` at `indices` along `axis`."""

    def body(at: list[Scalar], read: Reader, read_index: Reader) -> Scalar:
        return read(*values.replaced(at, axis, read_index(*at)))

    return indexed(indices.shape, dtype_of(x), body, x, indices)


def sorted_indices(x: Value, axis: int, count: int, descending: bool = False) -> Value:
    """Returns the int32 indices of the first `count` elements along `axis` in sorted order. The sort is stable."""
    shape, length = values.replaced(x.shape, axis, count), x.shape[axis]
    if 0 in shape or upper(length) == 1:
        return values.full(shape, 0, "int32")
    last = [*values.replaced(range(len(shape)), axis), axis]
    rows = reshape(values.transpose(x, last), (math.prod(values.replaced(x.shape, axis)), length))
    if bits(dtype_of(x)) < 64:
        indices = _order(pointwise(lambda element: _ordinal(element, descending), rows, dtype="int32"), count)
    else:  # a key has room for half of the value, so sort by the lower half and then by the upper
        low = pointwise(lambda element: _ordinal(element, descending) ^ 1 << 31, rows, dtype="int32")
        high = pointwise(lambda element: _ordinal(element, descending) >> 32, rows, dtype="int32")
        by_lower = _order(low, length)
        indices = picked(by_lower, 1, _order(picked(high, 1, by_lower), count))
    moved = reshape(indices, [shape[each] for each in last])
    return values.transpose(moved, [last.index(each) for each in range(len(shape))])
