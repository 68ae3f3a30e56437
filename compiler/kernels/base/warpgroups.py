"""Products by warpgroups: four warps that multiply whole tiles in local memory, through NVIDIA's `wgmma`.

The products run beside the work-items that start them. Each warp ends with 16 of the 64 rows, laid out as a row of
the fragments in fragments.py.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from texelc.compiler.builder.index import Index, Indexish, as_index
from texelc.compiler.builder.values import Val, as_val, join
from texelc.compiler.kernels.base.fragments import HALVES, WARP, HalfTile, swizzled
from texelc.compiler.kernels.views.arrays import Array
from texelc.dialects.attributes import to_attribute
from texelc.dialects.bindings import ir

WARPGROUP = 4 * WARP
ROWS = 64
"""One product has so many rows."""
PANEL = 64
"""A tile with more columns than this is stored as panels of so many, one after another."""


@dataclass(frozen=True)
class SwizzledTile(HalfTile):
    """A tile as `wgmma` reads it. It starts at a multiple of 1,024 bytes, and a panel has 16, 32 or 64 columns."""

    rows: int = 0

    @property
    def _width(self) -> int:
        return min(self.columns, PANEL)

    def corner(self, row: Indexish, column: Indexish) -> Index:
        """Returns the offset that an element would have if the vectors of each row were in order."""
        panel, inner = as_index(column) // self._width, as_index(column) % self._width
        return self.start + (panel * self.rows + row) * (self._width // 2) + inner // 2

    def offset(self, row: Index, column: Index) -> Index:
        vectors = self._width // HALVES
        vector = swizzled(column // HALVES % vectors, row, vectors)
        return self.corner(row, column // self._width * self._width) + vector * 4


def _statement(name: str, operands: Sequence[ir.Value] = (), **attributes: int) -> None:
    ir.Operation.create(name, [], list(operands), {key: to_attribute(value) for key, value in attributes.items()})


@dataclass(frozen=True)
class Totals:
    """A work-item's share of 64 rows of results. Between `begin` and `finish`, only products may touch it."""

    array: Array
    columns: int

    def write(self, fragments: Sequence[Val]) -> None:
        for at in range(self.columns // 2):
            self.array[at] = fragments[at // 4][at % 4]

    def read(self) -> list[Val]:
        return [join([self.array[at + one] for one in range(4)]) for at in range(0, self.columns // 2, 4)]

    def add(
        self,
        lhs: Val | tuple[SwizzledTile, Index],
        rhs: SwizzledTile,
        term: int,
        *,
        first: Indexish = 0,
        by_terms: bool = False,
        replaces: bool = False,
    ) -> None:
        """Starts to add 16 terms of a product, from number `term`, or to put them in place of the totals.

        `lhs` is a fragment, or a tile and its first row. `rhs` has a row for each column, or if `by_terms`, for
        each term; `first` skips so many of its rows.
        """
        source = lhs if isinstance(lhs, Val) else as_val(lhs[0].corner(lhs[1], term))
        start = rhs.corner(first + term, 0) if by_terms else rhs.corner(first, term)
        _statement(
            "ocl.multiply_tiles",
            [self.array.memory, rhs.array.memory, source.value, as_val(start).value],
            lhs_row=0 if isinstance(lhs, Val) else 2 * lhs[0]._width,
            rhs_row=2 * rhs._width,
            panel=2 * rhs._width * rhs.rows if by_terms else 0,
            adds=int(not replaces),
        )


def publish() -> None:
    """Makes what this work-item wrote to local memory visible to products that start after the next barrier."""
    _statement("ocl.publish_tiles")


def begin(every: Sequence[Totals]) -> None:
    for totals in every:
        _statement("ocl.begin_products", [totals.array.memory])


def commit() -> None:
    _statement("ocl.commit_products")


def wait(pending: int) -> None:
    _statement("ocl.await_products", pending=pending)


def finish(every: Sequence[Totals]) -> None:
    for totals in every:
        _statement("ocl.finish_products", [totals.array.memory])
