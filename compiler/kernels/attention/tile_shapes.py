"""The configs of tiled attention: for each way of multiplying, those that make sense and what they cost."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import hypot
from typing import Any

from texelc.compiler.builder.rounding import aligned, ceil_div
from texelc.compiler.kernels.base.cooperate import all_reduce_elements, exchange_width
from texelc.compiler.kernels.base.occupancy import WARP, Pace
from texelc.compiler.kernels.base.schedule import LATENCY_NS
from texelc.compiler.kernels.tiles.costs import attention_costs, product_costs
from texelc.compiler.kernels.tiles.fragments import layout_for
from texelc.compiler.kernels.tiles.local import VECTOR, FloatRows, Layout
from texelc.compiler.kernels.tiles.units import HALVES, TERMS, MatrixUnit, limits_for
from texelc.runtime.format.costs import AttentionCosts, ProductCosts
from texelc.runtime.format.target import Target
from texelc.runtime.sizes.dim import upper


@dataclass(frozen=True)
class AttentionConfig:
    team: int
    """The work-items that share some queries. On a matrix unit, they are a sub-group."""
    teams: int
    """This many teams of a work-group have different queries."""
    queries: int
    keys: int
    """A team scores its `queries` against this many keys in a step."""
    split: int = 1
    """This many teams share the keys of a query."""
    buffers: int = 1
    """With more than one, the next keys and values are copied without passing through registers."""
    overlap: bool = False
    """The unit adds the values of one block while the work-items take the softmax of the next."""

    @property
    def span(self) -> int:
        """The queries of a work-group."""
        return self.queries * self.teams

    @property
    def block(self) -> int:
        """The keys of a work-group's step."""
        return self.keys * self.split

    @property
    def items(self) -> int:
        return self.team * self.teams * self.split


@dataclass(frozen=True)
class Shapes(ABC):
    target: Target
    keys: int
    depth: int
    width: int
    """These are the number of keys, and the depths of a key and of a value."""

    @property
    @abstractmethod
    def costs(self) -> ProductCosts | AttentionCosts: ...

    @abstractmethod
    def choices(self) -> Mapping[str, Sequence[int]]: ...

    def candidates(self) -> Iterator[AttentionConfig]:
        return itertools.starmap(AttentionConfig, itertools.product(*self.choices().values()))

    @abstractmethod
    def complaints(self, config: AttentionConfig) -> Iterator[str]: ...

    @abstractmethod
    def depths(self, config: AttentionConfig) -> tuple[int, int]:
        """Returns `depth` and `width`, padded."""

    @abstractmethod
    def layouts(self, config: AttentionConfig) -> tuple[Layout, Layout]:
        """Returns those of a step's keys and values. Each has a row for each key."""

    @abstractmethod
    def local_elements(self, config: AttentionConfig) -> int: ...

    @abstractmethod
    def registers(self, config: AttentionConfig) -> int: ...

    @abstractmethod
    def pace(self, config: AttentionConfig) -> Pace: ...

    def may_spill(self, config: AttentionConfig) -> bool:
        """Tells whether to take a config only if there is no other."""
        return False

    def steps(self, config: AttentionConfig) -> int:
        return ceil_div(self.keys, config.block)

    def buffer_size(self, config: AttentionConfig) -> int:
        return sum(layout.size for layout in self.layouts(config))


_MOST_REGISTERS_ON_LANES, _MOST_REGISTERS_ON_UNITS = 176, 200
_EXPONENTIAL_REGISTERS = 8
_SCORE_INSTRUCTIONS, _ROW_INSTRUCTIONS, _BARRIERS = 16, 40, 3
"""On plain lanes, a step takes so many instructions for each score and each query beside the products, and barriers."""


