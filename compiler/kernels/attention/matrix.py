"""Attention on NVIDIA's matrix units, for operands that are stored in f16. Its portable twin is "attention-items".

A warp takes 16 queries. Scores and the softmax are f32; the weights are rounded to f16 for the second product.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from texelc.compiler.builder.control import clamp, holds
from texelc.compiler.builder.index import Index, lane, unflatten, within
from texelc.compiler.builder.rounding import ceil_div, power_above
from texelc.compiler.builder.values import Val, constant, join, larger, select
from texelc.compiler.kernels.attention.common import Attention, exp, merge_peaks
from texelc.compiler.kernels.base import fragments
from texelc.compiler.kernels.base.cooperate import shares
from texelc.compiler.kernels.base.fragments import FRAGMENT, HALVES, WARP, HalfTile
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.dialects.bindings import ir
from texelc.dialects.types import dtype_of

MAX_DEPTH = 128


@dataclass(frozen=True)
class WarpsConfig:
    warps: int = 1
    keys: int = FRAGMENT
    """In one block."""


def _over_row(combine: Callable[[Val, Val], Val], value: Val) -> Val:
    """Combines the values of the four work-items that hold one row of a fragment."""
    return fragments.across_warp(combine, value, 4)


class AttentionInWarps(Attention[WarpsConfig]):
    name = "attention-matrix"
    Config = WarpsConfig

    def applies(self) -> bool:
        if not self.target.has("ptx_mma", "ptx_shuffle") or self.output_layout.is_texture:
            return False
        sources = [self.dispatch.sources(tensor, len(self.shape) - 1) for tensor in list(self.anchor.operands)[:3]]
        in_half = all(dtype_of(self.dispatch.arguments[number]) == "float16" for each in sources for number, _ in each)
        return all(sources) and in_half and all(size % FRAGMENT == 0 and size <= MAX_DEPTH for size in self.sizes[3:])

    def choices(self) -> Mapping[str, Sequence[int]]:
        return {"warps": [1, 2, 4, 8], "keys": [16, 32, 64, 128]}

    def work_group(self, config: WarpsConfig) -> int:
        return config.warps * WARP

    def local_elements(self, config: WarpsConfig) -> int:
        depth, width = self.sizes[3:]
        return (config.warps * FRAGMENT + config.keys) * HalfTile.pitch(depth) + config.keys * HalfTile.pitch(width)

    def registers(self, config: WarpsConfig) -> int:
        depth, width = self.sizes[3:]
        return depth // 4 + (config.keys + width) // 2

    def explicit_lanes(self, config: WarpsConfig) -> int:
        return 1

    def default(self) -> WarpsConfig:
        _, queries, keys, depth, width = self.sizes
        block = min(max(FRAGMENT, power_above(keys)), 64 if depth + width <= 128 else 32)
        return WarpsConfig(min(4, power_above(ceil_div(queries, FRAGMENT))), block)

    def build(self, kernel: Kernel, config: WarpsConfig) -> None:
        heads, queries, keys, depth, width = self.sizes
        span = config.warps * FRAGMENT
        group, item = kernel.launch(heads * ceil_div(queries, span), self.work_group(config))
        head, tile = unflatten(group, [heads, ceil_div(queries, span)])
        warp, member = unflatten(item, [config.warps, WARP])
        own = [tile * span + warp * FRAGMENT + half * 8 + member // 4 for half in range(2)]
        shapes = (span, depth), (config.keys, depth), (config.keys, width)
        query_tile, key_tile, value_tile = (
            HalfTile(kernel.local(rows * HalfTile.pitch(size), "int32"), size) for rows, size in shapes
        )

        def stage(shared: HalfTile, tensor: ir.Value, first: Index, rows: int, columns: int, length: int) -> None:
            def copy(number: Index) -> None:
                row, vector = unflatten(number, [rows, columns // HALVES])
                at = clamp(first + row, 0, length - 1), vector * HALVES + lane(HALVES)
                values = self.read(kernel, tensor, head, *at).spread(HALVES)
                if tensor == self.anchor.value and (inside := within([first + row], [length])):
                    values = select(holds(inside), values, 0)
                shared.array[shared.offset(row, vector * HALVES) + lane(4)] = fragments.to_halves(values)

            shares(rows * columns // HALVES, item, copy)

        stage(query_tile, self.anchor.query, tile * span, span, depth, queries)
        kernel.barrier()
        terms = range(0, depth, FRAGMENT)
        query = [query_tile.load_lhs(member, warp * FRAGMENT, term) for term in terms]
        zero = constant(0, "float32", 4)

        def add_block(number: Index, carried: list[Val]) -> list[Val]:
            peaks, sums, results = carried[:2], carried[2:4], carried[4:]
            first = number * config.keys
            kernel.barrier()
            stage(key_tile, self.anchor.key, first, config.keys, depth, keys)
            stage(value_tile, self.anchor.value, first, config.keys, width, keys)
            kernel.barrier()
            products = []
            for row in range(0, config.keys, FRAGMENT):
                pair = [zero, zero]
                for term, lhs in zip(terms, query, strict=True):
                    rhs = key_tile.load_rhs(member, row, term)
                    pair = [fragments.multiply(lhs, *operands) for operands in zip(rhs, pair, strict=True)]
                products += pair
            weights, fades = [], []
            for half in range(2):
                places = [(at, side) for at in range(len(products)) for side in range(2)]
                at_query = clamp(own[half], 0, queries - 1)
                scores = [
                    self.score(
                        kernel, products[at][2 * half + side], head, at_query, first + at * 8 + member % 4 * 2 + side
                    )
                    for at, side in places
                ]
                peak = _over_row(larger, functools.reduce(larger, scores, peaks[half]))
                fades.append(exp(peaks[half] - peak))
                weights.append([exp(score - peak) for score in scores])
                peaks[half], sums[half] = peak, sum(weights[half], sums[half] * fades[half])
            results = [result * join([fades[0], fades[0], fades[1], fades[1]]) for result in results]
            for row in range(0, config.keys, FRAGMENT):
                at = row // 4
                lhs = fragments.to_halves(
                    join([weights[h][at + j + s] for j in (0, 2) for h in (0, 1) for s in (0, 1)])
                )
                columns = range(0, width, FRAGMENT)
                rhs = [f for c in columns for f in value_tile.load_rhs_by_terms(member, c, row)]
                results = [fragments.multiply(lhs, *operands) for operands in zip(rhs, results, strict=True)]
            return [*peaks, *sums, *results]

        def merge(state: list[Val], other: list[Val]) -> list[Val]:
            peaks, *fades = zip(*map(merge_peaks, state[:2], other[:2]), strict=True)
            own, theirs = ([top, low, *[join([top, top, low, low])] * (width // 8)] for top, low in fades)
            return [*peaks, *(a * x + b * y for a, x, b, y in zip(state[2:], own, other[2:], theirs, strict=True))]

        initial = [*[self.lowest()] * 2, *[constant(0, "float32")] * 2, *[zero] * (width // 8)]
        blocks = ceil_div(keys, config.keys)
        carried = self.summation(4).merged(blocks, initial, add_block, merge, 1, config.keys // 4)
        for half, row in enumerate(own):
            scale = 1 / _over_row(operator.add, carried[2 + half])
            for at, result in enumerate(carried[4:]):
                self.store(kernel, head, row, at * 8 + member % 4 * 2 + lane(2), result.part(2 * half, 2) * scale)
