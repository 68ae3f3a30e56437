"""Row reductions: softmax, norms and `linalg` reductions.

A team of work-items takes each row. Its vectors lie along the row if that is contiguous; otherwise each lane is a
row of its own.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from texelc.compiler.builder.control import clamp, holds, repeat
from texelc.compiler.builder.index import Bounds, Index, lane, unflatten, within
from texelc.compiler.builder.rounding import ceil_div, power_above, powers
from texelc.compiler.builder.summation import Summation, corrected_moments
from texelc.compiler.builder.values import Val, across_lanes, apply, constant, larger, select
from texelc.compiler.ir import ops
from texelc.compiler.ir.module import body_of
from texelc.compiler.kernels.base.cooperate import all_reduce, all_reduce_elements, exchange_width
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.base.occupancy import WARP
from texelc.compiler.kernels.base.schedule import Schedule
from texelc.compiler.kernels.views.producers import Generic, loops_at, pick
from texelc.dialects import nn
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.types import bits, is_float, shape_of
from texelc.runtime.sizes.dim import divides, is_open

Term = Callable[[list[Index]], Val]

UNROLLED_STEPS = 4
"""A work-item with no more steps than this keeps its part of the row in registers."""
STEPS_IN_SUB_GROUP = 8
"""So it does with this many, if that lets one warp take the row, which then needs no barrier."""
COALESCED_LENGTH = 128
"""From this length, rows that lie across memory are bound by its bandwidth, and no longer by its latency."""
LONG_LENGTH = 8192
"""From this length, a row takes a work-group so many steps that the widest vectors pay."""

Combine = Callable[[Val, Val], Val]
Update = Callable[[list[Index], list[Val]], list[Val]]


@dataclass(frozen=True)
class RowsConfig:
    vector: int = 1
    team: int = 1
    """Work-items that share a row."""
    teams: int = 1
    """Teams in a work-group."""


class Row:
    """One work-item's share of a row."""

    def __init__(self, kernel: Kernel, schedule: "RowWise", config: RowsConfig) -> None:
        self._kernel, self._schedule, self._config = kernel, schedule, config
        sizes, kept, across = schedule.sizes, schedule.kept, schedule.lanes_loop
        self._width = config.vector if schedule.along else 1
        grid = [ceil_div(sizes[loop], config.vector) if loop == across else sizes[loop] for loop in kept]
        rows = math.prod(grid)
        group, item = kernel.launch(ceil_div(rows, config.teams), config.team * config.teams)
        if schedule.along:
            self._team, self._member = unflatten(item, [config.teams, config.team])
        else:
            self._member, self._team = unflatten(item, [config.team, config.teams])
        row = group * config.teams + self._team
        self.exists = within([row], [rows])
        self.is_leader = within([self._member], [1])
        self.loops = [Index()] * len(sizes)
        for loop, index in zip(kept, unflatten(clamp(row, 0, rows - 1), grid), strict=True):
            self.loops[loop] = index * config.vector + lane(config.vector) if loop == across else index
        self._steps = ceil_div(schedule.length, self._width * config.team)
        self._is_rolled = is_open(self._steps) or self._steps > schedule.unrolled_steps(config)

    def _at(self, step: Index) -> tuple[list[Index], Bounds]:
        position = (step * self._config.team + self._member) * self._width + lane(self._width)
        reduced, loops = self._schedule.reduced, list(self.loops)
        sizes = [self._schedule.sizes[loop] for loop in reduced]
        # A lone loop keeps its lanes even if it has one index, since a texture is written in whole texels.
        for loop, index in zip(reduced, unflatten(position, sizes) if len(sizes) > 1 else [position], strict=True):
            loops[loop] = index
        return loops, within([position], [self._schedule.length])

    @property
    def head(self) -> int:
        """The team reads so many elements in its first few steps."""
        return UNROLLED_STEPS * self._config.team * self._width

    def scan(self, initial: Sequence[Val], update: Update, is_sum: bool = False, in_head: bool = False) -> list[Val]:
        """Runs `update(loops, totals)` over this work-item's positions. A long sum of floats is taken in blocks."""

        def turn(step: Index, totals: list[Val]) -> list[Val]:
            loops, inside = self._at(step)
            updated = [each.spread(self._config.vector) for each in update(loops, totals)]
            return [select(holds(inside), *pair) for pair in zip(updated, totals, strict=True)] if inside else updated

        totals = [each.spread(self._config.vector) for each in initial]
        if self._is_rolled and not in_head:
            summation = Summation(is_sum and is_float(totals[0].dtype))
            unroll = 0 if self._schedule.on_cpu else 1 if self._schedule.target.unit.is_small else UNROLLED_STEPS
            return summation.fold(self._steps, totals, turn, unroll=unroll)
        for step in range(UNROLLED_STEPS if in_head else self._steps):
            totals = turn(Index((), step), totals)
        return totals

    def _across_team(self, combine: Combine, own: Val) -> Val:
        own, stride = (across_lanes(combine, own), 1) if self._schedule.along else (own, self._config.teams)
        return all_reduce(self._kernel, own, combine, self._team, self._member, self._config.team, stride)

    def total(self, identity: float, combine: Combine, update: Callable[[list[Index], Val], Val]) -> Val:
        """Runs `update` over the whole row, and gives each member of the team the total."""
        initial = [constant(identity, self._schedule.dtype)]
        (own,) = self.scan(initial, lambda at, totals: [update(at, totals[0])], is_sum=combine is operator.add)
        return self._across_team(combine, own)

    def moments(self, guess: Val, distance: Term, count: Val | int) -> tuple[Val, Val]:
        """Returns the mean and the sum of squared distances from it, given each element's distance from a guess."""

        def square(at: list[Index]) -> Val:
            return (own := distance(at)) * own

        rest, squares = self.sums([distance, square])
        return corrected_moments(guess, rest, squares, count)

    def sums(self, terms: Sequence[Term], in_head: bool = False) -> list[Val]:
        """Takes several sums in one reading of the row, or of its `head`."""

        def update(at: list[Index], totals: list[Val]) -> list[Val]:
            return [total + term(at) for total, term in zip(totals, terms, strict=True)]

        own = self.scan([constant(0, self._schedule.dtype)] * len(terms), update, True, in_head)
        return [self._across_team(operator.add, each) for each in own]

    def sum(self, term: Callable[[list[Index]], Val]) -> Val:
        return self.sums([term])[0]

    def store(self, element: Callable[[list[Index]], Val]) -> None:
        def turn(step: Index) -> None:
            loops, _ = self._at(step)
            self._kernel.store(loops, element(loops), self.exists)

        if self._is_rolled:
            repeat(self._steps, turn)
        else:
            for step in range(self._steps):
                turn(Index((), step))


