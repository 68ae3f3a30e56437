"""Chooses a device, and describes it to the compiler."""

import os
import threading
from typing import TypeAlias

import pyopencl as cl

from texelc.runtime.common import forks
from texelc.runtime.common.errors import DeviceError, OptionError
from texelc.runtime.opencl import drivers, failures, queries

DeviceChoice: TypeAlias = int | str | cl.Device | cl.CommandQueue | None

_NO_DRIVER = (
    "no OpenCL device was found. Install your GPU vendor's OpenCL driver, or one for the CPU: "
    "`pip install 'texelc[cpu]'` on x86-64, or PoCL (`apt install pocl-opencl-icd`). On a board whose vendor's "
    "library is installed, name that in OCL_ICD_FILENAMES. If the loader cannot take it, as on Android, "
    "use `texelc export`"
)

_contexts: dict[int, cl.Context] = {}
_contexts_lock = threading.Lock()


def available() -> list[cl.Device]:
    """Every device, best first: discrete GPUs, integrated GPUs, then the rest."""
    found = []
    for platform in drivers.platforms():
        try:
            found += platform.get_devices()
        except cl.Error:  # A driver whose hardware is absent.
            continue
    if not found:
        raise DeviceError(_NO_DRIVER)
    return sorted(found, key=_merit, reverse=True)


def _merit(device: cl.Device) -> tuple[bool, int]:
    if device.type & cl.device_type.GPU and not is_simulator(device):
        return not shares_host_memory(device), 1 + device.max_compute_units * device.max_clock_frequency
    return False, 0


def is_simulator(device: cl.Device) -> bool:
    """A simulator claims to be every type of device at once."""
    return bool(device.type & cl.device_type.GPU and device.type & cl.device_type.CPU)


def shares_host_memory(device: cl.Device) -> bool:
    return bool(queries.uint_info(device, cl.device_info.HOST_UNIFIED_MEMORY))


def label(device: cl.Device) -> str:
    return f"{device.name.strip()} ({device.platform.name.strip()})"


def check_choice(device: object) -> None:
    if isinstance(device, bool) or not isinstance(device, int | str | cl.Device | cl.CommandQueue | None):
        raise OptionError(
            f"device must be an index, part of a name, or a pyopencl Device or CommandQueue, not {device!r}"
        )


def select(device: DeviceChoice = None) -> cl.CommandQueue:
    """A queue on the chosen device: the caller's own, or a new one in the device's shared context."""
    check_choice(device)
    forks.start_driver()
    if isinstance(device, cl.CommandQueue):
        if device.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
            raise OptionError("the queue runs commands out of order: pass an in-order queue of its context")
        return device
    if device is None:
        device = os.environ.get("TEXELC_DEVICE") or 0
    chosen = device if isinstance(device, cl.Device) else _find(device)
    with _contexts_lock, failures.driver_errors():
        if chosen.int_ptr not in _contexts:
            _contexts[chosen.int_ptr] = cl.Context([chosen])
        return cl.CommandQueue(_contexts[chosen.int_ptr], chosen)


def _find(choice: int | str) -> cl.Device:
    devices = available()
    text = str(choice).lower()
    # A longer string of digits is a model number, such as "4090".
    if isinstance(choice, int) or (text.isdecimal() and len(text) < 3):
        matches = devices[int(choice) :] if int(choice) >= 0 else []
    else:
        # Platforms first: every CPU driver names its device after the same processor.
        matches = [device for device in devices if text in _platform_names(device).lower()]
        matches += [device for device in devices if text in device.name.lower()]
    if matches:
        return matches[0]
    listing = "".join(f"\n  {index}: {label(device)}" for index, device in enumerate(devices))
    raise DeviceError(f"no OpenCL device matches {choice!r}. The devices are:{listing}")


def _platform_names(device: cl.Device) -> str:
    """PoCL has its short name only in its version string."""
    return f"{device.platform.name}\n{device.platform.version}"
