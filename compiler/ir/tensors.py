"""Builds tensor-level IR at the insertion point. The importer and the passes both write with it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np

from texelc.compiler.builder.control import holds
from texelc.compiler.builder.index import Index, variable, within
from texelc.compiler.builder.values import Operand, Val, as_val, building, constant, create, select
from texelc.compiler.ir.weights import WeightStore, fingerprint, memory_order
from texelc.dialects import nn
from texelc.dialects.attributes import to_attribute
from texelc.dialects.bindings import ir
from texelc.dialects.types import Shape, describe, tensor_type, value_type
from texelc.runtime.sizes.dim import is_open, upper

AxisMap = tuple[int | None, ...]
"""For each axis of an operand, the loop that indexes it. None stands for index 0."""
_WITH_OPTIONAL_OPERANDS = (
    *("nn.derive", "nn.dequantize", "nn.folded_norm"),
    *("nn.attention", "nn.ragged_attention", "nn.expert_matmul"),
)


@dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor in the IR. Its `dtype` says whether integers are signed, which the IR's type does not."""

    value: ir.Value
    shape: Shape
    dtype: str

    @staticmethod
    def of(value: ir.Value) -> Tensor:
        return Tensor(value, *describe(value.type))

    def at(self, *coords: Operand) -> Val:
        """One element, inside the body of `indexed`. Kernels never read outside the tensor."""
        indices = [as_val(coord).cast("index").value for coord in coords]
        op = ir.Operation.create("tensor.extract", [value_type(self.dtype)], [self.value, *indices])
        return Val(op.result, self.dtype)


def build(
    name: str,
    shape: Sequence[int],
    dtype: str,
    operands: Sequence[Tensor | None] = (),
    **attributes: Any,
) -> Tensor:
    """An op with one result and no region, such as "nn.conv". None is an optional operand left out."""
    converted = {key: to_attribute(value) for key, value in attributes.items()}
    if name in _WITH_OPTIONAL_OPERANDS:
        converted["operandSegmentSizes"] = ir.DenseI32ArrayAttr.get([int(o is not None) for o in operands])
    values = [operand.value for operand in operands if operand is not None]
    return Tensor(ir.Operation.create(name, [tensor_type(shape, dtype)], values, converted).result, tuple(shape), dtype)


def result(first: Tensor, number: int, shape: Sequence[int], dtype: str) -> Tensor:
    """Returns a further result of the op that gives `first`."""
    return build("nn.result", shape, dtype, [first], number=number)


def weight(array: np.ndarray, store: WeightStore) -> Tensor:
    """Puts an array, which must never change afterwards, in the store and names it.

    The transpose of an array stays a transpose in the IR, so that the passes can tell that the two are one weight.
    """
    key, bound, is_finite = fingerprint(array)
    order = memory_order(array)
    store[key] = array.transpose(order)
    flags: dict[str, Any] = {} if is_finite else {nn.NOT_FINITE: True}
    stored = build("nn.weight", store[key].shape, array.dtype.name, key=key, bound=bound, **flags)
    return transpose(stored, [order.index(axis) for axis in range(array.ndim)])


def derive(kind: str, shape: Sequence[int], lhs: Tensor, rhs: Tensor | None = None, axes: Shape = ()) -> Tensor:
    return build("nn.derive", shape, lhs.dtype, [lhs, rhs], kind=kind, axes=axes)


def cast_constant(constant: Tensor, dtype: str) -> Tensor:
    return build("nn.derive", constant.shape, dtype, [constant, None], kind="cast", axes=())


@functools.cache
def _affine_map(loops: int, axes: AxisMap) -> ir.Attribute:
    results = [ir.AffineConstantExpr.get(0) if axis is None else ir.AffineDimExpr.get(axis) for axis in axes]
    return ir.AffineMapAttr.get(ir.AffineMap.get(loops, 0, results))


@functools.cache
def _iterators(loops: int, kept: AxisMap) -> ir.Attribute:
    kinds = ("parallel" if loop in kept else "reduction" for loop in range(loops))
    return ir.ArrayAttr.get([ir.Attribute.parse(f"#linalg.iterator_type<{kind}>") for kind in kinds])


def generic(
    loops: int,
    inputs: Sequence[tuple[Tensor, AxisMap]],
    output: tuple[Tensor, AxisMap],
    body: Callable[..., Operand],
) -> Tensor:
    """A `linalg.generic`. The body gets an element of each input and then of the output."""
    operands, initial = [*inputs, output], output[0]
    attributes = {
        "indexing_maps": ir.ArrayAttr.get([_affine_map(loops, axes) for _, axes in operands]),
        "iterator_types": _iterators(loops, output[1]),
        "operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(inputs), 1]),
    }
    values = [tensor.value for tensor, _ in operands]
    op = ir.Operation.create("linalg.generic", [initial.value.type], values, attributes, regions=1)
    block = op.regions[0].blocks.append(*(value_type(tensor.dtype) for tensor, _ in operands))
    with building(block):
        elements = [Val(value, tensor.dtype) for value, (tensor, _) in zip(block.arguments, operands, strict=True)]
        result = as_val(body(*elements), initial.dtype).cast(initial.dtype)
        ir.Operation.create("linalg.yield", operands=[result.value])
    return Tensor(op.result, initial.shape, initial.dtype)


