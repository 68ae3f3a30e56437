"""Rounds whole numbers to multiples and to powers of two."""

from texelc.runtime.sizes.dim import upper


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def powers(low: int, high: int) -> list[int]:
    """The powers of two from `low` to `high`, both included."""
    return [1 << power for power in range(high.bit_length()) if 1 << power >= low]


def power_above(number: int) -> int:
    """The least power of two that is at least `number`."""
    return 1 << (max(1, upper(number)) - 1).bit_length()


def aligned(size: int, alignment: int) -> int:
    return ceil_div(size, alignment) * alignment
