"""`--verify-diagnostics`: comments in the input say which errors and remarks it must give, and where.

// expected-error @below {{has no axis 7}}
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from texelc.compiler.ir.diagnostics import Remark
from texelc.tools.mlir_files import Diagnostic

_COMMENT = re.compile(r"expected-(error|remark)\s*(?:@([+-]\d+|above|below|unknown))?\s*\{\{(.*)\}\}")


@dataclass(frozen=True)
class _Expectation:
    severity: str
    text: str
    line: int | None
    written_on: int

    def is_met_by(self, diagnostic: Diagnostic) -> bool:
        note = diagnostic.note
        return (diagnostic.severity, note.line) == (self.severity, self.line) and self.text in note.message


def _line(number: int, place: str | None, comments: Sequence[int]) -> int | None:
    """`@above` and `@below` pass over other expectations."""
    if place == "unknown":
        return None
    if place not in ("above", "below"):
        return number + int(place or 0)
    while number in comments:
        number += 1 if place == "below" else -1
    return number


def _expectations(source: str) -> Iterator[_Expectation]:
    lines = enumerate(source.split("\n"), start=1)
    comments = {number: match for number, line in lines if (match := _COMMENT.search(line))}
    for number, match in comments.items():
        severity, place, text = match.groups()
        yield _Expectation(severity, text, _line(number, place, list(comments)), number)


def mismatches(source: str, diagnostics: Sequence[Diagnostic]) -> list[Diagnostic]:
    """An error for each diagnostic that `source` does not expect, and for each that it expects in vain."""
    waiting, problems = list(_expectations(source)), []
    for diagnostic in diagnostics:
        if met := next((each for each in waiting if each.is_met_by(diagnostic)), None):
            waiting.remove(met)
        else:
            note = diagnostic.note
            problems.append(Remark(note.nodes, note.line, f"unexpected {diagnostic.severity}: {note.message}"))
    for each in waiting:
        problems.append(Remark((), each.written_on, f'expected {each.severity} "{each.text}" was not produced'))
    return [Diagnostic("error", problem) for problem in problems]
