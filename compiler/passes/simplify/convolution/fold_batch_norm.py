"""Folds a constant scale and shift per channel into the convolution before them.

(conv(x, w) + b) · s + t    ->    conv(x, w·s) + (b·s + t)
"""

from texelc.compiler.ir import ops, tensors
from texelc.compiler.ir.diagnostics import remark
from texelc.compiler.ir.rewriting import has_one_user, operands_of, replacing, rewrite
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects import nn
from texelc.dialects.bindings import ir
from texelc.dialects.types import dtype_of, shape_of


def _per_channel(value: ir.Value, name: str) -> tuple[ir.Value, Tensor] | None:
    """The operands of `value`, if it is this op of a tensor and one constant for each channel."""
    for source, constant in operands_of(value, name):
        if isinstance(source, float) or isinstance(constant, float) or not nn.is_constant(constant):
            continue
        shape, sizes = shape_of(source), shape_of(constant)
        channels = (1, *shape[1:2], *[1] * (len(shape) - 2))
        if shape == shape_of(value) and (1,) * (len(shape) - len(sizes)) + sizes == channels:
            return source, Tensor.of(constant)
    return None


def _combine(kind: str, lhs: Tensor, rhs: Tensor) -> Tensor:
    return tensors.derive(kind, lhs.shape, lhs, tensors.reshape(rhs, lhs.shape))


def _fold(op: ir.OpView) -> Tensor | None:
    scaled = _per_channel(op.result, "arith.mulf")
    found = scaled or _per_channel(op.result, "arith.addf")
    if found is None or dtype_of(op.result) == "float16":
        return None
    source, constant = found
    result, bias = _per_channel(source, "arith.addf") or (source, None)
    conv = ops.producer(result, "nn.conv")
    if conv is None or not (scaled or bias):
        return None
    if not (has_one_user(source) and has_one_user(result) and nn.is_constant(conv.weight)):
        remark(op, "not folded into the convolution, whose result has another reader or whose weight is computed")
        return None
    output = Tensor.of(result)
    if scaled:
        with ir.InsertionPoint(op), conv.location:
            weight = Tensor.of(conv.weight)
            scale = tensors.reshape(constant, (*weight.shape[:2], *[1] * (len(weight.shape) - 2)))
            operands = [Tensor.of(conv.input), tensors.derive("mul", weight.shape, weight, scale)]
            window = {name: conv.attributes[name] for name in ("strides", "dilations", "pads")}
            with replacing(op, [conv]):
                output = tensors.build("nn.conv", output.shape, output.dtype, operands, **window)
    if bias is None:
        return output
    with replacing(op, [source.owner]):
        return tensors.pointwise(lambda x, b: x + b, output, _combine("mul" if scaled else "add", bias, constant))


def run(module: ir.Module) -> None:
    rewrite(module, _fold)
