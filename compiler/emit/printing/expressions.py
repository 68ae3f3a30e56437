"""The OpenCL C of each op that makes a value: a table.

Integers of data are unsigned in C, so that overflow wraps, and signed ops reinterpret them. An index is an `int`.
A bool is a `uint`: 1 as a scalar and all ones in a vector, as C's comparisons give them. An f16 is a `real`, which
is a `half` or a `float`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from texelc.compiler.builder.values import FLOAT_PREDICATES
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.types import bits, is_float

_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long"}
_TYPES = {"bool": "uint", "index": "int", "float16": "real", "float32": "float", "float64": "double"}
_TYPES |= {f"int{width}": f"u{name}" for width, name in _INTEGERS.items()}


def stored_type(dtype: str) -> str:
    """The C type of an element in memory, with the sign that numpy gives it."""
    if "int" in dtype:
        return "u" * dtype.startswith("u") + _INTEGERS[bits(dtype)]
    return {"bool": "uchar", "float16": "half"}.get(dtype) or _TYPES[dtype]


@dataclass(frozen=True, slots=True)
class Expr:
    """A variable or a literal."""

    text: str
    dtype: str
    lanes: int

    def __str__(self) -> str:
        return self.text

    @property
    def suffix(self) -> str:
        return str(self.lanes) if self.lanes > 1 else ""

    @property
    def type(self) -> str:
        return _TYPES[self.dtype] + self.suffix

    @property
    def signed_type(self) -> str:
        """The signed integer type of the same size."""
        return _INTEGERS[32 if self.dtype in ("bool", "float16") else bits(self.dtype)] + self.suffix

    @property
    def signed(self) -> str:
        if self.dtype == "bool" and self.lanes == 1:
            return f"(-(int){self})"
        return self.text if self.dtype == "index" else f"as_{self.signed_type}({self})"

    @property
    def unsigned(self) -> str:
        if self.dtype == "bool" and self.lanes > 1:
            return f"({self} & 1u)"
        return f"as_u{self.signed_type}({self})" if self.dtype == "index" else self.text

    def convert(self, text: str, type_: str | None = None) -> str:
        """Converts the value of `text` to this type."""
        type_ = type_ or self.type
        return f"convert_{type_}({text})" if self.lanes > 1 else f"({type_})({text})"

    def from_integer(self, text: str, source: "Expr", type_: str | None = None) -> str:
        """Converts an integer that is as wide as `source`. NVIDIA's compiler cannot see through a `convert_`."""
        keeps_width = self.signed_type == source.signed_type and "float16" not in (self.dtype, source.dtype)
        return f"as_{type_ or self.type}({text})" if keeps_width and self.lanes > 1 else self.convert(text, type_)


def literal(number: float, dtype: str) -> str:
    if dtype == "index":
        return str(number) if number >= 0 else f"({number})"
    if not is_float(dtype):
        return f"(({_TYPES[dtype]}){int(number) % (1 << bits(dtype))}{'ul' if dtype == 'int64' else 'u'})"
    if math.isfinite(number):
        return f"({number!r})" if dtype == "float64" else f"({np.format_float_scientific(np.float32(number))}f)"
    return f"(({_TYPES[dtype]}){'NAN' if math.isnan(number) else '-INFINITY' if number < 0 else 'INFINITY'})"


Form = Callable[..., str]
"""Takes the op, its result and its operands."""


def _compare_floats(op: ir.OpView, result: Expr, a: Expr, b: Expr) -> str:
    ordered = {1: "==", 2: ">", 3: ">=", 4: "<", 5: "<=", FLOAT_PREDICATES["ne"]: "!="}
    negated = {9: "<=", 10: "<", 11: ">=", 12: ">"}
    others = {6: f"islessgreater({a}, {b})", 7: f"isordered({a}, {b})", 8: f"!islessgreater({a}, {b})"}
    code = get(op, "predicate")
    if code in ordered:
        return result.from_integer(f"{a} {ordered[code]} {b}", a)
    return result.from_integer(
        f"!({a} {negated[code]} {b})" if code in negated else others.get(code, f"isunordered({a}, {b})"), a
    )


def _compare_integers(op: ir.OpView, result: Expr, a: Expr, b: Expr) -> str:
    code = get(op, "predicate")
    relation = ("==", "!=", *("<", "<=", ">", ">=") * 2)[code]
    sides = (a.text, b.text) if code < 2 else (a.signed, b.signed) if code < 6 else (a.unsigned, b.unsigned)
    return result.from_integer(f" {relation} ".join(sides), a)


def _select(op: ir.OpView, result: Expr, condition: Expr, a: Expr, b: Expr) -> str:
    if condition.lanes == 1:
        return f"{condition} ? {a} : {b}"
    if result.dtype == "float16":  # A mask must be as wide as its operands, and a `real` may have either width.
        wide = (f"convert_float{result.suffix}({each})" for each in (a, b))
        return f"round_to_half{result.suffix}({condition.signed} ? {' : '.join(wide)})"
    return f"{result.from_integer(condition.signed, condition, result.signed_type)} ? {a} : {b}"


def _to_integer(result: Expr, text: str) -> str:
    """Truncates or extends an integer."""
    return result.convert(f"({text} & 1) != 0" if result.dtype == "bool" else text)


