"""The OpenCL queries that pyopencl cannot answer, made through ctypes."""

import ctypes
from typing import Any

import pyopencl as cl

from texelc.runtime.opencl import drivers


def _query(function: str, handle: int, query: int, value: Any) -> int:
    """Calls a `clGet...Info`. A failure gives 0."""
    call = drivers.function(function)
    status = call(ctypes.c_void_p(handle), query, ctypes.c_size_t(ctypes.sizeof(value)), ctypes.byref(value), None)
    return getattr(value, "value", 0) if status == 0 else 0


def uint_info(device: cl.Device, query: int) -> int:
    """A `cl_uint` property of a device, or 0. pyopencl fails on the queries for image alignment."""
    return _query("clGetDeviceInfo", device.int_ptr, query, ctypes.c_uint())


def size_info(device: cl.Device, query: int) -> int:
    """Returns a `size_t` property of a device, or 0."""
    return _query("clGetDeviceInfo", device.int_ptr, query, ctypes.c_size_t())


def allocation_of(memory: cl.MemoryObjectHolder) -> tuple[int, int]:
    """The handle of the allocation that a sub-buffer or an image is part of, and its offset there.

    pyopencl cannot tell on Intel's runtime once the caller has dropped the parent.
    """
    handle, offset = memory.int_ptr, 0
    while parent := _query("clGetMemObjectInfo", handle, cl.mem_info.ASSOCIATED_MEMOBJECT, ctypes.c_size_t()):
        offset += _query("clGetMemObjectInfo", handle, cl.mem_info.OFFSET, ctypes.c_size_t())
        handle = parent
    return handle, offset


def least_size(device: cl.Device, query: int) -> int:
    """Returns the least in a device's short list of `size_t`s, or 0."""
    _query("clGetDeviceInfo", device.int_ptr, query, sizes := (ctypes.c_size_t * 8)())
    return min(filter(None, sizes), default=0)
