"""Spreads work that releases the GIL, such as numpy's and hashlib's, over the cores."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

MAX_THREADS = 8


def cores() -> int:
    """Returns how many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_threads(
    function: Callable[[T], R],
    items: Iterable[T],
    size: Callable[[T], int] = lambda _: 0,
    room: int = 0,
    most: int = MAX_THREADS,
) -> Generator[R, None, None]:
    """Yields what `map` does. The items whose results are not yet taken fit in `room`, unless one alone is larger."""
    items = list(items)
    if len(items) < 2:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(min(cores(), most))
    started: deque[tuple[Future[R], int]] = deque()
    try:
        for item in items:
            while started and room < size(item):
                room += started[0][1]
                yield started.popleft()[0].result()
            room -= size(item)
            try:
                future = pool.submit(function, item)
            except RuntimeError:  # The main thread has ended, and pools refuse work from then on.
                future = Future[R]()
                future.set_result(function(item))
            started.append((future, size(item)))
        del future
        while started:
            yield started.popleft()[0].result()
    finally:
        pool.shutdown(cancel_futures=True)
