"""Scalars and vectors with Python operators. Each operator appends an op at the insertion point.

A Python number or an `Index` takes the type of the other operand, and a scalar spreads to its width.

On tensors, an index is a mathematical integer. In a kernel it has 32 bits, and one that may not fit is an int64.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from texelc.compiler.builder.index import Atom, Index
from texelc.compiler.builder.widths import Widths, fits_32_bits
from texelc.dialects.attributes import to_attribute
from texelc.dialects.bindings import ir
from texelc.dialects.ocl import EXACT
from texelc.dialects.types import bits, describe, is_float, is_unsigned, value_type
from texelc.runtime.sizes.dim import Dim, NotGeneral, Quotient, Size, Symbol, lower, size_of, text_of

T = TypeVar("T")

_scopes: list[dict[Hashable, Any]] = []
"""What each open block has already built. The lock of the MLIR context guards it."""
_BLOCK, _SYMBOLS, _WIDTHS, _MULTIPLIES = "block", "symbols", "widths", "multiplies"


@contextmanager
def building(block: ir.Block, before: ir.OpView | None = None) -> Iterator[None]:
    """Appends ops to `block`, or puts them before one of its ops."""
    _scopes.append({_BLOCK: block})
    try:
        with ir.InsertionPoint(block if before is None else before):
            yield
    finally:
        _scopes.pop()


@contextmanager
def building_apart(point: ir.InsertionPoint) -> Iterator[None]:
    """Builds at an earlier point, where nothing that the open blocks have built can be used."""
    outer, _scopes[:] = _scopes[:], [{_BLOCK: point.block}]
    try:
        with point:
            yield
    finally:
        _scopes[:] = outer


def recall(key: Hashable) -> Any:
    """What `once` built for `key` in this block or one around it, or None."""
    for scope in reversed(_scopes):
        if key in scope:
            return scope[key]
    return None


def once(key: Hashable, build: Callable[[], T]) -> T:
    result = recall(key)
    if result is None:
        result = _scopes[-1][key] = build()
    return result


def start_kernel(symbols: Mapping[Symbol, Val], widths: Widths) -> None:
    """Has the sizes in this block computed from the values of their symbols, and each index in a width that fits."""
    _scopes[-1] |= {_SYMBOLS: symbols, _WIDTHS: widths}


def divide_by_multiplying() -> None:
    """Has the indices in this block divided with one 32-bit multiplication and a shift, where their ranges allow."""
    _scopes[-1][_MULTIPLIES] = True


def reciprocal(divisor: int, largest: int) -> tuple[int, int] | None:
    """Returns `factor` and `shift` with `n · factor >> shift == n // divisor` up to `largest`, within 31 bits."""
    for shift in range(31):
        factor = -(-(1 << shift) // divisor)
        if largest * (factor * divisor - (1 << shift)) < 1 << shift and largest * factor < 1 << 31:
            return factor, shift
    return None


def _hoisted(index: Index, build: Callable[[], Val]) -> Val:
    """Builds a value of `index` in the outermost block that has its variables, outside all loops that it can be."""
    blocks = [scope[_BLOCK] for scope in _scopes]
    owners = (value.value.owner for value in _variables(index))
    homes = (owner if isinstance(owner, ir.Block) else owner.operation.block for owner in owners)
    depth = max((blocks.index(home) for home in homes), default=0)
    if depth == len(blocks) - 1:
        return build()
    inner, _scopes[depth + 1 :] = _scopes[depth + 1 :], []
    try:
        with ir.InsertionPoint(blocks[depth + 1].owner):
            return build()
    finally:
        _scopes.extend(inner)


def _variables(index: Index) -> Iterator[Val]:
    for atom, _ in index.terms:
        yield from [atom.source] if atom.kind == "var" else _variables(atom.source)


class Val:
    """An SSA value. Its `dtype` picks between the signed and the unsigned ops."""

    __slots__ = ("dtype", "lanes", "value")

    def __init__(self, value: ir.Value, dtype: str, lanes: int = 1) -> None:
        self.value, self.dtype, self.lanes = value, dtype, lanes

    @staticmethod
    def of(value: ir.Value) -> Val:
        shape, dtype = describe(value.type)
        return Val(value, dtype, *shape)

    def __bool__(self) -> bool:
        raise TypeError("a Val is known only on the device: use select")

    def __add__(self, other: Operand) -> Val:
        return _binary("addf", "addi", "addi", self, other)

    def __sub__(self, other: Operand) -> Val:
        return _binary("subf", "subi", "subi", self, other)

    def __rsub__(self, other: Operand) -> Val:
        return _binary("subf", "subi", "subi", other, self)

    def __mul__(self, other: Operand) -> Val:
        return _binary("mulf", "muli", "muli", self, other)

    def __truediv__(self, other: Operand) -> Val:
        """Integers round towards zero. Dividing one by zero gives an unspecified value, and never traps."""
        return _binary("divf", "divsi", "divui", self, other)

    def __rtruediv__(self, other: Operand) -> Val:
        return _binary("divf", "divsi", "divui", other, self)

    def __mod__(self, other: Operand) -> Val:
        """The remainder has the sign of the dividend, as in C."""
        return _binary("remf", "remsi", "remui", self, other)

    def __and__(self, other: Operand) -> Val:
        return apply("arith.andi", self, other)

    def __or__(self, other: Operand) -> Val:
        return apply("arith.ori", self, other)

    def __xor__(self, other: Operand) -> Val:
        return apply("arith.xori", self, other)

    def __lshift__(self, other: Operand) -> Val:
        return apply("arith.shli", self, other)

    def __rshift__(self, other: Operand) -> Val:
        return apply("arith.shrui" if is_unsigned(self.dtype) else "arith.shrsi", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Val:
        return apply("arith.negf", self) if is_float(self.dtype) else 0 - self

    def __invert__(self) -> Val:
        return self ^ -1

    def __lt__(self, other: Operand) -> Val:
        return compare("lt", self, other)

    def __le__(self, other: Operand) -> Val:
        return compare("le", self, other)

    def __gt__(self, other: Operand) -> Val:
        return compare("gt", self, other)

    def __ge__(self, other: Operand) -> Val:
        return compare("ge", self, other)

    def eq(self, other: Operand) -> Val:
        return compare("eq", self, other)

    def ne(self, other: Operand) -> Val:
        return compare("ne", self, other)

    def __getitem__(self, lane: int) -> Val:
        if self.lanes == 1:
            return self
        position = _dense(lane)
        return once((self, lane), lambda: create("vector.extract", self.dtype, 1, [self], static_position=position))

    def part(self, start: int, lanes: int) -> Val:
        """Some consecutive lanes."""
        if lanes in (1, self.lanes):
            return self[start] if lanes == 1 else self
        return create("vector.shuffle", self.dtype, lanes, [self, self], mask=_dense(*range(start, start + lanes)))

    def picked(self, other: Val, lanes: Sequence[int]) -> Val:
        """Some lanes of this vector and another, whose own are numbered after these."""
        return create("vector.shuffle", self.dtype, len(lanes), [self, other], mask=_dense(*lanes))

    def spread(self, lanes: int) -> Val:
        """A scalar in every lane."""
        if self.lanes == lanes:
            return self
        return once((self, "spread", lanes), lambda: create("vector.broadcast", self.dtype, lanes, [self]))

    def cast(self, dtype: str) -> Val:
        """Converts as numpy's `astype` does."""
        source = self.dtype
        if value_type(source) == value_type(dtype):
            return self if source == dtype else Val(self.value, dtype, self.lanes)
        if dtype == "bool":
            return self.ne(0)
        if "index" in (source, dtype):
            if is_float(source) or is_float(dtype):
                return self.cast("int32").cast(dtype)
            name = "index_castui" if is_unsigned(source) else "index_cast"
        elif is_float(source) and is_float(dtype):
            name = "extf" if bits(dtype) > bits(source) else "truncf"
        elif is_float(source):
            name = "fptoui" if is_unsigned(dtype) else "fptosi"
        elif is_float(dtype):
            name = "uitofp" if is_unsigned(source) else "sitofp"
        else:
            name = "trunci" if bits(dtype) < bits(source) else "extui" if is_unsigned(source) else "extsi"
        return create(f"arith.{name}", dtype, self.lanes, [self])


