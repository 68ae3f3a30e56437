"""When each temporary is in use. A step is a call, a launch or a prefetch of `@main`."""

from dataclasses import dataclass

import numpy as np

from texelc.compiler import ops
from texelc.compiler.module import body_of
from texelc.dialects import mem
from texelc.dialects.bindings import ir

STEPS = ("func.call", "gpu.launch_func", "mem.prefetch")
TEMPORARIES = ("mem.alloc", "mem.view", "mem.corner")


@dataclass
class LiveRange:
    """From step `first` to step `last`, both included."""

    memory: ir.Value
    first: int
    last: int

    def meets(self, other: "LiveRange") -> bool:
        return self.first <= other.last and other.first <= self.last


def steps_of(main: ir.OpView) -> list[ir.OpView]:
    return [op for op in body_of(main).operations if ops.name_of(op) in STEPS]


def live_ranges(main: ir.OpView) -> list[LiveRange]:
    """In the order in which they begin."""
    ranges: dict[ir.Value, LiveRange] = {}
    for time, step in enumerate(steps_of(main)):
        for memory in step.operands:
            if ops.name_of(memory.owner) in TEMPORARIES:
                ranges.setdefault(memory, LiveRange(memory, time, time)).last = time
    return list(ranges.values())


def usage(main: ir.OpView) -> dict[str, tuple[int, ...]]:
    """For each memory space, the bytes that are live at each step."""
    steps = len(steps_of(main))
    changes: dict[str, np.ndarray] = {}
    for live in live_ranges(main):
        change = changes.setdefault(mem.layout_of(live.memory).space, np.zeros(steps + 1, np.int64))
        change[[live.first, live.last + 1]] += mem.size_of(live.memory), -mem.size_of(live.memory)
    return {space: tuple(np.cumsum(change)[:-1].tolist()) for space, change in changes.items()}