class RowWise(Schedule[RowsConfig]):
    """What the schedules that give each row to a team share."""

    Config = RowsConfig
    reduced: list[int]
    """The loops that a row runs over."""
    lanes_loop: int | None
    can_split = True

    @property
    def kept(self) -> list[int]:
        """The other loops, with the one that has lanes last."""
        loops = (loop for loop in range(len(self.sizes)) if loop not in self.reduced)
        return sorted(loops, key=lambda loop: loop == self.lanes_loop)

    @property
    def along(self) -> bool:
        return self.lanes_loop in self.reduced

    @property
    def length(self) -> int:
        return math.prod(self.sizes[loop] for loop in self.reduced)

    @property
    def flops(self) -> int:
        return math.prod(self.sizes) * 4

    def choices(self) -> Mapping[str, Sequence[int]]:
        groups = self.work_groups()
        vectors = [1] if self.lanes_loop is None else self.vectors()
        return {"vector": vectors, "team": groups if self.can_split else [1], "teams": groups}

    def is_risky(self, config: RowsConfig) -> bool:
        return self.on_cpu and config.team > 1

    def work_group(self, config: RowsConfig) -> int:
        return config.team * config.teams

    def unrolled_steps(self, config: RowsConfig) -> int:
        """A team that is one sub-group needs no barrier, so it is worth a longer share for each member."""
        is_sub_group = self.along and self.dtype == "float32" and config.team == exchange_width(self.target) > 1
        return STEPS_IN_SUB_GROUP if is_sub_group and not self.target.unit.is_small else UNROLLED_STEPS

    def local_elements(self, config: RowsConfig) -> int:
        return 3 * all_reduce_elements(config.teams, config.team, 1 if self.along else config.vector)

    def default(self) -> RowsConfig:
        size = self.length if self.along else 1 if self.lanes_loop is None else self.sizes[self.lanes_loop]
        vector = min(self.choices()["vector"][-1], self.vector_for(size))
        if self.on_cpu:
            return RowsConfig(vector)
        if self.along and self.length >= LONG_LENGTH and divides(2 * vector, self.length):
            vector = min(self.choices()["vector"][-1], 2 * vector)
        steps = ceil_div(self.length, vector) if self.along else self.length
        rows = max(1, math.prod(self.sizes) // (steps * vector))
        largest = min(self.target.max_work_group, 256 if self.target.kind == "desktop" else 64)
        to_fill = power_above(self.target.compute_units * 512 // rows)
        team = min(power_above(ceil_div(steps, UNROLLED_STEPS)), max(to_fill, 32 if self.along else 1), largest)
        team = team if self.can_split else 1
        if team > WARP and steps <= WARP * self.unrolled_steps(RowsConfig(vector, WARP)):
            team = WARP
        spread = max(1 if self.along else 8, rows // self.target.compute_units)
        teams = powers(1, max(1, min(min(largest, 128) // team, spread, rows)))[-1]
        if not self.along and self.length >= COALESCED_LENGTH:
            # Neighbouring teams read neighbouring memory, so take enough of them to use whole cache lines.
            neighbours = min(power_above(ceil_div(size, vector)), 16, largest, rows // self.target.compute_units)
            teams = max(teams, powers(1, max(1, neighbours))[-1])
            team = min(team, largest // teams)
        config = RowsConfig(vector, team, teams)
        return config if self.is_valid(config) else RowsConfig(vector)


class Normalise(RowWise):
    name = "rows"
    kinds = ("softmax", "norm")

    @cached_property
    def reduced(self) -> list[int]:  # type: ignore[override]
        return [get(self.anchor, "axis")]

    @cached_property
    def lanes_loop(self) -> int | None:  # type: ignore[override]
        stored = self.stored_axis()
        return self.reduced[0] if stored is None else stored

    def build(self, kernel: Kernel, config: RowsConfig) -> None:
        row, x = Row(kernel, self, config), kernel.view(self.anchor.input).load
        if isinstance(self.anchor, nn.NormOp):
            if get(self.anchor, "center"):
                guess = row.sum(x) / self.length
                mean, squares = row.moments(guess, lambda at: x(at) - guess, self.length)
            else:
                mean, squares = constant(0, self.dtype), row.sum(lambda at: x(at) * x(at))
            scale = 1 / apply("math.sqrt", squares / self.length + get(self.anchor, "epsilon"))
            row.store(lambda at: (x(at) - mean) * scale)
            return
        peak = row.total(-math.inf, larger, lambda at, total: larger(total, x(at)))
        if get(self.anchor, "log"):
            # Beside the 1 that the peak adds, a small rest would be rounded away.
            rest = row.sum(lambda at: select((x(at) - peak).eq(0), 0, apply("math.exp", x(at) - peak)))
            peaks = row.sum(lambda at: (x(at) - peak).eq(0).cast(self.dtype))
            logarithm = apply("math.log1p", rest + (peaks - 1))
            row.store(lambda at: x(at) - peak - logarithm)
        else:
            inverse = 1 / row.sum(lambda at: apply("math.exp", x(at) - peak))
            row.store(lambda at: apply("math.exp", x(at) - peak) * inverse)


def identities(width: int) -> dict[str, float]:
    """Returns the value that changes nothing, for each op whose reduction may be split."""
    return {
        **dict.fromkeys(("arith.addf", "arith.addi", "arith.ori", "arith.maxui"), 0),
        **dict.fromkeys(("arith.mulf", "arith.muli"), 1),
        **dict.fromkeys(("arith.andi", "arith.minui"), -1),
        "arith.maximumf": -math.inf,
        "arith.minimumf": math.inf,
        "arith.maxsi": -(1 << width - 1),
        "arith.minsi": (1 << width - 1) - 1,
    }


def combiner_of(reduction: ir.OpView) -> str | None:
    """Returns the op that adds each term to the total, if the order of the terms does not matter."""
    total, last = body_of(reduction).arguments[-1], ops.yielded(reduction).owner
    is_last_use = [use.owner for use in total.uses] == [last]
    return ops.name_of(last) if is_last_use and ops.name_of(last) in identities(1) else None


class Reduce(RowWise):
    name = "reduce"
    kinds = ("reduce",)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        sizes = [1] * len(self.anchor.attributes["iterator_types"])
        for operand, axes in zip(self.anchor.operands, ops.axis_maps(self.anchor), strict=True):
            for size, loop in zip(shape_of(operand), axes, strict=True):
                if loop is not None:
                    sizes[loop] = size
        if (stripe := self.dispatch.stripe) and (loop := ops.axis_maps(self.anchor)[-1][stripe.axis]) is not None:
            sizes[loop] = stripe.rows
        return tuple(sizes)

    @cached_property
    def reduced(self) -> list[int]:  # type: ignore[override]
        loops = [loop for loop in range(len(self.sizes)) if loop not in ops.axis_maps(self.anchor)[-1]]
        return sorted(loops, key=lambda loop: loop == self._contiguous)

    @cached_property
    def _contiguous(self) -> int | None:
        source, axes = self.anchor.operands[0], ops.axis_maps(self.anchor)[0]
        return next((loop for axis, loop in enumerate(axes) if self.dispatch.is_contiguous(source, axis)), None)

    @cached_property
    def _combiner(self) -> str | None:
        return combiner_of(self.anchor)

    @property
    def can_split(self) -> bool:  # type: ignore[override]
        return self._combiner is not None

    @cached_property
    def lanes_loop(self) -> int | None:  # type: ignore[override]
        stored = self.stored_axis()
        usable = self._contiguous is not None and (self.can_split or self._contiguous not in self.reduced)
        if usable and not self.output_layout.is_texture:
            return self._contiguous
        return None if stored is None else ops.axis_maps(self.anchor)[-1][stored]

    def build(self, kernel: Kernel, config: RowsConfig) -> None:
        row, body = Row(kernel, self, config), Generic(self.anchor, kernel.view)
        kept = ops.axis_maps(self.anchor)[-1]
        coords = kernel.place(pick(row.loops, kept))
        row.loops = loops_at(coords, kept, len(row.loops))
        initial = kernel.view(self.anchor.operands[-1]).load(coords)
        if self._combiner is None:
            (total,) = row.scan([initial], lambda at, totals: [body.at(at, totals[0])])
        else:
            combine: Combine = operator.add if self._combiner == "arith.addf" else partial(apply, self._combiner)
            total = combine(initial, row.total(identities(bits(self.dtype))[self._combiner], combine, body.at))
        kernel.store(coords, total, [*row.exists, *row.is_leader])
