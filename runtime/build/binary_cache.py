"""Names the cache entry that holds the binary which a driver built for a kernel."""

from pathlib import Path

import pyopencl as cl

from texelc.runtime.common.cache import entry_path
from texelc.runtime.format.plan import Kernel


def path_of(device: cl.Device, kernel: Kernel, kind: str = "") -> Path:
    """Another `kind` names an entry that holds something else about the kernel, such as the verdict of a self-test."""
    platform = device.platform
    # The vector width tells apart processors that a virtual machine gives one name.
    machine = (device.name, device.version, device.native_vector_width_float, device.extensions)
    key = (kernel.source, kernel.options.encode(), machine, platform.name, platform.version, device.driver_version)
    return entry_path("binaries", repr(key) + kind)
