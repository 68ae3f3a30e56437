"""Multiplies tiles on a GPU's plain lanes: by multiply-adds of floats, or by dot products of four bytes.

Each work-item computes a few rows by a few columns alone. Its neighbours' lie in between, against bank conflicts.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from texelc.compiler.builder.control import fold
from texelc.compiler.builder.index import Index, lane
from texelc.compiler.builder.values import Val, join, multiply_add
from texelc.compiler.kernels.base.cooperate import all_reduce, shares
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.tiles.local import VECTOR, LocalTile
from texelc.compiler.kernels.tiles.multiplier import Multiplier, Share
from texelc.compiler.kernels.tiles.tile import Combine, Distribution, Run, Tile


@dataclass(frozen=True)
class PlainLanes(Multiplier):
    kernel: Kernel
    item: Index
    row_run: int = 1
    """A work-item's rows come in runs of this many, which it loads at once from an `lhs` that lies by terms."""
    column_run: int = VECTOR
    add_product: Callable[[Val, Val, Val], Val] = multiply_add
    spare: LocalTile | None = None
    """The local memory for the operand that `hold` or `as_lhs` returns."""

    @property
    def _spare(self) -> LocalTile:
        assert self.spare is not None
        return self.spare

    def distribute(self, rows: Share, columns: Share) -> Distribution:
        run, width = self.row_run, self.column_run
        own = [(row // run * rows.parts + rows.number) * run + row % run for row in range(rows.size)]
        vectors = [(at * columns.parts + columns.number) * width + lane(width) for at in range(columns.size // width)]

        def across_team(combine: Combine, values: list[Val]) -> list[Val]:
            team = rows.number, columns.number, columns.parts
            total = all_reduce(self.kernel, join(values), combine, *team, stride=1)
            return [total[row] for row in range(len(values))]

        return Distribution(own, [[Run(*each)] for each in itertools.product(range(rows.size), vectors)], across_team)

    def _read(self, tile: LocalTile, lines: Sequence[Index], first: Index, count: int) -> Callable[[int], list[Val]]:
        """Returns a function that gives the elements of some lines for each of `count` terms from `first`."""
        if tile.by_terms:
            return lambda term: [tile.array[tile.offset(line, first + term)] for line in lines]
        along = [tile.array[tile.offset(line, first + lane(count))] for line in lines]
        return lambda term: [vector[term] for vector in along]

    def dot(self, lhs: LocalTile, rhs: LocalTile, totals: Tile, terms: int, first: Index, unroll: int) -> Tile:
        rows, run = totals.distribution.rows, self.row_run if lhs.by_terms else 1
        columns = [each.columns for (each,) in totals.distribution.vectors if each.row == 0]
        count = 1 if lhs.by_terms and rhs.by_terms and unroll < VECTOR else VECTOR

        def add_terms(number: Index, sums: list[Val]) -> list[Val]:
            left = self._read(lhs, [row + lane(run) for row in rows[::run]], first + number * count, count)
            right = self._read(rhs, columns, first + number * count, count)
            for term in range(count):
                values = [vector[one] for vector in left(term) for one in range(run)]
                pairs = zip(itertools.product(values, right(term)), sums, strict=True)
                sums = [self.add_product(value, weight, total) for (value, weight), total in pairs]
            return sums

        turns = terms // count
        return totals.holding(fold(turns, totals.values, add_terms, unroll=max(1, min(unroll // count, turns))))

    def hold(self, read: Callable[[Index, Index], Val], result: Distribution, terms: int) -> LocalTile:
        """A barrier must follow before the first product."""
        tile = self._spare

        def copy(number: Index) -> None:
            row, at = number // (terms // VECTOR), number % (terms // VECTOR) * VECTOR + lane(VECTOR)
            tile.array[tile.offset(row, at)] = read(row, at)

        shares(tile.layout.rows * terms // VECTOR, self.item, copy)
        return tile

    def as_lhs(self, tile: Tile) -> LocalTile:
        spare = self._spare
        rows, count = tile.distribution.rows, len(tile.values) // len(tile.distribution.rows)
        for at, first in itertools.product(range(count), range(0, len(rows), self.row_run)):
            ((_, term),) = tile.distribution.vectors[at]
            run = [tile.values[row * count + at] for row in range(first, first + self.row_run)]
            spare.array[spare.offset(rows[first] + lane(self.row_run), term)] = join(run)
        self.kernel.barrier()
        return spare
