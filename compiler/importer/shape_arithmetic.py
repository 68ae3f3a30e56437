"""Folds the arithmetic that a graph does on shapes, where some sizes are known only at run time.

    Concat(Gather(Shape(x), 0) * 2, [-1])    ->    [2*batch, -1]

An integer element is a size. A float is a `_Ratio` while float32 would hold it exactly, and a truth value that the
bounds leave open is a `_Test`. What cannot be folded is computed on the device, like any other data.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from ml_dtypes import iinfo

from texelc.compiler.importer.lowering import flow
from texelc.compiler.importer.lowering.known import Known, array_of, whole_numbers
from texelc.compiler.importer.lowering.values import dtype_of
from texelc.compiler.importer.reading.limits import MAX_PINNED
from texelc.dialects.types import is_float
from texelc.runtime.sizes.dim import Size, divides, holds, is_open, larger, lower, smaller, upper

Lower = Callable[[list[Any]], Sequence[Any]]
"""Lowers the node with these operands in place of its own."""

_MOVES = frozenset(("Concat", "Expand", "Flatten", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Tile"))
_MOVES |= {"Transpose", "Unsqueeze"}
_EXACT_IN_FLOAT32 = 1 << 23


class _Inexact(Exception):
    """No formula gives what the op would compute."""


def _holds(fact: Size) -> bool:
    """What depends on data may go either way in the next run, so the device is left to compute it."""
    if lower(fact) < 0 <= upper(fact) and flow.current().is_computed(fact):
        raise _Inexact
    return holds(fact)


@dataclass(frozen=True)
class _Ratio:
    top: Size
    bottom: int = 1

    @property
    def whole(self) -> Size | None:
        """This is the number as an integer, if it always is one."""
        return self.top // self.bottom if divides(self.bottom, self.top) else None

    def exact(self) -> "_Ratio":
        """A quotient by another number than a power of two is rounded, so only its floor and ceiling are known."""
        if self.bottom.bit_count() != 1:
            raise _Inexact
        return self

    def __post_init__(self) -> None:
        if max(upper(self.top), -lower(self.top), self.bottom) >= _EXACT_IN_FLOAT32:
            raise _Inexact

    def __add__(self, other: "_Ratio") -> "_Ratio":
        return _Ratio(self.exact().top * other.bottom + other.exact().top * self.bottom, self.bottom * other.bottom)

    def __neg__(self) -> "_Ratio":
        return _Ratio(-self.top, self.bottom)

    def __mul__(self, other: "_Ratio") -> "_Ratio":
        return _Ratio(self.exact().top * other.exact().top, self.bottom * other.bottom)

    def over(self, other: "_Ratio") -> "_Ratio":
        top, bottom = self.exact().top * other.bottom, other.exact().top * self.bottom
        if lower(bottom) > 0 and divides(bottom, top):
            return _Ratio(top // bottom)
        if is_open(bottom) or bottom <= 0:
            raise _Inexact
        return _Ratio(top, bottom)


@dataclass(frozen=True)
class _Test:
    """Whether all of `facts` are at least 0, or the opposite. The importer's judge decides once that is needed."""

    facts: tuple[Size, ...]
    expected: bool = True

    def __bool__(self) -> bool:
        return all(map(_holds, self.facts)) == self.expected

    @property
    def is_open(self) -> bool:
        return all(upper(fact) >= 0 for fact in self.facts) and any(lower(fact) < 0 for fact in self.facts)


def _excess(lhs: Any, rhs: Any) -> Size:
    """Returns a whole number with the sign of `lhs - rhs`."""
    return (lhs + -rhs).top if isinstance(lhs, _Ratio) else lhs - rhs


def _truncated(top: Size, bottom: Size) -> Size:
    if not _holds(bottom - 1):
        raise _Inexact
    return top // bottom if _holds(top) else -(-top // bottom)


def _remainder(lhs: Any, rhs: Any) -> Size:
    if isinstance(lhs, _Ratio) or not _holds(lhs):
        raise _Inexact
    return lhs - _truncated(lhs, rhs) * rhs


def _extreme(pick: Callable[[Size, Size], Size]) -> Callable[..., Any]:
    def of_two(lhs: Any, rhs: Any) -> Any:
        if isinstance(lhs, _Ratio):
            bottom = lhs.exact().bottom * rhs.exact().bottom
            return _Ratio(pick(lhs.top * rhs.bottom, rhs.top * lhs.bottom), bottom)
        return pick(lhs, rhs)

    return lambda *items: functools.reduce(of_two, items)


