"""Allocates buffers on the device and on the host."""

import ctypes

import numpy as np
import pyopencl as cl

from texelc.runtime.opencl import drivers
from texelc.runtime.opencl.queries import allocation_of

_ON_HOST_AND_PINNED = 3
"""`CL_MEM_LOCATION_HOST_NV | CL_MEM_PINNED_NV`."""


def allocate(context: cl.Context, size: int) -> cl.Buffer | None:
    """OpenCL has no empty buffer. A null pointer stands for one."""
    return cl.Buffer(context, cl.mem_flags.READ_WRITE, size) if size else None


def clear(queue: cl.CommandQueue, buffer: cl.Buffer | None, start: int, end: int) -> None:
    """Starts to set some bytes to zero."""
    if start < end:
        cl.enqueue_fill_buffer(queue, buffer, np.uint8(0), start, end - start)


def moved(queue: cl.CommandQueue, old: cl.Buffer | None, used: int, size: int, start: int = 0) -> cl.Buffer | None:
    """Returns a new buffer that opens with `used` bytes of the old one, from its byte `start`. The rest is zero."""
    if (new := allocate(queue.context, size)) is not None:
        clear(queue, new, used, size)
        if used:
            cl.enqueue_copy(queue, new, old, byte_count=used, src_offset=start)
        queue.finish()  # A driver may report a lack of memory only now, while the old one is still there.
    return new


def allocate_on_host(queue: cl.CommandQueue, size: int) -> cl.Buffer | None:
    """Pinned memory that takes none of the device's, or None if the driver offers none.

    On NVIDIA's driver, `ALLOC_HOST_PTR` takes as much of the device's memory as of the host's.
    """
    if "cl_nv_create_buffer" not in queue.device.extensions.split():
        return None
    pointer = ctypes.c_void_p
    types = pointer, ctypes.c_uint64, ctypes.c_uint64, ctypes.c_size_t, pointer, pointer
    create = drivers.extension_function(queue.device, "clCreateBufferNV", pointer, *types)
    handle = create(queue.context.int_ptr, cl.mem_flags.READ_WRITE, _ON_HOST_AND_PINNED, size, None, None)
    return cl.Buffer.from_int_ptr(handle, retain=False) if handle else None


def in_allocation(buffer: cl.Buffer) -> tuple[cl.Buffer, int]:
    """The whole allocation and the offset, for a transfer: NVIDIA's driver can crash after one to a sub-buffer."""
    handle, offset = allocation_of(buffer)
    return cl.Buffer.from_int_ptr(handle), offset