def _parallel(
    shape: Sequence[int], dtype: str, inputs: Sequence[tuple[Tensor, AxisMap]], body: Callable[..., Operand]
) -> Tensor:
    output = build("tensor.empty", shape, dtype), tuple(range(len(shape)))
    return generic(len(shape), inputs, output, lambda *elements: body(*elements[:-1]))


def pointwise(
    body: Callable[..., Operand], *operands: Tensor, dtype: str | None = None, shape: Sequence[int] = ()
) -> Tensor:
    """`body` of the operands' elements, broadcast with each other and `shape` as numpy does.

    The result is cast to `dtype`, by default the first operand's.
    """
    columns = zip_longest(*(each[::-1] for each in (shape, *(operand.shape for operand in operands))), fillvalue=1)
    shape = tuple(next((size for size in column if size != 1), 1) for column in columns)[::-1]

    def axes(operand: Tensor) -> AxisMap:
        sizes = enumerate(operand.shape, len(shape) - len(operand.shape))
        return tuple(axis if size == shape[axis] else None for axis, size in sizes)

    return _parallel(shape, dtype or operands[0].dtype, [(o, axes(o)) for o in operands], body)


def indexed(shape: Sequence[int], dtype: str, body: Callable[..., Operand], *operands: Tensor) -> Tensor:
    """`body(coords, *elements)` at each position. It may read any tensor with `Tensor.at`, and may `fold`."""

    def at_position(*elements: Val) -> Operand:
        coords: list[Index] = [
            variable(create("linalg.index", "index", 1, [], dim=to_attribute(axis)), 0, size - 1 if size else 0)
            for axis, size in enumerate(shape)
        ]
        return body(coords, *elements)

    return pointwise(at_position, *operands, dtype=dtype, shape=shape)


def fill(shape: Sequence[int], dtype: str, number: float) -> Tensor:
    return _parallel(shape, dtype, [], lambda: number)


def reduce(source: Tensor, axes: Sequence[int], initial: float, combine: Callable[[Val, Val], Operand]) -> Tensor:
    """Folds `combine(total, element)` over `axes`, which disappear. f16 is totalled in f32.

    The schedule may split the work if `combine` is a single add, multiply, maximum, minimum, and, or or.
    """
    loops = tuple(range(len(source.shape)))
    kept = tuple(axis for axis in loops if axis not in axes)
    start = fill([source.shape[axis] for axis in kept], source.dtype, initial)
    return generic(len(loops), [(source, loops)], (start, kept), lambda element, total: combine(total, element))


def reshape(source: Tensor, shape: Sequence[int]) -> Tensor:
    if tuple(shape) == source.shape:
        return source
    if nn.is_constant(source.value):
        return derive("reshape", shape, source)
    return build("nn.reshape", shape, source.dtype, [source])


def transpose(source: Tensor, order: Sequence[int]) -> Tensor:
    """Axis `i` of the result is axis `order[i]` of the source."""
    order = tuple(order)
    if order == tuple(range(len(order))):
        return source
    shape = [source.shape[axis] for axis in order]
    if nn.is_constant(source.value):
        return derive("transpose", shape, source, axes=order)
    return _parallel(shape, source.dtype, [(source, tuple(map(order.index, range(len(order)))))], lambda x: x)


def extract(source: Tensor, starts: Sequence[int], shape: Sequence[int], steps: Sequence[int] = ()) -> Tensor:
    """A slice. Steps are positive, and 1 by default."""
    if tuple(shape) == source.shape:
        return source
    return build(
        "tensor.extract_slice",
        shape,
        source.dtype,
        [source],
        static_offsets=ir.DenseI64ArrayAttr.get(list(starts)),
        static_sizes=ir.DenseI64ArrayAttr.get(list(map(upper, shape))),
        static_strides=ir.DenseI64ArrayAttr.get(list(steps) or [1] * len(shape)),
        operandSegmentSizes=ir.DenseI32ArrayAttr.get([1, 0, 0, 0]),
    )


MAX_CONCAT = 16
"""Longer concatenations become trees, since drivers limit a kernel's arguments."""


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    if len(parts) > MAX_CONCAT:
        return concat([concat(parts[i : i + MAX_CONCAT], axis) for i in range(0, len(parts), MAX_CONCAT)], axis)
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return build("tensor.concat", shape, parts[0].dtype, parts, dim=axis)


def pad(source: Tensor, before: Sequence[int], after: Sequence[int], number: float) -> Tensor:
    """Surrounds a tensor with a constant. No amount is negative."""
    if not any((*before, *after)):
        return source
    shape = tuple(map(sum, zip(before, source.shape, after, strict=True)))
    if is_open(*before, *after):

        def element(coords: Sequence[Index]) -> Val:
            at = [coord - amount for coord, amount in zip(coords, before, strict=True)]
            inside = within(at, source.shape)
            return select(holds(inside), source.at(*at), number) if inside else source.at(*at)

        return indexed(shape, source.dtype, element)
    attributes = {
        "static_low": ir.DenseI64ArrayAttr.get(list(before)),
        "static_high": ir.DenseI64ArrayAttr.get(list(after)),
        "operandSegmentSizes": ir.DenseI32ArrayAttr.get([1, 0, 0]),
    }
    op = ir.Operation.create("tensor.pad", [tensor_type(shape, source.dtype)], [source.value], attributes, regions=1)
    with building(op.regions[0].blocks.append(*[value_type("index")] * len(shape))):
        ir.Operation.create("tensor.yield", operands=[constant(number, source.dtype).value])
    return Tensor(op.result, shape, source.dtype)
