"""A model that is bound to the caller's memory."""

import copy
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Self

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from texelc.runtime.caller_memory import Borrowed
from texelc.runtime.common import forks
from texelc.runtime.common.errors import InputError, UnsupportedError
from texelc.runtime.entries import Entry
from texelc.runtime.execute.arguments import Memory
from texelc.runtime.execute.runner import Runner
from texelc.runtime.execute.session import port_memory
from texelc.runtime.execute.status import Overflow, StatusBuffer
from texelc.runtime.execute.workspace import Workspace
from texelc.runtime.format import general, steps
from texelc.runtime.format.host_steps import Copy, Draw, Read
from texelc.runtime.format.layouts import byte_range
from texelc.runtime.format.plan import Input, Output, Plan, Port
from texelc.runtime.format.steps import nested
from texelc.runtime.opencl import failures, host_memory, imports
from texelc.runtime.opencl.events import CheckedEvent, enqueue_wait
from texelc.runtime.opencl.sub_buffers import SubBuffers
from texelc.runtime.plan_set import PlanSet
from texelc.runtime.sizes.dim import symbols_in


def _used_by_host(plan: Plan) -> set[object]:
    """Returns the ports that a run also maps, reads or copies, beside passing them to kernels."""
    ports: list[object] = [*map(Input, range(len(plan.inputs))), *map(Output, range(len(plan.outputs)))]
    if steps.host_calls(plan):
        return set(ports)
    others = (each for each in nested(steps.host_steps(plan)) if isinstance(each, Copy | Draw | Read))
    slots = (slot for each in others for slot in ((each.source, each.to) if isinstance(each, Copy) else (each.slot,)))
    return {ports[slot] for slot in slots if slot < len(ports)}


class BoundPlan:
    """The specialisation that a binding runs, at the sizes of the bound memory."""

    def __init__(self, plans: PlanSet, entry: Entry) -> None:
        self.plans, self.entry = plans, copy.copy(entry)  # The entry's sizes follow the model's runs.
        self.draft = entry if entry.program.draft else None
        self.entry.session, plan = None, entry.program.plan
        if steps.is_probe(plan):
            raise UnsupportedError("the plan depends on numbers that the model computes: call run once before bind")
        sides = (Input, plan.inputs), (Output, plan.outputs)
        self.ports: dict[Input | Output, Port] = {
            side(index): general.port_at(port, entry.sizes)
            for side, ports in sides
            for index, port in enumerate(ports)
            if all(each.name in entry.sizes for each in symbols_in(port.shape))
        }
        """These are the ports whose sizes the inputs decide."""

    def improved(self) -> "BoundPlan | None":
        """Returns the plan that has replaced a draft, once there is one."""
        if self.draft is None or self.draft.successor is None:
            return None
        whole, self.draft = copy.copy(self.draft.successor), None
        shapes = {port.name: port.shape for place, port in self.ports.items() if isinstance(place, Input)}
        return BoundPlan(self.plans, whole) if whole.accepts(shapes, whole.request.values) else None

    def in_fp32(self, overflow: Overflow, run: Callable[["BoundPlan"], object]) -> "BoundPlan":
        """Returns the plan once the nodes that overflow are kept in fp32. Raises `overflow` if that cannot be done."""
        plans, entry = self.plans, self.entry
        shapes = {port.name: port.shape for place, port in self.ports.items() if isinstance(place, Input)}
        plans.keep_in_fp32(overflow, entry, shapes, lambda survey: run(BoundPlan(plans, survey)))
        return BoundPlan(plans, plans.laid_out(shapes, entry.request.values, entry.layouts))


