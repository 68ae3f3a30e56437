"""Products through tiles in local memory and a tile of registers: the shape for desktop GPUs."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from texelc.compiler.builder.control import fold
from texelc.compiler.builder.index import Index, lane, unflatten
from texelc.compiler.builder.rounding import aligned, power_above, powers
from texelc.compiler.builder.values import Val, constant
from texelc.compiler.ir.geometry import weight_axes
from texelc.compiler.kernels.base.fragments import swizzled
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.contraction.common import Access, packable_weight
from texelc.compiler.kernels.contraction.prefetching import Tile
from texelc.compiler.kernels.contraction.staged import Place, Staged, Work
from texelc.dialects import mem
from texelc.dialects.layout import Layout
from texelc.dialects.types import dtype_of, shape_of
from texelc.runtime.format.target import ProductCosts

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
    asynchronous: bool = False
    """Whether the tiles are copied without passing through registers."""

    @property
    def tile(self) -> tuple[int, int, int]:
        return self.rows * self.group_rows, self.columns * VECTOR * self.group_columns, self.depth * self.split

    @property
    def lhs_pitch(self) -> int:
        """Against bank conflicts, a row is padded by a vector, or swizzled if it is copied asynchronously."""
        m, _, k = self.tile
        return k if self.asynchronous else aligned(m if self.transpose else k, VECTOR) + VECTOR

    def lhs_offset(self, row: Index, term: Index) -> Index:
        if self.asynchronous:
            term = swizzled(term // VECTOR, row, self.lhs_pitch // VECTOR) * VECTOR + term % VECTOR
        return term * self.lhs_pitch + row if self.transpose else row * self.lhs_pitch + term

    @property
    def lhs_size(self) -> int:
        m, _, k = self.tile
        return self.lhs_pitch * (k if self.transpose else m)


class Tiled(Staged[TiledConfig]):
    name = "tiled"
    Config = TiledConfig

    @property
    def costs(self) -> ProductCosts:
        return self.target.tiled_costs

    def is_suited(self) -> bool:
        return self.product.m >= 8 and self.product.k >= 16 and self.product.m * self.product.n > 256

    def _lies_in_vectors(self, operand: int, axis: int) -> bool:
        """Tells whether an operand lies in a buffer of floats, in whole vectors along `axis`, or can be packed so."""
        value = self.anchor.operands[operand]
        memory = self.dispatch.moved_from(value)
        if memory is None or dtype_of(memory) != "float32" or mem.layout_of(memory).is_texture:
            return False
        size = self.product.channels if operand == 0 else shape_of(value)[axis]
        is_packed = operand == 1 and packable_weight(self.dispatch) is not None
        return size % VECTOR == 0 and (is_packed or self.dispatch.is_contiguous(value, axis))

    @cached_property
    def _can_copy(self) -> bool:
        operands = (0, self.product.lhs_axis), (1, weight_axes(self.anchor)[1])
        return self.target.has("ptx_async_copy") and all(self._lies_in_vectors(*each) for each in operands)

    def choices(self) -> Mapping[str, Sequence[int]]:
        return {
            "rows": [1, 2, 3, 4, 5, 6, 7, 8],
            "columns": [1, 2, 3],
            "group_rows": [1, 2, 4, 7, 8, 16, 32],
            "group_columns": powers(1, 32),
            "split": powers(1, 32),
            "depth": powers(VECTOR, 64),
            "buffers": [1, 2, 3, 4, 5, 6] if self._can_copy else [1, 2],
            "transpose": [False, True],
            "asynchronous": [False, True] if self._can_copy else [False],
        }

    def buffer_size(self, config: TiledConfig) -> int:
        return config.lhs_size + config.tile[1] * config.tile[2]

    def registers(self, config: TiledConfig) -> int:
        m, n, k = config.tile
        in_flight = 0 if config.asynchronous else (m + n) * k // self.work_group(config)
        return config.rows * config.columns * VECTOR + config.rows * (2 if config.transpose else 4) + 8 + in_flight

    def complaints(self, config: TiledConfig) -> Iterator[str]:
        yield from super().complaints(config)
        m, n, k = config.tile
        if self.work_group(config) < 16 or (m + n) * k > 64 * self.work_group(config):
            yield "each work-item would copy too much"
        if config.transpose or config.buffers < 2 if config.asynchronous else config.buffers > 2:
            yield "asynchronous copies need two buffers or more and cannot transpose; other copies use one or two"

    def work_group(self, config: TiledConfig) -> int:
        return config.group_rows * config.group_columns * config.split

    def packing(self, config: TiledConfig) -> dict[int, Layout]:
        return self.plain_rows(8)

    def candidates(self) -> Iterator[TiledConfig]:
        tiles = [(8, 2, 16, 8), (8, 2, 8, 8), (8, 1, 16, 8), (8, 1, 8, 16), (4, 2, 4, 8), (4, 1, 16, 8), (4, 1, 8, 8)]
        tiles += [(4, 1, 4, 8), (4, 1, 4, 4), (2, 1, 4, 4), (4, 1, 32, 4), (4, 1, 32, 1)]
        for tile, split, depth in itertools.product(tiles, powers(1, 16), (8, 16)):
            if split * depth < 2 * max(8, self.product.k):
                yield TiledConfig(*tile, split, depth, 2, tile[0] == 8)
                if self._can_copy:
                    yield TiledConfig(*tile, split, depth, 3, asynchronous=True)
        fitting = itertools.product(range(3, 9), (1, 2, 3), (4, 8, 16), (4, 8, 16), powers(1, 16), (8, 16))
        for rows, columns, down, across, split, depth in fitting if self._can_copy else ():
            if split * depth < 2 * self.product.k and down * across * split in (128, 256, 512):
                yield TiledConfig(rows, columns, down, across, split, depth, 3, asynchronous=True)

    def step_work(self, config: TiledConfig) -> Work:
        reads = (config.rows / 4 + config.columns) * config.depth * 2
        return Work(
            config.rows * config.columns * VECTOR * config.depth, reads, config.tile[2] * 4, not config.asynchronous
        )

    def _tiles(self, kernel: Kernel, config: TiledConfig, place: Place) -> list[Tile]:
        """Each is copied along the axis on which its operand is contiguous."""

        def rhs_offset(term: Index, column: Index) -> Index:
            return config.lhs_size + term * config.tile[1] + column

        def lhs_access(step: Index, row: Index, term: Index) -> Access:
            row = place.top + row if config.asynchronous else self.last_row_for(place.top + row)
            return self.lhs_access(kernel, place.batch, row, *self.split_k(step * k + term))

        def rhs_access(step: Index, term: Index, column: Index) -> Access:
            return self.rhs_access(place.batch, *self.split_k(step * k + term), place.left + column)

        product, is_packed, (m, n, k) = self.product, packable_weight(self.dispatch) is not None, config.tile
        along_sum = VECTOR if product.channels % VECTOR == 0 else 1
        first, second = self.operand(kernel, 0), self.operand(kernel, 1)
        lhs = Tile(first, m, k, along_sum if self.lhs_is_contiguous else 1, lhs_access, config.lhs_offset)
        rhs = Tile(second, k, n, VECTOR if is_packed or product.n % VECTOR == 0 else 1, rhs_access, rhs_offset)
        rhs_along_sum = self.dispatch.is_contiguous(self.anchor.operands[1], weight_axes(self.anchor)[0][-1])
        return [
            lhs if self.lhs_is_contiguous or product.taps > 1 else lhs.transposed(1),
            rhs.transposed(along_sum) if rhs_along_sum and not is_packed else rhs,
        ]

    def build(self, kernel: Kernel, config: TiledConfig) -> None:
        place, n = self.start(kernel, config), config.tile[1]
        part, item_m, item_n = unflatten(place.item, [config.split, config.group_rows, config.group_columns])
        run = min(config.rows, VECTOR) if config.transpose and config.rows == power_above(config.rows) else 1
        rows = [(row // run * config.group_rows + item_m) * run + row % run for row in range(config.rows)]
        columns = [(j * config.group_columns + item_n) * VECTOR + lane(VECTOR) for j in range(config.columns)]
        shared = place.shared

        def compute(start: Index, totals: list[Val]) -> list[Val]:
            def add_terms(number: Index, sums: list[Val]) -> list[Val]:
                first = part * config.depth + number * VECTOR
                if not config.transpose:
                    along = [shared[start + config.lhs_offset(row, first + lane(VECTOR))] for row in rows]
                for term in range(VECTOR):
                    if config.transpose:
                        at = start + (first + term) * config.lhs_pitch
                        runs = [shared[at + row + lane(run)] for row in rows[::run]]
                        values = [vector[one] for vector in runs for one in range(run)]
                    else:
                        values = [vector[term] for vector in along]
                    weights = [shared[start + config.lhs_size + (first + term) * n + column] for column in columns]
                    pairs = zip(itertools.product(values, weights), sums, strict=True)
                    sums = [self.add_product(value, weight, total) for (value, weight), total in pairs]
                return sums

            return fold(config.depth // VECTOR, totals, add_terms, unroll=min(4, config.depth // VECTOR))

        zeros = [constant(0, self.dtype, VECTOR)] * (config.rows * config.columns)
        spots = list(itertools.product(rows, columns))
        pipeline = self.pipeline(kernel, config, place, self._tiles(kernel, config, place))
        pipeline.start(config.buffers - 1 if config.asynchronous else 0)
        self.preload(kernel, config, place, spots)
        self.finish(kernel, config, place, part, spots, pipeline.finish(zeros, compute, config.depth))
