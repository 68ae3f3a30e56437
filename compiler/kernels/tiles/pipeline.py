"""Tiles that a work-group copies from global to local memory, some steps of a sum ahead of their use."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

from texelc.compiler.builder.control import clamp, when
from texelc.compiler.builder.index import Index, Indexish, as_index, at_least_zero, variable
from texelc.compiler.builder.summation import Summation
from texelc.compiler.builder.values import Val, statement
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.tiles.streams import Portion, Stream, portions
from texelc.compiler.kernels.views.arrays import Array

T = TypeVar("T")
Turn = Callable[[Index, list[Val]], list[Val]]
"""It takes an index and the values that a loop carries, and returns those of the next turn."""
Rest = Callable[[], list[Val]]
Start = Callable[[Index, Index, list[Val]], Rest]
"""It takes a step, its buffer and what the loop carries, and starts some products. It returns the rest of the turn."""


class Steps(Protocol):
    def add_up(self, totals: list[Val], compute: Turn, terms: int) -> list[Val]:
        """Returns the totals after all steps. `compute` adds `terms` terms to each, from the tiles in one buffer."""


class Feed(Protocol):
    """It brings the tiles of each step to a unit that reads local memory by itself."""

    @property
    def steps(self) -> Index: ...

    def run_beside(
        self, loop: Callable[[Index, Turn], list[Val]], start: Start, last: Start | None = None
    ) -> list[Val]:
        """Has `loop(steps, turn)` carry some values through all steps. `last` starts the last, if given."""

    def advance(self, share: float) -> None:
        """Does other work between the instructions of a product, given the share of those that have been started."""

    def release(self, step: Index) -> None:
        """Says that this work-item's products have finished with the tiles of a step. That may be number -1."""


class Unstaged(NamedTuple):
    """The steps of a sum that reads global memory itself. The number of a step stands for its buffer."""

    steps: int

    def add_up(self, totals: list[Val], compute: Turn, terms: int) -> list[Val]:
        return Summation.of_products(self.steps * terms, totals[0].dtype).fold(self.steps, totals, compute, 1, terms)


def _interleaved(*lists: Sequence[T]) -> list[T]:
    """Merges lists, so that the items of each are spread evenly."""
    placed = [(number / len(each), item) for each in lists for number, item in enumerate(each)]
    return [item for _, item in sorted(placed, key=lambda pair: pair[0])]


