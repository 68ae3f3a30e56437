"""Finds out whether a CPU driver reaches the processor's instructions that multiply bytes.

No extension tells, and a driver that cannot aborts its process. So a child process tries, once for each driver.
"""

import functools
from contextlib import suppress

import numpy as np
import pyopencl as cl
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from texelc.runtime.common import cache
from texelc.runtime.common.sandbox import CallFailed, Sandbox
from texelc.runtime.format.target import AVX2_SOURCE, VNNI_SOURCE
from texelc.runtime.opencl.devices import available
from texelc.runtime.opencl.queries import ReportedDevice

_SECONDS = 30
_PROBE = """
__kernel void probe(__global uint* x) {{
  const uint16 a = vload16(0, x), b = vload16(1, x);
  vstore16({}, 0, x);
}}"""
_VNNI = "\n".join(VNNI_SOURCE.format(n=n, bytes=4 * n, bits=32 * n) for n in (4, 8, 16)) + _PROBE.format(
    "dot_bytes16(a, b, (uint16)(dot_bytes8(a.lo, b.lo, 0), "
    "dot_bytes4(a.hi.lo, b.hi.lo, 0), dot_bytes4(a.hi.hi, b.hi.hi, 0)))"
)
_AVX2 = AVX2_SOURCE + _PROBE.format(
    "(uint16)(add_halves(dot_pairs(a.lo, b.lo, dot_pairs(a.lo, b.lo, 0))), add_halves(dot_pairs(a.hi, b.hi, 0)) * 2)"
)
WIDTHS = {"x86_vnni": 16, "x86_avx2": 8}
"""The floats in a vector, at least, of a driver that may use each feature."""
_FEATURES = {"x86_vnni": ("AVX512VNNI", _VNNI, 255), "x86_avx2": ("AVX2", _AVX2, 15)}
"""Each has the processor's flag, a kernel that gives twice the dot products, and the greatest unsigned byte."""


def _identity(device: cl.Device) -> str:
    return f"{device.platform.name} {device.name} {device.driver_version}"


def _is_right(identity: str, source: str, greatest: int) -> bool:
    context = cl.Context([next(device for device in available() if _identity(device) == identity)])
    queue, data = cl.CommandQueue(context), np.arange(250, -6, -2, dtype=int).astype(np.uint8)
    data[:64] &= greatest
    buffer = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=data)
    program = cl._cl._Program(context, source)
    program._build(b"", context.devices)
    cl.Kernel(program, "probe")(queue, (1,), (1,), buffer)
    cl.enqueue_copy(queue, sums := np.empty(16, np.int32), buffer)
    expected = (data[:64].astype(int) * data[64:].view(np.int8)).reshape(16, 4).sum(1)
    return bool((sums == 2 * expected).all())


@functools.cache
def _probe(identity: str, source: str, greatest: int) -> bool:
    path = cache.entry_path("binaries", identity + source)
    if (known := cache.read_entry(path)) is None:
        child, known = Sandbox(), memoryview(b"no")
        with suppress(CallFailed, OSError):
            known = memoryview(b"yes" if child.call(_SECONDS, _is_right, identity, source, greatest) else b"no")
        child.close()
        cache.write_entry(path, known)
    return known == b"yes"


def features(device: cl.Device) -> list[str]:
    """Returns the features of a device. One that has a feature has the later ones too.

    Only Intel's runtime is tried: the others that we know link no function that a kernel merely declares.
    """
    if isinstance(device, ReportedDevice):
        return device.x86_features
    for number, (flag, source, greatest) in enumerate(_FEATURES.values()) if "Intel" in device.platform.vendor else ():
        if __cpu_features__.get(flag) and _probe(_identity(device), source, greatest):
            return list(_FEATURES)[number:]
    return []