class Binding:
    """Made by `Model.bind`. It keeps the bound memory alive, and works until it or its model is closed."""

    def __init__(
        self,
        plan: BoundPlan,
        workspace: Workspace,
        tensors: Sequence[Borrowed],
        given: tuple[Mapping[str, Any], Mapping[str, Any]],
        allow_copies: bool,
    ) -> None:
        self._queue, self._lock, self._workspace = workspace.queue, plan.plans.locks.running, workspace
        forks.never_free_in_child(self)
        self._transfers: deque[cl.Event] = deque()
        self._last: cl.Event | None = None
        """The latest run ends with this event, which the next need not wait for, since they share a queue."""
        self._is_host_memory_busy = False
        self._copies: dict[str, str] = {}
        self._read, self._written = ([each for each in side.values() if isinstance(each, Array)] for side in given)
        self._tensors = tensors
        self._sub_buffers = SubBuffers(self._queue, workspace.target)
        self._before: list[host_memory.HostLink] = []
        self._after: list[host_memory.HostLink] = []
        bound = {(tensor.name, tensor.output): tensor for tensor in tensors}
        by_host = _used_by_host(plan.entry.program.plan)
        self._memories: dict[Input | Output, Memory] = {
            place: self._memory(port, bound.get(key), place not in by_host)
            for place, port in plan.ports.items()
            if (key := (port.name, isinstance(place, Output))) in bound or not plan.plans.signature.state
        }
        if self._copies and not allow_copies:
            reasons = "; ".join(f'"{name}": {reason}' for name, reason in self._copies.items())
            raise InputError(f"allow_copies is off, but every run would copy {reasons}")
        self._handover = imports.Handover(self._queue, filter(None, self._memories.values()))
        self._is_for_host = all(isinstance(tensor.memory, np.ndarray) for tensor in tensors if tensor.output)
        self._unchecked = 0
        """So many runs have started since the last wait."""
        self._is_closed = False
        self._take(plan)

    @property
    def copies(self) -> Mapping[str, str]:
        """The inputs and outputs that every run has to copy, each with the reason."""
        return self._copies

    def _take(self, plan: BoundPlan) -> None:
        program, sizes, locks = plan.entry.program, plan.entry.sizes, plan.plans.locks
        status = StatusBuffer(self._queue, program.plan.checks)
        runner = Runner(program, self._workspace, status, plan.plans.progress)
        with locks.preparing(), locks.others_running():
            runner.load(sizes)
        for port, memory in self._memories.items():
            if memory is not None:
                runner.point_at(port, memory)
        runner.resize(sizes)
        runner.attach()
        self._plan, self._status, self._runner = plan, status, runner
        self._has_checks = bool(program.plan.checks)

    def _memory(self, port: Port, tensor: Borrowed | None, is_for_kernels: bool) -> Memory:
        """What the kernels get for a port. An output that the caller does not want goes to private memory."""
        context = self._queue.context
        if tensor is None:
            return port_memory(context, port)
        if not isinstance(tensor.memory, np.ndarray):
            if tensor.memory is None or not tensor.start:
                return tensor.memory
            whole = cl.Buffer.from_int_ptr(tensor.memory.int_ptr)
            access = whole.flags & (cl.mem_flags.READ_ONLY | cl.mem_flags.WRITE_ONLY)
            return self._sub_buffers.create(whole, tensor.start, byte_range(port)[1], access)
        if not tensor.memory.size:
            return None
        if port.value is not None:
            flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
            return cl.Buffer(context, flags, hostbuf=tensor.memory)
        data = host_memory.as_bytes(tensor.memory)
        link = host_memory.HostLink(self._queue, data, output=tensor.output, is_for_kernels=is_for_kernels)
        if link.copy_reason:
            self._copies[tensor.name] = link.copy_reason
        (self._after if tensor.output else self._before).append(link)
        return link.buffer

    def run(self, wait_for: Sequence[cl.Event] | cl.Event | None = None) -> cl.Event:
        """Enqueues one run after `wait_for`, without blocking. The outputs are ready when the event is.

        The event's `wait` raises an `InputError` if the run went wrong. So does a later `run`, or `close`.
        """
        forks.check_driver()
        awaited = self._awaited(wait_for) if wait_for is not None else []
        with self._lock:
            try:
                if not self._is_closed and (better := self._plan.improved()):
                    self._status.settle()
                    self._take(better)
                if self._is_closed:
                    raise InputError("the binding or its model is closed")
                if self._status.shows_fault:
                    self._status.settle()
                event = self._enqueue(awaited)
            except Overflow as overflow:
                raise self._mend(overflow) from None
            except (cl.Error, MemoryError) as error:
                raise failures.translate(error) from error
            self._unchecked += 1
        return CheckedEvent(event, self._check) if self._has_checks else event

    def wait(self) -> None:
        """Waits for all runs so far, and raises an `InputError` if one went wrong."""
        forks.check_driver()
        with failures.driver_errors():
            self._queue.finish()
        self._check()

    def _check(self) -> None:
        """Reports what the runs that have ended found. A lone run for the host is repeated if it overflowed half."""
        is_lone, self._unchecked = self._unchecked == 1, 0
        if self._status.is_clean():
            return
        with self._lock:
            while not self._is_closed:
                try:
                    return self._status.check()
                except Overflow as overflow:
                    with failures.driver_errors():
                        error = self._mend(overflow)
                        if not is_lone or not self._is_for_host:  # Something may have used the outputs already.
                            raise error from None
                        self._enqueue([]).wait()

    def _mend(self, overflow: Overflow) -> InputError:
        """Takes a plan that keeps the guilty nodes in fp32, and returns the error for the run that is lost."""

        def survey(plan: BoundPlan) -> None:
            self._take(plan)
            self._enqueue([])
            self._status.settle()

        plan = self._plan
        try:
            plan = plan.in_fp32(overflow, survey)
        finally:
            if plan is not self._plan:
                self._take(plan)
        return InputError(f'a run overflowed fp16 at "{overflow.nodes[0]}", which is now kept in fp32: run it again')

    def _awaited(self, wait_for: Any) -> list[cl.Event]:
        events = list(wait_for) if isinstance(wait_for, Sequence) else [wait_for]
        for event in events:
            if not isinstance(event, cl.Event):
                raise InputError(f"wait_for takes pyopencl events, not {type(event).__name__}")
            if event.context != self._queue.context:
                raise InputError("an event in wait_for belongs to another OpenCL context")
        return events

    def _enqueue(self, awaited: list[cl.Event]) -> cl.Event:
        return self._around(awaited, self._runner.enqueue, self._status)

    def _around(
        self, awaited: list[cl.Event], enqueue: Callable[[], cl.Event | None], status: StatusBuffer
    ) -> cl.Event:
        """Enqueues a run, with all that the bound memory needs before and after it."""
        queue = self._queue
        # A pyopencl array lists the events that may still be writing it.
        writing = [event for array in self._read + self._written for event in array.events if event is not self._last]
        if awaited or writing:
            enqueue_wait(queue, awaited + writing)
        # pyopencl blocks when the event of an unfinished transfer is dropped.
        while self._transfers and self._transfers[0].command_execution_status <= 0:
            self._transfers.popleft()
        self._is_host_memory_busy = bool(self._before or self._after)
        for link in self._before:
            self._transfers.extend(link.to_device())
        with self._handover:
            event = enqueue()
        if (fetched := status.fetch(queue)) or self._after or self._handover or event is None:
            self._transfers.extend(fetched)
            self._transfers.extend(each for link in self._after for each in link.to_host())
            event = cl.enqueue_marker(queue)
            queue.flush()
        for array in self._written:
            self._transfers.extend(each for each in array.events if isinstance(each, cl.NannyEvent))
            array.events[:] = [event]
        self._last = event
        return event

    def close(self) -> None:
        """Waits for the runs in flight, and lets go of the bound memory. It then raises any error that is left."""
        if forks.driver_inherited():  # The runs are the parent's to wait for.
            return
        with self._lock, failures.driver_errors():
            if self._is_closed:
                return
            self._queue.finish()
            self._is_closed, self._memories = True, {}
            self._tensors, self._read, self._written, self._before, self._after = [], [], [], [], []
            self._transfers.clear()
            self._is_host_memory_busy, self._last = False, None
            try:
                self._let_go()
            finally:
                self._sub_buffers.release()

    def _let_go(self) -> None:
        del self._plan, self._runner
        self._status.check()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        forks.refuse_pickling("a binding")

    def __del__(self) -> None:
        # The device may still be using a host array that dies with this binding.
        if self._transfers or self._is_host_memory_busy:
            self._queue.finish()
