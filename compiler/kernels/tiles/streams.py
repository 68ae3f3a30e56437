"""The tiles of a tensor that pass through local memory, and each work-item's part in moving them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from texelc.compiler.builder.control import branch, clamp, holds, when
from texelc.compiler.builder.index import Bounds, Index, lane, unflatten, within
from texelc.compiler.builder.values import Val, as_address, as_val, constant, create, statement
from texelc.compiler.kernels.views.arrays import Array
from texelc.compiler.kernels.views.producers import origin
from texelc.compiler.kernels.views.storage import Stored, load_words
from texelc.compiler.kernels.views.view import Access, View
from texelc.compiler.kernels.views.words import BYTES, InWords
from texelc.dialects.bindings import ir
from texelc.dialects.types import dtype_of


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
    panel: int = 0
    """If local memory holds it as `HalfPanels`, a row of one has so many vectors."""
    is_gathered: bool = False
    """Its tensor is contiguous along `outer`, so neighbouring work-items take neighbouring rows instead."""

    @property
    def vector_bytes(self) -> int:
        return self.lanes * (2 if self.in_halves else 4)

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


class Portion(NamedTuple):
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

    def put(self, shared: Array, buffer: Index, value: Val) -> None:
        """Stores what `fetch` gave."""
        stream, outer, inner, bounds = self
        with when(bounds):
            if stream.in_halves:
                words = to_halves(stream.view.before_rounding(value)) if value.lanes == stream.lanes else value
                at = buffer + stream.offset(outer, inner.at_lane(0)) + lane(words.lanes)
                shared[at] = create("arith.bitcast", shared.dtype, words.lanes, [words])
            else:
                shared[buffer + stream.offset(outer, inner)] = value.cast(shared.dtype)

    def copy(self, shared: Array, buffer: Index, step: Index, wanted: Bounds = ()) -> None:
        """Starts to copy it past the registers. It must have a `source`."""
        memory, offset, bounds = self.source(step)  # type: ignore[misc]
        to = as_val(buffer + self.stream.offset(self.outer, self.inner.at_lane(0)).at_lane(0))
        tests = (holds(each) if each else constant(1, "bool") for each in (bounds, [*wanted, *self.bounds]))
        operands = [shared.memory, to.value, memory, as_address(offset).value, *(each.value for each in tests)]
        statement("ocl.copy_async", operands, bytes=self.stream.vector_bytes)


def portions(streams: Sequence[Stream], item: Index) -> Iterator[Portion]:
    """Deals the vectors of some streams out to the work-items, and yields those of one."""
    for stream in streams:
        count, per_row = stream.outer * stream.inner // stream.lanes, stream.inner // stream.lanes
        for start in range(0, count, item.high + 1):
            at = clamp(item + start, 0, count - 1)
            if stream.is_gathered:
                vector, row = unflatten(at, [per_row, stream.outer])
            else:
                row, vector = at // per_row, at % per_row
            yield Portion(stream, row, vector * stream.lanes + lane(stream.lanes), within([item + start], [count]))
