"""Operands of a product in local memory, laid out so that the work-items which read them never meet in a bank.

An operand is a matrix of *lines*, which are the rows of `lhs` or the columns of `rhs`, by the terms of the sum. Memory
holds a row for each line, or else a row for each term. Offsets and sizes count 32-bit words.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

from texelc.compiler.builder.index import Index, Indexish, as_index, variable
from texelc.compiler.builder.values import as_val, once
from texelc.compiler.kernels.tiles.units import HALVES, TERMS
from texelc.compiler.kernels.views.arrays import Array

VECTOR = 4
"""The words in 16 bytes."""
PANEL = 64
STRIP = 8
"""A matrix unit takes so many lines from neighbouring rows of memory. The next so many may lie anywhere."""


def _swizzled(vector: Index, row: Index, vectors: int) -> Index:
    """Returns where a row of so many `vectors` of 16 bytes keeps one, so that eight rows never meet in a bank.

    A vector stays in its 128 bytes, since a copy of a cache line is slower if it lands in two.
    """
    line = min(vectors, 8)
    own, turn = vector % line, row // (8 // line) % line
    moved = once(("xor", own.key, turn.key), lambda: variable(as_val(own) ^ as_val(turn), 0, line - 1))
    return vector // line * line + moved


@dataclass(frozen=True)
class Layout(ABC):
    """It places `rows` of `length` elements."""

    rows: int
    length: int

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def offset(self, row: Index, at: Index) -> Index:
        """Returns the word that holds an element. A vector that lies within 16 aligned bytes is contiguous."""


@dataclass(frozen=True)
class FloatRows(Layout):
    """Each element takes a word."""

    padding: int = 0
    is_swizzled: bool = False

    @property
    def size(self) -> int:
        return self.rows * (self.length + self.padding)

    def offset(self, row: Index, at: Index) -> Index:
        if self.is_swizzled:
            at = _swizzled(at // VECTOR, row, self.length // VECTOR) * VECTOR + at % VECTOR
        return row * (self.length + self.padding) + at


@dataclass(frozen=True)
class HalfRows(Layout):
    """Rows of halves are swizzled, which takes no room, or padded, which takes no registers for addresses."""

    may_swizzle: bool = False

    @property
    def _is_swizzled(self) -> bool:
        return self.may_swizzle and self.length.bit_count() == 1

    @property
    def _pitch(self) -> int:
        return (self.length if self._is_swizzled else self.length + HALVES) // 2

    @property
    def size(self) -> int:
        return self.rows * self._pitch

    def offset(self, row: Index, at: Index) -> Index:
        vector = _swizzled(at // HALVES, row, self.length // HALVES) if self._is_swizzled else at // HALVES
        return row * self._pitch + vector * VECTOR + at % HALVES // 2


class HalfBlocks(Layout):
    """All rows have their first 16 halves, then all their next, and so on. A fragment is then contiguous."""

    @property
    def size(self) -> int:
        return self.rows * self.length // 2

    def offset(self, row: Index, at: Index) -> Index:
        return (at // TERMS * self.rows + row) * (TERMS // 2) + at % TERMS // 2


class HalfPanels(Layout):
    """As `wgmma` reads halves: swizzled panels of 16, 32 or 64, one after another from a multiple of 1,024 bytes."""

    @property
    def width(self) -> int:
        return min(self.length, PANEL)

    @property
    def size(self) -> int:
        return self.rows * self.length // 2

    def corner(self, row: Indexish, at: Indexish) -> Index:
        """Returns the offset that an element would have if the vectors of each row were in order."""
        panel, inner = as_index(at) // self.width, as_index(at) % self.width
        return (panel * self.rows + row) * (self.width // 2) + inner // 2

    def offset(self, row: Index, at: Index) -> Index:
        vectors = self.width // HALVES
        vector = _swizzled(at // HALVES % vectors, row, vectors)
        return self.corner(row, at // self.width * self.width) + vector * VECTOR + at % HALVES // 2


@dataclass(frozen=True)
class LocalTile:
    array: Array
    start: Index
    layout: Layout
    by_terms: bool
    """Memory has a row for each term, and not for each line."""
    first: Indexish = 0
    pitch: int = STRIP
    """Its lines begin at number `first` of those in memory, and each `STRIP` of them begins `pitch` further on."""

    @property
    def panel(self) -> int:
        """The vectors in a row of one of its panels, or 0 if it has none."""
        return self.layout.width // HALVES if isinstance(self.layout, HalfPanels) else 0

    def from_line(self, first: Indexish, pitch: int = STRIP) -> Self:
        return replace(self, first=first, pitch=pitch)

    def in_buffer(self, start: Index) -> Self:
        """Returns the same tile in the buffer of a pipeline that begins at `start`."""
        return replace(self, start=self.start + start)

    def place(self, line: Indexish, term: Indexish) -> tuple[Index, Index]:
        """Returns an element's row of memory, and its position there."""
        line, term = as_index(line), as_index(term)
        line = (line if self.pitch == STRIP else line // STRIP * self.pitch + line % STRIP) + self.first
        return (term, line) if self.by_terms else (line, term)

    def offset(self, line: Indexish, term: Indexish) -> Index:
        return self.start + self.layout.offset(*self.place(line, term))
