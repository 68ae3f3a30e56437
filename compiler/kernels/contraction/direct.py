"""Products straight from global memory into a register tile: the shape for CPUs and mobile GPUs.

On a CPU a work-item is a micro-kernel: wide vectors of packed weights times scalars of the input. On Mali and Adreno
it holds a few texels of output. On a desktop GPU it serves thin products, with the sum split across work-items.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from texelc.compiler.builder.control import clamp, narrow, repeat, when
from texelc.compiler.builder.index import Index, at_least_zero, lane, unflatten, within
from texelc.compiler.builder.rounding import ceil_div, power_above, powers
from texelc.compiler.builder.summation import SERIAL_PRODUCTS
from texelc.compiler.builder.values import Val
from texelc.compiler.ir import ops
from texelc.compiler.ir.dispatch import Dispatch
from texelc.compiler.kernels.base.cooperate import sum_slices
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.contraction.common import Contraction, packable_weight
from texelc.compiler.kernels.contraction.register_tile import DirectConfig, RegisterTile
from texelc.dialects import mem, nn
from texelc.dialects.layout import TEXEL, Layout
from texelc.dialects.types import dtype_of, itemsize
from texelc.runtime.format.target import Target
from texelc.runtime.sizes.dim import divides, lower, upper

LONG_SUM = 384
"""Beside this many terms, a loop over the accumulators costs next to nothing."""
CACHED_PANEL = 448 << 10
"""Bytes of one panel of weights that stay in a core's cache beside the next one."""
CACHED_WEIGHTS = 256 << 10
"""Bytes of weights that stay in a core's cache while the input streams past."""
THIN_FILTERS, THIN_OUTPUTS = 32, 16384
"""A thin convolution has fewer filters than the first, and gives each compute unit as many results as the second."""


