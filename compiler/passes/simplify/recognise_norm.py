"""Recognises layer norm and RMS norm as exporters spell them out.

d = x - mean(x);  d / sqrt(mean(d·d) + ε)    ->    nn.norm(x) {center = true}
x · (1 / sqrt(mean(x·x) + ε))                ->    nn.norm(x) {center = false}
"""

from math import isclose

from texelc.compiler.ir import ops, tensors
from texelc.compiler.ir.rewriting import Term, operands_of, replacing, rewrite, same, summed_axis, unscaled
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects.bindings import ir
from texelc.dialects.types import shape_of


def _mean(value: Term, matched: list[ir.OpView]) -> tuple[ir.Value, int] | None:
    """The source and the axis, if `value` is a mean along one axis that it keeps."""
    if (reshape := ops.producer(value, "nn.reshape")) is None:
        return None
    total, factor = unscaled(reshape.input, matched)
    op = ops.producer(total, ops.GENERIC)
    if op is None or (axis := summed_axis(op)) is None:
        return None
    source = op.operands[0]
    shape = list(shape_of(source))
    count, shape[axis] = shape[axis], 1
    if tuple(shape) != shape_of(value) or not isclose(factor * count, 1, rel_tol=1e-7):
        return None
    matched.append(op)
    return source, axis


def _quotients(value: ir.Value) -> list[tuple[Term, Term, list[ir.OpView]]]:
    """Each way to read `value` as a numerator over a denominator, with the ops in between."""
    found: list[tuple[Term, Term, list[ir.OpView]]] = [(a, b, []) for a, b in operands_of(value, "arith.divf")]
    for numerator, inverse in operands_of(value, "arith.mulf"):
        for one, denominator in operands_of(inverse, "arith.divf"):
            if isinstance(one, float) and one == 1:
                found.append((numerator, denominator, [inverse.owner]))
    return found


def _recognise(op: ir.OpView) -> Tensor | None:
    for deviation, root, matched in _quotients(op.result):
        for (shifted,) in operands_of(root, "math.sqrt"):
            for variance, epsilon in operands_of(shifted, "arith.addf"):
                if not isinstance(epsilon, float) or (mean := _mean(variance, matched)) is None:
                    continue
                squares, axis = mean
                if not any(same(a, deviation) and same(b, a) for a, b in operands_of(squares, "arith.mulf")):
                    continue
                if shape_of(deviation) != shape_of(op.result):
                    continue
                matched += [squares.owner, shifted.owner, root.owner]
                source = deviation
                for x, x_mean in operands_of(deviation, "arith.subf"):
                    centring: list[ir.OpView] = [deviation.owner]
                    if (inner := _mean(x_mean, centring)) and same(inner[0], x) and inner[1] == axis:
                        source, matched = x, centring + matched
                with replacing(op, matched):
                    x = Tensor.of(source)
                    center = source != deviation
                    return tensors.build("nn.norm", x.shape, x.dtype, [x], axis=axis, epsilon=epsilon, center=center)
    return None


def run(module: ir.Module) -> None:
    rewrite(module, _recognise)
