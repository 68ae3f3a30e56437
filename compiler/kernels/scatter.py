"""Scatter. Each work-item owns a stretch of the output: it copies that, then applies the updates that fall in it.

So updates to one element apply in order with no atomics, and none can land outside the tensor.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import prod

from texelc.compiler.builder.control import narrow, repeat, when
from texelc.compiler.builder.index import Index, unflatten, variable, within
from texelc.compiler.builder.rounding import ceil_div, power_above, powers
from texelc.compiler.builder.values import Val, maximum, minimum
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.base.schedule import Schedule
from texelc.dialects.attributes import get
from texelc.runtime.sizes.dim import is_open

_COMBINE: dict[str, Callable[[Val, Val], Val]] = {
    "add": operator.add,
    "mul": operator.mul,
    "max": maximum,
    "min": minimum,
}


@dataclass(frozen=True)
class ScatterConfig:
    owners: int = 1
    items: int = 1


class Scatter(Schedule[ScatterConfig]):
    name = "scatter"
    Config = ScatterConfig
    kinds = ("scatter",)

    def choices(self) -> Mapping[str, Sequence[int]]:
        return {"owners": powers(1, 1 << 16), "items": self.work_groups()}

    def explicit_lanes(self, config: ScatterConfig) -> int:
        return 1

    def default(self) -> ScatterConfig:
        items = self.default_work_group()
        return ScatterConfig(min(power_above(self.target.compute_units * items), 1 << 16), items)

    def build(self, kernel: Kernel, config: ScatterConfig) -> None:
        source, positions, updates = map(kernel.view, self.anchor.operands)
        size, kind = prod(self.shape), get(self.anchor, "kind")
        stretch = ceil_div(size, config.owners)
        owners = config.owners if is_open(size) else ceil_div(size, stretch)
        with kernel.each(owners, config.items) as owner:

            def copy(offset: Index) -> None:
                with when(within([position := owner * stretch + offset], [size])):
                    coords = unflatten(narrow(position, 0, size - 1), self.shape)
                    kernel.output.store(coords, source.load(coords), [])

            def update(number: Index) -> None:
                at = unflatten(number, updates.shape)
                position = variable(minimum(maximum(positions.load(at), -1), size).cast("index"), -1, size)
                with when(within([position, position - owner * stretch], [size, stretch])):
                    coords, value = unflatten(narrow(position, 0, size - 1), self.shape), updates.load(at)
                    value = value if kind == "set" else _COMBINE[kind](kernel.output.load(coords), value)
                    kernel.output.store(coords, value, [])

            repeat(stretch, copy)
            repeat(prod(updates.shape), update, unroll=1)
