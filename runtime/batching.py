"""Sorts the states of `Model.run_batch` into groups, and runs a group with the plan for many states."""

import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from texelc.runtime import state_layout
from texelc.runtime.entries import Entry, Values
from texelc.runtime.execute.session import Session
from texelc.runtime.execute.workspace import Workspace
from texelc.runtime.format import general
from texelc.runtime.format.growth import CACHE_ROWS, HEADROOM
from texelc.runtime.format.layouts import Shape
from texelc.runtime.format.plan import Input, Output, Plan, Port
from texelc.runtime.format.signature import Carried
from texelc.runtime.plan_set import PlanSet
from texelc.runtime.pool import Need, Pool
from texelc.runtime.sizes.dim import at, symbols_in
from texelc.runtime.sizes.formulas import evaluator
from texelc.runtime.state import Journals, State, check_next_shape

PROMPT_ROWS = 32
"""A state that adds more rows runs alone. Arithmetic then takes the time, and a prompt has better kernels there."""

Pools = weakref.WeakValueDictionary[Hashable, Pool]
"""A model's pools by the types and widths of their lines. A pool lasts while a state has a seat in it."""


@dataclass
class Member:
    """This is one state of a batch, with its inputs and the plan that serves it alone."""

    state: State
    arrays: Values
    shapes: Mapping[str, Shape]
    entry: Entry
    sizes: general.Sizes
    results: dict[str, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True)
class _Alike:
    """These tensors of the state have one kind, and the same formulas for their shapes."""

    slots: list[int]
    carried: Carried
    kind: int
    after: Port
    shape_after: Callable[[general.Sizes], Shape]


class _Layout:
    """What all runs of one batched plan have in common."""

    def __init__(self, single: Plan, plan: Plan, state: Sequence[Carried]) -> None:
        assert plan.batch is not None
        self.plan, self.kinds = plan, state_layout.kinds(state)
        self.ragged, self.serves = [each.name for each in symbols_in(plan.batch.ragged)], general.serving(plan)
        self.rows, self.common = evaluator(plan.batch.rows), evaluator(plan.batch.common)
        inputs, outputs = ({port.name: port for port in side} for side in (single.inputs, single.outputs))
        found = dict[Hashable, _Alike]()
        for slot, (carried, kind) in enumerate(zip(state, self.kinds, strict=True)):
            before, after = inputs[carried.input].shape, outputs[carried.output]
            if (key := (kind, before, after.shape, after.unchanged)) not in found:
                found[key] = _Alike([], carried, kind, after, evaluator(before if after.unchanged else after.shape))
            found[key].slots.append(slot)
        self.alike = list(found.values())
        self.output_shapes = {name: evaluator(port.shape) for name, port in outputs.items()}
        own = [{port.name: n for n, port in enumerate(side)} for side in (plan.inputs, plan.outputs)]
        self.places = [(Input(own[0][each.input]), Output(own[1][each.output])) for each in state]
        pools = [plan.inputs[place.index] for place, _ in self.places]
        self.dtypes, self.widths = [port.dtype for port in pools], evaluator(port.shape[1] for port in pools)


_layouts = weakref.WeakKeyDictionary[Entry, _Layout]()


def _layout_of(entry: Entry, plans: PlanSet) -> _Layout:
    plan = plans.batched(entry).plan
    if (layout := _layouts.get(entry)) is None or layout.plan is not plan:
        layout = _layouts[entry] = _Layout(entry.program.plan, plan, plans.signature.state)
    return layout


def _shape_at(formulas: Shape, sizes: general.Sizes) -> Shape:
    return tuple([at(size, sizes) for size in formulas])


def _corner(stacked: np.ndarray, number: int, shape: Shape) -> np.ndarray:
    """Returns one state's part of a batched array, without its padding."""
    index: Any = (number, *map(slice, shape), ...)
    return stacked[index]


class _Stacked(dict[str, np.ndarray]):
    """It stacks and pads the members' arrays for an input when that is asked for, since a plan may not read all."""

    def __init__(self, members: Sequence[Member], shapes: Mapping[str, Shape], sizes: general.Sizes) -> None:
        self._members, self._shapes, self._sizes = members, shapes, sizes

    def __missing__(self, name: str) -> np.ndarray:
        arrays = [member.arrays[name] for member in self._members]
        stacked = np.zeros(_shape_at(self._shapes[name], self._sizes), arrays[0].dtype)
        for number, array in enumerate(arrays):
            _corner(stacked, number, array.shape)[...] = array
        return stacked


