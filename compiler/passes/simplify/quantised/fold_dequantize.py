"""Applies the reshapes and transposes of a quantised weight to its codes and scales, so that it stays packed.

transpose(dequantize(codes, scales))    ->    dequantize(transpose(codes), transpose(scales))
"""

from texelc.compiler.ir import ops
from texelc.compiler.ir.diagnostics import remark
from texelc.compiler.ir.quantized import Quantized
from texelc.compiler.ir.rewriting import permutation, replacing, rewrite
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects.bindings import ir
from texelc.dialects.types import shape_of


def _fold(op: ir.OpView) -> Tensor | None:
    if ops.name_of(op) not in ("nn.reshape", ops.GENERIC) or (weight := Quantized.weight(op.operands[0])) is None:
        return None
    with replacing(op, [op.operands[0].owner]):
        if transpose := permutation(op.result):
            return weight.transposed(transpose[1]).build()
        if ops.name_of(op) == ops.GENERIC:
            return None
        if reshaped := weight.reshaped(shape_of(op.result)):
            return reshaped.build()
    remark(op, "the weight is reshaped as it is read: the new axes cut across the blocks of its scales")
    return None


def run(module: ir.Module) -> None:
    rewrite(module, _fold)
