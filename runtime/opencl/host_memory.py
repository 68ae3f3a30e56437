"""Host arrays that a device uses in place, or copies as fast as it can."""

import math
from contextlib import suppress

import numpy as np
import pyopencl as cl

from texelc.runtime.format.layouts import Shape
from texelc.runtime.opencl import devices
from texelc.runtime.opencl.buffers import allocate, allocate_on_host

_PAGE = 4096


def address(array: np.ndarray) -> int:
    return int(array.ctypes.data)


def _mapped(queue: cl.CommandQueue, buffer: cl.Buffer) -> np.ndarray:
    """The array keeps the mapping, and the mapping keeps the buffer."""
    return cl.enqueue_map_buffer(queue, buffer, cl.map_flags.READ | cl.map_flags.WRITE, 0, (buffer.size,), np.uint8)[0]


def empty(queue: cl.CommandQueue, shape: Shape, dtype: str) -> np.ndarray:
    """Page-aligned memory where the device shares the host's, and pinned memory elsewhere."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size and not devices.shares_host_memory(queue.device):
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR
        data = _mapped(queue, allocate_on_host(queue, size) or cl.Buffer(queue.context, flags, size))
    else:
        block = np.empty(size + _PAGE, np.uint8)
        start = -address(block) % _PAGE
        data = block[start : start + size]
    return np.ndarray(shape, dtype, data)


def quick_to_upload(queue: cl.CommandQueue, data: np.ndarray) -> np.ndarray:
    """A pinned copy of some bytes, if that costs the device no memory. Otherwise the bytes themselves."""
    with suppress(cl.Error):  # a system pins only so much
        if buffer := allocate_on_host(queue, data.size):
            pinned = _mapped(queue, buffer)
            pinned[...] = data
            return pinned
    return data


def copy_reason(device: cl.Device, array: np.ndarray) -> str | None:
    """Why the device cannot use a contiguous array in place, or None if it can."""
    alignment = device.mem_base_addr_align // 8
    if not array.size:
        return None
    if not devices.shares_host_memory(device):
        return "the device does not share the host's memory"
    if address(array) % alignment:
        return f"the array is not aligned to {alignment} bytes, as those from Model.host_array are"
    return None


class HostLink:
    """A numpy array that is bound as an input or an output, and the buffer that the kernels see."""

    def __init__(self, queue: cl.CommandQueue, array: np.ndarray, *, output: bool) -> None:
        self._queue, self._array = queue, array
        self._in_place = copy_reason(queue.device, array) is None
        if self._in_place and array.size:
            access = cl.mem_flags.READ_WRITE if output else cl.mem_flags.READ_ONLY
            self.buffer = cl.Buffer(queue.context, access | cl.mem_flags.USE_HOST_PTR, hostbuf=array)
        else:
            self.buffer = allocate(queue.context, array.nbytes)

    def to_device(self) -> cl.Event:
        if self._in_place:
            return self._synchronise(cl.map_flags.WRITE_INVALIDATE_REGION)
        return cl.enqueue_copy(self._queue, self.buffer, self._array, is_blocking=False)

    def to_host(self) -> cl.Event:
        if self._in_place:
            return self._synchronise(cl.map_flags.READ)
        return cl.enqueue_copy(self._queue, self._array, self.buffer, is_blocking=False)

    def _synchronise(self, direction: int) -> cl.Event:
        """Mapping and unmapping moves no data. It tells a device with caches whose turn it is."""
        mapped, _ = cl.enqueue_map_buffer(
            self._queue, self.buffer, direction, 0, (self._array.nbytes,), np.uint8, is_blocking=False
        )
        return mapped.base.release(self._queue)


def as_bytes(array: np.ndarray) -> np.ndarray:
    """Returns a view of a contiguous array that pyopencl takes, whatever the type of its elements."""
    return array.reshape(-1).view(np.uint8)
