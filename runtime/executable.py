"""A plan on a device: one kernel object for each launch, with its arguments bound once."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeAlias

import numpy as np
import pyopencl as cl

from texelc.runtime import footprint, host_calls, programs, textures
from texelc.runtime.errors import DeviceError
from texelc.runtime.plan import (
    ArenaImage,
    Argument,
    HostCall,
    Input,
    Kernel,
    Launch,
    Output,
    PooledImage,
    Program,
    Scalar,
    Slice,
    Upload,
    Weight,
)
from texelc.runtime.workspace import Workspace

Memory: TypeAlias = cl.MemoryObjectHolder | None
"""None stands for an empty tensor."""

_Call: TypeAlias = tuple[cl.Kernel, tuple[int, ...], tuple[int, ...] | None]

_FLUSH_AFTER = (1, 4, 16)
"""A driver may hold commands back until a flush. Early ones let it work while the rest are enqueued."""
_FLUSH_EVERY = 64


@dataclass(frozen=True)
class _Dispatch:
    call: _Call | HostCall
    awaits: tuple[int, ...]
    """The uploads that must be complete, by their position among the uploads."""


class Executable:
    """Not safe to share between threads: its model holds the lock."""

    def __init__(
        self,
        program: Program,
        workspace: Workspace,
        inputs: Sequence[Memory],
        outputs: Sequence[Memory],
        progress: programs.Progress | None = None,
    ) -> None:
        self.plan = plan = program.plan
        self._workspace, self._functions = workspace, program.functions
        self._inputs, self._outputs = inputs, outputs
        self._launches = footprint.launches(plan)
        built = programs.build_all(workspace.queue, plan.kernels, progress)
        with programs.deferred_invokers():
            self._calls: list[_Call] = [
                (_instance(built[each.kernel], plan.kernels[each.kernel], each), each.global_size, each.local_size)
                for each in self._launches
            ]
        self._weights = {
            weight: workspace.weight(weight, program.weights[weight.key])
            for weight in footprint.arguments(plan)
            if isinstance(weight, Weight)
        }
        self._streamed = {
            step.weight: workspace.weight(step.weight, program.weights[step.weight.key], on_host=True)
            for step in plan.steps
            if isinstance(step, Upload)
        }
        self._batches = _batches(self._calls)
        self._steps = self._order_steps()
        self._uploading: deque[cl.Event] = deque()
        self._parts: dict[Argument, Memory] | None = None
        self.attach()

    def _order_steps(self) -> list[_Dispatch | Upload]:
        """Finds the first launch that touches the destination of each upload."""
        steps: list[_Dispatch | Upload] = []
        pending: dict[int, Slice] = {}
        calls, uploads = iter(self._calls), 0
        for step in self.plan.steps:
            if isinstance(step, Upload) and step.weight.size:
                pending[uploads] = step.to
                uploads += 1
                steps.append(step)
            elif isinstance(step, HostCall) or (isinstance(step, Launch) and all(step.global_size)):
                awaits = tuple(index for index, to in pending.items() if _touches(step, to))
                pending = {index: to for index, to in pending.items() if index not in awaits}
                steps.append(_Dispatch(step if isinstance(step, HostCall) else next(calls), awaits))
        return steps

    def attach(self) -> None:
        """Points every kernel at the workspace's present arenas and images."""
        arenas, images = self._workspace.reserve(self)
        destinations = [step.to for step in self._steps if isinstance(step, Upload)]
        parts = {
            argument: self._resolve(argument, arenas, images)
            for argument in dict.fromkeys([*footprint.arguments(self.plan), *destinations])
        }
        for (kernel, _, _), launch in zip(self._calls, self._launches, strict=True):
            for index, argument in enumerate(launch.arguments):
                kernel.set_arg(index, parts[argument])
        self._parts = parts

    def detach(self) -> None:
        self._parts = None

    def _resolve(self, argument: Argument, arenas: list[cl.Buffer], images: list[cl.Image]) -> Memory | np.int32:
        match argument:
            case Input(index):
                return self._inputs[index]
            case Output(index):
                return self._outputs[index]
            case Slice(arena, offset, size):
                return arenas[arena].get_sub_region(offset, size) if size else None
            case PooledImage(index):
                return images[index]
            case ArenaImage(arena, offset, pitch, image):
                buffer = arenas[arena].get_sub_region(offset, pitch * image.height)
                return textures.create_over(buffer, image, pitch)
            case Weight():
                return self._weights[argument].data
            case Scalar(value):
                return np.int32(value)

    def enqueue(self) -> cl.Event | None:
        """Starts one run without waiting. Returns its last event, if it has any work."""
        queue = self._workspace.queue
        if self._streamed or self._functions:
            self.trace(queue)
            event = cl.enqueue_marker(queue)
            queue.flush()
            return event
        if self._parts is None:
            self.attach()
        event, launch, flush = None, cl.enqueue_nd_range_kernel, queue.flush
        for batch in self._batches:
            for kernel, global_size, local_size in batch:
                event = launch(queue, kernel, global_size, local_size)
            flush()
        return event

    def trace(self, queue: cl.CommandQueue) -> list[cl.Event]:
        """Starts one run on any queue of the context, with its uploads and host calls. Returns each launch's event."""
        if self._parts is None:
            self.attach()
        # pyopencl blocks when the event of an unfinished upload is dropped.
        while self._uploading and self._uploading[0].command_execution_status <= 0:
            self._uploading.popleft()
        launches: list[cl.Event] = []
        uploads: list[cl.Event] = []
        for step in self._steps:
            if isinstance(step, Upload):
                uploads.append(self._upload(step, queue))
                continue
            awaited = [uploads[index] for index in step.awaits]
            if isinstance(step.call, HostCall):
                cl.enqueue_barrier(queue, wait_for=awaited)
                memories = [(self._parts or {})[argument] for argument in step.call.arguments]
                host_calls.run(queue, step.call, self._functions[step.call.function], memories)
            else:
                launches.append(cl.enqueue_nd_range_kernel(queue, *step.call, None, awaited))
        if uploads:
            cl.enqueue_barrier(queue, wait_for=uploads[-1:])
        return launches

    def _upload(self, step: Upload, queue: cl.CommandQueue) -> cl.Event:
        earlier = cl.enqueue_marker(queue)
        queue.flush()
        second = self._workspace.upload_queue
        to, data = (self._parts or {})[step.to], self._streamed[step.weight].data
        event = cl.enqueue_copy(second, to, data, wait_for=[earlier], is_blocking=False)
        second.flush()
        self._uploading.append(event)
        return event


def _instance(program: programs.Built, kernel: Kernel, launch: Launch) -> cl.Kernel:
    """A user's kernel may not be what its op declares."""
    label = f'the kernel "{kernel.name}" of "{", ".join(launch.nodes[:1])}"'
    try:
        instance = cl.Kernel(program, kernel.name)
    except cl.LogicError:
        raise DeviceError(f"{label} is not in its source") from None
    if instance.num_args != len(launch.arguments):
        raise DeviceError(
            f"{label} has {instance.num_args} parameters, "
            f"but needs {len(launch.arguments)}: one for each input, output and scratch buffer"
        )
    return instance


def _batches(calls: list[_Call]) -> list[list[_Call]]:
    cuts = [0, *_FLUSH_AFTER, *range(_FLUSH_EVERY, len(calls), _FLUSH_EVERY), len(calls)]
    return [calls[start:end] for start, end in pairwise(cuts) if calls[start:end]]


def _touches(step: Launch | HostCall, to: Slice) -> bool:
    return any(
        part.arena == to.arena and part.offset < to.offset + to.size and to.offset < footprint.arena_range(part).stop
        for part in step.arguments
        if isinstance(part, Slice | ArenaImage)
    )
