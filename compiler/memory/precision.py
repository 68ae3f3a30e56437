"""Finds the float tensors that cannot bear rounding to half precision, from where they come and how they are used.

Half has 11 bits. That is plenty for an activation, whose errors a product averages away. It is not for an angle of
3,000 radians, for a position, or for a value that is compared with another.
"""

from collections.abc import Iterator

from texelc.compiler.ir import ops
from texelc.compiler.ir.dataflow import Dataflow
from texelc.compiler.ir.module import body_of
from texelc.compiler.ir.rewriting import operands_of, same
from texelc.dialects import mem
from texelc.dialects.bindings import ir
from texelc.dialects.types import bits, dtype_of, is_float
from texelc.runtime.sizes.dim import upper

FEW_TERMS = 8
"""A product of no more terms, such as positions times frequencies, passes its operands' errors on undiminished."""

_PERIODIC = ("math.sin", "math.cos", "math.tan", "arith.remf")
_STEPWISE = ("math.floor", "math.ceil", "math.roundeven", "arith.fptosi", "arith.fptoui", "arith.bitcast")
_USES = {
    **dict.fromkeys(_PERIODIC, "it feeds a periodic function"),
    **dict.fromkeys(_STEPWISE, "it feeds an index, an order or a rounding to whole numbers"),
    "arith.cmpf": "it feeds a comparison",
}
_POSITIONS = "it derives from integers"
_SQUARES = "it holds squares"


def _averages(op: ir.OpView) -> bool:
    """Tells whether an op mixes so many elements that the rounding of each matters no more than in any layer."""
    traits = ops.traits_of(op)
    if traits.terms is not None:
        return upper(traits.terms(op)) > FEW_TERMS
    return traits.rescales and traits.channel_axis is not None


def _sources(op: ir.OpView, scalar: ir.OpView) -> Iterator[ir.Value]:
    """Yields the tensors from which an op in the body of `op` is computed."""
    operands = dict(zip(body_of(op).arguments, op.operands, strict=True))
    waiting, seen = list(scalar.operands), set()
    while waiting:
        if (value := waiting.pop()) in seen:
            continue
        seen.add(value)
        if value in operands:
            yield operands[value]
        elif ops.producer(value, "tensor.extract") is not None:
            yield value.owner.operands[0]
        elif ops.producer(value, "scf.for") is not None:
            yield from ops.tensor_inputs(op)
        elif not isinstance(value.owner, ir.Block):
            waiting += value.owner.operands


def _delicate_inputs(op: ir.OpView) -> Iterator[tuple[ir.Value, str]]:
    """Yields each tensor in which the least change may change the result of `op` by much, with the reason."""
    if ops.traits_of(op).compares:
        yield from ((tensor, _USES["arith.cmpf"]) for tensor in op.operands)
    for scalar in ops.nested(op) if ops.name_of(op) == ops.GENERIC else ():
        name = ops.name_of(scalar)
        # An activation compares too, but only to join two curves. And rounding neither makes nor hides a NaN.
        is_harmless = name == "arith.cmpf" and (is_float(dtype_of(op.result)) or same(*scalar.operands))
        if name in _USES and not is_harmless:
            yield from ((tensor, _USES[name]) for tensor in _sources(op, scalar))


def _is_square(op: ir.OpView) -> bool:
    return any(same(*factors) for factors in operands_of(op.result, "arith.mulf"))


class WideTensors:
    """Knows why a memref of `@main` must stay in fp32, if it must."""

    def __init__(self, flow: Dataflow) -> None:
        self._holders: dict[ir.Value, ir.Value] = {}
        steps = []
        for call in flow.calls:
            dispatch = flow.dispatch(call)
            self._holders |= {tensor: call.operands[n] for tensor, n in (dispatch.reads | dispatch.writes).items()}
            steps += dispatch.ops
        self.reasons: dict[ir.Value, str] = {}
        self._follow_positions(steps)
        self._follow_uses(steps)
        self._follow_squares(steps)

    def _held(self, tensor: ir.Value) -> ir.Value:
        """Returns what stands for a tensor in all dispatches: its memref, if it is stored."""
        return self._holders.get(tensor, tensor)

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
                if _averages(op) or not activations.isdisjoint(varying):
                    activations.add(result)
                continue
            floats = [each for each in varying if is_float(dtype_of(each))]
            if _averages(op) or not positions.issuperset(floats) or not activations.isdisjoint(varying):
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
            if use and is_float(dtype_of(op.result)) and not _averages(op):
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
