"""Finds the OpenCL drivers: the system's, and Intel's CPU runtime where pip installed it."""

import ctypes
import functools
import os
import site
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyopencl as cl

from texelc.runtime.errors import DeviceError

OUT_OF_MEMORY_ADVICE = "compile with a memory_budget or a weight_budget, or use smaller shapes"
_ON_HOST_AND_PINNED = 3
"""`CL_MEM_LOCATION_HOST_NV | CL_MEM_PINNED_NV`."""


@functools.cache
def _pip_runtime() -> Path | None:
    """The library of the `intel-opencl-rt` wheel, whose own `.icd` file names a path that does not exist."""
    # The wheel puts it in `lib/`, two levels above `site-packages`; `pip install --target` puts it inside.
    folders = [Path(sys.prefix, "lib"), Path(site.getuserbase(), "lib")]
    for entry in filter(None, sys.path):
        folders += [Path(entry).parent.parent, Path(entry, "lib")]
    libraries = (folder / "libintelocl.so" for folder in folders if folder.is_absolute())
    return next((library for library in libraries if os.path.isfile(library)), None)


def announce() -> None:
    """Names the pip-installed runtime to the ICD loader, so that the caller's own pyopencl code sees it."""
    library = _pip_runtime()
    named = [name for name in os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep) if name]
    if library is not None and str(library) not in named:
        os.environ["OCL_ICD_FILENAMES"] = os.pathsep.join([*named, str(library)])


@functools.cache
def _platform_of(library: Path) -> cl.Platform | None:
    """Asks a driver for its platform directly: a loader that has started already takes no new drivers."""
    try:
        find = ctypes.CDLL(str(library)).clGetExtensionFunctionAddress
    except OSError:
        return None
    find.restype = ctypes.c_void_p
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint, ctypes.c_void_p, ctypes.c_void_p)
    address, handle = find(b"clIcdGetPlatformIDsKHR"), ctypes.c_void_p()
    if not address or prototype(address)(1, ctypes.byref(handle), None) != 0:
        return None
    return cl.Platform.from_int_ptr(handle.value)


def platforms() -> list[cl.Platform]:
    """Every platform once, with the pip-installed one first."""
    try:
        found = cl.get_platforms()
    except cl.Error:
        found = []
    library = _pip_runtime()
    if library is not None and (own := _platform_of(library)) is not None:
        found = [own, *found]
    return list({platform.int_ptr: platform for platform in found}.values())


def _query(function: str, handle: int, query: int, value: ctypes.c_uint | ctypes.c_size_t) -> int:
    """Calls a `clGet...Info` of the loader that pyopencl is linked with. A failure gives 0."""
    call = getattr(ctypes.CDLL(cl._cl.__file__), function)
    status = call(ctypes.c_void_p(handle), query, ctypes.c_size_t(ctypes.sizeof(value)), ctypes.byref(value), None)
    return value.value if status == 0 else 0


def uint_info(device: cl.Device, query: int) -> int:
    """A `cl_uint` property of a device, or 0. pyopencl fails on the queries for image alignment."""
    return _query("clGetDeviceInfo", device.int_ptr, query, ctypes.c_uint())


def allocate(context: cl.Context, size: int) -> cl.Buffer | None:
    """OpenCL has no empty buffer. A null pointer stands for one."""
    return cl.Buffer(context, cl.mem_flags.READ_WRITE, size) if size else None


def allocate_on_host(queue: cl.CommandQueue, size: int) -> cl.Buffer | None:
    """Pinned memory that takes none of the device's, or None if the driver offers none.

    On NVIDIA's driver, `ALLOC_HOST_PTR` takes as much of the device's memory as of the host's.
    """
    if "cl_nv_create_buffer" not in queue.device.extensions.split():
        return None
    find = ctypes.CDLL(cl._cl.__file__).clGetExtensionFunctionAddressForPlatform
    find.restype = pointer = ctypes.c_void_p
    prototype = ctypes.CFUNCTYPE(pointer, pointer, ctypes.c_uint64, ctypes.c_uint64, ctypes.c_size_t, pointer, pointer)
    create = prototype(find(pointer(queue.device.platform.int_ptr), b"clCreateBufferNV"))
    handle = create(queue.context.int_ptr, cl.mem_flags.READ_WRITE, _ON_HOST_AND_PINNED, size, None, None)
    return cl.Buffer.from_int_ptr(handle, retain=False) if handle else None


def allocation_of(memory: cl.MemoryObjectHolder) -> tuple[int, int]:
    """The handle of the allocation that a sub-buffer or an image is part of, and its offset there.

    pyopencl cannot tell on Intel's runtime once the caller has dropped the parent.
    """
    handle, offset = memory.int_ptr, 0
    while parent := _query("clGetMemObjectInfo", handle, cl.mem_info.ASSOCIATED_MEMOBJECT, ctypes.c_size_t()):
        offset += _query("clGetMemObjectInfo", handle, cl.mem_info.OFFSET, ctypes.c_size_t())
        handle = parent
    return handle, offset


def in_allocation(buffer: cl.Buffer) -> tuple[cl.Buffer, int]:
    """The whole allocation and the offset, for a transfer: NVIDIA's driver can crash after one to a sub-buffer."""
    handle, offset = allocation_of(buffer)
    return cl.Buffer.from_int_ptr(handle), offset


def translate(error: cl.Error | MemoryError) -> DeviceError:
    """The error to show for a failure of the driver."""
    exhausted = (
        cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
        cl.status_code.OUT_OF_HOST_MEMORY,
        cl.status_code.OUT_OF_RESOURCES,
        cl.status_code.INVALID_BUFFER_SIZE,
    )
    if isinstance(error, MemoryError) or getattr(error, "code", None) in exhausted:
        return DeviceError(f"out of memory ({error}): {OUT_OF_MEMORY_ADVICE}")
    return DeviceError(f"the OpenCL driver failed: {error}")


@contextmanager
def driver_errors() -> Iterator[None]:
    try:
        yield
    except (cl.Error, MemoryError) as error:
        raise translate(error) from error
