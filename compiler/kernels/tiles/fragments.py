"""Multiplies tiles on a matrix unit whose operands are fragments in the registers of a sub-group.

All that depends on the unit comes from its record.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from texelc.compiler.builder.control import fold, holds
from texelc.compiler.builder.index import Index, Indexish, as_index, lane, transposed_digits
from texelc.compiler.builder.rounding import powers
from texelc.compiler.builder.values import Val, as_val, create, join, select
from texelc.compiler.kernels.base.cooperate import bits_as, exchange
from texelc.compiler.kernels.tiles.local import VECTOR, HalfBlocks, HalfPanels, HalfRows, Layout, LocalTile
from texelc.compiler.kernels.tiles.multiplier import Multiplier, Share, Spot
from texelc.compiler.kernels.tiles.streams import Stream, to_halves
from texelc.compiler.kernels.tiles.tile import Combine, Distribution, Run, Tile
from texelc.compiler.kernels.tiles.units import HALVES, TERMS, Fragment, MatrixUnit
from texelc.compiler.kernels.views.arrays import Array
from texelc.dialects.attributes import to_attribute
from texelc.runtime.format.target import Target

Fragments = Sequence[Sequence[Callable[[], Val]]]
"""An `lhs` that the work-items hold. For each fragment's rows, it has what gives the fragment of each 16 terms."""


class Parking(NamedTuple):
    """A work-item's own vectors in local memory, which lie `stride` words apart."""

    array: Array
    start: Index
    stride: int

    def put(self, number: int, words: Val) -> Callable[[], Val]:
        """Stores one of several fragments, and returns what loads it."""
        count = words.lanes // VECTOR
        offsets = [self.start + (number * count + at) * self.stride + lane(VECTOR) for at in range(count)]
        for at, offset in enumerate(offsets):
            self.array[offset] = bits_as(self.array.dtype, words.part(at * VECTOR, VECTOR))
        return lambda: bits_as("int32", join([self.array[offset] for offset in offsets]))


def in_registers(words: Val) -> Callable[[], Val]:
    return lambda: words


def layout_for(unit: MatrixUnit, lines: int, terms: int, by_terms: bool) -> Layout:
    """Returns how an operand of a unit lies in local memory."""
    shape = (terms, lines) if by_terms else (lines, terms)
    if unit.reads_panels:
        return HalfPanels(*shape)
    if unit.source == "blocks" and not by_terms:
        return HalfBlocks(*shape)
    return HalfRows(*shape, may_swizzle=unit.source == "ldmatrix")


