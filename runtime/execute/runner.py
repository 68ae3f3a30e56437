"""Takes the host's steps of a plan. It waits for the device only where a step reads a number."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyopencl as cl

from texelc.runtime.common.errors import ArtifactError, InputError
from texelc.runtime.common.progress import Progress
from texelc.runtime.execute.arguments import Memory
from texelc.runtime.execute.executable import Executable, Observer, Traced, hold_weights
from texelc.runtime.execute.status import StatusBuffer
from texelc.runtime.execute.workspace import Held, Workspace, activation_bytes
from texelc.runtime.format import general, steps
from texelc.runtime.format.growth import HEADROOM
from texelc.runtime.format.host_steps import Assign, Copy, Draw, Read, Require, node_of
from texelc.runtime.format.layouts import byte_range
from texelc.runtime.format.plan import Branch, Call, Input, Loop, Output, Program, Status, Step, Weight
from texelc.runtime.opencl.buffers import allocate
from texelc.runtime.sizes.dim import Dim, Size, at, lower, symbols_in, upper
from texelc.runtime.sizes.formulas import evaluator

Action = Callable[[], object]
"""Some steps, ready to be taken."""


class Miss(InputError):
    """The plan does not serve the numbers that this run has computed. Another plan may."""

    def __init__(self, origin: str, problem: str, computed: dict[str, tuple[int, ...]]) -> None:
        super().__init__(f'"{node_of(origin)}" computes {problem}')
        self.origin, self.computed = origin, computed


class _Callee:
    """The inner plan of one call, on the device once it is loaded."""

    def __init__(self, call: Call, executable: Executable, given_slots: set[int]) -> None:
        plan, self.executable = call.plan, executable
        self.names = [each.name for each in general.symbols_of(plan)]
        places = (*map(Input, range(len(call.inputs))), *map(Output, range(len(call.outputs))))
        self.ports: list[tuple[Any, int]] = list(zip(places, call.inputs + call.outputs, strict=True))
        """Each port goes with its slot."""
        ports = zip(self.ports, plan.inputs + plan.outputs, strict=True)
        own = {pair: byte_range(port)[1] for pair, port in ports if pair[1] not in given_slots}
        self.own, self.bytes = list(own), evaluator(own.values())
        """These ports lie in the runner's own memory, and take so many bytes."""
        self.has_checks = Status() in steps.arguments(plan)
        self.is_connected = False
        self.values: list[int] | None = None
        """Its symbols have these values at present."""


