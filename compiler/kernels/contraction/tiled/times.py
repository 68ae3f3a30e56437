"""Estimates the time of a tiled product, from the work in one step and the costs of the unit that multiplies."""

from dataclasses import dataclass
from typing import NamedTuple

from texelc.compiler.builder.rounding import ceil_div
from texelc.compiler.kernels.base.occupancy import WARP, Pace
from texelc.compiler.kernels.base.schedule import LATENCY_NS
from texelc.compiler.kernels.contraction.tiled.shapes import TiledConfig, Work
from texelc.runtime.format.costs import ProductCosts

SECTOR = 32
"""Global memory is read in pieces of this many bytes."""


class Load(NamedTuple):
    """What a config asks of the busiest compute unit."""

    work: Work
    items: int
    steps: int
    groups: int
    resident: int
    """This many of the `groups` run at once."""
    has_taps: bool
    residual_waits: int
    """A work-group waits this often for the loads of its epilogue. Only other work-groups can hide that."""


@dataclass(frozen=True)
class Timing:
    costs: ProductCosts
    config: TiledConfig
    load: Load

    def _step(self) -> Pace:
        costs, work, warps = self.costs, self.load.work, ceil_div(self.load.items, WARP)
        per_byte = (
            costs.byte + costs.byte_in_registers * work.through_registers + costs.byte_of_taps * self.load.has_taps
        )
        per_byte *= 1 + costs.partial_sector * (SECTOR / min(SECTOR, work.row_bytes) - 1)
        busy = warps * (costs.multiply * work.multiplies + costs.read * work.reads + costs.barrier)
        busy += work.lines * work.row_bytes * per_byte
        return Pace(busy, busy * max(1, costs.warps_to_fill / warps) + costs.latency / max(1, self.config.buffers - 1))

    def _stores(self) -> float:
        return self.costs.result * self.config.tile[0] * self.config.tile[1] * self.config.split

    def of_tile(self) -> Pace:
        step, steps = self._step(), self.load.steps
        return Pace(step.busy * steps + self._stores(), step.alone * steps + LATENCY_NS)

    def of_kernel(self) -> float:
        """Returns nanoseconds, without the launch."""
        load = self.load
        each = load.steps * self._step().of(load.resident) / load.resident + self._stores()
        return load.groups * (each + load.residual_waits * self.costs.latency / load.resident)
