"""Lets a model's runs go on while one thread compiles or builds for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from texelc.runtime.common import forks


class Locks:
    """`running` guards a model and its device memory. A thread that prepares a plan holds it only now and then."""

    def __init__(self) -> None:
        self.running, self._preparing = forks.new_lock(), forks.new_lock()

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
