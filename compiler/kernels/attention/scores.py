"""Makes a tile of scores from the products of queries and keys: scaled, biased, and -inf past the last key."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from texelc.compiler.builder.control import branch, clamp, holds
from texelc.compiler.builder.index import Index, lane, within
from texelc.compiler.builder.values import Val, apply, by_cases, constant, join, larger, select
from texelc.compiler.kernels.attention.common import Attention, Blocks
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.tiles.tile import Distribution, Tile
from texelc.dialects.attributes import get
from texelc.dialects.nn import CAP


@dataclass(frozen=True)
class Scores:
    """These are one work-item's, for any block of keys."""

    schedule: Attention
    kernel: Kernel
    distribution: Distribution
    head: Index
    query_at: Callable[[Index], Index]
    """It gives the query in a row of the tile."""
    blocks: Blocks
    block: int
    """A work-group takes so many keys in a step."""
    end: Index
    """The work-item's share of them ends before this one."""

    @cached_property
    def _defers_scale(self) -> bool:
        """Under a mask, few blocks have a bias that must then be divided by the scale."""
        anchor = self.schedule.anchor
        suits_bias = anchor.bias is None or (anchor.spans is not None and get(anchor, "scale") <= 1)
        return CAP not in anchor.attributes and get(anchor, "scale") > 0 and suits_bias

    @property
    def deferred_scale(self) -> float:
        """The scores lack this factor, which costs nothing in the exponent."""
        return get(self.schedule.anchor, "scale") if self._defers_scale else 1

    def _unscaled(self, bias: Val) -> Val:
        """A finite bias stays finite, as a mask of the least float must."""
        least = constant(float(np.finfo(bias.dtype).min), bias.dtype, bias.lanes)
        term = -larger(-larger(bias * (1 / self.deferred_scale), least), least)
        return select(apply("math.absf", bias) < math.inf, term, bias)

    def _bias_at(self, row: Index, key: Index) -> Val:
        """Returns the bias of some keys. Past the last, it is another key's."""
        keys, lanes, place = self.schedule.sizes[2], key.lanes, (self.kernel, self.head, self.query_at(row))
        if lanes > 1 and not keys % lanes:
            return self.schedule.bias(*place, clamp(key // lanes, 0, keys // lanes - 1) * lanes + lane(lanes))
        return join([self.schedule.bias(*place, clamp(key.at_lane(one), 0, keys - 1)) for one in range(lanes)])

    def _biases(self, first: Index) -> list[Val]:
        """Returns the bias of each run of the block from key `first` on."""
        rows, vectors = self.distribution.rows, self.distribution.vectors
        return [self._bias_at(rows[row], first + at) for runs in vectors for row, at in runs]

    def _biased(self, score: Val, bias: Val) -> Val:
        def added(own: Val) -> Val:
            return self.schedule.biased(score, self._unscaled(own) if self._defers_scale else own)

        return by_cases(added, bias)

    def _without_excess(self, scores: Tile, first: Index) -> Tile:
        keys = self.schedule.sizes[2:3]

        def kept(columns: Index, value: Val) -> Val:
            inside = within([first + columns], keys)
            return select(holds(inside), value, -math.inf) if inside else value

        is_whole = within([first + self.end - 1], keys)
        return scores.holding(
            branch(is_whole, scores.values, lambda: scores.values, lambda: scores.map_runs(kept).values)
        )

    def finisher(self, first: Index, has_room: bool) -> Callable[[Tile], Tile]:
        """Returns what makes the scores of the block from key `first` on.

        If every block has a bias and the work-item `has_room` for it, its loads start now, beside the product.
        """
        schedule, anchor = self.schedule, self.schedule.anchor
        early = self._biases(first) if anchor.bias is not None and anchor.spans is None and has_room else None

        def biased(scores: Tile) -> Tile:
            def added() -> list[Val]:
                own = (value for _, value in scores.runs())
                return list(scores.holding_runs(map(self._biased, own, early or self._biases(first))).values)

            return scores.holding(branch(self.blocks.has_bias(first, self.block), scores.values, added))

        def finish(products: Tile) -> Tile:
            scores = products if self._defers_scale else products.map(schedule.scaled)
            return self._without_excess(scores if anchor.bias is None else biased(scores), first)

        return finish
