"""Bounds the values of tensors by interval arithmetic, whatever the model's inputs are.

An input may hold anything, infinities too. Finite bounds arise at clips, sigmoids, norms and softmaxes, and pass
through the next few layers. A range says nothing of NaN.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from texelc.compiler.ir import ops
from texelc.compiler.ir.module import body_of
from texelc.compiler.ir.quantized import number_in
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects import nn
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.types import dtype_of, is_float, shape_of
from texelc.runtime.sizes.dim import upper


class Range(NamedTuple):
    low: float
    high: float

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)


ANY = Range(-math.inf, math.inf)
ZERO = Range(0, 0)
Ranges = Mapping[ir.Value, Range]


def _around(magnitude: float) -> Range:
    return Range(-magnitude, magnitude)


def _spanning(numbers: Iterable[float]) -> Range:
    found = list(numbers)
    return ANY if any(map(math.isnan, found)) else Range(min(found), max(found))


def _union(*ranges: Range) -> Range:
    return _spanning(end for each in ranges for end in each)


def _add(lhs: Range, rhs: Range) -> Range:
    return _spanning([lhs.low + rhs.low, lhs.high + rhs.high])


def _negate(x: Range) -> Range:
    return Range(-x.high, -x.low)


def _multiply(lhs: Range, rhs: Range) -> Range:
    return _spanning(a * b for a in lhs for b in rhs)


def _divide(lhs: Range, rhs: Range) -> Range:
    return _multiply(lhs, Range(1 / rhs.high, 1 / rhs.low)) if rhs.low > 0 or rhs.high < 0 else ANY


_SCALAR_RULES: dict[str, Callable[..., Range]] = {
    "arith.addf": _add,
    "arith.subf": lambda lhs, rhs: _add(lhs, _negate(rhs)),
    "arith.mulf": _multiply,
    "arith.divf": _divide,
    "arith.negf": _negate,
    "arith.maximumf": lambda lhs, rhs: Range(max(lhs.low, rhs.low), max(lhs.high, rhs.high)),
    "arith.minimumf": lambda lhs, rhs: Range(min(lhs.low, rhs.low), min(lhs.high, rhs.high)),
    "arith.select": lambda _, first, second: _union(first, second),
    "math.exp": lambda _: Range(0, math.inf),
    **dict.fromkeys(("math.erf", "math.tanh", "math.sin", "math.cos"), lambda _: _around(1)),
}


def _of_body(op: ir.OpView, tensors: Ranges) -> Range:
    """Follows the scalar ops of a pointwise `linalg.generic`."""
    inputs = zip(body_of(op).arguments, op.operands, strict=True)
    known = {argument: tensors.get(tensor, ANY) for argument, tensor in inputs}

    def range_of(value: ir.Value) -> Range:
        number = ops.scalar_constant(value)
        return _spanning([number]) if isinstance(number, float) else known.get(value, ANY)

    for scalar in body_of(op).operations:
        if ops.name_of(scalar) == "tensor.extract":
            known[scalar.result] = _union(tensors.get(scalar.operands[0], ANY), ZERO)
        elif rule := _SCALAR_RULES.get(ops.name_of(scalar)):
            known[scalar.result] = rule(*map(range_of, scalar.operands))
    return range_of(ops.yielded(op))


def of_result(op: ir.OpView, tensors: Ranges) -> Range:
    """Returns the range of an op's result, given those that are known of other tensors."""
    name, operands = ops.name_of(op), [tensors.get(each, ANY) for each in op.operands]
    if dtype_of(op.result) != "float32":
        return ANY
    if name == ops.GENERIC:
        return ANY if ops.is_reduction(op) else _of_body(op, tensors)
    if ops.only_moves(op) or name == "tensor.concat":
        return _union(*operands[: len(ops.tensor_inputs(op))])
    if name == "nn.conv":
        return _around(_multiply(*operands).magnitude * math.prod(map(upper, shape_of(op.weight)[2:])))
    if name == "nn.matmul":
        return _around(_multiply(*operands).magnitude * upper(shape_of(op.lhs)[-1]))
    if name == "nn.norm" and get(op, "epsilon") > 0:
        return _around(math.sqrt(upper(shape_of(op.input)[get(op, "axis")])))
    if name == "nn.softmax" and not get(op, "log"):
        return Range(0, 1)
    return _union(operands[2], ZERO) if name == "nn.attention" else ANY


def of_constant(constant: ir.Value) -> Range:
    op = constant.owner
    if not is_float(dtype_of(constant)) or not nn.is_constant(constant):
        return ANY
    if isinstance(op, nn.WeightOp):
        return ANY if get(op, nn.NOT_FINITE, False) else _around(get(op, "bound"))
    if (number := number_in(Tensor.of(constant))) is not None:
        return _spanning([number])
    rules: dict[str, Callable[..., Range]] = {"add": _add, "mul": _multiply, "div": _divide}
    rules |= dict.fromkeys(("reshape", "transpose", "broadcast", "concat", "interleave"), _union)
    return rule(*map(of_constant, op.operands)) if (rule := rules.get(get(op, "kind"))) else ANY
