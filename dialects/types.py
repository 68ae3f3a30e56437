"""Element types by name.

A dtype is a numpy name, or "index". Integers in the IR are signless, as `arith` wants: the sign lives in the ops
(`divsi`, `divui`), and on the model's inputs and outputs as an attribute. Read back, an integer is called signed.
"""

import functools
from collections.abc import Sequence

from texelc.dialects.attributes import from_attribute, to_attribute
from texelc.dialects.bindings import ir
from texelc.dialects.typical import is_estimating, typical
from texelc.runtime.sizes.dim import is_open, upper

_SPELLING = {"bool": "i1", "index": "index"}
_SPELLING |= {f"float{bits}": f"f{bits}" for bits in (16, 32, 64)}
_SPELLING |= {f"{sign}int{bits}": f"i{bits}" for sign in ("u", "") for bits in (4, 8, 16, 32, 64)}
_NAME = {spelling: name for name, spelling in _SPELLING.items()}

DTYPES = frozenset(_SPELLING) - {"index", "int4", "uint4"}
"""The ops of a model can compute on these. Four bits are for the codes of weights."""
Shape = tuple[int, ...]

HALF_OVERFLOW = 65520.0
"""This is the least number that rounds to infinity in half."""


def is_float(dtype: str) -> bool:
    return dtype[0] == "f"


def is_unsigned(dtype: str) -> bool:
    return dtype[0] in "ub"


def bits(dtype: str) -> int:
    return 32 if dtype == "index" else int(_SPELLING[dtype][1:])


def itemsize(dtype: str) -> int:
    return max(1, bits(dtype) // 8)


@functools.cache
def value_type(dtype: str, lanes: int = 1) -> ir.Type:
    element = ir.Type.parse(_SPELLING[dtype])
    return element if lanes == 1 else ir.VectorType.get([lanes], element)


def tensor_type(shape: Sequence[int], dtype: str) -> ir.Type:
    extents = to_attribute(list(shape)) if is_open(*shape) else None
    return ir.RankedTensorType.get(list(map(upper, shape)), value_type(dtype), extents)


def _extents(type_: ir.Type) -> Shape | None:
    """Returns the extents that a type lists beside its capacity, if it does."""
    if isinstance(type_, ir.RankedTensorType):
        return None if type_.encoding is None else from_attribute(type_.encoding)
    fields = getattr(type_.memory_space, "fields", None) if isinstance(type_, ir.MemRefType) else None
    return None if fields is None else from_attribute(fields).get("extents")


@functools.cache
def _describe(type_: ir.Type) -> tuple[Shape, str]:
    if isinstance(type_, ir.ShapedType):
        return _extents(type_) or tuple(type_.shape), _NAME[str(type_.element_type)]
    return (), _NAME[str(type_)]


def describe(type_: ir.Type) -> tuple[Shape, str]:
    """Returns the shape and dtype of a scalar, vector, tensor or memref type. An extent may be a `Dim`."""
    found = _describe(type_)
    return (tuple(map(typical, found[0])), found[1]) if is_estimating() else found


def shape_of(value: ir.Value) -> Shape:
    return describe(value.type)[0]


def dtype_of(value: ir.Value) -> str:
    return describe(value.type)[1]
