"""Runs a plan in parts: it follows the actions of the flow, and waits for the device only where one reads a number."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyopencl as cl

from texelc.runtime.common.byte_counts import format_size
from texelc.runtime.common.errors import ArtifactError, InputError, OptionError
from texelc.runtime.common.progress import Progress
from texelc.runtime.execute.arguments import Memory
from texelc.runtime.execute.executable import HEADROOM, Observer, Traced
from texelc.runtime.execute.status import StatusBuffer
from texelc.runtime.execute.tiers import Tiers, build_kernels
from texelc.runtime.execute.workspace import Held, Workspace
from texelc.runtime.format import general, steps
from texelc.runtime.format.actions import Action, Assign, Branch, Copy, Draw, Loop, Read, Require, Run, node_of
from texelc.runtime.format.layouts import byte_range
from texelc.runtime.format.plan import Input, Output, Program, Status, Texture, Weight
from texelc.runtime.opencl.buffers import allocate
from texelc.runtime.sizes.dim import Dim, Size, at, lower, upper
from texelc.runtime.sizes.formulas import evaluator

Deed = Callable[[], object]
"""An action, ready to be taken."""


class Miss(InputError):
    """The plan does not serve the numbers that this run has computed. Another plan may."""

    def __init__(self, origin: str, problem: str, computed: dict[str, tuple[int, ...]]) -> None:
        super().__init__(f'"{node_of(origin)}" computes {problem}')
        self.origin, self.computed = origin, computed


class _Part:
    """It points a part's ports at their slots, and gives room to its outputs."""

    def __init__(self, tiers: Tiers, run: Run) -> None:
        self.tiers, plan = tiers, tiers.plan
        self.names = [each.name for each in general.symbols_of(plan)]
        places: tuple[Input | Output, ...] = (
            *map(Input, range(len(run.inputs))),
            *map(Output, range(len(run.outputs))),
        )
        self.ports = list(zip(places, run.inputs + run.outputs, strict=True))
        """Each port goes with its slot."""
        laid = (*plan.inputs, *plan.outputs)
        self.bytes = evaluator(0 if isinstance(each.layout, Texture) else byte_range(each)[1] for each in laid)
        self.has_checks = any(Status() in steps.arguments(tier) for tier in general.tiers_of(plan))
        self.pointed: dict[Input | Output, Memory] = {}
        self.last: tuple[list[int], int] | None = None
        """It last ran at these values of its symbols, after so many moves of slots."""


