"""How the work-items of a group combine their values, through local memory."""

import functools
from collections.abc import Callable, Iterable

from texelc.compiler.builder.control import fold, narrow, when
from texelc.compiler.builder.index import Index, lane, within
from texelc.compiler.builder.values import Val, constant
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.views.arrays import Array

FAN_IN = 16
LOADS_AT_ONCE = 8
"""A GPU with few registers combines more elements than this in a loop."""


def all_reduce_elements(teams: int, members: int, lanes: int) -> int:
    """The local memory of one `all_reduce`."""
    return 0 if members == 1 else teams * members * lanes + all_reduce_elements(teams, max(1, members // FAN_IN), lanes)


def all_reduce(
    kernel: Kernel, value: Val, combine: Callable[[Val, Val], Val], team: Index, member: Index, members: int
) -> Val:
    """Gives each of a team's members, a power of two, the combination of all their values."""
    while members > 1:
        shared = kernel.local((team.high + 1) * members * value.lanes, value.dtype)

        def slot(number: Index) -> Index:
            return (team * members + number) * value.lanes + lane(value.lanes)

        with when(within([member], [members])):
            shared[slot(member)] = value
        kernel.barrier()
        fan_in = min(members, FAN_IN)
        first = member % (members // fan_in) * fan_in
        if kernel.target.unit.is_small and fan_in * value.lanes > LOADS_AT_ONCE:
            (value,) = fold(
                fan_in - 1, [shared[slot(first)]], lambda n, x: [combine(x[0], shared[slot(first + n + 1)])], unroll=1
            )
        else:
            value = functools.reduce(combine, [shared[slot(first + other)] for other in range(fan_in)])
        members //= fan_in
    return value


def shares(count: int, item: Index, work: Callable[[Index], None]) -> None:
    """Calls `work` with each number below `count`, dealt in turn to the work-items of a group."""
    for start in range(0, count, item.high + 1):
        with when(within([item + start], [count])):
            work(narrow(item + start, 0, count - 1))


def sum_slices(
    kernel: Kernel,
    shared: Array,
    partials: Iterable[tuple[Index, Index, Val]],
    shape: tuple[int, int],
    part: Index,
    item: Index,
    finish: Callable[[Index, Index, Val], None],
) -> None:
    """Adds up tiles of `shape`, one for each `part` of a split sum, and has all work-items `finish` the total.

    `partials` are the row, the columns and the value of this work-item's vectors in the tile of its part.
    """
    rows, columns = shape
    lanes = 1
    for row, column, value in partials:
        shared[(part * rows + row) * columns + column] = value
        lanes = column.lanes
    kernel.barrier()

    def total(number: Index) -> None:
        offset = number * lanes + lane(lanes)
        zero, parts = constant(0, shared.dtype, lanes), part.high + 1
        (value,) = fold(parts, [zero], lambda i, sums: [sums[0] + shared[i * (rows * columns) + offset]], parts)
        finish(offset // columns, offset % columns, value)

    shares(rows * columns // lanes, item, total)
