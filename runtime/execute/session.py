"""Runs a plan on numpy arrays, through device memory of its own for the inputs and outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyopencl as cl

from texelc.runtime.build import programs
from texelc.runtime.common.progress import Progress
from texelc.runtime.execute.arguments import Memory
from texelc.runtime.execute.executable import HEADROOM, Executable, Observer
from texelc.runtime.execute.workspace import Held, Workspace, activation_bytes
from texelc.runtime.format import general, steps
from texelc.runtime.format.layouts import byte_range, image_for
from texelc.runtime.format.plan import Carried, Input, Output, Port, Program, Strided, Texture, Weight
from texelc.runtime.opencl import images
from texelc.runtime.opencl.buffers import allocate
from texelc.runtime.sizes.dim import at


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


def _has_room(memory: Memory, port: Port) -> bool:
    if not isinstance(port.layout, Texture):
        return byte_range(port)[1] <= (0 if memory is None else memory.size)
    needed = image_for(port.shape, port.layout.dtype)
    return isinstance(memory, cl.Image) and memory.width >= needed.width and memory.height >= needed.height


class Session:
    def __init__(
        self, program: Program, workspace: Workspace, progress: Progress | None, state: Sequence[Carried] = ()
    ) -> None:
        """It builds the kernels of every tier, so that no later size has to wait for the driver.

        The memory of the ports in `state` comes from `lend`.
        """
        self._plan, self._queue = plan, queue = program.plan, workspace.queue
        self._largest = workspace.target.max_allocation
        tiers = [general.with_ports(plan, tier) for tier in general.tiers_of(plan)]
        if plan.tiers:
            kernels = (tier.kernels[launch.kernel] for tier in tiers for launch in steps.enqueued(tier))
            programs.build_all(queue, list(dict.fromkeys(kernels)), progress)
        empty = [None] * len(plan.inputs), [None] * len(plan.outputs)
        self._tiers = [Executable(replace(program, plan=tier), workspace, *empty, progress) for tier in tiers]
        self._executable = self._tiers[0]
        used = {argument for tier in tiers for argument in steps.arguments(tier)}
        inputs, outputs = {each.input for each in state}, {each.output for each in state}
        self._lent: dict[Input | Output, Memory] = {}
        self._ports: dict[Input | Output, Port] = {
            **{Input(n): port for n, port in enumerate(plan.inputs) if Input(n) in used and port.name not in inputs},
            **{Output(n): port for n, port in enumerate(plan.outputs) if port.name not in outputs},
        }
        self._memory: dict[Input | Output, Memory] = dict.fromkeys(self._ports)
        self._sizes: general.Sizes | None = None
        if not general.symbols_of(plan):
            self.resize({})

    @property
    def weights(self) -> dict[Weight, Held]:
        return {weight: held for tier in self._tiers for weight, held in tier.weights.items()}

    def resize(self, sizes: general.Sizes) -> None:
        """Sets the values of the plan's symbols for the runs that follow."""
        if sizes == self._sizes:
            return
        self._sizes = None
        ports = {place: general.port_at(port, sizes) if sizes else port for place, port in self._ports.items()}
        for place, port in ports.items():
            if not _has_room(self._memory[place], port):
                self._grow(place, port)
        placed = [(isinstance(place, Input), ports[place], memory) for place, memory in self._memory.items()]
        self._inputs = [(port, memory) for is_input, port, memory in placed if is_input and all(port.shape)]
        self._outputs = [(port, memory) for is_input, port, memory in placed if not is_input]
        if sizes:
            self._executable = self._tiers[general.tier_at(self._plan, sizes)]
            self._executable.resize(sizes)
        self._sizes = sizes

    def lend(self, memories: Mapping[Input | Output, Memory]) -> None:
        """Points the ports of the state at some memory."""
        for place, memory in memories.items():
            if self._lent.get(place) is not memory:
                self._lent[place] = memory
                for tier in self._tiers:
                    tier.point_at(place, memory)

    @property
    def activation_bytes(self) -> int:
        """Its arenas and images take so much at the present sizes."""
        return sum(map(activation_bytes, self._executable.blocks))

    def _grow(self, place: Input | Output, port: Port) -> None:
        if self._memory[place] is None or isinstance(port.layout, Texture):
            memory = port_memory(self._queue.context, port)
        else:
            size = byte_range(port)[1]
            memory = allocate(self._queue.context, max(size, min(int(size * HEADROOM), self._largest)))
        self._memory[place] = memory
        for tier in self._tiers:
            tier.point_at(place, memory)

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
                if array.size:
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
                flops=at(launch.flops, self._executable.sizes),
                traffic=at(launch.traffic, self._executable.sizes),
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
