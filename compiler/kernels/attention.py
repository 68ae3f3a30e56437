"""Attention in one kernel, with a running softmax over blocks of keys, so that the scores are never stored."""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from texelc.compiler.builder.control import clamp, fold, holds, repeat
from texelc.compiler.builder.index import Index, lane, unflatten, within
from texelc.compiler.builder.values import Val, across_lanes, apply, constant, multiply_add, select
from texelc.compiler.kernels.contraction import broadcast
from texelc.compiler.kernels.cooperate import all_reduce, all_reduce_elements, sum_slices
from texelc.compiler.kernels.kernel import Kernel
from texelc.compiler.kernels.schedule import C, Schedule, ceil_div, power_above, powers
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.types import shape_of

VECTOR = 4

_larger = partial(apply, "arith.maxnumf")  # a NaN that this skips reaches the result through the sum
_exp = partial(apply, "math.exp")


class _Attention(Schedule[C]):
    def applies(self) -> bool:
        return self.dispatch.kind == "attention"

    @property
    def sizes(self) -> tuple[int, ...]:
        """Heads, queries, keys, the depth of a key and the depth of a value."""
        return math.prod(self.shape[:-2]), self.shape[-2], *shape_of(self.anchor.key)[-2:], self.shape[-1]

    @property
    def flops(self) -> int:
        heads, queries, keys, depth, width = self.sizes
        return 2 * heads * queries * keys * (depth + width)

    def lowest(self, lanes: int = 1) -> Val:
        """The running maximum starts finite, so that a block of scores that are all -inf adds nothing."""
        return constant(float(np.finfo(self.dtype).min), self.dtype, lanes)

    def read(self, kernel: Kernel, tensor: ir.Value, head: Index, row: Index, column: Index) -> Val:
        """Zero past the last column."""
        view = kernel.view(tensor)
        coords = [*broadcast([*unflatten(head, self.shape[:-2]), row], view.shape[:-1]), column]
        return view.masked(coords, within([column], view.shape[-1:]))

    def score(self, kernel: Kernel, product: Val, head: Index, query: Index, key: Index) -> Val:
        """Scaled and biased, and -inf past the last key."""
        keys, score = self.sizes[2], product * get(self.anchor, "scale")
        if self.anchor.bias is not None:
            bias = kernel.view(self.anchor.bias)
            score += bias.load(
                broadcast([*unflatten(head, self.shape[:-2]), query, clamp(key, 0, keys - 1)], bias.shape)
            )
        return select(holds(inside), score, -math.inf) if (inside := within([key], [keys])) else score

    def store(self, kernel: Kernel, head: Index, query: Index, column: Index, value: Val) -> None:
        kernel.store([*unflatten(head, self.shape[:-2]), query, column], value)


@dataclass(frozen=True)
class LanesConfig:
    vector: int = 1
    vectors: int = 1
    """Vectors of queries for each work-item."""
    tile: int = 1
    """Keys, and then columns of the result, in one register tile."""
    tiles: int = 1
    """Tiles of keys in one block."""


