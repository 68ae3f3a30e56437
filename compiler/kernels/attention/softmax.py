"""The running softmax of a tile of queries, which takes their scores a block of keys at a time."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from texelc.compiler.builder.control import branch_on, fold
from texelc.compiler.builder.index import Index
from texelc.compiler.builder.values import Val, apply, constant, create, join, larger, multiply_add
from texelc.compiler.kernels.attention.common import exp
from texelc.compiler.kernels.tiles.fragments import Fragments, in_registers
from texelc.compiler.kernels.tiles.pipeline import Feed, Rest, Turn
from texelc.compiler.kernels.tiles.tile import Distribution, Tile
from texelc.compiler.kernels.tiles.warpgroups import Running, Totals, Warpgroup, offered

MODEST_POWER = 2.0**10
"""Below this, rounding a scaled peak changes no weight by as much as rounding it to half does."""


@dataclass(frozen=True)
class Exponential:
    """It gives `exp(factor · x)`."""

    factor: float

    def __call__(self, x: Val) -> Val:
        return exp(x if self.factor == 1 else x * self.factor)

    def of_differences(self, scores: Tile, peaks: Sequence[Val]) -> Tile:
        return scores.map_rows(lambda score, peak: self(score - peak), peaks)


class RoughExponential(Exponential):
    """It is for weights that are rounded to half."""

    def _power_of_two(self, x: Val) -> Val:
        return apply("math.exp2", x)

    def __call__(self, x: Val) -> Val:
        return self._power_of_two(x * (self.factor * math.log2(math.e)))


class QuickExponential(RoughExponential):
    """NVIDIA's takes one instruction, so the arithmetic around it counts."""

    def _power_of_two(self, x: Val) -> Val:
        return join([create("ocl.quick_exp2", "float32", 1, [x[one]]) for one in range(x.lanes)])

    def of_differences(self, scores: Tile, peaks: Sequence[Val]) -> Tile:
        """One multiply-add scales a score and subtracts the scaled peak. A huge peak is subtracted first."""
        factor = self.factor * math.log2(math.e)
        offsets = [peak * -factor for peak in peaks]

        def from_peaks() -> list[Val]:
            return [*scores.map_rows(operator.sub, peaks).values, *[constant(0, "float32")] * len(peaks)]

        is_huge = functools.reduce(larger, (apply("math.absf", each) for each in offsets)) >= MODEST_POWER
        values = branch_on(is_huge, [*scores.values, *offsets], from_peaks)
        return scores.holding(values[: -len(peaks)]).map_rows(
            lambda score, offset: self._power_of_two(multiply_add(score, constant(factor, "float32"), offset)),
            values[-len(peaks) :],
        )


@dataclass(frozen=True)
class RunningSoftmax:
    exp: Exponential
    peaks: Sequence[Val]
    """The greatest score so far of each own query."""
    sums: Sequence[Val]
    """The sum of this work-item's weights for each."""
    results: Tile
    """The sum of values times weights. A weight is `exp(score - peak)`."""

    def weighed(self, scores: Tile) -> tuple["RunningSoftmax", Tile]:
        """Returns the softmax with some more keys, and their weights. The caller must add their values."""
        peaks = scores.reduce(larger, self.peaks)
        old = self.rescaled(peaks)
        weights = self.exp.of_differences(scores, peaks)
        return replace(old, sums=list(map(operator.add, old.sums, weights.own_totals(operator.add)))), weights

    def merge(self, other: "RunningSoftmax") -> "RunningSoftmax":
        """Joins the softmax over some other keys."""
        peaks = list(map(larger, self.peaks, other.peaks))
        own, theirs = self.rescaled(peaks), other.rescaled(peaks)
        sums = list(map(operator.add, own.sums, theirs.sums))
        return replace(own, sums=sums, results=own.results.map(operator.add, theirs.results))

    def rescaled(self, peaks: Sequence[Val]) -> "RunningSoftmax":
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


def overlapped(
    feed: Feed,
    empty: RunningSoftmax,
    unit: Warpgroup,
    scored: Distribution,
    start_scores: Callable[[Index, Index], Running],
    start_values: Callable[[Totals, Fragments, Index], None],
) -> RunningSoftmax:
    """Takes the softmax of each block of keys while the unit adds the values of the block before.

    So the feed must bring the values one step late, and zeros in its first. A turn of the loop ends with that
    product still running, since a compiler would move a wait in the same turn ahead of the softmax.
    """
    rows, totals = len(empty.peaks), unit.totals(empty.results)

    def finished(step: Index) -> Tile:
        results = totals.finish(0)
        feed.release(step)
        return results

    def settled(step: Index, carried: list[Val]) -> list[Val]:
        """The loop carries the peaks that the results are for, then the present peaks, sums and weights."""
        results = replace(empty, peaks=carried[:rows], results=finished(step)).rescaled(carried[rows : 2 * rows])
        totals.put(results.results)
        weights = offered(unit.as_lhs(Tile(scored, carried[3 * rows :])))
        return [*carried[rows : 3 * rows], *weights]

    def add_waiting(buffer: Index, state: list[Val]) -> RunningSoftmax:
        words, count = list(map(in_registers, state[2 * rows :])), len(state[2 * rows :]) // len(scored.tops)
        start_values(totals, [words[at : at + count] for at in range(0, len(words), count)], buffer)
        return replace(empty, peaks=state[:rows], sums=state[rows : 2 * rows])

    def start(step: Index, buffer: Index, state: list[Val]) -> Rest:
        scores = start_scores(step, buffer)
        softmax = add_waiting(buffer, state)

        def rest() -> list[Val]:
            updated, weights = softmax.weighed(scores(1))
            return [*softmax.peaks, *updated.peaks, *updated.sums, *weights.values]

        return rest

    def last(step: Index, buffer: Index, state: list[Val]) -> Rest:
        softmax = add_waiting(buffer, state)
        return lambda: replace(softmax, results=finished(step)).values

    def loop(steps: Index, turn: Turn) -> list[Val]:
        initial = [*empty.peaks, *empty.peaks, *empty.sums, *scored.filled(0, empty.sums[0].dtype).values]
        return settled(steps - 1, fold(steps, initial, lambda step, carried: turn(step, settled(step - 1, carried)), 1))

    return empty.holding(feed.run_beside(loop, start, last))