Operand = Val | Index | float


@functools.cache
def _dense(*items: int) -> ir.Attribute:
    return ir.DenseI64ArrayAttr.get(items)


def create(name: str, dtype: str, lanes: int, operands: Sequence[Val], **attributes: ir.Attribute) -> Val:
    op = ir.Operation.create(name, [value_type(dtype, lanes)], [v.value for v in operands], attributes)
    return Val(op.result, dtype, lanes)


def statement(name: str, operands: Sequence[ir.Value] = (), **attributes: int) -> ir.Operation:
    """Appends an op that has no result."""
    return ir.Operation.create(name, [], list(operands), {key: to_attribute(each) for key, each in attributes.items()})


def constant(number: float, dtype: str, lanes: int = 1) -> Val:
    def build() -> Val:
        if is_float(dtype):
            attribute = ir.FloatAttr.get(value_type(dtype), float(number))
        elif dtype == "index" and _is_narrow(int(number), int(number)):
            attribute = ir.IntegerAttr.get(value_type(dtype), int(number))
        else:
            half = 1 << (bits(dtype) - 1)
            if dtype == "index" or not -half <= number < 2 * half:  # The IR's integers have no sign.
                raise NotGeneral(f"it needs the number {number}, which does not fit in {bits(dtype)} bits")
            attribute = ir.IntegerAttr.get(value_type(dtype), (int(number) + half) % (2 * half) - half)
        return create("arith.constant", dtype, 1, [], value=attribute)

    return once((repr(number), dtype), build).spread(lanes)


