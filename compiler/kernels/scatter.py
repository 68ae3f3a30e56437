"""Scatter. Each work-item owns some columns of some rows of the output: it copies them, then applies their updates.

So updates to one element apply in order with no atomics, and none can land outside the tensor. An update keeps its
column, so a work-item reads only the positions in its own columns.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import prod

from texelc.compiler.builder.control import clamp, narrow, repeat, when
from texelc.compiler.builder.index import Coords, Index, lane, reshape, unflatten, variable, within
from texelc.compiler.builder.rounding import ceil_div, power_above, powers
from texelc.compiler.builder.values import Val, maximum, minimum
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.base.schedule import Schedule
from texelc.dialects.attributes import get
from texelc.dialects.types import shape_of
from texelc.dialects.typical import typical
from texelc.runtime.sizes.dim import divides, is_long, upper

COMBINE: dict[str, Callable[[Val, Val], Val]] = {
    "add": operator.add,
    "mul": operator.mul,
    "max": maximum,
    "min": minimum,
}
CPU_COLUMNS = 1024
"""A core takes up to so many consecutive columns. A GPU's work-item takes one vector of them."""


@dataclass(frozen=True)
class ScatterConfig:
    owners: int = 1
    """Where the columns give fewer work-items than this, several share the rows of each column."""
    items: int = 1


class Scatter(Schedule[ScatterConfig]):
    name = "scatter"
    Config = ScatterConfig
    kinds = ("scatter",)

    def choices(self) -> Mapping[str, Sequence[int]]:
        return {"owners": powers(1, 1 << 16), "items": self.work_groups()}

    def explicit_lanes(self, config: ScatterConfig) -> int:
        return 2 if self.on_cpu else 1

    def default(self) -> ScatterConfig:
        items = self.default_work_group()
        return ScatterConfig(min(power_above(self.target.compute_units * items), 1 << 16), items)

    def build(self, kernel: Kernel, config: ScatterConfig) -> None:
        source, positions, updates = map(kernel.view, self.anchor.operands)
        (*batch, rows, columns), count, kind = self.shape, updates.shape[-2], get(self.anchor, "kind")
        takes_rows = not is_long(shape_of(self.anchor.positions)[-1])
        width = max(each for each in powers(1, self.widest if takes_rows else 1) if divides(each, columns))
        vectors = columns // width
        block = min(upper(vectors), CPU_COLUMNS // width) if self.on_cpu else 1
        blocks = ceil_div(vectors, block)
        sharers = min(power_above(config.owners // max(1, typical(prod(batch) * blocks))), power_above(upper(rows)))
        own_rows, grid = ceil_div(rows, sharers), [*batch, sharers, blocks]
        with kernel.each(prod(grid), config.items) as owner:
            *outer, sharer, first = unflatten(owner, grid)

            def in_output(row: Index, column: Index) -> Coords:
                return reshape([*outer, row, column], self.shape, kernel.output.shape)

            def each_vector(work: Callable[[Index], None]) -> None:
                def at(number: Index) -> None:
                    work(narrow(first * block + number, 0, vectors - 1) * width + lane(width))

                repeat(clamp(vectors - first * block, 0, block), at)

            def copy(number: Index) -> None:
                # A core owns consecutive rows. A GPU's work-items take turns, so that their accesses coalesce.
                row = sharer * own_rows + number if self.on_cpu else number * sharers + sharer
                with when(within([row], [rows])):
                    row = narrow(row, 0, rows - 1)
                    each_vector(lambda at: kernel.output.store(in_output(row, at), source.load([*outer, row, at]), []))

            def if_owned(position: Val, work: Callable[[Index], None]) -> None:
                row = variable(minimum(maximum(position, -1), rows).cast("index"), -1, rows)
                with when(within([row], [rows])):
                    row = narrow(row, 0, rows - 1)
                    place, owned = (row - sharer * own_rows, own_rows) if self.on_cpu else (row % sharers - sharer, 1)
                    with when(within([place], [owned])):
                        work(row)

            def update(number: Index) -> None:
                def apply(row: Index, column: Index) -> None:
                    coords, value = in_output(row, column), updates.load([*outer, number, column])
                    value = value if kind == "set" else COMBINE[kind](kernel.output.load(coords), value)
                    kernel.output.store(coords, value, [])

                def apply_row(row: Index) -> None:
                    each_vector(lambda column: apply(row, column))

                def apply_element(column: Index) -> None:
                    if_owned(positions.load([*outer, number, column]), lambda row: apply(row, column))

                if takes_rows:
                    if_owned(positions.load([*outer, number, Index()]), apply_row)
                else:
                    each_vector(apply_element)

            repeat(own_rows, copy)
            repeat(count, update, unroll=1)
