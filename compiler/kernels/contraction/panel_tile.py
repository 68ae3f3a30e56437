"""The sums of one work-item of a product by panels, and the config that shapes them."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from texelc.compiler.builder.control import branch, clamp, holds, narrow, repeat, when
from texelc.compiler.builder.index import Index, Indexish, lane, unflatten, within
from texelc.compiler.builder.rounding import aligned, ceil_div, power_above
from texelc.compiler.builder.summation import Summation, corrected_moments
from texelc.compiler.builder.values import Val, across_lanes, apply, constant, select
from texelc.compiler.kernels.base.cooperate import all_reduce
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.contraction.common import Contraction
from texelc.compiler.kernels.views.arrays import Array
from texelc.compiler.kernels.views.producers import Normalised
from texelc.dialects.attributes import get
from texelc.dialects.layout import TEXEL
from texelc.runtime.sizes.dim import lower

STAGED_ELEMENTS = 1 << 16
"""A work-item of a CPU copies at most so many elements of its input."""


@dataclass(frozen=True)
class PanelConfig:
    vector: int = 1
    rows: int = 1
    columns: int = 1
    """The register tile is `rows` by `columns` vectors."""
    unroll: int = 1
    panels: int = 1
    """A work-item computes so many tiles side by side, one after the other."""
    group_rows: int = 1
    group_columns: int = 1
    split: int = 1
    """So many work-items share one tile's sum."""


@dataclass(frozen=True)
class Step:
    """Some consecutive channels of one tap, for one tile."""

    kernel: Kernel
    config: PanelConfig
    weights: Callable[[int], list[list[Index]]]
    """For a channel of the step, this gives the coordinates of each of the tile's vectors in the weight."""
    inputs: Callable[[int, int], Val]
    """For a row of the tile and a channel of the step, this gives the input."""


def _lanes(schedule: Contraction, depth: int) -> int:
    """Returns the channels of the input in one load."""
    return min(16, power_above(schedule.product.channels)) if schedule.on_cpu else min(depth, TEXEL)


def _tap_pitch(schedule: Contraction, depth: int) -> int:
    return aligned(aligned(schedule.product.channels, depth), _lanes(schedule, depth))


def staged_pitch(schedule: Contraction, depth: int) -> int:
    """Returns the elements of a staged row. An odd number of cache lines spreads the rows over the cache's sets."""
    return (ceil_div(schedule.product.taps * _tap_pitch(schedule, depth), 16) | 1) * 16


