"""Products through tiles in local memory: the shape for desktop GPUs.

A work-group computes one tile of the output. When there are too few tiles to fill the device, as at batch 1, it also
splits the sum among its work-items, which costs no second launch.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from texelc.compiler.builder.control import fold
from texelc.compiler.builder.index import Index, lane, unflatten
from texelc.compiler.builder.values import Val, constant, multiply_add
from texelc.compiler.kernels.contraction import Contraction, packable_weight
from texelc.compiler.kernels.cooperate import sum_slices
from texelc.compiler.kernels.kernel import Kernel
from texelc.compiler.kernels.schedule import ceil_div, power_above, powers
from texelc.compiler.kernels.staging import Tile, pipelined
from texelc.dialects.layout import Layout
from texelc.dialects.types import shape_of

VECTOR = 4


@dataclass(frozen=True)
class TiledConfig:
    rows: int = 1
    columns: int = 1
    """The register tile is `rows` by `columns` vectors of four."""
    group_rows: int = 1
    group_columns: int = 1
    split: int = 1
    depth: int = VECTOR
    """Terms of the sum that each work-item adds between barriers."""
    buffers: int = 2
    transpose: bool = False
    """Whether the input's tile is kept with its rows contiguous, rather than its channels."""

    @property
    def tile(self) -> tuple[int, int, int]:
        return self.rows * self.group_rows, self.columns * VECTOR * self.group_columns, self.depth * self.split

    @property
    def lhs_pitch(self) -> int:
        """Padded by a vector, against bank conflicts."""
        m, _, k = self.tile
        return ceil_div(m if self.transpose else k, VECTOR) * VECTOR + VECTOR

    @property
    def lhs_size(self) -> int:
        m, _, k = self.tile
        return self.lhs_pitch * (k if self.transpose else m)

    @property
    def buffer_size(self) -> int:
        return self.lhs_size + self.tile[1] * self.tile[2]


