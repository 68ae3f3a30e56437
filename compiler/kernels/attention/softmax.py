"""The running softmax of a tile of queries, which takes their scores a block of keys at a time."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from texelc.compiler.builder.values import Val, larger
from texelc.compiler.kernels.tiles.tile import Tile


@dataclass(frozen=True)
class RunningSoftmax:
    exp: Callable[[Val], Val]
    peaks: Sequence[Val]
    """The greatest score so far of each own query."""
    sums: Sequence[Val]
    """The sum of this work-item's weights for each."""
    results: Tile
    """The sum of values times weights. A weight is `exp(score - peak)`."""

    def add(self, scores: Tile, add_values: Callable[[Tile, Tile], Tile]) -> "RunningSoftmax":
        """`add_values(weights, results)` adds the block's values, so weighted, to some results."""
        peaks = scores.reduce(larger, self.peaks)
        old = self._rescaled(peaks)
        weights = scores.map_rows(lambda score, peak: self.exp(score - peak), peaks)
        sums = list(map(operator.add, old.sums, weights.own_totals(operator.add)))
        return replace(old, sums=sums, results=add_values(weights, old.results))

    def merge(self, other: "RunningSoftmax") -> "RunningSoftmax":
        """Joins the softmax over some other keys."""
        peaks = list(map(larger, self.peaks, other.peaks))
        own, theirs = self._rescaled(peaks), other._rescaled(peaks)
        sums = list(map(operator.add, own.sums, theirs.sums))
        return replace(own, sums=sums, results=own.results.map(operator.add, theirs.results))

    def _rescaled(self, peaks: Sequence[Val]) -> "RunningSoftmax":
        factors = [self.exp(old - new) for old, new in zip(self.peaks, peaks, strict=True)]
        sums = list(map(operator.mul, self.sums, factors))
        return replace(self, peaks=peaks, sums=sums, results=self.results.map_rows(operator.mul, factors))

    @property
    def whole_sums(self) -> list[Val]:
        return self.results.distribution.across_team(operator.add, list(self.sums))

    @property
    def values(self) -> list[Val]:
        """A loop carries these."""
        return [*self.peaks, *self.sums, *self.results.values]

    def holding(self, values: Sequence[Val]) -> "RunningSoftmax":
        rows = len(self.peaks)
        return replace(
            self, peaks=values[:rows], sums=values[rows : 2 * rows], results=self.results.holding(values[2 * rows :])
        )
