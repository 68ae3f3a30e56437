"""Reorders the filters of a convolution before a pixel shuffle, so that each pixel's channels are stored together.

    shuffle(conv(x, w: [c0p0 c0p1 c1p0 c1p1]))    ->    interleave(conv(x, w: [c0p0 c1p0 c0p1 c1p1]))

A *phase* is a position among the pixels that one pixel becomes. A bias or an activation may lie between the two.
"""

from math import prod

from texelc.compiler.ir import ops, tensors
from texelc.compiler.ir.rewriting import has_one_user, permutation, replacing, rewrite
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects import nn
from texelc.dialects.bindings import ir
from texelc.dialects.types import shape_of
from texelc.runtime.sizes.dim import is_open

Use = tuple[ir.OpView, int, int]
"""An op, the number of one of its operands, and the axis along which that has an element for each filter."""


def _constants_by_filter(end: ir.Value) -> list[Use] | None:
    """Returns all that tells filters apart, if a tensor comes pointwise from convolutions that nothing else reads."""
    found: list[Use] = []
    steps, waiting = list[ir.OpView](), [end]
    while waiting:
        if (op := waiting.pop().owner) in steps:
            continue
        steps.append(op)
        if isinstance(op, nn.ConvOp) and nn.is_constant(op.weight) and shape_of(op.weight)[0] == 1:
            found.append((op, 1, 1))
            continue
        if ops.name_of(op) != ops.GENERIC or any(ops.name_of(each) == "linalg.index" for each in ops.nested(op)):
            return None
        *maps, output = ops.axis_maps(op)
        if ops.is_reduction(op) or ops.gathered(op):
            return None
        for number, (operand, axes) in enumerate(zip(op.operands, maps, strict=False)):
            if output[1] not in axes:
                continue
            if nn.is_constant(operand):
                found.append((op, number, axes.index(output[1])))
            elif axes == output:
                waiting.append(operand)
            else:
                return None
    users = (user for op in steps[1:] for user in ops.users(op.result))
    is_private = has_one_user(end) and all(user in steps and ops.name_of(user) == ops.GENERIC for user in users)
    return found if is_private else None


def _by_phase(constant: Tensor, axis: int, phases: int) -> Tensor:
    before, size, after = prod(constant.shape[:axis]), constant.shape[axis], prod(constant.shape[axis + 1 :])
    apart = tensors.reshape(constant, (before, size // phases, phases, after))
    return tensors.reshape(tensors.transpose(apart, (0, 2, 1, 3)), constant.shape)


def _order(op: ir.OpView) -> Tensor | None:
    moved = permutation(op.result)
    if moved is None or (split := ops.producer(moved[0], "nn.reshape")) is None or len(shape_of(split.input)) != 4:
        return None
    (batch, _, *space), (*outer, height, width) = shape_of(split.input), shape_of(split.result)
    if tuple(moved[1]) != (0, 1, 4, 2, 5, 3) or [outer[0], height, width] != [batch, *space] or is_open(*outer[1:]):
        return None
    _, channels, *factors = outer
    if channels == 1 or not has_one_user(split.result) or not (uses := _constants_by_filter(split.input)):
        return None
    for user, number, axis in uses:
        with replacing(user):
            user.operands[number] = _by_phase(Tensor.of(user.operands[number]), axis, prod(factors)).value
    with replacing(op, [split]):
        apart = tensors.reshape(Tensor.of(split.input), (batch, *factors, channels, *space))
        return tensors.transpose(apart, (0, 3, 4, 1, 5, 2))


def run(module: ir.Module) -> None:
    rewrite(module, _order)
