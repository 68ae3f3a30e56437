"""Writes values as C."""

from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)

_LONGEST_LITERAL = 4000
"""C99 promises string literals of only 4,095 bytes."""
_ESCAPES = {ord("\n"): "\\n", ord('"'): '\\"', ord("\\"): "\\\\", ord("?"): "\\?"}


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
