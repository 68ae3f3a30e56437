"""Products in which a work-group computes one tile of the output, on a matrix unit or on a desktop GPU's plain lanes.

Step after step of the sum, tiles of both operands pass through local memory. When there are too few tiles to fill the
device, as at batch 1, a work-group also splits the sum among its sub-groups, which costs no second launch.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from math import prod
from typing import Any, ClassVar

from texelc.compiler.builder.index import Index, as_index, unflatten
from texelc.compiler.builder.rounding import power_above
from texelc.compiler.builder.summation import Summation
from texelc.compiler.ir import ops
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.base.occupancy import Pace, registers_within
from texelc.compiler.kernels.contraction.common import Contraction, packable_weight
from texelc.compiler.kernels.contraction.direct import is_thin
from texelc.compiler.kernels.contraction.tiled import norms
from texelc.compiler.kernels.contraction.tiled.operands import Feeding
from texelc.compiler.kernels.contraction.tiled.results import Results
from texelc.compiler.kernels.contraction.tiled.shapes import (
    OnLanes,
    OnSubGroups,
    OnWarpgroups,
    Place,
    Shapes,
    TiledConfig,
)
from texelc.compiler.kernels.contraction.tiled.times import Demand, Estimator, Family, ranking
from texelc.compiler.kernels.tiles.costs import product_costs
from texelc.compiler.kernels.tiles.fragments import GlobalTile, SubGroup
from texelc.compiler.kernels.tiles.lanes import PlainLanes
from texelc.compiler.kernels.tiles.local import VECTOR, LocalTile
from texelc.compiler.kernels.tiles.multiplier import Factors, Multiplier, Share
from texelc.compiler.kernels.tiles.pipeline import Pipeline, Unstaged
from texelc.compiler.kernels.tiles.streams import Stream
from texelc.compiler.kernels.tiles.units import HALVES, TERMS, UNITS, MatrixUnit, limits_for, units_of
from texelc.compiler.kernels.tiles.warpgroups import Warpgroup
from texelc.compiler.kernels.views.arrays import Array
from texelc.dialects import nn
from texelc.dialects.bindings import ir
from texelc.dialects.layout import Layout
from texelc.runtime.format.costs import ProductCosts
from texelc.runtime.sizes.dim import is_open

DATA_SHARE = 0.692
"""At most this share of a work-item's registers can hold data without spills."""
BAND = 8
"""Work-groups go down so many rows of a wide product's tiles before they go across. Those that run together then share
more of their operands in the cache."""
UNROLLED_TERMS = 16
"""On plain lanes, the code for this many terms is written out."""
PANELS_MARGIN = 0.92
"""A unit that reads local memory itself must promise this share of the time of the next best. Its kernels take longer
to build, and seldom join a chain."""


