"""Reads and writes files so that a failure is a clear error and leaves nothing half-written."""

import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from texelc.runtime.common.errors import ArtifactError

if sys.platform != "win32":
    import fcntl

PathLike = str | os.PathLike[str]

_DRAFTS = f".texelc-{'[0-9a-f]' * 16}.tmp"


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise ArtifactError(f"expected the path of a file, not {path!r:.80}")
    return Path(path)


def has_suffix(path: PathLike, *suffixes: str) -> bool:
    """Returns whether a file's name ends in one of these lower-case suffixes, in any letter case."""
    return os.fspath(path).lower().endswith(suffixes)


@contextmanager
def replacing(path: PathLike, *, durable: bool = True, tidy: bool = True) -> Iterator[BinaryIO]:
    """Opens a hidden draft, which takes the place and the permissions of `path` once it is complete.

    `durable` waits for the disk. `tidy` first removes the drafts that killed processes have left in that folder.
    """
    final = Path(os.path.realpath(as_path(path)))
    exists = os.path.exists(final)
    if exists and not os.path.isfile(final):
        raise ArtifactError(f'cannot write "{path}": it is not a regular file')
    if tidy:
        remove_abandoned_drafts(final.parent)
    try:
        with ExitStack() as cleanup:
            draft, file = _new_draft(final.parent, 0o600 if exists else 0o666, cleanup)
            with file:
                if exists:
                    _copy_permissions(final, draft)
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            os.replace(draft, final)
    except OSError as error:
        raise ArtifactError(f'cannot write "{path}": {error.strerror or error}') from None


def _new_draft(folder: Path, mode: int, cleanup: ExitStack) -> tuple[Path, BinaryIO]:
    """Creates a draft and locks it, to show that its writer is alive. `cleanup` unlocks and removes it."""
    while True:
        draft = folder / f".texelc-{secrets.token_hex(8)}.tmp"
        cleanup.callback(_remove, draft)
        file = cleanup.enter_context(open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)))  # noqa: SIM115
        if sys.platform != "win32":
            holder = os.dup(file.fileno())  # The lock has to outlast the open file, until the draft is renamed.
            cleanup.callback(os.close, holder)
            with suppress(OSError):  # Where files cannot be locked, no draft is ever taken for abandoned either.
                fcntl.flock(holder, fcntl.LOCK_EX)
        if draft.exists():  # Otherwise another process tidied it away just before it was locked.
            return draft, file


def _copy_permissions(original: Path, draft: Path) -> None:
    """Copies the owner, the mode and any access list, as far as this user and this file system allow."""
    with suppress(OSError):
        status = original.stat()
        if sys.platform != "win32":
            with suppress(OSError):
                os.chown(draft, -1, status.st_gid)
                os.chown(draft, status.st_uid, -1)
        shutil.copystat(original, draft)
        os.utime(draft)
        if draft.stat().st_gid != status.st_gid:  # Another group gets only what everyone had.
            draft.chmod(status.st_mode & 0o707 | (status.st_mode & 0o7) << 3)


def remove_abandoned_drafts(folder: Path) -> None:
    """Removes the drafts whose writers have died. A live writer holds a lock, or on Windows, the open file."""
    with suppress(OSError):
        for draft in filter(Path.is_file, folder.glob(_DRAFTS)):
            with suppress(OSError), ExitStack() as lock:
                if sys.platform != "win32":
                    fcntl.flock(lock.enter_context(open(draft, "rb")), fcntl.LOCK_SH | fcntl.LOCK_NB)
                draft.unlink()


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def read_bytes(path: PathLike, limit: int) -> bytes:
    """Returns the content of a file, which may have at most `limit` bytes."""
    try:
        with open(as_path(path), "rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise ArtifactError(f'cannot read "{path}": {error.strerror or error}') from None
    if len(data) > limit:
        raise ArtifactError(f'cannot read "{path}": it is larger than {limit} bytes')
    return data
