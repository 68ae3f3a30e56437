"""What a kernel tells the host: that an index was out of range, or that a finite value did not fit in half.

A work-item keeps one running maximum for each such check, and only at its end tests it and sets a word of the status
buffer. So a check adds no branch to a loop, and a run in which all is well stores nothing.
"""

import functools
import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from texelc.compiler.builder.control import branch_on, holds, unproven
from texelc.compiler.builder.index import Bounds, lane, variable
from texelc.compiler.builder.values import (
    Val,
    across_lanes,
    apply,
    constant,
    create,
    larger,
    maximum,
    minimum,
    once,
    recall,
    select,
)
from texelc.compiler.kernels.views.arrays import Array, allocate
from texelc.dialects import mem
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.layout import Layout
from texelc.dialects.types import HALF_OVERFLOW, is_float, value_type
from texelc.runtime.format.layouts import MAX_ELEMENTS

Word = tuple[str, ir.OpView | None]
"""The kind of a check, and its `nn.check` if it has one."""

_OVERFLOW: Word = "overflow", None
_SUSPECT: Word = "suspect", None
_WITNESS: Word = "witness", None
_INFINITY = 0xFF000000
"""These are the bits of an infinity without its sign, moved up by one."""


def status_type() -> ir.Type:
    """Returns the type of the status buffer. A kernel does not know how many words the plan has."""
    return mem.memref_type([1], "int32", Layout())


def _magnitude(value: Val) -> Val:
    """Returns integers that are ordered as the magnitudes of some floats are, with NaN above infinity."""
    return create("arith.bitcast", "uint32", value.lanes, [value]) << 1


def _finite_magnitude(value: Val) -> Val:
    """Does as `_magnitude` does, but has infinity and NaN wrap round to the bottom."""
    return _magnitude(value) + (2**32 - _INFINITY)


def _finite_threshold(number: float) -> int:
    return 2 * struct.unpack("<I", struct.pack("<f", number))[0] + 2**32 - _INFINITY


class _Maximum(NamedTuple):
    """A running maximum in private memory. Its word is set if it reaches `threshold`."""

    array: Array
    lanes: int
    threshold: float


class Status:
    """The checks of one kernel. The kinds are those of `checks.Check`."""

    def __init__(self, entry: ir.Block, keeps_vectors: bool) -> None:
        """A CPU `keeps_vectors` of maxima, since it is slow to combine lanes. A GPU is short of registers."""
        self._entry, self._keeps_vectors = entry, keeps_vectors
        self._words: dict[Word, dict[tuple[int, str], _Maximum]] = {}
        once(Status, lambda: self)

    @staticmethod
    def current() -> "Status":
        return recall(Status)

    def _note(self, word: Word, threshold: float, value: Val) -> None:
        greater = larger if is_float(value.dtype) else maximum
        value = value if self._keeps_vectors else across_lanes(greater, value)
        maxima, key = self._words.setdefault(word, {}), (value.lanes, value.dtype)
        if key not in maxima:
            maxima[key] = _Maximum(allocate(self._entry, *key, "private", is_zeroed=True), value.lanes, threshold)
        array, lanes, _ = maxima[key]
        array[lane(lanes)] = greater(array[lane(lanes)], value)

    def note_check(self, op: ir.OpView, value: Val, fails: Val) -> None:
        """Takes note of an `nn.check` in the lanes where it `fails`. The word of an index holds that index."""
        code = constant(1, "int32")
        if (kind := get(op, "kind")) == "index":
            index = maximum(minimum(value.cast("int64"), MAX_ELEMENTS - 1), -MAX_ELEMENTS).cast("int32")
            code = select(index < 0, index, index + 1)
        self._note((kind, op), 1, select(fails, code, 0).cast("uint32"))

    def note_stored(self, value: Val, limit: float) -> None:
        """Takes note of elements of the result, none of them padding, that must be below `limit` if they are finite."""
        self._note(_OVERFLOW, _finite_threshold(limit), _finite_magnitude(value))

    def note_operand(self, value: Val) -> None:
        """Takes note of computed operands of a product that are about to be rounded to half. They may be padding."""
        self._note(_SUSPECT, _finite_threshold(HALF_OVERFLOW), _finite_magnitude(value))

    def note_sums(self, sums: Sequence[Val]) -> None:
        """Takes note of vectors that were added up in half, which may be padding. Only an infinity counts."""
        greatest = functools.reduce(larger, (apply("math.absf", each) for each in sums))
        self._note(_SUSPECT, math.inf, across_lanes(larger, greatest).cast("float32"))

    def note_result(self, value: Val, bounds: Bounds) -> None:
        """Takes note of a product's results within `bounds`. An infinity or a NaN there confirms what is suspected."""
        if _SUSPECT in self._words and value.dtype == "float32":
            magnitude, bounds = _magnitude(value), unproven(bounds)
            self._note(_WITNESS, _INFINITY, select(holds(bounds), magnitude, 0) if bounds else magnitude)

    def finish(self, reserved: Sequence[Word]) -> list[Word]:
        """Returns the kernel's words. If it has any, it gets two more arguments: the buffer, and its first word.

        The `reserved` ones are among them, whether it sets them or not.
        """
        words = sorted(dict.fromkeys([*reserved, *self._words]), key=lambda word: word in (_SUSPECT, _WITNESS))
        if not words:
            return []
        location = self._entry.owner.location
        buffer = Array(self._entry.add_argument(status_type(), location), "uint32")
        first = variable(Val(self._entry.add_argument(value_type("index"), location), "index"), 0, MAX_ELEMENTS // 2)
        for number, word in enumerate(words):
            for array, lanes, threshold in self._words.get(word, {}).values():
                found = across_lanes(maximum, array[lane(lanes)])

                def report() -> list[Val]:
                    buffer[first + number] = found if word[0] == "index" else constant(1, "uint32")
                    return []

                branch_on(found >= threshold, [], report)
        return words
