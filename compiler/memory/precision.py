"""Finds the float tensors that cannot bear rounding to half precision, from where they come and how they are used.

Half has 11 bits. That is plenty for an activation, whose errors a product averages away. It is not for an angle of
3,000 radians, for a position, or for a value that is compared with another.
"""

import math
from collections.abc import Iterable, Iterator

from texelc.compiler.ir import ops
from texelc.compiler.ir.dataflow import Dataflow
from texelc.compiler.ir.module import body_of
from texelc.compiler.ir.quantized import number_in
from texelc.compiler.ir.rewriting import operands_of, same
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects import mem, nn
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.types import bits, dtype_of, is_float
from texelc.runtime.sizes.dim import upper

HALF_MAX = 65504.0
FEW_TERMS = 8
"""A product of no more terms, such as positions times frequencies, passes its operands' errors on undiminished."""

_PERIODIC = ("math.sin", "math.cos", "math.tan", "arith.remf")
_STEPWISE = ("math.floor", "math.ceil", "math.roundeven", "arith.fptosi", "arith.fptoui", "arith.bitcast")
DELICATE = {
    **dict.fromkeys(_PERIODIC, "it feeds a periodic function"),
    **dict.fromkeys(_STEPWISE, "it feeds an index, an order or a rounding to whole numbers"),
    "arith.cmpf": "it feeds a comparison",
}
"""The least change in an operand of these may change the result by much."""
_POSITIONS = "it derives from integers"
_SQUARES = "it holds squares"
_SMALL = "it feeds a logarithm or a divisor, and may be too small for fp16"
_BITS = "its bits are those of another type, such as bfloat16"


def bound_of(constant: ir.Value) -> float:
    """Returns a magnitude that no finite element of a constant exceeds."""
    op = constant.owner
    if isinstance(op, nn.WeightOp):
        return get(op, "bound")
    if (number := number_in(Tensor.of(constant))) is not None:
        return abs(number) if math.isfinite(number) else 0
    if not op.operands:  # It is a size that is known only at run time.
        return math.inf
    if get(op, "kind") == "div" and (divisor := number_in(Tensor.of(op.operands[1]))):
        return bound_of(op.operands[0]) / abs(divisor)
    if get(op, "kind") == "phases":
        return bound_of(op.operands[0]) * math.prod(get(op, "axes"))
    bounds = [bound_of(operand) for operand in op.operands]
    return {"mul": math.prod, "add": sum}.get(get(op, "kind"), max)(bounds)  # type: ignore[operator]


def averages(op: ir.OpView) -> bool:
    """Tells whether an op mixes so many elements that the rounding of each matters no more than in any layer."""
    traits = ops.traits_of(op)
    if traits.terms is not None:
        return upper(traits.terms(op)) > FEW_TERMS
    return traits.rescales and traits.channel_axis is not None


def feeders(op: ir.OpView, roots: Iterable[ir.Value]) -> tuple[list[ir.OpView], list[ir.Value]]:
    """Returns the ops in the body of `op` from which some of its values come, and the tensors that they read."""
    operands = dict(zip(body_of(op).arguments, op.operands, strict=True))
    scalars: list[ir.OpView] = []
    tensors: list[ir.Value] = []
    waiting, seen = list(roots), set()
    while waiting:
        if (value := waiting.pop()) in seen:
            continue
        seen.add(value)
        if value in operands:
            tensors.append(operands[value])
        elif ops.producer(value, "tensor.extract") is not None:
            tensors.append(value.owner.operands[0])
        elif ops.producer(value, "scf.for") is not None:
            tensors += ops.tensor_inputs(op)
            scalars += (each for each in ops.nested(op) if len(each.results) == 1)
        elif not isinstance(value.owner, ir.Block):
            scalars.append(value.owner)
            waiting += value.owner.operands
    return scalars, tensors


def _delicate_inputs(op: ir.OpView) -> Iterator[tuple[ir.Value, str]]:
    """Yields each tensor in which the least change may change the result of `op` by much, with the reason."""
    if ops.traits_of(op).compares:
        yield from ((tensor, DELICATE["arith.cmpf"]) for tensor in op.operands)
    for scalar in ops.nested(op) if ops.name_of(op) == ops.GENERIC else ():
        name = ops.name_of(scalar)
        # An activation compares too, but only to join two curves. And rounding neither makes nor hides a NaN.
        is_harmless = name == "arith.cmpf" and (is_float(dtype_of(op.result)) or same(*scalar.operands))
        if name in DELICATE and not is_harmless:
            yield from ((tensor, DELICATE[name]) for tensor in feeders(op, scalar.operands)[1])


def _is_rectified(value: ir.Value) -> bool:
    floors = (floor for terms in operands_of(value, "arith.maximumf") for floor in terms)
    return any(isinstance(floor, float) and floor == 0 for floor in floors)


def _is_square(op: ir.OpView) -> bool:
    """The square of a ReLU does not count: it is an activation like any other."""
    factors = next(iter(operands_of(op.result, "arith.mulf")), None)
    return factors is not None and same(*factors) and not _is_rectified(factors[0])


