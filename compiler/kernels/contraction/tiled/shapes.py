"""The configs of a tiled product: for each way of multiplying, those that make sense and the work in a step."""

import itertools
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import ClassVar, NamedTuple

from texelc.compiler.builder.index import Index, unflatten
from texelc.compiler.builder.rounding import aligned, ceil_div, powers
from texelc.compiler.kernels.base.occupancy import WARP
from texelc.compiler.kernels.tiles.costs import MULTIPLY_ADDS
from texelc.compiler.kernels.tiles.fragments import layout_for
from texelc.compiler.kernels.tiles.local import PANEL, STRIP, VECTOR, FloatRows, HalfRows, Layout
from texelc.compiler.kernels.tiles.units import HALVES, TERMS, MatrixUnit
from texelc.compiler.kernels.views.arrays import Array


@dataclass(frozen=True)
class TiledConfig:
    rows: int
    columns: int
    """A sub-group computes `rows` by `columns` results. On plain lanes, a sub-group is one work-item."""
    group_rows: int = 1
    group_columns: int = 1
    split: int = 1
    """The sub-groups of a work-group: down its tile, across it, and along the sum."""
    depth: int = TERMS
    """The terms that each sub-group adds between two barriers."""
    buffers: int = 2
    """Local memory holds the operands of this many steps. With none, they are read from global memory."""
    asynchronous: bool = False
    """Operands are copied without passing through registers."""
    transpose: bool = False
    """The first operand lies in local memory with a row for each term."""
    overlap: bool = False
    """One step's products are still running when the next are started, which takes a buffer from the copies."""
    teams: int = 1
    """Beside a producer, so many sets of sub-groups take the tiles of a work-group in turn."""

    @property
    def tile(self) -> tuple[int, int, int]:
        """The rows, columns and terms that a work-group holds at once."""
        return self.rows * self.group_rows, self.columns * self.group_columns, self.depth * self.split

    @property
    def sub_groups(self) -> int:
        return self.group_rows * self.group_columns * self.split

    @property
    def ahead(self) -> int:
        """The copies are this many steps ahead of the products."""
        return self.buffers - 1 - self.overlap if self.asynchronous else 0


@dataclass(frozen=True)
class Place:
    """A work-item, its group's tile of the output, and their local memory."""

    item: Index
    batch: Index
    top: Index
    left: Index
    shared: Array


class Work(NamedTuple):
    """Of one step: a warp's arithmetic and local reads, and the lines that are copied, with the bytes of each."""

    multiplies: float
    reads: float
    lines: int
    row_bytes: int
    through_registers: bool


