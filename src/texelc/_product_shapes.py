"""Sorts the shapes of matrix products into a few families, so that one general plan serves each."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from texelc.runtime.format.layouts import Shape, dense_strides


class Form(NamedTuple):
    """Where the elements of a device array lie."""

    shape: Shape
    strides: tuple[int, ...]
    offset: int
    dtype: np.dtype

    @property
    def is_dense(self) -> bool:
        pairs = zip(self.shape, self.strides, dense_strides(self.shape, self.dtype.itemsize), strict=True)
        return not self.offset and all(size == 1 or own == dense for size, own, dense in pairs)

    def transposed(self) -> "Form":
        return self._replace(shape=_swapped(self.shape), strides=_swapped(self.strides))


def _swapped(axes: tuple) -> tuple:
    return *axes[:-2], *axes[:-3:-1]


class Family(NamedTuple):
    batches: tuple[str, ...]
    """For each batch axis, this says which operands have it: "a", "b" or "ab"."""
    transposed: tuple[bool, bool]

    def stored(self, batches: list, m: object, k: object, n: object) -> tuple[tuple, tuple]:
        """Returns the shapes of both operands as they lie in memory."""
        a, b = (
            (*(size if name in owners else 1 for size, owners in zip(batches, self.batches, strict=True)), *matrix)
            for name, matrix in (("a", (m, k)), ("b", (k, n)))
        )
        return _swapped(a) if self.transposed[0] else a, _swapped(b) if self.transposed[1] else b

    def declared(self) -> tuple[tuple, tuple]:
        return self.stored([f"batch{axis}" for axis in range(len(self.batches))], "m", "k", "n")


class Member(NamedTuple):
    family: Family
    shapes: tuple[Shape, Shape]
    """These are the shapes of the operands as the family's model takes them."""
    result: Shape


def member_of(a: Form, b: Form) -> Member | None:
    """Returns how a family computes a product, or None if it is empty, invalid, or of other than whole arrays."""
    transposed = not a.is_dense, not b.is_dense
    if not all(each.shape and all(each.shape) and (each.is_dense or each.transposed().is_dense) for each in (a, b)):
        return None
    *left, m, k = a.shape if len(a.shape) > 1 else (1, *a.shape)
    *right, depth, n = b.shape if len(b.shape) > 1 else (*b.shape, 1)
    pairs = list(itertools.zip_longest(left[::-1], right[::-1], fillvalue=1))[::-1]
    if k != depth or any(1 not in pair and pair[0] != pair[1] for pair in pairs):
        return None
    result = (*map(max, pairs), *[m] * (len(a.shape) > 1), *[n] * (len(b.shape) > 1))
    runs = itertools.groupby((pair for pair in pairs if pair != (1, 1)), lambda p: "a" * (p[0] > 1) + "b" * (p[1] > 1))
    batches = [(owners, math.prod(map(max, run))) for owners, run in runs]
    if batches and batches[-1][0] == "a" and not transposed[0]:
        m *= batches.pop()[1]
    owners, sizes = zip(*batches or [("ab", 1)], strict=True)
    family = Family(owners, transposed)
    return Member(family, family.stored(list(sizes), m, k, n), result)
