"""Orders one queue's work after that of others, and lets the wait for an event report an error."""

import ctypes
from collections.abc import Callable, Iterable

import pyopencl as cl

_WORD = ctypes.sizeof(ctypes.c_size_t)


def enqueue_wait(queue: cl.CommandQueue, events: Iterable[cl.Event]) -> None:
    """Has an in-order queue wait for events, without blocking the host. Its own need no waiting."""
    if foreign := [event for event in events if event.command_queue != queue]:
        for other in {event.command_queue for event in foreign} - {None}:
            other.flush()
        cl.enqueue_barrier(queue, wait_for=foreign)


class CheckedEvent(cl.UserEvent):
    """It is another event, but its `wait` then calls a check, which may raise.

    pyopencl lets Python construct no event but a user event, and completing one of those from a callback would cost
    each run a thread's wake-up. So this one has the other's handle in place of its own for as long as it lives.
    """

    def __init__(self, event: cl.Event, check: Callable[[], None]) -> None:
        super().__init__(event.context)
        self.set_status(cl.command_execution_status.COMPLETE)
        self._event, self._check, self._own = event, check, self.int_ptr
        self._words = (ctypes.c_size_t * (cl.UserEvent.__basicsize__ // _WORD)).from_address(id(self))
        self._at = self._words[:].index(self._own)
        self._words[self._at] = event.int_ptr

    def wait(self) -> None:
        self._event.wait()
        self._check()

    def __del__(self) -> None:
        if hasattr(self, "_at"):
            self._words[self._at] = self._own
