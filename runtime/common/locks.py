"""Lets a model's runs go on while one thread compiles or builds for it."""

import atexit
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from texelc.runtime.common import forks

EXIT_SECONDS = 10
"""A process that ends waits so long for the runs of its daemon threads."""

_all: "weakref.WeakSet[Locks]" = weakref.WeakSet()


class Locks:
    """`running` guards a model and its device memory. A thread that prepares a plan holds it only now and then."""

    def __init__(self) -> None:
        self.running, self._preparing = forks.new_lock(), forks.new_lock()
        _all.add(self)

    @contextmanager
    def others_running(self) -> Iterator[None]:
        """Gives up `running` for a while, however often this thread holds it."""
        lock: Any = self.running
        with lock:
            held = lock._release_save()  # `threading.Condition` waits in this way.
            try:
                yield
            finally:
                lock._acquire_restore(held)

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Keeps other threads from preparing a plan. They may run while this one waits for its turn."""
        with self.others_running():
            self._preparing.acquire()
        try:
            with self.running:
                yield
        finally:
            self._preparing.release()


class _LastAtExit:
    """Lets the runs of daemon threads finish, and no more begin. Python would end such a thread as it returns from the
    driver, and that aborts the process.

    `atexit` drops this object once all handlers have run, any of which may still wait for such a thread.
    """

    def __del__(self) -> None:
        deadline = time.monotonic() + EXIT_SECONDS
        for locks in () if threading.main_thread().is_alive() else list(_all):
            locks.running.acquire(timeout=max(0, deadline - time.monotonic()))


atexit.register(id, _LastAtExit())
