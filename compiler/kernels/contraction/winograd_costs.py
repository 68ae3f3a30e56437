"""The configs of the Winograd schedule, and an estimate of its time beside that of a direct convolution.

Work is counted in slots: the time of one multiply-add of a vector in one work-item.
"""

from dataclasses import dataclass
from math import hypot
from typing import NamedTuple

from texelc.compiler.builder.rounding import ceil_div
from texelc.runtime.format.target import Kind, Target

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
    inputs: int
    outputs: int


class Slots(NamedTuple):
    input_load: float
    weight_load: float
    """A register tile takes so many for each row, and for each column, of one channel."""
    input: float
    output: float
    """One vector of one tile takes so many in each transform."""
    chunk: float
    """A product takes so many for each chunk and each vector of its register tile."""
    direct: float
    """A direct convolution takes so many for each of its own multiply-adds."""
    items_to_fill: int
    cache_speedup: float
    """The weights come from a cache that is so much faster than memory."""


SLOTS: dict[Kind, Slots] = {
    "cpu": Slots(0.05, 0.3, 150, 150, 3, 1.1, 0, 2),
    "desktop": Slots(0.4, 1.6, 160, 160, 1, 1.2, 384, 3),
    "mobile": Slots(0.4, 1.6, 160, 160, 1, 1.6, 384, 3),
}


def _slot_ns(target: Target, config: WinogradConfig) -> float:
    return 2 * config.vector * target.compute_units / target.gflops


def time(target: Target, layer: Layer, config: WinogradConfig, resident: int) -> float:
    """Returns nanoseconds, for a compute unit that holds `resident` work-groups."""
    slots, chunks, size = SLOTS[target.kind], ceil_div(layer.inputs, config.chunk), config.rows * config.columns
    step = size + slots.input_load * config.rows + slots.weight_load * config.columns
    work = config.products * (layer.inputs * step + chunks * size * slots.chunk)
    work += config.tiles * (chunks * config.chunk * slots.input + config.outputs * slots.output) / config.vector
    weights = TERMS * layer.inputs * config.outputs * 4 * target.compute_units
    busy = hypot(work * _slot_ns(target, config), weights / (target.bandwidth_gbs * slots.cache_speedup))
    groups = ceil_div(
        ceil_div(layer.tiles, config.tiles) * ceil_div(layer.outputs, config.outputs), target.compute_units
    )
    return groups * busy * hypot(1, slots.items_to_fill / (min(groups, resident) * config.products) / 2)


def is_faster(target: Target, layer: Layer, config: WinogradConfig, resident: int) -> bool:
    direct = 2 * 9 * layer.pixels * layer.inputs * layer.outputs / target.gflops * SLOTS[target.kind].direct
    return time(target, layer, config, resident) < MARGIN * direct


MARGIN = 0.85
"""It must promise this share of the direct time, since its weights take 16/9 of the memory."""
