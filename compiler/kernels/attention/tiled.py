"""Attention for many queries on a GPU, on a matrix unit or on plain lanes.

A team of work-items keeps a tile of queries. The keys and values pass through local memory, a block at a time. With too
few queries to fill the device, several teams share the keys of a query.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

from texelc.compiler.builder.control import clamp, narrow
from texelc.compiler.builder.index import Index, as_index, at_least_zero, lane, unflatten, within
from texelc.compiler.builder.rounding import ceil_div
from texelc.compiler.builder.summation import Summation
from texelc.compiler.builder.values import Val, constant, join, larger
from texelc.compiler.kernels.attention.common import Attention, Blocks
from texelc.compiler.kernels.attention.scores import Scores
from texelc.compiler.kernels.attention.softmax import (
    Exponential,
    QuickExponential,
    RoughExponential,
    RunningSoftmax,
    overlapped,
)
from texelc.compiler.kernels.attention.tile_shapes import AttentionConfig, OnLanes, OnUnit, Shapes
from texelc.compiler.kernels.base.cooperate import shares
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.base.occupancy import Needs, Pace, registers_within
from texelc.compiler.kernels.tiles.fragments import Fragments, Parking, SubGroup
from texelc.compiler.kernels.tiles.lanes import PlainLanes
from texelc.compiler.kernels.tiles.local import VECTOR, LocalTile
from texelc.compiler.kernels.tiles.multiplier import Multiplier, Share
from texelc.compiler.kernels.tiles.pipeline import Feed, Pipeline, Rest, Turn
from texelc.compiler.kernels.tiles.streams import Stream
from texelc.compiler.kernels.tiles.tile import Distribution, Tile
from texelc.compiler.kernels.tiles.units import HALVES, UNITS, MatrixUnit, limits_for, units_of
from texelc.compiler.kernels.tiles.warpgroups import Running, Totals, Warpgroup
from texelc.compiler.kernels.views.arrays import Array
from texelc.compiler.kernels.views.view import Access
from texelc.dialects.bindings import ir
from texelc.dialects.types import itemsize
from texelc.runtime.format.costs import AttentionCosts, ProductCosts

MAX_DEPTH = 256
"""A matrix unit takes no deeper heads."""
PANELS_MARGIN = 0.85
"""A unit that reads local memory itself starts slowly, so it must promise this share of the next best's time."""
UNROLLED_TERMS, UNROLLED_KEYS = 16, 8
"""On plain lanes, the code for this many terms of each product is written out, unless registers are few."""


class _Product(NamedTuple):
    multiplier: Multiplier
    result: Distribution


class Job(NamedTuple):
    """The queries of one head from `top` on, which a work-group takes together, and the keys that they need."""

    head: Index
    top: Index
    blocks: Blocks
    steps: Index
    """With `overlap`, the last values take one more than the blocks."""


