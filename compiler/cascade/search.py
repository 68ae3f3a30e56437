"""Chooses the cascades.

A plan cuts the calls into runs. A run is one call, or a cascade with a stripe height. Its memory is what is live during
it, and does not depend on the other runs, so dynamic programming finds the best plan under a limit. Alignment and gaps
come on top: each candidate is placed as the later passes will place it, and the limit falls until one fits.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

import numpy as np

from texelc.compiler.builder.rounding import aligned
from texelc.compiler.cascade.stripes import Layer, Stripes, layers_of, walk_back
from texelc.compiler.ir.dataflow import Dataflow
from texelc.compiler.ir.module import options_of, planned, target_of
from texelc.compiler.kernels.selection import default_choice
from texelc.compiler.memory import aliasing, placement
from texelc.compiler.memory.live_ranges import LiveRange, Moment, Ranges, live_bytes, live_ranges
from texelc.dialects import mem
from texelc.dialects.bindings import ir
from texelc.dialects.layout import Layout
from texelc.dialects.typical import typical

MAX_LAYERS = 512
"""In one cascade. It keeps the search linear in the size of the model."""
MAX_TRIES = 24
IMPOSSIBLE = 1 << 62
"""The size of a tensor that no allocation can hold."""
_THINNEST = Fraction(1, 64)
_SLACKS = (1.4, 1.2, 1.1, 1.05, 1.02, 1.0)
"""Gaps may make the plan with the lowest peak larger than one that peaks this much higher."""


@dataclass(frozen=True)
class Run:
    """The calls from `first` to `last`, both included: a cascade, if they are several."""

    first: int
    last: int
    size: int
    pace: Fraction = Fraction(0)
    launches: int = 0
    microseconds: float = 0.0
    """Like `launches`, what it adds to running each call once."""


@dataclass(frozen=True)
class Plan:
    cascades: list[list[Stripes]]
    size: int
    """Its `activation_bytes`."""
    peak: ir.OpView
    """The call that writes the largest tensor at the fullest moment."""


def ring_layout(stripes: Stripes) -> Layout:
    layout = mem.layout_of(stripes.layer.result)
    return replace(layout, ring_axis=stripes.layer.axis, ring=stripes.ring) if stripes.ring else layout


def _paces(rows: int) -> list[Fraction]:
    """Each height that cuts `rows` evenly, then the fractions at which earlier, taller layers are thinner still."""
    heights = sorted({-(-rows // count) for count in range(2, rows + 1)}, reverse=True)
    return [*map(Fraction, heights), *(Fraction(1, 1 << power) for power in (1, 2, 3)), _THINNEST]


class CascadeSearch:
    def __init__(self, module: ir.Module, flow: Dataflow) -> None:
        self._module, self._flow, self._target = module, flow, target_of(module)
        weight_budget = options_of(module).weight_budget
        self._weight_limit = math.inf if weight_budget is None else weight_budget
        """A cascade holds all its weights at once."""
        self._moments: list[Moment] = [[call] for call in flow.calls]
        self._ranges = live_ranges(self._moments)
        self._sizes = {memory: self._size(live) for memory, live in self._ranges.items()}
        self._ring_sizes: dict[tuple[Layer, int], int] = {}
        self._known: dict[int, tuple[int, list[Run]]] = {}

    def _size(self, live: LiveRange) -> int:
        block = placement.block_of(live, self._target)
        size = planned(self._module, block.size)
        return IMPOSSIBLE if size > self._target.max_allocation else aligned(size, block.alignment)

    @property
    def oversized(self) -> list[ir.Value]:
        """The temporaries that exceed the target's largest allocation."""
        return [memory for memory, size in self._sizes.items() if size == IMPOSSIBLE]

    @cached_property
    def layers(self) -> list[Layer | None]:
        return layers_of(self._module, self._flow)

    @cached_property
    def _dying(self) -> list[int]:
        """For each call, the bytes that it is the last to use."""
        dying = [0] * len(self._moments)
        for memory, live in self._ranges.items():
            dying[live.last] += self._sizes[memory]
        return dying

    @cached_property
    def _surviving(self) -> list[int]:
        """For each call, the bytes that are live after it."""
        changes = [-size for size in self._dying]
        for memory, live in self._ranges.items():
            changes[live.first] += self._sizes[memory]
        return list(itertools.accumulate(changes))

    @cached_property
    def plain_runs(self) -> list[Run]:
        """Each call by itself."""
        sizes = [dying + surviving for dying, surviving in zip(self._dying, self._surviving, strict=True)]
        times = {call: time for time, call in enumerate(self._flow.calls)}
        for call, _ in aliasing.overwrite(self._flow, self._moments, live_ranges(self._moments)):
            sizes[times[call]] -= self._sizes[self._flow.written(call)]
        return [Run(time, time, size) for time, size in enumerate(sizes)]

    @cached_property
    def _weights(self) -> list[int]:
        """For each call that can run in stripes, the bytes of its constants. Under a budget, padding counts."""
        return [self._constant_bytes(layer.call) if layer else 0 for layer in self.layers]

    def _constant_bytes(self, call: ir.OpView) -> int:
        packing = {}
        if self._weight_limit < math.inf:
            schedule, config = default_choice(self._flow.dispatch(call), self._target, may_grow_weights=False)
            packing = schedule.packing(config)
        packs = (
            (number, memory) for number, memory in enumerate(call.operands) if isinstance(memory.owner, mem.PackOp)
        )
        return sum(aligned(mem.size_of(pack, packing.get(number)), self._target.alignment) for number, pack in packs)

    @cached_property
    def _overheads(self) -> list[float]:
        """For each call, the microseconds that one more launch costs.

        The arithmetic stays the same. But the weights are read again, and half a wave of work-items idles at the end.
        """
        target, overheads = self._target, []
        wave = target.compute_units * max(1, target.work_group_multiple) * 64
        for call, weights in zip(self._flow.calls, self._weights, strict=True):
            dispatch = self._flow.dispatch(call)
            depth = typical(dispatch.traits.terms(dispatch.anchor)) if dispatch.traits.terms else 1
            overheads.append(target.launch_us + (weights / target.bandwidth_gbs + wave * depth / target.gflops) / 1e3)
        return overheads

    def _ring_size(self, stripes: Stripes) -> int:
        key = stripes.layer, stripes.ring
        if key not in self._ring_sizes:
            live = self._ranges[stripes.layer.result]
            self._ring_sizes[key] = self._size(replace(live, layout=ring_layout(stripes)))
        return self._ring_sizes[key]

    def _cascades(self, last: int, pace: Fraction, limit: int) -> Iterator[Run]:
        """The cascades at one pace that end at `last` and need at most `limit` bytes."""
        size, rings, weights, launches, microseconds = self._surviving[last], 0, 0, 0, 0.0
        if size > limit:
            return
        for length, stripes in enumerate(itertools.islice(walk_back(self.layers, last, pace), MAX_LAYERS)):
            first = last - length
            size += self._dying[first]
            if stripes.ring:
                rings += self._ring_size(stripes)
                size += self._ring_size(stripes) - self._sizes[stripes.layer.result]
            weights += self._weights[first]
            if rings > min(limit - self._surviving[last], self._target.max_allocation) or weights > self._weight_limit:
                return
            launches += len(stripes.times) - 1
            microseconds += (len(stripes.times) - 1) * self._overheads[first]
            if rings and size <= limit:
                yield Run(first, last, size, pace, launches, microseconds)

    def _lowest_peak(self) -> int:
        peaks = [0]
        for plain in self.plain_runs:
            best = max(peaks[-1], plain.size)
            for run in self._cascades(plain.last, _THINNEST, min(best, IMPOSSIBLE) - 1):
                best = min(best, max(peaks[run.first], run.size))
            peaks.append(best)
        return peaks[-1]

    def _ending_at(self, last: int, limit: int) -> list[Run]:
        """The cascades at every pace. Those found under a higher limit are kept for lower ones."""
        if last not in self._known or self._known[last][0] < limit:
            paces = _paces(layer.rows) if (layer := self.layers[last]) else []
            self._known[last] = limit, [run for pace in paces for run in self._cascades(last, pace, limit)]
        return self._known[last][1]

    def _cheapest(self, limit: int, cost: Callable[[Run], float]) -> list[Run] | None:
        """The runs that cost least, of those that each stay within `limit`."""
        costs, chosen, crowded = [0.0], [], -MAX_LAYERS
        for plain in self.plain_runs:
            crowded = plain.last if plain.size > limit else crowded
            runs = [plain, *(self._ending_at(plain.last, limit) if plain.last - crowded < MAX_LAYERS else ())]
            fitting = (run for run in runs if run.size <= limit)
            best = min(fitting, key=lambda run: costs[run.first] + cost(run), default=plain)
            costs.append(costs[best.first] + cost(best) if best.size <= limit else math.inf)
            chosen.append(best)
        plan, end = [], len(chosen)
        while end:
            plan.append(chosen[end - 1])
            end = plan[-1].first
        return plan[::-1] if costs[-1] < math.inf else None

    def _placed(self, runs: Sequence[Run]) -> Plan:
        cascades = [
            list(itertools.islice(walk_back(self.layers, run.last, run.pace), run.last - run.first + 1))[::-1]
            for run in runs
            if run.first < run.last
        ]
        moments: list[Moment] = [self._flow.calls[run.first : run.last + 1] for run in runs]
        ranges = live_ranges(moments)
        for stripes in (stripes for cascade in cascades for stripes in cascade if stripes.ring):
            ranges[stripes.layer.result].layout = ring_layout(stripes)
        aliasing.join(self._flow, moments, ranges)
        aliasing.overwrite(self._flow, moments, ranges)
        return Plan(cascades, placement.footprint(self._module, list(ranges.values())), self._peak(moments, ranges))

    def _peak(self, moments: Sequence[Moment], ranges: Ranges) -> ir.OpView:
        fullest = moments[int(np.argmax(live_bytes(ranges.values(), len(moments))))]
        return max(
            fullest, key=lambda call: typical(live.size) if (live := ranges.get(self._flow.written(call))) else 0
        )

    @cached_property
    def _plain(self) -> list[Plan]:
        """The plan without cascades, if it is possible."""
        return [] if self.oversized else [self._placed(self.plain_runs)]

    def _fitting(self, budget: int) -> Plan | None:
        limit = budget
        for _ in range(MAX_TRIES):
            if (runs := self._cheapest(limit, lambda run: run.microseconds)) is None:
                break
            if (plan := self._placed(runs)).size <= budget:
                return plan
            peak = max(run.size for run in runs)
            limit = min(peak - 1, int(peak * math.sqrt(budget / plan.size)))
        return None

    def smallest(self) -> Plan | None:
        """The plan with the least memory, and then the fewest launches. None if a tensor fits in no allocation."""
        if (peak := self._lowest_peak()) >= IMPOSSIBLE:
            return None
        found = (self._cheapest(int(peak * slack), lambda run: run.launches) for slack in _SLACKS)
        plans = [*self._plain, *map(self._placed, dict.fromkeys(tuple(runs) for runs in found if runs))]
        best = min(plans, key=lambda plan: (plan.size, added_launches(plan)))
        while best.size > peak and (smaller := self._fitting(best.size - 1)):  # a budget must not do better
            best = smaller
        return best

    def fits_plainly(self, budget: int) -> bool:
        """Tells whether a budget is met without cascades."""
        return any(plan.size <= budget for plan in self._plain)

    def fastest(self, budget: int | None) -> Plan | None:
        """The fastest plan that fits. If none does, the smallest."""
        budget = IMPOSSIBLE - 1 if budget is None else min(budget, IMPOSSIBLE - 1)
        return self._plain[0] if self.fits_plainly(budget) else self._fitting(budget) or self.smallest()


def added_launches(plan: Plan) -> int:
    return sum(len(stripes.times) - 1 for cascade in plan.cascades for stripes in cascade)
