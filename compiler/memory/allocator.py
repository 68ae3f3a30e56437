"""Packs blocks with known lifetimes into arenas.

The size of the result depends only on the blocks' sizes and on which lives meet, not on their order or on how time is
counted. So a scheduler that packs a plan before it builds it learns exactly what that plan will take.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from texelc.compiler.builder.rounding import aligned

REPAIR_WORK = 6000
"""How many blocks may be placed in all while trying to close the gaps in a packing."""


@dataclass(frozen=True, order=True)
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

    @property
    def size(self) -> int:
        return sum(self.arenas)


def _in_crowded_time(blocks: Sequence[Block]) -> list[Block]:
    """Counts only the times at which the set of live blocks is at its fullest."""
    firsts, lasts = np.array([block.first for block in blocks]), np.array([block.last for block in blocks])
    ends = np.unique(lasts)
    crowded = np.unique(ends[np.searchsorted(ends, firsts)])
    spans = np.searchsorted(crowded, firsts).tolist(), (np.searchsorted(crowded, lasts, "right") - 1).tolist()
    return [replace(block, first=first, last=last) for block, first, last in zip(blocks, *spans, strict=True)]


def _crowd(blocks: Sequence[Block]) -> int:
    """The most bytes that are live together, each block with its padding: a packing this small has no gaps."""
    changes = [0] * (len(blocks) + 1)
    for block in blocks:
        changes[block.first] += aligned(block.size, block.alignment)
        changes[block.last + 1] -= aligned(block.size, block.alignment)
    return int(np.cumsum(changes).max())


def _first_fit(blocks: Sequence[Block], limit: int, order: Sequence[int]) -> Packing:
    placed: list[list[int]] = [[] for _ in blocks]
    places = [(0, 0)] * len(blocks)
    arenas: list[int] = []
    for number in order:
        block = blocks[number]
        times = placed[block.first : block.last + 1]
        taken = sorted((*places[other], blocks[other].size) for other in set().union(*times))
        for arena in range(len(arenas) + 1):
            start = 0
            for offset, size in (entry[1:] for entry in taken if entry[0] == arena):
                if start + block.size <= offset:
                    break
                start = max(start, aligned(offset + size, block.alignment))
            if start + block.size <= limit:
                break
        places[number] = arena, start
        arenas += [0] * (arena + 1 - len(arenas))
        arenas[arena] = max(arenas[arena], start + block.size)
        for present in times:
            present.append(number)
    return Packing(places, arenas)


_PRIORITIES: tuple[Callable[[Block], tuple], ...] = (
    lambda block: (-block.size, block.first),
    lambda block: (-block.size * (block.last - block.first + 1), block.first),
    lambda block: (block.first - block.last, -block.size),
    lambda block: (block.first, -block.size),
)


def _attempts(blocks: Sequence[Block], limit: int) -> Iterator[Packing]:
    """First fit in each order. Then, over and over, the block that ended highest goes first."""
    numbers = range(len(blocks))
    orders = [sorted(numbers, key=lambda n: (priority(blocks[n]), blocks[n])) for priority in _PRIORITIES]
    for _ in range(max(1, min(REPAIR_WORK // (len(blocks) * len(orders)), len(blocks)))):
        for order in orders:
            packing = _first_fit(blocks, limit, order)
            yield packing
            highest = max(order, key=lambda n: (packing.places[n][0], packing.places[n][1] + blocks[n].size))
            order.remove(highest)
            order.insert(0, highest)


def pack(blocks: Sequence[Block], limit: int) -> Packing:
    """A small packing into arenas of at most `limit` bytes. No block is larger."""
    if not blocks:
        return Packing([], [])
    blocks = _in_crowded_time(blocks)
    enough, attempts = _crowd(blocks), _attempts(blocks, limit)
    best = next(attempts)
    while best.size > enough and (packing := next(attempts, None)):
        best = min(best, packing, key=lambda each: each.size)
    return best