def _round_to_half(op: ir.OpView, result: Expr, a: Expr) -> str:
    return (
        f"round_to_half{result.suffix}({result.convert(a.text, f'float{result.suffix}')})"
        if result.dtype == "float16"
        else result.convert(a.text)
    )


def _lanes(result: Expr, parts: list[str]) -> str:
    vector = f"({result.type})({', '.join(parts)})"
    return f"-{vector}" if result.dtype == "bool" else vector


def _shuffle(op: ir.OpView, result: Expr, a: Expr, b: Expr) -> str:
    mask = get(op, "mask")
    if mask == tuple(range(a.lanes + b.lanes)):
        return f"({result.type})({a}, {b})"
    return f"({result.type})({', '.join(f'{a}.s{i:x}' if i < a.lanes else f'{b}.s{i - a.lanes:x}' for i in mask)})"


def _extract(op: ir.OpView, result: Expr, a: Expr) -> str:
    return f"{a}.s{get(op, 'static_position')[0]:x}{' & 1u' if result.dtype == 'bool' else ''}"


def _infix(symbol: str) -> Form:
    return lambda op, result, a, b: f"{a} {symbol} {b}"


def _signed(form: str) -> Form:
    return lambda op, result, *operands: result.convert(form.format(*(operand.signed for operand in operands)))


def _unsigned(form: str) -> Form:
    return lambda op, result, *operands: result.convert(form.format(*(operand.unsigned for operand in operands)))


def _call(function: str) -> Form:
    return lambda op, result, *operands: f"{function}({', '.join(map(str, operands))})"


def _multiply(op: ir.OpView, result: Expr, a: Expr, b: Expr) -> str:
    return f"(uint){a} * {b}" if result.type == "ushort" else f"{a} * {b}"  # C would promote to a signed int


_FUNCTIONS = "acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf exp exp2 expm1 floor log log1p round"
_FUNCTIONS += " rsqrt sin sinh sqrt tan tanh trunc"

FORMS: dict[str, Form] = {
    **{f"math.{name}": _call(name) for name in _FUNCTIONS.split()},
    "math.absf": _call("fabs"),
    "math.absi": _signed("abs({})"),
    "math.fma": lambda op, result, a, b, c: (
        f"{a} * {b} + {c}"
    ),  # contracted where the device can; fma() may be emulated
    "math.isinf": lambda op, result, a: result.from_integer(f"isinf({a})", a),
    "math.isnan": lambda op, result, a: result.from_integer(f"isnan({a})", a),
    "math.powf": _call("pow"),
    "math.roundeven": _call("rint"),
    "arith.addf": _infix("+"),
    "arith.addi": _infix("+"),
    "arith.andi": _infix("&"),
    "arith.bitcast": lambda op, result, a: f"as_{result.type}({a})",
    "arith.cmpf": _compare_floats,
    "arith.cmpi": _compare_integers,
    "arith.divf": _infix("/"),
    "arith.divsi": _signed("{} / {}"),
    "arith.divui": _unsigned("{} / {}"),
    "arith.extf": lambda op, result, a: result.convert(a.text),
    "arith.extsi": _signed("{}"),
    "arith.extui": _unsigned("{}"),
    "arith.fptosi": lambda op, result, a: result.convert(result.convert(a.text, result.signed_type)),
    "arith.fptoui": lambda op, result, a: result.convert(a.text),
    "arith.index_cast": lambda op, result, a: _to_integer(result, a.signed),
    "arith.index_castui": lambda op, result, a: _to_integer(result, a.unsigned),
    "arith.maximumf": lambda op, result, a, b: f"(({a} > {b}) | ({a} != {a})) ? {a} : {b}",
    "arith.maxnumf": _call("fmax"),
    "arith.maxsi": _signed("max({}, {})"),
    "arith.maxui": lambda op, result, a, b: f"{a.unsigned} > {b.unsigned} ? {a} : {b}",
    "arith.minimumf": lambda op, result, a, b: f"(({a} < {b}) | ({a} != {a})) ? {a} : {b}",
    "arith.minnumf": _call("fmin"),
    "arith.minsi": _signed("min({}, {})"),
    "arith.minui": lambda op, result, a, b: f"{a.unsigned} < {b.unsigned} ? {a} : {b}",
    "arith.mulf": _infix("*"),
    "arith.muli": _multiply,
    "arith.negf": lambda op, result, a: f"-{a}",
    "arith.ori": _infix("|"),
    "arith.remf": _call("fmod"),
    "arith.remsi": _signed("{} % {}"),
    "arith.remui": _unsigned("{} % {}"),
    "arith.select": _select,
    "arith.shli": _infix("<<"),
    "arith.shrsi": _signed("{} >> {}"),
    "arith.shrui": _unsigned("{} >> {}"),
    "arith.sitofp": _signed("{}"),
    "arith.subf": _infix("-"),
    "arith.subi": _infix("-"),
    "arith.truncf": _round_to_half,
    "arith.trunci": lambda op, result, a: _to_integer(result, a.text),
    "arith.uitofp": _unsigned("{}"),
    "arith.xori": _infix("^"),
    "gpu.block_id": lambda op, result: "(int)get_group_id(0)",
    "gpu.thread_id": lambda op, result: "(int)get_local_id(0)",
    "vector.broadcast": lambda op, result, a: _lanes(result, [a.text]),
    "vector.extract": _extract,
    "vector.from_elements": lambda op, result, *parts: _lanes(result, [part.text for part in parts]),
    "vector.shuffle": _shuffle,
}
