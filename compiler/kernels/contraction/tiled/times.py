"""Estimates what each config of a tiled product takes of a compute unit, and for how long, and ranks them by that."""

from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import NamedTuple

from texelc.compiler.builder.rounding import ceil_div
from texelc.compiler.kernels.base.occupancy import WARP, Needs, Pace
from texelc.compiler.kernels.base.schedule import LATENCY_NS
from texelc.compiler.kernels.contraction.tiled import norms
from texelc.compiler.kernels.contraction.tiled.results import BATCH_OF_RESULTS, EARLY_WITH_NORM
from texelc.compiler.kernels.contraction.tiled.shapes import Shapes, TiledConfig
from texelc.runtime.format.costs import ProductCosts
from texelc.runtime.format.target import UnitLimits
from texelc.runtime.sizes.dim import upper

SECTOR = 32
"""Global memory is read in pieces of this many bytes."""


class Demand(NamedTuple):
    """What one work-group of a config asks of its compute unit, whatever the sizes of the product."""

    config: TiledConfig
    tile: tuple[int, int, int]
    items: int
    registers: int
    buffer_size: int
    """The words of local memory that the operands of one step take."""
    step: Pace
    stores: float
    """The nanoseconds that it takes to store the tile."""


@dataclass(frozen=True)
class Family:
    """The products whose configs make the same demands. They differ only in their sizes and their epilogues."""

    shapes: Shapes
    costs: ProductCosts
    has_taps: bool
    has_norm: bool

    def demand(self, config: TiledConfig) -> Demand:
        (m, n, _), items, registers = config.tile, self.shapes.items(config), self.shapes.registers(config)
        if self.has_norm:
            results = m * n // items
            registers += norms.REGISTERS + results * (results <= EARLY_WITH_NORM)
        buffer_size = sum(layout.size for layout in self.shapes.layouts(config))
        stores = self.costs.result * m * n * config.split
        return Demand(config, config.tile, items, registers, buffer_size, self._step(config, items), stores)

    def _step(self, config: TiledConfig, items: int) -> Pace:
        costs, work, warps = self.costs, self.shapes.work(config), ceil_div(items, WARP)
        per_byte = costs.byte + costs.byte_in_registers * work.through_registers + costs.byte_of_taps * self.has_taps
        per_byte *= 1 + costs.partial_sector * (SECTOR / min(SECTOR, work.row_bytes) - 1)
        busy = warps * (costs.multiply * work.multiplies + costs.read * work.reads + costs.barrier)
        busy += work.lines * work.row_bytes * per_byte
        return Pace(busy, busy * max(1, costs.warps_to_fill / warps) + costs.latency / max(1, config.buffers - 1))


@lru_cache(maxsize=16)
def _candidates(family: Family) -> tuple[Demand, ...]:
    return tuple(map(family.demand, family.shapes.candidates()))


@dataclass(frozen=True)
class Estimator:
    """It answers for one product on one target."""

    family: Family
    compute_units: int
    limits: UnitLimits
    results: tuple[int, int, int]
    """The batches, rows and columns of the output."""
    terms: int
    has_residual: bool
    """The epilogue reads another tensor as large as the result. Only other work-groups can hide that wait."""

    def steps(self, tile: tuple[int, int, int]) -> int:
        return ceil_div(self.terms, tile[2])

    def grid(self, tile: tuple[int, int, int]) -> list[int]:
        """Returns the tiles of the output: its batches, rows and columns."""
        batches, m, n = self.results
        return [batches, ceil_div(m, tile[0]), ceil_div(n, tile[1])]

    def local_words(self, demand: Demand) -> int:
        (m, n, _), config = demand.tile, demand.config
        staged = min(config.buffers, upper(self.steps(demand.tile))) * demand.buffer_size
        return max(staged, m * n * config.split if config.split > 1 else 0)

    def _occupancy(self, demand: Demand) -> tuple[int, int]:
        """Returns the tiles of the busiest compute unit, and how many of them it computes at once."""
        groups = ceil_div(prod(self.grid(demand.tile)), self.compute_units)
        needs = Needs(demand.items, demand.registers, 4 * self.local_words(demand))
        return groups, max(1, min(groups, needs.resident(self.limits)))

    def resident(self, demand: Demand) -> int:
        return self._occupancy(demand)[1]

    def pace(self, demand: Demand) -> Pace:
        """Returns the time of one tile."""
        steps = self.steps(demand.tile)
        return Pace(demand.step.busy * steps + demand.stores, demand.step.alone * steps + LATENCY_NS)

    def nanoseconds(self, demand: Demand) -> float:
        """Returns the time of the kernel, without its launch."""
        (groups, resident), (m, n, _) = self._occupancy(demand), demand.tile
        each = self.steps(demand.tile) * demand.step.of(resident) / resident + demand.stores
        waits = ceil_div(m * n // demand.items, BATCH_OF_RESULTS) if self.has_residual else 0
        return groups * (each + waits * self.family.costs.latency / resident)

    @property
    def candidates(self) -> list[Demand]:
        """Lists those whose steps are not mostly padding."""
        longest = 2 * max(self.family.shapes.SHORT_SUM, self.terms)
        return [each for each in _candidates(self.family) if each.tile[2] < longest]


@lru_cache(maxsize=16)
def ranking(estimator: Estimator) -> tuple[TiledConfig, ...]:
    """Returns the candidates, the quickest first. It is cached, since rival schedules ask for each other's."""
    return tuple(each.config for each in sorted(estimator.candidates, key=estimator.nanoseconds))
