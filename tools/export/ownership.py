"""Tells the files that an export wrote from a user's own, which it must never replace."""

import os
import re
from pathlib import Path

from texelc.runtime.common.errors import ArtifactError

WEIGHT_ALIGNMENT = 128
"""Each weight starts at a multiple of this, and the file ends with so many zeros."""
HARNESS_HEADING = "/* A harness, exported by texelc."
HARNESS_MAGIC = b"texelc harness\n\0"
_HARNESS_STARTS = {"harness.c": HARNESS_HEADING.encode(), "harness.data": HARNESS_MAGIC}
HARNESS_FILES = list(_HARNESS_STARTS)


def heading(name: str) -> str:
    """Returns how the header and the source of a model begin. Every version of texelc has written it so."""
    return f"/* The model {name}, exported by texelc."


def _bytes_at(path: Path, offset: int, count: int) -> bytes:
    """Returns nothing for what is no readable file. A negative offset counts from the end."""
    try:
        if not path.is_file():
            return b""
        with path.open("rb") as file:
            file.seek(offset, os.SEEK_END if offset < 0 else os.SEEK_SET)
            return file.read(count)
    except OSError:
        return b""


def _is_exported_code(path: Path) -> bool:
    start = os.fsencode(heading(path.stem))
    return _bytes_at(path, 0, len(start)) == start


def check_replaceable(folder: Path, name: str, with_harness: bool) -> None:
    """Raises if a file of the model's name is there, and no export wrote it.

    Weights have no heading, so they count as exported only beside their code.
    """
    *code, weights = (folder / f"{name}{suffix}" for suffix in (".h", ".c", ".weights"))
    exported = list(filter(_is_exported_code, code))
    if exported and _bytes_at(weights, -WEIGHT_ALIGNMENT, WEIGHT_ALIGNMENT) == bytes(WEIGHT_ALIGNMENT):
        exported.append(weights)
    harness = {folder / file: start for file, start in _HARNESS_STARTS.items() if with_harness}
    exported += [path for path, start in harness.items() if _bytes_at(path, 0, len(start)) == start]
    for path in (*code, weights, *harness):
        if path not in exported and os.path.lexists(path):
            raise ArtifactError(
                f'"{path}" exists, and is not from an earlier export: remove it, or choose another folder or --name'
            )


def models_in(folder: Path) -> list[str]:
    """Returns the names of the models whose source is in a folder."""
    return [path.stem for path in folder.glob("*.c") if _is_exported_code(path)]


def libraries_in(project: Path) -> tuple[str, list[str]]:
    """Returns the text of a CMakeLists.txt, with plain line ends, and the static libraries that it adds."""
    text = _bytes_at(project, 0, 1 << 20).decode(errors="replace").replace("\r\n", "\n")
    return text, re.findall(r"^add_library\((\w+) STATIC", text, re.MULTILINE | re.ASCII)