def as_val(operand: Operand, dtype: str = "index") -> Val:
    """A number or an index as a value of `dtype`. A value stays as it is, and an index that may not fit is an int64."""
    if isinstance(operand, Val):
        return operand
    if not isinstance(operand, Index | Dim):
        return constant(operand, "int64" if dtype == "index" and not _is_narrow(operand, operand) else dtype)  # type: ignore[arg-type]
    value = _index_value(operand) if isinstance(operand, Index) else _size_value(operand)
    if is_float(dtype) and not fits_32_bits(operand.low, operand.high) and recall(_WIDTHS) is None:
        value = value.cast("int64")
    return value if dtype == "index" else value.cast(dtype)


def as_address(index: Operand) -> Val:
    """Returns an offset or a count in 32 bits. No tensor has more elements than those can count."""
    return as_val(index).cast("index")


def _is_narrow(least: Size, most: Size) -> bool:
    return fits_32_bits(least, most) or (widths := recall(_WIDTHS)) is None or widths.is_narrow(least, most)


def _in_width(function: Callable[[Val, Val], Val], lhs: Val, rhs: Val, least: Size, most: Size) -> Val:
    """Computes a result from `least` to `most`, in 64 bits if it or an operand needs them."""
    if _is_narrow(least, most):
        return function(lhs, rhs).cast("index")
    return function(lhs.cast("int64"), rhs.cast("int64"))


def _nonzero(divisor: Size) -> Val:
    """The length of an empty axis counts as 1. Nothing uses such a quotient, but a driver may trap on it."""
    return as_val(divisor) if lower(divisor) > 0 else maximum(as_val(divisor), 1)


def _quotient(dividend: Val, divisor: Val) -> Val:
    return apply("arith.divui", dividend, divisor)


