"""The elements that the body of an op computes with.

A body is written once. On device values its operators build IR; on constants they compute with numpy, for all
positions at once. So whatever can be lowered can also be folded, with the same meaning.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
from ml_dtypes import iinfo

from texelc.compiler.builder import control, values
from texelc.compiler.builder.index import Index, as_index, variable
from texelc.compiler.builder.values import Val
from texelc.dialects.attributes import to_attribute
from texelc.dialects.types import HALF_OVERFLOW, is_float
from texelc.runtime.common.errors import OutOfRange
from texelc.runtime.sizes.dim import Dim, NotGeneral, Size

on_device: ContextVar[bool] = ContextVar("on_device", default=False)
"""Whether the running body is building IR."""


def _storage(dtype: str) -> str:
    return "int64" if dtype == "index" else dtype


def _lift(device: Callable[..., Val], host: Callable[..., Any], result: str | None = None) -> Callable[..., Scalar]:
    """An operation on operands of one type. Numbers and coordinates take the type of the others."""

    def operation(*operands: Operand) -> Scalar:
        dtype = _common_type(operands)
        scalars = [as_scalar(operand, dtype) for operand in operands]
        if all(scalar.is_constant for scalar in scalars):
            return as_scalar(np.asarray(host(*(scalar.raw for scalar in scalars))), result or dtype)
        return Scalar(device(*(scalar.val for scalar in scalars)), result or dtype)

    return operation


def _affine(function: Callable[..., Any], otherwise: Callable[..., Scalar]) -> Callable[..., Scalar]:
    """Keeps arithmetic on coordinates symbolic, so that kernels can prove bounds and vectorise."""

    def operation(lhs: Operand, rhs: Operand) -> Scalar:
        raws = [operand.raw if isinstance(operand, Scalar) else operand for operand in (lhs, rhs)]
        linear = function in (operator.add, operator.sub)
        if isinstance(raws[0], Index) and (isinstance(raws[1], Size) or (linear and isinstance(raws[1], Index))):
            return Scalar(function(*raws), "index")
        if isinstance(raws[0], Size) and isinstance(raws[1], Index):
            return Scalar(function(*raws), "index")
        return otherwise(lhs, rhs)

    return operation


def _reflected(operation: Callable[..., Scalar]) -> Callable[..., Scalar]:
    return lambda rhs, lhs: operation(lhs, rhs)


def _divide(lhs: np.ndarray, rhs: np.ndarray) -> np.ndarray:
    return lhs / rhs if lhs.dtype.kind == "f" else (lhs - np.fmod(lhs, rhs)) // rhs


def _comparison(relation: str) -> Callable[..., Scalar]:
    return _lift(functools.partial(values.compare, relation), getattr(operator, relation), "bool")


class Scalar:
    """An element or a coordinate. `/` and `%` are C's. `//` is for coordinates, which are never negative."""

    __slots__ = ("dtype", "raw")

    def __init__(self, raw: Val | Index | np.ndarray, dtype: str) -> None:
        self.raw, self.dtype = raw, dtype

    @property
    def is_constant(self) -> bool:
        return isinstance(self.raw, np.ndarray)

    @property
    def val(self) -> Val:
        if isinstance(self.raw, np.ndarray):
            return values.constant(self.raw.item(), self.dtype)
        return values.as_val(self.raw)

    def cast(self, dtype: str) -> Scalar:
        if dtype == self.dtype:
            return self
        if isinstance(self.raw, np.ndarray):
            return Scalar(self.raw.astype(_storage(dtype)), dtype)
        return Scalar(values.as_val(self.raw, dtype).cast(dtype), dtype)

    def reinterpret(self, dtype: str) -> Scalar:
        """The same bits as another type of the same width."""
        if isinstance(self.raw, np.ndarray):
            return Scalar(self.raw.view(dtype), dtype)
        if is_float(dtype) == is_float(self.dtype):
            return self.cast(dtype)
        return Scalar(values.create("arith.bitcast", dtype, 1, [self.val]), dtype)

    def __bool__(self) -> bool:
        raise TypeError("a Scalar may be known only on the device: use select")

    def __abs__(self) -> Scalar:
        if self.dtype.startswith("u"):
            return self
        return _absf(self) if is_float(self.dtype) else _absi(self)

    __add__ = _affine(operator.add, _lift(operator.add, np.add))
    __sub__ = _affine(operator.sub, _lift(operator.sub, np.subtract))
    __mul__ = _affine(operator.mul, _lift(operator.mul, np.multiply))
    __truediv__ = _lift(operator.truediv, _divide)
    __floordiv__ = _affine(operator.floordiv, __truediv__)
    __mod__ = _affine(operator.mod, _lift(operator.mod, np.fmod))
    __radd__, __rmul__ = __add__, __mul__
    __rsub__, __rtruediv__ = _reflected(__sub__), _reflected(__truediv__)
    __neg__ = _lift(operator.neg, np.negative)
    __invert__ = _lift(operator.invert, np.invert)
    __and__ = _lift(operator.and_, np.bitwise_and)
    __or__ = _lift(operator.or_, np.bitwise_or)
    __xor__ = _lift(operator.xor, np.bitwise_xor)
    __lshift__ = _lift(operator.lshift, np.left_shift)
    __rshift__ = _lift(operator.rshift, np.right_shift)
    __lt__, __le__ = _comparison("lt"), _comparison("le")
    __gt__, __ge__ = _comparison("gt"), _comparison("ge")
    eq, ne = _comparison("eq"), _comparison("ne")


