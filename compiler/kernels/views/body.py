"""Replays the scalar body of a `linalg.generic` inside a kernel, on vectors.

Arithmetic on positions stays symbolic, so that a gather at affine coordinates is as fast as any other load.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from texelc.compiler.builder.control import clamp, fold, holds, unproven
from texelc.compiler.builder.index import Bounds, Coords, Index, as_index, variable
from texelc.compiler.builder.values import Choice, Val, apply, as_val, by_cases, create, join, maximum, minimum, select
from texelc.compiler.builder.widths import fits_32_bits
from texelc.compiler.ir import ops
from texelc.compiler.ir.module import body_of
from texelc.compiler.kernels.views.status import Status
from texelc.compiler.kernels.views.view import View, working_dtype
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.ocl import EXACT
from texelc.dialects.types import dtype_of
from texelc.runtime.sizes.dim import lower, upper


@dataclass(frozen=True)
class _ByLane:
    """A clamped position, for each lane apart. Lanes that agree, as in an enlarged picture, then share their load."""

    positions: Sequence[Index]

    @property
    def lanes(self) -> int:
        return len(self.positions)

    def at_lane(self, lane: int) -> Index:
        return self.positions[lane]


Term = Val | Index | _ByLane | float
"""A number stays a number until an op needs it as a value."""

_LARGEST_INDEX = (1 << 31) - 1
_DIVISIONS = ("arith.divsi", "arith.remsi", "arith.divui", "arith.remui")


def _symbolic(name: str, lhs: Term, rhs: Term) -> Index | None:
    if not isinstance(lhs, Index) or not isinstance(rhs, Index):
        return None
    if name in ("arith.addi", "arith.subi"):
        return lhs + rhs if name == "arith.addi" else lhs - rhs
    if not lhs.terms and name in ("arith.muli", "arith.maxsi", "arith.minsi"):
        lhs, rhs = rhs, lhs
    if rhs.terms:
        return None
    number = rhs.constant
    if name == "arith.muli":
        return lhs * number if lower(number) >= 0 or upper(number) <= 0 else None
    if name in _DIVISIONS and lower(number) > 0 and (name.endswith("ui") or lhs.low >= 0):
        return lhs // number if "div" in name else lhs % number
    if name == "arith.maxsi" and lhs.lanes == 1:
        return clamp(lhs, number, lhs.most if lower(lhs.most - number) >= 0 else max(upper(number), lhs.high))
    if name == "arith.minsi" and lhs.lanes == 1:
        return clamp(lhs, min(lower(number), lhs.low), number)
    return None


def _clamped_by_lane(name: str, lhs: Term, rhs: Term) -> _ByLane | None:
    """Takes a maximum or a minimum of a position whose lanes are no even steps apart."""
    is_uneven = isinstance(lhs, _ByLane) or (isinstance(lhs, Index) and lhs.lane_step is None)
    if name not in ("arith.maxsi", "arith.minsi") or not is_uneven:
        return None
    positions = [_symbolic(name, lhs.at_lane(each), rhs) for each in range(lhs.lanes)]  # type: ignore[union-attr]
    fits = all(each is not None and fits_32_bits(each.least, each.most) for each in positions)
    return _ByLane(positions) if fits else None  # type: ignore[arg-type]


def _may_wrap(*factors: Term) -> bool:
    """Tells whether a product of positions may leave too little of 32 bits for what is added to it."""
    bounds = [max(-each.low, each.high) for each in factors if isinstance(each, Index)]
    return len(bounds) == len(factors) and math.prod(bounds) > _LARGEST_INDEX // 2


def _divide(name: str, dividend: Val, divisor: Val) -> Val:
    """Integer division that cannot trap, whatever the operands."""
    flips = divisor.eq(-1)
    result = apply(name, dividend, select(divisor.eq(0) | flips if name.endswith("si") else divisor.eq(0), 1, divisor))
    return select(flips, -dividend, result) if name == "arith.divsi" else result


def _gather(source: View, positions: Sequence[Term]) -> Val:
    """A position that comes from data is clamped to the tensor."""
    computed = [position for position in positions if isinstance(position, Val | _ByLane)]
    if any(position.lanes > 1 for position in computed):
        lanes = max(position.lanes for position in computed)

        def at_lane(position: Term, lane: int) -> Term:
            if isinstance(position, Val):
                return position[lane]
            return (position if isinstance(position, _ByLane) else as_index(position)).at_lane(lane)  # type: ignore[arg-type]

        return join([_gather(source, [at_lane(position, lane) for position in positions]) for lane in range(lanes)])
    coords = [
        variable(minimum(maximum(position, 0), size - 1), 0, size - 1) if isinstance(position, Val) else position
        for position, size in zip(positions, source.shape, strict=True)
    ]
    return source.load(coords)  # type: ignore[arg-type]


class Body:
    def __init__(self, op: ir.OpView, views: Callable[[ir.Value], View]) -> None:
        self._block, self._views = body_of(op), views

    def evaluate(self, loops: Coords, elements: Sequence[Val], inside: Callable[[], Bounds]) -> Val:
        """Returns the body's result. `inside` gives the bounds beyond which that is padding, and no check can fail."""
        self._inside = inside

        def of(*given: Val) -> Val:
            return self._run(self._block, loops, dict(zip(self._block.arguments, given, strict=False)))[0]

        is_choice = len(elements) == 1 and isinstance(elements[0], Choice)
        if is_choice and all(ops.name_of(op).startswith("arith.") for op in list(self._block.operations)[:-1]):
            return by_cases(of, elements[0])
        return of(*elements)

    def _run(self, block: ir.Block, loops: Coords, known: dict[ir.Value, Term]) -> list[Val]:
        def term(value: ir.Value) -> Term:
            if value in known:
                return known[value]
            number: Any = ops.scalar_constant(value)
            return as_index(int(number)) if dtype_of(value) == "index" else number

        def val(value: ir.Value) -> Val:
            if isinstance(own := term(value), _ByLane):
                return join([as_val(each) for each in own.positions])
            return as_val(own, working_dtype(dtype_of(value)))

        *body, terminator = block.operations
        for op in body:
            name, operands = ops.name_of(op), list(op.operands)
            if name == "linalg.index":
                known[op.result] = loops[get(op, "dim")]
            elif name == "size.value":
                known[op.result] = as_index(get(op, "value"))
            elif name == "tensor.extract":
                known[op.result] = _gather(self._views(operands[0]), [term(value) for value in operands[1:]])
            elif name == "nn.check":
                fails, bounds = ~val(operands[1]), unproven(self._inside())
                Status.current().note_check(op, val(operands[0]), fails & holds(bounds) if bounds else fails)
                known[op.result] = term(operands[0])
            elif name == "scf.for":
                results = self._loop(op, term(operands[1]), [val(value) for value in operands[3:]], loops, known)
                known.update(zip(op.results, results, strict=True))
            elif name != "arith.constant":
                known[op.result] = _compute(op, [term(value) for value in operands], lambda: list(map(val, operands)))
        return [val(value) for value in terminator.operands]

    def _loop(
        self, op: ir.OpView, count: Term, initial: list[Val], loops: Coords, known: dict[ir.Value, Term]
    ) -> list[Val]:
        """A loop from 0 in steps of 1. Dispatches with loops run on scalars."""
        block = body_of(op)

        def turn(counter: Index, carried: list[Val]) -> list[Val]:
            results = self._run(block, loops, known | dict(zip(block.arguments, [counter, *carried], strict=True)))
            return [new.cast(old.dtype) for new, old in zip(results, carried, strict=True)]

        return fold(count if isinstance(count, Index) else variable(count, 0, _LARGEST_INDEX), initial, turn)


