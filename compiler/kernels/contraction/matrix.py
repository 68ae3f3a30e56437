"""Products of f16 operands on NVIDIA's matrix units, summed in f32, and of bytes. Its portable twin is "tiled"."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from texelc.compiler.builder.control import fold
from texelc.compiler.builder.index import Index, as_index, unflatten
from texelc.compiler.builder.rounding import powers
from texelc.compiler.builder.values import Val, constant
from texelc.compiler.kernels.base import fragments
from texelc.compiler.kernels.base.fragments import FRAGMENT, HALVES, WARP, HalfTile
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.contraction.halves import HalfProduct
from texelc.compiler.kernels.contraction.staged import Work
from texelc.runtime.format.target import ProductCosts


@dataclass(frozen=True)
class MatrixConfig:
    rows: int = 1
    columns: int = 1
    """A warp's tile is `rows` times 16 by `columns` times 32."""
    group_rows: int = 1
    group_columns: int = 1
    split: int = 1
    """These three count warps."""
    depth: int = FRAGMENT
    buffers: int = 2

    @property
    def tile(self) -> tuple[int, int, int]:
        return self.rows * FRAGMENT * self.group_rows, self.columns * 32 * self.group_columns, self.depth * self.split


class Matrix(HalfProduct[MatrixConfig]):
    name = "matrix"
    Config = MatrixConfig

    @property
    def costs(self) -> ProductCosts:
        return self.target.matrix_costs

    def choices(self) -> Mapping[str, Sequence[int]]:
        return {
            "rows": [1, 2, 4],
            "columns": [1, 2, 3],
            "group_rows": powers(1, 8),
            "group_columns": [1, 2, 3, 4],
            "split": powers(1, 8),
            "depth": powers(FRAGMENT, 128),
            "buffers": [2, 3, 4, 5, 6],
        }

    def buffer_size(self, config: MatrixConfig) -> int:
        m, n, k = config.tile
        return m * HalfTile.pitch(k) + (k * HalfTile.pitch(n) if self.rhs_by_terms else n * HalfTile.pitch(k))

    def registers(self, config: MatrixConfig) -> int:
        in_flight = config.tile[0] * config.tile[2] // self.work_group(config) if self.computes_lhs else 0
        return config.rows * config.columns * 16 + config.rows * 4 + config.columns * 8 + in_flight

    def complaints(self, config: MatrixConfig) -> Iterator[str]:
        yield from super().complaints(config)
        if sum(config.tile[:2]) * config.tile[2] > 16 * HALVES * self.work_group(config):
            yield "each work-item would copy too much"

    def work_group(self, config: MatrixConfig) -> int:
        return WARP * config.group_rows * config.group_columns * config.split

    def candidates(self) -> Iterator[MatrixConfig]:
        tiles = [(4, 2, 2, 2), (2, 2, 4, 1), (2, 1, 4, 2), (2, 1, 2, 2), (2, 1, 4, 1), (1, 1, 4, 1), (1, 1, 2, 2)]
        tiles += [(1, 1, 2, 1), (2, 1, 1, 1), (1, 1, 1, 1), (2, 3, 4, 1), (2, 3, 4, 2), (2, 2, 4, 2), (4, 1, 2, 3)]
        for tile, split, depth, buffers in itertools.product(tiles, powers(1, 8), (16, 32, 64), (2, 3, 4)):
            if 32 <= split * depth < 2 * max(32, self.tiled_terms):
                yield MatrixConfig(*tile, split, depth, buffers)

    def step_work(self, config: MatrixConfig) -> Work:
        count = config.depth // FRAGMENT
        reads = (config.rows + 2 * config.columns) * 4 * count
        return Work(config.rows * config.columns * 8 * count, reads, config.tile[2] * 2, self.computes_lhs)

    def build(self, kernel: Kernel, config: MatrixConfig) -> None:
        place, (m, n, k), width = self.start(kernel, config), config.tile, config.columns * 32
        part, warp_m, warp_n, member = unflatten(
            place.item, [config.split, config.group_rows, config.group_columns, WARP]
        )
        tops, left = [(warp_m * config.rows + row) * FRAGMENT for row in range(config.rows)], warp_n * width
        tiles = (
            HalfTile(place.shared, k),
            HalfTile(place.shared, n if self.rhs_by_terms else k, as_index(m * HalfTile.pitch(k))),
        )

        def compute(start: Index, totals: list[Val]) -> list[Val]:
            lhs, rhs = (replace(tile, start=tile.start + start) for tile in tiles)
            load_rhs = rhs.load_rhs_by_terms if self.rhs_by_terms else rhs.load_rhs

            def add_fragments(number: Index, sums: list[Val]) -> list[Val]:
                term = part * config.depth + number * FRAGMENT
                inputs = [lhs.load_lhs(member, top, term) for top in tops]
                weights = [each for at in range(0, width, FRAGMENT) for each in load_rhs(member, left + at, term)]
                operands = zip(itertools.product(inputs, weights), sums, strict=True)
                return [fragments.multiply(*pair, total) for pair, total in operands]

            count = config.depth // FRAGMENT
            return fold(count, totals, add_fragments, unroll=count)

        spots = [spot for top in tops for spot in self.spots(member, top, left, width)]
        pipeline = self.pipeline(kernel, config, place, self.tiles(kernel, config, place, *tiles))
        pipeline.start(config.buffers - 1)
        self.preload(kernel, config, place, spots)
        zeros = [constant(0, self.dtype, 4)] * (config.rows * config.columns * 4)
        totals = pipeline.finish(zeros, compute, config.depth // FRAGMENT)
        self.finish(kernel, config, place, part, spots, self.vectors_of(member, totals))
