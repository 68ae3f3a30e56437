"""What the products that stage their operands in local memory share.

A work-group computes one tile of the output. When there are too few tiles to fill the device, as at batch 1, it also
splits the sum among its work-items, which costs no second launch.
"""

import itertools
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple, Protocol, TypeVar

from texelc.compiler.builder.control import clamp, fold
from texelc.compiler.builder.index import Index, lane, unflatten, within
from texelc.compiler.builder.rounding import ceil_div
from texelc.compiler.builder.values import Val, constant
from texelc.compiler.ir import ops
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.base.occupancy import Needs, Pace
from texelc.compiler.kernels.base.schedule import LATENCY_NS
from texelc.compiler.kernels.contraction.common import Contraction
from texelc.compiler.kernels.contraction.prefetching import Pipeline, Tile
from texelc.compiler.kernels.views.arrays import Array
from texelc.runtime.format.target import ProductCosts
from texelc.runtime.sizes.dim import upper

EARLY_RESULTS = 16
"""A work-item that stores no more results than this loads what its epilogue needs before the sum."""
BATCH_OF_RESULTS = 32
"""Otherwise it loads that for so many at once, since a load after a store may have to wait for it."""
DATA_SHARE = 0.692
"""At most this share of a work-item's registers can hold data without spills."""


class StagedConfig(Protocol):
    @property
    def tile(self) -> tuple[int, int, int]:
        """The rows, columns and terms of the sum that a work-group holds at once."""

    @property
    def buffers(self) -> int: ...

    @property
    def split(self) -> int: ...


S = TypeVar("S", bound=StagedConfig)
Spot = tuple[Index, Index]
"""A row of a tile, and a vector of its columns."""


@dataclass(frozen=True)
class Place:
    """A work-item, its group's tile of the output, and their local memory."""

    item: Index
    batch: Index
    top: Index
    left: Index
    shared: Array


class Work(NamedTuple):
    """Of one step: a warp's arithmetic and local reads, and the bytes copied for each row and column of the tile."""

    multiplies: float
    reads: float
    row_bytes: int
    through_registers: bool


