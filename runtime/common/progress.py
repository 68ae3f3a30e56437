"""The callback through which long work reports its progress, and the bar that shows it on a terminal."""

import sys
import time
from collections.abc import Callable

from texelc.runtime.common.errors import OptionError

Progress = Callable[[str, int, int], None]
"""Receives what is being done, how many parts are finished, and how many there are."""

PATIENCE = 2.0
"""A wait of fewer seconds shows no bar unasked."""
_BAR_WIDTH = 24
_ERASE_LINE = "\r\x1b[K"


def chosen_progress(progress: Progress | None) -> Progress:
    """Returns the caller's function, or else the default."""
    if progress is not None and not callable(progress):
        raise OptionError(f"progress must be a function, not {progress!r:.80}")
    return _LongWaits() if progress is None else progress


def printable(text: str) -> str:
    """Escapes control characters, which a name in a model could use to drive the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def _on_terminal(text: str) -> None:
    if getattr(sys.stderr, "isatty", bool)():  # A program may have replaced the stream, or have none.
        print(_ERASE_LINE + text, end="", file=sys.stderr, flush=True)


def show_progress(activity: str, done: int, total: int) -> None:
    """Draws one line on standard error, if that is a terminal. It disappears when the work is done."""
    if done >= total:
        return clear_progress()
    bar = ("#" * (_BAR_WIDTH * done // total)).ljust(_BAR_WIDTH)
    _on_terminal(f"[{bar}] {done}/{total} {printable(activity):.40}")


def clear_progress() -> None:
    _on_terminal("")


class _LongWaits:
    """It shows progress once a wait has lasted a while. Activities that follow each other at once are one wait."""

    def __init__(self) -> None:
        self._start = self._last = -PATIENCE
        self._is_over = True

    def __call__(self, activity: str, done: int, total: int) -> None:
        now = time.monotonic()
        if self._is_over and now > self._last + PATIENCE:
            self._start = now
        self._last, self._is_over = now, done >= total
        if now >= self._start + PATIENCE:
            show_progress(f"texelc: {activity}", done, total)
