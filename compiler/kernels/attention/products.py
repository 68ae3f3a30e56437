"""The two products of attention on matrix units. Each list of lists has the fragments of each 16 queries."""

from dataclasses import dataclass
from typing import Any

from texelc.compiler.builder.index import Index
from texelc.compiler.builder.values import Val, constant
from texelc.compiler.kernels.base import fragments, warpgroups
from texelc.compiler.kernels.base.fragments import FRAGMENT
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.base.warpgroups import Totals

Fragments = list[list[Val]]


@dataclass(frozen=True)
class ByWarps:
    """Multiplies with `count` keys of a tile, from number `first`, through `mma`."""

    kernel: Kernel
    member: Index
    first: Index
    count: int

    def scores(self, queries: Fragments, tile: Any) -> Fragments:
        totals = [[constant(0, "float32", 4)] * (self.count // 8) for _ in queries]
        for term in range(0, tile.columns, FRAGMENT):
            starts = range(0, self.count, FRAGMENT)
            keys = [each for start in starts for each in tile.load_rhs(self.member, self.first + start, term)]
            totals = _multiply([row[term // FRAGMENT] for row in queries], keys, totals)
        return totals

    def weigh(self, weights: Fragments, tile: Any, totals: Fragments) -> Fragments:
        for key in range(0, self.count, FRAGMENT):
            starts = range(0, tile.columns, FRAGMENT)
            values = [each for start in starts for each in tile.load_rhs_by_terms(self.member, start, self.first + key)]
            totals = _multiply([row[key // FRAGMENT] for row in weights], values, totals)
        return totals


def _multiply(lhs: list[Val], rhs: list[Val], totals: Fragments) -> Fragments:
    rows = zip(lhs, totals, strict=True)
    return [[fragments.multiply(left, *pair) for pair in zip(rhs, row, strict=True)] for left, row in rows]


class ByWarpgroups(ByWarps):
    """Does the same through `wgmma`, which reads the tile itself."""

    def _totals(self, columns: int, count: int) -> list[Totals]:
        return [Totals(self.kernel.private(columns // 2, "float32"), columns) for _ in range(count)]

    def _run(self, lhs: Fragments, tile: Any, every: list[Totals], by_terms: bool) -> Fragments:
        warpgroups.begin(every)
        for row, totals in zip(lhs, every, strict=True):
            for number, fragment in enumerate(row):
                replaces = number == 0 and not by_terms
                totals.add(fragment, tile, number * FRAGMENT, first=self.first, by_terms=by_terms, replaces=replaces)
        warpgroups.commit()
        warpgroups.finish(every)
        return [totals.read() for totals in every]

    def scores(self, queries: Fragments, tile: Any) -> Fragments:
        return self._run(queries, tile, self._totals(self.count, len(queries)), by_terms=False)

    def weigh(self, weights: Fragments, tile: Any, totals: Fragments) -> Fragments:
        every = self._totals(tile.columns, len(weights))
        for each, row in zip(every, totals, strict=True):
            each.write(row)
        return self._run(weights, tile, every, by_terms=True)
