"""When each temporary is in use.

A step is a call, a launch or a prefetch of `@main`. A moment is the steps that the allocator takes as simultaneous: one
call, or all the calls of a cascade, with the prefetches that start just before.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from texelc.compiler.ir import ops
from texelc.compiler.ir.module import body_of
from texelc.dialects import mem
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.layout import Layout
from texelc.dialects.typical import typical

STEPS = ("func.call", "gpu.launch_func", "mem.prefetch")
TEMPORARIES = (mem.AllocOp, mem.ViewOp, mem.CornerOp)
CASCADE = "texelc.cascade"
"""The attribute that numbers the cascade of a call."""

Moment = Sequence[ir.OpView]


@dataclass
class LiveRange:
    """From moment `first` to moment `last`, both included. A planner may try out another `layout`."""

    memory: ir.Value
    layout: Layout
    first: int
    last: int
    has_parts: bool = False
    is_streamed: bool = False
    """Whether it receives a weight from the host."""

    @property
    def size(self) -> int:
        return mem.size_of(self.memory, self.layout)


Ranges = dict[ir.Value, LiveRange]


def steps_of(main: ir.OpView) -> list[ir.OpView]:
    return [op for op in body_of(main).operations if ops.name_of(op) in STEPS]


def moments_of(main: ir.OpView) -> list[Moment]:
    moments: list[list[ir.OpView]] = []
    is_open, running = False, None
    for step in steps_of(main):
        cascade = get(step, CASCADE)
        if not is_open and (cascade is None or cascade != running):
            moments.append([])
        moments[-1].append(step)
        is_open, running = isinstance(step, mem.PrefetchOp), cascade
    return list(moments)


def live_ranges(moments: Sequence[Moment]) -> Ranges:
    """In the order in which they begin. A use of a part is a use of its whole."""
    ranges: Ranges = {}
    for time, moment in enumerate(moments):
        for operand in dict.fromkeys(operand for step in moment for operand in step.operands):
            memory = mem.whole_of(operand)
            if memory not in ranges and isinstance(memory.owner, TEMPORARIES):
                ranges[memory] = LiveRange(memory, mem.layout_of(memory), time, time)
            if live := ranges.get(memory):
                live.last = time
                live.has_parts |= memory != operand
        for step in moment:
            if isinstance(step, mem.PrefetchOp) and step.to in ranges:
                ranges[step.to].is_streamed = True
    return ranges


def live_bytes(ranges: Iterable[LiveRange], moments: int, *, as_formulas: bool = False) -> np.ndarray:
    """Returns the bytes that are live at each moment. Open sizes count as typical, unless formulas are asked for."""
    changes = np.zeros(moments + 1, object if as_formulas else np.int64)
    for live in ranges:
        size = live.size if as_formulas else typical(live.size)
        changes[live.first] += size
        changes[live.last + 1] -= size
    return np.cumsum(changes)[:-1]


def usage(main: ir.OpView) -> dict[str, tuple[int, ...]]:
    """For each memory space, the bytes that are live at each step. Streamed weights count as "buffer:weight"."""
    steps = [[step] for step in steps_of(main)]
    spaces: dict[str, list[LiveRange]] = {}
    for live in live_ranges(steps).values():
        spaces.setdefault("buffer:weight" if live.is_streamed else live.layout.space, []).append(live)
    return {space: tuple(live_bytes(ranges, len(steps), as_formulas=True).tolist()) for space, ranges in spaces.items()}
