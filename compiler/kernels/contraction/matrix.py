"""Products of f16 operands on NVIDIA's matrix units, summed in f32. Its portable twin is the tiled schedule.

Both tiles lie in local memory with the sum along their rows. The columns of the weight are shuffled on their way
there, so that each work-item ends with eight neighbouring results and stores them at once.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from texelc.compiler.builder.control import fold
from texelc.compiler.builder.index import Index, lane, unflatten
from texelc.compiler.builder.rounding import powers
from texelc.compiler.builder.values import Val, constant, join
from texelc.compiler.ir.geometry import weight_axes
from texelc.compiler.kernels.base import fragments
from texelc.compiler.kernels.base.fragments import FRAGMENT, HALVES, WARP, HalfTile
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.contraction.common import packable_weight
from texelc.compiler.kernels.contraction.prefetching import Pipeline
from texelc.compiler.kernels.contraction.staged import Staged, Work
from texelc.dialects.layout import Layout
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

    @property
    def buffer_size(self) -> int:
        return (self.tile[0] + self.tile[1]) * HalfTile.pitch(self.tile[2])


def _shuffled(column: Index) -> Index:
    """The row of local memory for a column: work-item `t` of a fragment's four gets columns `8t` to `8t + 7`."""
    return column // 32 * 32 + column // 2 % 4 * 8 + column // 8 % 4 * 2 + column % 2


class Matrix(Staged[MatrixConfig]):
    name = "matrix"
    Config = MatrixConfig

    @property
    def costs(self) -> ProductCosts:
        return self.target.matrix_costs

    def applies(self) -> bool:
        if not super().applies() or not self.target.has("ptx_mma", "ptx_async_copy"):
            return False
        rhs_axis = weight_axes(self.anchor)[0][-1]
        return self.can_copy(0, self.product.lhs_axis, "float16") and self.can_copy(1, rhs_axis, "float16")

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

    def registers(self, config: MatrixConfig) -> int:
        return config.rows * config.columns * 16 + config.rows * 4 + config.columns * 8

    def complaints(self, config: MatrixConfig) -> Iterator[str]:
        yield from super().complaints(config)
        if sum(config.tile[:2]) * config.tile[2] > 16 * HALVES * self.work_group(config):
            yield "each work-item would copy too much"

    def work_group(self, config: MatrixConfig) -> int:
        return WARP * config.group_rows * config.group_columns * config.split

    def packing(self, config: MatrixConfig) -> dict[int, Layout]:
        number = packable_weight(self.dispatch)
        return {} if number is None else {number: Layout(order=weight_axes(self.anchor)[0])}

    def candidates(self) -> Iterator[MatrixConfig]:
        tiles = [(4, 2, 2, 2), (2, 2, 4, 1), (2, 1, 4, 2), (2, 1, 2, 2), (2, 1, 4, 1), (1, 1, 4, 1), (1, 1, 2, 2)]
        tiles += [(1, 1, 2, 1), (2, 1, 1, 1), (1, 1, 1, 1), (2, 3, 4, 1), (2, 3, 4, 2), (2, 2, 4, 2), (4, 1, 2, 3)]
        for tile, split, depth, buffers in itertools.product(tiles, powers(1, 8), (16, 32, 64), (2, 3, 4)):
            if 32 <= split * depth < 2 * max(32, self.product.k):
                yield MatrixConfig(*tile, split, depth, buffers)

    def step_work(self, config: MatrixConfig) -> Work:
        count = config.depth // FRAGMENT
        reads = (config.rows + 2 * config.columns) * 4 * count
        return Work(config.rows * config.columns * 8 * count, reads, config.tile[2] * 2, False)

    def build(self, kernel: Kernel, config: MatrixConfig) -> None:
        place, m = self.start(kernel, config), config.tile[0]
        part, warp_m, warp_n, member = unflatten(
            place.item, [config.split, config.group_rows, config.group_columns, WARP]
        )
        top, left = warp_m * (config.rows * FRAGMENT), warp_n * (config.columns * 32)
        buffer = HalfTile(place.shared, config.tile[2])
        lhs = self.lhs_tile(kernel, config, place, HALVES, buffer.offset)
        rhs = self.rhs_tile(kernel, config, place, 1, lambda term, at: buffer.offset(m + _shuffled(at), term))

        def compute(start: Index, totals: list[Val]) -> list[Val]:
            def add_fragments(number: Index, sums: list[Val]) -> list[Val]:
                tile, term = replace(buffer, start=start), part * config.depth + number * FRAGMENT
                inputs = [tile.load_lhs(member, top + row * FRAGMENT, term) for row in range(config.rows)]
                pairs = [tile.load_rhs(member, m + left + at, term) for at in range(0, 32 * config.columns, FRAGMENT)]
                operands = zip(itertools.product(inputs, itertools.chain(*pairs)), sums, strict=True)
                return [fragments.multiply(lhs, rhs, total) for (lhs, rhs), total in operands]

            count = config.depth // FRAGMENT
            return fold(count, totals, add_fragments, unroll=count)

        zeros = [constant(0, "float32", 4)] * (config.rows * config.columns * 4)
        pipeline = Pipeline(
            kernel, place.item, [lhs, rhs.transposed(HALVES)], place.shared, config.buffers, config.buffer_size
        )
        totals = iter(pipeline.asynchronously(self.steps(config), zeros, compute, config.depth // FRAGMENT))
        partials = []
        for row, column in itertools.product(range(config.rows), range(config.columns)):
            results = list(itertools.islice(totals, 4))
            columns = left + column * 32 + member % 4 * HALVES + lane(HALVES)
            for half in range(2):
                value = join([result.part(2 * half, 2) for result in results])
                partials.append((top + row * FRAGMENT + half * 8 + member // 4, columns, value))
        self.finish(kernel, config, place, part, partials)