class Runner:
    """It needs `resize` before its first run, and `point_at` for each port whose size the inputs decide."""

    def __init__(
        self, program: Program, workspace: Workspace, status: StatusBuffer, progress: Progress | None = None
    ) -> None:
        self.plan = plan = program.plan
        self._program, self._workspace, self._status, self._progress = program, workspace, status, progress
        self._callees: dict[int, _Callee] = {}
        """These are the calls that are loaded, by their identities."""
        self._held: tuple[dict[Weight, Held], dict[Weight, Held]] | None = None
        given, ports = set(general.symbols_of(plan)), enumerate(plan.inputs + plan.outputs)
        self._given_slots = {slot for slot, port in ports if given.issuperset(symbols_in(port.shape))}
        self._slots: dict[int, Memory] = {}
        self._users: dict[int, list[tuple[Executable, Input | Output]]] = defaultdict(list)
        self._may_have_failed = False
        self.sizes: dict[str, int] = {}
        """After a run, this has the value of each symbol that it came across."""
        self._computed: dict[str, tuple[int, ...]] = {}
        self._queue = workspace.queue
        self._traced: list[Traced] | None = None
        self._observer: Observer | None = None
        self._steps = steps.host_steps(plan)
        self._main = self._in_order(self._steps) if steps.has_flow(plan) else None
        self._chosen: list[_Callee] = []
        """A run may call these at the present sizes. Without a flow, it calls the only one."""

    @property
    def weights(self) -> dict[Weight, Held]:
        return self._held[0] if self._held else {}

    @property
    def activation_bytes(self) -> int:
        """Its arenas, its images and the slots between its calls take so much at the present sizes."""
        if self._main is None:
            return sum(map(activation_bytes, self._chosen[0].executable.blocks))
        return general.needed_bytes(self.plan, self.sizes)

    def _calls_at(self, sizes: general.Sizes) -> list[Call]:
        return [step for step in steps.nested(general.in_tiers(self._steps, sizes)) if isinstance(step, Call)]

    def is_loaded(self, sizes: general.Sizes) -> bool:
        if len(self._callees) == self._call_count:
            return True
        return all(id(call) in self._callees for call in self._calls_at(sizes))

    @functools.cached_property
    def _call_count(self) -> int:
        return len(steps.calls(self.plan))

    def load(self, sizes: general.Sizes) -> None:
        """Builds the kernels that a run needs at these sizes, and uploads the weights. Runs may go on meanwhile."""
        workspace, missing = self._workspace, [call for call in self._calls_at(sizes) if id(call) not in self._callees]
        for call in missing:
            workspace.check(call.plan, sizes)
        launches = [(call.plan, launch) for call in missing for launch in steps.enqueued(call.plan)]
        chosen = iter(workspace.chooser.choose(launches, self._progress, meanwhile=self._hold_weights))
        self._hold_weights()
        loaded = {
            id(call): Executable(replace(self._program, plan=call.plan), workspace, self._status.memory, chosen)
            for call in missing
        }
        self._callees |= {id(call): _Callee(call, loaded[id(call)], self._given_slots) for call in missing}

    def _hold_weights(self) -> None:
        """The weights of every tier are taken at once, since their file may change later."""
        self._held = self._held or hold_weights(self._program, self._workspace, self._progress)

    def resize(self, sizes: general.Sizes) -> None:
        """Sets the values of the plan's symbols for the runs that follow."""
        calls = self._calls_at(sizes)
        if not all(id(call) in self._callees for call in calls):
            self.load(sizes)
        self.sizes, self._chosen = dict(sizes), [self._callees[id(call)] for call in calls]
        if self._main is None:
            self._resize(self._chosen[0])

    def attach(self) -> None:
        """Takes the memory for the present sizes now, and not in the first run. A flow's is known only there."""
        if self._main is None:
            self._chosen[0].executable.attach()

    def _slot(self, port: Input | Output) -> int:
        return port.index + len(self.plan.inputs) * isinstance(port, Output)

    def point_at(self, port: Input | Output, memory: Memory) -> None:
        self._fill(self._slot(port), memory)

    def _fill(self, slot: int, memory: Memory) -> None:
        self._slots[slot] = memory
        for executable, port in self._users[slot]:
            executable.point_at(port, memory)

    def forget(self, port: Input | Output) -> None:
        """Lets go of a port's memory, which the runs that are enqueued keep. `point_at` must follow before the next."""
        self._slots[slot := self._slot(port)] = None
        for executable, own in self._users[slot]:
            executable.forget(own)

    def memory(self, port: Input | Output) -> Memory:
        """Returns a port's memory. For an output whose size is computed, that is where the last run left it."""
        return self._slots.get(self._slot(port))

    def enqueue(self) -> cl.Event | None:
        """Starts one run. Returns its last event, if that is known. Raises `Miss` if the plan does not serve it."""
        if self._main is None:
            return self._chosen[0].executable.enqueue()
        self._follow(self._main, self._workspace.queue, None)
        return None

    def trace(self, queue: cl.CommandQueue, observer: Observer | None = None) -> list[Traced]:
        if self._main is None:
            return self._chosen[0].executable.trace(queue, observer)
        traced: list[Traced] = []
        self._observer = observer
        self._follow(self._main, queue, traced)
        return traced

    def _follow(self, main: Action, queue: cl.CommandQueue, traced: list[Traced] | None) -> None:
        self._may_have_failed = False
        self._queue, self._traced, self._computed, draws = queue, traced, {}, self._workspace.draws
        try:
            main()
        except Miss:
            self._workspace.draws = draws
            self._status.settle()  # Rubbish may have caused the miss, and must not be blamed on the next run.
            raise

    def _in_order(self, own: Sequence[Step]) -> Action:
        actions: list[Action] = []
        for is_read, group in itertools.groupby(own, lambda each: isinstance(each, Read)):
            alike: list[Any] = list(group)
            actions += [functools.partial(self._read, alike)] if is_read else map(self._action, alike)

        def in_order() -> None:
            for action in actions:
                action()

        return in_order

    def _action(self, step: Step) -> Action:
        match step:
            case Call():
                return functools.partial(self._call, id(step))
            case Assign(into, choices, origin, greatest):
                evaluate, pick = evaluator(choices), max if greatest else min
                return lambda: self._give(origin, (into,), (pick(evaluate(self.sizes)),))
            case Require(fact, origin):
                return functools.partial(self._require, evaluator([fact]), origin)
            case Copy():
                return functools.partial(self._copy, step)
            case Draw(slot):
                return functools.partial(self._draw, slot)
            case Branch(condition, then, otherwise):
                sides, evaluate = (self._in_order(otherwise), self._in_order(then)), evaluator([condition])
                return lambda: sides[evaluate(self.sizes)[0] > 0]()
            case Loop(conditions, body):
                return functools.partial(self._repeat, evaluator(conditions), self._in_order(body))
        raise AssertionError(step)

    def _repeat(self, conditions: Callable[[general.Sizes], tuple[int, ...]], body: Action) -> None:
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
        old, most = self._slots.get(slot), self._workspace.target.max_allocation
        if size > (0 if old is None else old.size):
            limits = dict(enumerate(self.plan.slot_limits, len(self.plan.inputs) + len(self.plan.outputs)))
            if size > (most := limits.get(slot, most)) and slot in limits:
                raise Miss("the model#", "tensors that are too large for the plan's memory_budget", self._computed)
            new = allocate(self._queue.context, size if old is None else max(size, min(int(size * HEADROOM), most)))
            if kept:
                cl.enqueue_copy(self._queue, new, self._holding(slot, kept), byte_count=kept)
            self._fill(slot, new)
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

    def _call(self, identity: int) -> None:
        callee = self._callees[identity]
        if [self.sizes[name] for name in callee.names] != callee.values:
            self._make_room(callee)
        self._may_have_failed |= callee.has_checks
        if self._traced is None:
            callee.executable.enqueue()
        else:
            self._traced += callee.executable.trace(self._queue, self._observer)

    def _make_room(self, callee: _Callee) -> None:
        """Makes sure that a call keeps to its limits, before any memory is taken for it."""
        plan, callee.values = callee.executable.plan, None
        if plan.guards and not general.meets_guards(plan, general.stretched(plan, self.sizes)):
            node = next((node for step in plan.steps for node in getattr(step, "nodes", ())), "")
            raise Miss(f"{node}#", "tensors that are too large for the plan's limits on memory", self._computed)
        for (port, slot), size in zip(callee.own, callee.bytes(self.sizes), strict=True):
            (self._holding if isinstance(port, Input) else self._with_room)(slot, size)
        self._resize(callee)

    def _resize(self, callee: _Callee) -> None:
        if not callee.is_connected:
            callee.is_connected = True
            for port, slot in callee.ports:
                self._users[slot].append((callee.executable, port))
                if (memory := self._slots.get(slot)) is not None:
                    callee.executable.point_at(port, memory)
        if (values := [self.sizes[name] for name in callee.names]) != callee.values:
            callee.values = None
            callee.executable.resize(dict(zip(callee.names, values, strict=True)))
            callee.values = values
