"""What a schedule asks of whatever multiplies its tiles: plain lanes, or a matrix unit."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

from texelc.compiler.builder.control import fold
from texelc.compiler.builder.index import Index, Indexish, as_index
from texelc.compiler.builder.values import Val
from texelc.compiler.kernels.tiles.pipeline import Steps
from texelc.compiler.kernels.tiles.tile import Distribution, Tile

Spot = tuple[Index, Index]
"""A row of a tile, and a vector of its columns."""


class Factors(NamedTuple):
    """Some products that add to one result. `at` gives the `lhs` and the `rhs` of each."""

    products: int
    at: Callable[[Index], tuple[Any, Any]]

    def in_buffer(self, buffer: Index, number: Indexish) -> tuple[Any, Any]:
        lhs, rhs = self.at(as_index(number))
        return lhs.in_buffer(buffer), rhs.in_buffer(buffer)


class Share(NamedTuple):
    """One of several equal parts of an axis, each of which goes to a sub-group or a work-item."""

    number: Index
    parts: int
    size: int


class Multiplier(ABC):
    """It multiplies for one sub-group. An operand is a tile in memory, or whatever `hold` and `as_lhs` return."""

    terms_at_once = 1
    """One addition to a result takes this many terms."""

    @property
    def writes_out_products(self) -> bool:
        """Otherwise those of a step are a loop, lest a compiler load the operands of them all at once, and spill."""
        return False

    @abstractmethod
    def distribute(self, rows: Share, columns: Share) -> Distribution:
        """Returns this work-item's elements of a result that is dealt out in these shares."""

    @abstractmethod
    def dot(self, lhs: Any, rhs: Any, totals: Tile, terms: int, first: Index, unroll: int) -> Tile:
        """Adds `terms` terms of a product to `totals`, from number `first` of the operands in memory.

        The code for up to `unroll` terms is written out.
        """

    def product(self, lhs: Any, rhs: Any, result: Distribution, dtype: str, terms: int, unroll: int) -> Tile:
        return self.dot(lhs, rhs, result.filled(0, dtype), terms, Index(), unroll)

    def sum_steps(self, steps: Steps, factors: Factors, zeros: Tile, terms: int, first: Index, unroll: int) -> Tile:
        """Returns the sum of `dot` over the factors of all steps."""

        def add(buffer: Index, number: Indexish, totals: list[Val]) -> list[Val]:
            return list(
                self.dot(*factors.in_buffer(buffer, number), zeros.holding(totals), terms, first, unroll).values
            )

        def add_step(buffer: Index, totals: list[Val]) -> list[Val]:
            if not self.writes_out_products:
                return fold(factors.products, totals, partial(add, buffer), unroll=1)
            return reduce(lambda sums, number: add(buffer, number, sums), range(factors.products), totals)

        return zeros.holding(steps.add_up(list(zeros.values), add_step, factors.products * terms // self.terms_at_once))

    @abstractmethod
    def hold(self, read: Callable[[Index, Index], Val], result: Distribution, terms: int) -> Any:
        """Returns an `lhs` for many products with the rows of `result`. `read` gives some terms of one row."""

    @abstractmethod
    def as_lhs(self, tile: Tile) -> Any:
        """Returns a result as the `lhs` of a further product, whose terms are its columns."""

    def spots(self, result: Distribution) -> list[Spot]:
        """Returns the places of the vectors that `in_vectors` gives."""
        return [(result.rows[row], columns) for runs in result.vectors for row, columns in runs]

    def in_vectors(self, tile: Tile, rhs: Any) -> list[Val]:
        """Returns the product with `rhs` in vectors that are worth a store each."""
        return [value for _, value in tile.runs()]
