"""Answers the OpenCL queries that pyopencl cannot: through ctypes, or from the report of another machine."""

import ctypes
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import pyopencl as cl

from texelc.runtime.opencl import drivers

REPORTED = {
    **{
        name.lower(): query for name, query in vars(cl.device_info).items() if name.isupper() and isinstance(query, int)
    },
    "image_pitch_alignment": 0x104A,
    "image_base_address_alignment": 0x104B,
    "sub_group_sizes_intel": 0x4108,
}
"""The harness asks a board's driver these queries, under the names that pyopencl gives them."""
del REPORTED["platform"], REPORTED["parent_device"]
TEXTS = (
    *("name", "vendor", "version", "driver_version", "opencl_c_version", "profile", "extensions"),
    *("built_in_kernels", "il_version", "spir_versions", "board_name_amd"),
)
LISTS = "max_work_item_sizes", "sub_group_sizes_intel"


class ReportedDevice:
    """It stands for a `cl.Device` of another machine, and gives the answers that the harness got there."""

    def __init__(self, answers: Mapping[str, Any], platform: Mapping[str, str], x86_features: list[str]) -> None:
        self._answers, self.platform, self.x86_features = dict(answers), SimpleNamespace(**platform), x86_features

    def __getattr__(self, name: str) -> Any:
        if name not in self._answers:
            raise AttributeError(f'there is no answer for "{name}"')
        return self._answers[name]

    def answer(self, query: int, default: Any) -> Any:
        return next((self._answers[name] for name in self._answers if REPORTED.get(name) == query), default)


def _query(function: str, handle: int, query: int, value: Any) -> int:
    """Calls a `clGet...Info`. A failure gives 0."""
    call = drivers.function(function)
    status = call(ctypes.c_void_p(handle), query, ctypes.c_size_t(ctypes.sizeof(value)), ctypes.byref(value), None)
    return getattr(value, "value", 0) if status == 0 else 0


def uint_info(device: cl.Device, query: int) -> int:
    """A `cl_uint` property of a device, or 0. pyopencl fails on the queries for image alignment."""
    if isinstance(device, ReportedDevice):
        return device.answer(query, 0)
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
    if isinstance(device, ReportedDevice):
        return min(device.answer(query, ()), default=0)
    _query("clGetDeviceInfo", device.int_ptr, query, sizes := (ctypes.c_size_t * 8)())
    return min(filter(None, sizes), default=0)
