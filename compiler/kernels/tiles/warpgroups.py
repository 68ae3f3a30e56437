"""Multiplies tiles on a unit that reads them from local memory by itself: NVIDIA's `wgmma`.

The products run beside the work-items that start them. From `begin_products` to `finish_products`, only products may
touch their totals, which lie in private arrays meanwhile.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from texelc.compiler.builder.control import fold
from texelc.compiler.builder.index import Index, lane
from texelc.compiler.builder.values import Val, as_val, join, statement
from texelc.compiler.kernels.base.cooperate import bits_as, shares
from texelc.compiler.kernels.tiles.fragments import Fragments, SubGroup
from texelc.compiler.kernels.tiles.local import STRIP, VECTOR, LocalTile
from texelc.compiler.kernels.tiles.multiplier import Factors
from texelc.compiler.kernels.tiles.pipeline import Rest
from texelc.compiler.kernels.tiles.streams import to_halves
from texelc.compiler.kernels.tiles.tile import Distribution, Tile
from texelc.compiler.kernels.tiles.units import HALVES, TERMS, MatrixUnit
from texelc.compiler.kernels.views.arrays import Array
from texelc.dialects.bindings import ir

Running = Callable[[int], Tile]
"""A product that has been started. Given how many were started after it, it waits and returns the result."""
Between = Callable[[float], None]
"""It does other work after each instruction of a product, given the share of those that have been started."""


def _corner(tile: Any, line: Index, term: Index) -> ir.Value:
    return as_val((tile.start + tile.layout.corner(*tile.place(line, term))) // VECTOR).value


def offered(lhs: Fragments) -> list[Val]:
    """Has the fragments computed before any product that follows is started, and returns them."""
    words = [fragment() for row in lhs for fragment in row]
    for each in words:
        statement("ocl.offer_fragment", [each.value])
    return words


@dataclass(frozen=True)
class Totals:
    """The results of products, in a private array for each row of fragments."""

    unit: MatrixUnit
    distribution: Distribution
    arrays: Sequence[Array]

    def put(self, tile: Tile) -> None:
        size = self.unit.result.size
        for number, value in enumerate(tile.values):
            top, left = divmod(number, len(self.distribution.lefts))
            for one in range(size):
                self.arrays[top][left * size + one] = value[one]

    def start(
        self,
        factors: Sequence[tuple[Any, Any]],
        terms: int,
        first: Index,
        replaces: bool = False,
        between: Between | None = None,
    ) -> None:
        """Starts to add some products to the totals, or to put them in their place. An `lhs` may be `Fragments`."""
        for lhs, _ in factors:
            if not isinstance(lhs, LocalTile):
                offered(lhs)
        for array in self.arrays:
            statement("ocl.begin_products", [array.memory])
        for turn, ((lhs, rhs), term) in enumerate(product(factors, range(0, terms, TERMS))):
            for number, (top, array) in enumerate(zip(self.distribution.tops, self.arrays, strict=True)):
                tile: Any = lhs if isinstance(lhs, LocalTile) else None
                source = _corner(tile, top, first + term) if tile else lhs[number][term // TERMS]().value
                statement(
                    "ocl.multiply_tiles",
                    [array.memory, rhs.array.memory, source, _corner(rhs, self.distribution.lefts[0], first + term)],
                    lhs_row=2 * tile.layout.width if tile else 0,
                    lhs_pitch=tile.pitch if tile else STRIP,
                    rhs_row=2 * rhs.layout.width,
                    panel=2 * rhs.layout.width * rhs.layout.rows if rhs.by_terms else 0,
                    adds=int(turn > 0 or not replaces),
                )
                if between:
                    between((turn * len(self.arrays) + number + 1) / (len(factors) * terms // TERMS * len(self.arrays)))
        statement("ocl.commit_products")

    def finish(self, later: int = 0) -> Tile:
        """Waits for the products, though not for so many that were started `later`, and returns the totals."""
        for array in self.arrays:
            statement("ocl.finish_products", [array.memory], pending=later)
        size, count = self.unit.result.size, len(self.distribution.lefts)
        values = [join([each[at * size + one] for one in range(size)]) for each in self.arrays for at in range(count)]
        return Tile(self.distribution, values)


@dataclass(frozen=True)
class Warpgroup(SubGroup):
    private: Callable[[int, str], Array]
    overlap: bool = False
    """In `sum_steps`, one step's products are still running when the next are started."""
    held: tuple[LocalTile, Index] | None = None
    """`hold` fills this tile, with the work-group of this work-item."""

    def hold(self, read: Callable[[Index, Index], Val], result: Distribution, terms: int) -> Any:
        """It must not be in registers: NVIDIA's assembler may give those of a fragment that outlives a turn of a loop
        to another fragment, if both have as many.
        """
        assert self.held is not None
        (tile, item), vectors = self.held, terms // HALVES

        def put(number: Index) -> None:
            row, term = number // vectors, number % vectors * HALVES
            words = to_halves(read(row, term + lane(HALVES)).spread(HALVES))
            tile.array[tile.offset(row, term) + lane(VECTOR)] = bits_as(tile.array.dtype, words)

        shares(tile.layout.rows * vectors, item, put)
        return tile

    def _allocated(self, result: Distribution, dtype: str) -> Totals:
        arrays = [self.private(len(result.lefts) * self.unit.result.size, dtype) for _ in result.tops]
        return Totals(self.unit, result, arrays)

    def totals(self, initial: Tile) -> Totals:
        (totals := self._allocated(initial.distribution, initial.values[0].dtype)).put(initial)
        return totals

    def start_product(
        self, lhs: Any, rhs: Any, result: Distribution, dtype: str, terms: int, between: Between | None = None
    ) -> Totals:
        (totals := self._allocated(result, dtype)).start([(lhs, rhs)], terms, Index(), True, between)
        return totals

    def dot(self, lhs: Any, rhs: Any, totals: Tile, terms: int, first: Index, unroll: int) -> Tile:
        (running := self.totals(totals)).start([(lhs, rhs)], terms, first)
        return running.finish()

    def product(self, lhs: Any, rhs: Any, result: Distribution, dtype: str, terms: int, unroll: int) -> Tile:
        return self.start_product(lhs, rhs, result, dtype, terms).finish()

    def sum_steps(self, steps: Any, factors: Factors, zeros: Tile, terms: int, first: Index, unroll: int) -> Tile:
        totals = self.totals(zeros)

        def start(step: Index, buffer: Index, nothing: list[Val]) -> Rest:
            def settle() -> list[Val]:
                statement("ocl.await_products", pending=int(self.overlap))
                steps.release(step - int(self.overlap))
                return []

            operands = [factors.in_buffer(buffer, number) for number in range(factors.products)]
            totals.start(operands, terms, first, between=steps.advance)
            return settle

        steps.run_beside(lambda count, turn: fold(count, [], turn, 1), start)
        sums = totals.finish()
        if self.overlap:
            steps.release(steps.steps - 1)
        return sums
