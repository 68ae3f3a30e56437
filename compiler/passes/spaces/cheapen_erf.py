"""On a GPU, replaces erf by a short formula in each dispatch whose result is stored in half.

    erf(y)    ->    2 / (1 + exp2(-y · (a + b·y² + c·y⁴))) - 1

It is off by at most 7e-5, a seventh of the step between two halves below 1, and takes half the instructions.
"""

from texelc.compiler.builder.values import Val, apply, building
from texelc.compiler.ir import ops
from texelc.compiler.ir.dataflow import Dataflow
from texelc.compiler.ir.module import options_of, target_of
from texelc.dialects.bindings import ir
from texelc.dialects.types import dtype_of

_COEFFICIENTS = -3.254833, -0.301285, 0.0055697
_LAST_SQUARE = 16
"""Erf is 1 from here on, and the polynomial would turn back."""


def _erf(y: Val) -> Val:
    square, (a, b, c) = apply("arith.minnumf", y * y, _LAST_SQUARE), _COEFFICIENTS
    return 2 / (apply("math.exp2", y * ((square * c + b) * square + a)) + 1) - 1


def run(module: ir.Module) -> None:
    if target_of(module).kind == "cpu" or options_of(module).precision != "fp16":
        return
    for dispatch in Dataflow(module).dispatches.values():
        inner = (
            [each for op in dispatch.ops for each in ops.nested(op)] if dtype_of(dispatch.output) == "float16" else []
        )
        for op in inner:
            if ops.name_of(op) == "math.erf" and dtype_of(op.result) == "float32":
                with building(op.operation.block, before=op), op.location:
                    op.result.replace_all_uses_with(_erf(Val.of(op.operands[0])).value)
                op.erase()
