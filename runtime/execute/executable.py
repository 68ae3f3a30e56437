"""A plan on a device: one kernel object for each launch, with its arguments bound once."""

import functools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import pyopencl as cl

from texelc.runtime.build.alternatives import Chosen
from texelc.runtime.common.progress import Progress
from texelc.runtime.execute import host_calls
from texelc.runtime.execute.arguments import Arguments, Memory, Value
from texelc.runtime.execute.open_launches import OpenLaunches, follows_sizes
from texelc.runtime.execute.replay import Call, Replay
from texelc.runtime.execute.workspace import Block, Held, Workspace
from texelc.runtime.format import general, steps
from texelc.runtime.format.growth import HEADROOM
from texelc.runtime.format.plan import (
    Argument,
    HostCall,
    Input,
    Launch,
    Output,
    Plan,
    Program,
    Status,
    Texture,
    Upload,
    Weight,
)
from texelc.runtime.opencl import invokers
from texelc.runtime.sizes.dim import lower, upper
from texelc.runtime.sizes.formulas import evaluator, substituted

Observer = Callable[[int, "Executable"], AbstractContextManager[None]]
"""It gets the number of a step of an executable, and gives the context in which that step is enqueued."""


class Traced(NamedTuple):
    """One launch that was enqueued, with the values of the symbols at that time."""

    kernel: str
    launch: Launch
    sizes: general.Sizes
    event: cl.Event


class _Kernels:
    """Holds a kernel object for each of some launches."""

    def __init__(self, plan: Plan, chosen: Sequence[Chosen], queue: cl.CommandQueue) -> None:
        launches = [launch for launch, _ in chosen]
        with invokers.deferred_invokers():
            instances = [cl.Kernel(program, plan.kernels[launch.kernel].name) for launch, program in chosen]
        grids = (tuple(map(lower, each.global_size)) for each in launches)
        calls = list(zip(instances, grids, (each.local_size for each in launches), strict=True))
        self.replay = Replay(queue, calls, may_record=True)
        self.open = OpenLaunches(launches, self.replay)
        self.places: dict[Argument, list[tuple[cl.Kernel, int]]] = {}
        """These are the kernels and positions that take each argument, unless `open` sets it."""
        for kernel, launch in zip(instances, launches, strict=True):
            for index, argument in enumerate(launch.arguments):
                if not follows_sizes(argument):
                    self.places.setdefault(argument, []).append((kernel, index))

    def set(self, argument: Argument, value: Value) -> None:
        self.replay.note_change()
        for kernel, index in self.places.get(argument, ()):
            kernel.set_arg(index, value)


def hold_weights(
    program: Program, workspace: Workspace, progress: Progress | None = None
) -> tuple[dict[Weight, Held], dict[Weight, Held]]:
    """Returns the weights of a plan that lie on the device, and those that it streams from the host."""
    leaves = steps.leaves_of(program.plan)
    keys = [(each, False) for leaf in leaves for each in steps.arguments(leaf) if isinstance(each, Weight)]
    keys += [(step.weight, True) for leaf in leaves for step in leaf.steps if isinstance(step, Upload)]
    held = workspace.hold({key: program.weights[key[0].key] for key in keys}, progress)
    resident, streamed = ({key[0]: held[key] for key in keys if key[1] == side} for side in (False, True))
    return resident, streamed


