"""3×3 convolutions by Winograd's F(2×2, 3×3), which takes 16 multiplications for a tile of 2×2 pixels, and not 36.

A work-group takes some tiles and some output channels. For one chunk of input channels after another, it transforms
each tile's 4×4 patch into 16 *terms*, and multiplies those by weights that were transformed when they were packed.
Then it turns each tile's 16 sums into four pixels. So its scratch memory does not grow with the picture.

The transforms only add and halve, and a pixel depends on its own 3×3 window alone. Larger tiles would save more, but
lose a digit, and spread a NaN to its neighbours.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

from texelc.compiler.builder.control import branch, clamp, fold, holds, narrow, repeat, when
from texelc.compiler.builder.index import Index, Indexish, as_index, lane, unflatten, within
from texelc.compiler.builder.rounding import ceil_div, powers
from texelc.compiler.builder.summation import SERIAL_PRODUCTS
from texelc.compiler.builder.values import Val, constant, multiply_add, select
from texelc.compiler.ir.geometry import Geometry
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.base.occupancy import Needs
from texelc.compiler.kernels.contraction import winograd_costs
from texelc.compiler.kernels.contraction.common import Contraction
from texelc.compiler.kernels.contraction.direct import tile_registers
from texelc.compiler.kernels.contraction.winograd_costs import TERMS, WinogradConfig
from texelc.compiler.kernels.views.arrays import Array
from texelc.compiler.kernels.views.storage import CACHE_LINE, Stored, prefetch
from texelc.dialects import mem
from texelc.dialects.bindings import ir
from texelc.dialects.layout import TEXEL, Layout
from texelc.dialects.types import dtype_of, shape_of
from texelc.dialects.typical import typical
from texelc.runtime.format.costs import WinogradCosts
from texelc.runtime.sizes.dim import is_open

PRIVATE_WORDS = 1 << 17
"""A work-item of a CPU keeps at most so many words of terms and sums."""
SUMS_IN_REGISTERS = 0.7
"""Sums take at most this share of a CPU's vector registers. With more, its compiler spills some."""
OPEN_TILES = 1024
"""The choice for an open size assumes this many tiles, so that all tiers of a plan pack their weights alike."""


def _tiles_along(size: int, dilation: int) -> int:
    """The two pixels of a tile lie `dilation` apart, so that many tiles interleave in each period of twice as many."""
    if is_open(size):
        return ceil_div(size, 2 * dilation) * dilation
    periods, rest = divmod(size, 2 * dilation)
    return periods * dilation + min(rest, dilation)


