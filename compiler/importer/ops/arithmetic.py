"""Pointwise arithmetic, comparisons, logic and casts."""

import functools
import math
import operator
from collections.abc import Callable

from texelc.compiler.importer.lowering import narrow, values
from texelc.compiler.importer.lowering import scalars as s
from texelc.compiler.importer.lowering.registry import Lowering, check, check_choice, element_type, op
from texelc.compiler.importer.lowering.scalars import Scalar, as_scalar, select
from texelc.compiler.importer.lowering.values import Value, dtype_of, number_in, pointwise
from texelc.compiler.importer.reading.files import dtype_name
from texelc.dialects.types import bits, is_float, is_unsigned, itemsize
from texelc.runtime.common.errors import UnsupportedError


def _sign(x: Scalar) -> Scalar:
    return select(x > 0, 1, x if is_unsigned(x.dtype) else select(x < 0, -1, x))


_SAME_TYPE: dict[str, Callable[..., Scalar]] = {
    "Abs": abs,
    "Acos": s.acos,
    "Acosh": s.acosh,
    "Add": operator.add,
    "And": operator.and_,
    "Asin": s.asin,
    "Asinh": s.asinh,
    "Atan": s.atan,
    "Atanh": s.atanh,
    "BitwiseAnd": operator.and_,
    "BitwiseNot": operator.invert,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "Ceil": s.ceil,
    "Cos": s.cos,
    "Cosh": s.cosh,
    "Div": operator.truediv,
    "Erf": lambda x: s.erf(x if is_float(x.dtype) else x.cast("float32")),
    "Exp": s.exp,
    "Expm1": s.expm1,
    "Floor": s.floor,
    "Log": s.log,
    "Log1p": s.log1p,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": operator.invert,
    "Or": operator.or_,
    "Reciprocal": lambda x: 1 / x,
    "Round": s.round_even,
    "Sign": _sign,
    "Sin": s.sin,
    "Sinh": s.sinh,
    "Sqrt": s.sqrt,
    "Sub": operator.sub,
    "Tan": s.tan,
    "Tanh": s.tanh,
    "Xor": operator.xor,
}
_TESTS: dict[str, Callable[..., Scalar]] = {
    "Equal": Scalar.eq,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "IsNaN": s.is_nan,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
}
_VARIADIC: dict[str, Callable[..., Scalar]] = {"Max": s.maximum, "Min": s.minimum, "Sum": operator.add}


def _simple(body: Callable[..., Scalar], dtype: str | None = None) -> Lowering:
    return lambda *operands: pointwise(body, *operands, dtype=dtype)


def _chain(body: Callable[..., Scalar]) -> Lowering:
    return lambda *operands: functools.reduce(_simple(body), operands)


for _name, _body in _SAME_TYPE.items():
    op(_name)(_simple(_body))
for _name, _body in _TESTS.items():
    op(_name)(_simple(_body, "bool"))
for _name, _body in _VARIADIC.items():
    op(_name)(_chain(_body))


@op("Mean")
def mean(*operands: Value) -> Value:
    total = _chain(operator.add)(*map(values.widened, operands))
    return pointwise(lambda x: x / len(operands), total, dtype=dtype_of(operands[0]))


def _floored_remainder(x: Scalar, y: Scalar) -> Scalar:
    rest = x % y
    if is_unsigned(x.dtype):
        return rest
    moved = select(rest.ne(0) & ((rest < 0) ^ (y < 0)), rest + y, rest)
    return s.copysign(moved, y) if is_float(x.dtype) else moved


@op("Mod")
def mod(a: Value, b: Value, *, fmod: int = 0) -> Value:
    return pointwise(operator.mod if fmod else _floored_remainder, a, b)


def _integer_power(base: Scalar, exponent: Scalar) -> Scalar:
    """By repeated squaring, which is exact. A negative exponent leaves only the powers of 1 and -1."""

    def turn(_: Scalar, result: Scalar, square: Scalar, rest: Scalar) -> list[Scalar]:
        return [select((rest & 1).ne(0), result * square, result), square * square, rest >> 1]

    result = s.loop(bits(exponent.dtype), [as_scalar(1, base.dtype), base, abs(exponent)], turn)[0]
    return select((exponent < 0) & abs(base).ne(1), 0, result)