class Halo(NamedTuple):
    """The patch of the input that a filter reads for a strip of results. It has a line for each pixel, row by row."""

    kernel: Sequence[int]
    dilations: Sequence[int]

    @property
    def rows(self) -> int:
        """The patch is so much higher than the strip."""
        return (self.kernel[0] - 1) * self.dilations[0]

    @property
    def pitch(self) -> int:
        return STRIP + (self.kernel[1] - 1) * self.dilations[1]

    def shift(self, tap: Index) -> Index:
        """Returns the line from which a tap reads."""
        y, x = unflatten(tap, self.kernel)
        return y * (self.dilations[0] * self.pitch) + x * self.dilations[1]

    def lines(self, results: int) -> int:
        return (results // STRIP + self.rows) * self.pitch


class Operands(NamedTuple):
    can_copy: bool
    """The target can copy them asynchronously."""
    computes_lhs: bool
    rhs_by_terms: bool
    halo: Halo | None = None
    """With one, a step takes its terms for each tap."""
    copies: tuple[int, int] = (1, 1)
    """A vector of each operand takes so many."""

    @property
    def taps(self) -> int:
        return prod(self.halo.kernel) if self.halo else 1

    def lines(self, config: TiledConfig) -> tuple[int, int]:
        """Returns the lines of each operand that a step copies."""
        m, n, _ = config.tile
        return self.halo.lines(m) if self.halo else m, n * self.taps

    def copied_lines(self, config: TiledConfig) -> int:
        """Counts the lines of both, each as often as its vectors take copies."""
        return sum(map(operator.mul, self.lines(config), self.copies))


@dataclass(frozen=True)
class Shapes(ABC):
    operands: Operands
    SHORT_SUM: ClassVar[int]
    """A sum of fewer terms takes the steps that one of so many would."""

    @abstractmethod
    def items(self, config: TiledConfig) -> int: ...

    @abstractmethod
    def choices(self) -> Mapping[str, Sequence[int]]: ...

    @abstractmethod
    def candidates(self) -> Iterator[TiledConfig]:
        """Yields the configs among which the default is chosen."""

    @abstractmethod
    def complaints(self, config: TiledConfig) -> Iterator[str]: ...

    @abstractmethod
    def layouts(self, config: TiledConfig) -> tuple[Layout, Layout]: ...

    @abstractmethod
    def registers(self, config: TiledConfig) -> int: ...

    @abstractmethod
    def work(self, config: TiledConfig) -> Work: ...


_COPIES_TOO_MUCH = "each work-item would copy too much"


class OnLanes(Shapes):
    SHORT_SUM = 8

    def items(self, config: TiledConfig) -> int:
        return config.sub_groups

    def choices(self) -> Mapping[str, Sequence[int]]:
        return {
            "rows": [1, 2, 3, 4, 5, 6, 7, 8],
            "columns": [4, 8, 12],
            "group_rows": [1, 2, 4, 7, 8, 16, 32],
            "group_columns": powers(1, 32),
            "split": powers(1, 32),
            "depth": powers(VECTOR, 64),
            "buffers": [1, 2, 3, 4, 5, 6] if self.operands.can_copy else [1, 2],
            "asynchronous": [False, True] if self.operands.can_copy else [False],
            "transpose": [False, True],
            "overlap": [False],
            "teams": [1],
        }

    def candidates(self) -> Iterator[TiledConfig]:
        can_copy = self.operands.can_copy
        tiles = [(8, 8, 16, 8), (8, 8, 8, 8), (8, 4, 16, 8), (8, 4, 8, 16), (4, 8, 4, 8), (4, 4, 16, 8), (4, 4, 8, 8)]
        tiles += [(4, 4, 4, 8), (4, 4, 4, 4), (2, 4, 4, 4), (4, 4, 32, 4), (4, 4, 32, 1)]
        for tile, split, depth in itertools.product(tiles, powers(1, 16), (8, 16)):
            yield TiledConfig(*tile, split, depth, 2, transpose=tile[0] == 8)
            if can_copy:
                yield TiledConfig(*tile, split, depth, 3, asynchronous=True)
        fitting = itertools.product(range(3, 9), (4, 8, 12), (4, 8, 16), (4, 8, 16), powers(1, 16), (8, 16))
        for rows, columns, down, across, split, depth in fitting if can_copy else ():
            if down * across * split in (128, 256, 512):
                yield TiledConfig(rows, columns, down, across, split, depth, 3, asynchronous=True)

    def complaints(self, config: TiledConfig) -> Iterator[str]:
        m, n, k = config.tile
        if config.sub_groups < 16 or (m + n) * k > 64 * config.sub_groups:
            yield _COPIES_TOO_MUCH
        if config.transpose or config.buffers < 2 if config.asynchronous else config.buffers > 2:
            yield "asynchronous copies need two buffers or more and cannot transpose; other copies use one or two"

    def layouts(self, config: TiledConfig) -> tuple[Layout, Layout]:
        """Against bank conflicts, a row of the first is padded by a vector, or swizzled if it is copied whole."""
        m, n, k = config.tile
        if config.asynchronous:
            return FloatRows(m, k, is_swizzled=True), FloatRows(k, n)
        rows, length = (k, m) if config.transpose else (m, k)
        return FloatRows(rows, aligned(length, VECTOR), padding=VECTOR), FloatRows(k, n)

    def registers(self, config: TiledConfig) -> int:
        m, n, k = config.tile
        in_flight = 0 if config.asynchronous else (m + n) * k // config.sub_groups
        return config.rows * config.columns + config.rows * (2 if config.transpose else 4) + 8 + in_flight

    def work(self, config: TiledConfig) -> Work:
        reads = (config.rows + config.columns) * config.depth / 2
        multiplies, (m, n, k) = config.rows * config.columns * config.depth, config.tile
        return Work(multiplies, reads, m + n, k * 4, not config.asynchronous)


_MMA_TILES = [(64, 64, 2, 2), (32, 64, 4, 1), (32, 32, 4, 2), (32, 32, 2, 2), (32, 32, 4, 1), (16, 32, 4, 1)]
_MMA_TILES += [(16, 32, 2, 2), (16, 32, 2, 1), (32, 32, 1, 1), (16, 32, 1, 1), (32, 96, 4, 1), (32, 96, 4, 2)]
_MMA_TILES += [(32, 64, 4, 2), (64, 32, 2, 3)]
"""The tuner has found these to win on NVIDIA's `mma`. Each has the first four fields of a config."""
_ARRANGEMENTS = (1, 1), (2, 1), (2, 2), (4, 1), (4, 2), (4, 4), (8, 2), (8, 4)


@dataclass(frozen=True)
class OnSubGroups(Shapes):
    unit: MatrixUnit
    SHORT_SUM = 32

    def items(self, config: TiledConfig) -> int:
        return config.sub_groups * self.unit.lanes

    @property
    def _buffers(self) -> list[int]:
        if self.unit.source == "global" and not self.operands.rhs_by_terms:
            return [0]
        return [2, 3, 4, 5, 6] if self.operands.can_copy else [1, 2]

    def choices(self) -> Mapping[str, Sequence[int]]:
        return {
            "rows": [self.unit.rows * count for count in (1, 2, 4)],
            "columns": [width for width in (8, 16, 32, 64, 96) if width % self.unit.span == 0],
            "group_rows": powers(1, 8),
            "group_columns": [1, 2, 3, 4],
            "split": powers(1, 8) if self._buffers != [0] else [1],
            "depth": powers(TERMS, 128),
            "buffers": self._buffers,
            "asynchronous": [self.operands.can_copy],
            **{name: [False] for name in ("transpose", "overlap")},
            "teams": [1],
        }

    def candidates(self) -> Iterator[TiledConfig]:
        choices, can_copy = self.choices(), self.operands.can_copy
        every = itertools.product(choices["rows"], [each for each in choices["columns"] if each <= 64], _ARRANGEMENTS)
        tiles = _MMA_TILES if self.unit.source == "ldmatrix" else [(m, n, *groups) for m, n, groups in every]
        buffers = self._buffers[:3] if can_copy else self._buffers[-1:]
        for tile, split, depth, count in itertools.product(tiles, choices["split"], (16, 32, 64), buffers):
            if self._is_sensible(split * depth, bool(count)):
                yield TiledConfig(*tile, split, depth, count, can_copy)

    def _is_sensible(self, terms: int, has_barrier: bool = True) -> bool:
        """Tells whether a step of so many terms is worth its barrier."""
        return terms >= (32 if has_barrier and not self.operands.halo else TERMS)

    def _copied(self, config: TiledConfig) -> int:
        """Returns the halves that each work-item copies in a step."""
        halves = self.operands.copied_lines(config) * config.tile[2] * bool(config.buffers)
        return ceil_div(halves, self.items(config))

    def complaints(self, config: TiledConfig) -> Iterator[str]:
        is_bounded = self.operands.halo and not config.asynchronous  # Each load of a patch keeps an address and a test.
        if self._copied(config) > (10 if is_bounded else 16) * HALVES:
            yield _COPIES_TOO_MUCH

    def layouts(self, config: TiledConfig) -> tuple[Layout, Layout]:
        (m, n), k = self.operands.lines(config), config.tile[2]
        lhs = layout_for(self.unit, aligned(m, 32) if self.operands.halo else m, k, False)
        if self.operands.halo and isinstance(lhs, HalfRows):  # Under a swizzle, each tap would need an address.
            lhs = replace(lhs, may_swizzle=False)
        return lhs, layout_for(self.unit, n, k, self.operands.rhs_by_terms)

    def _fragment_words(self, config: TiledConfig) -> int:
        """Returns the words that a work-item loads for each 16 terms."""
        unit = self.unit
        return (config.rows // unit.rows * unit.lhs.size + config.columns // unit.columns * unit.rhs.size) // 2

    def _in_flight(self, config: TiledConfig) -> int:
        """Returns the registers in which the next step's operands wait. A computed one waits as floats."""
        elements = self.operands.lines(config)[0] * config.tile[2]
        computed = elements // self.items(config) if self.operands.computes_lhs and config.buffers else 0
        return computed if config.asynchronous else (self._copied(config) + computed) // 2

    def registers(self, config: TiledConfig) -> int:
        fragments = self._fragment_words(config) * (1 if config.buffers else config.depth // TERMS)
        return config.rows * config.columns // self.unit.lanes + fragments + self._in_flight(config)

    def work(self, config: TiledConfig) -> Work:
        terms, in_registers = config.depth * self.operands.taps, self.operands.computes_lhs or not config.asynchronous
        multiplies = config.rows * config.columns * terms * WARP / (self.unit.lanes * MULTIPLY_ADDS)
        reads = self._fragment_words(config) * terms // TERMS
        return Work(multiplies, reads, self.operands.copied_lines(config), config.tile[2] * 2, in_registers)


class OnWarpgroups(OnSubGroups):
    """The unit reads both operands by itself, so no work-item holds a fragment of them."""

    def choices(self) -> Mapping[str, Sequence[int]]:
        return {
            **super().choices(),
            "rows": [self.unit.rows, 2 * self.unit.rows],
            "columns": list(range(32, 257, 32)),
            "group_rows": [1, 2, 3, 4],
            "group_columns": [1],
            "split": [1],
            "depth": [16, 32, 64] if self.operands.halo else [32, 64, 128],
            "buffers": [2, 3, 4, 5, 6, 8],
            "overlap": [False, True],
        }

    def candidates(self) -> Iterator[TiledConfig]:
        tiles = itertools.product([(64, 1), (64, 2), (64, 3), (64, 4), (128, 1), (128, 2)], (32, 64, 96, 128, 192, 256))
        streams = [(2, False), (3, False), (4, False), (4, True), (5, True), (6, True), (8, True)]
        streams = streams[:3] if self.operands.halo else streams  # Its steps are long.
        depths = list(filter(self._is_sensible, self.choices()["depth"]))
        for ((rows, groups), columns), depth, (buffers, overlap) in itertools.product(tiles, depths, streams):
            yield TiledConfig(rows, columns, groups, 1, 1, depth, buffers, asynchronous=True, overlap=overlap)

    def complaints(self, config: TiledConfig) -> Iterator[str]:
        if config.overlap and config.buffers < 3:
            yield "overlapping steps need three buffers"
        if self.operands.rhs_by_terms and config.columns > PANEL and config.columns % PANEL:
            yield f"the second operand comes in panels of {PANEL} columns"
        if self._copied(config) > 20 * HALVES:
            yield _COPIES_TOO_MUCH

    def registers(self, config: TiledConfig) -> int:
        return config.rows * config.columns // self.unit.lanes + 12 + self._in_flight(config)

    def work(self, config: TiledConfig) -> Work:
        products = config.rows // self.unit.rows * config.depth // TERMS * self.operands.taps
        return super().work(config)._replace(reads=products * (2 + config.columns // 32))
