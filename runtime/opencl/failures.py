"""Turns the failures of a driver into errors that say what to do."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyopencl as cl

from texelc.runtime.common.errors import OUT_OF_MEMORY_ADVICE, DeviceError

REFIT = "compile for its own profile, or for one with a lower max_work_group or unit.registers_per_item"


def translate(error: cl.Error | MemoryError) -> DeviceError:
    """Returns the error to show for a failure of the driver."""
    exhausted = (
        cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
        cl.status_code.OUT_OF_HOST_MEMORY,
        cl.status_code.INVALID_BUFFER_SIZE,
    )
    if isinstance(error, MemoryError) or getattr(error, "code", None) in exhausted:
        return DeviceError(f"out of memory ({error}): {OUT_OF_MEMORY_ADVICE}")
    if getattr(error, "code", None) == cl.status_code.OUT_OF_RESOURCES:
        # A driver gives this one code for memory, for registers and for a kernel that faults.
        if "Kernel" in getattr(error, "routine", "") or "Program" in getattr(error, "routine", ""):
            return DeviceError(f"a kernel needs more registers or local memory than the device has ({error}): {REFIT}")
        return DeviceError(f"the device ran out of resources ({error}). If that is memory, {OUT_OF_MEMORY_ADVICE}")
    if getattr(error, "code", None) == cl.status_code.INVALID_IMAGE_SIZE:
        return DeviceError(f"a texture is larger than the device's images ({error}): keep that tensor in a buffer")
    if getattr(error, "code", None) == cl.status_code.INVALID_OPERATION and "Buffer" in getattr(error, "routine", ""):
        return DeviceError(
            f"the driver refuses an operation on a buffer ({error}). Some let only kernels use imported memory, "
            "and a Python op or a size that depends on data needs more"
        )
    return DeviceError(f"the OpenCL driver failed: {error}")


@contextmanager
def driver_errors() -> Iterator[None]:
    try:
        yield
    except (cl.Error, MemoryError) as error:
        raise translate(error) from error
