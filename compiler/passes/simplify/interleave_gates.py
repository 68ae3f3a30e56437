"""Interleaves the columns of a product whose two halves meet in a gate, so that the gate can be its epilogue.

y = x·[a0 a1 b0 b1];  silu(y[:, :2]) · y[:, 2:]    ->    y = x·[a0 b0 a1 b1];  silu(y[:, 0::2]) · y[:, 1::2]
"""

from dataclasses import replace

from texelc.compiler.ir import ops, tensors
from texelc.compiler.ir.diagnostics import fused_location, remark
from texelc.compiler.ir.module import body_of, main_of
from texelc.compiler.ir.quantized import Quantized
from texelc.compiler.ir.rewriting import bias_of, erase_unused
from texelc.compiler.ir.tensors import Tensor
from texelc.compiler.regions import gates
from texelc.dialects import nn
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.types import dtype_of, is_float, shape_of


def _halves(whole: ir.Value) -> list[ir.OpView] | None:
    """Returns the slices of its left and its right half, if nothing else reads a tensor."""
    (*rows, columns), users = shape_of(whole), ops.users(whole)
    if len(users) != ops.PAIR or not all(map(ops.is_crop, users)) or columns % ops.PAIR:
        return None
    users.sort(key=lambda each: get(each, "static_offsets"))
    found = [(get(each, "static_offsets"), shape_of(each.result)) for each in users]
    half = columns // ops.PAIR
    return users if found == [((*[0] * len(rows), start), (*rows, half)) for start in (0, half)] else None


def _interleaved(constant: Tensor) -> Tensor:
    return constant if constant.shape[-1:] in ((), (1,)) else tensors.derive("interleave", constant.shape, constant)


def _weight(value: ir.Value) -> Tensor:
    if (own := Quantized.of(value)) is None:
        return _interleaved(Tensor.of(value))
    scales, zeros = (each and _interleaved(each) for each in (own.scales, own.zeros))
    return replace(own, codes=_interleaved(own.codes), scales=scales, zeros=zeros).build()


def _interleave(matmul: ir.OpView, bias: Tensor | None, halves: list[ir.OpView]) -> None:
    with ir.InsertionPoint(end := halves[0].operands[0].owner), fused_location([matmul, end]):
        operands = [Tensor.of(matmul.lhs), _weight(matmul.rhs)]
        whole = tensors.build("nn.matmul", shape_of(matmul.result), dtype_of(matmul.result), operands)
        if bias is not None:
            whole = tensors.pointwise(lambda x, b: x + b, whole, _interleaved(bias))
        rows = len(whole.shape) - 1
        for parity, old in enumerate(halves):
            with old.location:
                new = tensors.extract(whole, [*[0] * rows, parity], shape_of(old.result), [*[1] * rows, ops.PAIR])
            old.result.replace_all_uses_with(new.value)


def run(module: ir.Module) -> None:
    block = body_of(main_of(module))
    for op in [op for op in block.operations if isinstance(op, nn.MatmulOp) and nn.BYTES not in op.attributes]:
        if len(shape_of(op.rhs)) != 2 or not is_float(dtype_of(op.result)):
            continue
        end, bias = bias_of(op) or (op, None)
        if (halves := _halves(end.result)) and gates.meet_in_gate(*(each.result for each in halves)):
            if obstacle := gates.obstacle(op.rhs):
                remark(op, f"its gate is not its epilogue: {obstacle}")
            else:
                _interleave(op, bias, halves)
    erase_unused(block)