Operand = Scalar | float


def _common_type(operands: Sequence[Operand]) -> str:
    return next((o.dtype for o in operands if isinstance(o, Scalar) and o.dtype != "index"), "index")


def as_scalar(operand: Operand | np.ndarray, dtype: str) -> Scalar:
    if isinstance(operand, Scalar):
        return operand.cast(dtype)
    if isinstance(operand, Dim):
        if not on_device.get():
            raise NotGeneral(f"it folds a constant from {operand}")
        return Scalar(as_index(operand), "index").cast(dtype)
    return Scalar(as_array(operand, _storage(dtype)), dtype)


def as_array(number: float | np.ndarray, dtype: str) -> np.ndarray:
    """Converts as `astype` does, but a lowering's own whole number must fit: a bound of an open size may not."""
    if type(number) is int and "int" in dtype and not iinfo(dtype).min <= number <= iinfo(dtype).max:
        raise NotGeneral(f"it needs the number {number}, which does not fit in {dtype}")
    return np.asarray(number).astype(dtype, copy=False)


def select(condition: Scalar, if_true: Operand, if_false: Operand) -> Scalar:
    dtype = _common_type((if_true, if_false))
    first, second = as_scalar(if_true, dtype), as_scalar(if_false, dtype)
    if condition.is_constant and first.is_constant and second.is_constant:
        return Scalar(np.where(condition.raw, first.raw, second.raw), dtype)  # type: ignore[arg-type]
    return Scalar(values.select(condition.val, first.val, second.val), dtype)


def loop(count: int | Scalar, initial: Sequence[Scalar], turn: Callable[..., Sequence[Operand]]) -> Sequence[Scalar]:
    """`turn(counter, *carried)` gives the values carried into the next turn. Only the device takes a computed count."""

    def step(counter: Scalar, carried: Sequence[Scalar]) -> list[Scalar]:
        return [as_scalar(new, old.dtype) for new, old in zip(turn(counter, *carried), initial, strict=True)]

    if not isinstance(count, Scalar) and not on_device.get():
        return functools.reduce(lambda kept, i: step(as_scalar(i, "index"), kept), range(count), list(initial))

    def wrap(vals: Sequence[Val]) -> list[Scalar]:
        return [Scalar(val, val.dtype) for val in vals]

    def build(counter: Index, vals: list[Val]) -> list[Val]:
        return [scalar.val for scalar in step(Scalar(counter, "index"), wrap(vals))]

    turns = variable(count.cast("index").val, 0, np.iinfo(np.int32).max) if isinstance(count, Scalar) else count
    return wrap(control.fold(turns, [scalar.val for scalar in initial], build))


