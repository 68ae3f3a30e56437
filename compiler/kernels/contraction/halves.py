"""What the products on NVIDIA's matrix units share: f16 tiles in local memory, and results in fragments.

The columns of a weight are shuffled on their way to local memory, so that each work-item ends with eight neighbouring
results and stores them at once. If the second operand has a row for each term, the results are exchanged instead.
An operand that is computed as it is read is rounded to f16, as if it were stored.
A product of bytes lies in its tiles just so, with two bytes in the place of each half.
"""

from collections.abc import Sequence
from functools import cached_property

from texelc.compiler.builder.index import Index, lane
from texelc.compiler.builder.values import Val, join
from texelc.compiler.ir.geometry import weight_axes
from texelc.compiler.kernels.base.fragments import HALVES, HalfTile, transposed
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.contraction.common import Access, packable_weight
from texelc.compiler.kernels.contraction.prefetching import Tile
from texelc.compiler.kernels.contraction.staged import Place, S, Spot, Staged
from texelc.dialects.layout import Layout


def _unshuffled(row: Index) -> Index:
    """Returns the column in a row of local memory: work-item `t` of a fragment's four gets `8t` to `8t + 7`."""
    return row // 32 * 32 + row // 2 % 4 * 8 + row // 8 % 4 * 2 + row % 2


class HalfProduct(Staged[S]):
    def applies(self) -> bool:
        return super().applies() and self.target.has("ptx_mma", "ptx_async_copy") and self.obstacle() is None

    def excuse(self) -> str | None:
        is_narrow = self.in_words or any(map(self.dispatch.is_in_halves, self.anchor.operands))
        return self.obstacle() if super().applies() and self.target.has("ptx_mma") and is_narrow else None

    def obstacle(self) -> str | None:
        lhs, rhs = list(self.anchor.operands)[:2]
        if self.in_words:
            is_whole = self.product.channels % 4 == 0 and self.lhs_is_contiguous and not self.rhs_by_terms
            return None if is_whole else "its input channels do not lie in runs of 16 bytes"
        if not self.dispatch.is_in_halves(rhs) or not self.dispatch.is_in_halves(lhs):
            return "an operand is not stored in fp16"
        if self.product.channels % HALVES:
            return f"its {self.product.channels} input channels are no multiple of {HALVES}"
        if not self.lhs_is_contiguous:
            return "its input channels are not neighbours in memory"
        if self.rhs_by_terms and self.product.n % HALVES:
            return f"its second operand is no constant, and its {self.product.n} columns are no multiple of {HALVES}"
        return None

    @property
    def tiled_terms(self) -> int:
        return self.product.k * (2 if self.in_words else 1)

    @cached_property
    def rhs_by_terms(self) -> bool:
        """Tells whether the second operand's tile has a row for each term, and not for each column."""
        along_sum = self.dispatch.is_contiguous(self.anchor.operands[1], weight_axes(self.anchor)[0][-1])
        return not along_sum and packable_weight(self.dispatch) is None

    @cached_property
    def computes_lhs(self) -> bool:
        return self.dispatch.moved_from(self.anchor.operands[0]) is None

    def packing(self, config: S) -> dict[int, Layout]:
        number = packable_weight(self.dispatch)
        return {} if number is None else {number: Layout(order=weight_axes(self.anchor)[0])}

    def tiles(self, kernel: Kernel, config: S, place: Place, lhs: HalfTile, rhs: HalfTile) -> list[Tile]:
        m, n, k = config.tile
        k //= 2 if self.in_words else 1

        def lhs_access(step: Index, row: Index, term: Index) -> Access:
            row = self.last_row_for(place.top + row) if self.computes_lhs else place.top + row
            return self.lhs_access(kernel, place.batch, row, *self.split_k(step * k + term))

        def by_terms(step: Index, term: Index, column: Index) -> Access:
            return self.rhs_access(place.batch, *self.split_k(step * k + term), place.left + column)

        def by_columns(step: Index, row: Index, term: Index) -> Access:
            return by_terms(step, term, _unshuffled(row))

        first, second = self.operand(kernel, 0), self.operand(kernel, 1)
        if self.in_words:
            return [
                Tile(first, m, k, 4, lhs_access, lhs.word_offset),
                Tile(second, n, k, 4, by_columns, rhs.word_offset),
            ]
        shape, access = ((k, n), by_terms) if self.rhs_by_terms else ((n, k), by_columns)
        return [
            Tile(first, m, k, HALVES, lhs_access, lhs.offset, in_halves=True),
            Tile(second, *shape, HALVES, access, rhs.offset, in_halves=True),
        ]

    @property
    def _lanes(self) -> int:
        return 2 if self.rhs_by_terms and not self.target.has("ptx_shuffle") else HALVES

    def spots(self, member: Index, top: Index, left: Index, columns: int) -> list[Spot]:
        """Returns the vectors that a work-item holds of 16 rows by some `columns` of a tile."""
        return [
            (top + half * 8 + member // 4, left + start + member % 4 * self._lanes + lane(self._lanes))
            for start in range(0, columns, 4 * self._lanes)
            for half in range(2)
        ]

    def vectors_of(self, member: Index, results: Sequence[Val]) -> list[Val]:
        """Returns the value at each of the `spots`, given the fragments from left to right."""
        count = self._lanes // 2
        rows = (
            [result.part(2 * half, 2) for result in results[start : start + count]]
            for start in range(0, len(results), count)
            for half in range(2)
        )
        return [join(transposed(member, pairs) if self.rhs_by_terms else pairs) for pairs in rows]
