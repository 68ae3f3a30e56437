"""The values of an ONNX graph: tensors in the IR, or constants on the host. An empty one is always a constant.

Each function here folds its result if the operands are constants, and builds IR if not.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np

from texelc.compiler.builder.index import Index
from texelc.compiler.builder.rounding import ceil_div
from texelc.compiler.builder.values import Val
from texelc.compiler.importer.lowering import flow, scalars
from texelc.compiler.importer.lowering.scalars import Operand, Scalar, as_scalar
from texelc.compiler.importer.reading.limits import MAX_FOLDED, MAX_PINNED, checked_shape
from texelc.compiler.ir import tensors
from texelc.compiler.ir.tensors import Tensor
from texelc.compiler.ir.weights import WeightStore
from texelc.dialects.types import DTYPES, Shape, is_float
from texelc.runtime.common.errors import ModelError, UnsupportedError
from texelc.runtime.sizes.dim import NotGeneral, is_long, is_open, larger, upper

Value = Tensor | np.ndarray
Reader = Callable[..., Scalar]
"""Gives the element at some coordinates, which are clamped to the tensor."""

_MAX_HOST_TURNS = 256


@dataclass
class _Constants:
    store: WeightStore
    budget: int


_constants: ContextVar[_Constants] = ContextVar("constants")


@contextmanager
def importing(store: WeightStore, budget: int) -> Iterator[None]:
    """Puts weights in `store`, and folds up to `budget` elements."""
    token = _constants.set(_Constants(store, budget))
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        _constants.reset(token)


@functools.cache
def _name(dtype: np.dtype) -> str:
    return "string" if dtype.kind == "O" else dtype.name


def dtype_of(value: Value) -> str:
    return value.dtype if isinstance(value, Tensor) else _name(value.dtype)


def size_of(value: Value) -> int:
    return prod(value.shape)


def supported(dtype: str) -> str:
    if dtype not in DTYPES:
        raise UnsupportedError(f"the element type {dtype} is not supported")
    return dtype


def _compact(array: np.ndarray) -> np.ndarray:
    """The smallest array that broadcasts to this one, as far as its strides tell."""
    if all(stride or size == 1 for stride, size in zip(array.strides, array.shape, strict=True)):
        return array
    return array[tuple(slice(None if stride else 1) for stride in array.strides)]


def _without_repeats(array: np.ndarray) -> np.ndarray:
    """Does as `_compact` does, but also compares the elements of a mask, which exporters store spread out."""
    array = _compact(array)
    for axis in range(array.ndim if array.dtype == bool else 0):
        first = array.take([0], axis)
        array = first if (array == first).all() else array
    return array


def number_in(value: Value) -> Any:
    """The number that fills a constant, or None."""
    return compact.item() if isinstance(value, np.ndarray) and (compact := _compact(value)).size == 1 else None


def uniform(value: Value) -> Any:
    """As `number_in`, but looks at every element."""
    if isinstance(value, Tensor) or not value.size:
        return None
    compact = _compact(value)
    return compact.flat[0].item() if (compact == compact.flat[0]).all() else None


def constants(work: int, operands: Sequence[Value]) -> list[np.ndarray] | None:
    """The operands, if all are constants and the host can afford to compute `work` elements from them."""
    arrays = [operand for operand in operands if isinstance(operand, np.ndarray)]
    state = _constants.get()
    if len(arrays) < len(operands) or is_open(work):
        return None
    if work > MAX_PINNED and work > min(state.budget, max(MAX_FOLDED, sum(_compact(array).size for array in arrays))):
        return None
    state.budget -= work
    return arrays


def full(shape: Sequence[int], number: float, dtype: str) -> Value:
    """Returns a constant, unless the shape is open."""
    if not is_open(*(shape := checked_shape(shape))):
        return np.broadcast_to(scalars.as_array(number, dtype), shape)
    if not all(shape):
        return tensors.build("tensor.empty", shape, dtype)
    return tensors.fill(shape, dtype, scalars.as_array(number, dtype).item())


def tensor(value: Value, may_expand: bool = True) -> Tensor:
    """The value in the IR. Without `may_expand`, a constant that repeats along some axes is stored without them."""
    if isinstance(value, Tensor):
        return value
    dtype, compact = supported(dtype_of(value)), _compact(value)
    if not value.size:
        return tensors.build("tensor.empty", value.shape, dtype)
    if compact is value or (may_expand and constants(value.size, [value])):
        return tensors.weight(value, _constants.get().store)
    return tensors.pointwise(lambda x: x, tensor(compact), shape=value.shape)


def broadcast_shapes(*shapes: Sequence[int]) -> Shape:
    rank = max(map(len, shapes))
    result = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if size != 1 and result[axis] not in (1, size):
                raise ModelError(f"cannot broadcast {' with '.join(str(list(s)) for s in shapes if s)}")
            result[axis] = result[axis] if size == 1 else size
    return checked_shape(result)


def _trace(body: Callable[..., Operand], dtype: str, *arguments: Any) -> Val:
    token = scalars.on_device.set(True)
    try:
        return as_scalar(body(*arguments), dtype).val
    finally:
        scalars.on_device.reset(token)


def _evaluate(body: Callable[..., Operand], shape: Shape, dtype: str, *arguments: Any) -> np.ndarray:
    array: Any = as_scalar(body(*arguments), dtype).raw
    return array if array.shape == shape else np.broadcast_to(array, shape)


def pointwise(
    body: Callable[..., Operand], *operands: Value, dtype: str | None = None, shape: Sequence[int] = ()
) -> Value:
    """`body` of the operands' elements, broadcast with each other and `shape`, and cast to `dtype`.

    The default dtype is the first operand's. A constant of one number is inlined.
    """
    result = supported(dtype or dtype_of(operands[0]))
    shape = broadcast_shapes(shape, *(operand.shape for operand in operands))
    if 0 in shape:
        return full(shape, 0, result)
    compacts = [o if isinstance(o, Tensor) else _without_repeats(o) for o in operands]
    if arrays := constants(prod(broadcast_shapes(*(o.shape for o in compacts))), compacts):
        own = broadcast_shapes(*(array.shape for array in arrays)) if is_open(*shape) else shape
        with suppress(NotGeneral):  # the body may use an open size
            folded = _evaluate(body, own, result, *(Scalar(array, dtype_of(array)) for array in arrays))
            return _spread(folded, shape) if is_open(*shape) else folded
    inlined = [Scalar(o.reshape(()), dtype_of(o)) if _is_number(o) else None for o in compacts]  # type: ignore[union-attr]

    def build(*elements: Val) -> Val:
        loaded = (Scalar(element, element.dtype) for element in elements)
        return _trace(body, result, *(next(loaded) if number is None else number for number in inlined))

    inputs = [tensor(operand) for operand in compacts if not _is_number(operand)]
    return tensors.pointwise(build, *inputs, dtype=result, shape=shape)


def _spread(array: np.ndarray, shape: Shape) -> Value:
    """Broadcasts a constant to an open shape."""
    if (number := number_in(array)) is not None:
        return full(shape, number, dtype_of(array))
    return tensors.pointwise(lambda x: x, tensor(array), shape=shape)


def _is_number(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.size == 1


def _host_reader(array: np.ndarray) -> Reader:
    def read(*coords: Operand) -> Scalar:
        raws: list[Any] = [as_scalar(coord, "index").raw for coord in coords]
        at = tuple(np.minimum(np.maximum(raw, 0), size - 1) for raw, size in zip(raws, array.shape, strict=True))
        return Scalar(np.asarray(array[at]), dtype_of(array))

    return read


def _device_reader(source: Value) -> Reader:
    if (number := number_in(source)) is not None:
        return lambda *coords: as_scalar(number, dtype_of(source))
    held = tensor(source)

    def read(*coords: Operand) -> Scalar:
        pairs = zip(coords, held.shape, strict=True)
        return Scalar(held.at(*(as_scalar(coord, "index").val for coord, _ in pairs)), held.dtype)

    return read


def indexed(shape: Sequence[int], dtype: str, body: Callable[..., Operand], *sources: Value, turns: int = 1) -> Value:
    """`body(coords, *readers)` at each position, with a `Reader` for each source. It may `loop` `turns` times."""
    shape = checked_shape(shape)
    supported(dtype)
    if 0 in shape:
        return full(shape, 0, dtype)
    sources = tuple(
        source if size_of(source) else full([1] * len(source.shape), 0, dtype_of(source)) for source in sources
    )
    if upper(turns) <= _MAX_HOST_TURNS and (arrays := constants(prod(shape) * turns, sources)) is not None:
        grid = [Scalar(axis, "index") for axis in np.indices(shape, np.int64, sparse=True)]
        with suppress(NotGeneral):  # the body may use an open size
            return _evaluate(body, shape, dtype, grid, *map(_host_reader, arrays))
    return formula(shape, dtype, body, *sources)


def formula(shape: Sequence[int], dtype: str, body: Callable[..., Operand], *sources: Value) -> Tensor:
    """Does as `indexed` does, but never folds."""
    readers = [_device_reader(source) for source in sources]

    def build(coords: Sequence[Index]) -> Val:
        return _trace(body, dtype, [Scalar(coord, "index") for coord in coords], *readers)

    return tensors.indexed(shape, dtype, build)


def cast(value: Value, dtype: str) -> Value:
    return value if dtype_of(value) == dtype else pointwise(lambda x: x, value, dtype=dtype)


def widened(value: Value) -> Value:
    return cast(value, scalars.wide(dtype_of(value)))


def expand(value: Value, shape: Sequence[int]) -> Value:
    shape = broadcast_shapes(value.shape, shape)
    if size_of(value) == prod(shape):
        return reshape(value, shape)
    return pointwise(lambda x: x, value, shape=shape)


def reshape(value: Value, shape: Sequence[int]) -> Value:
    shape = checked_shape(shape)
    if flow.current().is_computed(prod(shape) - size_of(value)):
        return _reshape_if_equal(value, shape)
    if prod(shape) != size_of(value):
        raise ModelError(f"cannot reshape {list(value.shape)} to {list(shape)}")
    if shape == value.shape:
        return value
    if not all(shape):
        return full(shape, 0, dtype_of(value))
    if isinstance(value, np.ndarray):
        if (number := number_in(value)) is not None and not value.flags.c_contiguous:
            return full(shape, number, dtype_of(value))
        is_view = value.flags.c_contiguous or value.squeeze().shape == tuple(size for size in shape if size != 1)
        if is_view or constants(value.size, [value]):
            return value.reshape(shape)
    return tensors.reshape(tensor(value), shape)


def _reshape_if_equal(value: Value, shape: Shape) -> Value:
    """Only a run can tell whether two counts that depend on data are equal."""
    flow.current().require_equal(prod(shape), size_of(value))

    def body(at: list[Scalar], read: Reader) -> Scalar:
        return read(scalars.ravel(at, shape) if at else 0)

    return indexed(shape, dtype_of(value), body, reshape(value, [size_of(value)]))


def transpose(value: Value, order: Sequence[int]) -> Value:
    if not size_of(value):
        return full([value.shape[axis] for axis in order], 0, dtype_of(value))
    return tensors.transpose(value, order) if isinstance(value, Tensor) else value.transpose(order)


class Span(NamedTuple):
    """Some indices along an axis: a `range` whose start and length may be open."""

    start: int
    length: int
    step: int = 1


def span(start: int, stop: int, step: int = 1) -> Span:
    return Span(start, larger(0, ceil_div(stop - start, step) if step > 0 else ceil_div(start - stop, -step)), step)


def take(value: Value, ranges: Sequence[Span | range]) -> Value:
    """Returns the elements at some indices along each axis."""
    spans = [Span(each.start, len(each), each.step) if isinstance(each, range) else each for each in ranges]
    starts, shape = [each.start for each in spans], [each.length for each in spans]
    if 0 in shape:
        return full(shape, 0, dtype_of(value))
    steps = [each.step if is_long(each.length) else 1 for each in spans]
    if isinstance(value, np.ndarray) and not is_open(*starts, *shape):
        stops = (start + length * step for start, length, step in spans)
        return value[(*(slice(a, b if b >= 0 else None, n) for (a, _, n), b in zip(spans, stops, strict=True)), ...)]
    ends = (start + (upper(length) - 1) * step for start, length, step in zip(starts, shape, steps, strict=True))
    fits = not is_open(*starts) and all(end < upper(size) for end, size in zip(ends, value.shape, strict=True))
    if min(steps, default=1) > 0 and fits:
        return tensors.extract(tensor(value), starts, shape, steps)

    def body(coords: list[Scalar], read: Reader) -> Scalar:
        return read(*(coord * step + start for coord, step, start in zip(coords, steps, starts, strict=True)))

    return indexed(shape, dtype_of(value), body, value)


def part(value: Value, axis: int, start: int, stop: int, step: int = 1) -> Value:
    """A slice along one axis."""
    return take(value, replaced([Span(0, size) for size in value.shape], axis, span(start, stop, step)))


def row(value: Value, index: int, axis: int = 0) -> Value:
    """The elements at one index of an axis, which disappears."""
    return reshape(part(value, axis, index, index + 1), replaced(value.shape, axis))


def replaced(items: Sequence[Any], axis: int, *new: Any) -> list[Any]:
    """A shape or coordinates, with `new` in place of one axis."""
    return [*items[:axis], *new, *items[axis + 1 :]]


def concat(parts: Sequence[Value], axis: int) -> Value:
    first = parts[0]
    if any(replaced(each.shape, axis, 0) != replaced(first.shape, axis, 0) for each in parts):
        raise ModelError(f"cannot join {', '.join(str(list(p.shape)) for p in parts[:8])} along axis {axis}")
    shape = checked_shape(replaced(first.shape, axis, sum(each.shape[axis] for each in parts)))
    if arrays := constants(prod(shape), parts):
        return np.concatenate(arrays, axis)
    if not all(shape):
        return full(shape, 0, dtype_of(first))
    if upper(shape[axis]) != sum(upper(each.shape[axis]) for each in parts):
        return _concat_by_selecting(parts, axis, shape)
    return tensors.concat([tensor(each, may_expand=False) for each in parts if size_of(each)], axis)


def _concat_by_selecting(parts: Sequence[Value], axis: int, shape: Shape) -> Value:
    """`tensor.concat` needs capacities that add up, which those of `x[:n]` and `x[n:]` do not."""

    def body(at: list[Scalar], first: Reader, *others: Reader) -> Scalar:
        element = first(*at)
        for read, start in zip(others, itertools.accumulate(each.shape[axis] for each in parts), strict=False):
            element = scalars.select(at[axis] >= start, read(*replaced(at, axis, at[axis] - start)), element)
        return element

    return indexed(shape, dtype_of(parts[0]), body, *parts)


def stack(parts: Sequence[Value], axis: int) -> Value:
    return concat([reshape(each, (*each.shape[:axis], 1, *each.shape[axis:])) for each in parts], axis)


def pad(value: Value, before: Sequence[int], after: Sequence[int], number: float) -> Value:
    """Surrounds a value with a number. No amount is negative."""
    shape = checked_shape([sum(sizes) for sizes in zip(before, value.shape, after, strict=True)])
    if shape == value.shape:
        return value
    if not size_of(value):
        return full(shape, number, dtype_of(value))
    if arrays := constants(prod(shape), [value]):
        return np.pad(arrays[0], list(zip(before, after, strict=True)), constant_values=number)
    return tensors.pad(tensor(value), before, after, number)


REDUCTIONS: dict[str, tuple[np.ufunc, Callable[..., Any]]] = {
    "add": (np.add, operator.add),
    "mul": (np.multiply, operator.mul),
    "max": (np.maximum, scalars.maximum),
    "min": (np.minimum, scalars.minimum),
}
_LOGICAL = {"max": operator.or_, "min": operator.and_}


def reduce(value: Value, axes: Sequence[int], kind: str) -> Value:
    """Combines along `axes`, which disappear. `kind` is "add", "mul", "max" or "min"."""
    dtype, (ufunc, combine) = dtype_of(value), REDUCTIONS[kind]
    initial = dict(zip(REDUCTIONS, (0, 1, *scalars.extremes(dtype)), strict=True))[kind]
    shape = [size for axis, size in enumerate(value.shape) if axis not in axes]
    if not size_of(value):
        return full(shape, initial, dtype)
    if prod(shape) == size_of(value):
        return reshape(value, shape)
    if arrays := constants(size_of(value), [value]):
        # numpy adds pairwise only along the last axis.
        return np.asarray(ufunc.reduce(arrays[0], tuple(axes), "float64" if is_float(dtype) else dtype)).astype(dtype)
    combine = _LOGICAL[kind] if dtype == "bool" else combine
    return tensors.reduce(
        tensor(value), axes, initial, lambda total, x: combine(Scalar(total, dtype), Scalar(x, dtype)).val
    )
