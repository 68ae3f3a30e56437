"""Large files of weights, mapped into memory. Their pages are given back after each use, so the host holds no copy."""

import mmap
import os
import sys
from pathlib import Path

import numpy as np

from texelc.runtime.common.errors import ModelError

LEAST_BYTES = 256 << 20
"""A smaller file is read whole, and may then change as it likes."""


class MappedFile(mmap.mmap):
    path: Path
    _stamp: tuple[int, ...]

    @staticmethod
    def of(path: Path) -> "MappedFile":
        with path.open("rb") as file:
            mapped = MappedFile(file.fileno(), 0, access=mmap.ACCESS_READ)
            mapped.path, mapped._stamp = path, _stamp_of(os.fstat(file.fileno()))
        return mapped

    def check(self) -> None:
        """Refuses a file that has been written to. One that was removed or replaced still holds what it held."""
        stamp = _stamp_of(self.path.stat()) if self.path.exists() else self._stamp
        if stamp[0] == self._stamp[0] and stamp != self._stamp:
            raise ModelError(f"{self.path} has changed since the model was opened: compile the model again")

    def release(self) -> None:
        if sys.platform != "win32":
            self.madvise(mmap.MADV_DONTNEED)


def _stamp_of(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def file_under(array: np.ndarray) -> MappedFile | None:
    """Returns the file whose memory an array is a view of, if there is one."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    return owner if isinstance(owner, MappedFile) else None
