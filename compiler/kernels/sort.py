"""The two steps of a merge sort of 64-bit keys. Each keeps only the least keys of a run, if no more are wanted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

from texelc.compiler.builder.control import clamp, fold, repeat
from texelc.compiler.builder.index import Index, lane, unflatten, variable, within
from texelc.compiler.builder.rounding import ceil_div, power_above, powers
from texelc.compiler.builder.values import Val, as_val, constant, join, maximum, minimum, select
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.base.schedule import C, Schedule
from texelc.dialects.attributes import get
from texelc.dialects.types import shape_of

LAST_KEY = (1 << 63) - 1
"""This fills a short run."""


class _OverRuns(Schedule[C]):
    @property
    def sizes(self) -> tuple[int, ...]:
        """These are the rows, the runs in a row, the keys of a run, and those that are kept of it."""
        keep = get(self.anchor, "keep")
        return self.shape[0], self.shape[1] // keep, get(self.anchor, "run"), keep

    @property
    def flops(self) -> int:
        return prod(shape_of(self.anchor.input))


@dataclass(frozen=True)
class SortConfig:
    vector: int = 1
    """Each lane sorts a run of its own."""
    team: int = 1
    """So many work-items share a run."""
    teams: int = 1


class SortRuns(_OverRuns[SortConfig]):
    """A team sorts a run with a bitonic network, in private memory if it is one work-item and else in local memory."""

    name = "sort"
    Config = SortConfig
    kinds = ("sort",)

    def choices(self) -> Mapping[str, Sequence[int]]:
        teams = [1] if self.on_cpu else self.work_groups()
        team = [size for size in teams if size < self.sizes[2]]
        return {"vector": powers(1, 8) if self.on_cpu else [1], "team": team, "teams": teams}

    def work_group(self, config: SortConfig) -> int:
        return config.team * config.teams

    def local_elements(self, config: SortConfig) -> int:
        return config.teams * self.sizes[2] if config.team > 1 else 0

    def default(self) -> SortConfig:
        rows, runs, run, _ = self.sizes
        if self.on_cpu:
            return SortConfig(min(4, power_above(rows * runs)))
        items = self.default_work_group()
        team = min(run // 2, items)
        config = SortConfig(1, team, min(items // team, power_above(rows * runs)))
        return config if self.is_valid(config) else SortConfig()

    def build(self, kernel: Kernel, config: SortConfig) -> None:
        rows, runs, run, keep = self.sizes
        source, vector, count = kernel.view(self.anchor.input), config.vector, rows * runs
        group, item = kernel.launch(ceil_div(count, vector * config.teams), self.work_group(config))
        team, member = unflatten(item, [config.teams, config.team])
        numbers = [(group * config.teams + team) * vector + each for each in range(vector)]
        places = [unflatten(clamp(number, 0, count - 1), [rows, runs]) for number in numbers]
        is_shared = config.team > 1
        keys = kernel.local(config.teams * run, "int64") if is_shared else kernel.private(run * vector, "int64")

        def slot(position: Index) -> Index:
            return team * run + position if is_shared else position * vector + lane(vector)

        def wait() -> None:
            if is_shared:
                kernel.barrier()

        def fetch(turn: Index) -> None:
            position = turn * config.team + member
            coords = [[row, number * run + position] for row, number in places]
            keys[slot(position)] = join([source.masked(at, within(at, source.shape), LAST_KEY) for at in coords])

        def merge_blocks(level: Index) -> None:
            """Sorts blocks of `2 << level` keys, whose halves are sorted."""

            def exchange_all(step: Index) -> None:
                distance = constant(1, "index") << as_val(level - step)
                # The first step mirrors the block, so that every exchange puts the lesser key first.
                flip = select(as_val(step).eq(0), distance * 2 - 1, distance)

                def exchange(turn: Index) -> None:
                    pair = as_val(turn * config.team + member)
                    lower = pair + (pair & -distance)
                    low, high = (slot(variable(position, 0, run - 1)) for position in (lower, lower ^ flip))
                    first, second = keys[low], keys[high]
                    is_ordered = first <= second
                    keys[low], keys[high] = select(is_ordered, first, second), select(is_ordered, second, first)

                repeat(run // 2 // config.team, exchange, unroll=1)
                wait()

            repeat(level + 1, exchange_all, unroll=1)

        def deliver(turn: Index) -> None:
            position = turn * config.team + member
            kept = keys[slot(position)]
            for each, (row, number) in enumerate(places):
                bounds = within([numbers[each], position], [count, keep])
                kernel.store([row, number * keep + position], kept[each], bounds)

        repeat(run // config.team, fetch, unroll=1)
        wait()
        repeat(run.bit_length() - 1, merge_blocks, unroll=1)
        repeat(ceil_div(keep, config.team), deliver, unroll=1)


@dataclass(frozen=True)
class MergeConfig:
    stretch: int = 1
    """So many consecutive results follow from one search."""
    stretches: int = 1
    """A work-item merges so many side by side, since each step of one must wait for the step before it."""
    items: int = 1


class MergeRuns(_OverRuns[MergeConfig]):
    """A binary search finds where a stretch of the result starts in each half of a run, and it is merged from there."""

    name = "merge"
    Config = MergeConfig
    kinds = ("merge",)

    def choices(self) -> Mapping[str, Sequence[int]]:
        return {"stretch": powers(1, 256), "stretches": [1, 2, 4], "items": self.work_groups()}

    def explicit_lanes(self, config: MergeConfig) -> int:
        return 2 if self.on_cpu else 1

    def default(self) -> MergeConfig:
        if self.on_cpu:
            return MergeConfig(min(256, power_above(self.sizes[3] // 4)), 4)
        stretch = min(8, power_above(prod(self.shape) // (self.target.compute_units * 1024)))
        return MergeConfig(stretch, 1, self.default_work_group())

    def build(self, kernel: Kernel, config: MergeConfig) -> None:
        rows, runs, run, keep = self.sizes
        source, half = kernel.view(self.anchor.input), run // 2
        grid = [rows, runs, ceil_div(keep, config.stretch * config.stretches)]
        with kernel.each(prod(grid), config.items) as work:
            row, number, block = unflatten(work, grid)
            starts = [(block * config.stretches + each) * config.stretch for each in range(config.stretches)]
            # A last run may lack its second half.
            lengths = constant(half, "index"), as_val(clamp(source.shape[1] - number * run - half, 0, half))

            def key(side: int, offset: Val) -> Val:
                last = source.shape[1] - 1
                position = variable(minimum(offset + as_val(number * run + side * half), last), 0, last)
                return select(offset < lengths[side], source.load([row, position]), LAST_KEY)

            def taken_from_first(count: Val) -> Val:
                """Returns how many of the `count` least keys lie in the first half."""

                def halve(_: Index, ends: list[Val]) -> list[Val]:
                    low, high = ends
                    middle = (low + high) >> 1
                    is_taken = (low < high) & (key(0, middle) <= key(1, maximum(count - 1 - middle, 0)))
                    return [select(is_taken, middle + 1, low), select(is_taken, high, middle)]

                return fold(run.bit_length(), [constant(0, "index"), count], halve, unroll=1)[0]

            def step(turn: Index, taken: list[Val]) -> list[Val]:
                advanced = []
                for start, own in zip(starts, taken, strict=True):
                    first, second = key(0, own), key(1, as_val(start + turn) - own)
                    position = start + turn
                    kernel.store([row, number * keep + position], minimum(first, second), within([position], [keep]))
                    advanced.append(own + (first <= second).cast("index"))
                return advanced

            fold(config.stretch, [taken_from_first(as_val(start)) for start in starts], step, unroll=1)