def column_of(unit: MatrixUnit, line: Index) -> Index:
    """Returns the column of the product that a line of `rhs` must hold, for work-items to end with whole vectors."""
    run = unit.result.run(1)
    return line if run == unit.stored else transposed_digits(line, (unit.stored // run, unit.columns // run, run))


@dataclass(frozen=True)
class GlobalTile:
    """An operand whose fragments are loaded straight from its tensor. Its stream has a row for each line."""

    stream: Stream
    step: Index
    by_terms = False

    def in_buffer(self, step: Index) -> "GlobalTile":
        return replace(self, step=step)

    def words(self, line: Index, term: Index, halves: int) -> Val:
        along = term + lane(halves) if self.stream.in_halves else term // 2 + lane(halves // 2)
        return self.stream.words(self.step, line, along)


@dataclass(frozen=True)
class SubGroup(Multiplier):
    target: Target
    unit: MatrixUnit
    member: Index
    parking: Parking | None = field(default=None, kw_only=True)
    """`hold` keeps an operand there, and not in registers."""

    terms_at_once = TERMS

    @property
    def writes_out_products(self) -> bool:
        return self.unit.source == "ldmatrix"

    def distribute(self, rows: Share, columns: Share) -> Distribution:
        unit, run = self.unit, self.unit.result.run(1)
        tops = [rows.number * rows.size + at for at in range(0, rows.size, unit.rows)]
        lefts = [columns.number * columns.size + at for at in range(0, columns.size, unit.columns)]
        places = [unit.result.place(self.member, at) for at in range(0, unit.result.size, run)]
        vectors = [
            [Run(top * len(places) + row, left + column + lane(run)) for row, (_, column) in enumerate(places)]
            for top, left in itertools.product(range(len(tops)), lefts)
        ]
        return Distribution([top + row for top in tops for row, _ in places], vectors, self._across_team, tops, lefts)

    def _across_team(self, combine: Combine, values: list[Val]) -> list[Val]:
        for mask in self.unit.row_masks:
            values = [combine(value, exchange(self.target, value, mask)) for value in values]
        return values

    def _gathered(self, tile: LocalTile | GlobalTile, fragment: Fragment, line: Index, term: Indexish) -> Val:
        """Loads a fragment in the longest runs that memory has."""
        run, places = fragment.run(0 if tile.by_terms else 1), self._places(fragment, line, term)
        if isinstance(tile, GlobalTile):
            return join([tile.words(row, at, run) for row, at in places[::run]])
        if run > 1 and fragment.in_words:
            parts = (tile.array[tile.offset(*place) + lane(run // 2)] for place in places[::run])
            return join([create("arith.bitcast", "int32", run // 2, [part]) for part in parts])
        halves, axis = tile.array.viewed_as("int16"), 0 if tile.by_terms else 1
        loaded: dict[int, Val] = {}
        for numbers in fragment.neighbours(axis):
            place = places[numbers[0]]
            vector = halves[tile.offset(*place) * 2 + place[axis] % 2 + lane(len(numbers))]
            if len(numbers) == fragment.size and not fragment.in_words:
                return vector
            loaded |= {number: vector[at] for at, number in enumerate(numbers)}
        values = [loaded[number] for number in range(fragment.size)]
        if not fragment.in_words:
            return join(values)
        wide = [value.cast("uint16").cast("int32") for value in values]
        return join([low | high << 16 for low, high in zip(wide[::2], wide[1::2], strict=True)])

    def _places(self, fragment: Fragment, line: Index, term: Indexish) -> list[tuple[Index, Index]]:
        places = (fragment.place(self.member, at) for at in range(fragment.size))
        return [(line + own_line, as_index(term) + own_term) for own_line, own_term in places]

    def _matrices(self, array: Array, offset: Index, transpose: bool = False) -> Val:
        """Loads four 8×8 matrices, each row of which one work-item names."""
        operands = [Val(array.memory, array.dtype), as_val(offset)]
        return create("ocl.load_matrices", "int32", 4, operands, transpose=to_attribute(transpose))

    def _lhs(self, tile: LocalTile | GlobalTile, top: Index, term: Index) -> Val:
        if self.unit.source == "ldmatrix" and isinstance(tile, LocalTile):
            return self._matrices(tile.array, tile.offset(self.member % 16 + top, self.member // 16 * HALVES + term))
        return self._gathered(tile, self.unit.lhs, top, term)

    def _rhs(self, tile: LocalTile | GlobalTile, lefts: Sequence[Index], term: Index) -> Iterable[Val]:
        """Each fragment is loaded as it is needed, since few compilers move a load down to its use."""
        member, fragment = self.member, self.unit.rhs
        if self.unit.source == "ldmatrix" and isinstance(tile, LocalTile):
            by_lines = member // 16 * 8 + member % 8, member // 8 % 2 * HALVES
            line, at = (member // 16 * HALVES, member % 16) if tile.by_terms else by_lines
            pairs = [
                self._matrices(tile.array, tile.offset(line + left, at + term), tile.by_terms) for left in lefts[::2]
            ]
            return [pair.part(start, 2) for pair in pairs for start in (0, 2)]
        if isinstance(tile, LocalTile) and isinstance(tile.layout, HalfBlocks):
            dtype, memory = "int32" if fragment.in_words else "int16", Val(tile.array.memory, tile.array.dtype)
            return (create("ocl.load_block", dtype, 8, [memory, as_val(tile.offset(left, term))]) for left in lefts)
        return (self._gathered(tile, fragment, left, term) for left in lefts)

    def _multiply(self, lhs: Sequence[Val], rhs: Iterable[Val], totals: Sequence[Val]) -> list[Val]:
        sums, width, name = list(totals), len(totals) // len(lhs), to_attribute(self.unit.name)
        if isinstance(rhs, list):  # All are loaded, so the results can go in their own order.
            order = ((row, column, each) for row in range(len(lhs)) for column, each in enumerate(rhs))
        else:
            order = ((row, column, each) for column, each in enumerate(rhs) for row in range(len(lhs)))
        for row, column, right in order:
            total = sums[at := row * width + column]
            sums[at] = create("ocl.mma", total.dtype, total.lanes, [lhs[row], right, total], unit=name)
        return sums

    def dot(
        self,
        lhs: LocalTile | GlobalTile | Fragments,
        rhs: LocalTile | GlobalTile,
        totals: Tile,
        terms: int,
        first: Index,
        unroll: int,
    ) -> Tile:
        tops, lefts, sums = totals.distribution.tops, totals.distribution.lefts, totals.values
        if not isinstance(lhs, LocalTile | GlobalTile):
            for number in range(terms // TERMS):
                sums = self._multiply(
                    [row[number]() for row in lhs], self._rhs(rhs, lefts, first + number * TERMS), sums
                )
            return totals.holding(sums)

        def add_fragments(number: Index, sums: list[Val]) -> list[Val]:
            term = first + number * TERMS
            return self._multiply([self._lhs(lhs, top, term) for top in tops], self._rhs(rhs, lefts, term), sums)

        return totals.holding(fold(terms // TERMS, sums, add_fragments, unroll=max(1, min(unroll, terms) // TERMS)))

    def hold(self, read: Callable[[Index, Index], Val], result: Distribution, terms: int) -> Fragments:
        fragment, run = self.unit.lhs, self.unit.lhs.run(1)

        def rounded(top: Index, term: int) -> Val:
            places = self._places(fragment, top, term)[::run]
            return to_halves(join([read(row, at + lane(run)).spread(run) for row, at in places]))

        numbers = itertools.count()

        def kept(words: Val) -> Callable[[], Val]:
            return self.parking.put(next(numbers), words) if self.parking else in_registers(words)

        return [[kept(rounded(top, term)) for term in range(0, terms, TERMS)] for top in result.tops]

    def as_lhs(self, tile: Tile) -> Fragments:
        """The results of 16 columns are the terms that a work-item needs, or else half of them."""
        count, width = TERMS // self.unit.columns, len(tile.distribution.lefts)
        own = [to_halves(join(tile.values[at : at + count])) for at in range(0, len(tile.values), count)]
        if 2 * own[0].lanes < self.unit.lhs.size:
            (mask,) = self.unit.row_masks
            own = [join(self._in_order(mask, each, exchange(self.target, each, mask))) for each in own]
        return [list(map(in_registers, own[at : at + width // count])) for at in range(0, len(own), width // count)]

    def _is_upper(self, mask: int) -> Val:
        return holds([self.member // mask % 2 - 1])

    def _in_order(self, mask: int, own: Val, other: Val) -> list[Val]:
        """Returns the values of this work-item and of its partner, with that of the lower number first."""
        return [select(self._is_upper(mask), other, own), select(self._is_upper(mask), own, other)]

    def spots(self, result: Distribution) -> list[Spot]:
        unit, count = self.unit, len(result.rows) // len(result.tops)
        own = unit.result.place(self.member, 0)[1] // unit.result.run(1) * unit.stored + lane(unit.stored)
        lefts = result.lefts[:: unit.span // unit.columns]
        starts = itertools.product(range(0, len(result.rows), count), lefts, range(count))
        return [(result.rows[first + row], left + own) for first, left, row in starts]

    def in_vectors(self, tile: Tile, rhs: LocalTile | GlobalTile) -> list[Val]:
        """The lines of an `rhs` that lies by lines are in the order of `column_of`. Otherwise results are exchanged."""
        count, run = self.unit.span // self.unit.columns, self.unit.result.run(1)
        rows = (
            [value.part(at, run) for value in tile.values[start : start + count]]
            for start in range(0, len(tile.values), count)
            for at in range(0, self.unit.result.size, run)
        )
        return [join(self._transposed(runs) if rhs.by_terms else runs) for runs in rows]

    def _transposed(self, values: Sequence[Val]) -> list[Val]:
        """Of as many neighbours as each has `values`, gives number `i` the value number `i` of each."""
        held = list(values)
        for mask in powers(1, len(held) // 2) if len(held) > 1 else ():
            for low in (number for number in range(len(held)) if not number & mask):
                is_upper, pair = self._is_upper(mask), (held[low], held[low + mask])
                taken = exchange(self.target, select(is_upper, *pair), mask)
                held[low], held[low + mask] = select(is_upper, taken, pair[0]), select(is_upper, pair[1], taken)
        return held
