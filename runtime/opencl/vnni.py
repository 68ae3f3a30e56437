"""Finds out whether a CPU driver reaches the VNNI instructions.

No extension tells, and a driver that cannot aborts its process. So a child process tries, once for each driver.
"""

import functools
from contextlib import suppress

import numpy as np
import pyopencl as cl
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from texelc.runtime.common import cache
from texelc.runtime.common.sandbox import CallFailed, Sandbox
from texelc.runtime.format.target import VNNI_SOURCE
from texelc.runtime.opencl.devices import available
from texelc.runtime.opencl.queries import ReportedDevice

_SECONDS = 30
_LANES = 4, 8, 16
_KERNEL = """
__kernel void probe(__global uint* x) {
  const uint16 a = vload16(0, x), b = vload16(1, x);
  vstore16(dot_bytes16(a, b, (uint16)(dot_bytes8(a.lo, b.lo, 0), dot_bytes4(a.s89ab, b.s89ab, 0), 0, 0, 0, 0)), 0, x);
}"""
_SOURCE = "\n".join(VNNI_SOURCE.format(n=n, bytes=4 * n, bits=32 * n) for n in _LANES) + _KERNEL


def _identity(device: cl.Device) -> str:
    return f"{device.platform.name} {device.name} {device.driver_version}"


def _is_right(identity: str) -> bool:
    context = cl.Context([next(device for device in available() if _identity(device) == identity)])
    queue, data = cl.CommandQueue(context), np.arange(250, -6, -2, dtype=int).astype(np.uint8)
    buffer = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=data)
    program = cl._cl._Program(context, _SOURCE)
    program._build(b"", context.devices)
    cl.Kernel(program, "probe")(queue, (1,), (1,), buffer)
    cl.enqueue_copy(queue, sums := np.empty(16, np.int32), buffer)
    expected = (data[:64].astype(int) * data[64:].view(np.int8)).reshape(16, 4).sum(1)
    return bool((sums == expected * np.repeat([2, 1], [12, 4])).all())


@functools.cache
def _probe(identity: str) -> bool:
    path = cache.entry_path("binaries", identity + _SOURCE)
    if (known := cache.read_entry(path)) is None:
        child, known = Sandbox(), memoryview(b"no")
        with suppress(CallFailed, OSError):
            known = memoryview(b"yes" if child.call(_SECONDS, _is_right, identity) else b"no")
        child.close()
        cache.write_entry(path, known)
    return known == b"yes"


def is_reachable(device: cl.Device) -> bool:
    """Only Intel's runtime is tried: the others that we know link no function that a kernel merely declares."""
    if isinstance(device, ReportedDevice):
        return device.has_vnni
    return bool(__cpu_features__.get("AVX512VNNI")) and "Intel" in device.platform.vendor and _probe(_identity(device))
