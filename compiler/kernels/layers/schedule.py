"""Computes a run of layers in one kernel. The tensors between them never reach global memory.

A work-group takes a tile of pixels. For each chunk of the inner channels, it computes the first product on the tile
with its halo, then the window, and adds the chunk's share to the totals of the last product. Each of those steps is
the register tile of "direct" or the patch of "window", with a tile of scratch memory as its input or its output.
"""

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from math import prod

from texelc.compiler.builder.control import branch, clamp, narrow, repeat, when
from texelc.compiler.builder.index import (
    Coords,
    Index,
    at_least_zero,
    flatten,
    lane,
    row_major_strides,
    unflatten,
    within,
)
from texelc.compiler.builder.rounding import ceil_div, power_above
from texelc.compiler.builder.values import Val, constant
from texelc.compiler.ir.dispatch import Layer
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.base.occupancy import Pace
from texelc.compiler.kernels.base.schedule import Schedule
from texelc.compiler.kernels.contraction.direct import Direct
from texelc.compiler.kernels.contraction.register_tile import DirectConfig, RegisterTile
from texelc.compiler.kernels.layers import costs
from texelc.compiler.kernels.layers.costs import LayersConfig
from texelc.compiler.kernels.layers.runs import Run, channel_axis, is_window
from texelc.compiler.kernels.layers.window import Window, WindowConfig
from texelc.compiler.kernels.views.arrays import Array
from texelc.compiler.kernels.views.scratch import Scratch
from texelc.compiler.kernels.views.view import working_dtype
from texelc.dialects.layout import TEXEL, Layout
from texelc.dialects.types import Shape, dtype_of
from texelc.runtime.format.costs import LayerCosts


class Layers(Schedule[LayersConfig]):
    name = "layers"
    Config = LayersConfig
    kinds = ("layers",)

    @cached_property
    def along(self) -> int:
        """Gives the axis of the channels."""
        return channel_axis(self.anchor)

    @cached_property
    def run(self) -> Run:
        run, stripe = Run.of([layer.anchor for layer in self.dispatch.layers]), self.dispatch.stripe
        return replace(run, stripe=(stripe.axis - (stripe.axis > self.along), stripe.rows)) if stripe else run

    @cached_property
    def roles(self) -> tuple[Layer | None, Layer | None, Layer | None]:
        """Gives the first product, the window and the last product."""
        layers: Sequence = self.dispatch.layers
        window = next((layer for layer in layers if is_window(layer.anchor)), None)
        return layers[0] if self.run.terms else None, window, layers[-1] if self.run.outputs else None

    @cached_property
    def _model(self) -> costs.Model:
        return costs.Model(self.run, self.target)

    @property
    def sizes(self) -> tuple[int, ...]:
        run = self.run
        counts = run.terms, run.channels, run.taps, run.outputs, prod(axis.step for axis in run.axes)
        return (*run.covered, *(max(1, count) for count in counts))

    @property
    def flops(self) -> int:
        run, pixels = self.run, prod(self.run.covered)
        sources = prod(axis.source for axis in run.axes) * pixels // prod(axis.size for axis in run.axes)
        return 2 * run.channels * (sources * run.terms + pixels * (run.taps + run.outputs))

    def choices(self) -> Mapping[str, Sequence[int]]:
        run, model = self.run, self._model
        rows, columns = (sorted(set(each)) for each in zip(*costs.register_tiles(self.target), strict=True))
        return {
            "height": self._sides(run.tiled[0]),
            "width": self._sides(run.tiled[1]),
            "chunk": model.chunks(),
            "vector": [max(TEXEL, self.widest)],
            "first_rows": rows if run.terms else [1],
            "first_columns": columns if run.terms else [1],
            "span": costs.spans(self.target) if run.taps else [1],
            "last_rows": rows if run.outputs else [1],
            "last_columns": columns if run.outputs else [1],
            "items": model.items(),
            "copies": [False, True] if run.terms else [False],
        }

    def _sides(self, axis: int) -> Sequence[int]:
        """No side cuts an open axis evenly, so any will do."""
        return range(1, costs.SIDES[-1] + 1) if axis >= 0 and self.run.axes[axis].is_open else self._model.sizes(axis)

    def gains_by_tier(self) -> bool:
        return not self.on_cpu or any(self.run.axes[axis].is_open for axis in self.run.tiled if axis >= 0)

    def complaints(self, config: LayersConfig) -> Iterator[str]:
        yield from super().complaints(config)
        tile = self.run.tile(config.height, config.width)
        first, last = (config.first_rows, config.first_columns), (config.last_rows, config.last_columns)
        if not {first, last} <= set(costs.register_tiles(self.target)):
            yield "a product's tile needs too many registers"
        if first[0] > self.run.computed(tile)[self.run.tiled[1]] or config.span > config.width or last[0] > prod(tile):
            yield "a register tile is larger than the work-group's"
        if config.chunk % (config.vector * config.first_columns):
            yield "a chunk is no multiple of the first product's tile"
        if sum(costs.scratch(self.run, config)) > costs.scratch_limit(self.target):
            yield "its tiles need too much memory"

    def default(self) -> LayersConfig:
        return self.promising()[0]

    def ranked(self) -> Iterator[LayersConfig]:
        return iter(self.promising())

    def promising(self) -> Sequence[LayersConfig]:
        return costs.ranked(self.run, self.target)

    @property
    def costs(self) -> LayerCosts:
        return self._model.costs

    def estimate(self, config: LayersConfig) -> float:
        return self._model.nanoseconds(config)

    def registers(self, config: LayersConfig) -> int:
        return costs.registers(config)

    def pace(self, config: LayersConfig, groups: int) -> Pace:
        return self._model.pace(config)

    def packing(self, config: LayersConfig) -> dict[int, Layout]:
        first, window, last = self.roles
        layouts = Window(window, self.target).packing(WindowConfig(config.vector)) if window else {}
        for layer, columns in (first, config.first_columns), (last, config.last_columns):
            layouts |= Direct(layer, self.target).packing(DirectConfig(config.vector, columns=columns)) if layer else {}
        return layouts

    def build(self, kernel: Kernel, config: LayersConfig) -> None:
        _WorkGroup(self, kernel, config, self._model.groups(config)).compute()


