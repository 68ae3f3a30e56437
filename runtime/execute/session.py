"""Runs a plan on numpy arrays, through device memory of its own for the inputs and outputs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import pyopencl as cl

from texelc.runtime.common import forks
from texelc.runtime.common.progress import Progress
from texelc.runtime.execute.arguments import Memory
from texelc.runtime.execute.executable import Observer
from texelc.runtime.execute.runner import Runner
from texelc.runtime.execute.status import Overflow, StatusBuffer
from texelc.runtime.execute.workspace import Held, Workspace
from texelc.runtime.format import general, steps
from texelc.runtime.format.growth import HEADROOM
from texelc.runtime.format.layouts import byte_range, image_for
from texelc.runtime.format.plan import Input, Launch, Output, Port, Program, Strided, Texture, Weight
from texelc.runtime.format.signature import Carried
from texelc.runtime.opencl import images
from texelc.runtime.opencl.buffers import allocate
from texelc.runtime.opencl.host_memory import Stages, as_bytes
from texelc.runtime.sizes.dim import at, symbols_in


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
    _launch: Launch | None = field(default=None, repr=False, compare=False)


class DeviceCopies(Protocol):
    """It moves some of a run's tensors within the device, so that they do not pass through the host."""

    def fill(self, port: Port, memory: Memory) -> cl.Event | None:
        """Starts to copy an input into `memory`. Returns None if the input is to come from its host array."""

    def keep(self, port: Port, memory: Memory) -> cl.Event | None:
        """Starts to copy an output out of `memory`. Returns None if the run is to return it as a host array."""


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
        """The memory of the ports in `state` comes from `lend`."""
        plan, self._queue, self.workspace = program.plan, workspace.queue, workspace
        self._largest = workspace.target.max_allocation
        self.status = StatusBuffer(self._queue, plan.checks)
        self._stages = Stages(self._queue)
        forks.never_free_in_child(self)  # A better plan may replace it there.
        self._runner = Runner(program, workspace, self.status, progress)
        read = ((call, each) for call in steps.calls(plan) for each in steps.arguments(call.plan))
        used = {Input(call.inputs[each.index]) for call, each in read if isinstance(each, Input)}
        inputs, outputs = {each.input for each in state}, {each.output for each in state}
        self._journals = {name for each in state for name in each.journal}
        self._may_stop_early = steps.has_flow(plan) or bool(program.functions)
        self.may_fail = self._may_stop_early or bool(plan.checks)
        self._lent: Mapping[Input | Output, Memory] = {}
        self._ports: dict[Input | Output, Port] = {
            **{Input(n): port for n, port in enumerate(plan.inputs) if Input(n) in used and port.name not in inputs},
            **{Output(n): port for n, port in enumerate(plan.outputs) if port.name not in outputs},
        }
        given = set(general.symbols_of(plan))
        self._memory: dict[Input | Output, Memory] = {
            place: None for place, port in self._ports.items() if given.issuperset(symbols_in(port.shape))
        }
        """The runner holds the memory of the other outputs, whose sizes depend on data."""
        self._sizes: general.Sizes | None = None

    @property
    def weights(self) -> dict[Weight, Held]:
        return self._runner.weights

    @property
    def sizes(self) -> general.Sizes:
        """The symbols had these values in the last run."""
        return self._runner.sizes

    def port(self, place: Input | Output) -> Port:
        """Returns a port at the present sizes."""
        return general.port_at(self._ports[place], self.sizes)

    def is_loaded(self, sizes: general.Sizes) -> bool:
        return sizes == self._sizes or self._runner.is_loaded(sizes)

    def load(self, sizes: general.Sizes) -> None:
        """Builds what a run needs at these sizes. Other threads may run the session meanwhile."""
        self._runner.load(sizes)

    def resize(self, sizes: general.Sizes) -> None:
        """Sets the values of the plan's symbols for the runs that follow."""
        if sizes == self._sizes:
            return
        self._sizes = None
        self._runner.resize(sizes)
        ports = {key: general.port_at(self._ports[key], sizes) if sizes else self._ports[key] for key in self._memory}
        for place, port in ports.items():
            if not _has_room(self._memory[place], port):
                self._grow(place, port)
        placed = {place: (ports[place], memory) for place, memory in self._memory.items()}
        self._inputs = [pair for place, pair in placed.items() if isinstance(place, Input) and all(pair[0].shape)]
        self._outputs = {place: pair for place, pair in placed.items() if isinstance(place, Output)}
        self._sizes = sizes

    def lend(self, memories: Mapping[Input | Output, Memory]) -> None:
        """Points the ports of the state at some memory."""
        earlier, self._lent = self._lent, {}
        for place, memory in () if memories is earlier else memories.items():
            if earlier.get(place) is not memory:
                self._runner.point_at(place, memory)
        self._lent = memories

    @property
    def activation_bytes(self) -> int:
        """Its arenas and images take so much at the present sizes."""
        return self._runner.activation_bytes

    def _grow(self, place: Input | Output, port: Port) -> None:
        if self._memory[place] is None or isinstance(port.layout, Texture):
            memory = port_memory(self._queue.context, port)
        else:
            size = byte_range(port)[1]
            memory = allocate(self._queue.context, max(size, min(int(size * HEADROOM), self._largest)))
        self._memory[place] = memory
        self._runner.point_at(place, memory)

    def run(
        self, feeds: Mapping[str, np.ndarray], observer: Observer | None = None, copies: DeviceCopies | None = None
    ) -> dict[str, np.ndarray]:
        queue = self._queue
        # Dropping the event of a transfer waits for it, so all are kept until the end.
        transfers = [
            (copies and copies.fill(port, memory)) or self._write(port, memory, feeds[port.name])
            for port, memory in self._inputs
        ]
        self._clear_journals()
        if observer is None:
            self._runner.enqueue()
        else:
            self._runner.trace(queue, observer)
        reads, results, staged = self.status.fetch(queue), {}, []
        for port, memory in self._results():
            if port.name in self._journals:
                continue
            if copies and (kept := copies.keep(port, memory)):
                reads.append(kept)
            elif port.layout is None:
                results[port.name] = array = np.empty(port.shape, port.dtype)
                if array.size:
                    data = as_bytes(array)
                    if (stage := self._stages.of(port.name, data.size, is_output=True)) is not None:
                        staged.append((data, stage))
                    reads.append(cl.enqueue_copy(queue, data if stage is None else stage, memory, is_blocking=False))
            else:
                results[port.name] = _read_laid_out(queue, port, memory)
        if reads:
            reads[-1].wait()
        else:
            queue.finish()
        del transfers
        for data, stage in staged:
            data[...] = stage
        with suppress(Overflow) if observer else nullcontext():  # An observer wants to see what became of it.
            self.status.check()
        return results

    def _write(self, port: Port, memory: Memory, array: np.ndarray) -> cl.Event:
        data = as_stored(port, array)
        if isinstance(port.layout, Texture):
            region = data.shape[1::-1]
            return cl.enqueue_copy(self._queue, memory, data, origin=(0, 0), region=region, is_blocking=False)
        if (stage := self._stages.of(port.name, data.size, is_output=False)) is not None:
            stage[...] = data
        return cl.enqueue_copy(self._queue, memory, data if stage is None else stage, is_blocking=False)

    def enqueue_on(self, memories: Mapping[Input | Output, Memory]) -> cl.Event | None:
        """Starts one run in which some ports lie in the caller's memory. `status` then tells how it went."""
        self._clear_journals()
        try:
            for place, memory in memories.items():
                self._runner.point_at(place, memory)
            return self._runner.enqueue()
        finally:
            for place in memories:
                self._runner.forget(place)
                if (own := self._memory.get(place)) is not None:
                    self._runner.point_at(place, own)

    def _clear_journals(self) -> None:
        for _, memory in self.journals().values() if self._may_stop_early else ():
            if memory is not None:
                cl.enqueue_fill_buffer(self._queue, memory, np.int8(-1), 0, memory.size)

    def journals(self) -> dict[str, tuple[Port, Memory]]:
        """Returns the journals of the last run. One that the run did not get to has offsets of -1."""
        return {port.name: (port, memory) for port, memory in self._outputs.values() if port.name in self._journals}

    def _results(self) -> Iterable[tuple[Port, Memory]]:
        """Returns each output of the run that has just been enqueued, with its memory."""
        if not self._may_stop_early:
            return self._outputs.values()
        return [
            self._outputs.get(place) or (general.port_at(port, self.sizes), self._runner.memory(place))
            for place, port in self._ports.items()
            if isinstance(place, Output)
        ]

    def profile(
        self, feeds: Mapping[str, np.ndarray], runs: int, undo: Callable[[], None] = lambda: None
    ) -> list[list[Timing]]:
        """Times every launch of each of several runs. `undo` is called after each, to restore the state."""
        self.run(feeds)
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        queue, timings = cl.CommandQueue(self._queue.context, self._queue.device, profiling), []
        for _ in range(runs):
            undo()
            self._queue.finish()
            timings.append(self._time(queue))
        undo()
        return timings

    def _time(self, queue: cl.CommandQueue) -> list[Timing]:
        try:
            traced = self._runner.trace(queue)
        finally:
            queue.finish()
        return [
            Timing(
                kernel=kernel,
                nodes=launch.nodes,
                start=(event.profile.start - traced[0].event.profile.start) * 1e-9,
                seconds=(event.profile.end - event.profile.start) * 1e-9,
                flops=at(launch.flops, sizes),
                traffic=at(launch.traffic, sizes),
                _launch=launch,
            )
            for kernel, launch, sizes, event in traced
        ]


def _elements(port: Port, layout: Strided, data: np.ndarray) -> np.ndarray:
    return np.ndarray(port.shape, port.dtype, data, layout.offset, layout.strides)


def as_stored(port: Port, array: np.ndarray) -> np.ndarray:
    """Returns an input as it lies in device memory: the texels of its image, or else its bytes."""
    if isinstance(port.layout, Texture):
        return images.pack(array, port.layout.dtype)
    if port.layout is None:
        return as_bytes(np.ascontiguousarray(array))
    data = np.zeros(byte_range(port)[1], np.uint8)
    _elements(port, port.layout, data)[...] = array
    return data


def _read_laid_out(queue: cl.CommandQueue, port: Port, memory: Memory) -> np.ndarray:
    if not isinstance(port.layout, Strided):
        return images.read(queue, memory, port.shape).astype(port.dtype, copy=False)
    data = np.empty(byte_range(port)[1], np.uint8)
    cl.enqueue_copy(queue, data, memory)
    return _elements(port, port.layout, data).copy()
