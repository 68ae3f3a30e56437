"""How the work-items of a group combine their values: within a sub-group where the target has those, and else
through local memory.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable

from texelc.compiler.builder.control import fold, narrow, when
from texelc.compiler.builder.index import Index, lane, within
from texelc.compiler.builder.rounding import powers
from texelc.compiler.builder.values import Val, constant, create, join
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.views.arrays import Array
from texelc.dialects.attributes import to_attribute
from texelc.dialects.ocl import EXCHANGE_WIDTHS
from texelc.runtime.format.target import Target

FAN_IN = 16
LOADS_AT_ONCE = 8
"""A GPU with few registers combines more elements than this in a loop."""


def all_reduce_elements(teams: int, members: int, lanes: int) -> int:
    """The local memory of one `all_reduce`."""
    return 0 if members == 1 else teams * members * lanes + all_reduce_elements(teams, max(1, members // FAN_IN), lanes)


def exchange_width(target: Target) -> int:
    """Returns how many neighbouring work-items can exchange values without memory. Real sub-groups may be wider."""
    form = next(filter(target.has, EXCHANGE_WIDTHS), None)
    if form == "khr_shuffle":
        return powers(1, min(EXCHANGE_WIDTHS[form], target.work_group_multiple))[-1]
    return EXCHANGE_WIDTHS[form] if form else 1


def bits_as(dtype: str, bits: Val) -> Val:
    return bits if bits.dtype == dtype else create("arith.bitcast", dtype, bits.lanes, [bits])


def exchange(target: Target, value: Val, mask: int) -> Val:
    """Gives each work-item the 32-bit values of the one whose number differs by `mask`. All must take part."""
    attributes = {"mask": to_attribute(mask), "form": to_attribute(next(filter(target.has, EXCHANGE_WIDTHS)))}

    floats = bits_as("float32", value)
    taken = [create("ocl.exchange", "float32", 1, [floats[one]], **attributes) for one in range(value.lanes)]
    return bits_as(value.dtype, join(taken))


def _near_members(kernel: Kernel, dtype: str, members: int, stride: int | None) -> int:
    """Returns how many of a team's members, which are `stride` work-items apart, lie in one sub-group."""
    width = exchange_width(kernel.target)
    if stride is None or stride.bit_count() != 1 or kernel.items % width or dtype != "float32":
        return 1
    return max(1, math.gcd(members, width // stride)) if stride < width else 1


def _across_near(target: Target, combine: Callable[[Val, Val], Val], value: Val, near: int, stride: int | None) -> Val:
    for step in powers(1, near // 2) if stride and near > 1 else ():
        value = combine(value, exchange(target, value, step * (stride or 1)))
    return value


def all_reduce(
    kernel: Kernel,
    value: Val,
    combine: Callable[[Val, Val], Val],
    team: Index,
    member: Index,
    members: int,
    stride: int | None = None,
) -> Val:
    """Gives each of a team's members, a power of two, the combination of all their values.

    With the `stride` from one member's work-item to the next one's, it makes use of sub-groups.
    """
    near = _near_members(kernel, value.dtype, members, stride)
    value, member, members = _across_near(kernel.target, combine, value, near, stride), member // near, members // near
    while members > 1:
        shared = kernel.local((team.high + 1) * members * value.lanes, value.dtype)

        def slot(number: Index) -> Index:
            """Neighbouring work-items meet in no bank: those of other teams lie side by side too."""
            at = team * members + number if (stride or 1) == 1 else number * (team.high + 1) + team
            return at * value.lanes + lane(value.lanes)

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
    stride: int | None = None,
    least_lanes: int = 1,
) -> None:
    """Adds up tiles of `shape`, one for each `part` of a split sum, and has all work-items `finish` the total.

    `partials` are the row, the columns and the value of this work-item's vectors in the tile of its part.
    `stride` is as for `all_reduce`. The total is finished in vectors as wide as those, or of `least_lanes`.
    """
    (rows, columns), lanes = shape, 1
    near = _near_members(kernel, shared.dtype, part.high + 1, stride)
    part = part // near
    for row, column, value in partials:
        shared[(part * rows + row) * columns + column] = _across_near(kernel.target, operator.add, value, near, stride)
        lanes = max(least_lanes, column.lanes)
    kernel.barrier()

    def total(number: Index) -> None:
        offset = number * lanes + lane(lanes)
        zero, parts = constant(0, shared.dtype, lanes), part.high + 1
        (value,) = fold(parts, [zero], lambda i, sums: [sums[0] + shared[i * (rows * columns) + offset]], parts)
        finish(offset // columns, offset % columns, value)

    shares(rows * columns // lanes, item, total)