class _WorkGroup:
    """Builds the code for one tile. Coordinates and shapes here leave out the channels, until `_with` adds them."""

    def __init__(self, schedule: Layers, kernel: Kernel, config: LayersConfig, groups: int) -> None:
        self._schedule, self._kernel, self._config, self._run = schedule, kernel, config, schedule.run
        self._tile, self._words = (
            self._run.tile(config.height, config.width),
            costs.scratch(self._run, config),
        )
        self._chunks = ceil_div(self._run.channels, config.chunk)
        group, self._item = kernel.launch(groups, config.items)
        grid = [*map(ceil_div, self._run.covered, self._tile), 1 if self._run.outputs else self._chunks]
        *cell, self._own_chunk = unflatten(group, grid)
        placed = kernel.place(self._with(list(map(operator.mul, cell, self._tile)), Index()))
        kernel.exit_past_stripe(placed)
        self._due = [index for axis, index in enumerate(placed) if axis != schedule.along]
        """The first pixel that this group stores. A ragged last tile starts earlier, at `_origin`."""
        self._origin = [
            at if axis.is_open else clamp(at, 0, axis.size - side)
            for at, axis, side in zip(self._due, self._run.axes, self._tile, strict=True)
        ]

    def _with(self, pixel: Sequence, channel: Index | int) -> list:
        return [*pixel[: self._schedule.along], channel, *pixel[self._schedule.along :]]

    def _array(self, words: int, dtype: str) -> Array:
        return self._kernel.private(words, dtype) if self._schedule.on_cpu else self._kernel.local(words, dtype)

    def _share(self, grid: Sequence[int], work: Callable[..., None]) -> None:
        """Deals the cells of a grid to the work-items. A lone one takes them in nested loops."""

        def nest(cell: list[Index]) -> None:
            if len(cell) == len(grid):
                return work(*cell)
            return repeat(grid[len(cell)], lambda index: nest([*cell, index]), unroll=1)

        def take(turn: Index) -> None:
            with when(within([number := turn * self._config.items + self._item], [prod(grid)])):
                work(*unflatten(narrow(number, 0, prod(grid) - 1), grid))

        if self._config.items == 1:
            return nest([])
        repeat(ceil_div(prod(grid), self._config.items), take, unroll=1)
        return self._kernel.barrier()

    def _scratch(self, layer: Layer, array: Array, origin: Coords, extent: Shape, channel: Index) -> Scratch:
        strides = [stride * costs.pitch(self._config.chunk, self._config) for stride in row_major_strides(extent)]
        return Scratch(layer.result, array, self._with(origin, channel), tuple(self._with(strides, 1)))

    def _register_tile(
        self, layer: Layer, kernel: Kernel, pixels: list[Index], left: Index, columns: int
    ) -> RegisterTile:
        direct, vector = Direct(layer, self._schedule.target), self._config.vector
        is_contiguous = layer.anchor == self._schedule.anchor or direct.lhs_is_contiguous
        is_wide = not self._schedule.on_cpu and is_contiguous and direct.product.channels % TEXEL == 0
        config = DirectConfig(vector, len(pixels), columns, TEXEL if is_wide else 1)
        offsets = [left + number * vector + lane(vector) for number in range(columns)]
        return RegisterTile(direct, kernel, config, Index(), pixels, offsets, Index())

    def _stretch(self, number: Index, length: int, size: int) -> list[tuple[Index, list[Index]]]:
        """Returns the indices of one stretch of an axis, each with the bounds under which it is to be stored.

        A ragged last stretch moves back, and leaves to the one before it what they have in common.
        """
        start = clamp(number * length, 0, size - length)
        return [(start + n, at_least_zero(start + n - number * length) if size % length else []) for n in range(length)]

    def _copy_input(self, layer: Layer, start: Coords) -> None:
        """Brings the first product's input to scratch memory, with its padding, its conversion and its producers."""
        run, tensor, last = self._run, layer.anchor.operands[0], len(self._tile)  # type: ignore[union-attr]
        source, extent = self._kernel.view(tensor), self._with(run.read(self._tile), run.inputs)
        is_planar = layer.is_contiguous(tensor, last) and run.per_term == 1
        fastest = last if is_planar else self._schedule.along
        lanes = min(self._config.vector, power_above(extent[fastest]))
        order = sorted(range(len(extent)), key=lambda axis: axis == fastest)
        grid = [ceil_div(extent[axis], lanes) if axis == fastest else extent[axis] for axis in order]
        steps = [stride * lanes for stride in row_major_strides(grid)[:-1]] + [1]
        origin = self._with(
            [at * axis.step + axis.start for at, axis in zip(start, run.first_axes, strict=True)], Index()
        )
        strides = tuple(steps[order.index(axis)] for axis in range(len(extent)))
        scratch = Scratch(tensor, self._array(prod(grid) * lanes, source.dtype), origin, strides)

        def copy(*cell: Index) -> None:
            stored = [*cell[:-1], cell[-1] * lanes + lane(lanes)]
            coords = [at + stored[order.index(axis)] for axis, at in enumerate(origin)]
            scratch.store(coords, source.masked(coords, within(coords, source.shape)))

        self._share(grid, copy)
        self._kernel.keep(tensor, scratch)

    def _pad(self, layer: Layer, array: Array, origin: Coords, number: float) -> None:
        """Fills the pixels of a halo that lie outside the tensor. No chunk writes over them."""
        extent, vector = self._run.needed(self._tile), self._config.vector
        scratch, sources = self._scratch(layer, array, origin, extent, Index()), [a.source for a in self._run.axes]

        def fill(*cell: Index) -> None:
            def outside() -> list[Val]:
                for channel in range(0, self._config.chunk, vector):
                    scratch.store(self._with(pixel, lane(vector) + channel), constant(number, array.dtype))
                return []

            branch(within(pixel := list(map(operator.add, origin, cell)), sources), [], list, outside)

        if within([*origin, *map(operator.add, origin, [size - 1 for size in extent])], sources * 2):
            self._share(extent, fill)

    def _first_product(self, layer: Layer, output: Scratch, start: Coords, halo: Coords, channel: Index) -> None:
        config, extent, along = self._config, self._run.computed(self._tile), self._run.tiled[1]
        layer, width = layer.tile(tuple(self._with(extent, self._run.channels))), config.first_columns * config.vector
        kernel = self._kernel.for_layer(layer, self._with(start, Index()), output)
        grid = [ceil_div(size, config.first_rows) if axis == along else size for axis, size in enumerate(extent)]

        def work(*cell: Index) -> None:
            *corner, column = cell
            left, stretch = channel + column * width, self._stretch(corner[along], config.first_rows, extent[along])
            line = [
                at + first - origin if axis != along else Index()
                for axis, (at, first, origin) in enumerate(zip(corner, start, halo, strict=True))
            ]
            with when(within([left, *line], [self._run.channels, *self._run.needed(self._tile)])):
                pixels = [flatten([*corner[:along], at, *corner[along + 1 :]], extent) for at, _ in stretch]
                tile = self._register_tile(layer, kernel, pixels, left, config.first_columns)
                places = itertools.product(zip(pixels, stretch, strict=True), tile.columns)
                for ((m, (_, own)), n), total in zip(places, tile.whole_sum(), strict=True):
                    tile.schedule.store(kernel, Index(), m, n, total, own if config.items > 1 else ())

        self._share([*grid, config.chunk // width], work)

    def _window(self, layer: Layer, output: Scratch | None, channel: Index) -> None:
        config, along, window = self._config, self._run.tiled[1], Window(layer, self._schedule.target)
        kernel = self._kernel if output is None else self._kernel.for_layer(layer, (), output)
        grid = [ceil_div(size, config.span) if axis == along else size for axis, size in enumerate(self._tile)]

        def work(*cell: Index) -> None:
            *corner, vector = cell
            first, stretch = channel + vector * config.vector, self._stretch(corner[along], config.span, config.width)
            pixels = [self._placed([*corner[:along], at, *corner[along + 1 :]]) for at, _ in stretch]
            coords = [self._with(pixel, first + lane(config.vector)) for pixel in pixels]
            with when(within([first], [self._run.channels])):
                for number, total in enumerate(window.totals(kernel, coords, config.vector)):
                    kernel.store(
                        coords[number], total, stretch[number][1] + ([] if output else self._own(pixels[number]))
                    )

        self._share([*grid, config.chunk // config.vector], work)

    def _placed(self, pixel: Coords) -> list[Index]:
        return list(map(operator.add, self._origin, pixel))

    def _own(self, pixel: Coords) -> list[Index]:
        """Returns the bounds under which a pixel of the tile is not that of an earlier tile too."""
        return at_least_zero(*map(operator.sub, pixel, self._due))

    def _last_product(self, layer: Layer, totals: Array, channel: Index) -> None:
        config, run = self._config, self._run
        layer, width = layer.tile(tuple(self._with(self._tile, run.outputs))), config.last_columns * config.vector
        kernel, pitch = (
            self._kernel.for_layer(layer, self._with(self._origin, Index())),
            costs.padded_outputs(run, config),
        )
        count = clamp(run.channels - channel, 1, config.chunk) // run.per_term

        def work(row: Index, column: Index) -> None:
            stretch = self._stretch(row, config.last_rows, prod(self._tile))
            tile = self._register_tile(layer, kernel, [m for m, _ in stretch], column * width, config.last_columns)
            places = list(itertools.product(stretch, tile.columns))
            sums = tile.partial_sum(
                channel // run.per_term, count, [constant(0, totals.dtype, config.vector)] * len(places)
            )
            for ((m, own), n), total in zip(places, sums, strict=True):
                with when(own):
                    totals[m * pitch + n] += total

        self._share([ceil_div(prod(self._tile), config.last_rows), pitch // width], work)

    def _store(self, totals: Array) -> None:
        vector, pitch = self._config.vector, costs.padded_outputs(self._run, self._config)

        def work(*cell: Index) -> None:
            *pixel, column = cell
            placed, n = self._placed(pixel), column * vector + lane(vector)
            total = totals[flatten(pixel, self._tile) * pitch + n]
            self._kernel.store(self._with(placed, n), total, self._own(placed))

        self._share([*self._tile, ceil_div(self._run.outputs, vector)], work)

    def compute(self) -> None:
        (first, window, last), words, vector = self._schedule.roles, self._words, self._config.vector
        inner = [(layer, size) for layer, size in ((first, words.first), (window, words.window)) if layer and size]
        arrays = {layer: self._array(size, working_dtype(dtype_of(layer.result))) for layer, size in inner}
        halo = [at * axis.step + axis.start for at, axis in zip(self._origin, self._run.axes, strict=True)]
        computed = zip(halo, self._run.axes, self._run.computed(self._tile), strict=True)
        start = [clamp(at, 0, max(0, at.high) if axis.is_open else axis.source - size) for at, axis, size in computed]
        halo[self._run.tiled[1]] -= self._run.margins(self._tile)[0]
        if first and words.input:
            self._copy_input(first, start)
        if first and window:
            self._pad(first, arrays[first], halo, Window(window, self._schedule.target).padding)

        def add_chunk(number: Index) -> None:
            channel = number * self._config.chunk
            if first:
                output = self._scratch(first, arrays[first], halo, self._run.needed(self._tile), channel)
                self._first_product(first, output, start, halo, channel)
            if window:
                between = self._scratch(window, arrays[window], self._origin, self._tile, channel) if last else None
                self._window(window, between, channel)
            if last:
                self._last_product(last, totals, channel)

        if last is None:
            return add_chunk(self._own_chunk)
        totals = self._array(words.totals, self._schedule.dtype)
        self._share(
            [words.totals // vector], lambda n: totals.__setitem__(n * vector + lane(vector), constant(0, totals.dtype))
        )
        repeat(self._chunks, add_chunk, unroll=1)
        return self._store(totals)
