"""Sub-buffers, released in an order that NVIDIA's driver survives.

Of two that overlap and that kernels have used, that driver crashes if the older is released first. So there, each
allocation keeps its sub-buffers on a stack, and one that is no longer wanted stays until all newer ones have gone.
"""

import atexit
import os
import threading
import weakref
from contextlib import suppress
from dataclasses import dataclass

import pyopencl as cl

from texelc.runtime.format.target import Target


@dataclass
class _Held:
    buffer: cl.Buffer
    allocation: int
    is_wanted: bool = True


_stacks: dict[int, list[_Held]] = {}
_lock = threading.Lock()


def _give_up(owned: list[_Held]) -> None:
    with _lock:
        for held in owned:
            held.is_wanted = False
        for allocation in {held.allocation for held in owned}:
            stack = _stacks.get(allocation, [])
            while stack and not stack[-1].is_wanted:
                stack.pop().buffer.release()
            if not stack:
                _stacks.pop(allocation, None)
        owned.clear()


def _release(queue: cl.CommandQueue, owned: list[_Held]) -> None:
    """Waits for the queue, or the driver would release each when its last launch ends."""
    if owned:
        with suppress(cl.Error):
            cl.enqueue_marker(queue).wait()
        _give_up(owned)


def _release_later(queue: cl.CommandQueue, owned: list[_Held]) -> None:
    """The queue may be waiting for the very thread that drops the owner. A daemon would abort Python's exit."""
    if any(held.is_wanted for held in owned):
        with suppress(RuntimeError):  # no thread starts while Python exits
            threading.Thread(target=_release, args=(queue, owned), daemon=False).start()


@atexit.register
def _release_all(creator: int = os.getpid()) -> None:
    if os.getpid() == creator:
        _give_up([held for stack in list(_stacks.values()) for held in stack])


class SubBuffers:
    """Makes sub-buffers for launches on one queue. They are valid until it dies, or `release` is called."""

    def __init__(self, queue: cl.CommandQueue, target: Target) -> None:
        self._queue, self._keeps_order = queue, "arena_offsets" in target.features
        self._owned: list[_Held] = []
        weakref.finalize(self, _release_later, queue, self._owned).atexit = False

    def create(self, whole: cl.Buffer, offset: int, size: int, flags: int = 0) -> cl.Buffer:
        if not self._keeps_order:
            return whole.get_sub_region(offset, size, flags)
        with _lock:
            self._owned.append(held := _Held(whole.get_sub_region(offset, size, flags), whole.int_ptr))
            _stacks.setdefault(held.allocation, []).append(held)
        return held.buffer

    def release(self) -> None:
        _release(self._queue, self._owned)
