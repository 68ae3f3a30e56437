"""The configs of a run of layers, and an estimate of each one's time beside that of the layers apart.

Work is counted in slots: the time of one multiply-add of a vector in one work-item.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from math import hypot, inf, lcm, prod
from typing import NamedTuple

from texelc.compiler.builder.rounding import aligned, ceil_div, power_above, powers
from texelc.compiler.kernels.base.occupancy import Needs, Pace
from texelc.compiler.kernels.contraction.direct import tile_registers
from texelc.compiler.kernels.layers.runs import Run
from texelc.dialects.layout import TEXEL
from texelc.dialects.types import Shape
from texelc.runtime.format.costs import LayerCosts
from texelc.runtime.format.target import Target

PRIVATE_WORDS = 1 << 16
"""A work-item of a CPU keeps at most so many words of tiles."""
CACHED_WORDS = 1 << 13
"""So many stay in a core's nearest cache."""
MOBILE_CACHE = 1 << 20
"""So many bytes of weights stay in the cache that the units of a mobile GPU share."""
LOOP_REGISTERS = 6
"""The loops over chunks and tiles keep so many more than a kernel of one layer does."""
SIDES = 1, 2, 3, 4, 5, 7, 8, 14, 16, 28, 32, 56, 64
"""The height and the width of a tile are near one of these."""
_LEAST_CPU_STEP = 8
"""A core needs so many independent sums to keep its multipliers busy."""
_MOST_CACHES = 4
"""Tiles that are larger than so many nearest caches are no slower for it."""

_ON_CPU = LayerCosts(
    step=1,
    input_load=0,
    weight_load=0,
    window_load=1.5,
    result=8,
    barrier=0,
    scratch=0.02,
    wide_chunk=1,
    narrow_chunk=0,
    items_for_a_gflop=0,
    apart=1.05,
)
_ON_GPU = LayerCosts(
    step=0,
    input_load=0.4,
    weight_load=1.6,
    window_load=1.5,
    result=8,
    barrier=16,
    scratch=0,
    wide_chunk=0.65,
    narrow_chunk=3.6,
    items_for_a_gflop=1.15,
    apart=1,
)
"""These fit two cores of an EPYC, and an H100. Other makers' GPUs borrow the latter until their profile has its own."""


@dataclass(frozen=True)
class LayersConfig:
    height: int = 1
    width: int = 1
    """A work-group computes a tile of so many pixels."""
    chunk: int = TEXEL
    """It takes so many of the inner channels at a time."""
    vector: int = TEXEL
    first_rows: int = 1
    first_columns: int = 1
    """The register tile of the first product is `first_rows` pixels by `first_columns` vectors."""
    span: int = 1
    """The window computes so many neighbouring pixels at once."""
    last_rows: int = 1
    last_columns: int = 1
    items: int = 1
    copies: bool = False
    """The first product's input is copied to scratch memory first."""


class Tiles(NamedTuple):
    """The words of scratch memory that each tensor of a work-group takes."""

    input: int
    first: int
    window: int
    totals: int


def pitch(channels: int, config: LayersConfig) -> int:
    """Returns the words of one pixel in scratch memory. An odd number of vectors spreads them over banks and sets."""
    return (ceil_div(channels, config.vector) | 1) * config.vector


def padded_outputs(run: Run, config: LayersConfig) -> int:
    return aligned(run.outputs, config.last_columns * config.vector)


def input_words(run: Run, tile: Shape, config: LayersConfig) -> int:
    """The input lies with either its channels or its last axis in whole vectors."""
    *leading, last = run.read(tile)
    return prod(leading) * max(
        last * aligned(run.inputs, min(config.vector, power_above(run.inputs))),
        run.inputs * aligned(last, config.vector),
    )


