"""Gives a `linalg.generic` one more loop, over the states of a batch."""

from collections.abc import Mapping, Sequence

from texelc.compiler.batching.padding import Padding
from texelc.compiler.builder.values import Val, building_apart, create, minimum
from texelc.compiler.ir import ops, tensors
from texelc.compiler.ir.module import body_of
from texelc.compiler.ir.rewriting import copy_op
from texelc.compiler.ir.tensors import AxisMap, Tensor
from texelc.dialects.attributes import get, put, to_attribute
from texelc.dialects.bindings import ir
from texelc.dialects.types import Shape, shape_of


def _loop(number: int) -> Val:
    return create("linalg.index", "index", 1, [], dim=to_attribute(number))


def _for_one_state(inner: ir.OpView, shape: Shape, padding: Padding, batched: Mapping[ir.Value, Tensor]) -> Val | None:
    """Makes an op in the body of a generic of `shape` see only its own state. Returns what replaces it, if anything."""
    name = ops.name_of(inner)
    if name == "linalg.index":
        put(inner, "dim", get(inner, "dim") + 1)
    elif name == "size.value" and padding.is_ragged(size := get(inner, "value")):
        return padding.own(size, _loop(0))
    elif name == "tensor.extract" and (source := inner.operands[0]) in batched:
        state, pairs = _loop(0), zip(map(Val.of, list(inner.operands)[1:]), shape_of(source), strict=True)
        coords = [minimum(at, padding.own(size - 1, state)) if padding.is_ragged(size) else at for at, size in pairs]
        return batched[source].at(state, *coords)
    elif name == ops.CHECK and padding.is_ragged(*shape):
        inside = padding.inside(_loop(0), [_loop(1 + axis) for axis in range(len(shape))], shape)
        inner.operands[1] = (Val.of(inner.operands[1]) | ~inside).value  # type: ignore[operator]
    return None


def with_state_loop(
    op: ir.OpView, inputs: Sequence[Tensor], output: Tensor, padding: Padding, batched: Mapping[ir.Value, Tensor]
) -> Tensor:
    """Returns the op on these operands, which may be batched or not. No check of it fails in the padding."""

    def axes(tensor: Tensor, own: AxisMap) -> AxisMap:
        return (0,) * (len(tensor.shape) - len(own)) + tuple(None if loop is None else loop + 1 for loop in own)

    def body(*elements: Val) -> Val:
        copies = dict(zip(body_of(op).arguments, (each.value for each in elements), strict=True))
        for inner in list(body_of(op).operations)[:-1]:
            copy_op(inner, copies)
        return Val.of(copies.get(ops.yielded(op), ops.yielded(op)))

    *operands, result = (
        (each, axes(each, own)) for each, own in zip([*inputs, output], ops.axis_maps(op), strict=True)
    )
    new = tensors.generic(len(op.attributes["iterator_types"]) + 1, operands, result, body)
    for inner in list(ops.nested(new.value.owner)):
        with building_apart(ir.InsertionPoint(inner)), inner.location:
            replacement = _for_one_state(inner, shape_of(op.result), padding, batched)
        if replacement is not None:
            inner.result.replace_all_uses_with(replacement.value)
            inner.erase()
    return new
