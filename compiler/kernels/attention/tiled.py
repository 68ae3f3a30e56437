"""Attention through tiles in local memory and tiles of registers: the shape for many queries on a GPU.

A team of work-items shares a few queries. Each member scores them against some keys of a block, the weights pass
through local memory, and each member then sums some columns of the values.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from texelc.compiler.builder.control import clamp, fold
from texelc.compiler.builder.index import Index, lane, unflatten
from texelc.compiler.builder.rounding import aligned, ceil_div
from texelc.compiler.builder.values import Val, constant, join, larger, multiply_add
from texelc.compiler.kernels.attention.common import Attention, exp, merge_peaks
from texelc.compiler.kernels.base.cooperate import all_reduce, all_reduce_elements, shares
from texelc.compiler.kernels.base.fragments import WARP, across_warp
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.base.occupancy import Needs, Pace
from texelc.compiler.kernels.base.schedule import LATENCY_NS
from texelc.compiler.kernels.contraction.prefetching import Pipeline

VECTOR = 4
FEWEST_QUERIES = 12


@dataclass(frozen=True)
class TeamsConfig:
    rows: int = 2
    keys: int = 2
    """A work-item scores `rows` queries against so many keys at once."""
    team: int = 8
    teams: int = 4
    buffers: int = 1
    """With two, the next keys and values are copied without passing through registers."""

    @property
    def span(self) -> int:
        return self.rows * self.teams

    @property
    def block(self) -> int:
        return self.keys * self.team


class AttentionInTiles(Attention[TeamsConfig]):
    name = "attention-tiled"
    Config = TeamsConfig

    def applies(self) -> bool:
        is_plain = not self.on_cpu and self.dtype == "float32"
        return is_plain and any(
            self.is_valid(TeamsConfig(2, 1, team, teams)) for team, teams in ((8, 4), (16, 16), (32, 16))
        )

    def excuse(self) -> str | None:
        if self.on_cpu or self.applies():
            return None
        return "its heads are too deep for the target" if self.dtype == "float32" else f"it computes in {self.dtype}"

    def is_suited(self) -> bool:
        return self.sizes[1] >= FEWEST_QUERIES or sum(self.sizes[3:]) > self.target.unit.register_budget

    def choices(self) -> Mapping[str, Sequence[int]]:
        buffers = [1, 2] if self.target.has("ptx_async_copy") else [1]
        return {
            "rows": [2, 4, 8],
            "keys": [1, 2, 4, 8],
            "team": [8, 16, 32],
            "teams": [4, 8, 16, 32],
            "buffers": buffers,
        }

    def complaints(self, config: TeamsConfig) -> Iterator[str]:
        yield from super().complaints(config)
        most = min(176, self.target.unit.register_budget - 8)  # The exponentials need some more.
        if self.registers(config) > most or not self._needs(config).resident(self.target.unit):
            yield "it needs too many registers"

    def work_group(self, config: TeamsConfig) -> int:
        return config.team * config.teams

    def _depths(self, config: TeamsConfig) -> tuple[int, int]:
        """Returns the depth of a key in whole vectors, and that of a value in as many vectors for each member."""
        return aligned(self.sizes[3], VECTOR), aligned(self.sizes[4], VECTOR * config.team)

    @property
    def _pitch(self) -> int:
        """A row of queries or keys is an odd number of vectors, against bank conflicts."""
        return (ceil_div(self.sizes[3], VECTOR) | 1) * VECTOR

    def _buffer_size(self, config: TeamsConfig) -> int:
        return config.block * (self._pitch + self._depths(config)[1])

    def _own_elements(self, config: TeamsConfig) -> list[int]:
        """Returns the sizes of the streamed tiles, of the queries and of the weights."""
        streamed = config.buffers * self._buffer_size(config)
        return [streamed, config.span * self._pitch, config.block * (config.span + VECTOR)]

    def local_elements(self, config: TeamsConfig) -> int:
        exchanged = 0 if self.target.has("ptx_shuffle") else all_reduce_elements(config.teams, config.team, config.rows)
        return sum(self._own_elements(config)) + 2 * exchanged

    @property
    def local_limit(self) -> int:
        return self.target.largest_local_memory

    def _in_flight(self, config: TeamsConfig) -> int:
        """Returns the elements of the next keys and values that wait in a work-item's registers."""
        return config.block * sum(self._depths(config)) // self.work_group(config) if config.buffers == 1 else 0

    def registers(self, config: TeamsConfig) -> int:
        results = config.rows * (config.keys + self._depths(config)[1] // config.team + 4)
        return results + 2 * (config.rows + config.keys) + self._in_flight(config)

    def _is_tight(self, config: TeamsConfig) -> bool:
        """Tells whether it may spill, since the loads in flight have addresses and bounds too."""
        unit = self.target.unit
        return unit.is_small and self.registers(config) + self._in_flight(config) > unit.register_budget

    def explicit_lanes(self, config: TeamsConfig) -> int:
        return 1

    def _needs(self, config: TeamsConfig) -> Needs:
        return Needs(self.work_group(config), self.registers(config), 4 * self.local_elements(config))

    def pace(self, config: TeamsConfig, groups: int) -> Pace:
        costs, (depth, width), warps = self.target.tiled_costs, self._depths(config), self.work_group(config) / WARP
        multiplies = config.rows * (config.keys * (depth + width + 16) + 40)
        reads = (config.rows + config.keys) * depth / 2 + config.keys * (config.team * config.rows + width) / 2
        step = warps * (costs.multiply * multiplies + costs.read * reads + 3 * costs.barrier)
        step += config.block * (depth + width) * 4 * (costs.byte + costs.byte_in_registers * (config.buffers == 1))
        steps = ceil_div(self.sizes[2], config.block)
        return Pace(steps * step, steps * (step * max(1, costs.warps_to_fill / warps) + costs.latency) + LATENCY_NS)

    def _estimate(self, config: TeamsConfig) -> float:
        groups = ceil_div(self.sizes[0] * ceil_div(self.sizes[1], config.span), self.target.compute_units)
        resident = max(1, min(groups, self._needs(config).resident(self.target.unit)))
        return groups / resident * self.pace(config, groups).of(resident)

    def promising(self) -> Sequence[TeamsConfig]:
        configs = itertools.starmap(TeamsConfig, itertools.product(*self.choices().values()))
        ranked = sorted(configs, key=lambda config: (self._is_tight(config), self._estimate(config)))
        return list(itertools.islice(filter(self.is_valid, ranked), 16))

    def default(self) -> TeamsConfig:
        return self.promising()[0]

    def build(self, kernel: Kernel, config: TeamsConfig) -> None:
        (heads, queries, keys, _, _), (depth, width), pitch = self.sizes, self._depths(config), self._pitch
        group, item = kernel.launch(heads * ceil_div(queries, config.span), self.work_group(config))
        head, tile = unflatten(group, [heads, ceil_div(queries, config.span)])
        team, member = unflatten(item, [config.teams, config.team])
        sizes, unroll = self._own_elements(config), 1 if self.target.unit.is_small else 8
        shared = kernel.local(sum(sizes), self.dtype, 4 * self.local_elements(config) > self.target.local_memory)
        query_start, weight_start, value_start = sizes[0], sizes[0] + sizes[1], config.block * pitch
        rows = [team * config.rows + row for row in range(config.rows)]
        own_keys = [member + start for start in range(0, config.block, config.team)]
        columns = [member * VECTOR + start + lane(VECTOR) for start in range(0, width, VECTOR * config.team)]
        key, value, block = self.anchor.key, self.anchor.value, config.block
        tiles = [
            self.streamed(kernel, key, head, block, depth, VECTOR, lambda row, at: row * pitch + at),
            self.streamed(kernel, value, head, block, width, VECTOR, lambda row, at: value_start + row * width + at),
        ]
        steps = ceil_div(keys, block)
        pipeline = Pipeline(kernel, item, tiles, shared, config.buffers, self._buffer_size(config), steps)
        pipeline.start(config.buffers - 1)

        def query_at(row: Index) -> Index:
            return clamp(tile * config.span + row, 0, queries - 1)

        def copy_query(number: Index) -> None:
            row, at = number // (depth // VECTOR), number % (depth // VECTOR) * VECTOR + lane(VECTOR)
            shared[query_start + row * pitch + at] = self.read(kernel, self.anchor.query, head, query_at(row), at)

        def over_team(combine: Callable[[Val, Val], Val], vector: Val) -> Val:
            if self.target.has("ptx_shuffle"):
                return join([across_warp(combine, vector[row], config.team) for row in range(config.rows)])
            return all_reduce(kernel, vector, combine, team, member, config.team)

        def weights_of(key: Index) -> list[Index]:
            run = min(VECTOR, config.rows)
            return [weight_start + key * (config.span + VECTOR) + row + lane(run) for row in rows[::run]]

        def add_block(step: Index, start: Index, state: list[Val]) -> list[Val]:
            def add_terms(number: Index, dots: list[Val]) -> list[Val]:
                at = number * VECTOR + lane(VECTOR)
                left = [shared[query_start + row * pitch + at] for row in rows]
                pairs = list(itertools.product([shared[start + key * pitch + at] for key in own_keys], left))
                for term in range(VECTOR):
                    dots = [multiply_add(a[term], b[term], dot) for (a, b), dot in zip(pairs, dots, strict=True)]
                return dots

            def add_key(key: Index, results: list[Val]) -> list[Val]:
                weights = join([shared[place] for place in weights_of(key)])
                values = [shared[start + value_start + key * width + column] for column in columns]
                pairs = zip(itertools.product(range(config.rows), values), results, strict=True)
                return [multiply_add(weights[row], value, result) for (row, value), result in pairs]

            dots = iter(
                fold(
                    depth // VECTOR,
                    [constant(0, self.dtype)] * (config.rows * config.keys),
                    add_terms,
                    unroll // 2 or 1,
                )
            )
            scores = [
                join([self.score(kernel, next(dots), head, query_at(row), step * block + key) for row in rows])
                for key in own_keys
            ]
            peak = over_team(larger, functools.reduce(larger, scores, state[0]))
            fade, weights = exp(state[0] - peak), [exp(score - peak) for score in scores]
            for key, weight in zip(own_keys, weights, strict=True):
                for number, place in enumerate(weights_of(key)):
                    shared[place] = weight.part(number * place.lanes, place.lanes)
            kernel.barrier()
            faded = [result * fade[at // len(columns)] for at, result in enumerate(state[2:])]
            return [peak, sum(weights, state[1] * fade), *fold(block, faded, add_key, unroll)]

        def merge(state: list[Val], other: list[Val]) -> list[Val]:
            peak, own, theirs = merge_peaks(state[0], other[0])
            pairs = enumerate(zip(state[2:], other[2:], strict=True))
            results = [a * own[at // len(columns)] + b * theirs[at // len(columns)] for at, (a, b) in pairs]
            return [peak, state[1] * own + other[1] * theirs, *results]

        shares(config.span * depth // VECTOR, item, copy_query)
        initial = [self.lowest(config.rows), constant(0, self.dtype, config.rows)]
        initial += [constant(0, self.dtype, VECTOR)] * (config.rows * len(columns))
        summation = self.summation()
        state = pipeline.run(lambda count, turn: summation.merged(count, initial, turn, merge, 1, block), add_block)
        scale = 1 / over_team(operator.add, state[1])
        for (row, column), result in zip(itertools.product(range(config.rows), columns), state[2:], strict=True):
            self.store(kernel, head, tile * config.span + rows[row], column, self.normalised(result, scale[row]))
