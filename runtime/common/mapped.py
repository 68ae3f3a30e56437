"""Large files of weights, mapped into memory. Their pages are given back after each use, so the host holds no copy."""

import ctypes
import mmap
import os
import sys
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np

from texelc.runtime.common.cache import cache_directory
from texelc.runtime.common.errors import ModelError

LEAST_BYTES = 256 << 20
"""A smaller file is read whole, and may then change as it likes."""
ALIGNMENT = 64


class MappedFile(mmap.mmap):
    """Its memory follows the file. So a reader calls `check` before it reads, and keeps no view of it for later."""

    path: Path
    _descriptor: int
    """This stays open, and leads to the file whatever that is called by then."""
    _opened: os.stat_result

    @staticmethod
    def of(path: Path) -> "MappedFile":
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            mapped = MappedFile(file.fileno(), 0, access=mmap.ACCESS_READ)
            mapped.path, mapped._descriptor, mapped._opened = path, os.dup(file.fileno()), status
        weakref.finalize(mapped, os.close, mapped._descriptor)
        return mapped

    def check(self) -> None:
        """Refuses a file that has been written to. One that was moved, removed or replaced still holds what it held."""
        then, now = self._opened, os.fstat(self._descriptor)
        # A writer can set the time of modification back. The time of change shows that, but new names move it too.
        is_touched = now.st_ctime_ns != then.st_ctime_ns and now.st_nlink == then.st_nlink and self._is_in_place()
        if is_touched or (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
            raise ModelError(f"{self.path} has changed since the model was opened: compile the model again")

    def _is_in_place(self) -> bool:
        try:
            return os.path.samestat(self.path.stat(), self._opened)
        except OSError:
            return False

    def release(self) -> None:
        if sys.platform != "win32":
            self.madvise(mmap.MADV_DONTNEED)


class _Private(MappedFile):
    def check(self) -> None:
        """Nobody else can write to it."""


class Spill:
    """It moves data from the heap to a mapped file without a name. If the disk has no room, they stay."""

    def __init__(self, size: int) -> None:
        self._mapped: MappedFile | None = None
        self._used = 0
        if size >= LEAST_BYTES:
            with suppress(OSError, OverflowError):
                cache_directory().mkdir(parents=True, exist_ok=True, mode=0o700)  # The usual place may be in memory.
                self._file = tempfile.TemporaryFile(buffering=0, dir=cache_directory())  # noqa: SIM115
                weakref.finalize(self, self._file.close)
                self._file.truncate(size)
                self._mapped = _Private(self._file.fileno(), size, access=mmap.ACCESS_READ)

    def moved(self, data: bytes | memoryview) -> bytes | memoryview:
        start, end = self._used, self._used + len(data)
        if self._mapped is not None and start < end <= len(self._mapped):
            with suppress(OSError):
                self._file.seek(start)
                if self._file.write(data) == len(data):
                    self._used = end + -end % ALIGNMENT
                    return memoryview(self._mapped)[start:end]
        return data


def file_under(array: np.ndarray) -> MappedFile | None:
    """Returns the file whose memory an array is a view of, if there is one."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    return owner if isinstance(owner, MappedFile) else None


def trim_heap() -> None:
    """Gives the system the free pages that glibc would keep."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
