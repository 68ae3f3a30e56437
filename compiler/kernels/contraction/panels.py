"""What the products share that walk a constant weight a few terms at a time, as it lies in memory.

A work-item holds a tile of rows by vectors of columns. On a CPU it first copies its rows of the input to private
memory, and then visits several panels of the weight. On a GPU, several work-items may share the steps of one sum.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from texelc.compiler.builder.control import branch, clamp, narrow, repeat, when
from texelc.compiler.builder.index import Index, lane, unflatten, within
from texelc.compiler.builder.rounding import aligned, ceil_div, power_above, powers
from texelc.compiler.builder.summation import Summation
from texelc.compiler.builder.values import Val, constant
from texelc.compiler.kernels.base.cooperate import sum_slices
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.contraction.common import Contraction
from texelc.dialects.layout import TEXEL

STAGED_ELEMENTS = 1 << 16
"""A work-item of a CPU copies at most so many words of its input."""
CACHED_WEIGHTS = 256 << 10
"""So many bytes of weights stay in a core's cache while the input streams past."""
TASKS_PER_CORE = 8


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
    inputs: Callable[[int, int], Sequence[Val]]
    """For a row of the tile and a number of a word, this gives that word from each plane that `prepare` makes."""


class PanelProduct(Contraction[PanelConfig]):
    Config = PanelConfig

    channels_per_word = 1
    """So many channels of the input make up one of the 32-bit words that a step multiplies."""
    planes = 1
    """`prepare` makes so many vectors of words."""

    @property
    @abstractmethod
    def weight_bits(self) -> int: ...

    @abstractmethod
    def depth(self, config: PanelConfig) -> int:
        """Returns the channels of one step."""

    def prepare(self, inputs: Val) -> Sequence[Val]:
        """Turns a vector of channels of the input into the words that a step multiplies."""
        return [inputs]

    @abstractmethod
    def add_step(self, step: Step, totals: list[Val]) -> list[Val]: ...

    def cpu_tile(self) -> tuple[int, int]:
        """Returns the most rows, and the columns, that suit a core's registers."""
        return 1, 1

    def finish(self, step: Step, totals: list[Val]) -> list[Val]:
        """Returns the results, given the sums and the first step."""
        return totals

    @property
    def is_along_sum(self) -> bool:
        """Tells whether neighbouring work-items should take neighbouring steps, and not neighbouring columns."""
        return False

    @abstractmethod
    def lanes(self) -> list[int]:
        """Returns the vector widths that the weight's layout allows, the best first."""

    def choices(self) -> Mapping[str, Sequence[int]]:
        groups = [1] if self.on_cpu else powers(1, 128)
        return {
            "vector": self.lanes(),
            "rows": range(1, 29 if self.on_cpu else 9),
            "columns": [1, 2, 3, 4, 6, 8] if self.on_cpu else [1, 2, 4],
            "unroll": [1, 2, 4, 8],
            "panels": range(1, 65) if self.on_cpu else [1],
            "group_rows": groups,
            "group_columns": groups,
            "split": [1] if self.on_cpu else powers(1, 256),
        }

    def complaints(self, config: PanelConfig) -> Iterator[str]:
        yield from super().complaints(config)
        if config.rows * config.columns * (1 if self.on_cpu else config.vector) > (28 if self.on_cpu else 64):
            yield "the tile needs too many registers"

    def work_group(self, config: PanelConfig) -> int:
        return config.group_rows * config.group_columns * config.split

    def local_elements(self, config: PanelConfig) -> int:
        return self.work_group(config) * config.rows * config.columns * config.vector if config.split > 1 else 0

    def registers(self, config: PanelConfig) -> int:
        columns = config.columns * config.vector
        return (config.rows + config.unroll * ceil_div(self.depth(config) * self.weight_bits, 32)) * columns + 16

    def default(self) -> PanelConfig:
        return self._for_cpu() if self.on_cpu else self._for_gpu()

    def promising(self) -> Sequence[PanelConfig]:
        default = self.default()
        changes = (
            replace(default, **{name: value})
            for name in ("split", "columns", "rows", "unroll", "group_columns", "panels")
            for value in (getattr(default, name) * 2, getattr(default, name) // 2)
        )
        return [default, *filter(self.is_valid, changes)]

    def _for_cpu(self) -> PanelConfig:
        product, vector, (most, columns) = self.product, self.lanes()[0], self.cpu_tile()
        rows = min(range(min(most, product.m), 0, -1), key=lambda rows: ceil_div(product.m, rows) * (rows + 1))
        tiles = ceil_div(product.n, vector * columns)
        cached = CACHED_WEIGHTS * 8 // (product.k * vector * columns * self.weight_bits)
        shared = product.batches * ceil_div(product.m, rows) * tiles // (TASKS_PER_CORE * self.target.compute_units)
        panels = ceil_div(tiles, ceil_div(tiles, max(1, min(cached, shared, 64))))
        return PanelConfig(vector, rows, columns, panels=panels)

    def _for_gpu(self) -> PanelConfig:
        """The tile grows, and the sum is split less, for as long as there are enough work-items to hide latency."""
        product, is_desktop = self.product, self.target.kind == "desktop"
        rows = ceil_div(product.m, ceil_div(product.m, 8 if is_desktop else 4))
        config = PanelConfig(self.lanes()[0], rows)
        steps, wanted = product.taps * ceil_div(product.channels, self.depth(config)), self.target.compute_units * 512
        tiles = product.batches * ceil_div(product.m, rows)
        if 1 in self.lanes():
            spare = tiles * product.n * steps // wanted
            config = replace(config, vector=1, columns=4 if spare >= 8 or product.m > 4 else 2 if spare >= 2 else 1)
        across = ceil_div(product.n, config.vector * config.columns)
        items = min(self.target.max_work_group, 256 if is_desktop else max(64, self.target.work_group_multiple))
        fewest = 1 if self.is_along_sum else min(8, power_above(across), items)
        split = max(power_above(wanted // (tiles * across)), 32 if self.is_along_sum else 1)
        split = min(split, powers(1, steps)[-1], items // fewest)
        group_columns = min(power_above(across), items // split, 128 if product.m == rows else 16)
        group_rows = min(power_above(ceil_div(product.m, rows)), items // split // group_columns, 128)
        loads = config.columns * max(1, config.vector * self.depth(config) * self.weight_bits // 128)
        unroll = powers(1, max(1, min(8 // loads // rows, steps // split)))[-1] if is_desktop else 1
        config = replace(config, unroll=unroll, group_rows=group_rows, group_columns=group_columns, split=split)
        while config.split > 1 and self.local_elements(config) * 4 > self.target.local_memory:
            config = replace(config, split=config.split // 2)
        return config

    def build(self, kernel: Kernel, config: PanelConfig) -> None:
        product, width = self.product, config.vector * config.columns * config.group_columns
        tiles_n, height = ceil_div(product.n, width), config.rows * config.group_rows
        groups_m, groups_n = ceil_div(product.m, height), ceil_div(tiles_n, config.panels)
        group, item = kernel.launch(product.batches * groups_m * groups_n, self.work_group(config))
        if self.on_cpu:  # consecutive work-items share their weights
            batch, group_n, group_m = unflatten(group, [product.batches, groups_n, groups_m])
        else:
            batch, group_m, group_n = unflatten(group, [product.batches, groups_m, groups_n])
        if self.is_along_sum:
            item_m, item_n, part = unflatten(item, [config.group_rows, config.group_columns, config.split])
        else:
            item_m, part, item_n = unflatten(item, [config.group_rows, config.split, config.group_columns])
        self.exit_past_stripe(kernel, batch, group_m * height)
        tile = _Tile(self, kernel, config, batch, group_m * height + item_m * config.rows)
        vectors = [item_n + column * config.group_columns for column in range(config.columns)]
        places = [
            (row, vector * config.vector + lane(config.vector)) for row in range(config.rows) for vector in vectors
        ]
        tile.stage()

        def compute(panel: Index) -> None:
            totals = tile.totals([panel * (width // config.vector) + vector for vector in vectors], part)

            def store(row: Index, column: Index, value: Val) -> None:
                self.store(kernel, batch, group_m * height + row, panel * width + column, value)

            parts = [(item_m * config.rows + row, at, total) for (row, at), total in zip(places, totals, strict=True)]
            if config.split > 1:
                shared = kernel.local(self.local_elements(config), self.dtype)
                sum_slices(kernel, shared, parts, (height, width), part, item, store)
            elif self.on_cpu:  # a loop keeps the epilogue short, and so the build
                spill = kernel.private(height * width, self.dtype)
                for row, at, total in parts:
                    spill[row * width + at] = total

                def store_column(column: Index) -> None:
                    at = column * config.vector + lane(config.vector)
                    repeat(config.rows, lambda row: store(row, at, spill[row * width + at]), unroll=1)

                repeat(config.columns, store_column, unroll=1)
            else:
                for each in parts:
                    store(*each)

        def visit(number: Index) -> None:
            with when(within([panel := group_n * config.panels + number], [tiles_n])):
                compute(narrow(panel, 0, tiles_n - 1))

        repeat(config.panels, visit, unroll=1)


@dataclass
class _Tile:
    """The sums of one work-item."""

    schedule: PanelProduct
    kernel: Kernel
    config: PanelConfig
    batch: Index
    top: Index

    def __post_init__(self) -> None:
        product, self._depth = self.schedule.product, self.schedule.depth(self.config)
        self._steps = ceil_div(product.channels, self._depth)
        self._is_staged = self.schedule.on_cpu and self.config.rows * self._pitch <= STAGED_ELEMENTS

    @cached_property
    def _lanes(self) -> int:
        """The channels of the input in one load."""
        schedule, channels = self.schedule, self.schedule.product.channels
        if schedule.on_cpu:
            return max(schedule.channels_per_word, min(16, power_above(channels)))
        return min(self._depth, TEXEL * schedule.channels_per_word)

    @cached_property
    def _tap_words(self) -> int:
        return aligned(self._steps * self._depth, self._lanes) // self.schedule.channels_per_word

    @cached_property
    def _pitch(self) -> int:
        """An odd number of cache lines spreads the staged rows over the cache's sets."""
        return (ceil_div(self.schedule.product.taps * self._tap_words * self.schedule.planes, 16) | 1) * 16

    def _load(self, row: Index | int, tap: Index, c: Index, lanes: int) -> Sequence[Val]:
        schedule = self.schedule
        m = clamp(self.top + row, 0, schedule.product.m - 1)
        access = schedule.lhs_access(self.kernel, self.batch, m, tap, c + lane(lanes))
        return schedule.prepare(self.kernel.view(schedule.anchor.operands[0]).masked(*access).spread(lanes))

    def _place(self, row: Index | int, plane: int, tap: Index, word: Index) -> Index:
        return (tap * self.schedule.planes + plane) * self._tap_words + word + row * self._pitch

    def stage(self) -> None:
        """Copies the rows to private memory, so that padding, conversion and fused producers run once, on vectors."""
        if not self._is_staged:
            return
        self._staged = self.kernel.private(self.config.rows * self._pitch, self.schedule.dtype)
        words, taps = self._lanes // self.schedule.channels_per_word, self.schedule.product.taps

        def copy_tap(row: Index, tap: Index) -> None:
            def copy(vector: Index) -> None:
                for plane, value in enumerate(self._load(row, tap, vector * self._lanes, self._lanes)):
                    self._staged[self._place(row, plane, tap, vector * words + lane(words))] = value

            repeat(self._tap_words // words, copy)

        repeat(self.config.rows, lambda row: repeat(taps, lambda tap: copy_tap(row, tap), unroll=1), unroll=1)

    def _step(self, columns: list[Index], tap: Index, number: Index) -> Step:
        schedule, c, per_word = self.schedule, number * self._depth, self.schedule.channels_per_word
        known: dict[tuple[int, int], Sequence[Val]] = {}

        def weights(channel: int) -> list[list[Index]]:
            return [schedule.product.rhs(self.batch, tap, c + channel, n) for n in columns]

        def inputs(row: int, word: int) -> Sequence[Val]:
            if self._is_staged:
                at = c // per_word + word
                return [self._staged[self._place(row, plane, tap, at)] for plane in range(schedule.planes)]
            lanes = min(self._lanes, self._depth)
            vector, place = divmod(word, lanes // per_word)
            if (row, vector) not in known:
                known[row, vector] = self._load(row, tap, c + vector * lanes, lanes)
            return [plane[place] for plane in known[row, vector]]

        return Step(self.kernel, self.config, weights, inputs)

    def totals(self, vectors: list[Index], part: Index) -> list[Val]:
        """Returns this work-item's part of the sums for some vectors of columns, row by row."""
        schedule, config, taps = self.schedule, self.config, self.schedule.product.taps
        last = ceil_div(schedule.product.n, config.vector) - 1
        columns = [clamp(vector, 0, last) * config.vector + lane(config.vector) for vector in vectors]

        fold = Summation.of_products(schedule.product.k // config.split, schedule.dtype).fold

        def add(tap: Index, number: Index, sums: list[Val]) -> list[Val]:
            return schedule.add_step(self._step(columns, tap, number), sums)

        def add_tap(tap: Index, sums: list[Val]) -> list[Val]:
            return fold(
                self._steps, sums, lambda number, carried: add(tap, number, carried), config.unroll, self._depth
            )

        def add_share(step: Index, sums: list[Val]) -> list[Val]:
            tap, number = unflatten(narrow(step, 0, taps * self._steps - 1), [taps, self._steps])
            return add(tap, number, sums)

        totals = [constant(0, schedule.dtype, config.vector)] * (config.rows * config.columns)
        if config.split == 1:
            totals = fold(taps, totals, add_tap, 1, schedule.product.channels)
        else:
            turns, rest = divmod(taps * self._steps, config.split)
            sums = fold(
                turns,
                totals,
                lambda turn, sums: add_share(turn * config.split + part, sums),
                config.unroll,
                self._depth,
            )
            totals = branch([rest - 1 - part], sums, lambda: add_share(part + turns * config.split, sums))
        return schedule.finish(self._step(columns, Index(), Index()), totals)