def _compute(op: ir.OpView, terms: list[Term], values: Callable[[], list[Val]]) -> Term:
    name, last = ops.name_of(op), terms[-1]
    index = (_symbolic(name, *terms) or _clamped_by_lane(name, *terms)) if len(terms) == 2 else None
    if index is not None:
        return index
    operands, dtype = values(), dtype_of(op.result)
    if dtype_of(op.operands[-1]) == "index":
        if name in ("arith.index_cast", "arith.index_castui") and dtype != "bool":
            return operands[0].cast(dtype)
        if any(each.dtype == "int64" for each in operands) or (name == "arith.muli" and _may_wrap(*terms)):
            operands = [each.cast("int64") if each.dtype == "index" else each for each in operands]
            dtype = "int64" if dtype == "index" else dtype
    if name in ("arith.maximumf", "arith.minimumf") and isinstance(last, float) and not math.isnan(last):
        value, limit = operands
        return select(value < limit if name == "arith.maximumf" else value > limit, limit, value)
    if name == "arith.select" and all(isinstance(each, float) for each in terms[1:]):
        return Choice(*operands)
    if name in _DIVISIONS and not (isinstance(last, int) and last > 0):
        return _divide(name, *operands)
    if name in ("arith.extf", "arith.truncf"):
        return operands[0].cast(dtype).cast(working_dtype(dtype))
    lanes = max(operand.lanes for operand in operands)
    if name.startswith("ocl."):  # PTX has no vector forms.
        return join([apply(name, *(each.spread(lanes)[one] for each in operands)) for one in range(lanes)])
    attributes = {key: op.attributes[key] for key in ("predicate", "definition", EXACT) if key in op.attributes}
    return create(name, working_dtype(dtype), lanes, [operand.spread(lanes) for operand in operands], **attributes)
