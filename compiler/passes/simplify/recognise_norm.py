"""Recognises layer norm and RMS norm as exporters spell them out.

d = x - mean(x);  d / sqrt(mean(d·d) + ε)    ->    nn.norm(x) {center = true}
x · (1 / sqrt(mean(x·x) + ε))                ->    nn.norm(x) {center = false}

The root may be inverted before or after it is taken, or be a power of -½. Casts between float types may lie anywhere.
"""

from collections.abc import Iterator
from math import isclose

from texelc.compiler.ir import ops, tensors
from texelc.compiler.ir.rewriting import Term, operands_of, replacing, rewrite, same, summed_axis, uncast, unscaled
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects.bindings import ir
from texelc.dialects.types import dtype_of, shape_of


def _mean(value: Term, matched: list[ir.OpView]) -> tuple[ir.Value, int] | None:
    """Returns the source and the axis, if `value` is a mean along one axis that it keeps."""
    if (reshape := ops.producer(uncast(value), "nn.reshape")) is None:
        return None
    total, factor = unscaled(uncast(reshape.input), matched)
    op = ops.producer(uncast(total), ops.GENERIC)
    if op is None or (axis := summed_axis(op)) is None:
        return None
    source = op.operands[0]
    shape = list(shape_of(source))
    count, shape[axis] = shape[axis], 1
    if tuple(shape) != shape_of(value) or not isclose(factor * count, 1, rel_tol=1e-7):
        return None
    matched.append(op)
    return source, axis


def _operands(value: Term, name: str) -> list[list[Term]]:
    return operands_of(uncast(value), name)


def _same(lhs: Term, rhs: Term) -> bool:
    return same(uncast(lhs), uncast(rhs))


def _inverted(value: Term) -> list[Term]:
    return [x for one, x in _operands(value, "arith.divf") if isinstance(one, float) and one == 1]


def _over_roots(value: ir.Value) -> Iterator[tuple[Term, Term, list[Term]]]:
    """Yields each way to read `value` as one term over the square root of another, with the values in between."""
    for numerator, root in operands_of(value, "arith.divf"):
        yield from ((numerator, square, [root]) for (square,) in _operands(root, "math.sqrt"))
    for numerator, factor in operands_of(value, "arith.mulf"):
        for root in _inverted(factor):
            yield from ((numerator, square, [factor, root]) for (square,) in _operands(root, "math.sqrt"))
        for (inverse,) in _operands(factor, "math.sqrt"):
            yield from ((numerator, square, [factor, inverse]) for square in _inverted(inverse))
        for square, exponent in _operands(factor, "math.powf"):
            if isinstance(exponent, float) and exponent == -0.5:
                yield numerator, square, [factor]


def _recognise(op: ir.OpView) -> Tensor | None:
    for deviation, shifted, between in _over_roots(op.result):
        for variance, epsilon in _operands(shifted, "arith.addf"):
            matched = [value.owner for value in between]
            if not isinstance(epsilon, float) or (mean := _mean(variance, matched)) is None:
                continue
            squares, axis = mean
            if not any(_same(a, deviation) and _same(b, a) for a, b in _operands(squares, "arith.mulf")):
                continue
            if shape_of(deviation) != shape_of(op.result):
                continue
            matched += [squares.owner, shifted.owner]
            source, dtype = deviation, dtype_of(op.result)
            for x, x_mean in _operands(deviation, "arith.subf"):
                centring: list[ir.OpView] = [uncast(deviation).owner]
                if (inner := _mean(x_mean, centring)) and _same(inner[0], x) and inner[1] == axis:
                    source, matched = x, centring + matched
            with replacing(op, matched):
                x, center = Tensor.of(source), source != deviation
                norm = tensors.build("nn.norm", x.shape, x.dtype, [x], axis=axis, epsilon=epsilon, center=center)
                return norm if x.dtype == dtype else tensors.pointwise(lambda element: element, norm, dtype=dtype)
    return None


def run(module: ir.Module) -> None:
    rewrite(module, _recognise)