class Executable:
    """It runs a plan of launches. It is not safe to share between threads: its model holds the lock.

    A general plan needs `resize` before its first run.
    """

    def __init__(self, program: Program, workspace: Workspace, status: Memory, chosen: Iterator[Chosen]) -> None:
        """It takes an item of `chosen` for each launch that it enqueues."""
        self.plan = plan = program.plan
        self._workspace, self._functions = workspace, program.functions
        ports: list[Input | Output] = [*map(Input, range(len(plan.inputs))), *map(Output, range(len(plan.outputs)))]
        self._ports: dict[Input | Output | Status, Memory] = {**dict.fromkeys(ports), Status(): status}
        self._kernels = [_Kernels(plan, [next(chosen) for _ in steps.enqueued(plan)], workspace.queue)]
        """The last of these has the unchained launches, once a trace has needed them."""
        self.weights, self._streamed = hold_weights(program, workspace)
        self._uploading: deque[cl.Event] = deque()
        self._arguments: Arguments | None = None
        self._needs = {name: evaluator(needs) for name, needs in plan.stretches.items()}
        self._stretches: dict[str, int] = {}
        self.sizes: dict[str, int] = {}
        """This has the value of each symbol and each stretch."""
        self.blocks: tuple[Block, ...] = (*plan.arenas, *plan.images)

    def resize(self, sizes: general.Sizes) -> None:
        """Sets the values of a general plan's symbols for the runs that follow."""
        needed = {name: max(1, *evaluate(sizes)) for name, evaluate in self._needs.items()}
        if any(need > self._stretches.get(name, 0) for name, need in needed.items()):
            self._stretch(sizes, needed)
        self.sizes = {**sizes, **self._stretches}
        for kernels in self._kernels:
            kernels.open.update(self.sizes)

    def _stretch(self, sizes: general.Sizes, needed: dict[str, int]) -> None:
        roomy = dict(needed)
        for name, present in self._stretches.items():
            most = max(map(upper, self.plan.stretches[name]))
            roomy[name] = present if present >= needed[name] else min(most, math.ceil(needed[name] * HEADROOM))
        self._stretches = roomy if general.meets_guards(self.plan, {**sizes, **roomy}) else needed
        self.blocks = substituted((*self.plan.arenas, *self.plan.images), self._stretches)
        self.detach()

    def point_at(self, port: Input | Output, memory: Memory) -> None:
        """Gives an input or an output other memory."""
        self._ports[port] = memory
        for kernels in self._kernels:
            kernels.set(port, memory)

    def forget(self, port: Input | Output) -> None:
        """Lets go of a port's memory, which the runs that are enqueued keep. `point_at` must follow before the next."""
        self._ports[port] = None

    @functools.cached_property
    def _stage_calls(self) -> list[Call]:
        """There is one for each launch of a trace, which chains nothing."""
        if steps.chains(self.plan):
            chosen = self._workspace.chooser.choose([(self.plan, each) for each in steps.launches(self.plan)])
            self._kernels.append(_Kernels(self.plan, chosen, self._workspace.queue))
            self._kernels[-1].open.update(self.sizes)
            self.detach()
        return self._kernels[-1].replay.calls

    def attach(self) -> Arguments:
        """Points every kernel at the workspace's present arenas and images, unless they do already."""
        if self._arguments is None:
            arguments = Arguments(self, self._workspace, self._ports, self.weights, self._stretches)
            for kernels in self._kernels:
                for argument in kernels.places:
                    if (value := arguments.value(argument)) is not None or not self._is_image(argument):
                        kernels.set(argument, value)
            for step in self.plan.steps:  # so that a run has no sub-buffer to make
                if isinstance(step, Upload) and not self._goes_through_arena(step):
                    arguments.value(step.to)
                for argument in step.arguments if isinstance(step, HostCall) else ():
                    arguments.value(argument)
            self._arguments = arguments
        return self._arguments

    def _is_image(self, argument: Argument) -> bool:
        """Tells whether an argument is a port that a kernel cannot be given as null, until `point_at` comes."""
        ports = {Input: self.plan.inputs, Output: self.plan.outputs}.get(type(argument))
        return ports is not None and isinstance(ports[argument.index].layout, Texture)  # type: ignore[union-attr]

    def detach(self) -> None:
        self._arguments = None
        self._kernels[0].replay.note_change()  # A recording would keep the old memory alive.

    def enqueue(self) -> cl.Event | None:
        """Starts one run without waiting. Returns its last event, if it has any work."""
        queue = self._workspace.queue
        if self._streamed or self._functions:
            self.trace(queue)
            event = cl.enqueue_marker(queue)
            queue.flush()
            return event
        self.attach()
        return self._kernels[0].replay()

    def trace(self, queue: cl.CommandQueue, observer: Observer | None = None) -> list[Traced]:
        """Starts one run on any queue of the context, with its uploads and host calls. Returns its launches."""
        calls = iter(self._stage_calls)
        arguments = self.attach()
        # pyopencl blocks when the event of an unfinished upload is dropped.
        while self._uploading and self._uploading[0].command_execution_status <= 0:
            self._uploading.popleft()
        launches: list[Traced] = []
        uploads: list[cl.Event] = []
        for number, step in enumerate(steps.unchained(self.plan)):
            if isinstance(step, Upload):
                uploads.append(self._upload(step, queue, arguments))
                continue
            awaited = [uploads[index] for index in step.awaits]
            with nullcontext() if observer is None else observer(number, self):
                if isinstance(step, HostCall):
                    cl.enqueue_barrier(queue, wait_for=awaited)
                    memories = list(map(arguments.value, step.arguments))
                    host_calls.run(queue, substituted(step, self.sizes), self._functions[step.function], memories)
                elif all(step.global_size) and all((call := next(calls))[1]):
                    event = cl.enqueue_nd_range_kernel(queue, *call, None, awaited)
                    launches.append(Traced(call[0].function_name, step, self.sizes, event))
                elif awaited:
                    cl.enqueue_barrier(queue, wait_for=awaited)
        if uploads:
            cl.enqueue_barrier(queue, wait_for=uploads[-1:])
        return launches

    def _goes_through_arena(self, step: Upload) -> bool:
        """A driver that avoids sub-buffers can crash after a transfer to one, whatever target the plan is for."""
        return step.through_arena or "arena_offsets" in self._workspace.target.features

    def _upload(self, step: Upload, queue: cl.CommandQueue, arguments: Arguments) -> cl.Event:
        earlier = cl.enqueue_marker(queue)
        queue.flush()
        second = self._workspace.upload_queue
        if not step.weight.size:
            return earlier
        if self._goes_through_arena(step):
            to, offset = arguments.arenas[step.to.arena], step.to.offset
        else:
            to, offset = arguments.value(step.to), 0
        data = self._streamed[step.weight].data
        event = cl.enqueue_copy(second, to, data, dst_offset=offset, wait_for=[earlier], is_blocking=False)
        second.flush()
        self._uploading.append(event)
        return event
