"""A child process that runs functions, so that a driver's crash or hang costs only the call that caused it."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


class CallFailed(Exception):
    """The function raised, crashed its process or ran out of time."""


class Sandbox:
    """One call at a time. The child keeps its state between calls, and a new one replaces it if it dies."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._has_ended = False

    def _started(self) -> Any:
        if self._child is None:
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
            command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
            self._child = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment
            )
        if self._has_ended:
            self.end()
        return self._child

    def prepare(self, function: Callable[..., object], *arguments: Any) -> None:
        """Starts a call whose result nobody wants, and does not wait for it."""
        pickle.dump((function, arguments, False), (child := self._started()).stdin)
        child.stdin.flush()

    def call(self, seconds: float, function: Callable[..., T], *arguments: Any) -> T:
        """`function` must be importable. What passes between the two processes never comes from anywhere else."""
        child = self._started()
        watchdog = threading.Timer(seconds, child.kill)
        watchdog.start()
        try:
            pickle.dump((function, arguments, True), child.stdin)
            child.stdin.flush()
            succeeded, result = pickle.load(child.stdout)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            self.close()
            raise CallFailed("it crashed or hung") from None
        finally:
            watchdog.cancel()
        if not succeeded:
            raise CallFailed(result)
        return result

    def end(self) -> None:
        """Makes the present call and all later ones fail. Any thread may do this."""
        self._has_ended = True
        if (child := self._child) is not None:
            child.kill()

    def close(self) -> None:
        """Ends the child, and with it any call in progress."""
        child, self._child = self._child, None
        if child is not None:
            child.kill()
            with suppress(OSError, ValueError):
                child.__exit__(None, None, None)


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides when to stop
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # drivers print
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        function, arguments, is_awaited = pickle.load(sys.stdin.buffer)
        try:
            reply = True, function(*arguments)
        except Exception as error:
            reply = False, f"{type(error).__name__}: {error}"
        if is_awaited:
            pickle.dump(reply, replies)
            replies.flush()
    os._exit(0)  # Its parent has gone, and a driver takes long to shut down.