def scratch(run: Run, config: LayersConfig) -> Tiles:
    tile, inner = run.tile(config.height, config.width), pitch(config.chunk, config)
    return Tiles(
        input_words(run, tile, config) if config.copies else 0,
        prod(run.needed(tile)) * inner * bool(run.terms),
        prod(tile) * inner * bool(run.taps and run.outputs),
        prod(tile) * padded_outputs(run, config),
    )


def scratch_limit(target: Target) -> int:
    return PRIVATE_WORDS if target.kind == "cpu" else target.local_memory // 4


def product_registers(rows: int, columns: int) -> int:
    """Returns those that a register tile takes on a GPU, in the precision that needs more."""
    return LOOP_REGISTERS + max(tile_registers(rows, TEXEL * columns, TEXEL, each) for each in (False, True))


def window_registers(span: int) -> int:
    return LOOP_REGISTERS + TEXEL * (3 * span + 4)


def registers(config: LayersConfig) -> int:
    first = product_registers(config.first_rows, config.first_columns)
    return max(first, window_registers(config.span), product_registers(config.last_rows, config.last_columns))


def register_tiles(target: Target) -> list[tuple[int, int]]:
    """Lists the rows and columns that a product may keep in registers."""
    if target.kind != "cpu":
        tiles = itertools.product(range(1, 9), (1, 2))
        return [tile for tile in tiles if product_registers(*tile) <= target.unit.register_budget]
    vectors = 32 if target.vector_width >= 16 else 16
    return [tile for tile in itertools.product(range(1, 9), (1, 2, 3, 4)) if (tile[0] + 1) * tile[1] < vectors]


def spans(target: Target) -> list[int]:
    return [n for n in (1, 2, 4, 7, 8) if target.kind == "cpu" or window_registers(n) <= target.unit.register_budget]


