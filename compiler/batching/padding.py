"""The sizes that differ from state to state, and the padding that they cause.

A batched tensor has one more axis, first, with an index for each state. Its other axes keep their formulas, in which a
ragged symbol now stands for its greatest value in the batch. A state's own values are in a table that the host writes.
"""

import functools
import operator
from collections.abc import Sequence

from texelc.compiler.builder.values import Operand, Val, as_val, maximum, select
from texelc.compiler.ir import tensors
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects.types import Shape
from texelc.runtime.sizes.dim import Atom, Dim, Size, Symbol, size_of, symbols_in


class Padding:
    def __init__(self, table: Tensor, ragged: Sequence[Symbol]) -> None:
        """`table` has a row for each state, which starts with its value of each of the `ragged` symbols."""
        self.table, self.ragged, self.states = table, list(ragged), table.shape[0]

    def is_ragged(self, *sizes: Size) -> bool:
        return any(each in self.ragged for each in symbols_in(sizes))

    def covers(self, size: Size) -> bool:
        """Tells whether a size is greatest where the ragged symbols are, so that its formula leaves room for all."""

        def rises(atom: Atom) -> bool:
            return isinstance(atom, Symbol) or (self.covers(atom.dividend) and not self.is_ragged(atom.divisor))

        terms = size.terms if isinstance(size, Dim) else ()
        return all(n > 0 and rises(atom) for atoms, n in terms for atom in atoms if self.is_ragged(size_of(atom)))

    def column(self, state: Operand, number: int) -> Val:
        """Returns an entry of the table, in the body of an op."""
        return self.table.at(state, number).cast("index")

    def own(self, size: Size, state: Operand) -> Val:
        """Returns the value that a size has for one state, in the body of an op."""
        if not isinstance(size, Dim) or not self.is_ragged(size):
            return as_val(size)

        def value_of(atom: Atom) -> Val:
            if not self.is_ragged(size_of(atom)):
                return as_val(size_of(atom))
            if isinstance(atom, Symbol):
                return self.column(state, self.ragged.index(atom))
            return self.own(atom.dividend, state) / maximum(self.own(atom.divisor, state), 1)

        def product(atoms: Sequence[Atom], factor: int) -> Val:
            return functools.reduce(
                operator.mul, [*map(value_of, atoms), *[as_val(factor)] * (factor != 1 or not atoms)]
            )

        return functools.reduce(operator.add, (product(*term) for term in size.terms))

    def inside(self, state: Operand, coords: Sequence[Operand], shape: Shape) -> Val | None:
        """Returns whether coordinates lie within a state's own `shape`, or None if that has no padding."""
        pairs = (pair for pair in zip(coords, shape, strict=True) if self.is_ragged(pair[1]))
        tests = [as_val(coord) < self.own(size, state) for coord, size in pairs]
        return functools.reduce(operator.and_, tests) if tests else None

    def filled(self, batched: Tensor, axes: Sequence[int], number: float) -> Tensor:
        """Returns a batched tensor with a number in the padding of some of its axes."""
        if not self.is_ragged(*(sizes := tuple(batched.shape[axis] for axis in axes))):
            return batched

        def element(at: Sequence[Operand], value: Val) -> Val:
            inside = self.inside(at[0], [at[axis] for axis in axes], sizes)
            return value if inside is None else select(inside, value, number)

        return tensors.indexed(batched.shape, batched.dtype, element, batched)

    def flatten(self, state: Operand, coords: Sequence[Operand], shape: Shape) -> Val:
        """Returns the row-major position of an element within a state's own `shape`."""
        position = as_val(coords[0] if coords else 0)
        for coord, size in zip(coords[1:], shape[1:], strict=True):
            position = position * self.own(size, state) + coord
        return position

    def unflatten(self, state: Operand, position: Val, shape: Shape) -> list[Val]:
        """Undoes `flatten`."""
        coords = []
        for size in shape[:0:-1]:
            extent = self.own(size, state)
            coords.append(position % extent)
            position = position / extent
        return [position, *coords[::-1]][: len(shape)]