def tile_registers(rows: int, width: int, depth: int, in_halves: bool) -> int:
    """Returns the 32-bit registers of a tile on a GPU, with the inputs of a step and the weights of two channels."""
    loaded = rows * depth + 2 * width
    return rows * width + ((rows * width + loaded) // 2 if in_halves else loaded) + rows


def is_thin(schedule: Contraction) -> bool:
    """Tells whether a large convolution on a desktop GPU has so few channels that tiles of it are not worth copying."""
    product, target = schedule.product, schedule.target
    outputs = product.batches * product.m * product.n // target.compute_units
    has_few = product.taps > 1 and product.channels <= TEXEL and product.n < THIN_FILTERS
    return target.kind == "desktop" and not schedule.in_words and has_few and outputs >= THIN_OUTPUTS


class Direct(Contraction[DirectConfig]):
    name = "direct"
    Config = DirectConfig

    def __init__(self, dispatch: Dispatch, target: Target) -> None:
        super().__init__(dispatch, target)
        self.narrowest = max(self.narrowest, self.stored_together)

    def choices(self) -> Mapping[str, Sequence[int]]:
        product, flags = self.product, [False, True] if self.on_cpu else [False]
        groups = [1] if self.on_cpu else powers(1, 64)
        rows = range(1, 29) if self.on_cpu else range(1, 9)
        can_prefetch = "prefetch" in self.target.features and packable_weight(self.dispatch) is not None
        return {
            "vector": self.vectors(),
            "rows": [count for count in rows if count <= upper(product.m)],
            "columns": [1, 2, 3, 4, 5, 6] if self.on_cpu else [1, 2],
            "depth": [1, TEXEL],
            "unroll": [1, 2, 4, 8],
            "group_rows": groups,
            "group_columns": groups,
            "split": powers(1, 64) if self.target.kind == "desktop" else [1],
            "group_batches": powers(1, 1 if self.on_cpu else min(256, power_above(product.batches))),
            "stage": flags,
            "rows_first": [False, True],
            "prefetch": flags if can_prefetch else [False],
        }

    def complaints(self, config: DirectConfig) -> Iterator[str]:
        yield from super().complaints(config)
        if config.rows * config.columns > (30 if self.on_cpu else 16):
            yield "the tile needs too many registers"
        if config.group_batches > 1 and config.split > 1:
            yield "a work-group that splits a sum takes one batch"
        if config.stage and config.depth > 1:
            yield "a staged input is read by single channels"
        if config.prefetch and not config.rows_first:
            yield "prefetching needs the panels in order"

    def is_risky(self, config: DirectConfig) -> bool:
        return self.exceeds_registers(config)

    def work_group(self, config: DirectConfig) -> int:
        return config.group_batches * config.group_rows * config.group_columns * config.split

    def local_elements(self, config: DirectConfig) -> int:
        return self.work_group(config) * config.rows * config.columns * config.vector if config.split > 1 else 0

    def registers(self, config: DirectConfig) -> int:
        """A long sum is taken in blocks, with two more totals for each. That matters where registers are few."""
        width, is_blocked = config.columns * config.vector, upper(self.product.k) > SERIAL_PRODUCTS * config.split
        totals = 2 * config.rows * width * (is_blocked and self.target.unit.is_small)
        return tile_registers(config.rows, width, config.depth, self.multiplies_halves) + totals

    def packing(self, config: DirectConfig) -> dict[int, Layout]:
        return self.panels(config.vector * config.columns) if self.on_cpu else self.plain_rows(8)

    def default(self) -> DirectConfig:
        if is_thin(self) and self.is_valid(config := self._for_thin()):
            return config
        return self._for_cpu() if self.on_cpu else self._for_gpu()

    def _for_thin(self) -> DirectConfig:
        """Neighbouring work-items take neighbouring groups, so that together they read and write whole pixels."""
        product = self.product
        vector = min(self.vectors()[-1], max(self.narrowest, power_above(product.n)), 2 * TEXEL)
        across = power_above(ceil_div(product.n, vector))
        batches = min(power_above(product.batches), 32 // across)
        rows = 1 if product.n % vector else 32 // max(vector, TEXEL)
        depth = TEXEL if self.lhs_is_contiguous else 1
        return DirectConfig(vector, rows, 1, depth, 2, min(64, 128 // (across * batches)), across, 1, batches)

    def promising(self) -> Sequence[DirectConfig]:
        default = self.default()
        if not self.on_cpu:
            return [default]
        tiles = [(default.rows, default.columns), (7, 4), (14, 2), (6, 4), (8, 3), (12, 2), (7, 3)]
        variants = itertools.product(tiles, (default.stage, not default.stage))
        configs = (replace(default, rows=rows, columns=columns, stage=stage) for (rows, columns), stage in variants)
        return list(filter(self.is_valid, configs))

    def _panel(self) -> tuple[int, int]:
        """The vector and the columns. They depend on the weight alone, so that specialisations share one packing."""
        product, rhs = self.product, self.dispatch.argument_of(self.anchor.operands[1])
        if rhs is not None and mem.layout_of(rhs).is_texture:
            return TEXEL, 2 if product.n > TEXEL else 1
        vector = self.vector_for(product.n) if product.n < 2 * self.widest else max(self.narrowest, self.widest)
        is_deep = product.k * 4 * vector * itemsize(self.dtype) > CACHED_PANEL
        widths = (4, 3, 2, 1) if self.widest == 16 and not is_deep else (2, 1)
        return vector, min(widths, key=lambda width: ceil_div(ceil_div(product.n, vector), width) * (width + 0.4))

    def _for_cpu(self) -> DirectConfig:
        product, lhs = self.product, self.dispatch.argument_of(self.anchor.operands[0])
        (vector, columns), registers = self._panel(), 32 if self.widest == 16 else 16
        is_plain = lhs is not None and not mem.layout_of(lhs).is_texture and dtype_of(lhs) != "float16"
        stage = self.lhs_is_contiguous and product.channels >= 8 and (not is_plain or product.taps > 1)
        broadcasts = self.widest < 16  # AVX-512 reads a scalar into a multiply-add, and needs no register for it.
        most = min(product.m, (registers - broadcasts) // columns - 1, 14 if stage or columns == 1 else 8)

        def cost(rows: int) -> float:
            """A tile within one row of an image shares its padding tests. One that fills the registers may spill."""
            tiles: float = ceil_div(product.m, rows)
            straddles = bool(product.taps > 1 or self.dispatch.stripe) and self.shape[-1] % rows > 0
            if self.dispatch.symbols:  # No tile divides all sizes, so half of one is wasted on average.
                tiles, straddles = (product.m + (rows - 1) / 2) / rows, False
            penalty = 1 + 0.2 * straddles + 0.08 * ((rows + 1) * columns == registers)
            return tiles * (max(rows, 8 / columns) + 0.7) * penalty

        rows = min(range(most, 0, -1), key=cost)
        rows_first = product.k * product.n * itemsize(self.dtype) > CACHED_WEIGHTS
        prefetch = rows_first and self.choices()["prefetch"][-1] and product.m > rows
        return DirectConfig(vector, rows, columns, stage=stage, rows_first=rows_first, prefetch=bool(prefetch))

    def _for_gpu(self) -> DirectConfig:
        product, items = self.product, min(self.target.max_work_group, max(64, self.target.work_group_multiple))
        outputs = product.batches * product.m * product.n // self.target.compute_units
        tiles = [(6, 2), (5, 2), (4, 2), (3, 2), (2, 2), (4, 1), (3, 1), (2, 1)][2 * (self.target.kind == "desktop") :]
        most = 6 if outputs >= 64 * 512 else 4 if outputs >= 32 * 512 else 2
        tiles = [each for each in tiles if each[0] <= most and (each[1] == 1 or outputs >= 16 * 512)]
        fitting = (each for each in tiles if not self.exceeds_registers(DirectConfig(TEXEL, *each, TEXEL)))
        rows, columns = next(fitting, (1, 1))
        rows, columns = (rows if product.m >= rows else 1), (columns if product.n > TEXEL else 1)
        split = 1
        if self.target.kind == "desktop":
            items = min(self.target.max_work_group, 256)
            split = min(power_above(1024 * rows * columns * TEXEL // max(1, outputs)), power_above(product.k // 16), 64)
            split = min(split, items)
        group_columns = min(power_above(ceil_div(product.n, TEXEL * columns)), 8, items // split)
        group_rows = min(power_above(ceil_div(product.m, rows)), items // split // group_columns, 64)
        depth = TEXEL if self.lhs_is_contiguous else 1
        batches = 1 if split > 1 else min(power_above(product.batches), min(items, 128) // group_rows // group_columns)
        unroll = 1 if self.target.unit.is_small else 2
        return DirectConfig(TEXEL, rows, columns, depth, unroll, group_rows, group_columns, split, max(1, batches))

    def build(self, kernel: Kernel, config: DirectConfig) -> None:
        product, width = self.product, config.vector * config.columns
        tiles_m, tiles_n = ceil_div(product.m, config.rows), ceil_div(product.n, width)
        groups_m, groups_n = ceil_div(tiles_m, config.group_rows), ceil_div(tiles_n, config.group_columns)
        groups_b = ceil_div(product.batches, config.group_batches)
        group, item = kernel.launch(groups_b * groups_m * groups_n, self.work_group(config))
        if config.rows_first:
            group_b, group_n, group_m = unflatten(group, [groups_b, groups_n, groups_m])
        elif isinstance(self.anchor, nn.ConvOp):  # its groups share cache lines, which two cores would fight over
            group_m, group_b, group_n = unflatten(group, [groups_m, groups_b, groups_n])
        else:
            group_b, group_m, group_n = unflatten(group, [groups_b, groups_m, groups_n])
        members = [config.group_batches, config.group_rows, config.split, config.group_columns]
        item_b, item_m, part, item_n = unflatten(item, members)
        kernel.exit_unless(within([batch := group_b * config.group_batches + item_b], [product.batches]))
        batch = narrow(batch, 0, product.batches - 1)
        self.exit_past_stripe(kernel, batch, group_m * (config.group_rows * config.rows))
        tile_m, tile_n = group_m * config.group_rows + item_m, group_n * config.group_columns + item_n
        top, left = tile_m * config.rows, clamp(tile_n, 0, tiles_n - 1) * width
        moves_up = config.split == 1 and lower(product.m) >= config.rows
        if not moves_up:
            rows = [clamp(top + row, 0, product.m - 1) for row in range(config.rows)]
        else:  # a ragged last tile moves up, so that its loads need no masks
            rows = [clamp(top, 0, product.m - config.rows) + row for row in range(config.rows)]
        offsets = [lane(config.vector) + column for column in range(0, width, config.vector)]
        tile = RegisterTile(self, kernel, config, batch, rows, [left + offset for offset in offsets], tile_m)
        totals = tile.split_sum(part) if config.split > 1 else tile.whole_sum()
        places = [(row, offset) for row in range(config.rows) for offset in offsets]

        if config.split > 1:
            shape = config.group_rows * config.rows, config.group_columns * width
            partials = [
                (item_m * config.rows + row, item_n * width + offset, total)
                for (row, offset), total in zip(places, totals, strict=True)
            ]

            def finish(row: Index, column: Index, value: Val) -> None:
                self.store(kernel, batch, group_m * shape[0] + row, group_n * shape[1] + column, value)

            sum_slices(
                kernel, kernel.local(self.local_elements(config), self.dtype), partials, shape, part, item, finish
            )
            return

        def store(row: Index | int, offset: Index, value: Val) -> None:
            first = rows[0] if moves_up else top
            is_own = at_least_zero(first + row - top) if lower(product.m - config.rows - top.most) < 0 else []
            self.store(kernel, batch, first + row, left + offset, value, [*is_own, *within([tile_n], [tiles_n])])

        if not self._has_long_epilogue(config):
            for (row, offset), total in zip(places, totals, strict=True):
                store(row, offset, total)
            return
        spill = kernel.private(config.rows * width, self.dtype)
        for (row, offset), total in zip(places, totals, strict=True):
            spill[offset + row * width] = total

        def store_row(row: Index) -> None:
            def store_vector(column: Index) -> None:
                offset = column * config.vector + lane(config.vector)
                store(row, offset, spill[row * width + offset])

            def store_element(column: Index) -> None:
                with when(within([left + column], [product.n])):
                    offset = narrow(left + column, 0, product.n - 1) - left
                    store(row, offset, spill[row * width + column])

            if self._stores_elements(config):
                repeat(min(width, upper(product.n)), store_element)
            else:
                repeat(config.columns, store_vector, unroll=1)

        repeat(config.rows, store_row, unroll=1)

    @cached_property
    def _epilogue(self) -> list[str]:
        return [name for op, _ in self.dispatch.epilogue for name in ops.body_names(op)]

    @property
    def _has_calls(self) -> bool:
        return any(name.startswith(("math.", "tensor.")) for name in self._epilogue)

    @property
    def _is_scattered(self) -> bool:
        return self.stored_axis() != self.dispatch.channel_axis

    def _has_long_epilogue(self, config: DirectConfig) -> bool:
        """Whether a copy of the epilogue for each accumulator would slow the build more than it speeds the kernel."""
        is_ragged = self.product.n % config.vector not in (0, config.vector // 2)
        is_awkward = self._is_scattered or self.output_layout.is_texture or is_ragged or self._has_calls
        return self.on_cpu and (is_awkward or len(self._epilogue) > 8 or upper(self.product.k) >= LONG_SUM)

    def _stores_elements(self, config: DirectConfig) -> bool:
        """The lanes of a ragged vector lie apart by no simple rule, but single columns in their range do."""
        is_plain = self.narrowest == 1 and not self._has_calls
        return is_plain and self._is_scattered and not divides(config.vector, self.product.n)
