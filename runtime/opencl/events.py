"""Orders one queue's work after that of others, and lets the wait for an event report an error."""

import ctypes
from collections.abc import Callable, Iterable

import pyopencl as cl

from texelc.runtime.opencl import drivers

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
    each run a thread's wake-up. So this one lets go of its own handle at once, and holds the other's in its place.
    """

    def __init__(self, event: cl.Event, check: Callable[[], None]) -> None:
        super().__init__(event.context)
        self.set_status(cl.command_execution_status.COMPLETE)
        self._check, own = check, self.int_ptr
        words = (ctypes.c_size_t * (cl.UserEvent.__basicsize__ // _WORD)).from_address(id(self))
        at = words[:].index(own)
        drivers.function("clRetainEvent")(ctypes.c_void_p(event.int_ptr))
        words[at] = event.int_ptr
        drivers.function("clReleaseEvent")(ctypes.c_void_p(own))

    def wait(self) -> None:
        cl.Event.wait(self)
        self._check()