def _must_not_vanish(op: ir.OpView) -> Iterator[ir.Value]:
    """Yields each tensor that an op takes the logarithm of, or divides by."""
    operands = dict(zip(body_of(op).arguments, op.operands, strict=True)) if ops.name_of(op) == ops.GENERIC else {}
    for scalar in ops.nested(op) if operands else ():
        if ops.name_of(scalar) in ("math.log", "arith.divf") and scalar.operands[-1] in operands:
            yield operands[scalar.operands[-1]]


class Steps:
    """The ops of all dispatches, in order."""

    def __init__(self, flow: Dataflow) -> None:
        self._holders: dict[ir.Value, ir.Value] = {}
        self.ops: list[ir.OpView] = []
        for call in flow.calls:
            dispatch = flow.dispatch(call)
            self._holders |= {tensor: call.operands[n] for tensor, n in (dispatch.reads | dispatch.writes).items()}
            self.ops += dispatch.ops

    def held(self, tensor: ir.Value) -> ir.Value:
        """Returns what stands for a tensor in all dispatches: its memref, if it is stored."""
        return self._holders.get(tensor, tensor)


class WideTensors:
    """Knows why a memref of `@main` must stay in fp32, if it must."""

    def __init__(self, flow: Dataflow) -> None:
        steps = Steps(flow)
        self._held = steps.held
        self.reasons: dict[ir.Value, str] = {}
        self._follow_positions(steps.ops)
        self._follow_small(steps.ops)
        self._follow_uses(steps.ops)
        self._follow_squares(steps.ops)
        self._follow_bits(steps.ops)

    def _is_constant(self, tensor: ir.Value) -> bool:
        return isinstance(self._held(tensor).owner, mem.PackOp)

    def _follow_positions(self, steps: list[ir.OpView]) -> None:
        """Marks what is computed from integers and constants alone, with those constants.

        Half holds any 8-bit integer, and the integers that a quantised product gives are activations.
        """
        positions: set[ir.Value] = set()
        activations: set[ir.Value] = set()
        for op in steps:
            result, inputs = self._held(op.result), ops.tensor_inputs(op)
            varying = [self._held(each) for each in inputs if not self._is_constant(each)]
            if not is_float(dtype_of(result)):
                if averages(op) or not activations.isdisjoint(varying):
                    activations.add(result)
                continue
            floats = [each for each in varying if is_float(dtype_of(each))]
            if averages(op) or not positions.issuperset(floats) or not activations.isdisjoint(varying):
                continue
            has_integers = not inputs or any(bits(dtype_of(each)) > 8 for each in varying)
            if floats or (has_integers and {"arith.sitofp", "arith.uitofp"} & set(ops.body_names(op))):
                positions.add(result)
                self.reasons |= dict.fromkeys([result, *map(self._held, inputs)], _POSITIONS)

    def _follow_uses(self, steps: list[ir.OpView]) -> None:
        """Marks what feeds a delicate use, back to the results of the nearest products."""
        feeding: dict[ir.Value, str] = {}
        for op in reversed(steps):
            feeding |= {self._held(tensor): use for tensor, use in _delicate_inputs(op)}
            use = feeding.get(self._held(op.result))
            if use and is_float(dtype_of(op.result)) and not averages(op):
                feeding |= dict.fromkeys(map(self._held, ops.tensor_inputs(op)), use)
        self.reasons |= feeding

    def _follow_squares(self, steps: list[ir.OpView]) -> None:
        """Marks squares and their means, which need twice the range of their roots."""
        squares: set[ir.Value] = set()
        for op in steps:
            names = ops.body_names(op)
            keeps_range = not ops.traits_of(op).rescales and not any(name.startswith("math.") for name in names)
            inputs = ops.tensor_inputs(op)[: 1 if ops.is_reduction(op) else None]
            if _is_square(op) or (keeps_range and inputs and squares.issuperset(map(self._held, inputs))):
                squares.add(self._held(op.result))
        self.reasons |= dict.fromkeys(squares, _SQUARES)

    def _follow_small(self, steps: list[ir.OpView]) -> None:
        """Marks what must not become zero, back to the nearest anchor or exponential."""
        small: set[ir.Value] = set()
        for op in reversed(steps):
            small.update(map(self._held, _must_not_vanish(op)))
            if self._held(op.result) in small and not ops.is_anchor(op) and "math.exp" not in ops.body_names(op):
                small.update(map(self._held, ops.tensor_inputs(op)))
        self.reasons |= dict.fromkeys(small, _SMALL)

    def _follow_bits(self, steps: list[ir.OpView]) -> None:
        """Marks the floats that are made from bits, which have the range of fp32, with their copies."""
        made: set[ir.Value] = set()
        for op in steps:
            is_made = ops.name_of(op) == ops.GENERIC and ops.producer(ops.yielded(op), "arith.bitcast") is not None
            is_copy = not ops.is_anchor(op) and not ops.body_names(op)
            if is_made or (is_copy and not made.isdisjoint(map(self._held, ops.tensor_inputs(op)))):
                made.add(self._held(op.result))
        self.reasons |= dict.fromkeys(made, _BITS)
