"""Has a CPU copy the computed operands that a kernel reads again and again into an order that suits its caches.

    matmul(a, b)          ->    matmul(a, copy(b) {texelc.packed = 16})
    attention(q, k, v)    ->    attention(q, copy(k) {texelc.packed = 1}, copy(v) {texelc.packed = 1})

Each tile of rows walks down a few columns of such an operand. In a wide matrix each step is then a new cache line, and
they all fall into a few sets. So a product gets panels of columns, as it does of a weight, and attention gets each head
in one piece. A copy costs no launch where the op that computes the operand can take it.
"""

from collections.abc import Iterator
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

PANEL = 16
"""So many floats fill a cache line."""
LEAST_ROWS = 128
"""With fewer rows for each matrix of the operand, the copy would cost more than it saves."""
LEAST_ELEMENTS = 1 << 17
"""A smaller matrix stays in a core's cache however it lies. It is copied only if it is transposed."""
LEAST_TOKENS = 256
"""Attention gains with at least so many queries and keys."""


def _gains_by_panels(op: ir.OpView) -> bool:
    *batch, terms, columns = map(typical, shape_of(op.rhs))
    rows = typical(prod(shape_of(op.result)[:-1])) // max(1, prod(batch))
    _, order = permutation(unscaled(op.rhs, [])[0]) or (None, ())
    is_transposed = bool(order) and order[-1] != len(batch) + 1
    return rows >= LEAST_ROWS and columns > 2 * PANEL and (is_transposed or terms * columns >= LEAST_ELEMENTS)


def _has_interleaved_heads(operand: ir.Value) -> bool:
    """Tells whether keys or values are a transposed view, which is not also a broadcast."""
    source, is_transposed = operand, False
    while ops.only_moves(source.owner):
        is_transposed |= permutation(source) is not None
        source = source.owner.operands[0]
    return is_transposed and typical(ops.elements(operand)) <= typical(ops.elements(source))


def _wanted(op: ir.OpView) -> Iterator[tuple[int, int]]:
    """Yields the number of each operand to copy, with the width of its panels."""
    if ops.name_of(op) == "nn.matmul" and _gains_by_panels(op):
        yield 1, PANEL
    elif (
        ops.name_of(op) == "nn.attention" and min(typical(shape_of(x)[-2]) for x in (op.query, op.key)) >= LEAST_TOKENS
    ):
        yield from ((number, 1) for number in (1, 2) if _has_interleaved_heads(op.operands[number]))


def run(module: ir.Module) -> None:
    if target_of(module).kind != "cpu":
        return
    with assuming(generality_of(module).largest):
        for op in list(body_of(main_of(module)).operations):
            for number, width in _wanted(op):
                operand = op.operands[number]
                is_computed = dtype_of(operand) in ("float32", "float16") and not nn.is_constant(operand)
                if (
                    is_computed
                    and not Quantized.of(operand)
                    and not is_short_of_memory(module, 4 * ops.elements(operand))
                ):
                    with ir.InsertionPoint(op), op.location:
                        op.operands[number] = copy = tensors.pointwise(lambda x: x, Tensor.of(operand)).value
                    put(copy.owner, ops.PACKED, width)
