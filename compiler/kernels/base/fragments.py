"""Fragments of f16 matrices, spread over the 32 work-items of a warp as NVIDIA's `mma.m16n8k16` wants them.

In a 16×8 result, work-item `i` holds columns `2·(i % 4)` and the next, of row `i // 4` and then of the row eight
further on.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from texelc.compiler.builder.control import holds
from texelc.compiler.builder.index import Index, Indexish, lane, variable
from texelc.compiler.builder.rounding import powers
from texelc.compiler.builder.values import Val, as_val, create, join, once, select
from texelc.compiler.kernels.views.arrays import Array
from texelc.dialects.attributes import to_attribute

WARP = 32
HALVES = 8
"""In 16 bytes: one copy, and one row of an `ldmatrix`."""
FRAGMENT = 16
"""Rows of the first operand, and terms of the sum, in one product."""


def swizzled(vector: Index, row: Index, vectors: int) -> Index:
    """Returns where a row of so many `vectors` of 16 bytes keeps one, so that eight rows never meet in a bank.

    A vector stays in its 128 bytes, since a copy of a cache line is slower if it lands in two.
    """
    line = min(vectors, 8)
    own, turn = vector % line, row // (8 // line) % line
    moved = once(("xor", own.key, turn.key), lambda: variable(as_val(own) ^ as_val(turn), 0, line - 1))
    return vector // line * line + moved


@dataclass(frozen=True)
class HalfTile:
    """Rows of `columns` halves, two to a word, from word `start` of an array in local memory.

    Eight neighbouring rows must not meet in a bank. So a row is swizzled if it is a power of two of vectors, and
    otherwise padded.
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
            vector = swizzled(vector, row, vectors)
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


def _from_neighbour(value: Val, mask: int) -> Val:
    return join(
        [create("ocl.exchange", "float32", 1, [value[one]], mask=to_attribute(mask)) for one in range(value.lanes)]
    )


def across_warp(combine: Callable[[Val, Val], Val], value: Val, members: int) -> Val:
    """Gives each run of `members` neighbours in a warp, a power of two, the combination of their floats."""
    for mask in powers(1, members // 2):
        value = combine(value, _from_neighbour(value, mask))
    return value


def transposed(member: Index, values: Sequence[Val]) -> list[Val]:
    """Of as many neighbours in a warp as each has `values`, gives number `i` the value number `i` of each."""
    held = list(values)
    for mask in powers(1, len(held) // 2):
        is_upper = holds([member // mask % 2 - 1])
        for low in (number for number in range(len(held)) if not number & mask):
            pair = held[low], held[low + mask]
            taken = _from_neighbour(select(is_upper, *pair), mask)
            held[low], held[low + mask] = select(is_upper, taken, pair[0]), select(is_upper, pair[1], taken)
    return held
