"""Records a list of launches in the driver, so that one call repeats them: with Khronos's extension or Qualcomm's."""

import ctypes
import functools
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p
from typing import Any

import numpy as np
import pyopencl as cl

from texelc.runtime.build import binary_cache, programs
from texelc.runtime.common import forks
from texelc.runtime.common.cache import read_entry, write_entry
from texelc.runtime.common.errors import DeviceError
from texelc.runtime.format.plan import Kernel
from texelc.runtime.opencl import drivers, invokers, queries

RawLaunch = tuple[Any, ...]
"""These are the arguments of `clEnqueueNDRangeKernel` from the kernel to the local size, as ctypes takes them."""

COUNT = Kernel("count", "kernel void count(global int* x) { x[get_global_id(0)]++; }")
"""Launches of this kernel are timed both ways."""
_LAUNCHES, _ROUNDS = 32, 6
_GAIN = 0.8
"""A recording must take at most this share of the time."""
_QCOM_RECORDABLE, _QCOM_MOST_LAUNCHES = 1 << 30, 0x41DE


class Recording:
    """It holds the kernels' arguments as they were when it was made."""

    def __init__(
        self, handle: int, enqueue: Callable[[c_void_p, Any], int], release: Callable[[c_void_p], Any]
    ) -> None:
        self._handle, self._enqueue = c_void_p(handle), enqueue
        weakref.finalize(self, lambda: forks.driver_inherited() or release(c_void_p(handle))).atexit = False

    def enqueue(self) -> cl.Event | None:
        """Returns None if the driver declines, as some do while the last replay is under way."""
        event = c_void_p()
        return None if self._enqueue(self._handle, byref(event)) else cl.Event.from_int_ptr(event.value, retain=False)


def _in_command_buffer(queue: cl.CommandQueue, launches: Sequence[RawLaunch]) -> Recording | None:
    call = functools.partial(drivers.extension_function, queue.device)
    if not (handle := call("clCreateCommandBufferKHR", c_void_p)(1, byref(c_void_p(queue.int_ptr)), None, None)):
        return None
    enqueue, add = call("clEnqueueCommandBufferKHR"), call("clCommandNDRangeKernelKHR")
    recording = Recording(
        handle, lambda own, event: enqueue(0, None, own, 0, None, event), call("clReleaseCommandBufferKHR")
    )
    last = None  # Early revisions keep no order among commands, so each waits for the one before.
    for launch in launches:
        point = byref(c_uint())
        if add(c_void_p(handle), None, None, *launch, int(last is not None), last, point, None):
            return None
        last = point
    return None if call("clFinalizeCommandBufferKHR")(c_void_p(handle)) else recording


def _on_recordable_queue(queue: cl.CommandQueue, launches: Sequence[RawLaunch]) -> Recording | None:
    call = functools.partial(drivers.extension_function, queue.device)
    if len(launches) > queries.uint_info(queue.device, _QCOM_MOST_LAUNCHES):
        return None
    recorder = cl.CommandQueue(queue.context, queue.device, _QCOM_RECORDABLE)
    if not (handle := call("clNewRecordingQCOM", c_void_p)(c_void_p(recorder.int_ptr), byref(c_int()))):
        return None
    enqueue, release, no_changes = (
        call("clEnqueueRecordingQCOM"),
        call("clReleaseRecordingQCOM"),
        (c_size_t(0), None) * 4,
    )
    recording = Recording(
        handle,
        lambda own, event: enqueue(c_void_p(queue.int_ptr), own, *no_changes, 0, None, event),
        lambda own: (release(own), recorder),  # The queue that made it lasts as long.
    )
    add = drivers.function("clEnqueueNDRangeKernel")
    has_failed = any(add(c_void_p(recorder.int_ptr), *launch, 0, None, None) for launch in launches)
    return None if call("clEndRecordingQCOM")(c_void_p(handle)) or has_failed else recording


_WAYS = {"cl_khr_command_buffer": _in_command_buffer, "cl_qcom_recordable_queues": _on_recordable_queue}


def record(queue: cl.CommandQueue, launches: Sequence[RawLaunch]) -> Recording | None:
    """Returns None if the driver cannot record these launches."""
    with suppress(cl.Error, DeviceError):
        return next(
            (way(queue, launches) for name, way in _WAYS.items() if name in queue.device.extensions.split()), None
        )
    return None


def pays(queue: cl.CommandQueue) -> bool:
    """Tells whether a GPU's driver replays launches rightly, and faster than it takes them one by one."""
    if queue.device.type & cl.device_type.CPU or _WAYS.keys().isdisjoint(queue.device.extensions.split()):
        return False
    path = binary_cache.path_of(queue.device, COUNT, "verdict")
    if (known := read_entry(path)) is None:
        known = memoryview(b"failed")
        with suppress(cl.Error, DeviceError):  # The caller's queue may be waiting for an event, so this takes another.
            known = memoryview(b"passed" if _is_faster(cl.CommandQueue(queue.context, queue.device)) else b"failed")
        write_entry(path, known)
    return known == b"passed"


def _is_faster(queue: cl.CommandQueue) -> bool:
    with invokers.deferred_invokers():
        kernel = cl.Kernel(programs.build(queue.context, queue.device, COUNT), COUNT.name)
    counts = np.zeros(64, np.int32)
    kernel.set_arg(0, buffer := cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=counts))
    launch = c_void_p(kernel.int_ptr), 1, None, (ctypes.c_size_t * 1)(counts.size), None
    if (recording := record(queue, [launch] * _LAUNCHES)) is None:
        return False
    add = functools.partial(drivers.function("clEnqueueNDRangeKernel"), c_void_p(queue.int_ptr), *launch, 0, None, None)

    def seconds(enqueue: Callable[[], object]) -> float:
        start = time.perf_counter()
        enqueue()
        queue.finish()
        return time.perf_counter() - start

    times = [(seconds(recording.enqueue), seconds(lambda: [add() for _ in range(_LAUNCHES)])) for _ in range(_ROUNDS)]
    cl.enqueue_copy(queue, counts, buffer)
    replayed, plain = np.min(times, axis=0)
    return bool((counts == 2 * _LAUNCHES * _ROUNDS).all() and replayed < _GAIN * plain)
