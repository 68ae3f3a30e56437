"""Gives a device memory that something else has allocated, such as a camera's dma-buf, with no copy."""

import ctypes
import mmap
import os
import sys
from collections.abc import Iterable, Sequence
from ctypes import c_int, c_size_t, c_uint, c_uint64, c_void_p

import pyopencl as cl

from texelc.runtime.common.errors import DeviceError, InputError, UnsupportedError
from texelc.runtime.format.layouts import is_count
from texelc.runtime.opencl import drivers, queries

if sys.platform != "win32":
    import fcntl

_ARM_TYPE, _ARM_HOST, _ARM_DMA_BUF = 0x40B2, 0x40B3, 0x40B4
QCOM_HOST_POINTER = 1 << 29
"""With this flag, the host pointer of a buffer only describes its memory."""
_QCOM_PADDING, _QCOM_UNCACHED = 0x40A0, 0x40A4
_QCOM_TYPES = {"cl_qcom_dmabuf_host_ptr": 0x411D, "cl_qcom_ion_host_ptr": 0x40A8}
_KHR_DMA_BUF, _MEM_PROPERTIES = 0x2067, 0x110A


class _QcomMemory(ctypes.Structure):
    _fields_ = (("type", c_uint), ("cache_policy", c_uint), ("descriptor", c_int), ("mapping", c_void_p))


def _created(function: drivers.Function, *arguments: object) -> cl.Buffer | int:
    """Returns the new buffer, or else the driver's error code."""
    handle = function(*arguments, ctypes.byref(code := c_int()))
    return cl.Buffer.from_int_ptr(handle, retain=False) if handle else code.value


def _through_arm(queue: cl.CommandQueue, flags: int, kind: int, memory: object, size: int) -> cl.Buffer | int:
    types = c_void_p, c_uint64, c_void_p, c_void_p, c_size_t, c_void_p
    function = drivers.extension_function(queue.device, "clImportMemoryARM", c_void_p, *types)
    return _created(function, queue.context.int_ptr, flags, (c_size_t * 3)(_ARM_TYPE, kind, 0), memory, size)


def host_pages(queue: cl.CommandQueue, address: int, size: int) -> cl.Buffer | None:
    """Returns a buffer over some pages of the host's memory, if the driver has Arm's extension and takes them."""
    if "cl_arm_import_memory" not in queue.device.extensions.split():
        return None
    buffer = _through_arm(queue, cl.mem_flags.READ_WRITE, _ARM_HOST, address, size)
    return None if isinstance(buffer, int) else buffer


def _through_qualcomm(queue: cl.CommandQueue, flags: int, kind: int, descriptor: int, size: int) -> cl.Buffer | int:
    function = drivers.function("clCreateBuffer", c_void_p, c_void_p, c_uint64, c_size_t, c_void_p, c_void_p)
    memory = ctypes.byref(_QcomMemory(kind, _QCOM_UNCACHED, descriptor, None))
    return _created(
        function, queue.context.int_ptr, flags | cl.mem_flags.USE_HOST_PTR | QCOM_HOST_POINTER, size, memory
    )


def _through_khronos(queue: cl.CommandQueue, flags: int, descriptor: int, size: int) -> cl.Buffer | int:
    """The driver gets a descriptor of its own, since it may close it."""
    types = c_void_p, c_void_p, c_uint64, c_size_t, c_void_p, c_void_p
    function, own = drivers.function("clCreateBufferWithProperties", c_void_p, *types), os.dup(descriptor)
    buffer = _created(function, queue.context.int_ptr, (c_uint64 * 3)(_KHR_DMA_BUF, own, 0), flags, size, None)
    if isinstance(buffer, int):
        os.close(own)
    return buffer