class TiledAttention(Attention[AttentionConfig]):
    """There is a subclass for each unit, and this class itself multiplies on plain lanes."""

    name = "attention-tiled"
    Config = AttentionConfig
    unit: ClassVar[MatrixUnit | None] = None

    @cached_property
    def _shapes(self) -> Shapes:
        sizes = self.target, *self.sizes[2:]
        if self.unit is None:
            return OnLanes(*sizes, self.dtype == "float32")  # type: ignore[arg-type, call-arg]
        return OnUnit(*sizes, self.unit, self.anchor.bias is not None and self.anchor.spans is None)  # type: ignore[arg-type, call-arg]

    @property
    def _reads_panels(self) -> bool:
        return self.unit is not None and self.unit.reads_panels

    @property
    def _in_halves(self) -> list[bool]:
        return list(map(self.dispatch.is_in_halves, list(self.anchor.operands)[:3]))

    def _is_offered(self) -> bool:
        return self.target.has(*self.unit.features) if self.unit else not self.on_cpu

    def obstacle(self) -> str | None:
        if self.unit is not None:
            if self.output_layout.is_texture:
                return "its result is a texture"
            if not all(self._in_halves):
                return "an operand is not stored in fp16"
            if max(self.sizes[3:]) > MAX_DEPTH:
                return f"its heads are deeper than {MAX_DEPTH}"
        least: dict[str, Any] = {name: values[0] for name, values in self.choices().items()}
        smallest = (replace(AttentionConfig(**least), teams=teams) for teams in self.choices()["teams"])
        wider = () if self.unit else (AttentionConfig(team, 16, 2, team) for team in (16, 32))
        return None if any(map(self.is_valid, (*smallest, *wider))) else "its heads are too deep for the target"

    def applies(self) -> bool:
        return self._is_offered() and self.obstacle() is None

    def excuse(self) -> str | None:
        """Of several units, the last says why."""
        is_expected = self.unit is None or ([self.unit] == units_of(self.target)[-1:] and any(self._in_halves))
        return self.obstacle() if self._is_offered() and is_expected else None

    def is_suited(self) -> bool:
        if not self._reads_panels:
            return True
        rival, own = ON_UNITS[units_of(self.target)[-1].name](self.dispatch, self.target), self.promising()
        to_beat = PANELS_MARGIN * rival.estimate(rival.default()) if rival.applies() else math.inf
        return bool(own) and self.estimate(own[0]) < to_beat

    def choices(self) -> Mapping[str, Sequence[int]]:
        return self._shapes.choices()

    def _has_registers(self, config: AttentionConfig) -> bool:
        return self._needs(config).resident(limits_for(self.target, self.unit)) > 0

    def complaints(self, config: AttentionConfig) -> Iterator[str]:
        yield from super().complaints(config)
        yield from self._shapes.complaints(config)
        if not self._has_registers(config):
            yield "it needs too many registers"
        if config.overlap and self._summation(config).is_blocked:
            yield "its sum is so long that it must be taken in blocks"

    def _summation(self, config: AttentionConfig) -> Summation:
        return self.summation(self._at_once * config.split)

    @property
    def _at_once(self) -> int:
        """The work-items that share a row of a fragment each sum a part of its weights."""
        return 4 if self.unit else 1

    def work_group(self, config: AttentionConfig) -> int:
        return config.items

    def local_elements(self, config: AttentionConfig) -> int:
        return self._shapes.local_elements(config)

    @property
    def local_limit(self) -> int:
        return self.target.largest_local_memory

    def registers(self, config: AttentionConfig) -> int:
        return self._shapes.registers(config)

    def _needs(self, config: AttentionConfig) -> Needs:
        return Needs(config.items, self.registers(config), 4 * self.local_elements(config))

    def jobs(self, config: AttentionConfig) -> int:
        return self.sizes[0] * ceil_div(self.sizes[1], config.span)

    def _groups(self, config: AttentionConfig) -> int:
        """Returns the work-groups of the busiest compute unit."""
        return ceil_div(self.jobs(config), self.target.compute_units)

    def _resident(self, config: AttentionConfig) -> int:
        return max(1, min(self._groups(config), self._needs(config).resident(limits_for(self.target, self.unit))))

    def max_registers(self, config: AttentionConfig) -> int | None:
        if self.unit is None:
            return None
        return registers_within(self.target.unit, self.work_group(config), self._resident(config))

    def explicit_lanes(self, config: AttentionConfig) -> int:
        return 1

    def pace(self, config: AttentionConfig, groups: int) -> Pace:
        return self._shapes.pace(config)

    @property
    def costs(self) -> ProductCosts | AttentionCosts:
        return self._shapes.costs

    def estimate(self, config: AttentionConfig) -> float:
        """Returns the kernel's time in nanoseconds, without its launch."""
        resident = self._resident(config)
        return self._groups(config) / resident * self._shapes.pace(config).of(resident)

    def ranked(self) -> Iterator[AttentionConfig]:
        ranked = sorted(self._shapes.candidates(), key=lambda each: (self._shapes.may_spill(each), self.estimate(each)))
        return filter(self.is_valid, ranked)

    def promising(self) -> Sequence[AttentionConfig]:
        return list(itertools.islice(self.ranked(), 16))

    def default(self) -> AttentionConfig:
        return next(self.ranked())

    def _stream(
        self, kernel: Kernel, tensor: ir.Value, head: Index, first: Index, tile: LocalTile, depth: int, late: int = 0
    ) -> Stream:
        """Returns the keys or the values as tiles, with zeros outside. Block `first` comes in step `late`."""
        view, layout = kernel.view(tensor), tile.layout

        def access(step: Index, row: Index, column: Index) -> Access:
            key = (first + step - late) * layout.rows + row
            inside = [*within([key, column], view.shape[-2:]), *at_least_zero(step - late)]
            return self.coords(view, head, key, column), inside

        def offset(row: Index, column: Index) -> Index:
            return tile.start + layout.offset(row, column)

        lanes = HALVES if self.unit else VECTOR
        return Stream(view, layout.rows, depth, lanes, access, offset, self.unit is not None, tile.panel)

    def _products(
        self, kernel: Kernel, config: AttentionConfig, item: Index, shared: Array
    ) -> tuple[_Product, _Product]:
        """Returns the product that gives the scores, and the one that gives the results."""
        part, team, member = unflatten(item, [config.split, config.teams, config.team])
        rows, width = Share(team, config.teams, config.queries), self._shapes.depths(config)[1]
        if isinstance(shapes := self._shapes, OnLanes):
            (queries, weights), start = shapes.spare_layouts(config), config.buffers * shapes.buffer_size(config)
            run = min(VECTOR, config.queries)
            first = PlainLanes(kernel, item, run, 1, spare=LocalTile(shared, as_index(start), queries, False))
            second = PlainLanes(
                kernel, item, run, spare=LocalTile(shared, as_index(start + queries.size), weights, True)
            )
            keys, columns = (Share(member, config.team, size // config.team) for size in (config.keys, width))
            return _Product(first, first.distribute(rows, keys)), _Product(second, second.distribute(rows, columns))
        assert self.unit is not None and isinstance(shapes, OnUnit)
        given, parking = (self.target, self.unit, member), None
        if shapes.parked_words(config):
            parking = Parking(shared, shapes.streamed_elements(config) + item * VECTOR, config.items * VECTOR)
        if self._reads_panels:
            held = LocalTile(shared, as_index(shapes.streamed_elements(config)), shapes.query_layout(config), False)
            unit: SubGroup = Warpgroup(*given, kernel.private, held=(held, item))
        else:
            unit = SubGroup(*given, parking=parking)
        keys, columns = Share(part, config.split, config.keys), Share(Index(), 1, width)
        return _Product(unit, unit.distribute(rows, keys)), _Product(unit, unit.distribute(rows, columns))

    def _exponential(self, factor: float) -> Exponential:
        if self.unit is None:
            return Exponential(factor)
        return QuickExponential(factor) if self.target.has("ptx_mma") else RoughExponential(factor)

    def _job(self, kernel: Kernel, config: AttentionConfig, number: Index) -> Job:
        heads, tiles = self.sizes[0], ceil_div(self.sizes[1], config.span)
        head, tile = unflatten(number, [heads, tiles])
        if self.anchor.spans is not None:  # Under a causal mask the last queries take longest, so they start first.
            tile, head = unflatten(number, [tiles, heads])
            tile = tiles - 1 - tile
        blocks = self.blocks(kernel, head, top := tile * config.span, config.span, config.block)
        return Job(head, top, blocks, blocks.count + config.overlap)

    def _tiles(self, config: AttentionConfig, shared: Array) -> tuple[LocalTile, LocalTile]:
        """Returns the keys and the values in the first buffer."""
        keys, values = self._shapes.layouts(config)
        return LocalTile(shared, Index(), keys, False), LocalTile(shared, as_index(keys.size), values, True)

    def _streams(self, kernel: Kernel, config: AttentionConfig, job: Job, shared: Array) -> list[Stream]:
        (keys, values), (depth, width) = self._tiles(config, shared), self._shapes.depths(config)
        return [
            self._stream(kernel, self.anchor.key, job.head, job.blocks.first, keys, depth),
            self._stream(kernel, self.anchor.value, job.head, job.blocks.first, values, width, config.overlap),
        ]

    def _query_at(self, job: Job, row: Index) -> Index:
        return clamp(job.top + row, 0, self.sizes[1] - 1)

    def build(self, kernel: Kernel, config: AttentionConfig) -> None:
        shapes, (group, item) = self._shapes, kernel.launch(self.jobs(config), config.items)
        job, elements = self._job(kernel, config, group), self.local_elements(config)
        is_large = self._reads_panels or elements * itemsize(self.dtype) > self.target.local_memory
        elements -= shapes.exchanged_elements(config) if isinstance(shapes, OnLanes) else 0
        shared = kernel.local(elements, self.dtype, is_large)
        sizes = config.buffers, shapes.buffer_size(config), job.steps
        streams = self._streams(kernel, config, job, shared)
        pipeline = Pipeline(kernel, item, streams, shared, *sizes, self._reads_panels)
        pipeline.start(config.buffers - 1)
        products = scoring, _ = self._products(kernel, config, item, shared)
        query = scoring.multiplier.hold(
            lambda row, at: self.read(kernel, self.anchor.query, job.head, self._query_at(job, row), at),
            scoring.result,
            shapes.depths(config)[0],
        )
        part = item // (config.teams * config.team)
        softmax = self._attend(kernel, config, job, part, pipeline, products, (query, *self._tiles(config, shared)))
        if isinstance(shapes, OnUnit) and shapes.joins_in_memory(config):
            return self._join_and_store(kernel, config, softmax, shared, (job.head, job.top, item, part))
        self._store_runs(kernel, job, self._normalised(softmax))

    def _store_runs(self, kernel: Kernel, job: Job, results: Tile) -> None:
        for (row, columns), value in results.runs():
            self.store(kernel, job.head, job.top + results.distribution.rows[row], columns, value)

    def _normalised(self, softmax: RunningSoftmax) -> Tile:
        return softmax.results.map_rows(self.normalised, [1 / total for total in softmax.whole_sums])

    def _attend(
        self,
        kernel: Kernel,
        config: AttentionConfig,
        job: Job,
        part: Index,
        feed: Feed,
        products: tuple[_Product, _Product],
        operands: tuple[Any, LocalTile, LocalTile],
    ) -> RunningSoftmax:
        """Returns the softmax over one `part` of each block of keys. `operands` are the queries, keys and values."""
        (scoring, weighing), (query, keys, values), (head, _, blocks, _) = products, operands, job
        shapes, depth, query_at = self._shapes, self._shapes.depths(config)[0], partial(self._query_at, job)
        unrolled = (1, 1) if self.target.unit.is_small else (UNROLLED_TERMS, UNROLLED_KEYS)

        scores = Scores(self, kernel, scoring.result, head, query_at, blocks, config.block, (part + 1) * config.keys)

        def finisher(step: Index) -> Callable[[Tile], Tile]:
            first = narrow(blocks.first + step, 0, shapes.steps(config) - 1) * config.block
            return scores.finisher(first, has_room=not config.overlap)

        def with_values(softmax: RunningSoftmax, weights: Tile, buffer: Index) -> list[Val]:
            operands = weighing.multiplier.as_lhs(weights), values.in_buffer(buffer), softmax.results
            results = weighing.multiplier.dot(*operands, config.keys, part * config.keys, unrolled[1])
            return replace(softmax, results=results).values

        def add_block(step: Index, buffer: Index, carried: list[Val]) -> list[Val]:
            finish, operands = finisher(step), (query, keys.in_buffer(buffer), scoring.result)
            products = scoring.multiplier.product(*operands, self.dtype, depth, unrolled[0])
            return with_values(*empty.holding(carried).weighed(finish(products)), buffer)

        def merge(state: list[Val], other: list[Val]) -> list[Val]:
            return empty.holding(state).merge(empty.holding(other)).values

        def loop(steps: Index, turn: Turn) -> list[Val]:
            return self._summation(config).merged(steps, empty.values, turn, merge, 1, config.keys // self._at_once)

        rows, zero = len(weighing.result.rows), constant(0, self.dtype)
        exponential = self._exponential(scores.deferred_scale)
        empty = RunningSoftmax(
            exponential, [self.lowest()] * rows, [zero] * rows, weighing.result.filled(0, self.dtype)
        )
        if isinstance(unit := scoring.multiplier, Warpgroup):

            def start_scores(step: Index, buffer: Index) -> Running:
                finish = finisher(step)
                operands = query, keys.in_buffer(buffer), scoring.result
                products = unit.start_product(*operands, self.dtype, depth, feed.advance)
                return lambda later: finish(products.finish(later))

            def start_block(step: Index, buffer: Index, carried: list[Val]) -> Rest:
                running = start_scores(step, buffer)

                def rest() -> list[Val]:
                    softmax, weights = empty.holding(carried).weighed(running(0))
                    updated = with_values(softmax, weights, buffer)
                    feed.release(step)
                    return updated

                return rest

            def start_values(results: Totals, weights: Fragments, buffer: Index) -> None:
                results.start([(weights, values.in_buffer(buffer))], config.keys, part * config.keys)

            if config.overlap:
                return overlapped(feed, empty, unit, scoring.result, start_scores, start_values)
            return empty.holding(feed.run_beside(loop, start_block))
        assert isinstance(feed, Pipeline)
        return empty.holding(feed.run(loop, add_block))

    def _join_and_store(
        self, kernel: Kernel, config: AttentionConfig, softmax: RunningSoftmax, shared: Array, place: Sequence[Index]
    ) -> None:
        """Joins the parts of each query. A row of `shared` has one part's results, and then its peak and its sum."""
        (head, top, item, own), width = place, self._shapes.depths(config)[1]
        rows, vectors = softmax.results.distribution.rows, ceil_div(self.sizes[4], HALVES)

        def start(part: Index | int, row: Index) -> Index:
            return (part * config.span + row) * (width + HALVES)

        kernel.barrier()
        for (row, columns), value in softmax.results.runs():
            shared[start(own, rows[row]) + columns] = value
        for query, peak, total in zip(rows, softmax.peaks, softmax.whole_sums, strict=True):
            shared[start(own, query) + width + lane(2)] = join([peak, total])
        kernel.barrier()

        def store(number: Index) -> None:
            row, column = number // vectors, number % vectors * HALVES + lane(HALVES)
            starts = [start(part, row) for part in range(config.split)]
            results, sums = [shared[at + column] for at in starts], [shared[at + width + 1] for at in starts]
            if config.split > 1:
                peaks = [shared[at + width] for at in starts]
                joint = functools.reduce(larger, peaks)
                factors = [softmax.exp(peak - joint) for peak in peaks]
                results, sums = (list(map(operator.mul, each, factors)) for each in (results, sums))
            result, total = (functools.reduce(operator.add, each) for each in (results, sums))
            self.store(kernel, head, top + row, column, self.normalised(result, 1 / total))

        shares(config.span * vectors, item, store)


ON_UNITS: dict[str, type[TiledAttention]] = {
    unit.name: type("TiledAttention", (TiledAttention,), {"name": f"attention-tiled-{unit.name}", "unit": unit})
    for unit in UNITS
}
