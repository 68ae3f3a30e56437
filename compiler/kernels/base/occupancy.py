"""How many work-groups one compute unit of a GPU runs at once, and how long they take."""

from collections.abc import Iterable
from math import ceil, hypot
from typing import NamedTuple

from texelc.runtime.format.target import UnitLimits

WARP = 32
"""Costs are counted for this many work-items, which NVIDIA's and AMD's GPUs run in step."""


class Needs(NamedTuple):
    """What one work-group takes of its compute unit."""

    items: int
    registers: int
    """Each work-item holds so many for its data."""
    local_bytes: int

    def resident(self, unit: UnitLimits) -> int:
        """Returns how many a unit holds at once: none if the driver would have to spill registers to fit one."""
        by_registers = unit.registers // ((self.registers + unit.spare_registers) * self.items)
        return min(by_registers, unit.local_memory // max(1, self.local_bytes), unit.items // self.items, unit.groups)


class Pace(NamedTuple):
    """The nanoseconds of one work-group."""

    busy: float
    """For which it keeps the others on its unit waiting."""
    alone: float
    """That it takes however few they are."""

    def of(self, groups: int) -> float:
        """The time of so many at once on one unit."""
        return hypot(self.busy * groups, self.alone)


def registers_within(unit: UnitLimits, items: int, resident: int) -> int:
    """Returns the most registers that a work-item may take if a unit is to hold `resident` work-groups."""
    warps = ceil(resident * ceil(items / 32) / 4) * 4  # each quarter of the registers serves whole warps
    return min(unit.registers_per_item, unit.registers // (warps * 32) // 8 * 8)


def greatest(needs: Iterable[Needs]) -> Needs:
    """What a work-group needs if it may run any of several kernels."""
    return Needs(*map(max, zip(*needs, strict=True)))
