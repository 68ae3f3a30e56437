"""Writes values as C."""

import re
from collections.abc import Hashable, Iterable
from importlib import resources
from typing import Generic, TypeVar

import numpy as np

K = TypeVar("K", bound=Hashable)

_LONGEST_LITERAL = 4000
"""C99 promises string literals of only 4,095 bytes."""
_ESCAPES = {ord("\n"): "\\n", ord('"'): '\\"', ord("\\"): "\\\\", ord("?"): "\\?"}


def template(file: str, name: str) -> str:
    """Returns a file of `templates/`, with a model's name in place of each NAME."""
    text = (resources.files("texelc.tools.export") / "templates" / file).read_text(encoding="ascii")
    return re.sub(r"\bNAME", name, text)


def literal(text: str | bytes) -> str:
    """Returns a string literal, which stays text whatever it holds. A text that is too long for C is cut short."""
    data = text if isinstance(text, bytes) else text.encode(errors="backslashreplace")
    spelled = (
        _ESCAPES.get(byte) or (chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}") for byte in data[:_LONGEST_LITERAL]
    )
    return f'"{"".join(spelled)}"'


def pieces(source: str) -> list[str]:
    """Returns a kernel as a few literals, each of whole lines where that is possible, and with one line to a line."""
    groups: list[list[bytes]] = [[]]
    size = 0
    for line in source.encode().splitlines(keepends=True):
        for part in (line[start : start + _LONGEST_LITERAL] for start in range(0, len(line), _LONGEST_LITERAL)):
            if (size := size + len(part)) > _LONGEST_LITERAL:
                groups.append([])
                size = len(part)
            groups[-1].append(part)
    return ["\n  ".join(map(literal, group)) for group in groups]


def array(declaration: str, rows: Iterable[str], last: str) -> str:
    """Returns a constant array. It ends with a row that nothing reads, since C has no empty arrays."""
    return f"static const {declaration}[] = {{\n" + "".join(f"  {row},\n" for row in rows) + f"  {last}\n}};\n"


def indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


class Numbers(dict[K, int], Generic[K]):
    """It gives each key that it is asked for the next number."""

    def __missing__(self, key: K) -> int:
        self[key] = len(self)
        return self[key]


class Checksum:
    """It computes what `checksum` in types.c does, for a file of whole words that comes in pieces."""

    _MASK = (1 << 64) - 1

    def __init__(self) -> None:
        self.size = self._low = self._high = 0

    def add(self, words: np.ndarray) -> None:
        if words.size:
            running = np.cumsum(words ^ words >> np.uint64(32), dtype=np.uint64) + np.uint64(self._low)
            self._low, self._high = int(running[-1]), self._high + int(running.sum(dtype=np.uint64)) & self._MASK
            self.size += words.nbytes

    @property
    def value(self) -> int:
        low, high = self._low + self.size & self._MASK, self._high + self.size * (self.size // 8) & self._MASK
        return low ^ (high << 1 | high >> 63) & self._MASK
