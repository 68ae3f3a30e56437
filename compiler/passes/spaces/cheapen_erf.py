"""On a GPU, replaces erf, and on a mobile one exp and tanh too, by short formulas where their errors cannot show.

    erf(y)    ->    2 / (1 + exp2(-y · (a + b·y² + c·y⁴))) - 1

A mobile GPU's library takes hundreds of instructions for each. docs/precision.md states the errors.
"""

import functools
import math
from collections.abc import Callable

from texelc.compiler.builder.values import Val, apply, building, select
from texelc.compiler.ir import ops
from texelc.compiler.ir.dataflow import Dataflow
from texelc.compiler.ir.module import options_of, target_of
from texelc.dialects.bindings import ir
from texelc.dialects.types import dtype_of

_COEFFICIENTS = -3.254833, -0.301285, 0.0055697
_LAST_SQUARE = 16
"""Erf is 1 from here on, and the polynomials would turn back."""
_LOG_OF_REST = (
    -4.53511129e-5,
    4.45445912e-4,
    -1.48924207e-3,
    -7.74953049e-4,
    0.0282539595,
    -0.148481742,
    -0.918416381,
    -1.62790859,
)
"""This polynomial, highest power first, is `log2(1 - erf(y)) / y` from 0 to 4."""
_SMALL = 1 / 64
"""Below this, tanh is its argument to within a sixth of a half's last place."""


def _erf_for_half(y: Val) -> Val:
    square, (a, b, c) = apply("arith.minnumf", y * y, _LAST_SQUARE), _COEFFICIENTS
    return 2 / (apply("math.exp2", y * ((square * c + b) * square + a)) + 1) - 1


def _erf_for_gelu(y: Val) -> Val:
    size = apply("math.absf", y)
    near = apply("arith.minnumf", size, math.sqrt(_LAST_SQUARE))
    slope = functools.reduce(
        lambda total, term: total * near + term, _LOG_OF_REST[2:], near * _LOG_OF_REST[0] + _LOG_OF_REST[1]
    )
    return apply("math.copysign", 1 - apply("math.exp2", slope * size), y)


def _exp(x: Val) -> Val:
    return apply("math.exp2", x * math.log2(math.e))


def _tanh(x: Val) -> Val:
    return select(apply("math.absf", x) < _SMALL, x, 1 - 2 / (_exp(x * 2) + 1))


def _formula(op: ir.OpView, is_mobile: bool, in_halves: bool) -> Callable[[Val], Val] | None:
    name = ops.name_of(op)
    if name == "math.erf" and in_halves:
        return _erf_for_half
    if name == "math.erf" and is_mobile:  # Where 1 is added, only the absolute error counts.
        adds = (
            ops.name_of(user) == "arith.addf" and 1 in map(ops.scalar_constant, user.operands)
            for user in ops.users(op.result)
        )
        return _erf_for_gelu if all(adds) else None
    return {"math.exp": _exp, "math.tanh": _tanh}.get(name) if is_mobile and in_halves else None


def run(module: ir.Module) -> None:
    if (kind := target_of(module).kind) == "cpu":
        return
    for dispatch in Dataflow(module).dispatches.values():
        in_halves = options_of(module).precision == "fp16" and dtype_of(dispatch.output) == "float16"
        for op in [each for outer in dispatch.ops for each in ops.nested(outer) if len(each.results) == 1]:
            if dtype_of(op.result) == "float32" and (formula := _formula(op, kind == "mobile", in_halves)):
                with building(op.operation.block, before=op), op.location:
                    op.result.replace_all_uses_with(formula(Val.of(op.operands[0])).value)
                op.erase()
