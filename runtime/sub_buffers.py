"""Sub-buffers, released in an order that NVIDIA's driver survives.

Of two that overlap and that kernels have used, that driver crashes if the older is released first. So there, each
allocation keeps its sub-buffers on a stack, and one that is no longer wanted stays until all newer ones have gone.
"""

import threading
import weakref
from contextlib import suppress
from dataclasses import dataclass

import pyopencl as cl

from texelc.runtime.target import Target


@dataclass
class _Held:
    buffer: cl.Buffer
    allocation: int
    is_wanted: bool = True


_stacks: dict[int, list[_Held]] = {}
_lock = threading.RLock()  # the garbage collector may release some while this thread creates others


def _release(queue: cl.CommandQueue, owned: list[_Held]) -> None:
    if owned:
        with suppress(cl.Error):
            queue.finish()  # or the driver would release each when its last launch ends
    with _lock:
        for held in owned:
            held.is_wanted = False
        for allocation in {held.allocation for held in owned}:
            stack = _stacks.get(allocation, [])
            while stack and not stack[-1].is_wanted:
                stack.pop().buffer.release()
            if not stack:
                _stacks.pop(allocation, None)


class SubBuffers:
    """Makes sub-buffers for launches on one queue. They are valid until it dies, or `release` is called."""

    def __init__(self, queue: cl.CommandQueue, target: Target) -> None:
        self._keeps_order = "arena_offsets" in target.features
        self._owned: list[_Held] = []
        self.release = weakref.finalize(self, _release, queue, self._owned)

    def create(self, whole: cl.Buffer, offset: int, size: int, flags: int = 0) -> cl.Buffer:
        with _lock:
            buffer = whole.get_sub_region(offset, size, flags)
            if self._keeps_order:
                self._owned.append(held := _Held(buffer, whole.int_ptr))
                _stacks.setdefault(held.allocation, []).append(held)
        return buffer