def power(base: Scalar, exponent: Scalar) -> Scalar:
    if is_float(base.dtype):
        dtype = "float64" if "float64" in (base.dtype, exponent.dtype) else "float32"
        if is_float(exponent.dtype):
            return s.power(base.cast(dtype), exponent.cast(dtype))
        # As a float, a large odd exponent would be even.
        magnitude = s.power(abs(base.cast(dtype)), exponent.cast(dtype))
        return select((exponent & 1).ne(0), s.copysign(magnitude, base), magnitude)
    if not is_float(exponent.dtype):
        return _integer_power(base, exponent)
    inexact = power(base.cast(s.wide(exponent.dtype)), exponent).cast(base.dtype)
    return select(s.floor(exponent).eq(exponent), _integer_power(base, exponent.cast("int32")), inexact)


def power_by(exponent: float | None) -> Callable[[Scalar], Scalar]:
    """Raises floating-point numbers to a constant."""
    return _CHEAP_POWERS.get(exponent) or (lambda x: s.power(s.widen(x), exponent))


_CHEAP_POWERS: dict[float | None, Callable[[Scalar], Scalar]] = {
    0.5: s.sqrt,
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
}


@op("Pow")
def pow_(x: Value, y: Value) -> Value:
    exponent = number_in(y)
    if exponent in _CHEAP_POWERS and (exponent >= 1 or is_float(dtype_of(x))):
        return pointwise(_CHEAP_POWERS[exponent], x, shape=y.shape)
    return pointwise(power, x, y)


@op("BitShift")
def bit_shift(x: Value, y: Value, *, direction: str) -> Value:
    check_choice("direction", direction, ("LEFT", "RIGHT"))
    width = bits(dtype_of(x))

    def body(value: Scalar, count: Scalar) -> Scalar:
        fits = count.cast(f"uint{width}") < width
        if direction == "RIGHT" and not is_unsigned(value.dtype):
            return value >> select(fits, count, width - 1)
        count = count & (width - 1)
        return select(fits, value << count if direction == "LEFT" else value >> count, 0)

    return pointwise(body, x, y)


@op("IsInf")
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    def body(element: Scalar) -> s.Operand:
        if detect_negative and detect_positive:
            return abs(element).eq(math.inf)
        return element.eq(math.inf if detect_positive else -math.inf) if detect_negative or detect_positive else False

    return pointwise(body, x, dtype="bool")


@op("Where")
def where(condition: Value, x: Value, y: Value) -> Value:
    if (always := values.uniform(condition)) is not None:
        return values.expand(x if always else y, values.broadcast_shapes(condition.shape, x.shape, y.shape))
    return pointwise(select, condition, x, y, dtype=dtype_of(x))


@op("Clip")
def clip(x: Value, min: Value | float | None = None, max: Value | float | None = None) -> Value:
    pairs = [(bound, limit) for bound, limit in ((min, s.maximum), (max, s.minimum)) if bound is not None]
    bounds = [values.full((), b, dtype_of(x)) if isinstance(b, float | int) else b for b, _ in pairs]

    def body(element: Scalar, *given: Scalar) -> Scalar:
        for (_, limit), bound in zip(pairs, given, strict=True):
            element = limit(element, bound)
        return element

    return pointwise(body, x, *(values.reshape(bound, ()) for bound in bounds)) if pairs else x


# `saturate` and `round_mode` apply only to casts to 8-bit floats, which are refused.
@op("Cast")
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return narrow.converted(x, dtype_name(to))


@op("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return narrow.converted(x, narrow.type_of(like))


@op("BitCast")
def bit_cast(x: Value, *, to: int) -> Value:
    dtype = element_type(to)
    check(itemsize(dtype) == itemsize(dtype_of(x)), f"{dtype_of(x)} and {dtype} differ in width")
    if "bool" in (dtype, dtype_of(x)) or dtype == dtype_of(x):
        return values.cast(x, dtype)
    if "float16" in (dtype, dtype_of(x)) and not values.constants(values.size_of(x), [x]):
        raise UnsupportedError("kernels compute float16 in float32, so they cannot reinterpret its bits")
    return pointwise(lambda element: element.reinterpret(dtype), x, dtype=dtype)
