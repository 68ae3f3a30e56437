"""Fragments of f16 matrices, spread over the 32 work-items of a warp as NVIDIA's `mma.m16n8k16` wants them.

In a 16×8 result, work-item `i` holds columns `2·(i % 4)` and the next, of row `i // 4` and then of the row eight
further on.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from texelc.compiler.builder.index import Index, Indexish, lane
from texelc.compiler.builder.rounding import powers
from texelc.compiler.builder.values import Val, as_val, create, join
from texelc.compiler.kernels.views.arrays import Array
from texelc.dialects.attributes import to_attribute

WARP = 32
HALVES = 8
"""In 16 bytes: one copy, and one row of an `ldmatrix`."""
FRAGMENT = 16
"""Rows of the first operand, and terms of the sum, in one product."""


@dataclass(frozen=True)
class HalfTile:
    """Rows of `columns` halves, two to a word, from word `start` of an array in local memory.

    Eight neighbouring rows must not meet in a bank. If a row is a power of two of vectors, each row rotates them by
    its own amount; otherwise it is padded.
    """

    array: Array
    columns: int
    start: Index = field(default_factory=Index)

    @staticmethod
    def pitch(columns: int) -> int:
        return (columns + HALVES if columns & (columns - 1) else columns) // 2

    def offset(self, row: Index, column: Index) -> Index:
        """Of the vector of eight halves that begins at `column`."""
        vector, vectors = column // HALVES, self.columns // HALVES
        if self.pitch(self.columns) * 2 == self.columns:
            vector = (vector + row // max(1, 8 // vectors) % 8) % vectors
        return self.start + row * self.pitch(self.columns) + vector * 4

    def word_offset(self, row: Index, words: Index) -> Index:
        """Does as `offset` does, for a vector of four words."""
        return self.offset(row, words.at_lane(0) * 2) + lane(4)

    def _matrices(self, row: Index, column: Index, transpose: bool = False) -> Val:
        operands = [Val(self.array.memory, self.array.dtype), as_val(self.offset(row, column))]
        return create("ocl.load_matrices", "int32", 4, operands, transpose=to_attribute(transpose))

    def load_lhs(self, member: Index, row: Indexish, term: Indexish) -> Val:
        """16 rows by 16 terms."""
        return self._matrices(member % 16 + row, member // 16 * HALVES + term)

    def load_rhs(self, member: Index, column: Indexish, term: Indexish) -> list[Val]:
        """Twice 8 columns by 16 terms, from a tile that has a row for each column."""
        pair = self._matrices(member // 16 * 8 + member % 8 + column, member // 8 % 2 * HALVES + term)
        return [pair.part(0, 2), pair.part(2, 2)]

    def load_rhs_by_terms(self, member: Index, column: Indexish, term: Indexish) -> list[Val]:
        """The same from a tile that has a row for each term."""
        pair = self._matrices(member % 16 + term, member // 16 * HALVES + column, transpose=True)
        return [pair.part(0, 2), pair.part(2, 2)]


def multiply(lhs: Val, rhs: Val, addend: Val) -> Val:
    return create("ocl.mma", addend.dtype, 4, [lhs, rhs, addend])


def to_halves(values: Val) -> Val:
    """Eight floats, rounded, as four words."""
    return create("ocl.pack_halves", "int32", 4, [values])


def quick_exp(values: Val, factor: float) -> Val:
    """Returns `exp(factor · values)`, for weights that are about to be rounded to f16."""
    exponents = values * (factor * math.log2(math.e))
    return join([create("ocl.quick_exp2", "float32", 1, [exponents[one]]) for one in range(values.lanes)])


def across_warp(combine: Callable[[Val, Val], Val], value: Val, members: int) -> Val:
    """Gives each run of `members` neighbours in a warp, a power of two, the combination of their floats."""
    for mask in powers(1, members // 2):
        value = combine(value, create("ocl.exchange", "float32", 1, [value], mask=to_attribute(mask)))
    return value
