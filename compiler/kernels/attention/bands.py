"""Recognises a mask that shows each query the keys within some distance of it, as a causal or windowed one does."""

from typing import NamedTuple

from texelc.compiler.builder.index import Index, as_index, variable
from texelc.compiler.builder.values import SIGNED_PREDICATES
from texelc.compiler.ir import ops
from texelc.dialects import nn
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.types import dtype_of, shape_of
from texelc.runtime.sizes.dim import Size, is_open


class Band(NamedTuple):
    """The bias is zero where `key - query` lies from `least` to `most`, and hides the key elsewhere."""

    least: Size
    most: Size


def _sum(value: ir.Value, loops: dict[int | None, Index]) -> Index | None:
    """Returns an index as a sum of sizes and of the positions in some loops, if it is one."""
    op, name = value.owner, ops.name_of(value.owner)
    if dtype_of(value) != "index":
        return None
    if name in ("arith.constant", "size.value"):
        return as_index(get(op, "value"))
    if name not in ("arith.addi", "arith.subi", "arith.muli"):
        return loops.get(get(op, "dim")) if name == "linalg.index" else None
    lhs, rhs = (_sum(each, loops) for each in op.operands)
    if lhs is None or rhs is None:
        return None
    if name == "arith.muli":
        return None if rhs.terms or is_open(rhs.constant) else lhs * rhs.constant
    return lhs + rhs if name == "arith.addi" else lhs - rhs


def _bounds(condition: ir.Value, loops: dict[int | None, Index]) -> list[Index | None]:
    """Returns sums that are all at least 0 just where a condition holds. None stands for any other test."""
    if (both := ops.producer(condition, "arith.andi")) is not None:
        return [bound for each in both.operands for bound in _bounds(each, loops)]
    if (test := ops.producer(condition, "arith.cmpi")) is None:
        return [None]
    lhs, rhs = (_sum(each, loops) for each in test.operands)
    if lhs is None or rhs is None:
        return [None]
    return [{SIGNED_PREDICATES["ge"]: lhs - rhs, SIGNED_PREDICATES["le"]: rhs - lhs}.get(get(test, "predicate"))]


def band_of(bias: ir.Value) -> Band | None:
    queries, keys = shape_of(bias)[-2:]
    while (reshape := ops.producer(bias, "nn.reshape")) is not None and shape_of(reshape.input)[-2:] == (queries, keys):
        bias = reshape.input
    op = ops.producer(bias, ops.GENERIC)
    if op is None or ops.is_reduction(op) or (choice := ops.producer(ops.yielded(op), "arith.select")) is None:
        return None
    condition, *numbers = choice.operands
    shown, hidden = map(ops.scalar_constant, numbers)
    if shown != 0 or hidden is None or not hidden <= nn.HIDING:
        return None
    query, key = variable(None, 0, queries), variable(None, 0, keys)
    ahead, limits = key - query, dict[str, Size]()
    for bound in _bounds(condition, dict(zip(ops.axis_maps(op)[-1][-2:], (query, key), strict=True))):
        if bound is not None and not (bound - ahead).terms and "least" not in limits:
            limits["least"] = -bound.constant
        elif bound is not None and not (bound + ahead).terms and "most" not in limits:
            limits["most"] = bound.constant
        else:
            return None
    return Band(-queries, keys)._replace(**limits)