def unravel(flat: Scalar, shape: Sequence[int]) -> list[Scalar]:
    """The coordinates of a row-major position."""
    return [flat // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]


def ravel(coords: Sequence[Scalar], shape: Sequence[int]) -> Scalar:
    """The row-major position of at least one coordinate."""
    flat = coords[0]
    for coord, size in zip(coords[1:], shape[1:], strict=True):
        flat = flat * size + coord
    return flat


def inside(coords: Sequence[Scalar], shape: Sequence[int]) -> Scalar:
    tests = [(coord >= 0) & (coord < size) for coord, size in zip(coords, shape, strict=True)]
    return functools.reduce(operator.and_, tests) if tests else as_scalar(True, "bool")


def checked_index(index: Scalar, is_valid: Scalar, rule: str) -> Scalar:
    """Returns an index, and has the run fail unless it `is_valid`. `rule` ends the sentence "the index 7 ..."."""
    if not is_valid.is_constant:
        return _checked(index, is_valid, "index", rule)
    numbers, verdicts = np.broadcast_arrays(index.raw, is_valid.raw)  # type: ignore[arg-type]
    if not verdicts.all():
        raise OutOfRange(f"the index {numbers[~verdicts][0]} {rule}")
    return index


def checked_half(x: Scalar) -> Scalar:
    """Rounds to half, and has the run fail if that makes a finite number infinite."""
    if x.dtype == "float16" or x.is_constant:
        return x.cast("float16")
    return _checked(x, ~((abs(x) >= HALF_OVERFLOW) & (abs(x) < math.inf)), "overflow").cast("float16")


def _checked(value: Scalar, holds: Scalar, kind: str, rule: str = "") -> Scalar:
    attributes = {"kind": to_attribute(kind), "rule": to_attribute(rule)}
    return Scalar(values.create("nn.check", value.dtype, 1, [value.val, holds.val], **attributes), value.dtype)


def clip(x: Scalar, low: Operand, high: Operand) -> Scalar:
    if (
        isinstance(x.raw, Index)
        and isinstance(low, Size)
        and isinstance(high, Size)
        and all(control.lies_in(x.raw, low, high))
    ):
        return x
    return minimum(maximum(x, low), high)


def wide(dtype: str) -> str:
    """The type in which sums and long formulas keep their range."""
    return "float32" if dtype == "float16" else dtype


def widen(x: Scalar) -> Scalar:
    return x.cast(wide(x.dtype))


def extremes(dtype: str) -> tuple[float, float]:
    """The least and the greatest value of a type."""
    if is_float(dtype):
        return -math.inf, math.inf
    return (False, True) if dtype == "bool" else (iinfo(dtype).min, iinfo(dtype).max)


def saturate(x: Scalar, dtype: str) -> Scalar:
    """Limits a float to what converts to an integer type without overflow."""
    low, high = extremes(dtype)
    bound = np.dtype(x.dtype).type(high)
    return clip(x, low, high if int(bound) == high else float(np.nextafter(bound, 0)))


def _math(name: str, host: Callable[..., Any]) -> Callable[..., Scalar]:
    return _lift(functools.partial(values.apply, f"math.{name}"), host)


def _function(name: str, host: Callable[..., Any]) -> Callable[..., Scalar]:
    """The host computes it in float64, since numpy's float32 functions are not correctly rounded."""
    return _math(name, lambda *operands: host(*(each.astype(np.float64) for each in operands)))


def is_nan(x: Scalar) -> Scalar:
    return x.ne(x)


maximum, minimum = _lift(values.maximum, np.maximum), _lift(values.minimum, np.minimum)
_absf, _absi = _math("absf", np.abs), _math("absi", np.abs)
floor, ceil, round_even = _math("floor", np.floor), _math("ceil", np.ceil), _math("roundeven", np.rint)
sqrt, power, copysign = _math("sqrt", np.sqrt), _function("powf", np.power), _math("copysign", np.copysign)
exp, expm1 = _function("exp", np.exp), _function("expm1", np.expm1)
log, log1p = _function("log", np.log), _function("log1p", np.log1p)
erf = _math("erf", np.vectorize(math.erf, otypes=[np.float64]))
multiply_add = _math("fma", lambda a, b, c: (a.astype(np.float64) * b + c).astype(a.dtype))
sin, cos, tan = _function("sin", np.sin), _function("cos", np.cos), _function("tan", np.tan)
sinh, cosh, tanh = _function("sinh", np.sinh), _function("cosh", np.cosh), _function("tanh", np.tanh)
asin, acos, atan = _function("asin", np.arcsin), _function("acos", np.arccos), _function("atan", np.arctan)
asinh, acosh, atanh = _function("asinh", np.arcsinh), _function("acosh", np.arccosh), _function("atanh", np.arctanh)
