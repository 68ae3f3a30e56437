"""Packs blocks with known lifetimes into arenas."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Block:
    size: int
    alignment: int
    first: int
    last: int


@dataclass(frozen=True)
class Packing:
    places: list[tuple[int, int]]
    """The arena and the offset of each block."""
    arenas: list[int]
    """The size of each arena."""


def _first_fit(blocks: Sequence[Block], limit: int, priority: Callable[[Block], tuple]) -> Packing:
    first, last, size = (np.array([getattr(block, name) for block in blocks]) for name in ("first", "last", "size"))
    arena, offset = np.full(len(blocks), -1), np.zeros(len(blocks), np.int64)
    arenas: list[int] = []
    for number in sorted(range(len(blocks)), key=lambda number: priority(blocks[number])):
        block = blocks[number]
        together = (first <= block.last) & (last >= block.first)
        for candidate in range(len(arenas) + 1):
            others = np.flatnonzero(together & (arena == candidate))
            start = 0
            for taken, length in sorted(zip(offset[others].tolist(), size[others].tolist(), strict=True)):
                if start + block.size <= taken:
                    break
                start = max(start, -(-(taken + length) // block.alignment) * block.alignment)
            if start + block.size <= limit:
                break
        arena[number], offset[number] = candidate, start
        arenas += [0] * (candidate + 1 - len(arenas))
        arenas[candidate] = max(arenas[candidate], start + block.size)
    return Packing(list(zip(arena.tolist(), offset.tolist(), strict=True)), arenas)


_PRIORITIES: tuple[Callable[[Block], tuple], ...] = (
    lambda block: (-block.size, block.first),
    lambda block: (-block.size * (block.last - block.first + 1), block.first),
    lambda block: (block.first - block.last, -block.size),
    lambda block: (block.first, -block.size),
)


def pack(blocks: Sequence[Block], limit: int) -> Packing:
    """The smallest of several first-fit packings into arenas of at most `limit` bytes. No block is larger."""
    return min((_first_fit(blocks, limit, priority) for priority in _PRIORITIES), key=lambda p: sum(p.arenas))
