"""Reads and writes the tensors of many states in the pool that holds them all.

A pool is a matrix. Each state's tensor takes consecutive lines of it, from a line that the table gives.
"""

from collections.abc import Callable, Hashable, Sequence
from math import prod

from texelc.compiler.batching.padding import Padding
from texelc.compiler.builder.index import Index
from texelc.compiler.builder.values import Val, maximum, minimum, select
from texelc.compiler.ir import tensors
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects.types import Shape
from texelc.runtime import state_layout
from texelc.runtime.format.signature import Carried
from texelc.runtime.sizes.dim import upper


class Pool:
    """This is the pool of one input of the state."""

    def __init__(
        self,
        padding: Padding,
        carried: Carried,
        number: int,
        memory: Tensor,
        column: int,
        known: dict[Hashable, Tensor],
    ) -> None:
        """Each state's lines start as the table's `column` says before the run, and as the next one says after it.

        Pools share the lists of lines in `known`, so that one launch makes such a list for all layers.
        """
        self._padding, self._carried, self._number, self._column, self._known = padding, carried, number, column, known
        self.before = memory

    def _line(self, column: int, state: Index, coords: Sequence[Index | Val], shape: Shape) -> Val:
        axes = state_layout.line_axes(self._carried, len(shape))
        within = self._padding.flatten(state, [coords[axis] for axis in axes], tuple(shape[axis] for axis in axes))
        return self._padding.column(state, column) + within

    def has_lines_along(self, axis: int, rank: int) -> bool:
        return axis in state_layout.line_axes(self._carried, rank)

    def read(self, shape: Shape, written: Tensor | None = None) -> Tensor:
        """Returns the batched tensor that the pool holds before the run, or after it has been `written`."""
        memory, column = (self.before, self._column) if written is None else (written, self._column + 1)
        rest = [axis for axis in range(len(shape)) if not self.has_lines_along(axis, len(shape))]

        def element(at: Sequence[Index]) -> Val:
            return memory.at(self._line(column, at[0], at[1:], shape), at[1 + rest[0]] if rest else 0)

        return tensors.indexed((self._padding.states, *shape), memory.dtype, element)

    def write(self, value: Tensor) -> Tensor:
        """Returns the pool with a batched tensor in place of each state's."""
        shape = value.shape[1:]

        def line(state: Index, coords: list[Index]) -> Val:
            place, inside = (
                self._line(self._column + 1, state, coords, shape),
                self._padding.inside(state, coords, shape),
            )
            return place if inside is None else select(inside, place, -1)

        return self._written(value, line, shape)

    def write_rows(self, rows: Tensor, starts: Tensor, axis: int, shape: Shape) -> Tensor:
        """Does for each state what `nn.write_rows` does into a tensor of `shape`."""

        def line(state: Index, coords: list[Index]) -> Val:
            start = starts.at(state, coords[0] if upper(starts.shape[1]) > 1 else 0).cast("index")
            first = maximum(minimum(start, self._padding.own(shape[axis] - rows.shape[1 + axis], state)), 0)
            return self._line(
                self._column + 1, state, [*coords[:axis], first + coords[axis], *coords[axis + 1 :]], shape
            )

        return self._written(rows, line, shape, starts.value, axis)

    def _written(self, rows: Tensor, line: Callable[[Index, list[Index]], Val], *key: Hashable) -> Tensor:
        rank = len(rows.shape) - 1
        axes = state_layout.line_axes(self._carried, rank)
        outer = rows.shape[0], *(rows.shape[1 + axis] for axis in axes)

        def element(at: Sequence[Index]) -> Val:
            return line(at[0], [at[1 + axes.index(axis)] if axis in axes else Index() for axis in range(rank)])

        if (key := (*key, rows.shape, self._column)) not in self._known:
            self._known[key] = tensors.reshape(tensors.indexed(outer, "int32", element), [prod(outer)])
        stored = tensors.transpose(rows, (0, *(1 + axis for axis in state_layout.stored_order(self._carried, rank))))
        operands = [tensors.reshape(stored, (prod(outer), self.before.shape[1])), self._known[key]]
        return tensors.build("nn.write_lines", self.before.shape, self.before.dtype, operands, state=self._number)
