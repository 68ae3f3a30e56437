"""Constants, and ops that read or change only a shape."""

import math
from typing import Any

import numpy as np

from texelc.compiler.importer.lowering import flow, narrow, values
from texelc.compiler.importer.lowering.known import Known, array_of, whole_numbers
from texelc.compiler.importer.lowering.registry import (
    Ints,
    axes_of,
    check,
    check_rank,
    element_type,
    number,
    numbers,
    op,
    require_constants,
)
from texelc.compiler.importer.lowering.scalars import wide
from texelc.compiler.importer.lowering.values import Value, dtype_of, indexed, size_of
from texelc.dialects.types import is_float
from texelc.runtime.common.errors import UnsupportedError
from texelc.runtime.sizes.dim import holds, is_open, larger, upper


@op("Constant")
def constant(**attributes: Any) -> np.ndarray:
    check(len(attributes) == 1, "needs exactly one attribute")
    ((name, value),) = attributes.items()
    if "string" in name:
        raise UnsupportedError("the element type string is not supported")
    return value if isinstance(value, np.ndarray) else np.array(value, "int64" if "int" in name else "float32")


@op("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: np.ndarray | None = None) -> Value:
    if value is None:
        return values.full(numbers(shape), 0, "float32")
    filled = values.full(
        numbers(shape), number(narrow.held(value)), values.supported(narrow.holder_of(dtype_of(value)))
    )
    return narrow.converted(filled, dtype_of(value))


def _as_integers(*operands: Value) -> list[Value] | None:
    """Returns some floats as integers, if one is an open size and all are whole."""
    items = [each.items.item().whole if isinstance(each, Known) else number(each) for each in operands]
    if not is_open(*items) or not all(is_open(item) or (item is not None and item % 1 == 0) for item in items):
        return None
    return [whole_numbers(array_of(item)) for item in items]


@op("Range")
def range_(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    require_constants(start, limit, delta)
    if is_float(dtype_of(start)) and (whole := _as_integers(start, limit, delta)):
        return values.cast(range_(*whole), dtype_of(start))
    first, last, step = map(number, (start, limit, delta))
    check(step, "delta must not be 0")
    dtype = dtype_of(start)
    count = math.ceil((last - first) / step) if is_float(dtype) else values.span(first, last, step).length
    return indexed([larger(0, count)], dtype, lambda coords: coords[0].cast(wide(dtype)) * step + first)


@op("EyeLike")
def eye_like(x: Value, *, dtype: int = 0, k: int = 0) -> Value:
    check_rank(x, "the input", 2, 2)
    offset = max(-upper(x.shape[0]), min(k, upper(x.shape[1])))
    return indexed(x.shape, element_type(dtype) if dtype else dtype_of(x), lambda at: at[1].eq(at[0] + offset))


@op("Identity")
def identity(x: Value) -> Value:
    return x


@op("Shape")
def shape_(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return whole_numbers(array_of(x.shape[start:end]))


@op("Size")
def size_(x: Value) -> Value:
    return whole_numbers(array_of(size_of(x)))


@op("Reshape")
def reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    sizes = numbers(shape)
    problem = f"cannot reshape {list(x.shape)} to {sizes}"
    if not allowzero:
        check(0 not in sizes[len(x.shape) :], problem)
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    if -1 in sizes:
        rest = -math.prod(sizes)
        is_computed = flow.current().is_computed(rest, size_of(x))  # The run then checks that it divides.
        check(sizes.count(-1) == 1 and (is_computed or (rest > 0 and size_of(x) % rest == 0)), problem)
        sizes[sizes.index(-1)] = size_of(x) // rest
    return values.reshape(x, sizes)


@op("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    check(abs(axis) <= len(x.shape), f"axis {axis} is out of range for a tensor of {len(x.shape)} axes")
    return values.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@op("Squeeze")
def squeeze(x: Value, axes: Ints | None = None) -> Value:
    gone = axes_of(axes, len(x.shape)) or [
        axis for axis, size in enumerate(x.shape) if holds(size - 1) and holds(1 - size)
    ]
    check(all(x.shape[axis] == 1 for axis in gone), f"cannot squeeze the axes {gone} of {list(x.shape)}")
    return values.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in gone])


@op("Unsqueeze")
def unsqueeze(x: Value, axes: Ints) -> Value:
    shape = list(x.shape)
    for axis in sorted(axes_of(axes, len(shape) + len(numbers(axes)))):
        shape.insert(axis, 1)
    return values.reshape(x, shape)


@op("Expand")
def expand(x: Value, shape: Value) -> Value:
    return values.expand(x, numbers(shape))
