"""The callback through which long work reports its progress."""

from collections.abc import Callable

from texelc.runtime.common.errors import OptionError

Progress = Callable[[str, int, int], None]
"""Receives what is being done, how many parts are finished, and how many there are."""


def check_progress(progress: Progress | None) -> None:
    if progress is not None and not callable(progress):
        raise OptionError(f"progress must be a function, not {progress!r:.80}")
