"""What kernels check as they run. Each check has a word in the status buffer, which stays zero while all is well."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Check:
    kind: Literal["index", "overflow", "suspect", "witness"]
    """It says what it means if the word is set.

    - "index": an index was out of range. The word holds that index, or one more if it is not negative.
    - "overflow": a finite result was too large for half.
    - "suspect": an operand or a sum inside a product was. Padding may cause that, so it needs its witness.
    - "witness": that product has given an infinity or a NaN. This word follows its suspect, and alone means nothing.
    """
    node: str
    rule: str = ""
    """For an index, this ends the sentence "the index 7 ..."."""


def failed(checks: Sequence[Check], words: Sequence[int]) -> list[tuple[Check, int]]:
    """Returns each check that has failed, with its word."""
    rows = zip(checks, words, [*words[1:], 0], strict=True)
    return [
        (check, word)
        for check, word, witness in rows
        if word and check.kind != "witness" and (witness or check.kind != "suspect")
    ]


def message_parts(check: Check) -> tuple[str, str]:
    """Returns the text before and after the index. Only the message of an index has both."""
    if check.kind == "index":
        return f'"{check.node}": the index ', f" {check.rule}"
    return f'"{check.node}" computes a value beyond ±65,504, the range of fp16: compile with that node in keep_fp32', ""


def describe(check: Check, word: int) -> str:
    before, after = message_parts(check)
    return f"{before}{word - (word > 0)}{after}" if after else before
