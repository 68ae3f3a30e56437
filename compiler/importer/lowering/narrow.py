"""Tensors of the types that no kernel has: bfloat16, and integers of 4 or 2 bits.

A wider type holds their values, and each node's result is rounded to what the narrow one can hold.
"""

from dataclasses import dataclass

import numpy as np

from texelc.compiler.importer.lowering import values
from texelc.compiler.importer.lowering.scalars import Scalar, is_nan, select
from texelc.compiler.importer.lowering.values import Value, dtype_of, pointwise
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects.types import is_float
from texelc.runtime.format.layouts import NARROW_TYPES

_HOLDERS = {name: "float32" if name == "bfloat16" else name[:-1] + "8" for name in NARROW_TYPES}
_LONG_INTEGERS = ("int32", "uint32", "int64", "uint64")


@dataclass(frozen=True, eq=False)
class Narrow(Tensor):
    """Its `dtype` is that of the holder, so lowerings take it like any tensor."""

    declared: str


def type_of(value: Value) -> str:
    """Returns the element type that a value has in the ONNX graph."""
    return value.declared if isinstance(value, Narrow) else dtype_of(value)


def holder_of(dtype: str) -> str:
    return _HOLDERS.get(dtype, dtype)


def held(value: Value) -> Value:
    """Returns a value in a type that kernels have, if it is a narrow constant."""
    return (
        value.astype(_HOLDERS[dtype_of(value)])
        if isinstance(value, np.ndarray) and dtype_of(value) in _HOLDERS
        else value
    )


def limits(dtype: str) -> tuple[int, int]:
    """Returns the least and the greatest value of an integer type."""
    bits = int(dtype.removeprefix("u").removeprefix("int"))
    low = 0 if dtype.startswith("u") else -(1 << bits - 1)
    return low, low + (1 << bits) - 1


def rounded(x: Scalar, dtype: str) -> Scalar:
    """A float rounds to the nearest, ties to even, and an integer wraps around."""
    if dtype not in _HOLDERS:
        return x.cast(dtype)
    if dtype == "bfloat16":
        bits = x.cast("float32").reinterpret("uint32")
        nudged = select(is_nan(x), bits | 0x400000, bits + 0x7FFF + (bits >> 16 & 1))
        return (nudged & 0xFFFF0000).reinterpret("float32")
    low, high = limits(dtype)
    return ((x.cast("int32") - low) & (high - low)) + low


def _odd_float32(x: Scalar) -> Scalar:
    """Returns a float32 from which a 16-bit float rounds as it would from `x` itself.

    The nearest float32 may be a tie where `x` is none. So what is dropped sets the last bit kept ("rounding to odd").
    """
    nearest = x.cast("float32")
    if is_float(x.dtype):
        back = nearest.cast(x.dtype)
        towards_zero = nearest.reinterpret("uint32") - (abs(back) > abs(x)).cast("uint32")
        return (towards_zero | back.ne(x).cast("uint32")).reinterpret("float32")
    for length in range(24, np.dtype(x.dtype).itemsize * 8, 14):
        unit = 1 << length - 10
        rest = x & (unit - 1)
        x = select((abs(nearest) >= 2.0**length) & rest.ne(0), (x - rest) | unit, x)
    return x.cast("float32")


def _before_rounding(value: Value, dtype: str) -> Value:
    """Returns a value in a type from which a kernel rounds it to a 16-bit float once, and at once.

    A kernel holds float16 in float32, so it would not round an integer, and would round a double twice.
    """
    source = dtype_of(value)
    if source == "float64" or (dtype == "bfloat16" and source in _LONG_INTEGERS):
        return pointwise(_odd_float32, value, dtype="float32")
    return values.cast(value, "float32") if source in (*_LONG_INTEGERS, "int16", "uint16") else value


def _marked(value: Value, dtype: str) -> Value:
    return Narrow(value.value, value.shape, value.dtype, dtype) if isinstance(value, Tensor) else value.astype(dtype)


def converted(value: Value, dtype: str) -> Value:
    """Casts a value to any type, narrow or not."""
    if type_of(value) == dtype:
        return value
    if dtype in ("float16", "bfloat16"):
        value = _before_rounding(value, dtype)
    if dtype not in _HOLDERS:
        result = values.cast(value, dtype)
        return Tensor(result.value, result.shape, dtype) if isinstance(result, Narrow) else result
    wide = value if isinstance(value, Tensor) or dtype_of(value)[-2:] in ("32", "64") else values.cast(value, "float32")
    return _marked(pointwise(lambda x: rounded(x, dtype), wide, dtype=_HOLDERS[dtype]), dtype)


def from_port(stored: Tensor, dtype: str) -> Value:
    """Returns the values of an input, from the integers that hold their bits."""
    if dtype == "bfloat16":
        return _marked(
            pointwise(lambda x: (x.cast("uint32") << 16).reinterpret("float32"), stored, dtype="float32"), dtype
        )
    return converted(stored, dtype)


def to_port(value: Value) -> Value:
    """Returns integers that hold the bits of a narrow value, as numpy does."""
    dtype = type_of(value)
    if dtype not in _HOLDERS:
        return value
    if dtype == "bfloat16":
        return pointwise(lambda x: x.reinterpret("uint32") >> 16, held(value), dtype=NARROW_TYPES[dtype])
    low, high = limits(dtype)
    return pointwise(lambda x: x & (high - low), held(value), dtype=NARROW_TYPES[dtype])
