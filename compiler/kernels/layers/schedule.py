"""Computes a run of layers in one kernel. The tensors between them never reach global memory.

A work-group takes a tile of pixels. For each chunk of the inner channels, it computes the first product on the tile
with its halo, then the window, and adds the chunk's share to the totals of the last product. Each of those steps is
the register tile of "direct" or the patch of "window", with a tile of scratch memory as its input or its output.
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from math import prod

from texelc.compiler.builder.control import branch, clamp, narrow, repeat, when
from texelc.compiler.builder.index import Coords, Index, at_least_zero, lane, row_major_strides, unflatten, within
from texelc.compiler.builder.rounding import ceil_div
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
from texelc.compiler.kernels.views.arrays import Array
from texelc.compiler.kernels.views.scratch import Scratch
from texelc.compiler.kernels.views.view import working_dtype
from texelc.compiler.kernels.window import Window, WindowConfig
from texelc.dialects.layout import TEXEL, Layout
from texelc.dialects.types import Shape, dtype_of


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
            "height": model.sizes(run.tiled[0]),
            "width": model.sizes(run.tiled[1]),
            "chunk": model.chunks(),
            "vector": [max(TEXEL, self.widest)],
            "first_rows": rows if run.terms else [1],
            "first_columns": columns if run.terms else [1],
            "span": costs.spans(self.target) if run.taps else [1],
            "last_rows": rows if run.outputs else [1],
            "last_columns": columns if run.outputs else [1],
            "items": model.items(),
        }

    def complaints(self, config: LayersConfig) -> Iterator[str]:
        yield from super().complaints(config)
        tile = self.run.tile(config.height, config.width)
        first, last = (config.first_rows, config.first_columns), (config.last_rows, config.last_columns)
        if not {first, last} <= set(costs.register_tiles(self.target)):
            yield "a product's tile needs too many registers"
        if first[0] > prod(self.run.computed(tile)) or config.span > config.width or last[0] > prod(tile):
            yield "a register tile is larger than the work-group's"
        if config.chunk % (config.vector * config.first_columns):
            yield "a chunk is no multiple of the first product's tile"
        if sum(costs.scratch(self.run, config)) > costs.scratch_limit(self.target):
            yield "its tiles need too much memory"

    def default(self) -> LayersConfig:
        return self.promising()[0]

    def promising(self) -> Sequence[LayersConfig]:
        return costs.ranked(self.run, self.target)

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
        self._tile, self._words = self._run.tile(config.height, config.width), costs.scratch(self._run, config)
        self._chunks = ceil_div(self._run.channels, config.chunk)
        group, self._item = kernel.launch(groups, config.items)
        grid = [*map(ceil_div, self._run.covered, self._tile), 1 if self._run.outputs else self._chunks]
        *cell, self._own_chunk = unflatten(group, grid)
        placed = kernel.place(self._with(list(map(operator.mul, cell, self._tile)), Index()))
        kernel.exit_past_stripe(placed)
        self._due = [index for axis, index in enumerate(placed) if axis != schedule.along]
        """The first pixel that this group stores. A ragged last tile starts earlier, at `_origin`."""
        self._origin = [
            clamp(at, 0, a.size - n) for at, a, n in zip(self._due, self._run.axes, self._tile, strict=True)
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
        shapes = self._with(extent, self._config.chunk), self._with(strides, 1)
        return Scratch(layer.result, array, self._with(origin, channel), *map(tuple, shapes))

    def _register_tile(
        self, layer: Layer, kernel: Kernel, top: Index, rows: int, left: Index, columns: int
    ) -> tuple[RegisterTile, list[tuple[Index, Index, list[Index]]]]:
        """Returns a product's tile, and for each vector its row, its columns and the bounds for storing it."""
        direct, vector = Direct(layer, self._schedule.target), self._config.vector
        is_first, on_cpu = layer.anchor != self._schedule.anchor, self._schedule.on_cpu
        is_wide = not on_cpu and (not is_first or direct.lhs_is_contiguous) and direct.product.channels % TEXEL == 0
        stage = on_cpu and is_first and direct.gains_by_staging
        config = DirectConfig(vector, rows, columns, TEXEL if is_wide else 1, stage=stage)
        start = clamp(top, 0, direct.product.m - rows)
        pixels, offsets = (
            [start + row for row in range(rows)],
            [left + n * vector + lane(vector) for n in range(columns)],
        )
        is_ragged = direct.product.m % rows > 0
        places = [(m, n, at_least_zero(m - top) if is_ragged else []) for m in pixels for n in offsets]
        return RegisterTile(direct, kernel, config, Index(), pixels, offsets, Index()), places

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

    def _first_product(self, layer: Layer, output: Scratch, origin: Coords, channel: Index) -> None:
        config, extent = self._config, self._run.computed(self._tile)
        start = [
            clamp(at, 0, axis.source - size) for at, axis, size in zip(origin, self._run.axes, extent, strict=True)
        ]
        layer, width = layer.tile(tuple(self._with(extent, self._run.channels))), config.first_columns * config.vector
        kernel = self._kernel.for_layer(layer, self._with(start, Index()), output)

        def work(row: Index, column: Index) -> None:
            left = channel + column * width
            with when(within([left], [self._run.channels])):
                tile, places = self._register_tile(
                    layer, kernel, row * config.first_rows, config.first_rows, left, config.first_columns
                )
                for (m, n, own), total in zip(places, tile.whole_sum(), strict=True):
                    tile.schedule.store(kernel, Index(), m, n, total, own)

        self._share([ceil_div(prod(extent), config.first_rows), config.chunk // width], work)

    def _window(self, layer: Layer, output: Scratch | None, channel: Index) -> None:
        config, axis, window = self._config, self._run.tiled[1], Window(layer, self._schedule.target)
        kernel = self._kernel if output is None else self._kernel.for_layer(layer, (), output)
        grid = [ceil_div(size, config.span) if each == axis else size for each, size in enumerate(self._tile)]

        def work(*cell: Index) -> None:
            *corner, vector = cell
            due, first = corner[axis] * config.span, channel + vector * config.vector
            corner[axis] = clamp(due, 0, config.width - config.span)
            pixels = [[at + n * (each == axis) for each, at in enumerate(corner)] for n in range(config.span)]
            placed = [list(map(operator.add, self._origin, pixel)) for pixel in pixels]
            coords = [self._with(pixel, first + lane(config.vector)) for pixel in placed]
            with when(within([first], [self._run.channels])):
                for number, total in enumerate(window.totals(kernel, coords, config.vector)):
                    own = at_least_zero(pixels[number][axis] - due) if config.width % config.span else []
                    kernel.store(coords[number], total, own + ([] if output else self._own(placed[number])))

        self._share([*grid, config.chunk // config.vector], work)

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
            top = row * config.last_rows
            tile, places = self._register_tile(
                layer, kernel, top, config.last_rows, column * width, config.last_columns
            )
            zero = constant(0, totals.dtype, config.vector)
            sums = tile.partial_sum(channel // run.per_term, count, [zero] * len(places))
            for (m, n, own), total in zip(places, sums, strict=True):
                with when(own):
                    totals[m * pitch + n] += total

        self._share([ceil_div(prod(self._tile), config.last_rows), pitch // width], work)

    def _store(self, totals: Array) -> None:
        vector, pitch = self._config.vector, costs.padded_outputs(self._run, self._config)
        strides = row_major_strides(self._tile)

        def work(*cell: Index) -> None:
            *pixel, column = cell
            placed, n = list(map(operator.add, self._origin, pixel)), column * vector + lane(vector)
            total = totals[sum(map(operator.mul, pixel, strides), Index()) * pitch + n]
            self._kernel.store(self._with(placed, n), total, self._own(placed))

        self._share([*self._tile, ceil_div(self._run.outputs, vector)], work)

    def compute(self) -> None:
        (first, window, last), words, vector = self._schedule.roles, self._words, self._config.vector
        inner = [(layer, size) for layer, size in ((first, words.first), (window, words.window)) if layer and size]
        arrays = {layer: self._array(size, working_dtype(dtype_of(layer.result))) for layer, size in inner}
        halo = [at * axis.step + axis.start for at, axis in zip(self._origin, self._run.axes, strict=True)]
        if first and window:
            self._pad(first, arrays[first], halo, Window(window, self._schedule.target).padding)

        def add_chunk(number: Index) -> None:
            channel = number * self._config.chunk
            if first:
                output = self._scratch(first, arrays[first], halo, self._run.needed(self._tile), channel)
                self._first_product(first, output, halo, channel)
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
