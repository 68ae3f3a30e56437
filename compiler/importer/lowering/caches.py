"""Adds rows to a cache. Where the cache is state, only the new rows are written."""

from collections.abc import Sequence
from dataclasses import dataclass

from texelc.compiler.importer.lowering import values
from texelc.compiler.importer.lowering.known import array_of, whole_numbers
from texelc.compiler.importer.lowering.scalars import checked_half
from texelc.compiler.importer.lowering.values import Value, replaced
from texelc.compiler.ir import tensors
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects.types import Shape


@dataclass(frozen=True, eq=False)
class Cache(Tensor):
    """An input of a state, as the node sees it that makes the matching output."""

    number: int
    """This is its position among the inputs of the state."""
    stored: str
    """This is the type of its elements in memory."""
    axis: int | None
    """It may grow along this axis."""
    written: dict[Value, Sequence[Tensor]]
    """For each tensor that `write_rows` has returned, this has its stored form, and then any journal."""

    def takes(self, axis: int, length: int) -> bool:
        """Tells whether its rows stay where they are if an axis gets this length."""
        return axis == self.axis or length == self.shape[axis]

    def write_rows(self, rows: Value, axis: int, starts: Value, length: int) -> Value:
        """Returns `length` rows: its own, with `rows` from `starts` on. That has one number, or one for each batch."""
        operands = [values.tensor(as_stored(rows, self.stored)), values.tensor(values.cast(starts, "int32"))]
        shape = replaced(self.shape, axis, length)
        stored = tensors.build("nn.write_rows", shape, self.stored, operands, axis=axis, state=self.number)
        self.written[result := values.cast(stored, self.dtype)] = [stored, *self._journal(stored, rows.shape, axis)]
        return result

    def _journal(self, stored: Tensor, rows: Shape, axis: int) -> list[Tensor]:
        """Returns the results that can undo a write. A cache that grows needs none: its length says what counts."""
        if self.axis is not None:
            return []
        return [tensors.result(stored, 1, rows, self.stored), tensors.result(stored, 2, rows[:axis], "int32")]


def as_stored(value: Value, dtype: str) -> Value:
    """Returns a value in the type in which its state is held. A number that is too large for half fails the run."""
    if (values.dtype_of(value), dtype) == ("float32", "float16"):
        return values.pointwise(checked_half, value, dtype=dtype)
    return values.cast(value, dtype)


def concat(parts: Sequence[Value], axis: int) -> Value:
    past = parts[0]
    fit = all(replaced(each.shape, axis) == replaced(past.shape, axis) for each in parts)
    if not isinstance(past, Cache) or axis != past.axis or len(parts) == 1 or not fit:
        return values.concat(parts, axis)
    rows, earlier = values.concat(parts[1:], axis), past.shape[axis]
    return past.write_rows(rows, axis, whole_numbers(array_of([earlier]), "int32"), earlier + rows.shape[axis])
