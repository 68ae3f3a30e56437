"""Recognises log-softmax spelled out, whose own kernel keeps the precision of results near zero.

x - log(sum(exp(x)))    ->    nn.softmax(x) {log = true}
"""

from texelc.compiler.ir import ops, tensors
from texelc.compiler.ir.rewriting import Term, arithmetic, operands_of, replacing, rewrite, same, summed_axis
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects.bindings import ir
from texelc.dialects.types import shape_of


def _unconverted(value: Term, conversion: str) -> Term:
    """A sum of f16 is taken in f32, between two conversions."""
    name, terms = arithmetic(value)
    return terms[0] if name == conversion else value


def _recognise(op: ir.OpView) -> Tensor | None:
    for x, logarithm in operands_of(op.result, "arith.subf"):
        for (kept,) in operands_of(logarithm, "math.log"):
            reshape = ops.producer(kept, "nn.reshape")
            total = reshape and ops.producer(_unconverted(reshape.input, "arith.truncf"), ops.GENERIC)
            if total is None or (axis := summed_axis(total)) is None:
                continue
            powers = _unconverted(total.operands[0], "arith.extf")
            if not any(same(exponent, x) for (exponent,) in operands_of(powers, "math.exp")):
                continue
            source = Tensor.of(x)
            rows = tuple(1 if each == axis else size for each, size in enumerate(source.shape))
            if shape_of(logarithm) == rows and source.shape == shape_of(op.result) == shape_of(total.operands[0]):
                with replacing(op, [powers.owner, total, logarithm.owner]):
                    return tensors.build("nn.softmax", source.shape, source.dtype, [source], axis=axis, log=1)
    return None


def run(module: ir.Module) -> None:
    rewrite(module, _recognise)
