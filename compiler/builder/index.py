"""Symbolic indices with known ranges. Nothing here builds IR.

An index is a sum of atoms with integer coefficients. Division and remainder by constants simplify using the ranges,
so that an address composed through reshapes, transposes and layouts comes out as a person would write it:

    (16·i + lane) // 64    ->    i // 4
    (m // 7)·7 + m % 7     ->    m

Coefficients, divisors and ranges may be sizes that are known only at run time. `least` and `most` then bound an index
by formulas, and `low` and `high` by numbers.

A vector access is an index that contains `lane(width)`. If its address comes out as `base + lane`, it is contiguous.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from texelc.runtime.sizes.dim import Dim, Size, common_factor, divide, divides, is_long, is_open, lower, upper

_serial = itertools.count()
_LANE_SERIAL = 1 << 62


def _key(size: Size) -> int:
    """Returns a number that stands for a size in keys, which have to be sorted."""
    return _as_number(size.text) if type(size) is Dim else size


@functools.lru_cache(maxsize=1 << 12)
def _as_number(text: str) -> int:
    return int.from_bytes(text.encode()) << 64


class Atom:
    """A variable, a lane, or the quotient or remainder of a non-negative index by a size."""

    __slots__ = ("divisor", "high", "key", "kind", "lanes", "least", "low", "most", "source")

    def __init__(self, kind: str, source: Any, divisor: Size, least: Size, most: Size, key: tuple) -> None:
        self.kind, self.source, self.divisor, self.least, self.most = kind, source, divisor, least, most
        self.low, self.high = lower(least), upper(most)
        self.key = key
        """Sorts atoms by their newest variable, so that the terms of outer loops are summed first."""
        self.lanes: int = most + 1 if kind == "lane" else source.lanes if divisor else 1


class Index:
    __slots__ = ("constant", "key", "lanes", "least", "most", "terms")

    def __init__(self, terms: Sequence[tuple[Atom, Size]] = (), constant: Size = 0) -> None:
        self.terms, self.constant = tuple(terms), constant
        least = most = constant
        lanes = 1
        for atom, factor in terms:
            is_rising = factor > 0 if type(factor) is int else upper(factor) > 0 and factor >= 0
            least += factor * (atom.least if is_rising else atom.most)
            most += factor * (atom.most if is_rising else atom.least)
            if atom.lanes > lanes:
                lanes = atom.lanes
        self.least, self.most, self.lanes = least, most, lanes
        self.key: tuple = (tuple([(atom.key, _key(factor)) for atom, factor in terms]), _key(constant))

    @property
    def low(self) -> int:
        return lower(self.least)

    @property
    def high(self) -> int:
        return upper(self.most)

    def _shifted(self, by: Size) -> Index:
        """Adds a size without going through the terms again."""
        shifted = Index.__new__(Index)
        shifted.terms, shifted.lanes, shifted.constant = self.terms, self.lanes, self.constant + by
        shifted.least, shifted.most, shifted.key = (
            self.least + by,
            self.most + by,
            (self.key[0], _key(shifted.constant)),
        )
        return shifted

    def __add__(self, other: Indexish) -> Index:
        if isinstance(other, Size):
            return self._shifted(other) if other else self
        return linear(((self, 1), (other, 1))) if isinstance(other, Index) else NotImplemented

    __radd__ = __add__

    def __sub__(self, other: Indexish) -> Index:
        return self + other * -1 if isinstance(other, Index | Size) else NotImplemented

    def __rsub__(self, other: int) -> Index:
        return self * -1 + other

    def __mul__(self, factor: int) -> Index:
        if not isinstance(factor, Size):
            return NotImplemented
        if type(factor) is int and factor == 1:
            return self
        return Index([(atom, own * factor) for atom, own in self.terms if factor], self.constant * factor)

    __rmul__ = __mul__

    def __floordiv__(self, divisor: Size) -> Index:
        whole, rest = self._split(divisor)
        if (carry := rest._quotient(divisor)) is not None:
            return whole + carry
        if not rest.terms:
            return whole + rest.constant // divisor
        if factored := rest._factor(divisor):
            factor, outer, _ = factored
            return whole + outer // (divisor // factor)
        atom, factor = rest.terms[0]
        if len(rest.terms) == 1 and factor == 1 and atom.kind == "div":
            return whole + (atom.source + rest.constant * atom.divisor) // (atom.divisor * divisor)
        shift = rest._shift(divisor)
        rest -= shift * divisor
        least = max(0, rest.low) // upper(divisor)
        return whole + shift + _derived("div", rest, divisor, least, rest.most // divisor)

    def __mod__(self, divisor: Size) -> Index:
        _, rest = self._split(divisor)
        if (carry := rest._quotient(divisor)) is not None:
            return rest - carry * divisor
        if not rest.terms:
            return Index((), rest.constant % divisor)
        if factored := rest._factor(divisor):
            factor, outer, inner = factored
            return outer % (divisor // factor) * factor + inner
        atom, factor = rest.terms[0]
        if len(rest.terms) == 1 and factor == 1 and atom.kind == "mod" and divides(divisor, atom.divisor):
            return (atom.source + rest.constant) % divisor
        return _derived("mod", rest - rest._shift(divisor) * divisor, divisor, 0, divisor - 1)

    def _quotient(self, divisor: Size) -> int | None:
        """Returns the quotient, if that is the same number over the whole range."""
        if isinstance(divisor, Dim):
            return 0 if self.low >= 0 and lower(divisor - 1 - self.most) >= 0 else None
        return self.low // divisor if self.low // divisor == self.high // divisor else None

    def _shift(self, divisor: Size) -> Size:
        """Returns a multiple of `divisor`, at most 0, that the index is never below."""
        if self.low >= 0:
            return 0
        return self.least // divisor if upper(self.least) <= 0 else self.low // max(1, lower(divisor))

    def _split(self, divisor: Size) -> tuple[Index, Index]:
        """Returns `whole` and `rest` with `self = whole·divisor + rest`."""
        whole = [(atom, factor // divisor) for atom, factor in self.terms if divides(divisor, factor)]
        rest = [(atom, factor) for atom, factor in self.terms if not divides(divisor, factor)]
        quotient, remainder = divide(self.constant, divisor)
        return Index(whole, quotient), Index(rest, remainder)

    def _factor(self, divisor: Size) -> tuple[Size, Index, Index] | None:
        """Returns a factor of `divisor`, `outer` and `inner`: `self = outer·factor + inner` and `inner < factor`."""
        common = divisor
        for size in sorted({abs(factor) for _, factor in self.terms}, key=lambda n: (upper(n), _key(n)), reverse=True):
            common = common_factor(common, size)
            if upper(common) == 1:
                break
            outer, inner = self._split(common)
            if (carry := inner._quotient(common)) is not None:
                return common, outer + carry, inner - carry * common
        return None

    def is_multiple(self, of: int) -> bool:
        return divides(of, self.constant) and all(divides(of, factor) for _, factor in self.terms)

    def at_lane(self, lane: Indexish) -> Index:
        """This index with `lane` in place of the lane."""
        if self.lanes == 1:
            return self
        parts: list[tuple[Indexish, int]] = [(Index([t for t in self.terms if t[0].lanes == 1]), 1)]
        for atom, factor in self.terms:
            if atom.kind == "lane":
                parts.append((lane, factor))
            elif atom.lanes > 1:
                source = atom.source.at_lane(lane)
                parts.append((source // atom.divisor if atom.kind == "div" else source % atom.divisor, factor))
        return linear(parts) + self.constant

    @property
    def lane_step(self) -> int | None:
        """The distance from one lane to the next, or None if it is not constant."""
        varying = [(atom, factor) for atom, factor in self.terms if atom.lanes > 1]
        if not varying:
            return 0
        return varying[0][1] if len(varying) == 1 and varying[0][0].kind == "lane" else None


Indexish = Index | int
Coords = Sequence[Index]


def as_index(value: Indexish) -> Index:
    return value if isinstance(value, Index) else Index((), value)


def variable(source: Any, least: Size, most: Size) -> Index:
    """Returns an unknown from `least` to `most`, both included. `source` is its value in the IR."""
    if _key(least) == _key(most):
        return Index((), least)
    return Index([(Atom("var", source, 0, least, most, (next(_serial), 0)), 1)])


@functools.cache
def lane(width: int) -> Index:
    """0, 1, 2 and so on, across a vector."""
    return Index([(Atom("lane", None, 0, 0, width - 1, (_LANE_SERIAL, 0, width)), 1)] if width > 1 else ())


def _derived(kind: str, source: Index, divisor: Size, least: Size, most: Size) -> Index:
    key = (source.terms[-1][0].key[0], 1, kind, _key(divisor), source.key)
    return Index([(Atom(kind, source, divisor, least, most, key), 1)])


def linear(parts: Iterable[tuple[Indexish, int]]) -> Index:
    """The sum of indices, each times a constant."""
    terms: dict[tuple, tuple[Atom, int]] = {}
    constant = 0
    for part, scale in parts:
        index = as_index(part)
        constant += index.constant * scale
        for atom, factor in index.terms:
            known = terms.get(atom.key)
            terms[atom.key] = (atom, factor * scale + (known[1] if known else 0))
    return Index([term for _, term in sorted(terms.items()) if term[1]], constant)


def address(coords: Sequence[Indexish], strides: Sequence[int]) -> Index:
    """The sum of coordinates times strides, with each quotient and its remainder joined again."""
    total = linear(zip(coords, strides, strict=True))
    while True:
        for atom, factor in total.terms:
            if atom.kind != "mod":
                continue
            quotient = atom.source // atom.divisor * (atom.divisor * factor)
            if set(quotient.key[0]) <= set(total.key[0]):
                total = linear([(total, 1), (Index([(atom, factor)]), -1), (quotient, -1), (atom.source, factor)])
                break
        else:
            return total


def row_major_strides(shape: Sequence[int]) -> list[int]:
    strides = [1] * len(shape)
    for axis in reversed(range(1, len(shape))):
        strides[axis - 1] = strides[axis] * shape[axis]
    return strides


def flatten(coords: Sequence[Indexish], shape: Sequence[int]) -> Index:
    return address(coords, row_major_strides(shape))


def unflatten(flat: Indexish, shape: Sequence[int]) -> list[Index]:
    """Row-major coordinates. The slowest axis that is longer than 1 takes any excess."""
    first = next((axis for axis, size in enumerate(shape) if is_long(size)), len(shape))
    coords = [Index()] * len(shape)
    for axis, stride in enumerate(row_major_strides(shape)):
        if axis >= first:
            quotient = as_index(flat) // stride
            coords[axis] = quotient if axis == first else quotient % shape[axis]
    return coords


def transposed_digits(index: Index, shape: Sequence[int]) -> Index:
    """Takes an index as a run of arrays of `shape`, and swaps the first two axes of each."""
    (rows, columns, inner), size = shape, shape[0] * shape[1] * shape[2]
    digits = index // size, index // inner % columns, index // (columns * inner) % rows, index % inner
    return address(digits, (size, rows * inner, inner, 1))


def _is_behind(size: Size, other: Size, can_grow: bool, other_can_grow: bool) -> bool:
    """Returns whether the first of two products of axes is the one to extend, if they are to become equal."""
    if not is_open(size, other):
        return size < other
    return can_grow and not (other_can_grow and divides(other, size))


def reshape(coords: Coords, shape: Sequence[int], to: Sequence[int]) -> list[Index]:
    """The coordinates of the same element in another shape. Axes that stay apart are mapped apart."""
    result: list[Index] = []
    start = 0
    while len(result) < len(to):
        end, to_end, size, to_size = start, len(result) + 1, 1, to[len(result)]
        while size != to_size:
            if _is_behind(size, to_size, end < len(shape), to_end < len(to)):
                size, end = size * shape[end], end + 1
            else:
                to_size, to_end = to_size * to[to_end], to_end + 1
        # An axis of one element adds nothing. Its coordinate may range further, which would hide an alignment.
        pairs = zip(coords[start:end], shape[start:end], strict=True)
        joined = [Index() if extent == 1 and at.lanes == 1 else at for at, extent in pairs]
        result += unflatten(flatten(joined, shape[start:end]), to[len(result) : to_end])
        start = end
    return result


Bounds = Sequence[Index]
"""Holds where every one of these indices is at least 0."""


def at_least_zero(*indices: Index) -> list[Index]:
    """The bounds that ranges do not already prove, without lanes where all lanes agree."""
    bounds = []
    for index in indices:
        if index.low < 0:
            factored = index._factor(0) if index.lanes > 1 else None
            bounds.append(factored[1] if factored else index)
    return bounds


def within(coords: Coords, shape: Sequence[int]) -> list[Index]:
    """The bounds under which `coords` lie inside `shape`."""
    bounds = []
    for index, size in zip(coords, shape, strict=True):
        if index.low < 0 or lower(size - 1 - index.most) < 0:
            bounds += at_least_zero(index, size - 1 - index)
    return bounds


def common_bounds(every: Iterable[Bounds]) -> list[Index]:
    """Returns bounds that hold if any of several accesses is inside its own: one branch can skip them all.

    Of bounds that differ by a number, as those of neighbouring pixels do, the weakest stands for all.
    """

    def family(bound: Index) -> tuple:
        return bound.key if is_open(bound.constant) else bound.key[:1]

    first, *others = ({family(bound): bound for bound in bounds if bound.lanes == 1} for bounds in every)
    families = ([own[key] for own in (first, *others)] for key in first if all(key in other for other in others))
    weakest = (max(bounds, key=lambda bound: lower(bound.constant)) for bounds in families)
    return [bound for bound in weakest if bound.low < 0]


def broadcast(coords: Coords, shape: Sequence[int]) -> list[Index]:
    """The coordinates in a tensor of `shape` that is broadcast to where `coords` lie."""
    return [
        index if is_long(size) else Index()
        for index, size in zip(coords[len(coords) - len(shape) :], shape, strict=True)
    ]
