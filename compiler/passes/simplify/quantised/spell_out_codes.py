"""Writes the quantising and dequantising of activations as pointwise ops, so that they fuse as any others do.

    quantize(sums · factors + bias)    ->    low_byte(clamp(sums · factors' + bias') + 1.5·2²³)

Adding 1.5·2²³ rounds to a whole number, with ties to even, and leaves it in the float's low bits. The same trick
backwards spares dequantising a conversion, which is slow on a GPU. Between quantised
layers, the division by the scale becomes a multiplication or folds into constants. Elsewhere it stays a division.
"""

import operator
from functools import partial

from texelc.compiler.builder.values import Val, apply, create, maximum, minimum
from texelc.compiler.ir import ops, tensors
from texelc.compiler.ir.module import target_of
from texelc.compiler.ir.quantized import Quantized, number, number_in
from texelc.compiler.ir.rewriting import operands_of, replacing, rewrite
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects import nn
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.types import is_float, shape_of

_ROUNDER = 1.5 * 2**23
_ROUNDER_BITS = 0x4B400000
_NEARBY = 6
"""The search for a quantised layer goes back through so many pointwise ops."""
_SCALES = 1e-30, 1e30
"""The reciprocal of a scale between these is a normal float."""


def _follows_codes(value: ir.Value, steps: int = _NEARBY) -> bool:
    if isinstance(op := value.owner, ir.Block):
        return False
    if ops.traits_of(op).is_product:
        return nn.BYTES in op.attributes or isinstance(op.operands[0].owner, nn.DequantizeOp)
    if isinstance(op, nn.DequantizeOp):
        return not nn.is_constant(op.codes)
    is_pointwise = ops.name_of(op) == ops.GENERIC and not ops.is_reduction(op)
    return is_pointwise and steps > 0 and any(_follows_codes(each, steps - 1) for each in ops.tensor_inputs(op))


def _with_constant(value: ir.Value, name: str) -> tuple[ir.Value, Tensor] | None:
    """Returns the other operand and the constant, if `value` is this op of the two, and nothing else reads it."""
    for other, constant in operands_of(value, name) if len(ops.users(value)) == 1 else ():
        if isinstance(other, ir.Value) and isinstance(constant, ir.Value) and nn.is_constant(constant):
            return (other, Tensor.of(constant)) if shape_of(other) == shape_of(value) else None
    return None


def _divided(value: ir.Value, scale: float) -> Tensor:
    if scale == 1:
        return Tensor.of(value)
    if not _SCALES[0] < scale < _SCALES[1] or not _follows_codes(value):
        return tensors.pointwise(lambda x: x / scale, Tensor.of(value))
    biased = _with_constant(value, "arith.addf")
    if not (scaled := _with_constant(biased[0] if biased else value, "arith.mulf")):
        return tensors.pointwise(lambda x: x * (1 / scale), Tensor.of(value))
    result = Tensor.of(scaled[0])
    for combine, found in (operator.mul, scaled), (operator.add, biased):
        if found:
            result = tensors.pointwise(combine, result, tensors.derive("div", found[1].shape, found[1], number(scale)))
    return result


def _rounded(op: ir.OpView, x: Val, on_cpu: bool) -> Val:
    """Returns a quotient that is clamped to the codes of an `nn.quantize`, plus `_ROUNDER`.

    NaN has no code, so each kind of device takes the form of clamping that is one instruction there.
    """
    least = -128.0 * get(op, "signed") - get(op, "zero")
    if on_cpu:
        return minimum(maximum(x, least), least + 255) + _ROUNDER
    return apply("arith.minnumf", apply("arith.maxnumf", x, least), least + 255) + _ROUNDER


def _quantize(on_cpu: bool, op: ir.OpView) -> Tensor | None:
    if not isinstance(op, nn.QuantizeOp):
        return None

    def code(x: Val) -> Val:
        bits = create("arith.bitcast", "int32", 1, [_rounded(op, x, on_cpu)])
        return bits + zero if (zero := get(op, "zero")) else bits

    with replacing(op):
        return tensors.pointwise(code, _divided(op.input, get(op, "scale")), dtype="int8")


def _dequantize(op: ir.OpView) -> Tensor | None:
    x = Quantized.of(op.result)
    if x is None or nn.is_constant(x.codes.value) or x.codes.dtype != "int8" or max(x.blocks, default=1) > 1:
        return None
    scale = None if x.scales is None else number_in(x.scales)

    def whole(code: Val) -> Val:
        return code if is_float(code.dtype) else code.cast("int8" if x.signed else "uint8").cast("int32")

    def centred(code: Val) -> Val:
        if x.signed or x.dtype != "float32":
            return (whole(code) - x.zero if x.zero else whole(code)).cast(x.dtype)
        return create("arith.bitcast", x.dtype, 1, [whole(code) + _ROUNDER_BITS]) - (_ROUNDER + x.zero)

    def element(code: Val, *parameters: Val) -> Val:
        value = centred(code)
        value = value - whole(parameters[-1]).cast(x.dtype) if x.zeros else value
        return value if x.scales is None else value * (parameters[0] if scale is None else scale)

    with replacing(op):
        return tensors.pointwise(element, x.codes, *x.parameters[scale is not None :], dtype=x.dtype)


def run(module: ir.Module) -> None:
    rewrite(module, partial(_quantize, target_of(module).kind == "cpu"))
    rewrite(module, _dequantize)