class Flow:
    """It answers as `Tiers` does. An output whose size is computed needs no `point_at`: see `memory`."""

    def __init__(self, program: Program, workspace: Workspace, status: StatusBuffer, progress: Progress | None) -> None:
        self.plan, self._workspace, self._status = program.plan, workspace, status
        self._parts = [
            Tiers(replace(program, plan=part), workspace, status.memory, progress) for part in self.plan.parts
        ]
        self._slots: dict[int, Memory] = {}
        self._own: dict[int, int] = {}
        """These are the bytes of each slot that is no input or output."""
        self._moves, self._may_have_failed = 0, False
        self.sizes: dict[str, int] = {}
        """After a run, this has the value of each symbol that it came across."""
        self._computed: dict[str, tuple[int, ...]] = {}
        self._queue = workspace.queue
        self._traced: list[Traced] | None = None
        self._observer: Observer | None = None
        self._main = self._prepare(self.plan.flow)

    @property
    def weights(self) -> dict[Weight, Held]:
        return {weight: held for part in self._parts for weight, held in part.weights.items()}

    @property
    def activation_bytes(self) -> int:
        return sum(self._own.values()) + self._workspace.activation_bytes

    def resize(self, sizes: general.Sizes) -> None:
        self.sizes = dict(sizes)

    def _slot(self, port: Input | Output) -> int:
        return port.index + len(self.plan.inputs) * isinstance(port, Output)

    def point_at(self, port: Input | Output, memory: Memory) -> None:
        self._slots[self._slot(port)] = memory
        self._moves += 1

    def memory(self, port: Output) -> Memory:
        """Returns where the last run left an output."""
        return self._slots.get(self._slot(port))

    def enqueue(self) -> cl.Event | None:
        """Starts the last part of one run. Raises `Miss` if the plan does not serve it."""
        self._follow(self._workspace.queue, None)
        return None

    def trace(self, queue: cl.CommandQueue, observer: Observer | None = None) -> list[Traced]:
        traced: list[Traced] = []
        self._observer = observer
        self._follow(queue, traced)
        return traced

    def _follow(self, queue: cl.CommandQueue, traced: list[Traced] | None) -> None:
        self._may_have_failed = False
        self._queue, self._traced, self._computed, draws = queue, traced, {}, self._workspace.draws
        try:
            self._main()
        except Miss:
            self._workspace.draws = draws
            self._status.settle()  # Rubbish may have caused the miss, and must not be blamed on the next run.
            raise
        if (budget := self._workspace.budget) is not None and self.activation_bytes > budget:
            raise OptionError(
                f"memory_budget of {format_size(budget)} is too small: with the tensors that pass between the plan's "
                f"parts, this run needs {format_size(self.activation_bytes)}"
            )

    def _prepare(self, actions: Sequence[Action]) -> Deed:
        deeds: list[Deed] = []
        for is_read, group in itertools.groupby(actions, lambda each: isinstance(each, Read)):
            alike: list[Any] = list(group)
            deeds += [functools.partial(self._read, alike)] if is_read else map(self._deed, alike)

        def in_order() -> None:
            for deed in deeds:
                deed()

        return in_order

    def _deed(self, action: Action) -> Deed:
        match action:
            case Run():
                return functools.partial(self._run, _Part(self._parts[action.part], action))
            case Assign(into, choices, origin, greatest):
                evaluate, pick = evaluator(choices), max if greatest else min
                return lambda: self._give(origin, (into,), (pick(evaluate(self.sizes)),))
            case Require(fact, origin):
                return functools.partial(self._require, evaluator([fact]), origin)
            case Copy():
                return functools.partial(self._copy, action)
            case Draw(slot):
                return functools.partial(self._draw, slot)
            case Branch(condition, then, otherwise):
                branches = self._prepare(otherwise), self._prepare(then)
                return lambda: branches[at(condition, self.sizes) != 0]()
            case Loop(conditions, body):
                return functools.partial(self._repeat, evaluator(conditions), self._prepare(body))
        raise AssertionError(action)

    def _repeat(self, conditions: Callable[[general.Sizes], tuple[int, ...]], body: Deed) -> None:
        while min(conditions(self.sizes), default=1) > 0:
            body()

    def _require(self, fact: Callable[[general.Sizes], tuple[int, ...]], origin: str) -> None:
        if fact(self.sizes)[0] < 0:
            raise Miss(origin, "with sizes that the plan does not serve", self._computed)

    def _give(self, origin: str, into: Sequence[Size], numbers: tuple[int, ...]) -> None:
        self._computed[origin] = numbers
        for size, number in itertools.zip_longest(into, numbers):
            if size is None or not lower(size) <= number <= upper(size):
                served = "none" if size is None else f"{lower(size)} to {upper(size)}"
                raise Miss(origin, f"the number {number}, and the plan serves {served}", self._computed)
            for each in size.symbols if isinstance(size, Dim) else ():
                self.sizes[each.name] = number - lower(size) + each.low

    def _read(self, reads: list[Read]) -> None:
        arrays = [np.empty(each.count, each.dtype) for each in reads]
        transfers = [
            cl.enqueue_copy(self._queue, array, self._holding(each.slot, array.nbytes), is_blocking=False)
            for each, array in zip(reads, arrays, strict=True)
        ]
        if self._may_have_failed:  # Its numbers would then be rubbish, on which a loop might never end.
            transfers += self._status.fetch(self._queue)
        transfers[-1].wait()
        self._may_have_failed = False
        self._status.check()
        found = [tuple(array.tolist()) for array in arrays]
        self._computed |= {each.origin: numbers for each, numbers in zip(reads, found, strict=True)}
        for each, numbers in zip(reads, found, strict=True):
            self._give(each.origin, each.into, numbers)

    def _holding(self, slot: int, size: int) -> Memory:
        """Returns the memory of a slot that is about to be read."""
        memory = self._slots.get(slot)
        if size and (memory is None or memory.size < size):
            raise ArtifactError(f"the plan is invalid: it reads {size} bytes of a slot that holds fewer")
        return memory

    def _with_room(self, slot: int, size: int, kept: int = 0) -> Memory:
        """Returns the memory of a slot that is about to be written. If that grows, its first `kept` bytes move too."""
        old = self._slots.get(slot)
        if size > (0 if old is None else old.size):
            roomy = size if old is None else min(int(size * HEADROOM), self._workspace.target.max_allocation)
            new = allocate(self._queue.context, max(size, roomy))
            if kept:
                cl.enqueue_copy(self._queue, new, self._holding(slot, kept), byte_count=kept)
            self._slots[slot] = new
            self._moves += 1
            if slot >= len(self.plan.inputs) + len(self.plan.outputs):
                self._own[slot] = max(size, roomy)
        return self._slots.get(slot)

    def _copy(self, copy: Copy) -> None:
        size, offset = at(copy.size, self.sizes), at(copy.offset, self.sizes)
        if size:
            to, source = self._with_room(copy.to, offset + size, offset), self._holding(copy.source, size)
            cl.enqueue_copy(self._queue, to, source, byte_count=size, dst_offset=offset)

    def _draw(self, slot: int) -> None:
        pattern = np.uint64(self._workspace.entropy << 32 | self._workspace.draws & 0xFFFFFFFF)
        cl.enqueue_fill_buffer(self._queue, self._with_room(slot, pattern.nbytes), pattern, 0, pattern.nbytes)
        self._workspace.draws += 1

    def _run(self, part: _Part) -> None:
        values = [self.sizes[name] for name in part.names]
        if (values, self._moves) != part.last:
            self._ready(part, dict(zip(part.names, values, strict=True)))
            part.last = values, self._moves
        self._may_have_failed |= part.has_checks
        if self._traced is None:
            part.tiers.enqueue()
        else:
            self._traced += part.tiers.trace(self._queue, self._observer)

    def _ready(self, part: _Part, sizes: general.Sizes) -> None:
        part.last, plan = None, part.tiers.plan
        tier = general.tiers_of(plan)[general.tier_at(plan, sizes)]
        if tier.guards and not general.meets_guards(tier, general.stretched(tier, sizes)):
            node = next((node for step in tier.steps for node in getattr(step, "nodes", ())), "")
            raise Miss(f"{node}#", "tensors that are too large for the plan's limits on memory", self._computed)
        for (port, slot), size in zip(part.ports, part.bytes(sizes), strict=True):
            memory = self._holding(slot, size) if isinstance(port, Input) else self._with_room(slot, size)
            if part.pointed.get(port) is not memory:
                part.tiers.point_at(port, memory)
                part.pointed[port] = memory
        part.tiers.resize(sizes)


def runner_of(program: Program, workspace: Workspace, status: StatusBuffer, progress: Progress | None) -> Tiers | Flow:
    build_kernels(program.plan, workspace, progress)
    if program.plan.flow:
        return Flow(program, workspace, status, progress)
    return Tiers(program, workspace, status.memory, progress)
