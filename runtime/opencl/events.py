"""Orders one queue's work after that of others."""

from collections.abc import Iterable

import pyopencl as cl


def enqueue_wait(queue: cl.CommandQueue, events: Iterable[cl.Event]) -> None:
    """Has an in-order queue wait for events, without blocking the host. Its own need no waiting."""
    if foreign := [event for event in events if event.command_queue != queue]:
        for other in {event.command_queue for event in foreign} - {None}:
            other.flush()
        cl.enqueue_barrier(queue, wait_for=foreign)
