"""Orders one queue's work after that of others, and lets the wait for an event report an error."""

import ctypes
from collections.abc import Callable, Iterable
from typing import Any

import pyopencl as cl

from texelc.runtime.opencl import drivers


def enqueue_wait(queue: cl.CommandQueue, events: Iterable[cl.Event]) -> None:
    """Has an in-order queue wait for events, without blocking the host. Its own need no waiting."""
    if foreign := [event for event in events if event.command_queue != queue]:
        for other in {event.command_queue for event in foreign} - {None}:
            other.flush()
        cl.enqueue_barrier(queue, wait_for=foreign)


def _words(address: int, count: int) -> Any:
    return (ctypes.c_size_t * count).from_address(address)


_CONSTRUCTED = _words(id(_example := cl.LocalMemory(1)) + object.__basicsize__, 1)[0]


class CheckedEvent(cl.Event):
    """It is another event, but its `wait` then calls a check, which may raise.

    pyopencl lets Python construct only user events, and those make NVIDIA's launches a third slower. So this fills
    itself in as a constructor would. After Python's header comes a word of flags, and then the C++ object: a table of
    methods and the driver's handle. An event that pyopencl returns has the address of its object there.
    """

    def __init__(self, event: cl.Event, check: Callable[[], None]) -> None:
        methods, handle = _words(_words(id(event) + object.__basicsize__, 2)[1], 2)
        assert handle == event.int_ptr
        drivers.function("clRetainEvent")(ctypes.c_void_p(handle))
        _words(id(self) + object.__basicsize__, 3)[:] = _CONSTRUCTED, methods, handle
        self._check = check

    def wait(self) -> None:
        cl.Event.wait(self)
        self._check()
