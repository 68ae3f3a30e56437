"""Large products of halves or bytes through `wgmma`. Without that feature, "matrix" takes them."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod

from texelc.compiler.builder.control import fold, narrow, repeat, when
from texelc.compiler.builder.index import Index, as_index, unflatten, within
from texelc.compiler.builder.rounding import ceil_div
from texelc.compiler.builder.summation import Summation
from texelc.compiler.builder.values import Val, constant
from texelc.compiler.kernels.base import warpgroups
from texelc.compiler.kernels.base.fragments import FRAGMENT, HALVES, WARP
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.base.occupancy import Pace, registers_within
from texelc.compiler.kernels.base.warpgroups import PANEL, ROWS, WARPGROUP, SwizzledTile, Totals
from texelc.compiler.kernels.contraction.halves import HalfProduct
from texelc.compiler.kernels.contraction.matrix import Matrix
from texelc.compiler.kernels.contraction.prefetching import Pipeline
from texelc.compiler.kernels.contraction.staged import Place, Work
from texelc.runtime.format.target import ProductCosts
from texelc.runtime.sizes.dim import upper

MARGIN = 0.92
"""It must promise so much less time than "matrix", since its kernels take longer to build and seldom join a chain."""


@dataclass(frozen=True)
class WarpgroupConfig:
    rows: int = 1
    columns: int = 1
    """A warpgroup's tile is `rows` times 64 by `columns` times 32."""
    group_rows: int = 1
    """So many warpgroups lie one below another."""
    depth: int = 64
    buffers: int = 3
    overlap: bool = False
    """One step's products are still running when the next are started, which takes a buffer from the copies."""
    stays: bool = False
    """A work-group computes one tile after another, and starts the copies for each beside the stores of the last."""

    @property
    def split(self) -> int:
        return 1

    @property
    def ahead(self) -> int:
        """The copies are so many steps ahead of the products."""
        return self.buffers - 1 - self.overlap

    @property
    def tile(self) -> tuple[int, int, int]:
        return self.rows * ROWS * self.group_rows, self.columns * 32, self.depth


