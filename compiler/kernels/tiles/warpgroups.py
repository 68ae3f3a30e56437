"""Multiplies tiles on a unit that reads them from local memory by itself: NVIDIA's `wgmma`.

The products run beside the work-items that start them. From `begin_products` to `finish_products`, only products may
touch their totals, which lie in private arrays meanwhile.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from texelc.compiler.builder.control import fold
from texelc.compiler.builder.index import Index
from texelc.compiler.builder.values import Val, as_val, join
from texelc.compiler.kernels.tiles.fragments import Fragments, SubGroup
from texelc.compiler.kernels.tiles.local import LocalTile
from texelc.compiler.kernels.tiles.tile import Distribution, Tile
from texelc.compiler.kernels.tiles.units import TERMS
from texelc.compiler.kernels.views.arrays import Array
from texelc.dialects.attributes import to_attribute
from texelc.dialects.bindings import ir


def _statement(name: str, operands: Sequence[ir.Value] = (), **attributes: int) -> None:
    ir.Operation.create(name, [], list(operands), {key: to_attribute(value) for key, value in attributes.items()})


def _corner(tile: Any, line: Index, term: Index) -> ir.Value:
    return as_val(tile.start + tile.layout.corner(*((term, line) if tile.by_terms else (line, term)))).value


@dataclass(frozen=True)
class Warpgroup(SubGroup):
    private: Callable[[int, str], Array]
    overlap: bool = False
    """In `sum_steps`, one step's products are still running when the next are started."""

    def _arrays(self, result: Distribution, dtype: str) -> list[Array]:
        return [self.private(len(result.lefts) * self.unit.result.size, dtype) for _ in result.tops]

    def _spilled(self, totals: Tile) -> list[Array]:
        arrays, size = self._arrays(totals.distribution, totals.values[0].dtype), self.unit.result.size
        for number, value in enumerate(totals.values):
            top, left = divmod(number, len(totals.distribution.lefts))
            for one in range(size):
                arrays[top][left * size + one] = value[one]
        return arrays

    def _start(
        self,
        lhs: LocalTile | Fragments,
        rhs: Any,
        result: Distribution,
        arrays: Sequence[Array],
        terms: int,
        first: Index,
        replaces: bool = False,
    ) -> None:
        """Starts to add a product to the totals in `arrays`, or to put it in their place."""
        for array in arrays:
            _statement("ocl.begin_products", [array.memory])
        for term in range(0, terms, TERMS):
            for number, (top, array) in enumerate(zip(result.tops, arrays, strict=True)):
                tile: Any = lhs if isinstance(lhs, LocalTile) else None
                source = _corner(tile, top, first + term) if tile else lhs[number][term // TERMS]().value  # type: ignore[index]
                _statement(
                    "ocl.multiply_tiles",
                    [array.memory, rhs.array.memory, source, _corner(rhs, result.lefts[0], first + term)],
                    lhs_row=2 * tile.layout.width if tile else 0,
                    rhs_row=2 * rhs.layout.width,
                    panel=2 * rhs.layout.width * rhs.layout.rows if rhs.by_terms else 0,
                    adds=int(term > 0 or not replaces),
                )
        _statement("ocl.commit_products")

    def _finish(self, result: Distribution, arrays: Sequence[Array]) -> Tile:
        for array in arrays:
            _statement("ocl.finish_products", [array.memory])
        size, count = self.unit.result.size, len(result.lefts)
        values = [join([array[at * size + one] for one in range(size)]) for array in arrays for at in range(count)]
        return Tile(result, values)

    def dot(self, lhs: Any, rhs: Any, totals: Tile, terms: int, first: Index, unroll: int) -> Tile:
        self._start(lhs, rhs, totals.distribution, arrays := self._spilled(totals), terms, first)
        return self._finish(totals.distribution, arrays)

    def product(self, lhs: Any, rhs: Any, result: Distribution, dtype: str, terms: int, unroll: int) -> Tile:
        self._start(lhs, rhs, result, arrays := self._arrays(result, dtype), terms, Index(), replaces=True)
        return self._finish(result, arrays)

    def sum_steps(self, steps: Any, lhs: Any, rhs: Any, zeros: Tile, terms: int, first: Index, unroll: int) -> Tile:
        arrays = self._spilled(zeros)

        def start(step: Index, buffer: Index, nothing: list[Val]) -> list[Val]:
            self._start(lhs.in_buffer(buffer), rhs.in_buffer(buffer), zeros.distribution, arrays, terms, first)
            return nothing

        def settle() -> None:
            _statement("ocl.await_products", pending=int(self.overlap))

        steps.run(lambda count, turn: fold(count, [], turn, 1), start, settle)
        return self._finish(zeros.distribution, arrays)
