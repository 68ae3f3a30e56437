"""The configs of the Winograd schedule, and an estimate of its time beside that of a direct convolution.

Work is counted in slots: the time of one multiply-add of a vector in one work-item.
"""

from dataclasses import dataclass, replace
from math import hypot, log2
from typing import NamedTuple

from texelc.compiler.builder.rounding import ceil_div
from texelc.runtime.format.costs import WinogradCosts
from texelc.runtime.format.target import Target

TERMS = 16


@dataclass(frozen=True)
class WinogradConfig:
    vector: int
    rows: int
    columns: int
    """A register tile holds one term of `rows` tiles of pixels, by `columns` vectors of output channels."""
    group_rows: int
    group_columns: int
    """A work-group has so many register tiles for each term."""
    chunk: int
    """It transforms so many input channels at a time."""

    @property
    def tiles(self) -> int:
        return self.rows * self.group_rows

    @property
    def outputs(self) -> int:
        return self.vector * self.columns * self.group_columns

    @property
    def products(self) -> int:
        return TERMS * self.group_rows * self.group_columns

    @property
    def pitch(self) -> int:
        """These are the words of one term of a tile. An odd number of vectors spreads them over banks and sets."""
        return (self.chunk // self.vector | 1) * self.vector

    @property
    def term_words(self) -> int:
        return TERMS * (self.tiles * self.pitch // self.vector | 1) * self.vector

    def sum_words(self, rows: int) -> int:
        """Returns the words that hold the sums of so many rows of each register tile."""
        return TERMS * (rows * self.group_rows * self.outputs // self.vector | 1) * self.vector


class Layer(NamedTuple):
    tiles: int
    pixels: int
    taps: float
    inputs: int
    outputs: int


MARGIN = 0.9
"""It must promise this share of the direct time, since its weights take 16/9 of the memory."""
_OWN_CACHE = 512 << 10
_NEAREST_WORDS = 1 << 13

_ON_CPU = WinogradCosts(
    input_load=0.05,
    weight_load=0.192,
    weight_fetch=1.05,
    far_weight_fetch=1.5,
    input=57.5,
    output=82.9,
    chunk=1.83,
    scratch=0.0821,
    direct=1.1,
    items_to_fill=0,
)
"""These were fitted on an EPYC."""
_ON_DESKTOP = WinogradCosts(
    input_load=0.4,
    weight_load=1.6,
    weight_fetch=1,
    far_weight_fetch=0,
    input=160,
    output=160,
    chunk=1,
    scratch=0,
    direct=1.2,
    items_to_fill=192,
)
_ON_MOBILE = replace(_ON_DESKTOP, far_weight_fetch=4, direct=1.6)
"""These count instructions. A mobile GPU's direct convolution has a smaller register tile, and so more loads."""


def costs_of(target: Target) -> WinogradCosts:
    return target.winograd_costs or {"cpu": _ON_CPU, "desktop": _ON_DESKTOP, "mobile": _ON_MOBILE}[target.kind]


def _slot_ns(target: Target, vector: int) -> float:
    return 2 * vector * target.compute_units / target.gflops


def time(target: Target, layer: Layer, config: WinogradConfig, resident: int) -> float:
    """Returns nanoseconds, for a compute unit that holds `resident` work-groups."""
    costs, chunks, size = costs_of(target), ceil_div(layer.inputs, config.chunk), config.rows * config.columns
    step = size + costs.input_load * config.rows + costs.weight_load * config.columns
    moves = config.products * chunks * size * costs.chunk
    moves += config.tiles * (chunks * config.chunk * costs.input + config.outputs * costs.output) / config.vector
    moves *= 1 + costs.scratch * log2(max(1, (config.term_words + config.sum_words(config.rows)) / _NEAREST_WORDS))
    fetch = costs.weight_fetch + costs.far_weight_fetch * (4 * TERMS * layer.inputs * layer.outputs > _OWN_CACHE)
    work = layer.inputs * (config.products * step + TERMS * config.outputs / config.vector * fetch) + moves
    groups = ceil_div(layer.tiles, config.tiles) * ceil_div(layer.outputs, config.outputs)
    groups = ceil_div(groups, target.compute_units)
    idling = hypot(1, costs.items_to_fill / (min(groups, resident) * config.products))
    return groups * work * _slot_ns(target, config.vector) * idling


def direct_time(target: Target, layer: Layer) -> float:
    return layer.taps * layer.pixels * layer.inputs * layer.outputs * costs_of(target).direct * 2 / target.gflops
