"""Attention on NVIDIA's matrix units, for operands that are stored in f16. Its portable twin is "attention-tiled".

A warp takes 16 or 32 queries. Scores and the softmax are f32; the weights are rounded to f16 for the second product.
With too few queries to fill the device, several warps share the keys of a query.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from texelc.compiler.builder.control import branch, clamp, holds
from texelc.compiler.builder.index import Index, as_index, lane, unflatten, within
from texelc.compiler.builder.rounding import aligned, ceil_div
from texelc.compiler.builder.values import Val, constant, join, larger, select
from texelc.compiler.kernels.attention.common import Attention, exp, merge_peaks
from texelc.compiler.kernels.attention.products import ByWarpgroups, ByWarps
from texelc.compiler.kernels.base import fragments
from texelc.compiler.kernels.base.cooperate import shares
from texelc.compiler.kernels.base.fragments import FRAGMENT, HALVES, WARP, HalfTile
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.base.occupancy import Needs, Pace, registers_within
from texelc.compiler.kernels.base.schedule import LATENCY_NS
from texelc.compiler.kernels.base.warpgroups import SwizzledTile
from texelc.compiler.kernels.contraction.prefetching import Pipeline
from texelc.compiler.kernels.views.arrays import Array
from texelc.dialects.attributes import get
from texelc.runtime.sizes.dim import upper

MAX_DEPTH = 192


@dataclass(frozen=True)
class WarpsConfig:
    warps: int = 1
    """So many warps have different queries."""
    keys: int = FRAGMENT
    """A warp takes so many keys at once."""
    rows: int = 1
    """A warp has so many times 16 queries."""
    split: int = 1
    """So many warps share the keys of a query."""
    buffers: int = 2
    warpgroups: bool = False
    """The products go through `wgmma`."""

    @property
    def span(self) -> int:
        return self.warps * self.rows * FRAGMENT

    @property
    def block(self) -> int:
        return self.keys * self.split


def _over_row(combine: Callable[[Val, Val], Val], value: Val) -> Val:
    """Combines the values of the four work-items that hold one row of a fragment."""
    return fragments.across_warp(combine, value, 4)


def _by_rows(top: Val, bottom: Val) -> Val:
    return join([top, top, bottom, bottom])


class AttentionInWarps(Attention[WarpsConfig]):
    name = "attention-matrix"
    Config = WarpsConfig

    def applies(self) -> bool:
        return self.target.has("ptx_mma", "ptx_shuffle", "ptx_async_copy") and self.obstacle() is None

    def excuse(self) -> str | None:
        is_narrow = any(map(self.dispatch.is_in_halves, list(self.anchor.operands)[:3]))
        return self.obstacle() if self.target.has("ptx_mma") and is_narrow else None

    def obstacle(self) -> str | None:
        if self.output_layout.is_texture:
            return "its result is a texture"
        if not all(map(self.dispatch.is_in_halves, list(self.anchor.operands)[:3])):
            return "an operand is not stored in fp16"
        return f"its heads are deeper than {MAX_DEPTH}" if max(self.sizes[3:]) > MAX_DEPTH else None

    @property
    def _depths(self) -> tuple[int, int]:
        """These are the depths of a key and of a value, in whole fragments."""
        return aligned(self.sizes[3], FRAGMENT), aligned(self.sizes[4], FRAGMENT)

    def choices(self) -> Mapping[str, Sequence[int]]:
        has_panels = self.target.has("ptx_wgmma") and all(size in (32, 64, 128, 192) for size in self._depths)
        return {
            "warps": [1, 2, 3, 4, 5, 6, 7, 8, 12],
            "keys": [16, 32, 48, 64, 80, 96, 112, 128],
            "rows": [1, 2],
            "split": [1, 2, 3, 4, 8],
            "buffers": [2, 3, 4],
            "warpgroups": [False, True] if has_panels else [False],
        }

    def complaints(self, config: WarpsConfig) -> Iterator[str]:
        yield from super().complaints(config)
        if config.warpgroups and config.warps % 4:
            yield "a warpgroup is four warps"
        if self.registers(config) > 200 or not self._needs(config).resident(self.target.unit):
            yield "it needs too many registers"

    def work_group(self, config: WarpsConfig) -> int:
        return config.warps * config.split * WARP

    @property
    def local_limit(self) -> int:
        return self.target.largest_local_memory

    def _steps(self, config: WarpsConfig) -> int:
        return ceil_div(self.sizes[2], config.block)

    def _tile_sizes(self, config: WarpsConfig) -> list[int]:
        return [config.block * (size // 2 if config.warpgroups else HalfTile.pitch(size)) for size in self._depths]

    def local_elements(self, config: WarpsConfig) -> int:
        streamed = min(config.buffers, upper(self._steps(config))) * sum(self._tile_sizes(config))
        return max(streamed, config.split * config.span * (self._depths[1] + HALVES))

    def registers(self, config: WarpsConfig) -> int:
        depth, width = self._depths
        return config.rows * (depth // 4 + (config.keys + width) // 2 + 4) + 8

    def _needs(self, config: WarpsConfig) -> Needs:
        return Needs(self.work_group(config), self.registers(config), 4 * self.local_elements(config))

    def _groups(self, config: WarpsConfig) -> int:
        """Returns the work-groups of the busiest unit."""
        return ceil_div(self.sizes[0] * ceil_div(self.sizes[1], config.span), self.target.compute_units)

    def _resident(self, config: WarpsConfig) -> int:
        return max(1, min(self._groups(config), self._needs(config).resident(self.target.unit)))

    def max_registers(self, config: WarpsConfig) -> int:
        return registers_within(self.target.unit, self.work_group(config), self._resident(config))

    def explicit_lanes(self, config: WarpsConfig) -> int:
        return 1

    def pace(self, config: WarpsConfig, groups: int) -> Pace:
        warps, terms = config.warps * config.split, sum(self._depths)
        per_key = config.rows * (3.2 + terms * (0.018 if config.warpgroups else 0.03))
        step = config.keys * (per_key + (0 if config.warpgroups else 0.02 * terms)) + config.rows * 40
        copies = 0.03 * config.block * terms
        steps, ends = self._steps(config), 0.05 * config.span * config.split * terms
        busy = steps * (step * warps / 4 + copies) + ends
        return Pace(busy, steps * (step * ceil_div(warps, 4) + 200 / (config.buffers - 1)) + ends + LATENCY_NS)

    def _estimate(self, config: WarpsConfig) -> float:
        return self._groups(config) / self._resident(config) * self.pace(config, 0).of(self._resident(config))

    def promising(self) -> Sequence[WarpsConfig]:
        choices: dict[str, Sequence[Any]] = {**self.choices(), "buffers": [2, 3]}
        configs = itertools.starmap(WarpsConfig, itertools.product(*choices.values()))
        useful = (each for each in configs if each.block < self.sizes[2] + FRAGMENT * each.split)
        return list(itertools.islice(filter(self.is_valid, sorted(useful, key=self._estimate)), 16))

    def default(self) -> WarpsConfig:
        return self.promising()[0]

    def _biases(self, kernel: Kernel, head: Index, rows: list[Index], first: Index, count: int) -> list[Val]:
        """Returns a fragment of the bias for each eight keys, where the work-item's own begin at `first`."""
        keys = self.sizes[2]

        def pair(row: Index, key: Index) -> Val:
            if keys % 2:
                return join([self.bias(kernel, head, row, clamp(key + one, 0, keys - 1)) for one in range(2)])
            return self.bias(kernel, head, row, clamp(key // 2, 0, keys // 2 - 1) * 2 + lane(2)).spread(2)

        return [join([pair(row, first + at) for row in rows]) for at in range(0, count, 8)]

    def build(self, kernel: Kernel, config: WarpsConfig) -> None:
        (heads, queries, keys, _, _), (depth, width) = self.sizes, self._depths
        group, item = kernel.launch(heads * ceil_div(queries, config.span), self.work_group(config))
        head, tile = unflatten(group, [heads, ceil_div(queries, config.span)])
        part, warp, member = unflatten(item, [config.split, config.warps, WARP])
        tops = [(warp * config.rows + row) * FRAGMENT + member // 4 for row in range(config.rows)]
        own = [[clamp(tile * config.span + top + half, 0, queries - 1) for half in (0, 8)] for top in tops]
        shared, sizes = self.local(kernel, config, config.warpgroups), self._tile_sizes(config)
        tiles = [
            SwizzledTile(shared, size, start, config.block) if config.warpgroups else HalfTile(shared, size, start)
            for size, start in zip(self._depths, map(as_index, (0, sizes[0])), strict=True)
        ]
        streamed = [
            self.streamed(kernel, tensor, head, config.block, each.columns, HALVES, each.offset)
            for tensor, each in zip((self.anchor.key, self.anchor.value), tiles, strict=True)
        ]
        pipeline = Pipeline(kernel, item, streamed, shared, config.buffers, sum(sizes), self._steps(config))
        pipeline.start(config.buffers - 1)

        def query_fragment(rows: list[Index], term: int) -> Val:
            places = itertools.product((member % 4 * 2 + term + side + lane(2) for side in (0, 8)), rows)
            pairs = [self.read(kernel, self.anchor.query, head, row, at).spread(2) for at, row in places]
            return fragments.to_halves(join(pairs))

        query = [[query_fragment(rows, term) for term in range(0, depth, FRAGMENT)] for rows in own]
        products = (ByWarpgroups if config.warpgroups else ByWarps)(kernel, member, part * config.keys, config.keys)
        # Without a bias, a positive scale can wait until the exponent.
        scale = get(self.anchor, "scale")
        unit = scale if self.anchor.bias is None and scale > 0 else 1

        def softmax(scores: list[Val], first: Index, state: list[Val]) -> tuple[list[Val], list[Val]]:
            """Returns the weights as fragments, and the peaks, sums and results of 16 queries, faded to match."""

            def without_excess() -> list[Val]:
                places = (first + member % 4 * 2 + at * 8 + lane(4) % 2 for at in range(len(scores)))
                tests = (within([key], [keys]) for key in places)
                return [select(holds(t), s, -math.inf) if t else s for t, s in zip(tests, scores, strict=True)]

            kept = branch(within([first + config.keys - 1], [keys]), scores, lambda: scores, without_excess)
            peaks, sums, fades = [], [], []
            for half in range(2):
                row = (score[2 * half + side] for score in kept for side in range(2))
                peaks.append(_over_row(larger, functools.reduce(larger, row, state[half])))
                fades.append(fragments.quick_exp(state[half] - peaks[half], unit))
            weights = [fragments.quick_exp(score - _by_rows(*peaks), unit) for score in kept]
            for half in range(2):
                total = functools.reduce(operator.add, (weight.part(2 * half, 2) for weight in weights))
                sums.append(state[2 + half] * fades[half] + (total[0] + total[1]))
            packed = [fragments.to_halves(join(weights[at : at + 2])) for at in range(0, len(weights), 2)]
            return packed, [*peaks, *sums, *(result * _by_rows(*fades) for result in state[4:])]

        per_row = 4 + width // 8

        def add_block(step: Index, start: Index, carried: list[Val]) -> list[Val]:
            key_tile, value_tile = (replace(each, start=each.start + start) for each in tiles)
            first = step * config.block + part * config.keys
            if self.anchor.bias is None:
                scores = products.scores(query, key_tile)
                scores = scores if unit == scale else [[score * scale for score in row] for row in scores]
            else:
                biases = [self._biases(kernel, head, rows, first + member % 4 * 2, config.keys) for rows in own]
                both = zip(products.scores(query, key_tile), biases, strict=True)
                scores = [[self.biased(score * scale, bias) for score, bias in zip(*row, strict=True)] for row in both]
            updates = [softmax(row, first, carried[at * per_row :][:per_row]) for at, row in enumerate(scores)]
            results = products.weigh([w for w, _ in updates], value_tile, [state[4:] for _, state in updates])
            return [each for (_, state), result in zip(updates, results, strict=True) for each in (*state[:4], *result)]

        def merge(state: list[Val], other: list[Val]) -> list[Val]:
            merged: list[Val] = []
            for at in range(0, len(state), per_row):
                mine, theirs = state[at : at + per_row], other[at : at + per_row]
                peaks, *fades = zip(*(merge_peaks(mine[half], theirs[half], unit) for half in range(2)), strict=True)
                x, y = ([*pair, *[_by_rows(*pair)] * (width // 8)] for pair in fades)
                merged += [*peaks, *(a * b + c * d for a, b, c, d in zip(mine[2:], x, theirs[2:], y, strict=True))]
            return merged

        initial = [*[self.lowest()] * 2, *[constant(0, "float32")] * 2, *[constant(0, "float32", 4)] * (width // 8)]
        summation = self.summation(4 * config.split)
        carried = pipeline.run(
            lambda steps, turn: summation.merged(steps, initial * config.rows, turn, merge, 1, config.keys // 4),
            add_block,
            for_warpgroups=config.warpgroups,
        )
        kernel.barrier()
        for at, top in enumerate(tops):
            state = carried[at * per_row : (at + 1) * per_row]
            for half in range(2):
                row = (part * config.span + top + half * 8) * (width + HALVES) + member % 4 * 2 + lane(2)
                values = [result.part(2 * half, 2) for result in state[4:]]
                values.append(join([state[half], _over_row(operator.add, state[2 + half])]))
                for number, value in enumerate(values):
                    shared[row + number * 8] = value
        kernel.barrier()
        self._store_all(kernel, config, shared, (head, tile * config.span, item), unit)

    def _store_all(
        self, kernel: Kernel, config: WarpsConfig, shared: Array, place: tuple[Index, Index, Index], unit: float
    ) -> None:
        """Joins the parts of each query. A row of `shared` has one part's results, and then its peak and its sum."""
        (head, top, item), width, vectors = place, self._depths[1], ceil_div(self.sizes[4], HALVES)

        def store(number: Index) -> None:
            row, column = number // vectors, number % vectors * HALVES + lane(HALVES)
            starts = [(part * config.span + row) * (width + HALVES) for part in range(config.split)]
            results, sums = [shared[at + column] for at in starts], [shared[at + width + 1] for at in starts]
            if config.split > 1:
                peaks = [shared[at + width] for at in starts]
                joint = functools.reduce(larger, peaks)
                fades = [exp((peak - joint) * unit) for peak in peaks]
                results, sums = (list(map(operator.mul, each, fades)) for each in (results, sums))
            result, total = (functools.reduce(operator.add, each) for each in (results, sums))
            self.store(kernel, head, top + row, column, self.normalised(result, 1 / total))

        shares(config.span * vectors, item, store)
