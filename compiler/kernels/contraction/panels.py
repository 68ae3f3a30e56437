"""What the products share that walk a constant weight a few terms at a time, as it lies in memory.

A work-item holds a tile of rows by vectors of columns. On a CPU it first copies its rows of the input to private
memory, and then visits several panels of the weight. On a GPU, several work-items may share the steps of one sum,
and a work-group copies its rows to local memory if they take work to compute.
"""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from texelc.compiler.builder.control import narrow, repeat, when
from texelc.compiler.builder.index import Index, lane, unflatten, within
from texelc.compiler.builder.rounding import ceil_div, power_above, powers
from texelc.compiler.builder.values import Val
from texelc.compiler.ir import ops
from texelc.compiler.kernels.base.cooperate import sum_slices
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.base.occupancy import WARP
from texelc.compiler.kernels.contraction.common import Contraction
from texelc.compiler.kernels.contraction.panel_tile import STAGED_ELEMENTS, PanelConfig, PanelTile, Step, staged_pitch
from texelc.runtime.format.target import Target

RESIDENT_GROUPS = 2
"""A unit holds so many work-groups of a chain that decodes. Any more could not load their weights early."""
LARGE_WEIGHT = 1 << 22
"""With so many weights, work-groups get as narrow as one sector of memory, so that each unit of a GPU has one."""


def staged_limit(target: Target) -> int:
    """Returns the longest row that a work-group can be asked to compute for itself."""
    return STAGED_ELEMENTS // 8 if target.kind == "cpu" else target.local_memory // 4 - 2048


