"""Tiles that a work-group copies from global to local memory, some steps of a sum ahead of their use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from texelc.compiler.builder.control import clamp, holds, when
from texelc.compiler.builder.index import Index, as_index, lane, within
from texelc.compiler.builder.summation import Summation
from texelc.compiler.builder.values import Val, as_val, constant
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.contraction.common import Access
from texelc.compiler.kernels.views.arrays import Array
from texelc.compiler.kernels.views.storage import Stored
from texelc.compiler.kernels.views.view import View
from texelc.dialects.attributes import to_attribute
from texelc.dialects.bindings import ir

Compute = Callable[[Index, list[Val]], list[Val]]
"""Adds the tiles that lie at an offset in local memory to the totals."""


@dataclass(frozen=True)
class Tile:
    """`outer` by `inner` elements. Neighbouring work-items copy neighbouring vectors of `lanes` along `inner`."""

    view: View
    outer: int
    inner: int
    lanes: int
    access: Callable[[Index, Index, Index], Access]
    """The element of a step at an outer and an inner position."""
    offset: Callable[[Index, Index], Index]
    """Where it goes in one buffer of local memory."""

    def transposed(self, lanes: int) -> "Tile":
        """The same tile, copied along its other axis."""
        access, offset = self.access, self.offset
        return Tile(
            self.view, self.inner, self.outer, lanes, lambda s, a, b: access(s, b, a), lambda a, b: offset(b, a)
        )


class Pipeline:
    """Streams tiles through `buffers` stretches of `size` elements of local memory."""

    def __init__(self, kernel: Kernel, item: Index, tiles: Sequence[Tile], shared: Array, buffers: int, size: int):
        self._kernel, self._shared, self._buffers, self._size = kernel, shared, buffers, size
        self._shares = []
        for tile in tiles:
            count, per_row = tile.outer * tile.inner // tile.lanes, tile.inner // tile.lanes
            for start in range(0, count, item.high + 1):
                at = clamp(item + start, 0, count - 1)
                inner = at % per_row * tile.lanes + lane(tile.lanes)
                self._shares.append((tile, at // per_row, inner, within([item + start], [count])))

    def _start(self, step: Index) -> Index:
        return step % self._buffers * self._size

    def through_registers(self, steps: int, totals: list[Val], compute: Compute, terms: int) -> list[Val]:
        """Streams with one or two buffers: the next step's loads are in flight while this one computes.

        Each step adds `terms` terms to each total.
        """

        def fetch(step: Index) -> list[Val]:
            return [tile.view.masked(*tile.access(step, outer, inner)) for tile, outer, inner, _ in self._shares]

        def put(step: Index, values: list[Val]) -> None:
            for (tile, outer, inner, bounds), value in zip(self._shares, values, strict=True):
                with when(bounds):
                    self._shared[self._start(step) + tile.offset(outer, inner)] = value.cast(self._shared.dtype)
            self._kernel.barrier()

        def turn(step: Index, carried: list[Val]) -> list[Val]:
            values = fetch(step + 1)
            carried = compute(self._start(step), carried)
            if self._buffers == 1:
                self._kernel.barrier()
            put(step + 1, values)
            return carried

        put(Index(), fetch(Index()))
        totals = Summation.of_products(steps * terms, totals[0].dtype).fold(steps - 1, totals, turn, 1, terms)
        return compute(self._start(as_index(steps - 1)), totals)

    def asynchronously(self, steps: int, totals: list[Val], compute: Compute, terms: int) -> list[Val]:
        """Streams with two buffers or more, all but one being filled. Vectors are 16 aligned bytes of a buffer."""

        def issue(step: Index) -> None:
            if step.low < steps:
                with when(within([step], [steps])):
                    for tile, outer, inner, bounds in self._shares:
                        with when(bounds):
                            self._copy(tile, step, outer, inner.at_lane(0))
            ir.Operation.create("ocl.commit_copies")

        def turn(step: Index, carried: list[Val]) -> list[Val]:
            ir.Operation.create("ocl.await_copies", attributes={"pending": to_attribute(self._buffers - 2)})
            self._kernel.barrier()
            issue(step + self._buffers - 1)
            return compute(self._start(step), carried)

        for step in range(self._buffers - 1):
            issue(as_index(step))
        return Summation.of_products(steps * terms, totals[0].dtype).fold(steps, totals, turn, 1, terms)

    def _copy(self, tile: Tile, step: Index, outer: Index, inner: Index) -> None:
        coords, bounds = tile.access(step, outer, inner)
        view: Stored = tile.view  # type: ignore[assignment]
        bounds = [*bounds, *view.bounds(coords)]
        to, source = as_val(self._start(step) + tile.offset(outer, inner)), as_val(view.offset(coords))
        valid = holds(bounds) if bounds else constant(1, "bool")
        operands = [self._shared.memory, to.value, view.memory, source.value, valid.value]
        ir.Operation.create("ocl.copy_async", operands=operands)
