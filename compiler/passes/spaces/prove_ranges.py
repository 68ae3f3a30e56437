"""Spares a kernel the check for overflow where its result cannot overflow half, such as after a ReLU6 or a norm.

func.func @dispatch(...)    ->    func.func @dispatch(...) attributes {texelc.fits_half = true}
"""

from texelc.compiler.ir.dataflow import Dataflow
from texelc.compiler.ir.dispatch import FITS_HALF
from texelc.compiler.memory import value_ranges
from texelc.compiler.memory.value_ranges import ANY, Range
from texelc.dialects import mem
from texelc.dialects.attributes import put
from texelc.dialects.bindings import ir
from texelc.dialects.types import HALF_OVERFLOW

SAFE = HALF_OVERFLOW / 2
"""The ranges are those of exact arithmetic, so they leave room for rounding."""


def run(module: ir.Module) -> None:
    flow = Dataflow(module)
    if all(dispatch.limit is None for dispatch in flow.dispatches.values()):
        return
    stored: dict[ir.Value, Range] = {}

    def range_in(memory: ir.Value) -> Range:
        is_constant = isinstance(memory.owner, mem.PackOp)
        return value_ranges.of_constant(memory.owner.input) if is_constant else stored.get(memory, ANY)

    for call in flow.calls:
        dispatch, output = flow.dispatch(call), flow.written(call)
        tensors = {tensor: range_in(call.operands[number]) for tensor, number in dispatch.reads.items()}
        for op in dispatch.ops:
            tensors[op.result] = value_ranges.of_result(op, tensors)
        found = tensors.get(dispatch.result, ANY)
        if isinstance(output.owner, mem.AllocOp) and flow.writers[output] == [call]:
            stored[output] = found
        if dispatch.limit == HALF_OVERFLOW and found.magnitude < SAFE:
            put(dispatch.function, FITS_HALF, True)