class Model:
    """Estimates for one run on one target."""

    def __init__(self, run: Run, target: Target) -> None:
        self._run, self._target, self._on_cpu = run, target, target.kind == "cpu"
        self._vector = max(TEXEL, min(16, target.vector_width))
        self._slot_ns = 2 * self._vector * target.compute_units / target.gflops
        self.costs = target.layer_costs or (_ON_CPU if self._on_cpu else _ON_GPU)
        self._items_to_fill = self.costs.items_for_a_gflop * target.gflops / target.compute_units
        self._tiles, self._spans = register_tiles(target), spans(target)
        self._best_product = functools.cache(self._search_product)
        for name in "_lines", "_product_slots", "_window_slots", "_tile_slots":  # Thousands of configs share these.
            setattr(self, name, functools.cache(getattr(self, name)))

    def _product_slots(self, terms: int, rows: int, columns: int) -> float:
        costs = self.costs
        step: float = max(rows * columns, rows + columns, _LEAST_CPU_STEP) if self._on_cpu else rows * columns
        step += costs.step + costs.input_load * rows + costs.weight_load * columns
        return terms * step + costs.result * rows * (columns + 1)

    def _window_slots(self, span: int) -> float:
        run, axis = self._run, self._run.axes[self._run.tiled[1]]
        loads = run.taps * (1 + min(span, axis.needed(span) / axis.extent))
        return run.taps * span + self.costs.window_load * loads + self.costs.result * (span + 1)

    def _product(self, pixels: Shape, vectors: int, terms: int, items: int, rows: int, columns: int) -> float:
        """`pixels` are some lines and their length. A register tile lies within a line."""
        turns = ceil_div(pixels[0] * ceil_div(pixels[1], rows) * ceil_div(vectors, columns), items)
        return turns * self._product_slots(ceil_div(terms, self._run.per_term), rows, columns)

    def _tile_slots(self, vectors: int, terms: int, divides: bool) -> list[tuple[int, int, int, float]]:
        """Lists register tiles: the rows and columns of each, how many lie across the channels, and its slots."""
        steps = ceil_div(terms, self._run.per_term)
        fitting = (tile for tile in self._tiles if not (divides and vectors % tile[1]))
        return [(*tile, ceil_div(vectors, tile[1]), self._product_slots(steps, *tile)) for tile in fitting]

    def _search_product(self, pixels: Shape, vectors: int, terms: int, items: int, divides: bool) -> tuple[int, int]:
        """Returns the register tile for which `_product` is least."""
        (lines, length), best, least = pixels, (1, 1), inf
        for rows, columns, across, slots in self._tile_slots(vectors, terms, divides):
            if rows <= length and (total := ceil_div(lines * ceil_div(length, rows) * across, items) * slots) < least:
                best, least = (rows, columns), total
        return best

    def _lines(self, tile: Shape) -> Shape:
        computed = self._run.computed(tile)
        return prod(computed) // computed[self._run.tiled[1]], computed[self._run.tiled[1]]

    def _window(self, tile: tuple[int, ...], vectors: int, items: int, span: int) -> float:
        width = tile[self._run.tiled[1]]
        return ceil_div(prod(tile) // width * ceil_div(width, span) * vectors, items) * self._window_slots(span)

    def groups(self, config: LayersConfig) -> int:
        tiles = prod(map(ceil_div, self._run.covered, self._run.tile(config.height, config.width)))
        return tiles * (1 if self._run.outputs else ceil_div(self._run.channels, config.chunk))

    def pace(self, config: LayersConfig) -> Pace:
        run, items, vectors = self._run, config.items, config.chunk // config.vector
        tile, outputs = run.tile(config.height, config.width), ceil_div(run.outputs, config.vector)
        slots = 2.0 * self.costs.barrier
        if run.terms:
            pixels = self._lines(tile)
            slots += self._product(pixels, vectors, run.terms, items, config.first_rows, config.first_columns)
        if run.taps:
            slots += self._window(tile, vectors, items, config.span)
        if run.outputs:
            slots += self._product((1, prod(tile)), outputs, config.chunk, items, config.last_rows, config.last_columns)
        chunks = ceil_div(run.channels, config.chunk) if run.outputs else 1
        slots = slots * chunks + ceil_div(prod(tile) * outputs, items) * self.costs.result
        busy = slots * aligned(items, max(1, self._target.work_group_multiple)) * self._slot_ns
        busy *= self.costs.wide_chunk + self.costs.narrow_chunk / config.chunk
        weights = run.weights * chunks * config.chunk / run.channels * 4 / run.per_term  # Each group reads these anew.
        if self._on_cpu:  # A large tile leaves the nearest cache.
            busy *= 1 + self.costs.scratch * min(_MOST_CACHES, sum(scratch(run, config)) / CACHED_WORDS)
            return Pace(busy + weights / self._target.bandwidth_gbs / 2, 0)
        if self._target.kind == "mobile" and weights > MOBILE_CACHE:
            busy += weights / self._target.bandwidth_gbs * self._target.compute_units
        return Pace(busy, busy * self._items_to_fill / items)

    def nanoseconds(self, config: LayersConfig) -> float:
        """Returns the time of the one kernel, without its launch."""
        each_unit, pace = ceil_div(self.groups(config), self._target.compute_units), self.pace(config)
        if self._on_cpu:
            return each_unit * pace.busy
        needs = Needs(config.items, registers(config), 4 * sum(scratch(self._run, config)))
        resident = min(each_unit, needs.resident(self._target.unit))
        return each_unit * pace.of(resident) / resident if resident else inf

    def least_nanoseconds(self) -> float:
        """Returns a time that no config is below: that of the multiply-adds alone, with no halos."""
        run = self._run
        slots = prod(run.covered) * run.channels / self._vector * ((run.terms + run.outputs) / run.per_term + run.taps)
        return slots * self._slot_ns * self.costs.wide_chunk / self._target.compute_units

    def _alone(self, tiles: int, slots: float) -> float:
        """Returns the time of a kernel with so many work-items. A mobile GPU cannot split sums to have more."""
        each_unit = tiles / self._target.compute_units
        return (
            slots
            * self._slot_ns
            * (hypot(each_unit, self._items_to_fill) if self._target.kind == "mobile" else each_unit)
        )

    def _product_alone(self, pixels: int, channels: int, terms: int) -> float:
        vectors, steps = ceil_div(channels, self._vector), ceil_div(terms, self._run.per_term)
        return min(
            self._alone(ceil_div(pixels, rows) * ceil_div(vectors, columns), self._product_slots(steps, rows, columns))
            for rows, columns in self._tiles
        )

    def nanoseconds_apart(self) -> float:
        """Returns the time of a kernel for each layer, without launches and traffic. Each has the best of tiles."""
        run, pixels = self._run, prod(self._run.covered)
        total = self._product_alone(prod(axis.source for axis in run.axes), run.channels, run.terms) if run.terms else 0
        total += self._product_alone(pixels, run.outputs, run.channels) if run.outputs else 0
        vectors = pixels * ceil_div(run.channels, self._vector) * bool(run.taps)
        total += min(self._alone(vectors // span, self._window_slots(span)) for span in self._spans) if run.taps else 0
        return total * self.costs.apart

    def sizes(self, axis: int) -> list[int]:
        """Lists the heights or widths of tiles that cut an axis evenly."""
        size = self._run.covered[axis] if axis >= 0 else 1
        return sorted({ceil_div(size, ceil_div(size, most)) for most in SIDES})

    def chunks(self) -> list[int]:
        step = lcm(self._vector, TEXEL * self._run.per_term)
        counts = (1, 2, 3, 4, 6, 8, 12) if self._on_cpu else (1, 2, 4, 6, 8, 12, 16, 32)
        return sorted({min(aligned(count * self._vector, step), aligned(self._run.channels, step)) for count in counts})

    def items(self) -> list[int]:
        most = min(512, self._target.max_work_group)
        return [1] if self._on_cpu else powers(min(32, most), most)

    def _register_tiles(self, tile: Shape, chunk: int, items: int) -> tuple[int, int, int, int, int]:
        """Returns the best register tile of the first product, span of the window, and register tile of the last."""
        run, vectors, first, span, last = self._run, chunk // self._vector, (1, 1), 1, (1, 1)
        if run.terms:
            first = self._best_product(self._lines(tile), vectors, run.terms, items, True)
        if run.taps:
            fitting = (each for each in self._spans if each <= tile[run.tiled[1]])
            span = min(fitting, key=lambda each: self._window(tile, vectors, items, each))
        if run.outputs:
            last = self._best_product((1, prod(tile)), ceil_div(run.outputs, self._vector), chunk, items, False)
        return *first, span, *last

    def candidates(self) -> Iterator[LayersConfig]:
        """Yields a config for each tile and chunk that fit, with the best register tiles for those."""
        run, outputs = self._run, ceil_div(self._run.outputs, self._vector)
        copies, limit = self._on_cpu and bool(run.terms), scratch_limit(self._target)
        chunks, groups = self.chunks(), self.items()
        for height, width in itertools.product(*map(self.sizes, run.tiled)):
            tile = run.tile(height, width)
            if prod(tile) * run.outputs > limit:  # This is only to save time.
                continue
            for chunk in chunks:
                if sum(scratch(run, LayersConfig(height, width, chunk, self._vector))) > limit:
                    break
                vectors = chunk // self._vector
                most = power_above(prod(run.needed(tile)) * max(vectors, outputs))
                for items in [each for each in groups if each <= most][-3:] or groups[:1]:
                    tiles = self._register_tiles(tile, chunk, items)
                    config = LayersConfig(height, width, chunk, self._vector, *tiles, items, copies)
                    if sum(scratch(run, config)) <= limit:
                        yield config


@functools.lru_cache(maxsize=256)
def ranked(run: Run, target: Target) -> list[LayersConfig]:
    """Returns the most promising configs, the best first. There are none if no tile fits."""
    model = Model(run, target)
    return sorted(model.candidates(), key=model.nanoseconds)[:16]
