"""How many work-groups one compute unit of a desktop GPU runs at once. The limits are those of NVIDIA's H200."""

from collections.abc import Iterable
from math import ceil, hypot
from typing import NamedTuple

REGISTER_FILE = 1 << 16
MAX_REGISTERS = 255
SPARE_REGISTERS = 40
"""That a work-item needs for addresses and counters, beside those for data."""
LOCAL_BYTES = 224_000
MAX_ITEMS = 2048
MAX_GROUPS = 32


class Needs(NamedTuple):
    """Of one work-group."""

    items: int
    registers: int
    """For the data of each work-item."""
    local_bytes: int

    @property
    def resident(self) -> int:
        """Zero if the driver would have to spill registers to fit even one."""
        by_registers = REGISTER_FILE // ((self.registers + SPARE_REGISTERS) * self.items)
        return min(by_registers, LOCAL_BYTES // max(1, self.local_bytes), MAX_ITEMS // self.items, MAX_GROUPS)


class Pace(NamedTuple):
    """The nanoseconds of one work-group."""

    busy: float
    """For which it keeps the others on its unit waiting."""
    alone: float
    """That it takes however few they are."""

    def of(self, groups: int) -> float:
        """The time of so many at once on one unit."""
        return hypot(self.busy * groups, self.alone)


def registers_within(items: int, resident: int) -> int:
    """The most that a work-item may take if a unit is to hold `resident` work-groups."""
    warps = ceil(resident * ceil(items / 32) / 4) * 4  # each quarter of the registers serves whole warps
    return min(MAX_REGISTERS, REGISTER_FILE // (warps * 32) // 8 * 8)


def greatest(needs: Iterable[Needs]) -> Needs:
    """What a work-group needs if it may run any of several kernels."""
    return Needs(*map(max, zip(*needs, strict=True)))
