"""Recognises attention, so that its scores never reach memory.

    matmul(softmax(matmul(q, kᵀ) · s + bias), v)    ->    nn.attention(q, k, v, bias) {scale = s}

Exporters put more between the two products: several biases, masks that select, casts, reshapes of the batch axes, and
a guard that turns a row of NaN weights into zeros. All of these may come in any order. The first product may have a
soft cap, or a scale for each head. The second may be transposed, with the values first.
"""

import operator
from dataclasses import dataclass, field, replace

from texelc.compiler.builder.values import Val, constant, select
from texelc.compiler.ir import ops, tensors
from texelc.compiler.ir.diagnostics import remark
from texelc.compiler.ir.rewriting import (
    Term,
    arithmetic,
    operands_of,
    permutation,
    replacing,
    rewrite,
    same,
    uncast,
    unscaled,
)
from texelc.compiler.ir.tensors import Tensor
from texelc.compiler.kernels.views.view import working_dtype
from texelc.dialects import nn
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.types import Shape, describe, dtype_of, shape_of
from texelc.runtime.sizes.dim import is_open

MAX_DEPTH = 256
"""A work-item keeps a whole query and a whole result in private memory."""
MAX_STEPS = 10
_IS_NAN = 13, 14
"""A float compares unequal to itself, or unordered with itself, only if it is NaN."""


@dataclass(frozen=True)
class _Bias:
    """It is added to scores of some `shape`, times `factor`. A mask puts `factor` where it equals `hides`."""

    value: ir.Value
    shape: Shape
    factor: float
    hides: bool | None = None

    def after(self, earlier: Tensor | None, scores: Shape, dtype: str) -> Tensor:
        """Returns the bias that has the effect of an `earlier` one and then of this one."""
        own = _with_batch(Tensor.of(self.value), self.shape, scores)
        if earlier is None and self.hides is None and self.factor == 1:
            return own

        def element(value: Val, before: Val | None = None) -> Val:
            if self.hides is None:
                scaled = value.cast(dtype) if self.factor == 1 else value.cast(dtype) * self.factor
                return scaled if before is None else before.cast(dtype) + scaled
            sides = constant(self.factor, dtype), constant(0, dtype) if before is None else before.cast(dtype)
            return select(value, *(sides if self.hides else sides[::-1]))

        return tensors.pointwise(element, own, *filter(None, [earlier]), dtype=dtype)


@dataclass
class _Match:
    passed: list[ir.OpView] = field(default_factory=list)
    biases: list[_Bias] = field(default_factory=list)
    scale: float = 1.0
    is_guarded: bool = False
    cap: float | None = None
    row_scales: ir.Value | None = None


def _with_batch(tensor: Tensor, old: Shape, new: Shape) -> Tensor:
    """Turns a tensor that broadcasts to the batch axes of `old` into one that does to those of `new`."""
    if old[:-2] == new[:-2] or all(size == 1 for size in tensor.shape[:-2]):
        return tensor if len(tensor.shape) <= len(new) else tensors.reshape(tensor, tensor.shape[-2:])
    whole = (*old[:-2], *tensor.shape[-2:])
    spread = tensor if tensor.shape == whole else tensors.pointwise(lambda x: x, tensor, shape=whole)
    return tensors.reshape(spread, (*new[:-2], *tensor.shape[-2:]))


def _unchanged(value: ir.Value) -> ir.Value | None:
    """Returns the operand of a cast or of a reshape of the batch axes."""
    if (reshape := ops.producer(value, "nn.reshape")) is not None:
        return reshape.input if shape_of(reshape.input)[-2:] == shape_of(value)[-2:] else None
    source = next(iter(operands_of(value, "arith.extf") + operands_of(value, "arith.truncf")), [None])[0]
    return source if _is_like(source, value) and "float64" not in (dtype_of(source), dtype_of(value)) else None


def _is_like(term: Term, value: ir.Value) -> bool:
    return isinstance(term, ir.Value) and shape_of(term) == shape_of(value)


def _softmax_of(weights: ir.Value, match: _Match) -> ir.OpView | None:
    for _ in range(MAX_STEPS):
        match.passed.append(weights.owner)
        if ops.name_of(weights.owner) == "nn.softmax":
            is_plain = not get(weights.owner, "log") and get(weights.owner, "axis") == len(shape_of(weights)) - 1
            return weights.owner if is_plain else None
        if (source := _unchanged(weights)) is None:
            test, zero, source = (operands_of(weights, "arith.select") or [[None] * 3])[0]
            name, sides = arithmetic(test)
            if name != "arith.cmpf" or not isinstance(zero, float) or zero or not _is_like(source, weights):
                return None
            if get(ops.yielded(test.owner).owner, "predicate") not in _IS_NAN:
                return None
            if not all(same(uncast(side), uncast(source)) for side in sides):
                return None
            match.passed.append(test.owner)
            match.is_guarded = True
        weights = source
    return None


def _at_product(scores: ir.Value, match: _Match) -> _Match | None:
    """Completes the match if the scores are a product, which may be capped or have a scale for each row."""
    if ops.name_of(scores.owner) == "nn.matmul":
        return match
    ways = [(source, replace(match, scale=1.0, cap=match.scale)) for (source,) in operands_of(scores, "math.tanh")]
    for source, scales in operands_of(scores, "arith.mulf"):
        if isinstance(scales, ir.Value) and shape_of(scales)[-1:] in ((), (1,)):
            ways.append((source, replace(match, row_scales=scales)))
    for source, further in ways:
        if _is_like(source, scores):
            product, factor = unscaled(source, passed := list(match.passed))
            if ops.name_of(product.owner) == "nn.matmul":
                return replace(further, passed=[*passed, product.owner], scale=further.scale * factor)
    return None