class Warpgroup(HalfProduct[WarpgroupConfig]):
    name = "warpgroup"
    Config = WarpgroupConfig

    @property
    def costs(self) -> ProductCosts:
        return self.target.warpgroup_costs

    def applies(self) -> bool:
        if not self.target.has("ptx_wgmma") or not super().applies():
            return False
        return not Summation.of_products(self.product.k // FRAGMENT, self.dtype).is_blocked

    def excuse(self) -> str | None:
        is_refused = self.target.has("ptx_wgmma") and super().applies() and not self.applies()
        return "its sum is so long that it must be taken in blocks" if is_refused else None

    def is_suited(self) -> bool:
        if self.product.m < 128:
            return False
        matrix = Matrix(self.dispatch, self.target)
        return self.estimate(self.default()) < MARGIN * matrix.estimate(matrix.default())

    def choices(self) -> Mapping[str, Sequence[int]]:
        return {
            "rows": [1, 2],
            "columns": [1, 2, 3, 4, 5, 6, 7, 8],
            "group_rows": [1, 2, 3, 4],
            "depth": [32, 64, 128],
            "buffers": [2, 3, 4, 5, 6, 8],
            "overlap": [False, True],
            "stays": [False, True],
        }

    def buffer_size(self, config: WarpgroupConfig) -> int:
        m, n, k = config.tile
        return (m + n) * k // 2

    def registers(self, config: WarpgroupConfig) -> int:
        m, _, k = config.tile
        return config.rows * config.columns * 16 + 12 + (m * k // self.work_group(config) if self.computes_lhs else 0)

    def max_registers(self, config: WarpgroupConfig) -> int:
        return registers_within(self.target.unit, self.work_group(config), self.resident(config))

    def complaints(self, config: WarpgroupConfig) -> Iterator[str]:
        yield from super().complaints(config)
        if config.overlap and config.buffers < 3:
            yield "overlapping steps need three buffers"
        if self.rhs_by_terms and config.columns > 1 and config.tile[1] % PANEL:
            yield f"the second operand comes in panels of {PANEL} columns"
        if sum(config.tile[:2]) * config.depth > 20 * HALVES * self.work_group(config):
            yield "each work-item would copy too much"

    def work_group(self, config: WarpgroupConfig) -> int:
        return WARPGROUP * config.group_rows

    def candidates(self) -> Iterator[WarpgroupConfig]:
        tiles = itertools.product([(1, 1), (1, 2), (1, 3), (1, 4), (2, 1), (2, 2)], (1, 2, 3, 4, 6, 8))
        streams = [(2, False), (3, False), (4, False), (4, True), (5, True), (6, True), (8, True)]
        for ((rows, groups), columns), depth, stream in itertools.product(tiles, (32, 64, 128), streams):
            if depth < 2 * max(32, self.tiled_terms):
                yield WarpgroupConfig(rows, columns, groups, depth, *stream)

    def step_work(self, config: WarpgroupConfig) -> Work:
        products = config.rows * config.depth // FRAGMENT
        return Work(products * config.columns * 8, products * (2 + config.columns), config.depth * 2, self.computes_lhs)

    def pace(self, config: WarpgroupConfig, groups: int) -> Pace:
        turns = ceil_div(prod(self.grid(config)), groups) if config.stays else 1
        return Pace(*(turns * each for each in super().pace(config, groups)))

    def _local_tiles(self, config: WarpgroupConfig, place: Place) -> tuple[SwizzledTile, SwizzledTile]:
        m, n, k = config.tile
        rows, columns = (k, n) if self.rhs_by_terms else (n, k)
        return SwizzledTile(place.shared, k, rows=m), SwizzledTile(place.shared, columns, as_index(m * k // 2), rows)

    def _pipeline(self, kernel: Kernel, config: WarpgroupConfig, place: Place) -> Pipeline:
        return self.pipeline(
            kernel, config, place, self.tiles(kernel, config, place, *self._local_tiles(config, place))
        )

    def _compute_tile(
        self, kernel: Kernel, config: WarpgroupConfig, place: Place, pipeline: Pipeline, after_sum: Callable[[], None]
    ) -> None:
        (_, n, k), tiles = config.tile, self._local_tiles(config, place)
        group, warp, member = unflatten(place.item, [config.group_rows, WARPGROUP // WARP, WARP])
        tops = [(group * config.rows + row) * ROWS for row in range(config.rows)]
        every = [Totals(kernel.private(n // 2, self.dtype), n) for _ in tops]

        def compute(step: Index, start: Index, nothing: list[Val]) -> list[Val]:
            lhs, rhs = (replace(tile, start=tile.start + start) for tile in tiles)
            warpgroups.begin(every)
            for term, (top, totals) in itertools.product(range(0, k, FRAGMENT), zip(tops, every, strict=True)):
                totals.add((lhs, top), rhs, term, by_terms=self.rhs_by_terms)
            warpgroups.commit()
            return nothing

        spots = [spot for top in tops for spot in self.spots(member, top + warp * FRAGMENT, Index(), n)]
        self.preload(kernel, config, place, spots)
        for totals in every:
            totals.write([constant(0, self.dtype, 4)] * (n // 8))
        pipeline.run(
            lambda steps, turn: fold(steps, [], turn, 1), compute, True, partial(warpgroups.wait, int(config.overlap))
        )
        warpgroups.finish(every)
        after_sum()
        values = [value for totals in every for value in self.vectors_of(member, totals.read())]
        self.finish(kernel, config, place, Index(), spots, values)

    def _stay(self, kernel: Kernel, config: WarpgroupConfig) -> None:
        count = prod(self.grid(config))
        with self.at_typical_sizes() as usual:
            groups = min(upper(count), self.target.compute_units * usual.resident(config))
        (group, item), shared = kernel.launch(groups, self.work_group(config)), self.local(kernel, config, True)

        def pipeline_at(tile: Index) -> tuple[Place, Pipeline]:
            place = self.place(config, narrow(tile, 0, count - 1), item, shared)
            return place, self._pipeline(kernel, config, place)

        def start(tile: Index) -> None:
            with when(within([tile], [count])):
                pipeline_at(tile)[1].copy_first(config.ahead)

        def compute(turn: Index) -> None:
            def start_next() -> None:
                kernel.barrier()
                start(tile + groups)

            place, pipeline = pipeline_at(tile := group + turn * groups)
            pipeline.resume(config.ahead)
            self._compute_tile(kernel, config, place, pipeline, start_next)

        start(group)
        repeat((count + groups - 1 - group) // groups, compute, unroll=1)

    def build(self, kernel: Kernel, config: WarpgroupConfig) -> None:
        if config.stays:
            return self._stay(kernel, config)
        place = self.start(kernel, config, is_large=True)
        pipeline = self._pipeline(kernel, config, place)
        pipeline.start(config.ahead)
        self._compute_tile(kernel, config, place, pipeline, lambda: None)
