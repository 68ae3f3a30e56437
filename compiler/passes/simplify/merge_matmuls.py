"""Merges products of one tensor with several weights, such as attention's query, key and value projections.

x·a + p,  x·b + q    ->    y = x·[a b] + [p q];  y[:, :n],  y[:, n:]
"""

import functools
from collections import defaultdict
from math import prod

from texelc.compiler.ir import ops, tensors
from texelc.compiler.ir.diagnostics import fused_location, node_names, remark
from texelc.compiler.ir.module import body_of, main_of, options_of, state_of
from texelc.compiler.ir.quantized import Quantized, number
from texelc.compiler.ir.rewriting import bias_of, erase_unused
from texelc.compiler.ir.tensors import Tensor
from texelc.compiler.regions import gates
from texelc.dialects import nn
from texelc.dialects.bindings import ir
from texelc.dialects.types import dtype_of, shape_of
from texelc.dialects.typical import typical

MAX_SIBLINGS = 4
"""The merged result lives until its last slice is read, so merging many would cost memory."""
MANY_ROWS = 512
"""With so many, each product fills a device."""
_STEPS_TO_MEET = 6


def _side_by_side(parts: list[Tensor]) -> Tensor:
    if quantized := [each for part in parts if (each := Quantized.of(part.value))]:
        return functools.reduce(Quantized.beside, quantized).build()

    def concat(lhs: Tensor, rhs: Tensor) -> Tensor:
        shape = (*lhs.shape[:-1], lhs.shape[-1] + rhs.shape[-1])
        return tensors.derive("concat", shape, lhs, rhs, axes=(len(shape) - 1,))

    return functools.reduce(concat, parts)


def _ends(matmuls: list[ir.OpView]) -> list[ir.OpView]:
    """Returns the ops that slices of the merged product replace."""
    return [bias[0] if (bias := bias_of(matmul)) else matmul for matmul in matmuls]


def _bias(matmul: ir.OpView) -> Tensor:
    """One that has none gets -0, which changes no number."""
    if bias := bias_of(matmul):
        return bias[1]
    dtype = dtype_of(matmul.result)
    return tensors.derive("broadcast", shape_of(matmul.result)[-1:], number(-0.0, 0, dtype))


def _merge(matmuls: list[ir.OpView]) -> None:
    first, ends = matmuls[0], _ends(matmuls)
    with ir.InsertionPoint(first), fused_location([*matmuls, *ends]):
        weight = _side_by_side([Tensor.of(matmul.rhs) for matmul in matmuls])
        shape = (*shape_of(first.result)[:-1], weight.shape[-1])
        merged = tensors.build("nn.matmul", shape, dtype_of(first.result), [Tensor.of(first.lhs), weight])
        if ends != matmuls:
            merged = tensors.pointwise(lambda x, b: x + b, merged, _side_by_side(list(map(_bias, matmuls))))
        start = 0
        for end in ends:
            with ir.Location.unknown():
                part = tensors.extract(merged, (*[0] * (len(shape) - 1), start), shape_of(end.result))
            end.result.replace_all_uses_with(part.value)
            start += part.shape[-1]


def _pointwise_after(matmul: ir.OpView) -> set[ir.OpView]:
    found = {matmul}
    for _ in range(_STEPS_TO_MEET):
        users = (user for op in found for user in ops.users(op.result) if ops.name_of(user) == ops.GENERIC)
        found |= {user for user in users if shape_of(user.result) == shape_of(matmul.result)}
    return found


def _are_gated(module: ir.Module, siblings: list[ir.OpView]) -> bool:
    """Tells whether two products meet in a gate, which `interleave-gates` makes the epilogue of the merged one."""
    if options_of(module).weight_budget is not None or any(gates.obstacle(each.rhs) for each in siblings):
        return False  # A streamed weight must be on the device whole, and the merged one is twice as large.
    ends = _ends(siblings)
    return len(ends) == ops.PAIR and gates.meet_in_gate(*(each.result for each in ends))


def _keeps_epilogue(module: ir.Module, matmul: ir.OpView, siblings: list[ir.OpView]) -> bool:
    """Tells whether a large product would lose an activation, or a meeting with a sibling. No decoder's is large."""
    if (
        typical(prod(shape_of(matmul.lhs)[:-1])) < MANY_ROWS
        or state_of(main_of(module))
        or _are_gated(module, siblings)
    ):
        return False
    after = _pointwise_after(matmul)
    has_activation = any(name.startswith("math.") for op in after for name in ops.body_names(op))
    return has_activation or any(after & _pointwise_after(each) for each in siblings if each != matmul)


def run(module: ir.Module) -> None:
    block = body_of(main_of(module))
    erase_unused(block)
    constants = [op for op in block.operations if isinstance(op, nn.WeightOp | nn.DeriveOp)]
    for constant in reversed(constants):  # so that the first sibling can see the others' weights
        if constant != block.operations[0]:
            constant.move_before(block.operations[0])
    siblings = defaultdict(list)
    for op in block.operations:
        if ops.name_of(op) != "nn.matmul" or len(shape_of(op.rhs)) != 2 or nn.BYTES in op.attributes:
            continue
        if (quantized := Quantized.weight(op.rhs)) or nn.is_constant(op.rhs):
            kind = dtype_of(op.rhs), dtype_of(op.result), quantized and quantized.format
            siblings[op.lhs, kind, options_of(module).keeps(node_names(op.location))].append(op)
    for every in siblings.values():
        apart = [each for each in every if 1 < len(every) <= MAX_SIBLINGS and _keeps_epilogue(module, each, every)]
        for each in apart:
            remark(each, "not merged with its siblings: it is large, and would lose its epilogue")
        matmuls = [each for each in every if each not in apart]
        if 1 < len(matmuls) <= MAX_SIBLINGS:
            _merge(matmuls)
        elif len(matmuls) > MAX_SIBLINGS:
            remark(
                matmuls[0],
                f"not merged with its siblings: the results of more than {MAX_SIBLINGS} would take much memory",
            )
    erase_unused(block)
