"""Runs a plan on numpy arrays, through device memory of its own for the inputs and outputs."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyopencl as cl

from texelc.runtime.common.progress import Progress
from texelc.runtime.execute.arguments import Memory
from texelc.runtime.execute.executable import Executable, Observer
from texelc.runtime.execute.workspace import Workspace
from texelc.runtime.format import steps
from texelc.runtime.format.layouts import byte_range, image_for
from texelc.runtime.format.plan import Input, Port, Program, Strided, Texture
from texelc.runtime.opencl import images
from texelc.runtime.opencl.buffers import allocate


@dataclass(frozen=True)
class Timing:
    """One launch, as the driver's events timed it."""

    kernel: str
    nodes: tuple[str, ...]
    start: float
    """Seconds since the first launch started."""
    seconds: float
    flops: int
    traffic: int
    """Bytes of the tensors that it reads and writes."""


def port_memory(context: cl.Context, port: Port) -> Memory:
    if isinstance(port.layout, Texture):
        return images.create(context, image_for(port.shape, port.layout.dtype))
    return allocate(context, byte_range(port)[1])


class Session:
    def __init__(self, program: Program, workspace: Workspace, progress: Progress | None) -> None:
        plan, self._queue = program.plan, workspace.queue
        used = set(steps.arguments(plan))
        inputs = [
            port_memory(self._queue.context, port) if Input(index) in used else None
            for index, port in enumerate(plan.inputs)
        ]
        outputs = [port_memory(self._queue.context, port) for port in plan.outputs]
        self._executable = Executable(program, workspace, inputs, outputs, progress)
        self._inputs = [pair for pair in zip(plan.inputs, inputs, strict=True) if pair[1] is not None]
        self._outputs = list(zip(plan.outputs, outputs, strict=True))

    def run(self, feeds: Mapping[str, np.ndarray], observer: Observer | None = None) -> dict[str, np.ndarray]:
        queue = self._queue
        # Dropping the event of a transfer waits for it, so all are kept until the end.
        transfers = [_write(queue, port, memory, feeds[port.name]) for port, memory in self._inputs]
        if observer is None:
            self._executable.enqueue()
        else:
            self._executable.trace(queue, observer)
        results = {}
        for port, memory in self._outputs:
            if port.layout is None:
                results[port.name] = array = np.empty(port.shape, port.dtype)
                if memory is not None:
                    transfers.append(cl.enqueue_copy(queue, array, memory, is_blocking=False))
            else:
                results[port.name] = _read_laid_out(queue, port, memory)
        if transfers:
            transfers[-1].wait()
        return results

    def profile(self, feeds: Mapping[str, np.ndarray], runs: int) -> list[list[Timing]]:
        """Times every launch of each of several runs."""
        self.run(feeds)
        self._queue.finish()
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        queue = cl.CommandQueue(self._queue.context, self._queue.device, profiling)
        return [self._time(queue) for _ in range(runs)]

    def _time(self, queue: cl.CommandQueue) -> list[Timing]:
        plan = self._executable.plan
        try:
            events = self._executable.trace(queue)
        finally:
            queue.finish()
        return [
            Timing(
                kernel=plan.kernels[launch.kernel].name,
                nodes=launch.nodes,
                start=(event.profile.start - events[0].profile.start) * 1e-9,
                seconds=(event.profile.end - event.profile.start) * 1e-9,
                flops=launch.flops,
                traffic=launch.traffic,
            )
            for launch, event in zip(steps.launches(plan), events, strict=True)
        ]


def _elements(port: Port, layout: Strided, data: np.ndarray) -> np.ndarray:
    return np.ndarray(port.shape, port.dtype, data, layout.offset, layout.strides)


def _write(queue: cl.CommandQueue, port: Port, memory: Memory, array: np.ndarray) -> cl.Event:
    if isinstance(port.layout, Texture):
        texels = images.pack(array, port.layout.dtype)
        region = texels.shape[1::-1]
        return cl.enqueue_copy(queue, memory, texels, origin=(0, 0), region=region, is_blocking=False)
    if port.layout is None:
        data = np.ascontiguousarray(array)
    else:
        data = np.zeros(byte_range(port)[1], np.uint8)
        _elements(port, port.layout, data)[...] = array
    return cl.enqueue_copy(queue, memory, data, is_blocking=False)


def _read_laid_out(queue: cl.CommandQueue, port: Port, memory: Memory) -> np.ndarray:
    if not isinstance(port.layout, Strided):
        return images.read(queue, memory, port.shape).astype(port.dtype, copy=False)
    data = np.empty(byte_range(port)[1], np.uint8)
    cl.enqueue_copy(queue, data, memory)
    return _elements(port, port.layout, data).copy()
