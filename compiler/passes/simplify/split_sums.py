"""Splits a very long sum across work-groups, when a product has too few results to fill a GPU.

    matmul(a: 64x65536, b: 65536x64)    ->    sum(matmul(a: 128x64x512, b: 128x512x64), axis 0)

That costs a launch, so shorter sums are split inside a work-group, by the schedule.
"""

import operator
from functools import partial
from math import prod

from texelc.compiler.ir import ops, tensors
from texelc.compiler.ir.diagnostics import remark
from texelc.compiler.ir.module import target_of
from texelc.compiler.ir.rewriting import replacing, rewrite
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects import nn
from texelc.dialects.bindings import ir
from texelc.dialects.types import describe, shape_of
from texelc.runtime.format.target import Target
from texelc.runtime.sizes.dim import is_open

LONG_SUM = 8192
SHORTEST_PART = 256
FEWEST_PARTS = 16
RESULTS_PER_UNIT = 4096
"""One tile of 64 by 64."""


def _split(target: Target, op: ir.OpView) -> Tensor | None:
    if ops.name_of(op) != "nn.matmul":
        return None
    (shape, dtype), terms = describe(op.result.type), shape_of(op.lhs)[-1]
    if is_open(terms, *shape):
        return None
    wanted = min(2 * target.compute_units * RESULTS_PER_UNIT // prod(shape), terms // SHORTEST_PART)
    if terms < LONG_SUM or wanted < FEWEST_PARTS:
        return None
    parts = max(count for count in range(1, wanted + 1) if terms % count == 0)
    obstacles = {
        "its weight is packed for one sum": nn.is_constant(op.rhs),
        "the partial sums would be rounded to float16": dtype == "float16",
        f"its {terms} terms do not divide into {FEWEST_PARTS} to {wanted} equal parts": parts < FEWEST_PARTS,
    }
    if obstacle := next((reason for reason, applies in obstacles.items() if applies), None):
        remark(op, f"its long sum is not split across work-groups: {obstacle}")
        return None
    with replacing(op):
        lhs, rhs = Tensor.of(op.lhs), Tensor.of(op.rhs)
        batch = len(lhs.shape) - 2
        lhs = tensors.reshape(lhs, (*lhs.shape[:-1], parts, terms // parts))
        lhs = tensors.transpose(lhs, (*range(batch), batch + 1, batch, batch + 2))
        rhs = tensors.reshape(rhs, (*rhs.shape[:-2], parts, terms // parts, shape[-1]))
        partials = tensors.build("nn.matmul", (*shape[:-2], parts, *shape[-2:]), dtype, [lhs, rhs])
        return tensors.reduce(partials, [len(shape) - 2], 0, operator.add)


def run(module: ir.Module) -> None:
    target = target_of(module)
    if target.kind == "desktop":
        rewrite(module, partial(_split, target))
