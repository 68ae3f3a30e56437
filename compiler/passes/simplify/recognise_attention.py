"""Recognises attention, so that its scores never reach memory.

matmul(softmax(matmul(q, kᵀ) · s + bias), v)    ->    nn.attention(q, k, v, bias) {scale = s}
"""

from texelc.compiler.ir import ops, tensors
from texelc.compiler.ir.diagnostics import remark
from texelc.compiler.ir.rewriting import has_one_user, operands_of, replacing, rewrite, unscaled
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.types import describe, shape_of

MAX_DEPTH = 256
"""A work-item keeps a whole query and a whole result in private memory."""


def _recognise(op: ir.OpView) -> Tensor | None:
    softmax = ops.producer(op.lhs, "nn.softmax") if ops.name_of(op) == "nn.matmul" else None
    if softmax is None or get(softmax, "log") or get(softmax, "axis") != len(shape_of(op.lhs)) - 1:
        return None
    readings = [(softmax.input, None), *operands_of(softmax.input, "arith.addf")]
    for scaled, bias in readings:
        if isinstance(scaled, float) or isinstance(bias, float):
            continue
        matched = [softmax] if bias is None else [softmax, softmax.input.owner]
        scores, scale = unscaled(scaled, matched)
        first = ops.producer(scores, "nn.matmul")
        if first is None or shape_of(scores) != shape_of(softmax.input):
            continue
        matched.append(first)
        if not all(has_one_user(part.result) for part in matched):
            remark(softmax, "not fused into attention: something else reads the scores")
            return None
        if max(shape_of(first.lhs)[-1], shape_of(op.rhs)[-1]) > MAX_DEPTH:
            remark(softmax, f"not fused into attention: a head is deeper than {MAX_DEPTH}")
            return None
        (query, query_scale), (key, key_scale) = unscaled(first.lhs, matched), unscaled(first.rhs, matched)
        rank = len(shape_of(key))
        with replacing(op, matched[::-1]):
            keys = tensors.transpose(Tensor.of(key), (*range(rank - 2), rank - 1, rank - 2))
            operands = [Tensor.of(query), keys, Tensor.of(op.rhs), None if bias is None else Tensor.of(bias)]
            scale *= query_scale * key_scale
            return tensors.build("nn.attention", *describe(op.result.type), operands, scale=scale)
    return None


def run(module: ir.Module) -> None:
    rewrite(module, _recognise)
