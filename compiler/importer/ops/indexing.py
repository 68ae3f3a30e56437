"""Ops that read or write at indices held in a tensor."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from texelc.compiler.importer.lowering import scalars as s
from texelc.compiler.importer.lowering import values
from texelc.compiler.importer.lowering.caches import Cache
from texelc.compiler.importer.lowering.indices import Allowed, along, lengths_up_to, position, unless_failed
from texelc.compiler.importer.lowering.registry import axis_of, check, check_choice, check_rank, check_shape, number, op
from texelc.compiler.importer.lowering.scalars import Scalar, select
from texelc.compiler.importer.lowering.scattering import as_matrices, grid_axes, scatter, set_grid
from texelc.compiler.importer.lowering.values import Reader, Value, dtype_of, indexed, replaced, reshape
from texelc.dialects.types import is_float, is_unsigned


@op("Gather")
def gather(data: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = axis_of(axis, len(data.shape))
    return taken(data, indices, axis, along(data.shape[axis]).for_tensor(indices))


def taken(data: Value, indices: Value, axis: int, allowed: Allowed | None = None) -> Value:
    """Gathers along an axis. Indices that the compiler has made itself need no `allowed` to check them."""
    size, end = data.shape[axis], axis + len(indices.shape)
    shape, allowed = replaced(data.shape, axis, *indices.shape), allowed or replace(along(size), is_proven=True)
    if values.size_of(indices) == 1 and (index := values.number_in(indices)) is not None:
        return reshape(values.row(data, index + size * (index < 0), axis), shape)

    def body(at: list[Scalar], read: Reader, read_index: Reader) -> Scalar:
        index = read_index(*at[axis:end])
        element = read(*at[:axis], position(allowed.checked(index), size), *at[end:])
        return unless_failed(element, [allowed.holds(index)])

    return indexed(shape, dtype_of(data), body, data, indices)


def _check_elements(data: Value, indices: Value, axis: int) -> None:
    check_rank(indices, "indices", len(data.shape), len(data.shape))
    pairs = zip(replaced(indices.shape, axis), replaced(data.shape, axis), strict=True)
    check(all(a <= b for a, b in pairs), f"indices {list(indices.shape)} exceed data {list(data.shape)}")


@op("GatherElements")
def gather_elements(data: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = axis_of(axis, len(data.shape))
    _check_elements(data, indices, axis)
    allowed = along(data.shape[axis]).for_tensor(indices)

    def body(at: list[Scalar], read: Reader, read_index: Reader) -> Scalar:
        index = read_index(*at)
        element = read(*replaced(at, axis, position(allowed.checked(index), data.shape[axis])))
        return unless_failed(element, [allowed.holds(index)])

    return indexed(indices.shape, dtype_of(data), body, data, indices)


class _Addresses:
    """The last axis of some indices holds one for each of several axes, of the given sizes."""

    def __init__(self, indices: Value, sizes: Sequence[int]) -> None:
        columns = (indices[..., place] if isinstance(indices, np.ndarray) else indices for place in range(len(sizes)))
        self._axes = [(size, along(size).for_tensor(column)) for size, column in zip(sizes, columns, strict=True)]

    def at(self, read_index: Reader, at: Sequence[Scalar]) -> tuple[list[Scalar], list[Scalar]]:
        """Returns the coordinates of one address, and whether each is valid."""
        found = [(read_index(*at, place), *axis) for place, axis in enumerate(self._axes)]
        coords = [position(allowed.checked(index), size) for index, size, allowed in found]
        return coords, [allowed.holds(index) for index, _, allowed in found]


@op("GatherND")
def gather_nd(data: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    check_rank(indices, "indices", max(batch_dims, 0) + 1)
    outer, end = len(indices.shape) - 1, batch_dims + indices.shape[-1]
    check_rank(data, "data", end)
    check(batch_dims >= 0 and data.shape[:batch_dims] == indices.shape[:batch_dims], "the batch axes differ")
    addresses = _Addresses(indices, data.shape[batch_dims:end])

    def body(at: list[Scalar], read: Reader, read_index: Reader) -> Scalar:
        coords, verdicts = addresses.at(read_index, at[:outer])
        return unless_failed(read(*at[:batch_dims], *coords, *at[outer:]), verdicts)

    return indexed((*indices.shape[:-1], *data.shape[end:]), dtype_of(data), body, data, indices)


def _positions(indices: Value, size: int) -> Value:
    allowed = along(size).for_tensor(indices)
    return values.pointwise(lambda index: position(allowed.checked(index), size), indices, dtype="int32")


def _scatter(data: Value, positions: Value, updates: Value, reduction: str) -> Value:
    check_choice("reduction", reduction, ("none", "add", "mul", "max", "min", "mean"))
    if reduction != "mean":
        return scatter(data, positions, updates, "set" if reduction == "none" else reduction)
    dtype = dtype_of(data)
    check(dtype != "bool", "truth values have no mean")
    wide = s.wide(dtype) if is_float(dtype) else "uint64" if is_unsigned(dtype) else "int64"
    sums = scatter(values.cast(data, wide), positions, values.cast(updates, wide), "add")
    ones = [values.full(each.shape, 1, "int32") for each in (data, updates)]

    def mean(total: Scalar, count: Scalar) -> Scalar:
        return total / count if is_float(dtype) else total / count - (total % count < 0).cast(wide)

    return values.pointwise(mean, sums, scatter(ones[0], positions, ones[1], "add"), dtype=dtype)


@op("Scatter", "ScatterElements")
def scatter_elements(data: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none") -> Value:
    axis = axis_of(axis, len(data.shape))
    _check_elements(data, indices, axis)
    check_shape(updates, "updates", indices.shape)
    missing = replaced([a - b for a, b in zip(data.shape, indices.shape, strict=True)], axis, 0)
    positions = values.pad(_positions(indices, data.shape[axis]), [0] * len(missing), missing, -1)
    operands = data, positions, values.pad(updates, [0] * len(missing), missing, 0)
    matrices, positions, updates = (as_matrices(each, axis, axis + 1) for each in operands)
    return reshape(_scatter(matrices, positions, updates, reduction), data.shape)


@op("ScatterND")
def scatter_nd(data: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    check_rank(indices, "indices", 1)
    outer, depth = len(indices.shape) - 1, indices.shape[-1]
    check_rank(data, "data", max(depth, 1))
    check_shape(updates, "updates", (*indices.shape[:-1], *data.shape[depth:]))
    if reduction == "none" and (lines := grid_axes(indices)):
        return set_grid(data, list(map(_positions, lines, data.shape)), updates)
    addresses = _Addresses(indices, data.shape[:depth])

    def body(at: list[Scalar], read_index: Reader) -> Scalar:
        target, _ = addresses.at(read_index, at)
        return select(s.inside(target, data.shape[:depth]), s.ravel(target, data.shape[:depth]) if depth else 0, -1)

    positions = as_matrices(indexed(indices.shape[:-1], "int32", body, indices), 0, outer)
    result = _scatter(as_matrices(data, 0, depth), positions, as_matrices(updates, 0, outer), reduction)
    return reshape(result, data.shape)


@op("TensorScatter")
def tensor_scatter(
    cache: Value, update: Value, write_indices: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    check_choice("mode", mode, ("linear", "circular"))
    axis = axis_of(axis, len(cache.shape))
    check_rank(update, "update", len(cache.shape))
    size, length = cache.shape[axis], update.shape[axis]
    check_shape(update, "update", replaced(cache.shape, axis, min(size, length)))
    starts = values.full(cache.shape[:1], 0, "int64") if write_indices is None else write_indices
    check_shape(starts, "write_indices", cache.shape[:1])
    if mode == "linear":
        starts = Allowed(0, size - length, f"leaves no room for {length} rows in a cache of {size}").all_of(starts)
    if isinstance(cache, Cache) and mode == "linear" and axis and length:
        return cache.write_rows(update, axis, starts, size)

    def body(at: list[Scalar], read: Reader, read_update: Reader, read_start: Reader) -> Scalar:
        offset = at[axis] - read_start(at[0])
        offset = (offset % size + size) % size if mode == "circular" else offset
        return select(s.inside([offset], [length]), read_update(*replaced(at, axis, offset)), read(*at))

    return indexed(cache.shape, dtype_of(cache), body, cache, update, starts)


@op("OneHot")
def one_hot(indices: Value, depth: Value, levels: Value, *, axis: int = -1) -> Value:
    axis, size = axis_of(axis, len(indices.shape) + 1), int(number(depth))
    check_shape(levels, "values", [2])

    def body(at: list[Scalar], read_index: Reader, read_level: Reader) -> Scalar:
        index = read_index(*replaced(at, axis))
        index = s.clip(s.widen(index), -size - 1, size) if is_float(index.dtype) else index
        index = s.minimum(index.cast("uint64"), size) if is_unsigned(index.dtype) else index
        return select(position(index, size).eq(at[axis]), read_level(1), read_level(0))

    return indexed((*indices.shape[:axis], size, *indices.shape[axis:]), dtype_of(levels), body, indices, levels)


@op("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    check_rank(x, "the input", 2)
    check({batch_axis, time_axis} == {0, 1}, "batch_axis and time_axis must be 0 and 1, in either order")
    check_shape(lengths, "sequence_lens", [x.shape[batch_axis]])
    lengths = lengths_up_to(x.shape[time_axis]).all_of(lengths)

    def body(at: list[Scalar], read: Reader, read_length: Reader) -> Scalar:
        length, time = read_length(at[batch_axis]).cast("index"), at[time_axis]
        return read(*replaced(at, time_axis, select(time < length, length - 1 - time, time)))

    return indexed(x.shape, dtype_of(x), body, x, lengths)
