"""Tensors that stay in OpenCL buffers between runs, and runs of a `Model` that read and write them."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import pyopencl as cl
from pyopencl.tools import ImmediateAllocator, MemoryPool

from texelc.runtime.common import forks
from texelc.runtime.execute.arguments import Memory
from texelc.runtime.format.layouts import Shape
from texelc.runtime.format.plan import Port
from texelc.runtime.model import Model
from texelc.runtime.opencl.host_memory import as_bytes
from texelc.runtime.state import State

LEAST_BYTES = 4096
"""A smaller tensor is kept on the host. It takes no longer to upload than to copy, and its value may decide a shape."""
_POOL_SLACK = 3
"""A pool frees its idle buffers once it holds so many times the most bytes that were ever in use."""


@dataclass(eq=False, slots=True)
class DeviceTensor:
    """A tensor at the start of a buffer. Its elements do not change while this object lives."""

    queue: cl.CommandQueue
    memory: Memory
    shape: Shape
    dtype: np.dtype
    stored: np.dtype
    """The buffer holds the elements in this type."""
    outermost: int = 0
    """The buffer holds this axis outermost, and the others in their order."""
    origin: object = None
    """For a cache, this identifies the run that gave it."""

    @property
    def stored_bytes(self) -> int:
        return math.prod(self.shape) * self.stored.itemsize

    def lies_like(self, queue: cl.CommandQueue, stored: np.dtype, outermost: int) -> bool:
        """Tells whether a copy on `queue` gives the tensor in some type and order."""
        return (self.stored, self.outermost) == (stored, outermost) and self.queue.context == queue.context

    def read_into(self, array: np.ndarray) -> None:
        """Copies the elements to a contiguous array of the same shape and type."""
        forks.check_driver()
        if self.stored == self.dtype and not self.outermost:
            cl.enqueue_copy(self.queue, as_bytes(array), self.memory)
        else:
            moved = np.moveaxis(array, self.outermost, 0)
            cl.enqueue_copy(self.queue, as_bytes(held := np.empty(moved.shape, self.stored)), self.memory)
            moved[...] = held


Tensor = np.ndarray | DeviceTensor


def on_host(tensor: Tensor) -> np.ndarray:
    if isinstance(tensor, np.ndarray):
        return tensor
    tensor.read_into(array := np.empty(tensor.shape, tensor.dtype))
    return array


class Buffers:
    """It hands out device memory, and reuses what is dropped, so that a warm run allocates none."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self.queue, self._pool = queue, MemoryPool(ImmediateAllocator(queue), 2)
        self._peak = 0
        forks.never_free_in_child(self)

    def allocate(self, size: int) -> Memory:
        memory = self._pool.allocate(size)
        self._peak = max(self._peak, self._pool.active_bytes)
        if self._pool.managed_bytes > _POOL_SLACK * self._peak:
            self._pool.free_held()
        return memory

    def upload(self, array: np.ndarray) -> DeviceTensor:
        cl.enqueue_copy(self.queue, memory := self.allocate(array.nbytes), as_bytes(array))
        return DeviceTensor(self.queue, memory, array.shape, array.dtype, array.dtype)


class _Copies:
    """It copies the tensors of one run into and out of the model's own memory, within the device."""

    def __init__(self, buffers: Buffers, inputs: Mapping[str, DeviceTensor], staying: Collection[str]) -> None:
        self._buffers, self._inputs, self._staying = buffers, inputs, staying
        self.outputs: dict[str, DeviceTensor] = {}

    def fill(self, port: Port, memory: Memory) -> cl.Event | None:
        if (tensor := self._inputs.get(port.name)) is None:
            return None
        return cl.enqueue_copy(self._buffers.queue, memory, tensor.memory, byte_count=tensor.stored_bytes)

    def keep(self, port: Port, memory: Memory) -> cl.Event | None:
        queue, dtype = self._buffers.queue, np.dtype(port.dtype)
        if port.name not in self._staying or (size := math.prod(port.shape) * dtype.itemsize) < LEAST_BYTES:
            return None
        self.outputs[port.name] = kept = DeviceTensor(queue, self._buffers.allocate(size), port.shape, dtype, dtype)
        return cl.enqueue_copy(queue, kept.memory, memory, byte_count=size)


def run(
    model: Model, buffers: Buffers, inputs: Mapping[str, Tensor], staying: Collection[str], state: State | None = None
) -> dict[str, Tensor]:
    """Runs a model on tensors of either kind. The outputs in `staying` stay on the device, unless they are small."""
    arrays, resident = {}, {}
    for name, tensor in inputs.items():
        if isinstance(tensor, np.ndarray):
            arrays[name] = tensor
        elif tensor.lies_like(buffers.queue, tensor.dtype, 0) and tensor.stored_bytes >= LEAST_BYTES:
            # The model needs only the shape and the type of this one.
            resident[name], arrays[name] = tensor, np.broadcast_to(np.zeros((), tensor.dtype), tensor.shape)
        else:
            arrays[name] = on_host(tensor)
    if not resident and not staying:
        return dict(model.run(arrays, state))
    copies = _Copies(buffers, resident, staying)
    results = model.run(arrays, state, _copies=copies)
    return {**copies.outputs, **results}
