"""Joins chains of reshapes, and of transposes.

reshape(reshape(x))            ->    reshape(x)
transpose(transpose(x, p), q)  ->    transpose(x, p∘q)
"""

from texelc.compiler.ir import ops, tensors
from texelc.compiler.ir.rewriting import permutation, replacing, rewrite
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects.bindings import ir
from texelc.dialects.types import shape_of


def _join(op: ir.OpView) -> Tensor | None:
    if ops.name_of(op) == "nn.reshape" and (first := ops.producer(op.input, "nn.reshape")) is not None:
        with replacing(op, [first]):
            return tensors.reshape(Tensor.of(first.input), shape_of(op.result))
    if (outer := permutation(op.result)) and (inner := permutation(outer[0])):
        with replacing(op, [outer[0].owner]):
            return tensors.transpose(Tensor.of(inner[0]), [inner[1][axis] for axis in outer[1]])
    return None


def run(module: ir.Module) -> None:
    rewrite(module, _join)