class Winograd(Contraction[WinogradConfig]):
    name = "winograd"
    Config = WinogradConfig
    kinds = ("conv",)
    grows_weights = True

    @cached_property
    def _weight(self) -> ir.Value | None:
        """Returns the memory of a constant weight. In half precision, a transformed one could overflow."""
        number = self.dispatch.reads.get(self.anchor.weight)
        memory = self.dispatch.arguments[number] if number is not None and number in self.dispatch.constants else None
        return memory if memory is not None and dtype_of(memory) == "float32" else None

    def applies(self) -> bool:
        geometry, product = Geometry.of(self.anchor), self.product
        is_plain = (geometry.kernel, geometry.strides, product.batches) == ((3, 3), (1, 1), 1)
        if not is_plain or self._weight is None or self.dtype != "float32" or not super().applies():
            return False
        layout = replace(mem.layout_of(self._weight), winograd=True)
        fits = not layout.is_texture or layout.image_size(shape_of(self._weight))[1] <= self.target.max_image_height
        return fits and product.channels <= SERIAL_PRODUCTS and any(map(self.is_valid, self._candidates()))

    @cached_property
    def _tile_grid(self) -> list[int]:
        return [self.shape[0], *map(_tiles_along, self.shape[2:], Geometry.of(self.anchor).dilations)]

    @cached_property
    def _layer(self) -> winograd_costs.Layer:
        """A direct convolution skips the taps that lie in the padding, which are many under a large dilation."""
        axes = zip(self.shape[2:], Geometry.of(self.anchor).dilations, strict=True)
        taps = prod(max(1, 3 - 2 * dilation / typical(size)) if dilation > 1 else 3 for size, dilation in axes)
        return winograd_costs.Layer(prod(self._tile_grid), self.product.m, taps, self.product.channels, self.product.n)

    @property
    def costs(self) -> WinogradCosts:
        return winograd_costs.costs_of(self.target)

    def estimate(self, config: WinogradConfig) -> float:
        return winograd_costs.time(self.target, self._layer, config, self._resident(config))

    def direct_estimate(self) -> float:
        return winograd_costs.direct_time(self.target, self._layer)

    def is_suited(self) -> bool:
        layer = self._layer._replace(tiles=OPEN_TILES, pixels=4 * OPEN_TILES) if self.dispatch.symbols else self._layer
        limit = winograd_costs.MARGIN * winograd_costs.direct_time(self.target, layer)
        return any(winograd_costs.time(self.target, layer, each, self._resident(each)) < limit for each in self._valid)

    @cached_property
    def _valid(self) -> list[WinogradConfig]:
        return list(filter(self.is_valid, self._candidates()))

    def choices(self) -> Mapping[str, Sequence[int]]:
        if self.on_cpu:
            vector = max(self.narrowest, self.widest)
            sizes = {"rows": range(1, 15), "columns": [1, 2, 3, 4], "group_rows": range(1, 17)}
            chunks = [vector * count for count in (1, 2, 3, 4, 6, 8, 12, 16)]
            return {"vector": [vector], **sizes, "group_columns": [1, 2, 3, 4, 6, 8], "chunk": chunks}
        groups = dict.fromkeys(("group_rows", "group_columns"), powers(1, 8))
        return {"vector": [TEXEL], "rows": [2, 4, 6, 8], "columns": [1, 2], **groups, "chunk": powers(TEXEL, 32)}

    def _candidates(self) -> Iterator[WinogradConfig]:
        choices = dict(self.choices())
        if self.on_cpu:  # The panels depend on the weight alone, so that specialisations share one packing.
            (vector,), registers = choices["vector"], 32 if self.widest == 16 else 16
            vectors = ceil_div(self.product.n, vector)
            columns = min(range(registers // 8, 0, -1), key=lambda count: ceil_div(vectors, count) * (count + 0.4))
            most = min(14, int(registers * SUMS_IN_REGISTERS) // columns)
            choices |= {"columns": [columns], "rows": range(most // 2 + 1, most + 1)}
        return itertools.starmap(WinogradConfig, itertools.product(*choices.values()))

    def complaints(self, config: WinogradConfig) -> Iterator[str]:
        yield from super().complaints(config)
        if self.on_cpu and (config.term_words + config.sum_words(config.rows) > PRIVATE_WORDS):
            yield "it needs too much private memory"
        if config.rows * config.columns > (30 if self.on_cpu else 16) or not self._resident(config):
            yield "the tile needs too many registers"

    def is_risky(self, config: WinogradConfig) -> bool:
        """A mobile GPU gives each work-item of a large work-group too few registers."""
        return self.exceeds_registers(config) or (self.target.kind == "mobile" and config.products > 256)

    def work_group(self, config: WinogradConfig) -> int:
        return 1 if self.on_cpu else config.products

    def registers(self, config: WinogradConfig) -> int:
        """The sums stay while a row of a patch is transformed."""
        width = config.columns * config.vector
        return max(tile_registers(config.rows, width, TEXEL, False), config.rows * width + 7 * config.vector)

    def _rows_at_once(self, config: WinogradConfig) -> int:
        """Returns how many rows of each product's sums pass through scratch memory together."""
        fitting = (rows for rows in range(config.rows, 0, -1) if config.sum_words(rows) <= config.term_words)
        return config.rows if self.on_cpu else next((rows for rows in fitting if config.rows % rows == 0), 1)

    def local_elements(self, config: WinogradConfig) -> int:
        return 0 if self.on_cpu else max(config.term_words, config.sum_words(self._rows_at_once(config)))

    def _resident(self, config: WinogradConfig) -> int:
        needs = Needs(config.products, self.registers(config), 4 * self.local_elements(config))
        return 1 if self.on_cpu else needs.resident(self.target.unit)

    def packing(self, config: WinogradConfig) -> dict[int, Layout]:
        assert self._weight is not None
        packed = self.panels(config.vector * config.columns) if self.on_cpu else self.plain_rows(2 * TEXEL)
        number = self.dispatch.reads[self.anchor.weight]
        return {number: replace(packed.get(number, mem.layout_of(self._weight)), winograd=True)}

    def ranked(self) -> Iterator[WinogradConfig]:
        return iter(sorted(self._valid, key=self.estimate))

    def default(self) -> WinogradConfig:
        return next(self.ranked())

    def promising(self) -> Sequence[WinogradConfig]:
        return list(itertools.islice(self.ranked(), 8))

    def build(self, kernel: Kernel, config: WinogradConfig) -> None:
        grid = [ceil_div(self.product.n, config.outputs), ceil_div(prod(self._tile_grid), config.tiles)]
        group, item = kernel.launch(prod(grid), self.work_group(config))
        # Consecutive work-groups share whichever is larger: their weights, or their input.
        by_weights = not is_open(grid[1]) and TERMS * self.product.n > self.product.m
        block, tiles = unflatten(group, grid) if by_weights else unflatten(group, grid[::-1])[::-1]
        if self.on_cpu:
            terms, sums = (
                kernel.private(size, "float32") for size in (config.term_words, config.sum_words(config.rows))
            )
        else:
            terms = sums = self.local(kernel, config)
        place = tiles * config.tiles, block * config.outputs
        work = _WorkGroup(self, kernel, config, self._tile_grid, item, *place, terms, sums, self._rows_at_once(config))
        work.in_turn() if self.on_cpu else work.side_by_side()


def _signed(index: Index, is_plus: Sequence[Index], lhs: Val, rhs: Val) -> Val:
    """Returns `lhs + rhs` where some bounds on `index` hold, and else `lhs - rhs`."""
    if index.low == index.high:
        return lhs + rhs if all(bound.low >= 0 for bound in is_plus) else lhs - rhs
    return multiply_add(rhs, select(holds(is_plus), constant(1, "float32"), -1), lhs)


def _input_term(number: Index, element: Callable[[Index], Val]) -> Val:
    """Returns one of d₀ − d₂, d₁ + d₂, d₁ − d₂ and d₁ − d₃. `Layout.winograd` has the weights that go with them."""
    return _signed(number, [number - 1, 1 - number], element((number + 3) // 4), element(number // 3 + 2))


def _output_pixel(number: Index, total: Callable[[Index], Val]) -> Val:
    """Returns m₀ + (m₁ + m₂) or m₁ − (m₂ + m₃)."""
    return _signed(number, [number * -1], total(number), total(number + 1) + total(number + 2))


@dataclass(frozen=True)
class _WorkGroup:
    """Its work is a *product* for each term and each register tile. Tiles are dealt to the register tiles in turn."""

    schedule: Contraction
    kernel: Kernel
    config: WinogradConfig
    tile_grid: Sequence[int]
    item: Index
    first_tile: Index
    first_output: Index
    terms: Array
    sums: Array
    rows_at_once: int

    @cached_property
    def _geometry(self) -> Geometry:
        return Geometry.of(self.schedule.anchor)

    def _each(self, sizes: Sequence[int], work: Callable[..., None]) -> None:
        """Deals the points of a grid to the work-items."""
        items, count = self.item.high + 1, prod(sizes)

        def turn(number: Index) -> None:
            with when(within([point := number * items + self.item], [count])):
                work(*unflatten(narrow(point, 0, count - 1), sizes))

        repeat(ceil_div(count, items), turn, unroll=1)

    def _rows_of(self, count: int, part: Index) -> list[Index]:
        """A CPU takes all the rows of a patch at once. A GPU has too few registers for that."""
        return list(map(as_index, range(count))) if self.schedule.on_cpu else [part]

    def _corner(self, tile: Index, channels: Index) -> list[Index]:
        """Returns the coordinates of a tile's first pixel. Past the last tile, they are those of the last."""
        image, *position = unflatten(clamp(self.first_tile + tile, 0, prod(self.tile_grid) - 1), self.tile_grid)
        pixel = (each // step * step + each for each, step in zip(position, self._geometry.dilations, strict=True))
        return self.kernel.place([image, channels, *pixel])

    def _term_at(self, term: Indexish, tile: Index, channels: Index) -> Index:
        return as_index(term) * (self.config.term_words // TERMS) + tile * self.config.pitch + channels

    def _sum_at(self, term: Indexish, tile: Index, outputs: Index) -> Index:
        return (
            as_index(term) * (self.config.sum_words(self.rows_at_once) // TERMS) + tile * self.config.outputs + outputs
        )

    def _transform_input(self, chunk: Index) -> None:
        config, view = self.config, self.kernel.view(self.schedule.anchor.input)

        def transform(tile: Index, part: Index, vector: Index) -> None:
            own = vector * config.vector + lane(config.vector)
            image, channels, *corner = self._corner(tile, chunk * config.chunk + own)
            loaded: dict[Any, Val] = {}

            def pixel(row: Index, column: int) -> Val:
                if (row.key, column) not in loaded:
                    coords = [image, channels, *self._geometry.source(corner, [row, column])]
                    loaded[row.key, column] = view.masked(coords, within(coords, view.shape)).spread(config.vector)
                return loaded[row.key, column]

            for row in self._rows_of(4, part):
                mixed = [_input_term(row, lambda at: pixel(at, column)) for column in range(4)]
                for column in range(4):
                    term = _input_term(as_index(column), lambda at: mixed[at.low])
                    self.terms[self._term_at(row * 4 + column, tile, own)] = term

        self._each([config.tiles, 1 if self.schedule.on_cpu else 4, config.chunk // config.vector], transform)

    def _places(self, down: Index, across: Index) -> tuple[list[Index], list[Index]]:
        """Returns the tiles and the output channels of a register tile, within the work-group."""
        config = self.config
        tiles = [down + row * config.group_rows for row in range(config.rows)]
        left = across * (config.columns * config.vector)
        return tiles, [left + column * config.vector + lane(config.vector) for column in range(config.columns)]

    def _multiply(self, chunk: Index, term: Index, down: Index, across: Index, totals: list[Val]) -> list[Val]:
        config, product, depth = self.config, self.schedule.product, 1 if self.schedule.on_cpu else TEXEL
        weights, width = self.kernel.view(self.schedule.anchor.weight), config.columns * config.vector
        panel = clamp(self.first_output // width + across, 0, ceil_div(product.n, width) - 1)
        tiles, columns = self._places(down, across)[0], self._places(down, panel)[1]
        steps = ceil_div(product.channels, depth)
        count = as_index(config.chunk // depth)
        if product.channels % config.chunk:
            count = clamp(steps - chunk * (config.chunk // depth), 1, config.chunk // depth)

        def add_step(step: Index, sums: list[Val]) -> list[Val]:
            first = narrow(chunk * (config.chunk // depth) + step, 0, steps - 1) * depth
            inputs = [self.terms[self._term_at(term, tile, step * depth + lane(depth))] for tile in tiles]
            for channel in range(depth):
                coords = [[Index(), each, first + channel, term // 4, term % 4] for each in columns]
                self._prefetch(coords[0], down)
                pairs = itertools.product(inputs, [weights.load(each) for each in coords])
                sums = [multiply_add(x[channel], w, total) for (x, w), total in zip(pairs, sums, strict=True)]
            return sums

        return fold(count, totals, add_step, 1 if self.schedule.target.unit.is_small else 2)

    def _prefetch(self, coords: list[Index], down: Index) -> None:
        """The register tiles that share some weights fetch those of the next term between them."""
        config, weights = self.config, self.kernel.view(self.schedule.anchor.weight)
        if self.schedule.target.has("prefetch") and isinstance(weights, Stored) and not weights.layout.is_texture:
            width, line = config.columns * config.vector, CACHE_LINE // 4
            start = weights.offset(coords).at_lane(0) + self.schedule.product.channels * width
            for number in range(ceil_div(width, line * config.group_rows)):
                offset = start + (down + number * config.group_rows) % ceil_div(width, line) * line
                prefetch(weights, offset)

    def _transform_output(self, first_row: int) -> None:
        config, tiles = self.config, self.rows_at_once * self.config.group_rows
        down, across = self._geometry.dilations

        def transform(tile: Index, part: Index, vector: Index) -> None:
            own, number = vector * config.vector + lane(config.vector), tile + first_row * config.group_rows
            *outer, top, left = self._corner(number, self.first_output + own)
            exists = within([self.first_tile + number], [prod(self.tile_grid)])
            mixed = [_output_pixel(part, lambda at: self.sums[self._sum_at(at * 4 + j, tile, own)]) for j in range(4)]
            for column in range(2):
                value = _output_pixel(as_index(column), lambda at: mixed[at.low])
                self.kernel.store([*outer, top + part * down, left + column * across], value, exists)

        self._each([tiles, 2, config.outputs // config.vector], transform)

    def _zeros(self) -> list[Val]:
        return [constant(0, "float32", self.config.vector)] * (self.config.rows * self.config.columns)

    @property
    def _chunks(self) -> int:
        return ceil_div(self.schedule.product.channels, self.config.chunk)

    def in_turn(self) -> None:
        """One work-item takes all the products, whose sums wait in memory from chunk to chunk."""
        config = self.config

        def add_chunk(chunk: Index) -> None:
            def add_product(across: Index, term: Index, down: Index) -> None:
                offsets = [self._sum_at(term, *each) for each in itertools.product(*self._places(down, across))]
                totals = branch([chunk - 1], self._zeros(), lambda: [self.sums[each] for each in offsets])
                for offset, total in zip(offsets, self._multiply(chunk, term, down, across, totals), strict=True):
                    self.sums[offset] = total

            self._transform_input(chunk)
            self._each([config.group_columns, TERMS, config.group_rows], add_product)

        repeat(self._chunks, add_chunk, unroll=1)
        self._transform_output(0)

    def side_by_side(self) -> None:
        """Each work-item takes one product, whose sums stay in its registers."""
        config = self.config
        term, down, across = unflatten(self.item, [TERMS, config.group_rows, config.group_columns])

        def add_chunk(chunk: Index, totals: list[Val]) -> list[Val]:
            self._transform_input(chunk)
            self.kernel.barrier()
            totals = self._multiply(chunk, term, down, across, totals)
            self.kernel.barrier()
            return totals

        totals = iter(fold(self._chunks, self._zeros(), add_chunk, unroll=1))
        tiles, columns = self._places(down, across)
        for first in range(0, config.rows, self.rows_at_once):
            for place in itertools.product(tiles[: self.rows_at_once], columns):
                self.sums[self._sum_at(term, *place)] = next(totals)
            self.kernel.barrier()
            self._transform_output(first)
            self.kernel.barrier()