class Group:
    """These members can share one run of a batched plan."""

    def __init__(self, members: Sequence[Member], layout: _Layout) -> None:
        self.members, self.entry, self._layout = members, members[0].entry, layout
        self.sizes = {**members[0].sizes, state_layout.COUNT: len(members)}
        self.sizes |= {name: max(member.sizes[name] for member in members) for name in layout.ragged}
        self.sizes |= {state_layout.lines_symbol(kind): 1 for kind in layout.kinds}

    def is_served(self) -> bool:
        """Tells whether the run keeps to the plan's limits on memory."""
        return len(self.members) <= state_layout.MAX_STATES and self._layout.serves(self.sizes)

    def _changes(self, member: Member) -> tuple[list[Need], list[tuple[list[int], Shape]]]:
        """Returns what a member needs of its seat, and the shapes of its tensors after the run."""
        needs, shapes = [Need()] * (max(self._layout.kinds) + 1), []
        for each in self._layout.alike:
            before, after = member.shapes[each.carried.input], each.shape_after(member.sizes)
            check_next_shape(each.carried, before, after)
            lines = max(math.prod(before), math.prod(after)) // max(1, state_layout.line_width(each.carried, after))
            rows = after[each.carried.axis or 0] if each.carried.has_rows else 0
            ample = int(lines * max(HEADROOM, CACHE_ROWS / rows)) if rows else lines
            needs[each.kind] |= Need(lines, ample, all(before) and not each.after.stays)
            shapes.append((each.slots, after))
        return needs, shapes

    def _pool(self, workspace: Workspace, pools: Pools) -> Pool:
        lines = tuple(zip(self._layout.dtypes, self._layout.widths(self.sizes), strict=True))
        if (pool := pools.get(lines)) is None:
            line_bytes = [np.dtype(dtype).itemsize * n for dtype, n in lines]
            pool = pools[lines] = Pool(workspace, self._layout.kinds, line_bytes)
        return pool

    def prepare(self, session: Session, workspace: Workspace, pools: Pools) -> None:
        """Gives each state a seat with room for the run, and points the session at the pool."""
        pool, room = self._pool(workspace, pools), None
        self._planned = list(map(self._changes, self.members))
        pairs = zip(self.members, self._planned, strict=True)
        moving = [(member.state, needs) for member, (needs, _) in pairs if not member.state._has_seat(pool, needs)]
        if workspace.budget is not None:
            session.resize(dict(self.sizes))
            room = workspace.budget - session.activation_bytes
        if moving or (room is not None and pool.bytes_for(pool.lines) > room):
            for (state, _), seat in zip(moving, pool.new_seats([needs for _, needs in moving], room), strict=True):
                state._take_seat(seat, self._layout.dtypes)
        self._table = np.array(
            [
                [*map(member.sizes.__getitem__, self._layout.ragged), *member.state._lines_for_run(needs)]
                for member, (needs, _) in zip(self.members, self._planned, strict=True)
            ],
            np.int32,
        )
        self.sizes = self.sizes | {state_layout.lines_symbol(kind): lines for kind, lines in enumerate(pool.lines)}
        session.resize(self.sizes)
        lent = zip(self._layout.places, pool.memories, strict=True)
        session.lend({place: memory for places, memory in lent for place in places})

    def run(self, session: Session) -> None:
        """Gives each member its results. The states do not advance until `commit`."""
        feeds = _Stacked(self.members, {port.name: port.shape for port in self._layout.plan.inputs}, self.sizes)
        feeds[self._layout.plan.inputs[-1].name] = self._table
        stacked = session.run(feeds)
        shapes = self._layout.output_shapes
        for number, member in enumerate(self.members):
            member.results = {
                name: _corner(array, number, shapes[name](member.sizes)) for name, array in stacked.items()
            }

    def commit(self) -> None:
        for member, (needs, shapes) in zip(self.members, self._planned, strict=True):
            member.state._advance(needs, shapes)

    def undo(self, journals: Journals) -> None:
        for number, member in enumerate(self.members):  # The journals cover the whole pool.
            member.state._undo({} if number else journals)


def grouped(members: Sequence[Member], plans: PlanSet) -> Iterator[Group | Member]:
    """Yields the groups, and the members that run alone. A state stays in its pool unless it has to leave."""
    alike: dict[Hashable, list[Member]] = {}
    for member in members:
        layout = _layout_of(member.entry, plans)
        if max(layout.rows(member.sizes), default=0) > PROMPT_ROWS:
            yield member
        else:
            alike.setdefault((member.entry, layout.common(member.sizes)), []).append(member)
    waiting = list(alike.values())
    while waiting:
        first, *others = some = waiting.pop()
        group = Group(some, _layout_of(first.entry, plans))
        if (others or first.state._seat is not None) and group.is_served():
            yield group
        elif others:
            waiting += some[: len(some) // 2], some[len(some) // 2 :]
        else:
            yield first
