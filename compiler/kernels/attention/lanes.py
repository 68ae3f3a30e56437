"""Attention for CPUs."""

import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from texelc.compiler.builder.control import branch, clamp, fold, narrow, repeat
from texelc.compiler.builder.index import Index, lane, unflatten
from texelc.compiler.builder.rounding import ceil_div, power_above, powers
from texelc.compiler.builder.summation import Summation
from texelc.compiler.builder.values import Val, apply, constant, multiply_add, select
from texelc.compiler.kernels.attention.common import Attention, exp
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.runtime.sizes.dim import is_open, upper


@dataclass(frozen=True)
class LanesConfig:
    vector: int = 1
    vectors: int = 1
    """Vectors of queries for each work-item."""
    tile: int = 1
    """Keys, and then columns of the result, in one register tile."""
    tiles: int = 1
    """Tiles of keys in one block."""


def _add_exactly(total: Val, term: Val) -> tuple[Val, Val]:
    """Returns the sum, and what rounding took from `term` (Kahan's method). An infinite sum has lost nothing."""
    result = total + term
    return result, select(apply("math.absf", result) < math.inf, term - (result - total), 0)


class AttentionInLanes(Attention[LanesConfig]):
    """Each lane is a query, so the softmax needs nothing across lanes, and keys and values are scalars."""

    name = "attention-lanes"
    Config = LanesConfig

    def applies(self) -> bool:
        return self.on_cpu

    def choices(self) -> Mapping[str, Sequence[int]]:
        return {"vector": powers(1, 16), "vectors": [1, 2, 3, 4], "tile": [1, 2, 4, 8], "tiles": powers(1, 32)}

    def work_group(self, config: LanesConfig) -> int:
        return 1

    def default(self) -> LanesConfig:
        _, queries, keys, _, _ = self.sizes
        vector, tile = min(self.widest, power_above(queries)), 8 if self.widest == 16 else 4
        return LanesConfig(vector, 2 if queries > vector else 1, tile, min(16, power_above(ceil_div(keys, tile))))

    def build(self, kernel: Kernel, config: LanesConfig) -> None:
        heads, queries, keys, depth, width = self.sizes
        span, tile = config.vector * config.vectors, config.tile
        tiles = ceil_div(ceil_div(upper(keys), tile), ceil_div(upper(keys), tile * config.tiles))
        block, columns = (
            tile * tiles,
            ceil_div(width, max(tile, self.vector_for(width))) * max(tile, self.vector_for(width)),
        )
        slots = [lane(config.vector) + start for start in range(0, span, config.vector)]
        query_t, scores, result_t = (kernel.private(rows * span, self.dtype) for rows in (depth, block, columns))
        zero = constant(0, self.dtype, config.vector)
        # The results lie in memory, where blocks of blocks cannot be merged. So over many keys, each block is summed
        # apart, and what is lost as it joins the total is carried into the next.
        lost_t = kernel.private(columns * span, self.dtype) if self.summation().is_blocked else None
        group, _ = kernel.launch(heads * ceil_div(queries, span), 1)
        head, first_query = unflatten(group, [heads, ceil_div(queries, span)])
        first_query *= span

        def transpose_query(slot: Index) -> None:
            query = clamp(first_query + slot, 0, queries - 1)
            repeat(
                depth,
                lambda d: query_t.__setitem__(d * span + slot, self.read(kernel, self.anchor.query, head, query, d)),
            )

        def outer_products(scalars: list[Val], vectors: list[Val], totals: list[Val]) -> list[Val]:
            pairs = ((scalar, vector) for scalar in scalars for vector in vectors)
            return [multiply_add(*pair, total) for pair, total in zip(pairs, totals, strict=True)]

        blocks = self.blocks(kernel, head, first_query, span, block)

        def add_block(turn: Index, carried: list[Val]) -> list[Val]:
            number = narrow(blocks.first + turn, 0, ceil_div(keys, block) - 1)
            old_peaks, old_sums = carried[: len(slots)], carried[len(slots) : 2 * len(slots)]

            present = clamp(keys - number * block, 1, block)
            filled = (present + (tile - 1)) // tile if is_open(keys) else tiles

            def score_tile(index: Index, peaks: list[Val]) -> list[Val]:
                rows = [index * tile + row for row in range(tile)]
                tile_keys = [clamp(number * block + row, 0, keys - 1) for row in rows]

                def add_depth(d: Index, totals: list[Val]) -> list[Val]:
                    scalars = [self.read(kernel, self.anchor.key, head, key, d) for key in tile_keys]
                    return outer_products(scalars, [query_t[d * span + slot] for slot in slots], totals)

                over_depth = Summation.of_products(depth, self.dtype)
                products = over_depth.fold(depth, [zero] * (tile * len(slots)), add_depth, unroll=1)

                def keep(has_bias: bool) -> list[Val]:
                    new = list(peaks)
                    for product, (row, (at, slot)) in zip(
                        products, itertools.product(rows, enumerate(slots)), strict=True
                    ):
                        score = self.score(kernel, product, head, first_query + slot, number * block + row, has_bias)
                        scores[row * span + slot] = score
                        new[at] = select(score > new[at], score, new[at])
                    return new

                return branch(
                    blocks.has_bias(number * block + rows[0], tile), peaks, lambda: keep(True), lambda: keep(False)
                )

            peaks = fold(filled, old_peaks, score_tile, unroll=1)
            fades = [exp(old - new) for old, new in zip(old_peaks, peaks, strict=True)]

            def exponentiate(row: Index, sums: list[Val]) -> list[Val]:
                weights = [exp(scores[row * span + slot] - peak) for slot, peak in zip(slots, peaks, strict=True)]
                for slot, weight in zip(slots, weights, strict=True):
                    scores[row * span + slot] = weight
                return list(map(operator.add, sums, weights))

            sums = list(map(operator.mul, old_sums, fades))
            if lost_t is None:
                sums = fold(filled * tile, sums, exponentiate, unroll=1)
            else:
                parts = fold(
                    filled * tile, list(map(operator.mul, carried[2 * len(slots) :], fades)), exponentiate, unroll=1
                )
                sums = [each for both in zip(*map(_add_exactly, sums, parts), strict=True) for each in both]

            def weigh_values(index: Index) -> None:
                own = [index * tile + column for column in range(tile)]
                places = [
                    (column * span + slot, fade) for column in own for slot, fade in zip(slots, fades, strict=True)
                ]

                def add_key(row: Index, totals: list[Val]) -> list[Val]:
                    key = clamp(number * block + row, 0, keys - 1)
                    scalars = [self.read(kernel, self.anchor.value, head, key, column) for column in own]
                    return outer_products(scalars, [scores[row * span + slot] for slot in slots], totals)

                totals = fold(present, [(lost_t or result_t)[place] * fade for place, fade in places], add_key, 1)
                for (place, fade), total in zip(places, totals, strict=True):
                    if lost_t is None:
                        result_t[place] = total
                    else:
                        result_t[place], lost_t[place] = _add_exactly(result_t[place] * fade, total)

            repeat(columns // tile, weigh_values, unroll=1)
            return [*peaks, *sums]

        repeat(span, transpose_query, unroll=1)
        initial = [self.lowest(config.vector)] * len(slots)
        for array in filter(None, (result_t, lost_t)):
            repeat(columns * config.vectors, lambda at: array.__setitem__(at * config.vector + slots[0], zero))
            initial += [zero] * len(slots)
        sums = fold(blocks.count, initial, add_block, unroll=1)[len(slots) : 2 * len(slots)]
        for slot, total in zip(slots, sums, strict=True):
            scores[slot] = 1 / total
        lanes = self.vector_for(width)

        def store_query(slot: Index) -> None:
            def store_vector(index: Index) -> None:
                column = index * lanes + lane(lanes)
                result = self.normalised(result_t[column * span + slot], scores[slot])
                self.store(kernel, head, first_query + slot, column, result)

            repeat(ceil_div(width, lanes), store_vector, unroll=1)

        repeat(span, store_query, unroll=1)