class Staged(Contraction[S]):
    @property
    @abstractmethod
    def costs(self) -> ProductCosts: ...

    def applies(self) -> bool:
        has_room = self.target.max_work_group >= 64 and self.target.local_memory >= 16384
        return super().applies() and self.target.kind == "desktop" and has_room

    @abstractmethod
    def step_work(self, config: S) -> Work: ...

    @abstractmethod
    def buffer_size(self, config: S) -> int:
        """Returns the words of local memory that the tiles of one step take."""

    def complaints(self, config: S) -> Iterator[str]:
        yield from super().complaints(config)
        registers, unit = self.registers(config), self.target.unit
        if (
            registers > min(unit.register_budget, unit.registers_per_item * DATA_SHARE)
            or (registers + 32) * self.work_group(config) > unit.registers
        ):
            yield "it needs too many registers"

    @property
    def tiled_terms(self) -> int:
        """Gives the length of the sum, in the terms that a config's tile counts."""
        return self.product.k

    def steps(self, config: S) -> int:
        return ceil_div(self.tiled_terms, config.tile[2])

    def local_elements(self, config: S) -> int:
        m, n, _ = config.tile
        staged = min(config.buffers, upper(self.steps(config))) * self.buffer_size(config)
        return max(staged, m * n * config.split if config.split > 1 else 0)

    def explicit_lanes(self, config: S) -> int:
        return 1

    @property
    def local_limit(self) -> int:
        return self.target.largest_local_memory

    @abstractmethod
    def candidates(self) -> Iterator[S]:
        """The configs among which the default is chosen."""

    def ranked(self) -> Iterator[S]:
        return filter(self.is_valid, sorted(self.candidates(), key=self.estimate))

    def default(self) -> S:
        return next(self.ranked())

    def promising(self) -> Sequence[S]:
        return list(itertools.islice(self.ranked(), 16))

    def _step_pace(self, config: S) -> Pace:
        product, costs, (m, n, _), items = self.product, self.costs, config.tile, self.work_group(config)
        warps, work = ceil_div(items, 32), self.step_work(config)
        per_byte = (
            costs.byte + costs.byte_in_registers * work.through_registers + costs.byte_of_taps * (product.taps > 1)
        )
        per_byte *= 1 + costs.partial_sector * (32 / min(32, work.row_bytes) - 1)
        busy = warps * (costs.multiply * work.multiplies + costs.read * work.reads + costs.barrier)
        busy += (m + n) * work.row_bytes * per_byte
        return Pace(busy, busy * max(1, costs.warps_to_fill / warps) + costs.latency / max(1, config.buffers - 1))

    def _stores(self, config: S) -> float:
        return self.costs.result * config.tile[0] * config.tile[1] * config.split

    @cached_property
    def _has_residual(self) -> bool:
        """Tells whether the epilogue reads another tensor as large as the result."""
        inside = {self.dispatch.computed, *(op.result for op, _ in self.dispatch.epilogue)}
        others = {value for op, _ in self.dispatch.epilogue for value in ops.tensor_inputs(op)} - inside
        return ops.elements(self.dispatch.computed) in map(ops.elements, others)

    def _waits_for_residual(self, config: S) -> float:
        """Returns how long a work-group waits for loads after its sum. Only other work-groups can hide that."""
        results = config.tile[0] * config.tile[1] // self.work_group(config)
        waits = ceil_div(results, BATCH_OF_RESULTS) if self._has_residual else 0
        return waits * self.costs.latency

    def pace(self, config: S, groups: int) -> Pace:
        step, steps = self._step_pace(config), self.steps(config)
        return Pace(step.busy * steps + self._stores(config), step.alone * steps + LATENCY_NS)

    def grid(self, config: S) -> list[int]:
        """Returns the tiles of the output: its batches, rows and columns."""
        m, n, _ = config.tile
        return [self.product.batches, ceil_div(self.product.m, m), ceil_div(self.product.n, n)]

    def _groups(self, config: S) -> int:
        """Returns the tiles of the busiest unit."""
        return ceil_div(prod(self.grid(config)), self.target.compute_units)

    def resident(self, config: S) -> int:
        needs = Needs(self.work_group(config), self.registers(config), 4 * self.local_elements(config))
        return max(1, min(self._groups(config), needs.resident(self.target.unit)))

    def estimate(self, config: S) -> float:
        """Returns the kernel's time in nanoseconds, without its launch."""
        resident = self.resident(config)
        each = self.steps(config) * self._step_pace(config).of(resident) / resident + self._stores(config)
        return self._groups(config) * (each + self._waits_for_residual(config) / resident)

    def place(self, config: S, tile: Index, item: Index, shared: Array) -> Place:
        batch, row, column = unflatten(tile, self.grid(config))
        return Place(item, batch, row * config.tile[0], column * config.tile[1], shared)

    def start(self, kernel: Kernel, config: S, is_large: bool = False) -> Place:
        """Launches a work-group for each tile."""
        group, item = kernel.launch(prod(self.grid(config)), self.work_group(config))
        place = self.place(config, group, item, self.local(kernel, config, is_large))
        self.exit_past_stripe(kernel, place.batch, place.top)
        return place

    def pipeline(self, kernel: Kernel, config: S, place: Place, tiles: Sequence[Tile]) -> Pipeline:
        size, steps = self.buffer_size(config), self.steps(config)
        return Pipeline(kernel, place.item, tiles, place.shared, config.buffers, size, steps)

    def last_row_for(self, row: Index) -> Index:
        """Moves a row past the end onto the last one, so that loads from it need no branch."""
        return clamp(row, 0, self.product.m - 1)

    def _stored(self, config: S, place: Place, spots: list[Spot]) -> list[tuple[Spot, list[Index]]]:
        """Returns what this work-item stores, each with its bounds. The totals of a split sum are dealt out anew."""
        if config.split == 1:
            return [(spot, []) for spot in spots]
        (m, n, _), lanes, items = config.tile, spots[0][1].lanes, place.item.high + 1
        count = m * n // lanes
        numbers = [place.item + start for start in range(0, count, items)]
        offsets = [clamp(number, 0, count - 1) * lanes + lane(lanes) for number in numbers]
        return [((at // n, at % n), within([number], [count])) for at, number in zip(offsets, numbers, strict=True)]

    def _nearest(self, place: Place, spot: Spot) -> Spot:
        """Returns a spot's row and columns in the product, or if those lie outside it, the nearest inside."""
        column, lanes = place.left + spot[1], spot[1].lanes
        if self.product.n % lanes == 0 and column.high >= self.product.n:
            column = clamp(column // lanes, 0, self.product.n // lanes - 1) * lanes + lane(lanes)
        return self.last_row_for(place.top + spot[0]), column

    def _preload(self, kernel: Kernel, place: Place, stored: list[tuple[Spot, list[Index]]]) -> None:
        for spot, _ in stored:
            kernel.preload(kernel.place(self.product.output(place.batch, *self._nearest(place, spot))))

    def preload(self, kernel: Kernel, config: S, place: Place, spots: list[Spot]) -> None:
        """Starts the loads of a short epilogue, whose latency the sum then hides.

        Only NVIDIA's kernels do so. Intel's CPU runtime, on which portable ones are tried, may lose such values.
        """
        stored = self._stored(config, place, spots)
        if len(stored) * spots[0][1].lanes <= EARLY_RESULTS and self.target.has("ptx_async_copy"):
            self._preload(kernel, place, stored)

    def finish(
        self, kernel: Kernel, config: S, place: Place, part: Index, spots: list[Spot], values: list[Val]
    ) -> None:
        """Stores this work-item's `values` at their `spots`, once the parts of a split sum are added."""
        (m, n, _), lanes, shared = config.tile, spots[0][1].lanes, place.shared
        stored = self._stored(config, place, spots)

        def total(row: Index, column: Index) -> Val:
            def add_part(number: Index, sums: list[Val]) -> list[Val]:
                return [sums[0] + shared[(number * m + row) * n + column]]

            return fold(config.split, [constant(0, shared.dtype, lanes)], add_part, config.split)[0]

        if config.split > 1:
            kernel.barrier()
            for (row, column), value in zip(spots, values, strict=True):
                shared[(part * m + row) * n + column] = value
            kernel.barrier()
        batch = BATCH_OF_RESULTS // lanes
        for number, (spot, bounds) in enumerate(stored):
            if number % batch == 0:
                self._preload(kernel, place, stored[number : number + batch])
            inside = within([place.top + spot[0], place.left + spot[1]], [self.product.m, self.product.n])
            value = total(*spot) if config.split > 1 else values[number]
            self.store(kernel, place.batch, *self._nearest(place, spot), value, [*bounds, *inside])
