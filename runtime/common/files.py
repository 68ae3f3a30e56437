"""Reads and writes files so that a failure is a clear error and leaves nothing half-written."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from texelc.runtime.common.errors import ArtifactError

PathLike = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise ArtifactError(f"expected the path of a file, not {path!r:.80}")
    return Path(path)


@contextmanager
def replacing(path: PathLike, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Opens a file that takes the place of `path` once it is complete. `durable` waits for the disk."""
    final = Path(os.path.realpath(as_path(path)))
    if os.path.exists(final) and not os.path.isfile(final):
        raise ArtifactError(f'cannot write "{path}": it is not a regular file')
    draft = final.with_name(f".texelc-{secrets.token_hex(8)}.tmp")
    try:
        with open(draft, "xb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(draft, final)
    except OSError as error:
        raise ArtifactError(f'cannot write "{path}": {error.strerror or error}') from None
    finally:
        with suppress(OSError):
            draft.unlink()


def read_bytes(path: PathLike, limit: int) -> bytes:
    """The content of a file of at most `limit` bytes."""
    try:
        with open(as_path(path), "rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise ArtifactError(f'cannot read "{path}": {error.strerror or error}') from None
    if len(data) > limit:
        raise ArtifactError(f'cannot read "{path}": it is larger than {limit} bytes')
    return data


def cache_directory() -> Path:
    if chosen := os.environ.get("TEXELC_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "texelc")