class PanelProduct(Contraction[PanelConfig]):
    Config = PanelConfig
    Tile: ClassVar[type[PanelTile]] = PanelTile
    cached_weights: ClassVar[int] = 256 << 10
    """So many bytes of weights stay in a core's cache while the input streams past."""
    tasks_per_core: ClassVar[int] = 8
    """More tasks even out the cores' loads, but each copies its rows of the input anew."""

    def takes_norm(self) -> bool:
        return True

    @cached_property
    def computes_input(self) -> bool:
        """Tells whether its input takes so much work that a work-group must compute each element only once."""
        marked = (op for op in self.dispatch.ops if ops.RECOMPUTE in op.attributes and ops.elements(op.result) != 1)
        epilogue = {op for op, _ in self.dispatch.epilogue}
        return self.dispatch.norm is not None or any(op not in epilogue for op in marked)

    @property
    @abstractmethod
    def weight_bits(self) -> int: ...

    @abstractmethod
    def depth(self, config: PanelConfig) -> int:
        """Returns the channels of one step."""

    @abstractmethod
    def add_step(self, step: Step, totals: list[Val]) -> list[Val]: ...

    def fetch(self, step: Step) -> object:
        """Starts the loads of a step's weights. A later `add_step` uses those."""
        return None

    def early_steps(self, config: PanelConfig) -> int:
        """A work-item loads the weights of so many steps before its input, which in a chain it must wait for."""
        return 0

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
        if config.vector * config.columns * config.group_columns % self.stored_together:
            yield "a gate needs both columns of each pair in one work-group"
        if self.computes_input and self.staged_elements(config) > STAGED_ELEMENTS:
            yield "its rows take too much memory"

    def work_group(self, config: PanelConfig) -> int:
        return config.group_rows * config.group_columns * config.split

    def staged_elements(self, config: PanelConfig) -> int:
        return config.rows * config.group_rows * staged_pitch(self, self.depth(config))

    def local_elements(self, config: PanelConfig) -> int:
        if self.on_cpu or not self.computes_input:
            return self.partial_elements(config)
        return (
            self.partial_elements(config)
            + self.staged_elements(config)
            + 4 * self.work_group(config) * bool(self.dispatch.norm)
        )

    def _shares_totals(self, config: PanelConfig) -> bool:
        """Tells whether the totals pass through local memory, to be added up or to meet their neighbours."""
        return config.split > 1 or config.vector < self.stored_together

    def partial_elements(self, config: PanelConfig) -> int:
        return self.work_group(config) * config.rows * config.columns * config.vector * self._shares_totals(config)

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
        most = min(most, 4) if self.computes_input else most
        rows = min(range(min(most, product.m), 0, -1), key=lambda rows: ceil_div(product.m, rows) * (rows + 1))
        tiles = ceil_div(product.n, vector * columns)
        cached = self.cached_weights * 8 // (product.k * vector * columns * self.weight_bits)
        tasks = self.tasks_per_core * cores if (cores := self.target.compute_units) > 1 else 1
        shared = product.batches * ceil_div(product.m, rows) * tiles // tasks
        panels = ceil_div(tiles, ceil_div(tiles, max(1, min(cached, shared, 64))))
        return PanelConfig(vector, rows, columns, panels=panels)

    def _for_gpu(self) -> PanelConfig:
        """The tile grows, and the sum is split less, for as long as there are enough work-items to hide latency."""
        product, is_desktop = self.product, self.target.kind == "desktop"
        is_tight = self.multiplies_halves and self.target.unit.register_budget < 64  # Sums in half come on top.
        most = 8 if is_desktop else 3 if is_tight else 4
        rows = ceil_div(product.m, ceil_div(product.m, most))
        rows = min(rows, max(1, staged_limit(self.target) // product.k)) if self.computes_input else rows
        config = PanelConfig(self.lanes()[0], rows)
        steps, wanted = product.taps * ceil_div(product.channels, self.depth(config)), self.target.compute_units * 512
        tiles = product.batches * ceil_div(product.m, rows)
        if 1 in self.lanes():
            spare = tiles * product.n * steps // wanted
            columns = 4 if spare >= 8 or product.m > 4 else 2 if spare >= 2 else 1
            config = replace(config, vector=1, columns=max(columns, self.stored_together))
        across = ceil_div(product.n, config.vector * config.columns)
        items = min(self.target.max_work_group, 256 if is_desktop else max(64, self.target.work_group_multiple))
        fewest = 1 if self.is_along_sum else min(8, power_above(across), items)
        if is_desktop and product.k * product.n >= LARGE_WEIGHT:
            fewest = min(fewest, powers(2, max(2, tiles * across // self.target.compute_units))[-1])
        split = max(power_above(wanted // (tiles * across)), 32 if self.is_along_sum else 1)
        split = min(split, powers(1, steps)[-1], items // fewest)
        if self.is_along_sum and self.target.has("ptx_chains"):
            columns_at_once = ceil_div(tiles * across, RESIDENT_GROUPS * self.target.compute_units)
            split = min(split, max(WARP, items // power_above(columns_at_once)))
        group_columns = min(power_above(across), items // split, 128 if product.m == rows else 16)
        group_rows = min(power_above(ceil_div(product.m, rows)), items // split // group_columns, 128)
        group_rows = 1 if self.computes_input else group_rows
        loads = config.columns * max(1, config.vector * self.depth(config) * self.weight_bits // 128)
        unroll = powers(1, max(1, min(8 // loads // rows, steps // split)))[-1] if is_desktop else 1
        config = replace(config, unroll=unroll, group_rows=group_rows, group_columns=group_columns, split=split)
        while config.split > 1 and self.local_elements(config) * 4 > self.target.local_memory:
            config = replace(config, split=config.split // 2)
        return config

    def start_tile(self, kernel: Kernel, batch: Index, top: Index, height: int) -> None:
        """Readies a work-group for so many rows from `top`, or ends it if it has none."""
        self.exit_past_stripe(kernel, batch, top)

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
        self.start_tile(kernel, batch, group_m * height, height)
        tile = self.Tile(self, kernel, config, self.depth(config), batch, group_m * height, item_m * config.rows)
        vectors = [item_n + column * config.group_columns for column in range(config.columns)]
        places = [
            (row, vector * config.vector + lane(config.vector)) for row in range(config.rows) for vector in vectors
        ]

        def columns(panel: Index) -> list[Index]:
            return [panel * (width // config.vector) + vector for vector in vectors]

        tile.fetch(columns(group_n), part, self.early_steps(config), self.fetch)
        tile.stage(item, self.computes_input)

        def compute(panel: Index) -> None:
            totals = self.finish(*tile.totals(columns(panel), part, self.add_step))

            def store(row: Index, column: Index, value: Val) -> None:
                self.store(kernel, batch, group_m * height + row, panel * width + column, value)

            parts = [(item_m * config.rows + row, at, total) for (row, at), total in zip(places, totals, strict=True)]
            if self._shares_totals(config):
                shared = kernel.local(self.partial_elements(config), self.dtype)
                stride = 1 if self.is_along_sum else config.group_columns
                sum_slices(kernel, shared, parts, (height, width), part, item, store, stride, self.stored_together)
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
