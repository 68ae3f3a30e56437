"""Attention for GPUs."""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from texelc.compiler.builder.control import branch, clamp
from texelc.compiler.builder.index import Index, lane, unflatten, within
from texelc.compiler.builder.rounding import ceil_div, power_above, powers
from texelc.compiler.builder.values import Val, across_lanes, constant, larger, multiply_add
from texelc.compiler.kernels.attention.common import Attention, exp, merge_states
from texelc.compiler.kernels.base.cooperate import all_reduce, all_reduce_elements, sum_slices
from texelc.compiler.kernels.base.kernel import Kernel

VECTOR = 4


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


class AttentionInItems(Attention[ItemsConfig]):
    """A work-item keeps whole queries and results in registers, and its neighbours read the same keys."""

    name = "attention-items"
    Config = ItemsConfig

    def applies(self) -> bool:
        return not self.on_cpu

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

    def registers(self, config: ItemsConfig) -> int:
        return config.queries * (sum(self.sizes[3:]) + 2 * config.keys)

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

        def add_value(weight: Val, row: Index, result: list[Val]) -> list[Val]:
            values = (self.read(kernel, self.anchor.value, head, row, column) for column in columns)
            return [multiply_add(weight, value, piece) for value, piece in zip(values, result, strict=True)]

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
                    peak = larger(peak, scores[-1])
                fade = exp(old_peak - peak)
                total, result = total * fade, [piece * fade for piece in result]
                for score, key, row in zip(scores, block, rows, strict=True):
                    weight = exp(score - peak)
                    total += weight
                    result = branch(within([key], [keys]), result, partial(add_value, weight, row, result))
                updated += [peak, total, *result]
            return updated

        initial = [self.lowest(), constant(0, self.dtype), *[zero] * len(columns)] * config.queries
        blocks = ceil_div(keys, config.keys * config.split)
        carried = self.summation(config.split).merged(
            blocks, initial, add_block, partial(merge_states, per_query), 1, config.keys
        )
        partials = []
        for at, row in enumerate(slots):
            peak, total, *result = carried[at * per_query : (at + 1) * per_query]
            fade = exp(peak - all_reduce(kernel, peak, larger, slot, part, config.split))
            scale = fade / all_reduce(kernel, total * fade, operator.add, slot, part, config.split)
            partials += [
                (row, column, self.normalised(piece, scale)) for column, piece in zip(columns, result, strict=True)
            ]

        def finish(row: Index, column: Index, value: Val) -> None:
            self.store(kernel, head, tile * span + row, column, value)

        if config.split == 1:
            for partial_result in partials:
                finish(*partial_result)
        else:
            shape = span, len(columns) * VECTOR
            shared = kernel.local(config.split * math.prod(shape), self.dtype)
            sum_slices(kernel, shared, partials, shape, part, item, finish)
