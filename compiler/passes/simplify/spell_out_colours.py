"""Writes a change of colour space as a pointwise op where a downscale reads it, so that skipped pixels cost nothing.

resize(matmul(x: 1080x1920x3, m: 3x3))    ->    resize(x[0]·m[0] + x[1]·m[1] + x[2]·m[2])
"""

from collections.abc import Sequence
from math import prod

from texelc.compiler.builder.index import Index
from texelc.compiler.builder.values import Val
from texelc.compiler.ir import ops, tensors
from texelc.compiler.ir.rewriting import replacing, rewrite
from texelc.compiler.ir.tensors import Tensor
from texelc.compiler.kernels.layers.runs import channel_axis, is_pointwise
from texelc.dialects import nn
from texelc.dialects.bindings import ir
from texelc.dialects.types import dtype_of, shape_of
from texelc.dialects.typical import typical

MAX_COLOURS = 4
MAX_STEPS = 8


def _is_downscaled(value: ir.Value) -> bool:
    """Tells whether, a few pointwise ops and views later, something gathers only a part of a tensor."""
    for _ in range(MAX_STEPS):
        users = {
            user.operation.parent.opview if ops.name_of(user) == "tensor.extract" else user for user in ops.users(value)
        }
        if (
            len(users) != 1
            or ops.name_of(user := users.pop()) not in (ops.GENERIC, "nn.reshape")
            or ops.is_anchor(user)
        ):
            return False
        if reads := ops.gathered(user).count(value):
            return reads * typical(ops.elements(user.result)) < typical(ops.elements(value))
        value = user.result
    return False


def _spell_out(op: ir.OpView) -> Tensor | None:
    is_plain = isinstance(op, nn.ConvOp | nn.MatmulOp)
    if not is_plain or dtype_of(op.result) != "float32" or not nn.is_constant(op.operands[1]):
        return None
    x, weight, axis = *map(Tensor.of, op.operands), channel_axis(op)
    if len(x.shape) != len(shape_of(op.result)):
        return None
    inputs, outputs = x.shape[axis], shape_of(op.result)[axis]
    is_small = max(inputs, outputs) <= MAX_COLOURS and prod(weight.shape) == inputs * outputs
    if not is_small or not is_pointwise(op) or not _is_downscaled(op.result):
        return None

    def element(at: Sequence[Index]) -> Val:
        def term(colour: int) -> Val:
            factor = matrix.at(at[axis], colour) if isinstance(op, nn.ConvOp) else matrix.at(colour, at[axis])
            return x.at(*at[:axis], colour, *at[axis + 1 :]) * factor

        return sum(map(term, range(1, inputs)), term(0))

    with replacing(op):
        matrix = tensors.reshape(weight, (outputs, inputs) if isinstance(op, nn.ConvOp) else (inputs, outputs))
        return tensors.indexed(shape_of(op.result), "float32", element)


def run(module: ir.Module) -> None:
    rewrite(module, _spell_out)