class Tiled(Contraction[TiledConfig]):
    name = "tiled"
    Config = TiledConfig

    def applies(self) -> bool:
        has_room = self.target.max_work_group >= 64 and self.target.local_memory >= 16384
        return super().applies() and self.target.kind == "desktop" and has_room

    def is_suited(self) -> bool:
        return self.product.m >= 8

    def choices(self) -> Mapping[str, Sequence[int]]:
        return {
            "rows": [1, 2, 4, 7, 8],
            "columns": [1, 2],
            "group_rows": [1, 2, 4, 7, 8, 16, 32],
            "group_columns": powers(1, 32),
            "split": powers(1, 32),
            "depth": powers(VECTOR, 64),
            "buffers": [1, 2],
            "transpose": [False, True],
        }

    def complaints(self, config: TiledConfig) -> Iterator[str]:
        yield from super().complaints(config)
        m, n, k = config.tile
        items = self.work_group(config)
        registers = config.rows * config.columns * VECTOR + (m + n) * k // items
        if items < 16 or registers > 144 or (registers + 32) * items > 1 << 16:
            yield "it needs too many registers"

    def work_group(self, config: TiledConfig) -> int:
        return config.group_rows * config.group_columns * config.split

    def local_elements(self, config: TiledConfig) -> int:
        m, n, k = config.tile
        buffers = config.buffers if self.product.k > k else 1
        return max(buffers * config.buffer_size, m * n * config.split if config.split > 1 else 0)

    def explicit_lanes(self, config: TiledConfig) -> int:
        return 1

    def packing(self, config: TiledConfig) -> dict[int, Layout]:
        return self.plain_rows(8)

    def default(self) -> TiledConfig:
        tiles = [(8, 2, 16, 16), (8, 2, 16, 8), (8, 1, 16, 8), (8, 1, 8, 16), (4, 1, 16, 8), (4, 1, 8, 8)]
        tiles += [(4, 1, 4, 8), (4, 1, 4, 4), (2, 1, 4, 4), (4, 1, 32, 4), (4, 1, 32, 2), (4, 1, 32, 1)]
        candidates = (
            TiledConfig(*tile, split, depth, 2, tile[0] == 8)
            for tile, split, depth in itertools.product(tiles, powers(1, 16), (4, 8, 16))
        )
        return min(filter(self.is_valid, candidates), key=self._cycles)

    def _cycles(self, config: TiledConfig) -> float:
        """A rough model of the kernel's time."""
        product, (m, n, k), items = self.product, config.tile, self.work_group(config)
        groups = ceil_div(product.batches * ceil_div(product.m, m) * ceil_div(product.n, n), self.target.compute_units)
        registers = config.rows * config.columns * VECTOR + (m + n) * k // items + 48
        resident = max(1, min(groups, (1 << 16) // (registers * items), 56000 // self.local_elements(config), 16))
        warps = ceil_div(items, 32)
        multiplies = config.rows * config.columns * VECTOR * config.depth / 4
        reads = (config.rows / 4 + config.columns) * config.depth * 2
        busy = warps * max(multiplies, reads) + (m + n) * k / 12
        step = max(busy * resident, busy * max(1, 4 / warps) + 150, 600)
        return ceil_div(groups, resident) * (ceil_div(product.k, k) * step + 900 + config.split * 20)

    def _tiles(self, kernel: Kernel, config: TiledConfig, batch: Index, top: Index, left: Index) -> list[Tile]:
        (m, n, k), product = config.tile, self.product

        def lhs(step: Index, row: Index, term: Index) -> Val:
            return self.load_lhs(kernel, batch, top + row, *self.split_k(step * k + term))

        def rhs(step: Index, term: Index, column: Index) -> Val:
            return self.load_rhs(kernel, batch, *self.split_k(step * k + term), left + column)

        def lhs_offset(row: Index, term: Index) -> Index:
            return term * config.lhs_pitch + row if config.transpose else row * config.lhs_pitch + term

        def rhs_offset(term: Index, column: Index) -> Index:
            return config.lhs_size + term * n + column

        lanes = VECTOR if product.channels % VECTOR == 0 else 1
        if self.lhs_is_contiguous or product.taps > 1:
            first = Tile(m, k, lanes if self.lhs_is_contiguous else 1, lhs, lhs_offset)
        else:
            first = Tile(k, m, 1, lambda step, term, row: lhs(step, row, term), lambda term, row: lhs_offset(row, term))
        weight = self.anchor.operands[1]
        is_packed = packable_weight(self.dispatch) is not None
        if (
            self.dispatch.kind == "matmul"
            and not is_packed
            and self.dispatch.is_contiguous(weight, len(shape_of(weight)) - 2)
        ):
            return [
                first,
                Tile(n, k, lanes, lambda step, c, term: rhs(step, term, c), lambda c, term: rhs_offset(term, c)),
            ]
        return [first, Tile(k, n, VECTOR if is_packed or product.n % VECTOR == 0 else 1, rhs, rhs_offset)]

    def build(self, kernel: Kernel, config: TiledConfig) -> None:
        product, (m, n, k) = self.product, config.tile
        grid = [product.batches, ceil_div(product.m, m), ceil_div(product.n, n)]
        group, item = kernel.launch(grid[0] * grid[1] * grid[2], self.work_group(config))
        batch, tile_m, tile_n = unflatten(group, grid)
        top, left = tile_m * m, tile_n * n
        part, item_m, item_n = unflatten(item, [config.split, config.group_rows, config.group_columns])
        run = min(config.rows, VECTOR) if config.transpose and config.rows == power_above(config.rows) else 1
        rows = [(row // run * config.group_rows + item_m) * run + row % run for row in range(config.rows)]
        columns = [(j * config.group_columns + item_n) * VECTOR + lane(VECTOR) for j in range(config.columns)]
        shared = kernel.local(self.local_elements(config), self.dtype)

        def compute(start: Index, totals: list[Val]) -> list[Val]:
            def add_terms(number: Index, sums: list[Val]) -> list[Val]:
                first = part * config.depth + number * VECTOR
                if not config.transpose:
                    along = [shared[start + row * config.lhs_pitch + first + lane(VECTOR)] for row in rows]
                for term in range(VECTOR):
                    if config.transpose:
                        at = start + (first + term) * config.lhs_pitch
                        runs = [shared[at + row + lane(run)] for row in rows[::run]]
                        values = [vector[one] for vector in runs for one in range(run)]
                    else:
                        values = [vector[term] for vector in along]
                    weights = [shared[start + config.lhs_size + (first + term) * n + column] for column in columns]
                    pairs = zip(itertools.product(values, weights), sums, strict=True)
                    sums = [multiply_add(value, weight, total) for (value, weight), total in pairs]
                return sums

            return fold(config.depth // VECTOR, totals, add_terms, unroll=min(4, config.depth // VECTOR))

        zeros = [constant(0, self.dtype, VECTOR)] * (config.rows * config.columns)
        tiles, buffers = self._tiles(kernel, config, batch, top, left), (config.buffers, config.buffer_size)
        totals = pipelined(kernel, item, tiles, shared, buffers, ceil_div(product.k, k), zeros, compute)
        partials = [(*place, total) for place, total in zip(itertools.product(rows, columns), totals, strict=True)]

        def finish(row: Index, column: Index, value: Val) -> None:
            self.store(kernel, batch, top + row, left + column, value)

        if config.split == 1:
            for partial in partials:
                finish(*partial)
        else:
            kernel.barrier()
            sum_slices(kernel, shared, partials, (m, n), part, item, finish)