def _size_value(size: Dim) -> Val:
    if (symbols := recall(_SYMBOLS)) is None:
        return once(size.text, lambda: create("size.value", "index", 1, [], value=to_attribute(size)))

    def atom_value(atom: Symbol | Quotient) -> tuple[Val, Size]:
        if isinstance(atom, Symbol):
            return symbols[atom], size_of(atom)
        operands = as_val(atom.dividend), _nonzero(atom.divisor)
        return once(atom.text, lambda: _in_width(_quotient, *operands, 0, size_of(atom))), size_of(atom)

    def combined(function: Callable[[Any, Any], Any], parts: Sequence[tuple[Val, Size]]) -> tuple[Val, Size]:
        value, formula = parts[0]
        for other, its_formula in parts[1:]:
            formula = function(formula, its_formula)
            value = _in_width(function, value, other, formula, formula)
        return value, formula

    def term_value(atoms: Sequence[Symbol | Quotient], factor: int) -> tuple[Val, Size]:
        coefficient = [(as_val(factor), factor)] if factor != 1 or not atoms else []
        return combined(operator.mul, [*map(atom_value, atoms), *coefficient])

    def build() -> Val:
        return combined(operator.add, [term_value(*term) for term in size.terms])[0]

    return _hoisted(Index(), lambda: once(size.text, build))


def _index_value(index: Index) -> Val:
    def of_parts(function: Callable[[Val, Val], Val], lhs: Operand, rhs: Operand) -> Val:
        return _in_width(function, as_val(lhs), as_val(rhs), index.least, index.most)

    def build() -> Val:
        if index.lanes > 1:
            step = index.lane_step
            if step is None:
                return join(_unify([index.at_lane(lane) for lane in range(index.lanes)]))
            first = as_val(index.at_lane(0))
            return of_parts(operator.add, first, join(_unify([step * lane for lane in range(index.lanes)])))
        if not index.terms:
            return as_val(index.constant)
        if index.constant:
            return of_parts(operator.add, Index(index.terms), index.constant)
        if len(index.terms) > 1:
            return of_parts(operator.add, Index(index.terms[:-1]), Index(index.terms[-1:]))
        atom, factor = index.terms[0]
        if factor != 1:
            return of_parts(operator.mul, Index([(atom, 1)]), factor)
        return _atom_value(atom).cast("index" if _is_narrow(index.least, index.most) else "int64")

    return once(index.key, build)


def _atom_value(atom: Atom) -> Val:
    if atom.kind == "var":
        return as_val(atom.source)
    is_odd = recall(_MULTIPLIES) and not isinstance(atom.divisor, Dim) and atom.divisor.bit_count() > 1
    if is_odd and (found := reciprocal(atom.divisor, atom.source.high)):
        whole = once(("times", atom.source.key, atom.divisor), lambda: as_val(atom.source) * found[0] >> found[1])
        return whole if atom.kind == "div" else as_val(atom.source) - whole * atom.divisor
    if not isinstance(atom.divisor, Dim) or recall(_SYMBOLS) is None:
        return apply(
            "arith.divui" if atom.kind == "div" else "arith.remui", as_val(atom.source), _nonzero(atom.divisor)
        )

    def divide() -> Val:
        """A driver does not move a division by a variable out of a loop, since it might trap."""
        key = "quotient", atom.source.key, text_of(atom.divisor)
        quotient = once(key, lambda: _quotient(as_val(atom.source), _nonzero(atom.divisor)))
        if atom.kind == "div":
            return quotient
        return once((*key, "rest"), lambda: as_val(atom.source) - quotient * atom.divisor)

    return _hoisted(atom.source, divide)


def _unify(operands: Sequence[Operand]) -> list[Val]:
    dtype = next((operand.dtype for operand in operands if isinstance(operand, Val)), "index")
    values = [as_val(operand, dtype) for operand in operands]
    if {value.dtype for value in values} == {"index", "int64"}:
        values = [value.cast("int64") for value in values]
    lanes = max(value.lanes for value in values)
    return [value.spread(lanes) for value in values]


def apply(name: str, *operands: Operand) -> Val:
    """An op whose operands and result have one type, such as "math.exp"."""
    values = _unify(operands)
    return create(name, values[0].dtype, values[0].lanes, values)


