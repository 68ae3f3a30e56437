"""`Dim`: a size that is known only at run time, as a polynomial of bounded symbols and their quotients.

Arithmetic gives a plain int wherever the result is constant, so code that is written for ints mostly takes a `Dim`:

    (h + 2 - 3) // 2 + 1    ->    (h + 1) // 2
    batch * length * 384 // (batch * 12)    ->    32 * length

Two rules say what such code may assume.
- `==` and `bool` compare formulas. Two that differ may still have the same value at some sizes.
- Any other comparison must follow from the bounds, or else is put to the `Judge`. If there is none, it raises
  `NotGeneral`, as does any conversion to a plain number. So ask `is_long`, and not `size > 1`, whether an axis matters.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any, Protocol

from texelc.runtime.common.errors import UnsupportedError

_MAX_CORNERS = 10
"""The bounds of a formula with more atoms than this are summed term by term."""


class NotGeneral(UnsupportedError):
    """Something needs to know a size that is known only at run time."""


class Judge(Protocol):
    """Answers what the bounds leave open, and takes care that a plan runs only where its answers hold."""

    def holds(self, fact: Dim) -> bool:
        """Returns whether `fact` is at least 0."""

    def are_equal(self, lhs: Dim, rhs: Size) -> bool:
        """Compares two different formulas."""

    def extreme(self, lhs: Size, rhs: Size, greatest: bool) -> Size | None:
        """Returns a size that stands for the greater or the lesser of two, or None to have them compared."""


_judge: ContextVar[Judge | None] = ContextVar("judge", default=None)


@contextmanager
def judging(judge: Judge | None) -> Iterator[None]:
    token = _judge.set(judge)
    try:
        yield
    finally:
        _judge.reset(token)


@dataclass(frozen=True)
class Symbol:
    """An unknown from `low` to `high`, both included. It is never negative."""

    name: str
    low: int
    high: int

    @functools.cached_property
    def text(self) -> str:
        return f"{self.name}[{self.low}:{self.high}]"

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def middle(self) -> int:
        """The geometric middle of its range."""
        return math.isqrt(max(1, self.low) * self.high)


@dataclass(frozen=True, eq=False)
class Quotient:
    """A dividend that is never negative over a divisor, rounded down. A divisor of 0, an empty axis, counts as 1."""

    dividend: Size
    divisor: Size

    @functools.cached_property
    def text(self) -> str:
        return f"(({text_of(self.dividend)})//({text_of(self.divisor)}))"

    @functools.cached_property
    def low(self) -> int:
        return max(0, lower(self.dividend)) // upper(self.divisor)

    @functools.cached_property
    def high(self) -> int:
        return upper(self.dividend) // max(1, lower(self.divisor))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Quotient) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)


Atom = Symbol | Quotient
Monomial = tuple[Atom, ...]
Term = tuple[Monomial, int]

if TYPE_CHECKING:  # a Dim stands wherever an int does, so annotations need not mention it
    _Number = int
else:
    _Number = object


class Dim(_Number):
    """`terms` is a sum of products of atoms, each with a coefficient. The term of the highest degree is first."""

    __array_ufunc__ = None  # so that a numpy scalar leaves the arithmetic to this class

    def __init__(self, terms: tuple[Term, ...]) -> None:
        self.terms = terms
        products = ([str(factor)] * (factor != 1 or not atoms) + [a.text for a in atoms] for atoms, factor in terms)
        self.text = "+".join(map("*".join, products)).replace("+-", "-")

    @functools.cached_property
    def low(self) -> int:
        *varying, (atoms, constant) = self.terms
        return _lowest(self) if atoms else _interned(tuple(varying)).low + constant

    @functools.cached_property
    def high(self) -> int:
        return -lower(-self)

    @functools.cached_property
    def symbols(self) -> frozenset[Symbol]:
        atoms = {atom for monomial, _ in self.terms for atom in monomial}
        inner = (symbols_in([atom.dividend, atom.divisor]) if isinstance(atom, Quotient) else [atom] for atom in atoms)
        return frozenset(itertools.chain(*inner))

    def at(self, values: Mapping[str, Size]) -> Size:
        """Returns the formula with some symbols replaced, by name. It is an int if none is left."""
        total = 0
        for atoms, product in self.terms:
            for atom in atoms:
                if isinstance(atom, Quotient):
                    product *= at(atom.dividend, values) // (at(atom.divisor, values) or 1)
                else:
                    product *= values[atom.name] if atom.name in values else size_of(atom)
            total += product
        return total

    def __add__(self, other: Any) -> Any:
        if type(other) is int:
            return _add(self, other) if other else self
        return _add(self, _plain(other)) if _is_size(other) else _refuse(self, other)

    def __mul__(self, other: Any) -> Any:
        if type(other) is int:
            return self if other == 1 else other and _multiply(self, other)
        return _multiply(self, _plain(other)) if _is_size(other) else _refuse(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other if _is_size(other) else _refuse(self, other)

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Any) -> Any:
        return _floor(self, _positive(other)) if _is_size(other) else _refuse(self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return _floor(_plain(other), _positive(self)) if _is_size(other) else _refuse(self, other)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __truediv__(self, other: Any) -> Any:
        return int(self) / other

    def __rtruediv__(self, other: Any) -> Any:
        return other / int(self)

    def __pow__(self, exponent: Any) -> Any:  # type: ignore[override]
        return math.prod([self] * exponent) if type(exponent) is int and exponent >= 0 else int(self) ** exponent

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __ge__(self, other: Any) -> bool:
        return holds(self - math.ceil(other) if isinstance(other, float) else self - other)

    def __gt__(self, other: Any) -> bool:
        return self >= (math.floor(other) if isinstance(other, float) else other) + 1

    def __lt__(self, other: Any) -> bool:
        return not self >= other

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Dim) and self.text == other.text:
            return True
        judge = _judge.get()
        return judge is not None and _is_size(other) and judge.are_equal(self, _plain(other))

    def __hash__(self) -> int:
        return hash(self.text)

    def __index__(self) -> int:
        raise NotGeneral(f"it needs a fixed number in place of {self}")

    def __repr__(self) -> str:
        """The formula without the bounds of its symbols, for people."""
        text = self.text
        for each in self.symbols:
            text = text.replace(each.text, each.name)
        return text

    def __getattr__(self, name: str) -> Any:
        if name in ("bit_length", "bit_count"):
            return getattr(int(self), name)
        raise AttributeError(name)


Size = int | Dim


def symbol(name: str, low: int, high: int) -> Size:
    return low if low == high else size_of(Symbol(name, low, high))


def lower(size: Size) -> int:
    """Returns a number that the size is never below."""
    return size.low if isinstance(size, Dim) else size


def upper(size: Size) -> int:
    """Returns a number that the size is never above: its capacity."""
    return size.high if isinstance(size, Dim) else size


def at(size: Size, values: Mapping[str, Size]) -> Size:
    return size.at(values) if isinstance(size, Dim) else size


def text_of(size: Size) -> str:
    """Returns the form in which files and the IR hold a size. It gives the bounds of each symbol."""
    return size.text if isinstance(size, Dim) else str(size)


def is_open(*sizes: object) -> bool:
    """Returns whether any of these is known only at run time."""
    return Dim in map(type, sizes)


def is_long(size: Size) -> bool:
    """Tells whether an axis of this size needs an index. An open one does, and is never broadcast."""
    return isinstance(size, Dim) or size > 1


def symbols_in(sizes: Iterable[object]) -> list[Symbol]:
    """Returns the symbols of some sizes, in the order of their names."""
    found = {each for size in sizes if isinstance(size, Dim) for each in size.symbols}
    return sorted(found, key=lambda each: each.name)


def holds(fact: Size) -> bool:
    """Returns whether `fact` is at least 0."""
    if not isinstance(fact, Dim) or fact.low >= 0 or fact.high < 0:
        return lower(fact) >= 0
    if (judge := _judge.get()) is None:
        raise NotGeneral(f"it needs to know whether {fact} is negative")
    return judge.holds(fact)


def _extreme(lhs: Size, rhs: Size, greatest: bool) -> Size:
    excess = lhs - rhs if greatest else rhs - lhs
    if upper(excess) <= 0 or lower(excess) >= 0:
        return rhs if upper(excess) <= 0 else lhs
    if (judge := _judge.get()) is not None and (size := judge.extreme(lhs, rhs, greatest)) is not None:
        return size
    return lhs if holds(excess) else rhs


def larger(lhs: Size, rhs: Size) -> Size:
    """Returns `max(lhs, rhs)`, without asking what happens where the two are equal."""
    return _extreme(lhs, rhs, True)


def smaller(lhs: Size, rhs: Size) -> Size:
    """Returns `min(lhs, rhs)` in the same way."""
    return _extreme(lhs, rhs, False)


def divide(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    """Returns `whole` and `rest` with `dividend = whole·divisor + rest`. The rest is 0 if the formulas divide."""
    if isinstance(dividend, Dim):
        return _divide(dividend, divisor)
    return (0, dividend) if isinstance(divisor, Dim) else divmod(dividend, divisor)


def divides(divisor: Size, dividend: Size) -> bool:
    """Returns whether the one formula is a multiple of the other."""
    rest = divide(dividend, divisor)[1]
    return not isinstance(rest, Dim) and rest == 0


def quotient(dividend: Size, divisor: Size) -> Size:
    """Returns `dividend // divisor` for a formula that was built before, when a judge vouched for an open divisor."""
    return _floor(dividend, divisor) if isinstance(divisor, Dim) and divisor.high > 0 else dividend // divisor


def common_factor(lhs: Size, rhs: Size) -> Size:
    """Returns a large factor of both: for ints, the greatest."""
    if not is_open(lhs, rhs):
        return math.gcd(lhs, rhs)
    for one, other in (lhs, rhs), (rhs, lhs):
        if lower(one) > 0 and divides(one, other):
            return one
    terms = (*_terms(lhs), *_terms(rhs))
    shared = [atom for atom in dict.fromkeys(terms[0][0]) if atom.low and all(atom in atoms for atoms, _ in terms)]
    return _from_terms([(tuple(shared), math.gcd(*(factor for _, factor in terms)))])


def _is_size(value: object) -> bool:
    return isinstance(value, (int, Dim, Integral))


def _plain(size: Any) -> Size:
    return size if isinstance(size, Dim) else int(size)


def _refuse(size: Dim, other: object) -> Any:
    if isinstance(other, float):
        raise NotGeneral(f"it computes with {size} as a float")
    return NotImplemented


def _positive(divisor: Any) -> Size:
    if not (isinstance(divisor, Dim) and divisor.low == 0) and not holds(divisor - 1):
        raise NotGeneral(f"it divides a size by {divisor}")
    return _plain(divisor)


def _terms(size: Size) -> tuple[Term, ...]:
    return size.terms if isinstance(size, Dim) else (((), size),) if size else ()


def _order(term: Term) -> tuple:
    """Products keep this order when they are multiplied by the same atom, as long division needs."""
    return -len(term[0]), [atom.text for atom in term[0]]


def _from_terms(terms: Iterable[Term]) -> Size:
    sums: dict[Monomial, int] = {}
    for atoms, factor in terms:
        atoms = tuple(sorted(atoms, key=lambda atom: atom.text))
        sums[atoms] = sums.get(atoms, 0) + factor
    kept = tuple(sorted((term for term in sums.items() if term[1]), key=_order))
    return _interned(kept) if kept and kept[0][0] else sums.get((), 0)


_cached = functools.lru_cache(maxsize=1 << 16, typed=True)
_interned = _cached(Dim)


def size_of(atom: Atom) -> Size:
    """Returns the formula that is one symbol or quotient."""
    return atom.low if atom.low == atom.high else _interned((((atom,), 1),))


@_cached
def _add(lhs: Dim, rhs: Size) -> Size:
    return _from_terms((*lhs.terms, *_terms(rhs)))


@_cached
def _multiply(lhs: Dim, rhs: Size) -> Size:
    return _from_terms((a + b, own * other) for a, own in lhs.terms for b, other in _terms(rhs))


@_cached
def _divide(dividend: Dim, divisor: Size) -> tuple[Size, Size]:
    """Long division, which leaves alone each term that the divisor's first does not divide."""
    if not isinstance(divisor, Dim):
        whole = _from_terms((atoms, n // divisor) for atoms, n in dividend.terms if not atoms or n % divisor == 0)
        return whole, dividend - whole * divisor
    (lead, factor), whole, rest = divisor.terms[0], 0, 0
    left: Size = dividend
    while terms := _terms(left):
        atoms, own = terms[0]
        others = list(atoms)
        if own % factor == 0 and all(atoms.count(atom) >= lead.count(atom) for atom in lead):
            for atom in lead:
                others.remove(atom)
            step = _from_terms([(tuple(others), own // factor)])
            whole, left = whole + step, left - step * divisor
        else:
            rest, left = rest + _from_terms(terms[:1]), _from_terms(terms[1:])
    return whole, rest


def _floor(dividend: Size, divisor: Size) -> Size:
    if not is_open(dividend, divisor):
        return dividend // divisor
    return _open_floor(dividend, divisor)


@_cached
def _open_floor(dividend: Size, divisor: Size) -> Size:
    """Brings a quotient into one form, so that the ways to compute the size of a layer's result agree."""
    whole, rest = divide(dividend, divisor)
    if lower(rest) >= 0 and lower(divisor - 1 - rest) >= 0:
        return whole
    if upper(rest) < 0 and lower(rest + divisor) >= 0:
        return whole - 1
    varying = [term for term in _terms(rest) if term[0]]
    if varying and all(factor < 0 for _, factor in varying):
        return whole - _floor(divisor - 1 - rest, divisor)
    constant = rest - _from_terms(varying)
    common = common_factor(_from_terms(varying), divisor) if varying else 1
    if (isinstance(common, Dim) or common > 1) and (not isinstance(common, Dim) or 0 <= constant < common.low):
        outer = divide(rest - constant, common)[0] + (0 if isinstance(common, Dim) else constant // common)
        return whole + _floor(outer, divide(divisor, common)[0])
    match varying:
        case [((Quotient(inner, first),), 1)]:
            return whole + _floor(inner + constant * first, first * divisor)
    shift = min(0, lower(rest) // max(1, lower(divisor)))
    return whole + shift + size_of(Quotient(rest - shift * divisor, divisor))


def _lowest(size: Dim) -> int:
    """The least value at the corners of the atoms' ranges, improved by what a quotient has to do with its dividend."""
    # A repeated atom counts as several, which makes the formula linear in each.
    terms = [([(atom, atoms[:at].count(atom)) for at, atom in enumerate(atoms)], n) for atoms, n in size.terms]
    unknowns = list(dict.fromkeys(each for atoms, _ in terms for each in atoms))
    is_monotonic = len({factor > 0 for atoms, factor in terms if atoms}) == 1
    if is_monotonic or len(unknowns) > _MAX_CORNERS:
        return sum(n * math.prod(atom.low if n > 0 else atom.high for atom, _ in atoms) for atoms, n in terms)
    numbered = [(list(map(unknowns.index, atoms)), n) for atoms, n in terms]
    corners = itertools.product(*((atom.low, atom.high) for atom, _ in unknowns))
    least = min(sum([n * math.prod([corner[at] for at in places]) for places, n in numbered]) for corner in corners)
    quotients = [atom for atom, _ in unknowns if isinstance(atom, Quotient) and not isinstance(atom.divisor, Dim)]
    if not quotients:
        return least
    outermost = max(quotients, key=lambda atom: len(atom.text))
    divisor, degree = outermost.divisor, quotients.count(outermost)
    scaled = outermost.dividend - symbol(f"rest of {outermost.text}", 0, divisor - 1)
    expanded: Size = 0
    for atoms, factor in size.terms:
        power, others = atoms.count(outermost), tuple(atom for atom in atoms if atom != outermost)
        expanded += _from_terms([(others, factor)]) * scaled**power * divisor ** (degree - power)
    return max(least, -(-lower(expanded) // divisor**degree))