class Tiled(Contraction[TiledConfig]):
    """There is a subclass for each unit, and this class itself multiplies on plain lanes."""

    name = "tiled"
    Config = TiledConfig
    unit: ClassVar[MatrixUnit | None] = None
    _Estimator = Estimator

    @cached_property
    def multiplies_halves(self) -> bool:
        """A unit takes halves as they are stored, and sums in fp32."""
        return False

    def takes_norm(self) -> bool:
        norm = self.dispatch.norm
        if self.unit is None or not isinstance(norm, nn.FoldedNormOp) or not self.target.has("ptx_async_copy"):
            return False
        return norm.result == self.anchor.operands[0] and self.dispatch.moved_from(norm.input) is not None

    @property
    def factors(self) -> list[ir.Value]:
        lhs, rhs = super().factors
        return [lhs if self.dispatch.norm is None else self.dispatch.norm.input, rhs]

    @cached_property
    def _feeding(self) -> Feeding:
        return Feeding(self, self.unit)

    @property
    def _reads_panels(self) -> bool:
        return self.unit is not None and self.unit.reads_panels

    @cached_property
    def _shapes(self) -> Shapes:
        if self.unit is None:
            return OnLanes(self._feeding.operands)
        return (OnWarpgroups if self._reads_panels else OnSubGroups)(self._feeding.operands, self.unit)

    def _is_offered(self) -> bool:
        has_unit = self.target.has(*self.unit.features) if self.unit else self.target.kind == "desktop"
        has_items = self.target.max_work_group >= max(64, self.unit.lanes if self.unit else 0)
        return has_unit and has_items and self.target.local_memory >= 16384 and super().applies()

    def obstacle(self) -> str | None:
        if self.unit is None:
            return None
        if obstacle := self._feeding.obstacle():
            return obstacle
        is_long = self._reads_panels and Summation.of_products(self.product.k // TERMS, self.dtype).is_blocked
        return "its sum is so long that it must be taken in blocks" if is_long else None

    def applies(self) -> bool:
        return self._is_offered() and self.obstacle() is None

    def excuse(self) -> str | None:
        """Of several units that all cannot take it, the last says why."""
        if self.unit is None or not self._is_offered() or not self._feeding.is_narrow():
            return None
        return self.obstacle() if self.unit == units_of(self.target)[-1] or not self._feeding.obstacle() else None

    @property
    def _fills_unit(self) -> bool:
        return not self._feeding.is_padded or min(self.product.n, self.product.k) >= HALVES

    def is_suited(self) -> bool:
        if self.unit is None:
            is_large = self.product.m >= 8 and self.product.k >= 16 and self.product.m * self.product.n > 256
            return is_large and not is_thin(self)
        if not self._fills_unit:
            return False
        if not self._reads_panels:
            return True
        if self.product.m < 2 * self.unit.rows:
            return False
        rival = ON_UNITS[units_of(self.target)[-1].name](self.dispatch, self.target)
        return self.estimate(self.default()) < PANELS_MARGIN * rival.estimate(rival.default())

    def choices(self) -> Mapping[str, Sequence[int]]:
        return self._shapes.choices()

    def _has_registers(self, config: TiledConfig) -> bool:
        registers, limits = self.registers(config), limits_for(self.target, self.unit)
        most = min(limits.register_budget, limits.registers_per_item * DATA_SHARE)
        return registers <= most and (registers + 32) * self.work_group(config) <= limits.registers

    def complaints(self, config: TiledConfig) -> Iterator[str]:
        yield from super().complaints(config)
        if not self._has_registers(config):
            yield "it needs too many registers"
        if self.work_group(config) > limits_for(self.target, self.unit).items:
            yield "the work-group is too large"
        if self.dispatch.norm is not None and self.work_group(config) < config.tile[0]:
            yield "a norm needs a work-item for each row"
        yield from self._shapes.complaints(config)

    @cached_property
    def _estimator(self) -> Estimator:
        inside = {self.dispatch.computed, *(op.result for op, _ in self.dispatch.epilogue)}
        others = {value for op, _ in self.dispatch.epilogue for value in ops.tensor_inputs(op)} - inside
        product, has_norm = self.product, self.dispatch.norm is not None
        return self._Estimator(
            Family(self._shapes, self.costs, product.taps > self._feeding.operands.taps, has_norm),
            self.target.compute_units,
            limits_for(self.target, self.unit),
            results=(product.batches, product.m, product.n),
            terms=self._feeding.terms,
            has_residual=ops.elements(self.dispatch.computed) in map(ops.elements, others),
        )

    def _demand(self, config: TiledConfig) -> Demand:
        return self._estimator.family.demand(config)

    def work_group(self, config: TiledConfig) -> int:
        return self._shapes.items(config)

    def registers(self, config: TiledConfig) -> int:
        return self._demand(config).registers

    def max_registers(self, config: TiledConfig) -> int | None:
        if not self._reads_panels:
            return None
        return registers_within(self.target.unit, self.work_group(config), self.resident(config))

    def explicit_lanes(self, config: TiledConfig) -> int:
        return 1

    def packing(self, config: TiledConfig) -> dict[int, Layout]:
        if self.unit is None:
            return self.plain_rows(8)
        number, layout = packable_weight(self.dispatch), self.layout_for_units
        layout = replace(layout, axis=layout.order[-1], block=HALVES) if self._feeding.is_padded else layout
        return {} if number is None else {number: layout}

    def local_elements(self, config: TiledConfig) -> int:
        return self._estimator.local_words(self._demand(config))

    @property
    def local_limit(self) -> int:
        return self.target.largest_local_memory

    def _grid(self, config: TiledConfig) -> list[int]:
        return self._estimator.grid(config.tile)

    def resident(self, config: TiledConfig) -> int:
        return self._estimator.resident(self._demand(config))

    @cached_property
    def costs(self) -> ProductCosts:
        return product_costs(self.target, self.unit)

    def estimate(self, config: TiledConfig) -> float:
        return self._estimator.nanoseconds(self._demand(config))

    def pace(self, config: TiledConfig, groups: int) -> Pace:
        return self._estimator.pace(self._demand(config))

    def ranked(self) -> Iterator[TiledConfig]:
        return filter(self.is_valid, ranking(self._estimator))

    def default(self) -> TiledConfig:
        return next(self.ranked())

    def promising(self) -> Sequence[TiledConfig]:
        return list(itertools.islice(self.ranked(), 16))

    def _place(self, config: TiledConfig, tile: Index, item: Index, shared: Array) -> Place:
        batches, rows, columns = grid = self._grid(config)
        band = 1
        if not is_open(*grid) and columns >= 2 * BAND:
            band = max(each for each in range(1, BAND + 1) if rows % each == 0)
        batch, outer, column, inner = unflatten(tile, [batches, rows // band, columns, band])
        if isinstance(self.anchor, nn.ConvOp):  # Its groups share cache lines, so they run together.
            outer, batch, column, inner = unflatten(tile, [rows // band, batches, columns, band])
        row = outer * band + inner
        return Place(item, batch, row * config.tile[0], column * config.tile[1], shared)

    def _tiles(self, config: TiledConfig, shared: Array) -> tuple[LocalTile, LocalTile]:
        lhs, rhs = self._shapes.layouts(config)
        by_terms = self._feeding.operands.rhs_by_terms
        return LocalTile(shared, Index(), lhs, config.transpose), LocalTile(shared, as_index(lhs.size), rhs, by_terms)

    def _streams(self, kernel: Kernel, config: TiledConfig, place: Place, tiles: Sequence[LocalTile]) -> list[Stream]:
        return self._feeding.streams(kernel, config, place, *tiles)

    def _factors(self, config: TiledConfig, lhs: Any, rhs: Any) -> Factors:
        """Returns the products of one step, given its tiles."""
        return Factors(1, lambda _: (lhs, rhs))

    def _pipeline(self, kernel: Kernel, config: TiledConfig, place: Place) -> Pipeline:
        streams = self._streams(kernel, config, place, self._tiles(config, place.shared))
        sizes = config.buffers, self._demand(config).buffer_size, self._estimator.steps(config.tile)
        return Pipeline(kernel, place.item, streams, place.shared, *sizes, self._reads_panels)

    def _multiplier(self, kernel: Kernel, config: TiledConfig, item: Index, member: Index) -> Multiplier:
        if (unit := self._feeding.unit) is None:
            in_runs = config.transpose and config.rows == power_above(config.rows)
            return PlainLanes(kernel, item, min(config.rows, VECTOR) if in_runs else 1, VECTOR, self.add_product)
        if self._reads_panels:
            return Warpgroup(self.target, unit, member, kernel.private, config.overlap)
        return SubGroup(self.target, unit, member)

    def _compute_tile(
        self,
        kernel: Kernel,
        config: TiledConfig,
        place: Place,
        steps: Any,
        operands: Sequence[LocalTile | GlobalTile],
    ) -> None:
        """`steps` is a `Feed` for a unit that reads local memory by itself, and else `Steps`."""
        counts = [config.split, config.group_rows, config.group_columns, self.unit.lanes if self.unit else 1]
        part, down, across, member = unflatten(place.item, counts)
        multiplier = self._multiplier(kernel, config, place.item, member)
        own = multiplier.distribute(
            Share(down, config.group_rows, config.rows), Share(across, config.group_columns, config.columns)
        )
        statistics = None
        if self.dispatch.norm is not None:
            assert config.ahead and isinstance(steps, Pipeline) and isinstance(operands[0], LocalTile)
            statistics = norms.RowStatistics(self, kernel, config, place, operands[0])
            steps.readers = statistics.readers
        results = Results(self, kernel, config, place, multiplier.spots(own), statistics)
        results.preload()
        terms = config.depth, part * config.depth, config.depth if self.unit else UNROLLED_TERMS
        totals = multiplier.sum_steps(steps, self._factors(config, *operands), own.filled(0, self.dtype), *terms)
        results.finish_statistics()
        results.store(part, multiplier.in_vectors(totals, operands[1]))

    def build(self, kernel: Kernel, config: TiledConfig) -> None:
        group, item = kernel.launch(prod(self._grid(config)), self.work_group(config))
        shared: Any = self.local(kernel, config, self._reads_panels) if config.buffers else None
        place, tiles = self._place(config, group, item, shared), self._tiles(config, shared)
        self.exit_past_stripe(kernel, place.batch, place.top)
        if not config.buffers:
            operands = [GlobalTile(each, Index()) for each in self._streams(kernel, config, place, tiles)]
            steps = Unstaged(self._estimator.steps(config.tile))
            return self._compute_tile(kernel, config, place, steps, operands)
        pipeline = self._pipeline(kernel, config, place)
        pipeline.start(config.ahead)
        self._compute_tile(kernel, config, place, pipeline, tiles)


ON_UNITS: dict[str, type[Tiled]] = {
    unit.name: type("Tiled", (Tiled,), {"name": f"tiled-{unit.name}", "unit": unit}) for unit in UNITS
}
