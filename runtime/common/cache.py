"""The disk cache. Its sections share one size limit, and the entries that were used longest ago make room for new ones.

Any number of processes may use it at once. An entry is one file, whose modification time says when it was last used.
A cache that cannot be read or written costs time, and is never an error.
"""

import hashlib
import os
import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from texelc.runtime.common.byte_counts import parse_size
from texelc.runtime.common.errors import ArtifactError, OptionError
from texelc.runtime.common.files import remove_abandoned_drafts, replacing

Section = Literal["binaries", "plans"]

DEFAULT_LIMIT = 4 << 30
_SHARE_KEPT = 0.9
"""An eviction frees a tenth of the limit, so that the next few writes need none."""
_LEDGER = "texelc.ledger"
"""This file lists the sizes of the entries written, as 64-bit integers, so that a write need not list the folders."""
_CHECKSUM_BYTES = 4


def cache_directory() -> Path:
    if chosen := os.environ.get("TEXELC_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "texelc")


def size_limit() -> int:
    """Returns the most bytes that all entries may take together."""
    text = os.environ.get("TEXELC_CACHE_LIMIT")
    try:
        return parse_size(text) if text else DEFAULT_LIMIT
    except OptionError as error:
        raise OptionError(f"TEXELC_CACHE_LIMIT: {error}") from None


def entry_path(section: Section, key: str) -> Path:
    """Returns where an entry belongs. The key must spell out everything that the entry's content depends on."""
    return cache_directory() / section / hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()


def mark_used(path: Path) -> None:
    """Moves an entry to the back of the queue for eviction."""
    with suppress(OSError):
        os.utime(path)


def store(path: Path, write: Callable[[Path], None]) -> None:
    """Adds an entry, and evicts others if it does not fit. `write` must create the file through `replacing`.

    An entry that is larger than the limit is dropped, and evicts nothing.
    """
    limit = size_limit()
    if not limit:
        return
    with suppress(OSError, ArtifactError):
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        write(path)
        if (size := path.stat().st_size) > limit:
            path.unlink()
        elif not _fits_by_ledger(size, limit):
            _evict(limit, newest=path)


def _checksum(content: bytes | memoryview) -> bytes:
    """It starts from 1, so that a file of zeros fails. SHA-256 would take a large part of the time to start."""
    return zlib.crc32(content, 1).to_bytes(_CHECKSUM_BYTES, "little")


def read_entry(path: Path) -> memoryview | None:
    """Returns what `write_entry` stored, or None if the entry is missing or damaged."""
    try:
        entry = memoryview(path.read_bytes())
    except OSError:
        return None
    checksum, content = entry[-_CHECKSUM_BYTES:], entry[:-_CHECKSUM_BYTES]
    if _checksum(content) != checksum:
        return None
    mark_used(path)
    return content


def write_entry(path: Path, content: bytes | memoryview) -> None:
    """Stores some bytes with their checksum, which lets `read_entry` notice damage."""

    def write(path: Path) -> None:
        with replacing(path, durable=False, tidy=False) as file:
            file.write(content)
            file.write(_checksum(content))

    store(path, write)


def _fits_by_ledger(size: int, limit: int) -> bool:
    """Notes a new entry, and returns whether the ledger shows that the cache is still within its limit."""
    ledger = cache_directory() / _LEDGER
    if not ledger.exists():
        return False
    with open(ledger, "ab") as file:
        file.write(size.to_bytes(8, "little"))
    sizes = ledger.read_bytes()
    return len(sizes) % 8 == 0 and bool(np.frombuffer(sizes, "<u8").sum(dtype=float) <= limit)


def _evict(limit: int, newest: Path) -> None:
    """Measures the cache, removes the least recently used entries if it is too large, and starts a new ledger."""
    entries = []
    for section in get_args(Section):
        folder = cache_directory() / section
        remove_abandoned_drafts(folder)
        # The folder may be one that the user keeps other files in.
        for path in filter(lambda path: re.fullmatch("[0-9a-f]{64}", path.name), folder.glob("*")):
            with suppress(OSError):
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
    total = sum(size for _, size, _ in entries)
    goal = limit if total <= limit else limit * _SHARE_KEPT
    for _, size, path in sorted(entries):
        if total > goal and path != newest:
            with suppress(OSError):
                path.unlink(missing_ok=True)
                total -= size
    with replacing(cache_directory() / _LEDGER, durable=False) as file:
        file.write(total.to_bytes(8, "little"))
