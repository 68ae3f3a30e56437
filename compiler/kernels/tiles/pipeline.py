"""Tiles that a work-group copies from global to local memory, some steps of a sum ahead of their use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

from texelc.compiler.builder.control import branch, clamp, holds, when
from texelc.compiler.builder.index import Index, Indexish, as_index, at_least_zero, lane, variable, within
from texelc.compiler.builder.summation import Summation
from texelc.compiler.builder.values import Val, as_address, as_val, constant, create
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.views.arrays import Array
from texelc.compiler.kernels.views.producers import origin
from texelc.compiler.kernels.views.storage import Stored, load_words
from texelc.compiler.kernels.views.view import Access, View
from texelc.compiler.kernels.views.words import BYTES, InWords
from texelc.dialects.attributes import to_attribute
from texelc.dialects.bindings import ir
from texelc.dialects.types import dtype_of

T = TypeVar("T")
Turn = Callable[[Index, list[Val]], list[Val]]
"""It takes an index and the values that a loop carries, and returns those of the next turn."""
Rest = Callable[[], list[Val]]
Start = Callable[[Index, Index, list[Val]], Rest]
"""It takes a step, its buffer and what the loop carries, and starts some products. It returns the rest of the turn."""


def to_halves(values: Val) -> Val:
    """Rounds floats to half, and returns them two to a word."""
    return create("ocl.pack_halves", "int32", values.lanes // 2, [values])


@dataclass(frozen=True)
class Stream:
    """A tile of a tensor for each step, of `outer` by `inner` elements.

    Neighbouring work-items copy neighbouring vectors of `lanes` along `inner`.
    """

    view: View
    outer: int
    inner: int
    lanes: int
    access: Callable[[Index, Index, Index], Access]
    """It gives the element of a step at an outer and an inner position."""
    offset: Callable[[Index, Index], Index]
    """It gives the word of that element in one buffer of local memory."""
    in_halves: bool = False
    """Local memory holds the elements as halves."""

    def transposed(self, lanes: int) -> "Stream":
        """Returns the same stream, copied along its other axis."""
        access, offset = self.access, self.offset
        return Stream(
            self.view, self.inner, self.outer, lanes, lambda s, a, b: access(s, b, a), lambda a, b: offset(b, a)
        )

    def source(self, step: Index, outer: Index, inner: Index) -> tuple[ir.Value, Index, list[Index]] | None:
        """Returns the buffer, offset and bounds of a vector, if it lies there as local memory wants it."""
        place, bounds = self.access(step, outer, inner)
        view, coords = origin(self.view, place)
        if isinstance(view, InWords) and (found := view.location(coords)):
            (stored, offset, inside), per_element = found, BYTES
        elif isinstance(view, Stored) and dtype_of(view.memory) == ("float16" if self.in_halves else "float32"):
            stored, offset, inside, per_element = view, view.offset(coords), view.bounds(coords), 1
        else:
            return None
        bounds = [*bounds, *inside]
        is_whole = offset.lane_step == 1 and offset.at_lane(0).is_multiple(inner.lanes)
        is_plain = is_whole and not stored.layout.is_texture and all(bound.lanes == 1 for bound in bounds)
        return (stored.memory, offset.at_lane(0) * per_element, bounds) if is_plain else None

    def words(self, step: Index, outer: Index, inner: Index) -> Val:
        """Loads a vector as local memory holds it. Halves that are stored so are not converted on the way."""
        if not self.in_halves or (source := self.source(step, outer, inner)) is None:
            value = self.view.masked(*self.access(step, outer, inner)).spread(inner.lanes)
            return to_halves(self.view.before_rounding(value)) if self.in_halves else value
        (memory, offset, bounds), count = source, inner.lanes // 2

        def load() -> list[Val]:
            return [load_words(memory, "int32", offset // 2, count, aligned=True)]

        return branch(bounds, [constant(0, "int32", count)], load)[0]


class _Share(NamedTuple):
    """One vector that a work-item moves in each step, where `bounds` hold."""

    stream: Stream
    outer: Index
    inner: Index
    bounds: list[Index]

    def source(self, step: Index) -> tuple[ir.Value, Index, list[Index]] | None:
        return self.stream.source(step, self.outer, self.inner)

    def fetch(self, step: Index) -> Val:
        """Halves that must be rounded are left as floats, since rounding now would wait for the load."""
        stream = self.stream
        if stream.in_halves and self.source(step):
            return stream.words(step, self.outer, self.inner)
        return stream.view.masked(*stream.access(step, self.outer, self.inner)).spread(stream.lanes)


class Steps(Protocol):
    def add_up(self, totals: list[Val], compute: Turn, terms: int) -> list[Val]:
        """Returns the totals after all steps. `compute` adds `terms` terms to each, from the tiles in one buffer."""


class Unstaged(NamedTuple):
    """The steps of a sum that reads global memory itself. The number of a step stands for its buffer."""

    steps: int

    def add_up(self, totals: list[Val], compute: Turn, terms: int) -> list[Val]:
        return Summation.of_products(self.steps * terms, totals[0].dtype).fold(self.steps, totals, compute, 1, terms)


def _await_copies(pending: int) -> None:
    ir.Operation.create("ocl.await_copies", attributes={"pending": to_attribute(pending)})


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
        self._steps = as_index(steps)
        self._fetched: list[_Share] = []
        self._copied: list[_Share] = []
        self._first: list[Val] = []
        self._ahead = 0
        self.readers: Sequence[Callable[[Index, Index], None]] = ()
        """Where copies run ahead, each of these reads a part of the tiles, given a step and its buffer."""
        self._chores: list[Callable[[], None]] = []
        self._done = 0
        for stream in streams:
            count, per_row = stream.outer * stream.inner // stream.lanes, stream.inner // stream.lanes
            for start in range(0, count, item.high + 1):
                at = clamp(item + start, 0, count - 1)
                inner = at % per_row * stream.lanes + lane(stream.lanes)
                self._fetched.append(_Share(stream, at // per_row, inner, within([item + start], [count])))

    def _buffer(self, step: Index) -> Index:
        return step % self._buffers * self._size

    def _fetch(self, step: Index) -> list[Val]:
        return [share.fetch(step) for share in self._fetched]

    def _put(self, step: Index, values: list[Val]) -> None:
        for (stream, outer, inner, bounds), value in zip(self._fetched, values, strict=True):
            with when(bounds):
                if stream.in_halves:
                    words = to_halves(stream.view.before_rounding(value)) if value.lanes == stream.lanes else value
                    at = self._buffer(step) + stream.offset(outer, inner.at_lane(0)) + lane(words.lanes)
                    self._shared[at] = create("arith.bitcast", self._shared.dtype, words.lanes, [words])
                else:
                    self._shared[self._buffer(step) + stream.offset(outer, inner)] = value.cast(self._shared.dtype)

    def _exists(self, step: Index) -> list[Index]:
        return at_least_zero(self._steps - 1 - step)

    def _copies(self, step: Index) -> list[Callable[[], None]]:
        return [partial(self._copy, share, step) for share in self._copied] if step.low < self._steps.high else []

    def _copy(self, share: _Share, step: Index) -> None:
        memory, offset, bounds = share.source(step)  # type: ignore[misc]
        to = as_val(self._buffer(step) + share.stream.offset(share.outer, share.inner.at_lane(0)).at_lane(0))
        tests = (holds(each) if each else constant(1, "bool") for each in (bounds, self._exists(step) + share.bounds))
        operands = [self._shared.memory, to.value, memory, as_address(offset).value, *(each.value for each in tests)]
        ir.Operation.create("ocl.copy_async", operands=operands)

    def advance(self, share: float) -> None:
        """Does this turn's copies and readings, until so large a share of them is done.

        A work-item may stall as it starts a product, and again as it starts a copy. Taken in turns, those overlap.
        """
        while self._done < share * len(self._chores):
            self._done += 1
            self._chores[self._done - 1]()

    def _sort_shares(self, ahead: int) -> None:
        self._ahead, any_step = ahead, variable(None, 0, self._steps.most + ahead)
        shares, self._fetched = self._fetched, []
        for share in shares:
            (self._copied if ahead and share.source(any_step) else self._fetched).append(share)

    def start(self, ahead: int = 0) -> None:
        """Starts to bring the first tiles.

        Vectors of 16 aligned bytes are copied `ahead` steps early without passing through registers, which needs more
        buffers than that. The others, and all if `ahead` is 0, are loaded one step early.
        """
        self.copy_first(ahead)
        self._first = self._fetch(Index())

    def copy_first(self, ahead: int) -> None:
        """Does the part of `start` that passes through no registers."""
        self._sort_shares(ahead)
        for step in range(ahead):
            for copy in self._copies(as_index(step)):
                copy()
            ir.Operation.create("ocl.commit_copies")

    def resume(self, ahead: int) -> None:
        """Does the rest of `start`, once another pipeline of the same tiles has done `copy_first`."""
        self._sort_shares(ahead)
        self._first = self._fetch(Index())

    def add_up(self, totals: list[Val], compute: Turn, terms: int) -> list[Val]:
        fold = Summation.of_products(self._steps.most * terms, totals[0].dtype).fold
        return self.run(lambda steps, turn: fold(steps, totals, turn, 1, terms), lambda _, at, sums: compute(at, sums))

    def _turn_with_copies(self, start: Start, step: Index, carried: list[Val]) -> list[Val]:
        has_next = self._fetched and self._steps.high > 1
        values = self._fetch(clamp(step + 1, 0, self._steps.most - 1)) if has_next else []
        _await_copies(self._ahead - 1)
        if self._is_read_by_unit:
            ir.Operation.create("ocl.publish_tiles")
        self._kernel.barrier()
        readings = [partial(read, step, self._buffer(step)) for read in self.readers]
        self._chores, self._done = _interleaved(readings, self._copies(step + self._ahead)), 0
        rest = start(step, self._buffer(step), carried)
        self.advance(1)
        ir.Operation.create("ocl.commit_copies")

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
        """Works as `run` does, but issues the next copies between a step's `start` and its rest.

        `last` takes the place of `start` in the last step.
        """
        self._put(Index(), self._first)
        carried = loop(self._steps - bool(last), partial(self._turn_with_copies, start))
        return self._turn_with_copies(last, self._steps - 1, carried) if last else carried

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
        last = self._steps - 1
        return compute(last, self._buffer(last), loop(self._steps - 1, through_registers))