def exactly(name: str, *operands: Operand) -> Val:
    """Does as `apply` does, for an op whose result must be correctly rounded on any device."""
    result = apply(name, *operands)
    result.value.owner.attributes[EXACT] = ir.UnitAttr.get()
    return result


def _binary(floating: str, signed: str, unsigned: str, lhs: Operand, rhs: Operand) -> Val:
    values = _unify((lhs, rhs))
    dtype = values[0].dtype
    name = floating if is_float(dtype) else unsigned if is_unsigned(dtype) else signed
    return create(f"arith.{name}", dtype, values[0].lanes, values)


def maximum(lhs: Operand, rhs: Operand) -> Val:
    """NaN if either is NaN."""
    return _binary("maximumf", "maxsi", "maxui", lhs, rhs)


def minimum(lhs: Operand, rhs: Operand) -> Val:
    """NaN if either is NaN."""
    return _binary("minimumf", "minsi", "minui", lhs, rhs)


def larger(lhs: Val, rhs: Val) -> Val:
    """Skips NaN, which is quicker. A softmax may, since the NaN reaches its results through the sum."""
    return apply("arith.maxnumf", lhs, rhs)


def multiply_add(lhs: Val, rhs: Val, addend: Val) -> Val:
    return apply("math.fma", lhs, rhs, addend) if is_float(addend.dtype) else lhs * rhs + addend


FLOAT_PREDICATES = {"eq": 1, "gt": 2, "ge": 3, "lt": 4, "le": 5, "ne": 13}
SIGNED_PREDICATES = {"eq": 0, "ne": 1, "lt": 2, "le": 3, "gt": 4, "ge": 5}
UNSIGNED_PREDICATES = {"eq": 0, "ne": 1, "lt": 6, "le": 7, "gt": 8, "ge": 9}


def compare(relation: str, lhs: Operand, rhs: Operand) -> Val:
    """NaN is unequal to everything, and neither less nor greater."""
    values = _unify((lhs, rhs))
    dtype = values[0].dtype
    codes = FLOAT_PREDICATES if is_float(dtype) else UNSIGNED_PREDICATES if is_unsigned(dtype) else SIGNED_PREDICATES
    name = "arith.cmpf" if is_float(dtype) else "arith.cmpi"
    return create(name, "bool", values[0].lanes, values, predicate=to_attribute(codes[relation]))


def select(condition: Val, if_true: Operand, if_false: Operand) -> Val:
    values = _unify((if_true, if_false))
    lanes = max(condition.lanes, values[0].lanes)
    return create("arith.select", values[0].dtype, lanes, [condition, *(v.spread(lanes) for v in values)])


class Choice(Val):
    """One of two numbers, as the element of a mask is."""

    __slots__ = ("condition", "options")

    def __init__(self, condition: Val, if_true: Val, if_false: Val) -> None:
        chosen = select(condition, if_true, if_false)
        super().__init__(chosen.value, chosen.dtype, chosen.lanes)
        self.condition, self.options = condition, (if_true, if_false)


def by_cases(function: Callable[[Val], Val], value: Val) -> Val:
    """Returns `function(value)`. It takes each number of a `Choice` apart, so that a driver can fold its arithmetic."""
    return select(value.condition, *map(function, value.options)) if isinstance(value, Choice) else function(value)


def join(parts: Sequence[Val]) -> Val:
    """One vector of the lanes of a power of two of equally wide parts."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if first.lanes == 1:
        return create("vector.from_elements", first.dtype, len(parts), parts)
    halves = join(parts[: len(parts) // 2]), join(parts[len(parts) // 2 :])
    lanes = first.lanes * len(parts)
    return create("vector.shuffle", first.dtype, lanes, halves, mask=_dense(*range(lanes)))


def across_lanes(combine: Callable[[Val, Val], Val], value: Val) -> Val:
    """Combines the lanes of a vector into a scalar, as a tree."""
    while value.lanes > 1:
        half = value.lanes // 2
        value = combine(value.part(0, half), value.part(half, half))
    return value
