"""The generic schedule: each work-item computes a few vectors of the output. It runs any dispatch with no anchor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import prod
from typing import Any

from texelc.compiler.builder.control import narrow, repeat, when
from texelc.compiler.builder.index import Bounds, Coords, Index, lane, unflatten, variable, within
from texelc.compiler.builder.rounding import ceil_div, powers
from texelc.compiler.builder.values import as_val, maximum, minimum
from texelc.compiler.ir.dispatch import Dispatch
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.base.schedule import Schedule
from texelc.dialects.attributes import get
from texelc.dialects.layout import TEXEL
from texelc.dialects.types import shape_of
from texelc.runtime.format.target import Target
from texelc.runtime.sizes.dim import divides, is_open, upper

GROUPS_TO_WIDEN, GROUPS_TO_REPEAT = 8, 64
"""With so many work-groups for each unit, halves move faster in the widest vectors, or else in two narrow ones."""
LEAST_TRANSPOSED = 16
"""A transposition of shorter axes finds its lines in the cache."""


@dataclass(frozen=True)
class MapConfig:
    vector: int = 1
    repeat: int = 1
    """Consecutive vectors for each work-item."""
    items: int = 1


class Map(Schedule[MapConfig]):
    name = "map"
    Config = MapConfig
    kinds = ("map",)

    def choices(self) -> Mapping[str, Sequence[int]]:
        vectors = [1] if self.dispatch.has_loops or not self.shape else self.vectors()
        return {"vector": vectors, "repeat": powers(1, 256), "items": self.work_groups()}

    def default(self) -> MapConfig:
        vector = min(self.choices()["vector"][-1], self.vector_for(prod(self.shape)))
        if self.shape and not self._is_flat(vector):
            vector = min(vector, self.vector_for(self.shape[self._axes()[-1]]))
        each, items = prod(self.shape) // vector // self.target.compute_units, self.default_work_group()
        if self.on_cpu:
            return MapConfig(vector, powers(1, max(1, min(each // 8, 64)))[-1], items)
        is_large = self.target.kind == "desktop" and (each >= GROUPS_TO_WIDEN * items or self._read_axis is not None)
        if not is_large or self.choices()["vector"][-1] <= vector:
            return MapConfig(vector, 1, items)
        if divides(2 * vector, self.shape[self._axes()[-1]]):
            return MapConfig(2 * vector, 1, items)
        return MapConfig(vector, 2 if self._read_axis is None and each >= GROUPS_TO_REPEAT * items else 1, items)

    @cached_property
    def _read_axis(self) -> int | None:
        """Gives the axis along which the inputs are contiguous, if a GPU has to transpose them.

        Neighbouring work-items then go along that. They load whole lines together, and each stores a vector.
        """
        if self.on_cpu or self.output_layout.is_texture or self.dispatch.anchor is not None or not self.shape:
            return None
        *others, stored = self._axes()
        long = [axis for axis in others if min(upper(self.shape[axis]), upper(self.shape[stored])) >= LEAST_TRANSPOSED]
        is_contiguous = partial(self.dispatch.is_contiguous, self.dispatch.result)
        return None if not long or is_contiguous(stored) else next(filter(is_contiguous, long), None)

    def _axes(self) -> list[int]:
        """In the order of the output, so that stores are contiguous."""
        axes, fastest = self.output_layout.axes(self.shape), self.stored_axis()
        return sorted(axes, key=lambda axis: axis == fastest)

    def _is_flat(self, vector: int) -> bool:
        """Whether vectors run on from one short row into the next."""
        layout, size = self.output_layout, self.shape[self._axes()[-1]]
        is_dense = layout.block == 1 and not layout.strides and not self.dispatch.stripe
        return is_dense and not is_open(size) and size % min(vector, TEXEL) != 0 and size < 4 * vector

    def _store(self, kernel: Kernel, coords: Coords, bounds: Bounds) -> None:
        kernel.store(kernel.place(coords), bounds=bounds)

    def build(self, kernel: Kernel, config: MapConfig) -> None:
        axes, vector = self._axes(), config.vector
        sizes = [self.shape[axis] for axis in axes]
        is_flat = not sizes or self._is_flat(vector)
        grid = [ceil_div(prod(sizes), vector)] if is_flat else [*sizes[:-1], ceil_div(sizes[-1], vector)]
        count, order = prod(grid), list(range(len(grid)))
        if not is_flat:
            order.sort(key=lambda place: axes[place] == self._read_axis)

        def compute(number: Index) -> None:
            with when(within([number], [count])):
                found = unflatten(narrow(number, 0, count - 1), [grid[place] for place in order])
                *outer, last = (found[order.index(place)] for place in range(len(grid)))
                last = last * vector + lane(vector)
                stored = unflatten(last, sizes) if is_flat else [*outer, last]
                coords = [stored[axes.index(axis)] for axis in range(len(axes))]
                self._store(kernel, coords, within([last], [prod(sizes)]) if is_flat else ())

        with kernel.each(ceil_div(count, config.repeat), config.items) as work:
            repeat(min(config.repeat, upper(count)), lambda turn: compute(work * config.repeat + turn))


class WriteRows(Map):
    """It runs over the new rows of a state alone, or of two: the keys and the values.

    A start that is out of range, which a check elsewhere reports, counts as the nearest one that is not.
    """

    name = "write-rows"
    kinds = ("write_rows",)

    def __init__(self, dispatch: Dispatch, target: Target) -> None:
        super().__init__(dispatch, target)
        self.shape = shape_of(self.anchor.rows)

    def vectors(self) -> list[int]:
        return super().vectors() if self._axes()[-1] else [1]  # each index of axis 0 may have its own start

    def _is_flat(self, vector: int) -> bool:
        return False

    def _store(self, kernel: Kernel, coords: Coords, bounds: Bounds) -> None:
        for layer in self.dispatch.layers:
            write: Any = layer.anchor
            rows, starts = map(kernel.view, write.operands)
            axis, placed = get(write, "axis"), list(coords)
            last = shape_of(write.result)[axis] - self.shape[axis]
            start = starts.load([coords[0] if upper(starts.shape[0]) > 1 else Index()])
            first = variable(maximum(minimum(start.cast("index"), last), 0), 0, last)
            placed[axis] += first
            output = kernel.outputs[list(self.dispatch.writes).index(write.result)]
            inside = within(coords, self.shape)
            if len(kernel.outputs) > len(self.dispatch.layers):
                old_rows, offsets = kernel.outputs[1:]
                corner = [*coords[:axis], first, *[Index()] * (len(coords) - axis - 1)]
                old_rows.store(coords, output.load(placed), inside)
                offsets.store(coords[:axis], as_val(output.offset(corner), "int32"), [])
            kernel.for_layer(layer, (), output).store(placed, rows.load(coords), inside)
