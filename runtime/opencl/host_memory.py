"""Host arrays that a device uses in place, or copies as fast as it can."""

import math
import mmap
from contextlib import suppress

import numpy as np
import pyopencl as cl

from texelc.runtime.format.layouts import Shape
from texelc.runtime.opencl import devices, imports, vendors
from texelc.runtime.opencl.buffers import allocate, allocate_on_host

_PAGE, _CACHE_LINE = mmap.PAGESIZE, 64
MOST_STAGED = 8 << 20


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
        block = np.empty(size + 2 * _PAGE, np.uint8)  # It shares no page with anything else.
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


class Stages:
    """Pinned memory for each of a model's small ports. A transfer of pageable memory takes the driver far longer."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue, self._can_pin = queue, True
        self._held: dict[tuple[str, bool], np.ndarray] = {}

    def of(self, name: str, size: int, is_output: bool) -> np.ndarray | None:
        """Returns so many bytes, unless they are too many or the driver pins none. They last until the next call."""
        if not self._can_pin or size > MOST_STAGED:
            return None
        if (held := self._held.get((name, is_output))) is None or held.size < size:
            if (buffer := allocate_on_host(self._queue, max(_PAGE, 1 << (size - 1).bit_length()))) is None:
                self._can_pin = False
                return None
            mapper = cl.CommandQueue(self._queue.context, self._queue.device)  # The model's may be waiting.
            held = self._held[name, is_output] = _mapped(mapper, buffer)
        return held[:size]


def _imports_pages(device: cl.Device) -> bool:
    """A mobile GPU's driver accepts `USE_HOST_PTR`, and then copies. So there only an import shares memory."""
    return not device.type & cl.device_type.CPU and vendors.vendor_of(device).kind == "mobile"


def _shared(queue: cl.CommandQueue, data: np.ndarray, output: bool, is_for_kernels: bool) -> cl.Buffer | str:
    """Returns a buffer whose memory is that of some bytes, or else why the driver cannot make one."""
    device = queue.device
    if not devices.shares_host_memory(device):
        return "the device does not share the host's memory"
    is_cpu = bool(device.type & cl.device_type.CPU)
    if address(data) % (alignment := device.mem_base_addr_align // 8 if is_cpu else _PAGE):
        return f"the array is not aligned to {alignment} bytes, as those from Model.host_array are"
    if _imports_pages(device):
        if (buffer := imports.host_pages(queue, address(data), data.size)) is None:
            return "this driver copies the host's arrays: bind imported memory, or a buffer with ALLOC_HOST_PTR"
        return buffer if is_for_kernels else "only kernels can use it in place, and the plan also reads or copies it"
    if not is_cpu:  # Intel's driver copies unless it gets whole cache lines. The rest of the last is in the same page.
        data = np.lib.stride_tricks.as_strided(data, (data.size + -data.size % _CACHE_LINE,))
    access = cl.mem_flags.READ_WRITE if output else cl.mem_flags.READ_ONLY
    return cl.Buffer(queue.context, access | cl.mem_flags.USE_HOST_PTR, hostbuf=data)


class HostLink:
    """A numpy array that is bound as an input or an output, and the buffer that the kernels see."""

    def __init__(self, queue: cl.CommandQueue, data: np.ndarray, *, output: bool, is_for_kernels: bool) -> None:
        """`data` has one byte or more. It `is_for_kernels` unless other commands will use the buffer too."""
        self._queue, self._data, shared = queue, data, _shared(queue, data, output, is_for_kernels)
        self.copy_reason = shared if isinstance(shared, str) else None
        """This says why each run copies the array, if it does."""
        self.buffer: cl.Buffer = allocate(queue.context, data.size) if self.copy_reason else shared
        self._is_mapped = not _imports_pages(queue.device)

    def to_device(self) -> list[cl.Event]:
        if self.copy_reason:
            return [cl.enqueue_copy(self._queue, self.buffer, self._data, is_blocking=False)]
        return self._synchronise(cl.map_flags.WRITE_INVALIDATE_REGION)

    def to_host(self) -> list[cl.Event]:
        if self.copy_reason:
            return [cl.enqueue_copy(self._queue, self._data, self.buffer, is_blocking=False)]
        return self._synchronise(cl.map_flags.READ)

    def _synchronise(self, direction: int) -> list[cl.Event]:
        """Mapping and unmapping moves no data. It tells a device with caches whose turn it is.

        Arm's driver does that by itself for pages that it has imported, and refuses to map them.
        """
        if not self._is_mapped:
            return []
        mapped, _ = cl.enqueue_map_buffer(
            self._queue, self.buffer, direction, 0, (self._data.size,), np.uint8, is_blocking=False
        )
        return [mapped.base.release(self._queue)]


def as_bytes(array: np.ndarray) -> np.ndarray:
    """Returns a view of a contiguous array that pyopencl takes, whatever the type of its elements."""
    return array.reshape(-1).view(np.uint8)
