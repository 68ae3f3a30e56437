"""Recognises GELU as exporters spell it out, in any order of its products, and makes it one activation.

x · (erf(x / √2) + 1) · 0.5    ->    one linalg.generic
"""

from math import isclose, sqrt

from texelc.compiler.builder.values import apply
from texelc.compiler.ir import tensors
from texelc.compiler.ir.rewriting import operands_of, replacing, rewrite, same, unscaled
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects.bindings import ir
from texelc.dialects.types import shape_of


def _recognise(op: ir.OpView) -> Tensor | None:
    outer: list[ir.OpView] = []
    product, half = unscaled(op.result, outer)
    for left, right in operands_of(product, "arith.mulf"):
        if isinstance(left, float) or isinstance(right, float):
            continue
        matched = [*outer, product.owner]
        (x, left_factor), (gate, right_factor) = unscaled(left, matched), unscaled(right, matched)
        for erf, one in operands_of(gate, "arith.addf"):
            for (argument,) in operands_of(erf, "math.erf"):
                if isinstance(argument, float) or not isinstance(one, float):
                    continue
                source, slope = unscaled(argument, matched)
                exact = (one, half * left_factor * right_factor) == (1, 0.5) and shape_of(x) == shape_of(op.result)
                if exact and same(source, x) and isclose(slope, sqrt(0.5), rel_tol=1e-3):
                    with replacing(op, [*matched, erf.owner, gate.owner]):
                        return tensors.pointwise(lambda v: v * (apply("math.erf", v * slope) + 1) * 0.5, Tensor.of(x))
    return None


def run(module: ir.Module) -> None:
    rewrite(module, _recognise)
