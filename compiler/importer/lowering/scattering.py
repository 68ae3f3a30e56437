"""Combines updates into a tensor, at positions that another tensor holds."""

import functools
import itertools
import operator
from collections.abc import Sequence
from math import prod

import numpy as np

from texelc.compiler.importer.lowering import scalars, values
from texelc.compiler.importer.lowering.scalars import Scalar, select
from texelc.compiler.importer.lowering.values import Reader, Value, cast, dtype_of, pointwise, reshape, size_of
from texelc.compiler.ir import ops, tensors
from texelc.compiler.ir.rewriting import repeats
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects.attributes import get
from texelc.runtime.sizes.dim import is_long, is_open

SMALL_TABLE = 1 << 16
TABLE_GROWTH = 8
"""A table of each element's update may be that small, or so many times as large as the positions that it replaces."""


def scatter(data: Value, positions: Value, updates: Value, kind: str) -> Value:
    """Does as `nn.scatter`, for any element type. Each operand has three axes."""
    dtype = dtype_of(data)
    if not size_of(data) or not size_of(updates):
        return data
    if arrays := values.constants(size_of(data) + size_of(updates), [data, positions, updates]):
        return _on_host(arrays[0], arrays[1], arrays[2], kind)
    if kind == "set" and isinstance(positions, np.ndarray) and (last := _last_updates(data, positions)) is not None:
        return _gathered(data, last, updates)
    if dtype == "bool":
        logical = {"add": "max", "mul": "min"}.get(kind, kind)
        return cast(scatter(cast(data, "int8"), positions, cast(updates, "int8"), logical), dtype)
    if dtype.startswith("u") and kind in ("max", "min"):
        # Flipping the top bit maps the unsigned order onto the signed one.
        signed, top = dtype[1:], scalars.extremes(dtype[1:])[0]
        data, updates = (pointwise(lambda x: x.cast(signed) ^ top, v, dtype=signed) for v in (data, updates))
        return pointwise(lambda x: x ^ top, scatter(data, positions, updates, kind), dtype=dtype)
    return tensors.build("nn.scatter", data.shape, dtype, [*map(values.tensor, (data, positions, updates))], kind=kind)


def grid_axes(indices: Value) -> list[Value] | None:
    """Returns the indices along each axis, if ScatterND's are all their combinations, as when a slice is assigned."""
    *outer, depth = indices.shape
    if depth != len(outer) or depth < 2 or not size_of(indices):
        return None
    if isinstance(indices, np.ndarray):
        columns: list[Value] = [indices[..., axis : axis + 1] for axis in range(depth)]
    elif (concat := ops.producer(indices.value, "tensor.concat")) and get(concat, "dim") == depth == len(
        concat.operands
    ):
        columns = [Tensor.of(each) for each in concat.operands]
    else:
        return None

    def is_same_along(column: Value, axis: int) -> bool:
        if isinstance(column, np.ndarray):
            return bool((column == column.take([0], axis)).all())
        return not is_long(column.shape[axis]) or repeats(column.value, axis)

    def line(axis: int) -> Value:
        def body(at: list[Scalar], read: Reader) -> Scalar:
            return read(*(at[0] if each == axis else 0 for each in range(depth + 1)))

        return cast(values.indexed([outer[axis]], dtype_of(columns[axis]), body, columns[axis]), dtype_of(indices))

    is_grid = all(is_same_along(columns[axis], other) for axis, other in itertools.permutations(range(depth), 2))
    return list(map(line, range(depth))) if is_grid else None


def set_grid(data: Value, positions: Sequence[Value], updates: Value) -> Value:
    """Replaces the elements at all combinations of some positions along the first axes. Each fetches its own update."""

    def last_updates(size: int, own: Value) -> Value:
        column = 1, own.shape[0], 1
        numbers = values.indexed(column, "int32", lambda at: at[1])
        return reshape(scatter(values.full((1, size, 1), -1, "int32"), reshape(own, column), numbers, "max"), [size])

    def body(at: list[Scalar], read: Reader, read_update: Reader, *read_last: Reader) -> Scalar:
        numbers = [each(coord) for each, coord in zip(read_last, at, strict=False)]
        is_updated = functools.reduce(operator.and_, (number >= 0 for number in numbers))
        return select(is_updated, read_update(*numbers, *at[len(numbers) :]), read(*at))

    return values.indexed(data.shape, dtype_of(data), body, data, updates, *map(last_updates, data.shape, positions))


def as_matrices(value: Value, first: int, end: int) -> Value:
    """Joins the axes before `first`, those from there to `end`, and the rest."""
    return reshape(value, [prod(each) for each in (value.shape[:first], value.shape[first:end], value.shape[end:])])


def _on_host(data: np.ndarray, positions: np.ndarray, updates: np.ndarray, kind: str) -> np.ndarray:
    result, rows = data.copy(), np.broadcast_to(positions, updates.shape)
    matrices, _, columns = np.nonzero(is_valid := (rows >= 0) & (rows < data.shape[1]))
    if kind == "set":
        result[matrices, rows[is_valid], columns] = updates[is_valid]
    else:
        values.REDUCTIONS[kind][0].at(result, (matrices, rows[is_valid], columns), updates[is_valid])
    return result


def _last_updates(data: Value, positions: np.ndarray) -> np.ndarray | None:
    """Returns the number of the last update of each position, or -1. Returns None if that table would be too large."""
    shape = positions.shape[0], data.shape[1], positions.shape[2]
    if is_open(*shape) or prod(shape) > max(SMALL_TABLE, TABLE_GROWTH * positions.size):
        return None
    numbers = np.broadcast_to(np.arange(positions.shape[1], dtype=np.int32)[:, None], positions.shape)
    return _on_host(np.full(shape, -1, np.int32), positions, numbers, "max")


def _gathered(data: Value, last: np.ndarray, updates: Value) -> Value:
    """With constant positions each element can fetch its own update, which fuses with the ops around it."""

    def body(at: list[Scalar], read: Reader, read_last: Reader, read_update: Reader) -> Scalar:
        number = read_last(at[0], at[1], at[2] if is_long(last.shape[2]) else 0)
        return select(number >= 0, read_update(at[0], number, at[2]), read(*at))

    return values.indexed(data.shape, dtype_of(data), body, data, last, updates)