def _inspect(descriptor: int, size: int, padding: int) -> bool:
    """Checks that a descriptor has so many bytes, and tells whether it can be written."""
    if sys.platform == "win32":
        raise UnsupportedError("a dma-buf exists only on Linux and Android")
    if not is_count(descriptor) or descriptor >= 1 << 31 or not is_count(size) or not size:
        raise InputError(
            f"import_memory takes a file descriptor and a number of bytes, not {descriptor!r} and {size!r}"
        )
    try:
        held = os.lseek(descriptor, 0, os.SEEK_END)  # That is how a dma-buf tells its size.
        os.lseek(descriptor, 0, os.SEEK_SET)
    except OSError as error:
        raise InputError(f"the file descriptor {descriptor} is no dma-buf: {error.strerror}") from None
    if held < size + padding:
        more = f", and this driver needs {padding} more after them" if padding else ""
        raise InputError(f"the dma-buf has {held} bytes, but {size} are asked for{more}")
    return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY


def dma_buf(queue: cl.CommandQueue, descriptor: int, size: int) -> cl.Buffer:
    """Returns a buffer over the first bytes of a dma-buf, by the first way that the driver has."""
    device, extensions = queue.device, queue.device.extensions.split()
    qualcomm = next((kind for name, kind in _QCOM_TYPES.items() if name in extensions), None)
    is_writable = _inspect(descriptor, size, queries.size_info(device, _QCOM_PADDING) if qualcomm else 0)
    descriptor, size = int(descriptor), int(size)
    flags = cl.mem_flags.READ_WRITE if is_writable else cl.mem_flags.READ_ONLY
    if "cl_arm_import_memory" in extensions:  # Old drivers do not list the kinds of memory that they take.
        buffer = _through_arm(queue, flags, _ARM_DMA_BUF, ctypes.byref(c_int(descriptor)), size)
    elif qualcomm:
        buffer = _through_qualcomm(queue, flags, qualcomm, descriptor, size)
    elif "cl_khr_external_memory_dma_buf" in extensions:
        buffer = _through_khronos(queue, flags, descriptor, size)
    elif device.type & cl.device_type.CPU:
        try:
            pages = mmap.mmap(descriptor, size, access=mmap.ACCESS_WRITE if is_writable else mmap.ACCESS_READ)
        except OSError as error:
            raise InputError(f"the dma-buf cannot be mapped: {error.strerror}") from None
        buffer = cl.Buffer(queue.context, flags | cl.mem_flags.USE_HOST_PTR, hostbuf=pages)
    else:
        raise UnsupportedError(
            f'"{device.name.strip()}" cannot import a dma-buf: its driver has none of cl_arm_import_memory, '
            f"{', '.join(_QCOM_TYPES)} and cl_khr_external_memory_dma_buf"
        )
    if isinstance(buffer, int):
        raise DeviceError(f"the driver cannot import the dma-buf: OpenCL error {buffer}")
    return buffer


class Handover:
    """Khronos's extension has a queue acquire imported memory before its kernels use it, and release it afterwards."""

    def __init__(self, queue: cl.CommandQueue, memories: Iterable[cl.MemoryObjectHolder]) -> None:
        self._queue, self._handles = queue, (c_void_p * 0)()
        if "cl_khr_external_memory_dma_buf" in queue.device.extensions.split():
            roots = {queries.allocation_of(each)[0] for each in memories}
            imported = [each for each in roots if _KHR_DMA_BUF in _properties(each)[::2]]
            self._handles = (c_void_p * len(imported))(*imported)
        types = c_int, c_void_p, c_uint, c_void_p, c_uint, c_void_p, c_void_p
        self._functions = {
            verb: drivers.extension_function(queue.device, f"clEnqueue{verb}ExternalMemObjectsKHR", *types)
            for verb in (("Acquire", "Release") if self else ())
        }

    def __bool__(self) -> bool:
        return len(self._handles) > 0

    def __enter__(self) -> None:
        self._enqueue("Acquire")

    def __exit__(self, *exception: object) -> None:
        self._enqueue("Release")

    def _enqueue(self, verb: str) -> None:
        if self and (
            code := self._functions[verb](self._queue.int_ptr, len(self._handles), self._handles, 0, None, None)
        ):
            raise DeviceError(f"the driver cannot {verb.lower()} imported memory: OpenCL error {code}")


def _properties(handle: int) -> Sequence[int]:
    found = (c_uint64 * 32)()
    drivers.function("clGetMemObjectInfo")(
        c_void_p(handle), _MEM_PROPERTIES, c_size_t(ctypes.sizeof(found)), found, None
    )
    return list(found)
