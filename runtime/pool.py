"""A pool holds the tensors of many states, so that one kernel can reach them all.

It has a buffer for each input of the state, which is a matrix of lines. A state has a seat there: some consecutive
lines of each buffer. Seats never move when the buffers grow, and one is free again when its state drops it.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

from texelc.runtime.common.byte_counts import format_size
from texelc.runtime.common.errors import DeviceError, OptionError
from texelc.runtime.execute.arguments import Memory
from texelc.runtime.execute.workspace import Workspace
from texelc.runtime.format.growth import HEADROOM
from texelc.runtime.format.layouts import MAX_ELEMENTS
from texelc.runtime.opencl.buffers import moved


@dataclass(frozen=True)
class Need:
    """This is what one run needs of a seat, for the tensors of one kind."""

    lines: int = 0
    ample: int = 0
    """So many lines leave a cache room to grow."""
    swaps: bool = False
    """The run writes the tensors anew, beside the old ones."""

    def __or__(self, other: "Need") -> "Need":
        return Need(max(self.lines, other.lines), max(self.ample, other.ample), self.swaps or other.swaps)


@dataclass
class Extent:
    lines: int
    starts: list[int] = field(default_factory=list)
    """The tensors start at the first of these lines. Any second one starts their spare."""

    def meets(self, need: Need) -> bool:
        return need.lines <= self.lines and len(self.starts) > need.swaps


@dataclass(eq=False)
class Seat:
    pool: "Pool"
    extents: list[Extent] = field(default_factory=list)
    """There is one for each kind of tensor."""

    def place(self, slot: int) -> tuple[Memory, int, int]:
        """Returns the buffer that holds a tensor, and the bytes at which its room there starts and ends."""
        extent, line = self.extents[self.pool.kinds[slot]], self.pool.line_bytes[slot]
        return self.pool.memories[slot], extent.starts[0] * line, (extent.starts[0] + extent.lines) * line

    @property
    def nbytes(self) -> int:
        return self.pool.bytes_for([extent.lines * len(extent.starts) for extent in self.extents])


class Pool:
    def __init__(self, workspace: Workspace, kinds: Sequence[int], line_bytes: Sequence[int]) -> None:
        """Each input of the state has a kind, and lines of so many bytes."""
        self.queue, self.kinds, self.line_bytes = workspace.queue, kinds, line_bytes
        self._largest = min(workspace.target.max_allocation, MAX_ELEMENTS)
        self.lines = [0] * (max(kinds) + 1)
        """The buffers of each kind have so many."""
        self.memories: list[Memory] = [None] * len(kinds)
        self._seats: weakref.WeakSet[Seat] = weakref.WeakSet()

    def bytes_for(self, lines: Sequence[int]) -> int:
        return sum(lines[kind] * size for kind, size in zip(self.kinds, self.line_bytes, strict=True))

    def new_seats(self, needs: Sequence[Sequence[Need]], room: int | None) -> list[Seat]:
        """Returns a seat for each list of needs. Their contents are undefined. The pool may take `room` bytes."""
        for is_ample in True, False:
            seats = [self._seat(each, is_ample) for each in needs]
            ends = [max([lines, *(span.stop for span in self._taken(kind))]) for kind, lines in enumerate(self.lines)]
            roomy = [
                old if old == end else max(end, int(old * HEADROOM)) for old, end in zip(self.lines, ends, strict=True)
            ]
            if lines := next((each for each in (roomy, ends) if self._affords(each, room)), None):
                self._grow(lines)
                return seats
            for seat in seats:
                self._seats.discard(seat)
        if self._affords(ends, None):
            raise OptionError(
                f"the states in batches need {format_size(self.bytes_for(ends))} together, and memory_budget "
                f"leaves them {format_size(max(0, room or 0))}: drop some of them, or raise the budget"
            )
        raise DeviceError(
            f"the states in batches need a buffer of over {format_size(self._largest)} for one of their caches, which "
            "is more than the device or a kernel can address: drop some of them"
        )

    def _affords(self, lines: Sequence[int], room: int | None) -> bool:
        largest = max(lines[kind] * size for kind, size in zip(self.kinds, self.line_bytes, strict=True))
        return largest <= self._largest and (room is None or self.bytes_for(lines) <= room)

    def _taken(self, kind: int) -> list[range]:
        extents = (each for seat in self._seats for each in seat.extents[kind : kind + 1])
        return sorted(
            (range(at, at + each.lines) for each in extents for at in each.starts), key=lambda span: span.start
        )

    def _seat(self, needs: Sequence[Need], is_ample: bool) -> Seat:
        """Each extent takes the first gap that is long enough."""
        self._seats.add(seat := Seat(self))
        for kind, need in enumerate(needs):
            seat.extents.append(extent := Extent(max(1, need.lines, need.ample * is_ample)))
            for _ in range(1 + need.swaps):
                start = 0
                for span in self._taken(kind):
                    start = span.stop if span.start < start + extent.lines else start
                extent.starts.append(start)
        return seat

    def _grow(self, lines: list[int]) -> None:
        for slot, (kind, size) in enumerate(zip(self.kinds, self.line_bytes, strict=True)):
            if lines[kind] > self.lines[kind]:
                self.memories[slot] = moved(
                    self.queue, self.memories[slot], self.lines[kind] * size, lines[kind] * size
                )
        self.lines = lines