@dataclass(frozen=True)
class OnLanes(Shapes):
    """Each member of a team scores some keys. The weights pass through local memory, and each sums some columns."""

    is_float32: bool

    def choices(self) -> Mapping[str, Sequence[int]]:
        return {
            "team": [8, 16, 32],
            "teams": [4, 8, 16, 32],
            "queries": [2, 4, 8],
            "keys": [8, 16, 32, 64, 128, 256],
            "split": [1],
            "buffers": [1, 2] if self.target.has("ptx_async_copy") and self.is_float32 else [1],
            "overlap": [False],
        }

    def candidates(self) -> Iterator[AttentionConfig]:
        return (each for each in super().candidates() if each.team <= each.keys <= 8 * each.team)

    def complaints(self, config: AttentionConfig) -> Iterator[str]:
        most = min(_MOST_REGISTERS_ON_LANES, self.target.unit.register_budget - _EXPONENTIAL_REGISTERS)
        if not config.team <= config.keys <= 8 * config.team:
            yield "each work-item needs one to eight keys"
        elif self.registers(config) > most:
            yield "it needs too many registers"

    def depths(self, config: AttentionConfig) -> tuple[int, int]:
        return aligned(self.depth, VECTOR), aligned(self.width, VECTOR * config.team)

    def _lines(self, count: int) -> FloatRows:
        """A row of queries or keys is an odd number of vectors, against bank conflicts."""
        depth = aligned(self.depth, VECTOR)
        return FloatRows(count, depth, padding=0 if depth // VECTOR % 2 else VECTOR)

    def layouts(self, config: AttentionConfig) -> tuple[Layout, Layout]:
        return self._lines(config.block), FloatRows(config.block, self.depths(config)[1])

    def spare_layouts(self, config: AttentionConfig) -> tuple[Layout, Layout]:
        """Returns those of the queries and of the weights, which follow the buffers."""
        return self._lines(config.span), FloatRows(config.block, config.span, padding=VECTOR)

    def exchanged_elements(self, config: AttentionConfig) -> int:
        members = max(1, config.team // exchange_width(self.target)) if self.is_float32 else config.team
        return 2 * all_reduce_elements(config.teams, members, config.queries)

    def local_elements(self, config: AttentionConfig) -> int:
        spare = sum(layout.size for layout in self.spare_layouts(config))
        return config.buffers * self.buffer_size(config) + spare + self.exchanged_elements(config)

    def _in_flight(self, config: AttentionConfig) -> int:
        """Returns the elements of the next keys and values that wait in a work-item's registers."""
        return config.block * sum(self.depths(config)) // config.items if config.buffers == 1 else 0

    def registers(self, config: AttentionConfig) -> int:
        keys, columns = config.keys // config.team, self.depths(config)[1] // config.team
        return config.queries * (keys + columns + 4) + 2 * (config.queries + keys) + self._in_flight(config)

    def may_spill(self, config: AttentionConfig) -> bool:
        """The loads in flight have addresses and bounds too."""
        limits = self.target.unit
        return limits.is_small and self.registers(config) + self._in_flight(config) >= limits.register_budget

    @cached_property
    def costs(self) -> ProductCosts:
        return product_costs(self.target, None)

    def pace(self, config: AttentionConfig) -> Pace:
        costs, (depth, width), warps = self.costs, self.depths(config), config.items / WARP
        queries, keys = config.queries, config.keys // config.team
        multiplies = queries * (keys * (depth + width + _SCORE_INSTRUCTIONS) + _ROW_INSTRUCTIONS)
        reads = (queries + keys) * depth / 2 + keys * (config.team * queries + width) / 2
        step = warps * (costs.multiply * multiplies + costs.read * reads + _BARRIERS * costs.barrier)
        step += config.block * (depth + width) * 4 * (costs.byte + costs.byte_in_registers * (config.buffers == 1))
        steps = self.steps(config)
        return Pace(steps * step, steps * (step * max(1, costs.warps_to_fill / warps) + costs.latency) + LATENCY_NS)


_SCHEDULERS = 4
"""A compute unit runs this many warps side by side."""
PANEL_DEPTHS = 32, 64, 128, 192, 256
"""A unit that reads local memory by itself takes rows of these lengths."""
_MOST_KEPT = 96
"""With so many registers of queries and results, queries move to local memory. With `ldmatrix` it takes twice that."""


@dataclass(frozen=True)
class OnUnit(Shapes):
    """Scores and the softmax are f32, and the weights are rounded to f16 for the second product."""

    unit: MatrixUnit
    holds_bias: bool = False
    """Every block has a bias, which waits in registers beside the product."""

    def choices(self) -> Mapping[str, Sequence[int]]:
        unit, can_copy = self.unit, self.target.has("ptx_async_copy")
        return {
            "team": [unit.lanes],
            "teams": [1, 2, 3, 4] if unit.reads_panels else [1, 2, 3, 4, 5, 6, 7, 8, 12, *[16] * (unit.lanes < WARP)],
            "queries": [unit.rows, 2 * unit.rows],
            "keys": list(range(TERMS, 129, TERMS)),
            "split": [1, 2, 3, 4, 8],
            "buffers": [2, 3, 4] if can_copy else [1],
            "overlap": [False, True] if unit.reads_panels else [False],
        }

    def candidates(self) -> Iterator[AttentionConfig]:
        return (
            each for each in super().candidates() if each.block < self.keys + TERMS * each.split and each.buffers < 4
        )

    def complaints(self, config: AttentionConfig) -> Iterator[str]:
        budget = limits_for(self.target, self.unit).register_budget
        if self.registers(config) > min(_MOST_REGISTERS_ON_UNITS, budget):
            yield "it needs too many registers"

    def depths(self, config: Any = None) -> tuple[int, int]:
        return aligned(self.depth, TERMS), aligned(self.width, TERMS)

    def _row(self, depth: int) -> int:
        """Returns the halves in a row of local memory. The products leave out those that only fill a panel."""
        return next((each for each in PANEL_DEPTHS if each >= upper(depth) and self.unit.reads_panels), depth)

    def layouts(self, config: AttentionConfig) -> tuple[Layout, Layout]:
        depth, width = map(self._row, self.depths())
        return layout_for(self.unit, config.block, depth, False), layout_for(self.unit, width, config.block, True)

    def joins_in_memory(self, config: AttentionConfig) -> bool:
        """Tells whether results pass through local memory: to join their parts, or to be stored in wider vectors."""
        return config.split > 1 or self.unit.result.run(1) < VECTOR

    @property
    def _gathers(self) -> bool:
        """It has no instruction that loads a transposed fragment."""
        return self.unit.source not in ("ldmatrix", "panels")

    def query_layout(self, config: AttentionConfig) -> Layout:
        """A unit that reads local memory by itself finds the queries there, after the buffers."""
        return layout_for(self.unit, config.span * self.unit.reads_panels, self._row(self.depths()[0]), False)

    def _query_words(self, config: AttentionConfig) -> int:
        if self.unit.reads_panels:
            return 0
        return config.queries // self.unit.rows * (self.depths()[0] // TERMS) * self.unit.lhs.size // 2

    def parked_words(self, config: AttentionConfig) -> int:
        """Returns the words of its queries that a work-item keeps in local memory, since its results leave no room."""
        words, results = self._query_words(config), config.queries * self.depths()[1] // self.unit.lanes
        return words if words + results >= _MOST_KEPT * (1 if self._gathers else 2) else 0

    def streamed_elements(self, config: AttentionConfig) -> int:
        return min(config.buffers, upper(self.steps(config)) + config.overlap) * self.buffer_size(config)

    def local_elements(self, config: AttentionConfig) -> int:
        joined = config.split * config.span * (self.depths()[1] + HALVES) * self.joins_in_memory(config)
        queries = self.query_layout(config).size + config.items * self.parked_words(config)
        return max(self.streamed_elements(config) + queries, joined)

    def registers(self, config: AttentionConfig) -> int:
        unit, (depth, width) = self.unit, self.depths()
        own_rows = config.queries // unit.rows * unit.result.size // unit.result.run(1)
        held = self._query_words(config) - self.parked_words(config) + 2 * own_rows
        is_holding = config.overlap or (self.holds_bias and unit.reads_panels)
        held += is_holding * config.queries * config.keys // (2 * unit.lanes)
        in_flight = config.block * (depth + width) // (2 * config.items) if config.buffers == 1 else 0
        # Beside products that run by themselves, a compiler keeps both forms of some weights, or else no fragment.
        spare = _EXPONENTIAL_REGISTERS * (2 * config.overlap if unit.reads_panels else 1)
        return config.queries * (config.keys + width) // unit.lanes + held + in_flight + spare

    def may_spill(self, config: AttentionConfig) -> bool:
        """Intel's and AMD's compilers keep a score's bias, exponent and weight beside it, and load values early.

        Where several work-items hold each value, the copies come on top.
        """
        unit, limits = self.unit, limits_for(self.target, self.unit)
        scores = config.queries * config.keys // unit.lanes
        fragments = config.keys // TERMS * (self.depths()[1] // unit.columns)
        copies = fragments * (unit.rhs.size - unit.columns * TERMS // unit.lanes)
        return self._gathers and self.registers(config) + 4 * scores + copies > limits.register_budget

    @cached_property
    def costs(self) -> AttentionCosts:
        return attention_costs(self.target, self.unit)

    def pace(self, config: AttentionConfig) -> Pace:
        costs, terms, warps = self.costs, sum(self.depths()), ceil_div(config.items, WARP)
        queries = config.queries * WARP / self.unit.lanes
        softmax = queries * (config.keys * costs.score + costs.row)
        products = config.keys * terms * (queries * costs.multiply + costs.read)
        copies, latency = costs.copy * config.block * terms, costs.latency / max(1, config.buffers - 1)
        if self.unit.reads_panels:  # Its products run beside other warps' softmax, or with `overlap`, their own.
            busy = hypot(softmax * warps, products * warps, copies)
            alone = hypot(softmax, products) if config.overlap else softmax + products
            alone = max(busy, alone * _SCHEDULERS) + latency
        else:
            busy = (softmax + products) * warps + copies
            alone = (softmax + products) * aligned(warps, _SCHEDULERS) + latency
        steps, ends = self.steps(config), costs.result * config.span * config.split * terms
        return Pace(steps * busy + ends, (steps + config.overlap / 2) * alone + ends + LATENCY_NS)