def _equal(lhs: Any, rhs: Any) -> Any:
    if isinstance(lhs, _Test | bool) or isinstance(rhs, _Test | bool):
        return bool(lhs) == bool(rhs)
    return _Test((_excess(lhs, rhs), _excess(rhs, lhs)))


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Abs": lambda x: _extreme(larger)(x, -x),
    "Add": operator.add,
    "Ceil": lambda x: _Ratio(-(-x.top // x.bottom)),
    "Div": lambda x, y: x.over(y) if isinstance(x, _Ratio) else _truncated(x, y),
    "Equal": _equal,
    "Floor": lambda x: _Ratio(x.top // x.bottom),
    "Greater": lambda x, y: _Test((_excess(x, y) - 1,)),
    "GreaterOrEqual": lambda x, y: _Test((_excess(x, y),)),
    "Less": lambda x, y: _Test((_excess(y, x) - 1,)),
    "LessOrEqual": lambda x, y: _Test((_excess(y, x),)),
    "Max": _extreme(larger),
    "Min": _extreme(smaller),
    "Mod": _remainder,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": lambda x: _Test(x.facts, not x.expected) if isinstance(x, _Test) else not x,
    "Sub": lambda x, y: x + -y,
    "Where": lambda condition, x, y: x if condition else y,
}
_ELEMENTWISE |= {"And": lambda x, y: bool(x and y), "Or": lambda x, y: bool(x or y)}
_REDUCTIONS: dict[str, Callable[..., Any]] = {"ReduceProd": operator.mul, "ReduceSum": operator.add}
_REDUCTIONS |= {"ReduceMax": _extreme(larger), "ReduceMin": _extreme(smaller)}


def _cast(item: Any, dtype: str) -> Any:
    if dtype == "bool":
        return item if isinstance(item, _Test | bool) else _Test(_equal(item, item * _zero(item)).facts, False)
    if isinstance(item, _Test):
        raise _Inexact
    if is_float(dtype):
        return item if isinstance(item, _Ratio) else _Ratio(item + 0)
    return _truncated(item.top, item.bottom) if isinstance(item, _Ratio) else item + 0


def _zero(like: Any) -> Any:
    return _Ratio(0) if isinstance(like, _Ratio) else 0


def _items(operand: Known | np.ndarray) -> np.ndarray:
    if isinstance(operand, Known):
        return operand.items
    if not is_float(dtype_of(operand)):
        return operand.astype(object)
    if not np.isfinite(operand).all():
        raise _Inexact
    return _each(lambda number: _Ratio(*number.as_integer_ratio()), operand.astype(object))


def _each(function: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    return array_of(np.frompyfunc(function, len(arrays), 1)(*arrays))


def _moved(op_type: str, operands: list[Any], lower: Lower) -> list[tuple[np.ndarray, str]]:
    """Has the op's own lowering move the numbers of the elements about."""
    count = len(operands) if op_type == "Concat" else 1
    if any(isinstance(each, Known) for each in operands[count:]):
        raise _Inexact
    pool: list[Any] = []
    numbered = []
    for operand in operands[:count]:
        numbered.append(np.arange(len(pool), len(pool) + math.prod(operand.shape)).reshape(operand.shape))
        pool += _items(operand).flat
    results = lower([*numbered, *operands[count:]])
    if not all(isinstance(result, np.ndarray) and result.size <= MAX_PINNED for result in results):
        raise _Inexact
    return [(_each(pool.__getitem__, result), dtype_of(operands[0])) for result in results]


def _folded(op_type: str, operands: list[Any], lower: Lower) -> list[tuple[np.ndarray, str]]:
    """Returns the elements and the type of each result."""
    if op_type in ("ReduceMax", "ReduceMin") and dtype_of(operands[0]) == "bool":
        raise _Inexact
    if op_type in _MOVES:
        return _moved(op_type, operands, lower)
    (like,) = lower([np.ones(each.shape, each.dtype) if isinstance(each, Known) else each for each in operands])
    dtype = dtype_of(like)
    if op_type in ("Cast", "CastLike"):
        items = _each(functools.partial(_cast, dtype=dtype), _items(operands[0]))
    elif op_type in _REDUCTIONS and like.size == 1 and not any(isinstance(each, Known) for each in operands[1:]):
        items = array_of(functools.reduce(_REDUCTIONS[op_type], _items(operands[0]).flat)).reshape(like.shape)
    elif op_type in _ELEMENTWISE and like.size <= MAX_PINNED:
        items = _each(_ELEMENTWISE[op_type], *map(_items, operands))
    else:
        raise _Inexact
    return [(items, dtype)]


def _constant(item: Any) -> Any:
    """Returns the number that an element is at every size, or None."""
    if isinstance(item, _Ratio):
        return None if is_open(item.top) else item.top / item.bottom
    if isinstance(item, _Test):
        return None if item.is_open else all(lower(fact) >= 0 for fact in item.facts) == item.expected
    return None if is_open(item) else item


def _fits(items: np.ndarray, dtype: str) -> bool:
    """Returns whether a type holds each element without wrapping or rounding."""
    if "int" not in dtype:
        return dtype in ("bool", "float32", "float64")
    return all(iinfo(dtype).min <= lower(item) and upper(item) <= iinfo(dtype).max for item in items.flat)


def fold(op_type: str, operands: list[Any], lower: Lower) -> Sequence[Any]:
    """Lowers a node of the standard domain, and keeps formulas for its results where it can."""
    given = [each for each in operands if each is not None]
    is_small = all(
        isinstance(each, Known) or (isinstance(each, np.ndarray) and each.size <= MAX_PINNED) for each in given
    )
    is_arithmetic = op_type in (*_MOVES, *_ELEMENTWISE, *_REDUCTIONS, "Cast", "CastLike")
    if not is_arithmetic or not is_small or not any(isinstance(each, Known) for each in given):
        return lower(operands)
    try:
        folded = _folded(op_type, operands, lower)
    except _Inexact:
        return lower(operands)
    results: list[Any] = []
    on_device = functools.cache(lambda: lower(operands))
    for number, (items, dtype) in enumerate(folded):
        constants = [_constant(item) for item in items.flat]
        if not _fits(items, dtype):
            results.append(on_device()[number])
        elif not any(each is None for each in constants):
            results.append(np.array(constants, dtype).reshape(items.shape))
        elif "int" in dtype:
            results.append(whole_numbers(items, dtype))
        else:
            results.append(Known(on_device()[number].value, items.shape, dtype, items))
    return results
