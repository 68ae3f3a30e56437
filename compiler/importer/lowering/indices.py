"""Checks the indices and positions that a tensor holds. One that is out of range fails the run, and names the node.

Constants are checked here, at compile time. For other tensors, each kernel that reads an index checks it as it does.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_

import numpy as np

from texelc.compiler.importer.lowering import scalars as s
from texelc.compiler.importer.lowering import values
from texelc.compiler.importer.lowering.scalars import Scalar, select
from texelc.compiler.importer.lowering.values import Value
from texelc.dialects.types import is_float
from texelc.runtime.common.errors import OutOfRange
from texelc.runtime.sizes.dim import Size, holds


@dataclass(frozen=True)
class Allowed:
    """The indices from `least` to `most`, both included. `rule` says of any other what is wrong with it."""

    least: Size
    most: Size
    rule: str
    is_proven: bool = False

    def for_tensor(self, indices: Value) -> "Allowed":
        """Checks a constant now, and returns what is left to check of a tensor in each run."""
        if not isinstance(indices, np.ndarray):
            return self
        for index in (int(indices.max()), int(indices.min())) if indices.size else ():
            if not holds(index - self.least) or not holds(self.most - index):
                raise OutOfRange(f"the index {index} {self.rule}")
        return Allowed(self.least, self.most, self.rule, is_proven=True)

    def holds(self, index: Scalar) -> Scalar:
        wide = index.cast("int64")
        return s.as_scalar(True, "bool") if self.is_proven else (wide >= self.least) & (wide <= self.most)

    def checked(self, index: Scalar) -> Scalar:
        """Returns an index in the body of an op. If it is not allowed, the run fails."""
        return index if self.is_proven else s.checked_index(index, self.holds(index), self.rule)

    def all_of(self, indices: Value) -> Value:
        """Returns a tensor whose readers check it. They get the nearest allowed index in place of any other."""
        if (allowed := self.for_tensor(indices)).is_proven:
            return indices
        return values.pointwise(lambda x: s.clip(allowed.checked(x).cast("int64"), self.least, self.most), indices)


def along(size: Size, from_end: bool = True) -> Allowed:
    """Returns the indices of an axis. A negative one may count `from_end`."""
    return Allowed(-size if from_end else 0, size - 1, f"is out of range for an axis of size {size}")


def lengths_up_to(size: Size) -> Allowed:
    return Allowed(0, size, f"is no length of a sequence of {size} steps")


def position(index: Scalar, size: Size) -> Scalar:
    """Returns an index as a coordinate. A negative one counts from the end, and one out of range stays so."""
    wide = index.cast("int64")
    return s.clip(select(wide < 0, wide + size, wide), -1, size).cast("index")


def unless_failed(element: Scalar, verdicts: Sequence[Scalar]) -> Scalar:
    """Returns NaN in place of a float that was read at an invalid index, for a caller who never waits for the run."""
    open_verdicts = [each for each in verdicts if not each.is_constant]
    return (
        select(reduce(and_, open_verdicts), element, math.nan) if open_verdicts and is_float(element.dtype) else element
    )