def _product_of(scores: ir.Value, match: _Match, steps: int = MAX_STEPS) -> _Match | None:
    """Follows the scores back to their product, which is the last op that the result has passed."""
    passed, shape = list(match.passed), shape_of(scores)
    scores, factor = unscaled(scores, passed)
    passed, scale = [*passed, scores.owner], match.scale * factor
    if found := _at_product(scores, replace(match, passed=passed, scale=scale)):
        return found
    ways: list[tuple[Term, list[_Bias]]] = [(_unchanged(scores), [])]
    for source, bias in operands_of(scores, "arith.addf"):
        if _is_like(source, scores) and isinstance(bias, ir.Value):
            ways.append((source, [_Bias(bias, shape, scale)]))
        elif _is_like(source, scores) and bias == 0:  # A constant mask that hides nothing has become a number.
            ways.append((source, []))
    for mask, *sides in operands_of(scores, "arith.select"):
        for hides, (number, source) in (True, sides), (False, sides[::-1]):
            if isinstance(number, float) and number * scale <= nn.HIDING and _is_like(source, scores):
                ways += [(source, [_Bias(mask, shape, number * scale, hides)])] * isinstance(mask, ir.Value)
    for source, biases in ways if steps else ():
        further = _Match(passed, match.biases + biases, scale, match.is_guarded)
        if source is not None and (found := _product_of(source, further, steps - 1)):
            return found
    return None


def _swapped(matrices: Tensor) -> Tensor:
    rank = len(matrices.shape)
    return tensors.transpose(matrices, (*range(rank - 2), rank - 1, rank - 2))


def _recognise(op: ir.OpView) -> Tensor | None:
    if ops.name_of(op) != "nn.matmul":
        return None
    if softmax := _softmax_of(op.lhs, match := _Match()):
        return _attention(op, op.lhs, softmax, match, is_transposed=False)
    weights, order = permutation(op.rhs) or (None, ())
    if weights is not None and order == (*range(len(order) - 2), len(order) - 1, len(order) - 2):
        softmax = _softmax_of(weights, match := _Match([op.rhs.owner]))
        return softmax and _attention(op, weights, softmax, match, is_transposed=True)
    return None


def _attention(
    op: ir.OpView, weights: ir.Value, softmax: ir.OpView, so_far: _Match, is_transposed: bool
) -> Tensor | None:
    """Returns what replaces `op`, which is the product of the weights and the values, or the transpose of that."""
    if (match := _product_of(softmax.input, so_far)) is None:
        return None
    first, inside = match.passed[-1], {*match.passed, op}
    value, (result, dtype) = op.lhs if is_transposed else op.rhs, describe(op.result.type)
    result = (*result[:-2], result[-1], result[-2]) if is_transposed else result
    if any(user not in inside for part in match.passed for user in ops.users(part.result)) or value.owner in inside:
        remark(softmax, "not fused into attention: something else reads the scores")
        return None
    if is_open(shape_of(first.lhs)[-1], result[-1]):
        remark(softmax, "not fused into attention: the depth of a head is open")
        return None
    if max(shape_of(first.lhs)[-1], result[-1]) > MAX_DEPTH:
        remark(softmax, f"not fused into attention: a head is deeper than {MAX_DEPTH}")
        return None
    scores = shape_of(first.result)
    is_regrouped = scores != shape_of(weights)
    wide, is_mixed = working_dtype(dtype), working_dtype(dtype_of(first.lhs)) != working_dtype(dtype)
    if is_mixed or (is_regrouped and result[:-2] != shape_of(weights)[:-2]):
        remark(softmax, "not fused into attention: its two products differ in type or in their batches")
        return None
    (query, query_scale), (key, key_scale) = unscaled(first.lhs, match.passed), unscaled(first.rhs, match.passed)
    with replacing(op, match.passed[::-1]):
        queries, keys = Tensor.of(query), _swapped(Tensor.of(key))
        if match.row_scales is not None:
            queries = tensors.pointwise(operator.mul, queries, Tensor.of(match.row_scales))
        values = _swapped(Tensor.of(value)) if is_transposed else Tensor.of(value)
        values = _with_batch(values, result, scores) if is_regrouped else values
        bias = None
        for each in reversed(match.biases):
            bias = each.after(bias, scores, wide)
        operands = [queries, keys, values, bias, None]
        shape = (*scores[:-1], result[-1]) if is_regrouped else result
        scale, is_masked = match.scale * query_scale * key_scale, any(each.hides is not None for each in match.biases)
        given = {nn.GUARDED: match.is_guarded or None, nn.MASKED: is_masked or None, nn.CAP: match.cap}
        attributes = {name: each for name, each in given.items() if each is not None}
        y = tensors.reshape(tensors.build("nn.attention", shape, dtype, operands, scale=scale, **attributes), result)
        return _swapped(y) if is_transposed else y


def run(module: ir.Module) -> None:
    rewrite(module, _recognise)
