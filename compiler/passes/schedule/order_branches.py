"""Reorders independent calls, if that lowers the peak of live memory.

    call @grow_a; call @grow_b; call @shrink_a; call @shrink_b    ->    grow_a, shrink_a, grow_b, shrink_b

It starts from the model's order or a depth-first one. Then it searches the orders of the calls around the peak, until
the peak stays.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from texelc.compiler.ir.dataflow import Dataflow
from texelc.compiler.memory import aliasing
from texelc.dialects import mem
from texelc.dialects.bindings import ir
from texelc.dialects.typical import estimating

WINDOW = 32
"""The calls that one search permutes."""
BEAM = 16
"""The partial orders that it keeps at each length."""


@dataclass(eq=False)
class _Task:
    call: ir.OpView
    size: int
    """The bytes of its results, other than outputs of the model. They count as live until the last is read."""
    scratch: int
    producers: list["_Task"]
    replaceable: list["_Task"]
    readers: list["_Task"]

    def growth(self, dying: Sequence["_Task"]) -> tuple[int, int]:
        """By how much live memory has grown while it runs, and afterwards, if it is the last reader of `dying`."""
        in_place = any(task in self.replaceable for task in dying)
        kept = self.size if self.readers else 0
        return self.scratch + (0 if in_place else self.size), kept - sum(task.size for task in dying)


def _tasks(flow: Dataflow) -> list[_Task]:
    writers: dict[ir.Value, _Task] = {}
    for call in flow.calls:
        operands, results = list(call.operands), flow.results(call)
        own = sum(mem.size_of(v) for v in operands if v not in writers and isinstance(v.owner, mem.AllocOp))
        size = sum(mem.size_of(result) for result in results if isinstance(result.owner, mem.AllocOp))
        producers = list(dict.fromkeys(writers[memory] for memory in operands if memory in writers))
        replaceable = (operands[number] for number in aliasing.replaceable_inputs(flow, call))
        task = _Task(call, size, own - size, producers, [writers[v] for v in replaceable if v in writers], [])
        for producer in producers:
            producer.readers.append(task)
        writers.update(dict.fromkeys(results, task))
    return list(dict.fromkeys(writers.values()))


def _profile(order: Sequence[_Task], live: int = 0, later: frozenset[_Task] = frozenset()) -> np.ndarray:
    """The live bytes before and during each task. The results of `later` tasks are still needed at the end."""
    last_readers = {producer: task for task in order for producer in task.producers if producer not in later}
    rows = []
    for task in order:
        during, after = task.growth([each for each in task.producers if last_readers.get(each) is task])
        rows.append((live, live + during))
        live += after
    return np.array(rows, np.int64)


def _depth_first(tasks: Sequence[_Task]) -> list[_Task]:
    done: dict[_Task, None] = {}
    stack = [task for task in reversed(tasks) if not task.readers]
    while stack:
        if waiting := [producer for producer in stack[-1].producers if producer not in done]:
            stack += reversed(waiting)
        else:
            done[stack.pop()] = None
    return list(done)


def _best_order(window: Sequence[_Task], live: int, later: frozenset[_Task]) -> list[_Task]:
    """A beam search. A state is the set of tasks that have run, as bits."""
    bits = {task: 1 << number for number, task in enumerate(window)}
    needs = {task: sum(bits.get(producer, 0) for producer in task.producers) for task in window}
    readers: dict[_Task, int] = {}
    for task in window:
        for producer in set(task.producers) - later:
            readers[producer] = readers.get(producer, 0) | bits[task]
    beam: dict[int, tuple[int, int, list[_Task]]] = {0: (0, live, [])}
    for _ in window:
        longer: dict[int, tuple[int, int, list[_Task]]] = {}
        for done, (peak, held, order) in beam.items():
            for task in (task for task in window if not done & bits[task] and not needs[task] & ~done):
                now = done | bits[task]
                during, after = task.growth([p for p in task.producers if p in readers and not readers[p] & ~now])
                if now not in longer or max(peak, held + during) < longer[now][0]:
                    longer[now] = max(peak, held + during), held + after, [*order, task]
        beam = dict(sorted(longer.items(), key=lambda state: state[1][:2])[:BEAM])
    return next(iter(beam.values()))[2]


def _lower_peaks(order: list[_Task], profile: np.ndarray) -> None:
    times = {task: time for time, task in enumerate(order)}
    for _ in range(len(order) // 8 + 4):
        peak = int(profile[:, 1].argmax())
        start = max(0, min(peak - WINDOW // 2, len(order) - WINDOW))
        window, live = order[start : start + WINDOW], int(profile[start, 0])
        inputs = {producer for task in window for producer in task.producers}
        later = frozenset(task for task in inputs if any(times[each] >= start + WINDOW for each in task.readers))
        window = _best_order(window, live, later)
        lowered = _profile(window, live, later)
        if lowered[:, 1].max() >= profile[peak, 1]:
            return
        order[start : start + WINDOW], profile[start : start + WINDOW] = window, lowered
        times |= {task: time for time, task in enumerate(window, start)}


def run(module: ir.Module) -> None:
    flow = Dataflow(module)
    with estimating():
        tasks = _tasks(flow)
    if not tasks:
        return
    candidates = [(order, _profile(order)) for order in (tasks, _depth_first(tasks))]
    before = candidates[0][1][:, 1].max()
    order, profile = min(candidates, key=lambda candidate: candidate[1][:, 1].max())
    _lower_peaks(order, profile)
    if profile[:, 1].max() < before:
        flow.reorder([task.call for task in order])
