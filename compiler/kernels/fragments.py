"""Fragments of f16 matrices, spread over the 32 work-items of a warp as NVIDIA's `mma.m16n8k16` wants them.

Tiles lie in local memory as words of two halves, with rows `pitch` words apart. In a 16×8 result, work-item `i` holds
columns `2·(i % 4)` and the next, of row `i // 4` and then of the row eight further on.
"""

from texelc.compiler.builder.index import Index, Indexish
from texelc.compiler.builder.values import Val, as_val, create
from texelc.compiler.kernels.scratch import Array
from texelc.dialects.attributes import to_attribute

WARP = 32
HALVES = 8
"""In 16 bytes: one copy, and one row of an `ldmatrix`."""
FRAGMENT = 16
"""Rows of the first operand, and terms of the sum, in one product."""


def _matrices(tile: Array, offset: Index, transpose: bool = False) -> Val:
    operands = [Val(tile.memory, tile.dtype), as_val(offset)]
    return create("ocl.load_matrices", "int32", 4, operands, transpose=to_attribute(transpose))


def load_lhs(tile: Array, pitch: int, member: Index, row: Indexish, term: Indexish) -> Val:
    """16 rows by 16 terms."""
    return _matrices(tile, (member % 16 + row) * pitch + (member // 16 * HALVES + term) // 2)


def load_rhs(tile: Array, pitch: int, member: Index, column: Indexish, term: Indexish) -> list[Val]:
    """Twice 8 columns by 16 terms, from a tile that has a row for each column."""
    pair = _matrices(tile, (member // 16 * 8 + member % 8 + column) * pitch + (member // 8 % 2 * HALVES + term) // 2)
    return [pair.part(0, 2), pair.part(2, 2)]


def load_rhs_by_terms(tile: Array, pitch: int, member: Index, column: Indexish, term: Indexish) -> list[Val]:
    """The same from a tile that has a row for each term."""
    pair = _matrices(tile, (member % 16 + term) * pitch + (member // 16 * HALVES + column) // 2, transpose=True)
    return [pair.part(0, 2), pair.part(2, 2)]


def multiply(lhs: Val, rhs: Val, addend: Val) -> Val:
    return create("ocl.mma", "float32", 4, [lhs, rhs, addend])


def to_halves(values: Val) -> Val:
    """Eight floats, rounded, as four words."""
    return create("ocl.pack_halves", "int32", 4, [values])


def exchange(value: Val, mask: int) -> Val:
    """The value of the work-item whose number differs from this one's in the bits of `mask`."""
    return create("ocl.exchange", "float32", 1, [value], mask=to_attribute(mask))
