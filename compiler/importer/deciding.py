"""Turns tensors that only the device knows into sizes, where a node needs them to decide a shape or a branch."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from texelc.compiler.importer.lowering import flow, values
from texelc.compiler.importer.lowering.known import Known, array_of, is_computed, whole_numbers
from texelc.compiler.importer.lowering.values import Value, dtype_of
from texelc.compiler.importer.reading import limits
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects.types import bits, is_float
from texelc.runtime.common.errors import UnsupportedError
from texelc.runtime.format.request import NeedsValue
from texelc.runtime.sizes.dim import Dim, NotGeneral, Size, is_open, symbols_in, text_of

_SHAPE_ARITHMETIC = frozenset(
    """Abs Add And Cast CastLike Ceil Clip Concat Div Equal Expand Flatten Floor Gather Greater GreaterOrEqual
    Less LessOrEqual Max Min Mod Mul Neg Not Or Pad Pow Reciprocal ReduceProd Relu Reshape Round Slice Split
    Sqrt Squeeze Sub Tile Transpose Unsqueeze Where Xor""".split()  # noqa: SIM905
)
"""An input may decide a shape through these ops. Any other makes computed data of it."""
_KEEPING_ORDER = frozenset(("Cast", "Concat", "Flatten", "Reshape", "Squeeze", "Unsqueeze"))


def is_small(value: object) -> bool:
    return isinstance(value, Value) and not is_open(*value.shape) and values.size_of(value) <= limits.MAX_PINNED


class Decider:
    """It follows small tensors through the graph, to know where their elements come from."""

    def __init__(self) -> None:
        self.origins: dict[Tensor, frozenset[str]] = {}
        """For a tensor that would fold if some inputs' values were known, those inputs."""
        self._pieces: dict[Tensor, Sequence[Value]] = {}
        """For some tensors of integers, the values whose elements they list in order."""

    def follow(self, op_type: str, operands: Sequence[Any], results: Sequence[Any]) -> None:
        """Takes note of a node of the standard domain."""
        if op_type not in _SHAPE_ARITHMETIC:
            return
        small = [each for each in results if isinstance(each, Tensor) and is_small(each)]
        if 0 < len(origin := self._origin_of(operands[:1] if op_type == "CastLike" else operands)) <= limits.MAX_PINNED:
            self.origins |= dict.fromkeys(small, origin)
        pieces = operands if op_type == "Concat" else operands[:1]
        if op_type in _KEEPING_ORDER and small and small[0] is not operands[0]:
            is_flat = op_type != "Concat" or len(small[0].shape) == 1
            if is_flat and all("int" in dtype_of(each) and is_small(each) for each in (*pieces, *small)):
                self._pieces[small[0]] = pieces

    def _origin_of(self, operands: Sequence[Any]) -> frozenset[str]:
        origins = [self.origins.get(operand, frozenset()) for operand in operands if is_computed(operand)]
        return frozenset().union(*origins) if all(origins) else frozenset()

    def check_inputs(self, operands: Sequence[Any]) -> None:
        """Raises NeedsValue if the values of some inputs would decide these operands."""
        if names := self._origin_of(operands):
            raise NeedsValue(tuple(sorted(names)))

    def decided(self, operand: Tensor) -> Known | np.ndarray:
        """Returns an operand with a formula for each integer. Any other element is pinned to what a run computed."""
        if is_open(*operand.shape):
            raise NotGeneral(f"it needs a fixed count of numbers, and gets {list(operand.shape)}")
        if not is_small(operand):
            raise UnsupportedError(f"a shape or a branch depends on more than {limits.MAX_PINNED} computed numbers")
        if "int" in operand.dtype:
            return whole_numbers(array_of(self._sizes(operand)).reshape(operand.shape), operand.dtype)
        return flow.current().once(("pinned", operand), lambda: _pinned(operand))

    def _sizes(self, value: Value) -> list[Size]:
        if not is_computed(value):
            return (value.items if isinstance(value, Known) else np.asarray(value)).reshape(-1).tolist()
        if value in self._pieces:
            return [size for piece in self._pieces[value] for size in self._sizes(piece)]
        return flow.current().once(("read", value), lambda: flow.current().read(_flat(value, "int64")))

    def truth(self, operand: Value, by_value: bool = True) -> Size:
        """Returns a size that is 1 where one truth value holds, and else 0.

        If some small inputs decide it, the plan is for their values, unless `by_value` is off.
        """
        self.check_inputs([operand] if by_value else [])
        builder = flow.current()
        if isinstance(operand, np.ndarray):
            return int(bool(operand.item()))
        if isinstance(operand, Known) and not builder.is_computed(*getattr(operand.items.item(), "facts", ())):
            return int(bool(operand.items.item()))
        return builder.once(("truth", operand), lambda: builder.read(_flat(operand, "int32"), most=1))[0]


def _flat(value: Value, dtype: str) -> Tensor:
    return values.tensor(values.reshape(values.cast(value, dtype), [math.prod(value.shape)]))


def _pinned(operand: Tensor) -> np.ndarray:
    if not is_float(operand.dtype):
        return np.array(flow.current().read(_flat(operand, "int32"), pin=True), operand.dtype).reshape(operand.shape)
    wide = values.widened(operand)
    whole = f"int{bits(dtype_of(wide))}"
    patterns = flow.current().read(
        _flat(values.pointwise(lambda x: x.reinterpret(whole), wide, dtype=whole), whole), pin=True
    )
    return np.array(patterns, whole).view(dtype_of(wide)).astype(operand.dtype).reshape(operand.shape)


def reconciled(operands: Sequence[Any], differences: Sequence[tuple[Dim, Size]]) -> list[Any] | None:
    """Returns the operands with one computed size in place of another, if a node may have failed because those differ.

    Two counts of one mask get two symbols, and only a run can tell that they are equal. So the run is made to check.
    """
    builder = flow.current()

    def age(size: Size) -> str:
        return max((each.name for each in symbols_in([size]) if each.name in builder.sources), default="")

    latest_first = differences[::-1]
    for pair in sorted(latest_first, key=lambda pair: not is_open(pair[1]) and pair[1] <= 1):
        if builder.is_computed(*pair) and is_open(gap := pair[0] - pair[1]) and gap.low <= 0 <= gap.high:
            for old, new in (ordered := sorted(pair, key=age, reverse=True)), ordered[::-1]:
                changed = [_with_size(each, old, new) if isinstance(each, Tensor) else each for each in operands]
                if is_open(old) and any(a is not b for a, b in zip(changed, operands, strict=True)):
                    builder.require_equal(old, new)
                    return changed
    return None


def _with_size(operand: Tensor, old: Size, new: Size) -> Value:
    def swapped(sizes: Sequence[Any]) -> list[Any]:
        return [new if is_open(size) and text_of(size) == text_of(old) else size for size in sizes]

    def has_old(sizes: Sequence[Any]) -> bool:
        return any(a is not b for a, b in zip(swapped(sizes), sizes, strict=True))

    if isinstance(operand, Known) and "int" in operand.dtype and has_old(items := list(operand.items.flat)):
        return whole_numbers(array_of(swapped(items)).reshape(operand.shape), operand.dtype)
    if has_old(operand.shape):
        return values.indexed(swapped(operand.shape), operand.dtype, lambda at, read: read(*at), operand)
    return operand
