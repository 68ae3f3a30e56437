"""Child processes that build kernels beside this one, where a driver builds one kernel at a time in each process."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import pyopencl as cl

from texelc.runtime.common import threads
from texelc.runtime.common.sandbox import Sandbox
from texelc.runtime.opencl import devices, vendors

MAX_CHILDREN = 8
"""More take longer to open a GPU's driver than they save."""
MEMORY_FOR_A_CHILD = 2 << 30
"""There is a child for each so much of the device's memory, since each has a context there."""
KERNELS_TO_START = 6
"""There is a child for each so many kernels. Starting one takes as long as a few builds."""
KERNELS_TO_SHARE = 2
"""This takes its place in a process that builds again and again, or whose children have started already."""
IDLE_SECONDS = 30
"""A child stays for so long, to spare the next build its start."""


def most_children(device: cl.Device) -> int:
    """Other drivers build in threads. A frozen application is no interpreter, and cannot be started as one."""
    is_cpu = device.type & cl.device_type.CPU
    if devices.is_simulator(device) or hasattr(sys, "frozen") or not (is_cpu or vendors.is_nvidia(device)):
        return 0
    most = min(threads.cores(), MAX_CHILDREN, device.global_mem_size // MEMORY_FOR_A_CHILD)
    return most if most > 1 else 0


class _Builders:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[Sandbox] = []
        self._last_wanted = -float(IDLE_SECONDS)
        self._timer: threading.Timer | None = None

    def take(self, kernels: int, most: int) -> list[Sandbox]:
        with self._lock:
            count = 0
            if kernels >= 2 * KERNELS_TO_SHARE:
                again, self._last_wanted = time.monotonic() < self._last_wanted + IDLE_SECONDS, time.monotonic()
                count = min(most, kernels // (KERNELS_TO_SHARE if again or self._idle else KERNELS_TO_START))
            if count < 2:  # One is no faster than its parent. But an idle one keeps the driver's compiler out of that.
                count = min(most, kernels, len(self._idle))
            return [self._idle.pop() if self._idle else Sandbox() for _ in range(count)]

    def give_back(self, children: list[Sandbox]) -> None:
        with self._lock:
            self._idle += children
            if self._timer is not None:
                self._timer.cancel()
            self._timer = threading.Timer(IDLE_SECONDS, self.dismiss)
            self._timer.daemon = True
            self._timer.start()

    def dismiss(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().close()


_by_process: dict[int, _Builders] = {}
"""A forked process must not talk to its parent's children."""


def take(device: cl.Device, kernels: int) -> list[Sandbox]:
    """Returns as many children as pay for so many kernels, perhaps none."""
    return _by_process.setdefault(os.getpid(), _Builders()).take(kernels, most_children(device))


def give_back(children: list[Sandbox]) -> None:
    """None of them may be in a call."""
    if children:
        _by_process[os.getpid()].give_back(children)


@contextmanager
def borrowed(device: cl.Device, kernels: int) -> Iterator[list[Sandbox]]:
    """Takes children and gives them back. An exception ends them, and their calls."""
    children = take(device, kernels)
    try:
        yield children
    except BaseException:
        for child in children:
            child.close()
        raise
    give_back(children)