class Pipeline:
    """Streams `steps` sets of tiles through `buffers` stretches of `size` elements of local memory.

    `start`, then `add_up` or `run`, build the loop. Loads that are built in between are in flight beside the first
    tiles.
    """

    def __init__(
        self,
        kernel: Kernel,
        item: Index,
        streams: Sequence[Stream],
        shared: Array,
        buffers: int,
        size: int,
        steps: Indexish,
        is_read_by_unit: bool = False,
    ) -> None:
        """Tiles that a matrix unit reads by itself must be published to it after each step's writes."""
        self._is_read_by_unit = is_read_by_unit
        self._kernel, self._shared, self._buffers, self._size = kernel, shared, buffers, size
        self.steps = as_index(steps)
        self._fetched = list(portions(streams, item))
        self._copied: list[Portion] = []
        self._first: list[Val] = []
        self._ahead = 0
        self.readers: Sequence[Callable[[Index, Index], None]] = ()
        """Where copies run ahead, each of these reads a part of the tiles, given a step and its buffer."""
        self._chores: list[Callable[[], None]] = []
        self._done = 0

    def _buffer(self, step: Index) -> Index:
        return step % self._buffers * self._size

    def _fetch(self, step: Index) -> list[Val]:
        return [each.fetch(step) for each in self._fetched]

    def _put(self, step: Index, values: list[Val]) -> None:
        for portion, value in zip(self._fetched, values, strict=True):
            portion.put(self._shared, self._buffer(step), value)

    def _exists(self, step: Index) -> list[Index]:
        return at_least_zero(self.steps - 1 - step)

    def _copies(self, step: Index) -> list[Callable[[], None]]:
        given = self._shared, self._buffer(step), step, self._exists(step)
        return [partial(each.copy, *given) for each in self._copied] if step.low < self.steps.high else []

    def release(self, step: Index) -> None:
        """The barrier of each turn frees the buffers."""

    def advance(self, share: float) -> None:
        """Does this turn's copies and readings, until so large a share of them is done.

        A work-item may stall as it starts a product, and again as it starts a copy. Taken in turns, those overlap.
        """
        while self._done < share * len(self._chores):
            self._done += 1
            self._chores[self._done - 1]()

    def start(self, ahead: int = 0) -> None:
        """Starts to bring the first tiles.

        Vectors of 16 aligned bytes are copied `ahead` steps early without passing through registers, which needs more
        buffers than that. The others, and all if `ahead` is 0, are loaded one step early.
        """
        self._ahead, any_step = ahead, variable(None, 0, self.steps.most + ahead)
        every, self._fetched = self._fetched, []
        for each in every:
            (self._copied if ahead and each.source(any_step) else self._fetched).append(each)
        for step in range(ahead):
            for copy in self._copies(as_index(step)):
                copy()
            statement("ocl.commit_copies")
        self._first = self._fetch(Index())

    def add_up(self, totals: list[Val], compute: Turn, terms: int) -> list[Val]:
        fold = Summation.of_products(self.steps.most * terms, totals[0].dtype).fold
        return self.run(lambda steps, turn: fold(steps, totals, turn, 1, terms), lambda _, at, sums: compute(at, sums))

    def _turn_with_copies(self, start: Start, step: Index, carried: list[Val]) -> list[Val]:
        has_next = self._fetched and self.steps.high > 1
        values = self._fetch(clamp(step + 1, 0, self.steps.most - 1)) if has_next else []
        statement("ocl.await_copies", pending=self._ahead - 1)
        if self._is_read_by_unit:
            statement("ocl.publish_tiles")
        self._kernel.barrier()
        readings = [partial(read, step, self._buffer(step)) for read in self.readers]
        self._chores, self._done = _interleaved(readings, self._copies(step + self._ahead)), 0
        rest = start(step, self._buffer(step), carried)
        self.advance(1)
        statement("ocl.commit_copies")

        def put() -> None:
            if values:
                with when(self._exists(step + 1)):
                    self._put(step + 1, values)

        if self._is_read_by_unit:  # Its products are running, and `rest` waits for them.
            put()
            return rest()
        carried = rest()
        put()
        return carried

    def run_beside(
        self, loop: Callable[[Index, Turn], list[Val]], start: Start, last: Start | None = None
    ) -> list[Val]:
        """Works as `run` does, but issues the next copies between a step's `start` and its rest."""
        self._put(Index(), self._first)
        carried = loop(self.steps - bool(last), partial(self._turn_with_copies, start))
        return self._turn_with_copies(last, self.steps - 1, carried) if last else carried

    def run(
        self, loop: Callable[[Index, Turn], list[Val]], compute: Callable[[Index, Index, list[Val]], list[Val]]
    ) -> list[Val]:
        """Has `loop(steps, turn)` carry some values through `compute(step, offset, values)` for all steps."""
        if self._ahead:
            return self.run_beside(loop, lambda *given: partial(compute, *given))

        def through_registers(step: Index, carried: list[Val]) -> list[Val]:
            values = self._fetch(step + 1)
            carried = compute(step, self._buffer(step), carried)
            if self._buffers == 1:
                self._kernel.barrier()
            self._put(step + 1, values)
            self._kernel.barrier()
            return carried

        self._put(Index(), self._first)
        self._kernel.barrier()
        last = self.steps - 1
        return compute(last, self._buffer(last), loop(self.steps - 1, through_registers))