@dataclass
class PanelTile:
    schedule: Contraction
    kernel: Kernel
    config: PanelConfig
    depth: int
    batch: Index
    top: Index
    """This is the first row of the work-group."""
    own: Index
    """The rows of the work-item start so far below it."""

    def __post_init__(self) -> None:
        self._steps, self._lanes = (
            ceil_div(self.schedule.product.channels, self.depth),
            _lanes(self.schedule, self.depth),
        )
        self._staged: Array | None = None
        self._fetched = 0

    def _access(self, row: Index, tap: Index, c: Index, lanes: int) -> tuple[list[Index], list[Index]]:
        m = clamp(self.top + row, 0, self.schedule.product.m - 1)
        return self.schedule.lhs_access(self.kernel, self.batch, m, tap, c + lane(lanes))

    def _load(self, row: Index, tap: Index, c: Index, lanes: int) -> Val:
        return (
            self.kernel.view(self.schedule.anchor.operands[0]).masked(*self._access(row, tap, c, lanes)).spread(lanes)
        )

    def _place(self, row: Index, tap: Index, c: Index) -> Index:
        return row * staged_pitch(self.schedule, self.depth) + tap * _tap_pitch(self.schedule, self.depth) + c

    def _row_sum(self, item: Index, term: Callable[[Index], Val]) -> Val:
        """Gives each work-item of the group the sum of `term`, which takes the first channel of a vector."""
        items, vectors = item.high + 1, ceil_div(self.schedule.product.channels, self._lanes)

        def turn(number: Index, sums: list[Val]) -> list[Val]:
            return [sums[0] + term((number * items + item) * self._lanes)]

        (total,) = Summation().fold(ceil_div(vectors, items), [constant(0, self.schedule.dtype, self._lanes)], turn)
        return all_reduce(self.kernel, across_lanes(operator.add, total), operator.add, Index(), item, items, stride=1)

    def _normalise(self, row: Index, item: Index) -> None:
        """If the input passes through a norm, takes the statistics of a row, for the loads of it that follow."""
        if (norm := self.schedule.dispatch.norm) is None:
            return
        view = cast(Normalised, self.kernel.view(norm.result))
        source, length = view.sources[0], self.schedule.product.channels

        def centred(c: Index) -> Val:
            coords, bounds = self._access(row, Index(), c, self._lanes)
            element = source.masked(coords, bounds)
            if view.mean is None:
                return element
            return select(holds(bounds), element - view.mean, 0) if bounds else element - view.mean

        view.mean = None
        if get(view.op, "center"):
            view.mean = self._row_sum(item, centred) / length
        squares = self._row_sum(item, lambda c: centred(c) * centred(c))
        if view.mean is not None:
            view.mean, squares = corrected_moments(view.mean, self._row_sum(item, centred), squares, length)
        view.scale = 1 / apply("math.sqrt", squares / length + get(view.op, "epsilon"))
        if len(self.kernel.outputs) > 1:  # The work-groups that share a row store the same numbers.
            pair = constant(0, view.scale.dtype) if view.mean is None else view.mean, view.scale
            with when([-1 * item]):
                self.schedule.store_statistics(self.kernel, self.batch, self.top + row, pair)

    def stage(self, item: Index, is_needed: bool) -> None:
        """Copies the rows near the work-items, so that padding, conversion and fused producers run once, on vectors."""
        schedule, rows, items = self.schedule, self.config.rows * self.config.group_rows, item.high + 1
        size, vectors = rows * staged_pitch(schedule, self.depth), _tap_pitch(schedule, self.depth) // self._lanes
        if not is_needed and (not schedule.on_cpu or size > STAGED_ELEMENTS):
            return
        staged = self._staged = (self.kernel.private if schedule.on_cpu else self.kernel.local)(size, schedule.dtype)

        def copy(row: Index, tap: Index, turn: Index) -> None:
            with when(within([number := turn * items + item], [vectors])):
                c = narrow(number, 0, vectors - 1) * self._lanes
                staged[self._place(row, tap, c + lane(self._lanes))] = self._load(row, tap, c, self._lanes)

        def copy_row(row: Index) -> None:
            self._normalise(row, item)
            turns = ceil_div(vectors, items)
            repeat(schedule.product.taps, lambda tap: repeat(turns, lambda turn: copy(row, tap, turn)), unroll=1)
            if items > 1:
                self.kernel.barrier()

        repeat(rows, copy_row, unroll=1)

    def _step(self, columns: list[Index], tap: Index, number: Index) -> Step:
        c, lanes = number * self.depth, min(self._lanes, self.depth)

        def weights(channel: int) -> list[list[Index]]:
            return [self.schedule.product.rhs(self.batch, tap, c + channel, n) for n in columns]

        @functools.cache
        def vector(row: int, first: int) -> Val:
            if self._staged is None:
                return self._load(self.own + row, tap, c + first, lanes)
            return self._staged[self._place(self.own + row, tap, c + first + lane(lanes))]

        def inputs(row: int, channel: int) -> Val:
            if self._staged is not None and self.schedule.on_cpu:
                return self._staged[self._place(self.own + row, tap, c + channel)]
            return vector(row, channel - channel % lanes)[channel % lanes]

        return Step(self.kernel, self.config, weights, inputs)

    def _columns(self, vectors: list[Index]) -> list[Index]:
        width, last = self.config.vector, ceil_div(self.schedule.product.n, self.config.vector) - 1
        return [clamp(vector, 0, last) * width + lane(width) for vector in vectors]

    def _shared_step(self, columns: list[Index], number: Index) -> Step:
        """Returns one of the steps of all taps, which several work-items share out."""
        counts = [self.schedule.product.taps, self._steps]
        return self._step(columns, *unflatten(narrow(number, 0, counts[0] * counts[1] - 1), counts))

    def fetch(self, vectors: list[Index], part: Index, most: int, load: Callable[[Step], object]) -> None:
        """Has the weights of this work-item's first steps loaded, ahead of `stage` and `totals`."""
        self._fetched = min(most, lower(self.schedule.product.taps * self._steps) // self.config.split)
        for turn in range(self._fetched):
            load(self._shared_step(self._columns(vectors), part + turn * self.config.split))

    def totals(
        self, vectors: list[Index], part: Index, add_step: Callable[[Step, list[Val]], list[Val]]
    ) -> tuple[Step, list[Val]]:
        """Returns the first step, and this work-item's part of the sums for some vectors of columns, row by row."""
        schedule, config, taps = self.schedule, self.config, self.schedule.product.taps
        columns = self._columns(vectors)
        fold = Summation.of_products(schedule.product.k // config.split, schedule.dtype).fold

        def add(tap: Index, number: Index, sums: list[Val]) -> list[Val]:
            return add_step(self._step(columns, tap, number), sums)

        def add_tap(tap: Index, sums: list[Val]) -> list[Val]:
            return fold(self._steps, sums, lambda number, carried: add(tap, number, carried), config.unroll, self.depth)

        def add_share(turn: Indexish, sums: list[Val]) -> list[Val]:
            return add_step(self._shared_step(columns, part + turn * config.split), sums)

        totals = [constant(0, schedule.dtype, config.vector)] * (config.rows * config.columns)
        if config.split == 1:
            totals = fold(taps, totals, add_tap, 1, schedule.product.channels)
        else:
            turns, rest = divmod(taps * self._steps, config.split)
            for turn in range(early := self._fetched):
                totals = add_share(turn, totals)
            sums = fold(
                turns - early, totals, lambda turn, sums: add_share(turn + early, sums), config.unroll, self.depth
            )
            totals = branch([rest - 1 - part], sums, lambda: add_share(turns, sums))
        return self._step(columns, Index(), Index()), totals
