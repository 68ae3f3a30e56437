"""A plan on a device: one kernel object for each launch, with its arguments bound once."""

import functools
import math
from collections import deque
from collections.abc import Callable, Sequence

import pyopencl as cl

from texelc.runtime.build import programs
from texelc.runtime.common import progress
from texelc.runtime.common.errors import DeviceError
from texelc.runtime.execute import host_calls
from texelc.runtime.execute.arguments import Arguments, Memory
from texelc.runtime.execute.replay import Call, Replay
from texelc.runtime.execute.workspace import Workspace
from texelc.runtime.format import steps
from texelc.runtime.format.plan import HostCall, Launch, Plan, Program, Upload, Weight
from texelc.runtime.opencl import failures, invokers, vendors

Observer = Callable[[int, Arguments], None]
"""Gets the number of a step that was just enqueued, and what the plan's arguments stand for."""


class Executable:
    """Not safe to share between threads: its model holds the lock."""

    def __init__(
        self,
        program: Program,
        workspace: Workspace,
        inputs: Sequence[Memory],
        outputs: Sequence[Memory],
        progress: progress.Progress | None = None,
    ) -> None:
        self.plan = plan = program.plan
        self._workspace, self._functions = workspace, program.functions
        self._ports = inputs, outputs
        self._progress = progress
        self._launches = steps.enqueued(plan)
        self._calls = self._instantiate(self._launches)
        self._unchained: list[tuple[Call, Launch]] = []
        """The steps' own kernels, if a trace has needed them."""
        self._weights = {
            weight: workspace.weight(weight, program.weights[weight.key])
            for weight in steps.arguments(plan)
            if isinstance(weight, Weight)
        }
        self._streamed = {
            step.weight: workspace.weight(step.weight, program.weights[step.weight.key], on_host=True)
            for step in plan.steps
            if isinstance(step, Upload)
        }
        self._replay = Replay(workspace.queue, self._calls)
        self._uploading: deque[cl.Event] = deque()
        self._arguments: Arguments | None = None
        self.attach()

    def _instantiate(self, launches: Sequence[Launch]) -> list[Call]:
        numbers = list(dict.fromkeys(launch.kernel for launch in launches))
        kernels = [self.plan.kernels[number] for number in numbers]
        built = dict(zip(numbers, programs.build_all(self._workspace.queue, kernels, self._progress), strict=True))
        device = self._workspace.queue.device
        with invokers.deferred_invokers():
            return [
                (_instance(built[each.kernel], self.plan, each, device), each.global_size, each.local_size)
                for each in launches
            ]

    @functools.cached_property
    def _stage_calls(self) -> list[Call]:
        """There is one for each launch of a trace, which chains nothing."""
        if not steps.chains(self.plan):
            return self._calls
        launches = steps.launches(self.plan)
        calls = self._instantiate(launches)
        self._unchained = list(zip(calls, launches, strict=True))
        _set_arguments(self.attach(), self._unchained)
        return calls

    def attach(self) -> Arguments:
        """Points every kernel at the workspace's present arenas and images, unless they do already."""
        if self._arguments is None:
            arguments = Arguments(self, self._workspace, self._ports, self._weights)
            _set_arguments(arguments, [*zip(self._calls, self._launches, strict=True), *self._unchained])
            for step in self.plan.steps:  # so that a run has no sub-buffer to make
                if isinstance(step, Upload) and not self._goes_through_arena(step):
                    arguments.value(step.to)
                for argument in step.arguments if isinstance(step, HostCall) else ():
                    arguments.value(argument)
            self._arguments = arguments
        return self._arguments

    def detach(self) -> None:
        self._arguments = None

    def enqueue(self) -> cl.Event | None:
        """Starts one run without waiting. Returns its last event, if it has any work."""
        queue = self._workspace.queue
        if self._streamed or self._functions:
            self.trace(queue)
            event = cl.enqueue_marker(queue)
            queue.flush()
            return event
        self.attach()
        return self._replay()

    def trace(self, queue: cl.CommandQueue, observer: Observer | None = None) -> list[cl.Event]:
        """Starts one run on any queue of the context, with its uploads and host calls. Returns each launch's event."""
        arguments = self.attach()
        # pyopencl blocks when the event of an unfinished upload is dropped.
        while self._uploading and self._uploading[0].command_execution_status <= 0:
            self._uploading.popleft()
        launches: list[cl.Event] = []
        uploads: list[cl.Event] = []
        calls = iter(self._stage_calls)
        for number, step in enumerate(steps.unchained(self.plan)):
            if isinstance(step, Upload):
                uploads.append(self._upload(step, queue, arguments))
                continue
            awaited = [uploads[index] for index in step.awaits]
            if isinstance(step, HostCall):
                cl.enqueue_barrier(queue, wait_for=awaited)
                host_calls.run(queue, step, self._functions[step.function], list(map(arguments.value, step.arguments)))
            elif all(step.global_size):
                launches.append(cl.enqueue_nd_range_kernel(queue, *next(calls), None, awaited))
            if observer is not None:
                observer(number, arguments)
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


def _set_arguments(arguments: Arguments, calls: Sequence[tuple[Call, Launch]]) -> None:
    for (kernel, _, _), launch in calls:
        for index, value in enumerate(map(arguments.value, launch.arguments)):
            kernel.set_arg(index, value)


def _instance(program: programs.Built, plan: Plan, launch: Launch, device: cl.Device) -> cl.Kernel:
    """A user's kernel may not be what its op declares, and any kernel may need too many registers."""
    kernel = plan.kernels[launch.kernel]
    needed = len(launch.arguments)
    label = f'the kernel "{kernel.name}" of "{", ".join(launch.nodes[:1])}"'
    try:
        instance = cl.Kernel(program, kernel.name)
    except cl.LogicError:
        raise DeviceError(f"{label} is not in its source") from None
    if instance.num_args != needed:
        raise DeviceError(
            f"{label} has {instance.num_args} parameters, "
            f"but needs {needed}: one for each input, output and scratch buffer"
        )
    items = math.prod(launch.local_size or ())
    limit = instance.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device)
    if items > limit and vendors.vendor_of(device) is not vendors.NVIDIA:  # its driver answers less than it allows
        raise failures.GroupTooLarge(label, items, limit)
    return instance
