"""Byte counts as people write them."""

import re
from fractions import Fraction

from texelc.runtime.common.errors import OptionError

_PREFIXES = "KMGT"


def format_size(size: int) -> str:
    """1536 is "1.5 KiB"."""
    power = min(max(size.bit_length() - 1, 0) // 10, len(_PREFIXES))
    return f"{size / 1024**power:.4g} {_PREFIXES[power - 1]}iB" if power else f"{size} B"


def parse_size(text: str) -> int:
    """Reads "700000", "64MiB" (powers of 1024, as is a bare "64M") or "2.5 MB" (powers of 1000)."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d{1,20})?) ?(?:B|([KMGT])(IB|B)?)?", text.strip().upper())
    if match is None:
        raise OptionError(f'"{text}" is not a size: write bytes, or a number and a unit, such as 64MiB')
    number, prefix, unit = match.groups()
    power = _PREFIXES.index(prefix) + 1 if prefix else 0
    return int(Fraction(number) * (1000 if unit == "B" else 1024) ** power)
