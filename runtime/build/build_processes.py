"""Child processes that build kernels beside this one, since a CPU driver builds one kernel at a time in each."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from texelc.runtime.common.sandbox import Sandbox

MAX_CHILDREN = 8
KERNELS_TO_START = 12
"""For each child. Starting one takes as long as a few builds."""
KERNELS_TO_SHARE = 3
"""For each child, in a process that builds again and again, as for a model with open dimensions."""
IDLE_SECONDS = 30
"""For which a child stays, to spare the next build its start."""


class _Builders:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[Sandbox] = []
        self._last_wanted = -float(IDLE_SECONDS)
        self._timer: threading.Timer | None = None

    def take(self, kernels: int) -> list[Sandbox]:
        if kernels < KERNELS_TO_SHARE or getattr(sys, "frozen", False):  # a frozen application is no interpreter
            return []
        with self._lock:
            again, self._last_wanted = time.monotonic() < self._last_wanted + IDLE_SECONDS, time.monotonic()
            each = KERNELS_TO_SHARE if again or self._idle else KERNELS_TO_START
            count = min((os.cpu_count() or 1) - 1, MAX_CHILDREN, kernels // each)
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


@contextmanager
def borrowed(kernels: int) -> Iterator[list[Sandbox]]:
    """As many children as pay for so many kernels, perhaps none. An exception ends them, and their calls."""
    builders = _by_process.setdefault(os.getpid(), _Builders())
    children = builders.take(kernels)
    try:
        yield children
    except BaseException:
        for child in children:
            child.close()
        raise
    if children:
        builders.give_back(children)
