"""Has a CPU store the second operand of a large product of two computed matrices in panels, as it does a weight.

    matmul(a, b)    ->    matmul(a, copy(b) {texelc.panels})

Each tile of rows walks down some columns of that operand. In a row-major matrix each step is then a new cache line,
and they all fall into a few sets. The copy costs no launch where the op that computes the operand can take it.
"""

from math import prod

from texelc.compiler.ir import ops, tensors
from texelc.compiler.ir.module import body_of, generality_of, is_short_of_memory, main_of, target_of
from texelc.compiler.ir.quantized import Quantized
from texelc.compiler.ir.rewriting import permutation, unscaled
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects import nn
from texelc.dialects.attributes import put
from texelc.dialects.bindings import ir
from texelc.dialects.types import dtype_of, shape_of
from texelc.dialects.typical import assuming, typical

LEAST_ROWS = 128
"""With fewer rows for each matrix of the operand, the copy would cost more than it saves."""
LEAST_ELEMENTS = 1 << 17
"""A smaller matrix stays in a core's cache however it lies. It is copied only if it is transposed."""


def _gains(module: ir.Module, op: ir.OpView) -> bool:
    if not isinstance(op, nn.MatmulOp) or dtype_of(op.rhs) not in ("float32", "float16"):
        return False
    if nn.is_constant(op.rhs) or Quantized.of(op.rhs) or is_short_of_memory(module, 4 * ops.elements(op.rhs)):
        return False
    *batch, terms, columns = map(typical, shape_of(op.rhs))
    rows = typical(prod(shape_of(op.result)[:-1])) // max(1, prod(batch))
    _, order = permutation(unscaled(op.operands[1], [])[0]) or (None, ())
    is_transposed = bool(order) and order[-1] != len(batch) + 1
    return rows >= LEAST_ROWS and columns > 2 * ops.PANEL and (is_transposed or terms * columns >= LEAST_ELEMENTS)


def run(module: ir.Module) -> None:
    if target_of(module).kind != "cpu":
        return
    with assuming(generality_of(module).largest):
        for op in [op for op in body_of(main_of(module)).operations if _gains(module, op)]:
            with ir.InsertionPoint(op), op.location:
                op.operands[1] = copy = tensors.pointwise(lambda x: x, Tensor.of(op.operands[1])).value
            put(copy.owner, ops.PANELS, True)