class AttentionInLanes(_Attention[LanesConfig]):
    """For CPUs. Each lane is a query, so the softmax needs nothing across lanes, and keys and values are scalars."""

    name = "attention-lanes"
    Config = LanesConfig

    def applies(self) -> bool:
        return super().applies() and self.on_cpu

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
        tiles = ceil_div(ceil_div(keys, tile), ceil_div(keys, tile * config.tiles))
        block, columns = (
            tile * tiles,
            ceil_div(width, max(tile, self.vector_for(width))) * max(tile, self.vector_for(width)),
        )
        slots = [lane(config.vector) + start for start in range(0, span, config.vector)]
        query_t, scores, result_t = (kernel.private(rows * span, self.dtype) for rows in (depth, block, columns))
        zero = constant(0, self.dtype, config.vector)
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

        def add_block(number: Index, carried: list[Val]) -> list[Val]:
            old_peaks, old_sums = carried[: len(slots)], carried[len(slots) :]

            def score_tile(index: Index, peaks: list[Val]) -> list[Val]:
                rows = [index * tile + row for row in range(tile)]
                tile_keys = [clamp(number * block + row, 0, keys - 1) for row in rows]

                def add_depth(d: Index, totals: list[Val]) -> list[Val]:
                    scalars = [self.read(kernel, self.anchor.key, head, key, d) for key in tile_keys]
                    return outer_products(scalars, [query_t[d * span + slot] for slot in slots], totals)

                products = iter(fold(depth, [zero] * (tile * len(slots)), add_depth, unroll=1))
                peaks = list(peaks)
                for row in rows:
                    for at, slot in enumerate(slots):
                        score = self.score(kernel, next(products), head, first_query + slot, number * block + row)
                        scores[row * span + slot] = score
                        peaks[at] = select(score > peaks[at], score, peaks[at])
                return peaks

            peaks = fold(tiles, old_peaks, score_tile, unroll=1)
            fades = [_exp(old - new) for old, new in zip(old_peaks, peaks, strict=True)]

            def exponentiate(row: Index, sums: list[Val]) -> list[Val]:
                weights = [_exp(scores[row * span + slot] - peak) for slot, peak in zip(slots, peaks, strict=True)]
                for slot, weight in zip(slots, weights, strict=True):
                    scores[row * span + slot] = weight
                return list(map(operator.add, sums, weights))

            sums = fold(block, list(map(operator.mul, old_sums, fades)), exponentiate, unroll=1)

            def weigh_values(index: Index) -> None:
                own = [index * tile + column for column in range(tile)]
                places = [
                    (column * span + slot, fade) for column in own for slot, fade in zip(slots, fades, strict=True)
                ]

                def add_key(row: Index, totals: list[Val]) -> list[Val]:
                    key = clamp(number * block + row, 0, keys - 1)
                    scalars = [self.read(kernel, self.anchor.value, head, key, column) for column in own]
                    return outer_products(scalars, [scores[row * span + slot] for slot in slots], totals)

                totals = fold(block, [result_t[place] * fade for place, fade in places], add_key, unroll=1)
                for (place, _), total in zip(places, totals, strict=True):
                    result_t[place] = total

            repeat(columns // tile, weigh_values, unroll=1)
            return [*peaks, *sums]

        repeat(span, transpose_query, unroll=1)
        repeat(columns * config.vectors, lambda at: result_t.__setitem__(at * config.vector + slots[0], zero))
        initial = [*[self.lowest(config.vector)] * len(slots), *[zero] * len(slots)]
        sums = fold(ceil_div(keys, block), initial, add_block, unroll=1)[len(slots) :]
        for slot, total in zip(slots, sums, strict=True):
            scores[slot] = 1 / total
        lanes = self.vector_for(width)

        def store_query(slot: Index) -> None:
            def store_vector(index: Index) -> None:
                column = index * lanes + lane(lanes)
                self.store(kernel, head, first_query + slot, column, result_t[column * span + slot] * scores[slot])

            repeat(ceil_div(width, lanes), store_vector, unroll=1)

        repeat(span, store_query, unroll=1)


@dataclass(frozen=True)
class ItemsConfig:
    queries: int = 1
    """For each work-item."""
    keys: int = 1
    """In one block."""
    items: int = 1
    """Work-items with different queries in a work-group."""
    split: int = 1
    """Work-items that share the keys of a query."""


class AttentionInItems(_Attention[ItemsConfig]):
    """For GPUs. A work-item keeps whole queries and results in registers, and its neighbours read the same keys."""

    name = "attention-items"
    Config = ItemsConfig

    def applies(self) -> bool:
        return super().applies() and not self.on_cpu

    def choices(self) -> Mapping[str, Sequence[int]]:
        splits = powers(1, 32) if self.target.kind == "desktop" else [1]
        return {"queries": [1, 2], "keys": [1, 2, 4, 8], "items": powers(1, 128), "split": splits}

    def complaints(self, config: ItemsConfig) -> Iterator[str]:
        yield from super().complaints(config)
        if config.queries > 1 and sum(self.sizes[3:]) > 80:
            yield "two queries need too many registers"

    def work_group(self, config: ItemsConfig) -> int:
        return config.items * config.split

    def local_elements(self, config: ItemsConfig) -> int:
        results = self.work_group(config) * ceil_div(self.sizes[4], VECTOR) * VECTOR if config.split > 1 else 0
        return config.queries * (results + 2 * all_reduce_elements(config.items, config.split, 1))

    def explicit_lanes(self, config: ItemsConfig) -> int:
        return 1

    def default(self) -> ItemsConfig:
        heads, queries, keys, depth, width = self.sizes
        is_small = depth + width <= 80 and self.target.kind == "desktop"
        own, block = (2, 8) if is_small else (1, 4 if self.target.kind == "desktop" else 2)
        wanted = max(4 * is_small, self.target.compute_units * 128 // (heads * queries))
        split = min(power_above(wanted), power_above(ceil_div(keys, 8)), self.choices()["split"][-1])
        items = min(power_above(ceil_div(queries, own)), 8 if split > 2 else 64 // split)
        smaller = (ItemsConfig(own, block, max(1, items >> shift), max(1, split >> shift)) for shift in range(8))
        return next(filter(self.is_valid, smaller))

    def build(self, kernel: Kernel, config: ItemsConfig) -> None:
        heads, queries, keys, depth, width = self.sizes
        span = config.items * config.queries
        group, item = kernel.launch(heads * ceil_div(queries, span), self.work_group(config))
        head, tile = unflatten(group, [heads, ceil_div(queries, span)])
        part, slot = unflatten(item, [config.split, config.items])
        slots = [slot + start for start in range(0, span, config.items)]
        own = [clamp(tile * span + at, 0, queries - 1) for at in slots]
        depths, columns = ([lane(VECTOR) + start for start in range(0, size, VECTOR)] for size in (depth, width))
        vectors = [[self.read(kernel, self.anchor.query, head, query, d) for d in depths] for query in own]
        zero, per_query = constant(0, self.dtype, VECTOR), 2 + len(columns)

        def add_block(number: Index, carried: list[Val]) -> list[Val]:
            block = [(number * config.split + part) * config.keys + offset for offset in range(config.keys)]
            rows = [clamp(key, 0, keys - 1) for key in block]
            updated = []
            for at, (query, vector) in enumerate(zip(own, vectors, strict=True)):
                old_peak, total, *result = carried[at * per_query : (at + 1) * per_query]
                peak, scores = old_peak, []
                for key, row in zip(block, rows, strict=True):
                    dot = zero
                    for d, piece in zip(depths, vector, strict=True):
                        dot = multiply_add(piece, self.read(kernel, self.anchor.key, head, row, d), dot)
                    scores.append(self.score(kernel, across_lanes(operator.add, dot), head, query, key))
                    peak = _larger(peak, scores[-1])
                fade = _exp(old_peak - peak)
                total, result = total * fade, [piece * fade for piece in result]
                for score, row in zip(scores, rows, strict=True):
                    weight = _exp(score - peak)
                    values = (self.read(kernel, self.anchor.value, head, row, column) for column in columns)
                    total += weight
                    result = [multiply_add(weight, value, piece) for value, piece in zip(values, result, strict=True)]
                updated += [peak, total, *result]
            return updated

        initial = [self.lowest(), constant(0, self.dtype), *[zero] * len(columns)] * config.queries
        carried = fold(ceil_div(keys, config.keys * config.split), initial, add_block, unroll=1)
        partials = []
        for at, row in enumerate(slots):
            peak, total, *result = carried[at * per_query : (at + 1) * per_query]
            fade = _exp(peak - all_reduce(kernel, peak, _larger, slot, part, config.split))
            scale = fade / all_reduce(kernel, total * fade, operator.add, slot, part, config.split)
            partials += [(row, column, piece * scale) for column, piece in zip(columns, result, strict=True)]

        def finish(row: Index, column: Index, value: Val) -> None:
            self.store(kernel, head, tile * span + row, column, value)

        if config.split == 1:
            for partial_result in partials:
                finish(*partial_result)
        else:
            shape = span, len(columns) * VECTOR
            shared = kernel.local(config.split * math.prod(shape), self.dtype)
            sum_slices(kernel, shared, partials, shape, part, item, finish)
