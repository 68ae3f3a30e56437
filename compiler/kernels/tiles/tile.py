"""`Tile`: a matrix in the registers of many work-items, as one of them sees it."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from texelc.compiler.builder.index import Index
from texelc.compiler.builder.values import Val, across_lanes, constant, join

Combine = Callable[[Val, Val], Val]


class Run(NamedTuple):
    """Neighbouring elements of one row."""

    row: int
    """Its position among the work-item's own rows."""
    columns: Index


@dataclass(frozen=True)
class Distribution:
    """The elements of a matrix that a work-item holds. They lie in vectors, each of which is one or more runs."""

    rows: Sequence[Index]
    vectors: Sequence[Sequence[Run]]
    across_team: Callable[[Combine, list[Val]], list[Val]]
    """It combines a value for each own row with those of the work-items that hold the rest of that row."""
    tops: Sequence[Index] = ()
    lefts: Sequence[Index] = ()
    """For a matrix unit, each vector is a fragment. These are their first rows and columns, in row-major order."""

    def filled(self, number: float, dtype: str) -> "Tile":
        return Tile(self, [constant(number, dtype, sum(run.columns.lanes for run in runs)) for runs in self.vectors])

    def load(self, read: Callable[[Index, Index], Val]) -> "Tile":
        """Returns the tile that has `read(row, columns)` in each run."""
        parts = ([read(self.rows[row], at).spread(at.lanes) for row, at in runs] for runs in self.vectors)
        return Tile(self, list(map(join, parts)))


@dataclass(frozen=True)
class Tile:
    distribution: Distribution
    values: Sequence[Val]

    def holding(self, values: Sequence[Val]) -> "Tile":
        return replace(self, values=values)

    def map(self, function: Callable[..., Val], *others: "Tile") -> "Tile":
        """Applies a function to the elements of tiles that are distributed alike."""
        return self.holding(list(map(function, self.values, *(each.values for each in others))))

    def map_rows(self, function: Combine, by_row: Sequence[Val]) -> "Tile":
        """Applies a function to each element and the scalar of its row."""

        @functools.cache
        def scalars(rows: tuple[tuple[int, int], ...]) -> Val:
            return by_row[rows[0][0]] if len(rows) == 1 else join([by_row[row].spread(lanes) for row, lanes in rows])

        keys = (tuple((row, at.lanes) for row, at in runs) for runs in self.distribution.vectors)
        return self.holding([function(value, scalars(key)) for value, key in zip(self.values, keys, strict=True)])

    def runs(self) -> list[tuple[Run, Val]]:
        pairs = zip(self.distribution.vectors, self.values, strict=True)
        return [
            (run, value.part(number * run.columns.lanes, run.columns.lanes))
            for runs, value in pairs
            for number, run in enumerate(runs)
        ]

    def map_runs(self, function: Callable[[Index, Val], Val]) -> "Tile":
        """Applies a function to the columns and the elements of each run."""
        return self.holding_runs(function(run.columns, value) for run, value in self.runs())

    def holding_runs(self, values: Iterable[Val]) -> "Tile":
        each = iter(values)
        return self.holding([join([next(each) for _ in runs]) for runs in self.distribution.vectors])

    def own_totals(self, combine: Combine) -> list[Val]:
        """Combines the elements that this work-item has of each of its rows."""
        runs, rows = self.runs(), range(len(self.distribution.rows))
        vectors = (functools.reduce(combine, [value for run, value in runs if run.row == row]) for row in rows)
        return [across_lanes(combine, vector) for vector in vectors]

    def reduce(self, combine: Combine, initial: Sequence[Val]) -> list[Val]:
        """Combines each own row whole, with the scalar in `initial` that all its work-items share."""
        return self.distribution.across_team(combine, list(map(combine, initial, self.own_totals(combine))))
