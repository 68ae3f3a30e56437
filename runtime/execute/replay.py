"""Enqueues a fixed list of launches at the least cost to the host, which bounds a GPU's latency at batch 1."""

import ctypes
from collections.abc import Sequence
from typing import Any, TypeAlias

import pyopencl as cl

from texelc.runtime.build import recordings
from texelc.runtime.opencl import drivers

Call: TypeAlias = tuple[cl.Kernel, tuple[int, ...], tuple[int, ...] | None]
"""A kernel with its arguments set, its global size and its local size."""

FIRST_FLUSH = 2
"""A driver may hold commands back until a flush. An early one lets it work while the rest are enqueued."""
FLUSH_EVERY = 64
STEADY_RUNS, LEAST_RECORDED = 2, 4
"""Launches are recorded in the driver after so many runs without a change, if there are at least so many of them."""


def _sizes(sizes: tuple[int, ...] | None) -> Any:
    return None if sizes is None else (ctypes.c_size_t * len(sizes))(*sizes)


def _keeping_the_gil(function: Any) -> Any:
    """Each call that gave it up would wait 5 ms to get it back from a thread that is compiling."""
    kept: Any = ctypes.cast(function, ctypes.PYFUNCTYPE(ctypes.c_int))
    kept.argtypes = None
    return kept


class Replay:
    """Only the last launch makes an event: each costs a third of a launch on NVIDIA's driver."""

    def __init__(self, queue: cl.CommandQueue, calls: Sequence[Call], may_record: bool = False) -> None:
        self._queue, self.calls = queue, list(calls)
        # pyopencl itself always asks for an event.
        is_gpu = queue.device.type & cl.device_type.GPU
        self._enqueue = _keeping_the_gil(drivers.function("clEnqueueNDRangeKernel")) if is_gpu else None
        self._records = may_record and len(calls) >= LEAST_RECORDED and recordings.pays(queue)
        self.note_change()
        handle = ctypes.c_void_p(queue.int_ptr)
        self._raw = [
            (handle, ctypes.c_void_p(kernel.int_ptr), len(grid), None, _sizes(grid), _sizes(group), 0, None, None)
            for kernel, grid, group in calls
        ]
        self._busy: list[int] | None = None
        """These calls have work to do. OpenCL 1.2 refuses an empty launch."""

    def note_change(self) -> None:
        """Drops any recording. Whoever sets an argument of a kernel must call this."""
        self._recording: recordings.Recording | None = None
        self._steady_runs = 0

    def regrid(self, numbers: Sequence[int], grid: tuple[int, ...]) -> None:
        """Gives some of the calls another global size."""
        self.note_change()
        for number in numbers:
            kernel, old, group = self.calls[number]
            self.calls[number] = kernel, grid, group
            self._raw[number][4][:] = grid
            if all(old) != all(grid):
                self._busy = None

    def __call__(self) -> cl.Event | None:
        if self._busy is None:
            self._busy = [number for number, (_, grid, _) in enumerate(self.calls) if all(grid)]
        if not self._busy:
            return None
        queue, enqueue, raw = self._queue, self._enqueue, self._raw
        if self._records:
            if self._steady_runs == STEADY_RUNS:
                self._recording = recordings.record(queue, [raw[number][1:6] for number in self._busy])
            self._steady_runs += 1
            if self._recording is not None and (event := self._recording.enqueue()) is not None:
                queue.flush()
                return event
        for count, number in enumerate(self._busy[:-1]):
            if enqueue is None or enqueue(*raw[number]):  # on a failure, pyopencl tries again and raises its error
                cl.enqueue_nd_range_kernel(queue, *self.calls[number])
            if count % FLUSH_EVERY == FIRST_FLUSH:
                queue.flush()
        event = cl.enqueue_nd_range_kernel(queue, *self.calls[self._busy[-1]])
        queue.flush()
        return event
