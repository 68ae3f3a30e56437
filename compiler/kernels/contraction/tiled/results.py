"""Stores a work-group's tile of a product. The parts of a split sum are first added up in local memory."""

from texelc.compiler.builder.control import clamp, fold
from texelc.compiler.builder.index import Index, lane, within
from texelc.compiler.builder.values import Val, constant
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.contraction.common import Contraction
from texelc.compiler.kernels.contraction.tiled.norms import RowStatistics
from texelc.compiler.kernels.contraction.tiled.shapes import Place, TiledConfig
from texelc.compiler.kernels.tiles.multiplier import Spot

EARLY_RESULTS = 16
"""A work-item that stores no more results than this loads what its epilogue needs before the sum."""
EARLY_WITH_NORM = 64
"""So does one with this many, in a product that takes a norm. Those are short, and have registers to spare."""
BATCH_OF_RESULTS = 32
"""Otherwise it loads that for so many at once, since a load after a store may have to wait for it."""


class Results:
    """`spots` are where this work-item's sums lie in the tile."""

    def __init__(
        self,
        schedule: Contraction,
        kernel: Kernel,
        config: TiledConfig,
        place: Place,
        spots: list[Spot],
        statistics: RowStatistics | None,
    ) -> None:
        self._schedule, self._kernel, self._config, self._place, self._spots = schedule, kernel, config, place, spots
        self._lanes, self._statistics = spots[0][1].lanes, statistics

    def _stored(self) -> list[tuple[Spot, list[Index]]]:
        """Returns what this work-item stores, each with its bounds. The totals of a split sum are dealt out anew."""
        if self._config.split == 1:
            return [(spot, []) for spot in self._spots]
        (m, n, _), lanes, item = self._config.tile, self._lanes, self._place.item
        count = m * n // lanes
        numbers = [item + start for start in range(0, count, item.high + 1)]
        offsets = [clamp(number, 0, count - 1) * lanes + lane(lanes) for number in numbers]
        return [((at // n, at % n), within([number], [count])) for at, number in zip(offsets, numbers, strict=True)]

    def _nearest(self, spot: Spot) -> Spot:
        """Returns a spot's row and columns in the product, or if those lie outside it, the nearest inside."""
        product, column, lanes = self._schedule.product, self._place.left + spot[1], self._lanes
        if product.n % lanes == 0 and column.high >= product.n:
            column = clamp(column // lanes, 0, product.n // lanes - 1) * lanes + lane(lanes)
        return clamp(self._place.top + spot[0], 0, product.m - 1), column

    def _preload(self, stored: list[tuple[Spot, list[Index]]]) -> None:
        for spot, _ in stored:
            coords = self._schedule.product.output(self._place.batch, *self._nearest(spot))
            self._kernel.preload(self._kernel.place(coords))
            if self._statistics:
                self._statistics.column_sums(self._nearest(spot)[1])

    def preload(self) -> None:
        """Starts the loads of a short epilogue, whose latency the sum then hides.

        Only NVIDIA's kernels do so. Intel's CPU runtime, on which portable ones are tried, may lose such values.
        """
        most = EARLY_WITH_NORM if self._statistics else EARLY_RESULTS
        if len(stored := self._stored()) * self._lanes <= most and self._kernel.target.has("ptx_async_copy"):
            self._preload(stored)

    def finish_statistics(self) -> None:
        """It needs the local memory, once the sum is done with that."""
        if self._statistics:
            self._statistics.finish(row for (row, _), _ in self._stored())

    def store(self, part: Index, values: list[Val]) -> None:
        """Stores the sums at their spots, once all parts are added. This work-item's are of the given `part`."""
        kernel, place, product, split = self._kernel, self._place, self._schedule.product, self._config.split
        (m, n, _), shared, stored = self._config.tile, place.shared, self._stored()

        def total(row: Index, column: Index) -> Val:
            def add_part(number: Index, sums: list[Val]) -> list[Val]:
                return [sums[0] + shared[(number * m + row) * n + column]]

            return fold(split, [constant(0, shared.dtype, self._lanes)], add_part, split)[0]

        if split > 1:
            kernel.barrier()
            for (row, column), value in zip(self._spots, values, strict=True):
                shared[(part * m + row) * n + column] = value
            kernel.barrier()
        batch = (self._lanes if kernel.target.unit.is_small else BATCH_OF_RESULTS) // self._lanes
        for number, (spot, bounds) in enumerate(stored):
            if number % batch == 0:
                self._preload(stored[number : number + batch])
            inside = within([place.top + spot[0], place.left + spot[1]], [product.m, product.n])
            value = total(*spot) if split > 1 else values[number]
            if self._statistics:
                value = self._statistics.corrected(spot[0], self._nearest(spot)[1], value)
            self._schedule.store(kernel, place.batch, *self._nearest(spot), value, [*bounds, *inside])
