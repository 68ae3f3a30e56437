"""A plan on a device: one kernel object for each launch, with its arguments bound once."""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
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
    Launch,
    Output,
    Plan,
    PooledImage,
    Program,
    Scalar,
    Slice,
    Table,
    Texture,
    Upload,
    Weight,
    WholeArena,
)
from texelc.runtime.replay import Call, Replay
from texelc.runtime.sub_buffers import SubBuffers
from texelc.runtime.workspace import Workspace

Memory: TypeAlias = cl.MemoryObjectHolder | None
"""None stands for an empty tensor."""

_Value: TypeAlias = Memory | np.integer | bytes

Observer = Callable[[int, Sequence[Memory]], None]
"""Gets the number of a step that was just enqueued, and its arguments."""


@dataclass(frozen=True)
class _Dispatch:
    number: int
    arguments: tuple[Argument, ...]
    call: Call | HostCall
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
        self._progress = progress
        self._launches = footprint.enqueued(plan)
        self._calls = self._instantiate(self._launches)
        self._unchained: list[tuple[Call, Launch]] = []
        """The steps' own kernels, if a trace has needed them."""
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
        self._replay = Replay(workspace.queue, self._calls)
        self._uploading: deque[cl.Event] = deque()
        self._parts: dict[Argument, _Value] = {}
        self._arenas: list[cl.Buffer] = []
        self._images: list[cl.Image] = []
        self._is_attached = False
        self.attach()

    def _instantiate(self, launches: Sequence[Launch]) -> list[Call]:
        numbers = list(dict.fromkeys(launch.kernel for launch in launches))
        kernels = [self.plan.kernels[number] for number in numbers]
        built = dict(zip(numbers, programs.build_all(self._workspace.queue, kernels, self._progress), strict=True))
        with programs.deferred_invokers():
            return [
                (_instance(built[each.kernel], self.plan, each), each.global_size, each.local_size) for each in launches
            ]

    def _step_calls(self) -> list[Call]:
        """One for each step that launches, even if a run would chain it."""
        if not self.plan.chains:
            return self._calls
        launches = footprint.launches(self.plan)
        calls = self._instantiate(launches)
        self._unchained = list(zip(calls, launches, strict=True))
        self._set_arguments(self._unchained)
        return calls

    @functools.cached_property
    def _steps(self) -> list[_Dispatch | Upload]:
        """Finds the first launch that touches the destination of each upload."""
        steps: list[_Dispatch | Upload] = []
        pending: dict[int, Slice] = {}
        calls, uploads = iter(self._step_calls()), 0
        for number, step in enumerate(self.plan.steps):
            if isinstance(step, Upload) and step.weight.size:
                pending[uploads] = step.to
                uploads += 1
                steps.append(step)
            elif isinstance(step, HostCall) or (isinstance(step, Launch) and all(step.global_size)):
                awaits = tuple(index for index, to in pending.items() if _touches(step, to))
                pending = {index: to for index, to in pending.items() if index not in awaits}
                call = step if isinstance(step, HostCall) else next(calls)
                steps.append(_Dispatch(number, step.arguments, call, awaits))
        return steps

    def attach(self) -> None:
        """Points every kernel at the workspace's present arenas and images."""
        self.detach()
        self._arenas, self._images = self._workspace.reserve(self)
        self._set_arguments([*zip(self._calls, self._launches, strict=True), *self._unchained])
        for step in self.plan.steps:
            if isinstance(step, Upload) and not self._uploads_to_arena:
                self._part(step.to)
            elif isinstance(step, HostCall):
                self._memories(step)
        self._is_attached = True

    def _set_arguments(self, calls: Sequence[tuple[Call, Launch]]) -> None:
        for (kernel, _, _), launch in calls:
            for index, value in enumerate(self._values(launch)):
                kernel.set_arg(index, value)

    def detach(self) -> None:
        self._parts, self._arenas, self._images, self._is_attached = {}, [], [], False
        self._sub_buffers = SubBuffers(self._workspace.queue, self._workspace.target)

    def _values(self, launch: Launch) -> list[_Value]:
        """What a launch's kernel takes."""
        if not self.plan.kernels[launch.kernel].takes_offsets:
            return [self._part(argument) for argument in launch.arguments]
        values, offsets = [], []
        for argument in launch.arguments:
            if isinstance(argument, Slice):
                values.append(self._arenas[argument.arena])
                offsets.append(argument.offset)
            else:
                values.append(self._part(argument))
                offsets += [0] * _is_buffer(argument, self.plan)
        return [*values, *map(np.uint64, offsets)]

    def _part(self, argument: Argument) -> _Value:
        if argument not in self._parts:
            self._parts[argument] = self._resolve(argument)
        return self._parts[argument]

    def _resolve(self, argument: Argument) -> _Value:
        arenas, images = self._arenas, self._images
        match argument:
            case Input(index):
                return self._inputs[index]
            case Output(index):
                return self._outputs[index]
            case Slice(arena, offset, size):
                return self._sub_buffers.create(arenas[arena], offset, size) if size else None
            case WholeArena(index):
                return arenas[index]
            case PooledImage(index):
                return images[index]
            case ArenaImage(arena, offset, pitch, image):
                buffer = self._sub_buffers.create(arenas[arena], offset, pitch * image.height)
                return textures.create_over(buffer, image, pitch)
            case Weight():
                return self._weights[argument].data
            case Scalar(value):
                return np.int32(value)
            case Table(values):
                return np.array(values, np.int64).tobytes()

    def enqueue(self) -> cl.Event | None:
        """Starts one run without waiting. Returns its last event, if it has any work."""
        queue = self._workspace.queue
        if self._streamed or self._functions:
            self.trace(queue)
            event = cl.enqueue_marker(queue)
            queue.flush()
            return event
        if not self._is_attached:
            self.attach()
        return self._replay()

    def trace(self, queue: cl.CommandQueue, observer: Observer | None = None) -> list[cl.Event]:
        """Starts one run on any queue of the context, with its uploads and host calls. Returns each launch's event."""
        if not self._is_attached:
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
                host_calls.run(queue, step.call, self._functions[step.call.function], self._memories(step))
            else:
                launches.append(cl.enqueue_nd_range_kernel(queue, *step.call, None, awaited))
            if observer is not None:
                observer(step.number, self._memories(step))
        if uploads:
            cl.enqueue_barrier(queue, wait_for=uploads[-1:])
        return launches

    def _memories(self, step: _Dispatch | HostCall) -> list[Memory]:
        return [self._part(argument) for argument in step.arguments]

    @functools.cached_property
    def _uploads_to_arena(self) -> bool:
        """Uploads address an arena as the kernels do, but never through a sub-buffer on a driver that avoids them."""
        return "arena_offsets" in self._workspace.target.features or any(k.takes_offsets for k in self.plan.kernels)

    def _upload(self, step: Upload, queue: cl.CommandQueue) -> cl.Event:
        earlier = cl.enqueue_marker(queue)
        queue.flush()
        second = self._workspace.upload_queue
        if self._uploads_to_arena:
            to, offset = self._arenas[step.to.arena], step.to.offset
        else:
            to, offset = self._part(step.to), 0
        data = self._streamed[step.weight].data
        event = cl.enqueue_copy(second, to, data, dst_offset=offset, wait_for=[earlier], is_blocking=False)
        second.flush()
        self._uploading.append(event)
        return event


def _is_buffer(argument: Argument, plan: Plan) -> bool:
    match argument:
        case Input(index):
            return not isinstance(plan.inputs[index].layout, Texture)
        case Output(index):
            return not isinstance(plan.outputs[index].layout, Texture)
        case Weight(image=image):
            return image is None
    return isinstance(argument, Slice)


def _instance(program: programs.Built, plan: Plan, launch: Launch) -> cl.Kernel:
    """A user's kernel may not be what its op declares."""
    kernel = plan.kernels[launch.kernel]
    needed = sum(1 + (kernel.takes_offsets and _is_buffer(each, plan)) for each in launch.arguments)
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
    return instance


def _touches(step: Launch | HostCall, to: Slice) -> bool:
    return any(
        part.arena == to.arena and part.offset < to.offset + to.size and to.offset < footprint.arena_range(part).stop
        for part in step.arguments
        if isinstance(part, Slice | ArenaImage)
    )
