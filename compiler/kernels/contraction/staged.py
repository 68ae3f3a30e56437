"""What the products that stage their operands in local memory share.

A work-group computes one tile of the output. When there are too few tiles to fill the device, as at batch 1, it also
splits the sum among its work-items, which costs no second launch.
"""

import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol, TypeVar

from texelc.compiler.builder.index import Index, unflatten
from texelc.compiler.builder.rounding import ceil_div
from texelc.compiler.builder.values import Val
from texelc.compiler.ir import ops
from texelc.compiler.kernels.base.cooperate import sum_slices
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.base.occupancy import Needs, Pace
from texelc.compiler.kernels.base.schedule import LATENCY_NS
from texelc.compiler.kernels.contraction.common import Access, Contraction, packable_weight
from texelc.compiler.kernels.contraction.prefetching import Tile
from texelc.compiler.kernels.views.arrays import Array
from texelc.dialects import mem
from texelc.dialects.types import dtype_of, itemsize, shape_of
from texelc.runtime.format.target import ProductCosts

COPY_BYTES = 16
DATA_SHARE = 0.692
"""At most this share of a work-item's registers can hold data without spills."""


class StagedConfig(Protocol):
    @property
    def tile(self) -> tuple[int, int, int]:
        """The rows, columns and terms of the sum that a work-group holds at once."""

    @property
    def buffer_size(self) -> int: ...

    @property
    def buffers(self) -> int: ...

    @property
    def split(self) -> int: ...


S = TypeVar("S", bound=StagedConfig)
Offset = Callable[[Index, Index], Index]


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

    def complaints(self, config: S) -> Iterator[str]:
        yield from super().complaints(config)
        registers, unit = self.registers(config), self.target.unit
        if (
            registers > unit.registers_per_item * DATA_SHARE
            or (registers + 32) * self.work_group(config) > unit.registers
        ):
            yield "it needs too many registers"

    def steps(self, config: S) -> int:
        return ceil_div(self.product.k, config.tile[2])

    def local_elements(self, config: S) -> int:
        m, n, _ = config.tile
        staged = min(config.buffers, self.steps(config)) * config.buffer_size
        return max(staged, m * n * config.split if config.split > 1 else 0)

    def explicit_lanes(self, config: S) -> int:
        return 1

    def can_copy(self, operand: int, axis: int, dtype: str) -> bool:
        """Whether an operand lies in a buffer of `dtype`, in aligned vectors along `axis`, or can be packed so."""
        memory = self.dispatch.argument_of(self.anchor.operands[operand])
        if memory is None or dtype_of(memory) != dtype:
            return False
        layout, shape = mem.layout_of(memory), shape_of(memory)
        size = self.product.channels if operand == 0 else shape[axis]
        is_packed = operand == 1 and packable_weight(self.dispatch) is not None
        is_dense = not layout.is_texture and not layout.strides and layout.fastest_axis(shape) == axis
        return size % (COPY_BYTES // itemsize(dtype)) == 0 and (is_packed or is_dense)

    @abstractmethod
    def candidates(self) -> Iterator[S]:
        """The configs among which the default is chosen."""

    def _ranked(self) -> Iterator[S]:
        return filter(self.is_valid, sorted(self.candidates(), key=self.estimate))

    def default(self) -> S:
        return next(self._ranked())

    def promising(self) -> Sequence[S]:
        return list(itertools.islice(self._ranked(), 16))

    @cached_property
    def _lhs_loads(self) -> float:
        """For one element of the input: a fused depthwise convolution reads a whole window."""
        return max((len(op.operands) / 2 for op in self.dispatch.ops if ops.RECOMPUTE in op.attributes), default=1)

    def _step_pace(self, config: S) -> Pace:
        product, costs, (m, n, _), items = self.product, self.costs, config.tile, self.work_group(config)
        warps, work = ceil_div(items, 32), self.step_work(config)
        per_byte = (
            costs.byte + costs.byte_in_registers * work.through_registers + costs.byte_of_taps * (product.taps > 1)
        )
        per_byte *= 1 + costs.partial_sector * (32 / min(32, work.row_bytes) - 1)
        busy = warps * (costs.multiply * work.multiplies + costs.read * work.reads + costs.barrier)
        busy += (m * self._lhs_loads + n) * work.row_bytes * per_byte
        return Pace(busy, busy * max(1, costs.warps_to_fill / warps) + costs.latency / max(1, config.buffers - 1))

    def _stores(self, config: S) -> float:
        return self.costs.result * config.tile[0] * config.tile[1] * config.split

    def pace(self, config: S, groups: int) -> Pace:
        step, steps = self._step_pace(config), self.steps(config)
        return Pace(step.busy * steps + self._stores(config), step.alone * steps + LATENCY_NS)

    def estimate(self, config: S) -> float:
        """The kernel's time in nanoseconds, without its launch."""
        product, (m, n, _) = self.product, config.tile
        groups = ceil_div(product.batches * ceil_div(product.m, m) * ceil_div(product.n, n), self.target.compute_units)
        needs = Needs(self.work_group(config), self.registers(config), 4 * self.local_elements(config))
        resident = max(1, min(groups, needs.resident(self.target.unit)))
        return groups * (self.steps(config) * self._step_pace(config).of(resident) / resident + self._stores(config))

    def start(self, kernel: Kernel, config: S) -> Place:
        m, n, _ = config.tile
        grid = [self.product.batches, ceil_div(self.product.m, m), ceil_div(self.product.n, n)]
        group, item = kernel.launch(grid[0] * grid[1] * grid[2], self.work_group(config))
        batch, tile_m, tile_n = unflatten(group, grid)
        self.exit_past_stripe(kernel, batch, tile_m * m)
        return Place(item, batch, tile_m * m, tile_n * n, kernel.local(self.local_elements(config), self.dtype))

    def lhs_tile(self, kernel: Kernel, config: S, place: Place, lanes: int, offset: Offset) -> Tile:
        """Rows by terms."""
        m, _, k = config.tile

        def access(step: Index, row: Index, term: Index) -> Access:
            return self.lhs_access(kernel, place.batch, place.top + row, *self.split_k(step * k + term))

        return Tile(kernel.view(self.anchor.operands[0]), m, k, lanes, access, offset)

    def rhs_tile(self, kernel: Kernel, config: S, place: Place, lanes: int, offset: Offset) -> Tile:
        """Terms by columns."""
        _, n, k = config.tile

        def access(step: Index, term: Index, column: Index) -> Access:
            return self.rhs_access(place.batch, *self.split_k(step * k + term), place.left + column)

        return Tile(kernel.view(self.anchor.operands[1]), k, n, lanes, access, offset)

    def finish(
        self, kernel: Kernel, config: S, place: Place, part: Index, partials: list[tuple[Index, Index, Val]]
    ) -> None:
        """Stores this work-item's vectors, each at its row and columns of the tile, once the parts are summed."""

        def store(row: Index, column: Index, value: Val) -> None:
            self.store(kernel, place.batch, place.top + row, place.left + column, value)

        if config.split == 1:
            for partial in partials:
                store(*partial)
        else:
            kernel.barrier()
            sum_slices(kernel, place.shared, partials, config.tile[:2], part, place.item, store)
