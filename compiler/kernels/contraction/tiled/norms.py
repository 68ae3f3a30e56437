"""A norm in a tiled product: the unit multiplies the rows as they are, and their statistics correct the results.

    norm(x) · w  =  (x · w - mean(x) · sums(w)) / deviation(x)

The work-items take the statistics from the tiles in local memory, while the unit multiplies those.
"""

import math
import operator
from collections.abc import Callable, Hashable, Iterable
from functools import partial

from texelc.compiler.builder.control import holds, when
from texelc.compiler.builder.index import Index, lane, within
from texelc.compiler.builder.values import Val, across_lanes, apply, create, join, multiply_add, select
from texelc.compiler.kernels.base.cooperate import bits_as
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.contraction.common import Contraction
from texelc.compiler.kernels.contraction.tiled.shapes import Place, TiledConfig
from texelc.compiler.kernels.tiles.local import VECTOR, LocalTile
from texelc.compiler.kernels.tiles.units import HALVES
from texelc.dialects.attributes import get

_SUMS, _SQUARES, _FIRST = 0, VECTOR, 2 * VECTOR
"""A work-item keeps a vector of sums, a vector of squares, and its row's first element."""
REGISTERS = _FIRST + 1


class RowStatistics:
    """Each row of the tile has some work-items, which share its terms in each step.

    They sum the distances from the row's first element, so that a large mean cancels nothing.
    """

    def __init__(self, schedule: Contraction, kernel: Kernel, config: TiledConfig, place: Place, tile: LocalTile):
        assert schedule.dispatch.norm is not None
        self._norm, self._schedule, self._kernel = schedule.dispatch.norm, schedule, kernel
        self._place, self._tile, (self._rows, _, self._terms) = place, tile, config.tile
        self._members = math.gcd((place.item.high + 1) // self._rows, self._terms // HALVES)
        self._row, self._member = place.item % self._rows, place.item // self._rows % self._members
        self._is_centred = bool(get(self._norm, "center"))
        self._totals = kernel.private(4 * VECTOR, "float32", is_zeroed=True)
        self._kept: dict[Hashable, tuple[Val, Val]] = {}

    @property
    def readers(self) -> list[Callable[[Index, Index], None]]:
        return [partial(self._add_vector, at) for at in range(0, self._terms // self._members, HALVES)]

    def _vector(self, buffer: Index, term: Index) -> Val:
        words = self._tile.array[self._tile.in_buffer(buffer).offset(self._row, term) + lane(VECTOR)]
        return create("ocl.unpack_halves", "float32", HALVES, [bits_as("int32", words)])

    def _add_vector(self, at: int, step: Index, buffer: Index) -> None:
        term, totals = self._member * (self._terms // self._members) + at, self._totals
        elements = self._vector(buffer, term)
        if self._is_centred:
            if at == 0:
                totals[_FIRST] = select(holds([-1 * step]), self._vector(buffer, Index())[0], totals[_FIRST])
            inside = within([step * self._terms + term], [self._schedule.product.channels])
            elements -= select(holds(inside), totals[_FIRST], 0) if inside else totals[_FIRST]
        for part in (elements.part(start, VECTOR) for start in range(0, HALVES, VECTOR)):
            totals[_SUMS + lane(VECTOR)] += part
            totals[_SQUARES + lane(VECTOR)] = multiply_add(part, part, totals[_SQUARES + lane(VECTOR)])

    def _slot(self, row: Index, member: Index | int) -> Index:
        return (row * self._members + member) * VECTOR + lane(VECTOR)

    def _of_row(self, row: Index) -> tuple[Val, Val]:
        """Returns the mean of a row of the tile, and the factor that normalises it."""
        shares = [self._place.shared[self._slot(row, member)] for member in range(self._members)]
        means = sum(shares[1:], shares[0]) * (1 / self._schedule.product.channels)
        variance = means[1] - means[0] * means[0] if self._is_centred else means[1]
        factor = apply("math.rsqrt", select(variance < 0, 0, variance) + get(self._norm, "epsilon"))
        # A constant row gives exact zeros, and not the unit's rounding errors over the root of epsilon.
        return means[0] + shares[0][2], factor * (variance > 0).cast("float32")

    def finish(self, rows: Iterable[Index]) -> None:
        """Has the work-items share their totals, and keeps the statistics of some rows of the tile.

        If they are a result, the work-groups of the first columns store them.
        """
        own = [across_lanes(operator.add, self._totals[at + lane(VECTOR)]) for at in (_SUMS, _SQUARES)]
        self._kernel.barrier()
        self._place.shared[self._slot(self._row, self._member)] = join([*own, *[self._totals[_FIRST]] * 2])
        self._kernel.barrier()
        if len(self._kernel.outputs) > 1:
            place = self._place
            with when([-1 * place.left, *within([place.item], [self._rows])]):
                pair = self._of_row(self._row)
                self._schedule.store_statistics(self._kernel, place.batch, place.top + self._row, pair)
        distinct = {row.key: row for row in rows}
        self._kept = {key: self._of_row(row) for key, row in distinct.items()}

    def column_sums(self, columns: Index) -> Val | None:
        """Returns the sums of some columns of the weight, if the mean needs them."""
        return self._kernel.view(self._norm.sums).load([columns]) if self._is_centred else None

    def corrected(self, row: Index, columns: Index, value: Val) -> Val:
        """Returns some results in a row of the tile, given those of the row as it was multiplied."""
        (mean, factor), sums = self._kept[row.key], self.column_sums(columns)
        return (value if sums is None else value - sums * mean) * factor
