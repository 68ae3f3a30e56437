"""Under `precision="fp16"`, stores weights and temporaries in half. Kernels still compute in fp32.

    %t = mem.alloc : memref<64xf32>    ->    %t = mem.alloc : memref<64xf16>

These stay in fp32: sums, constants too large for half with all that is computed from them (an attention mask), small
weights that feed no product, the nodes in `keep_fp32`, and what `WideTensors` finds unable to bear rounding. A survey
keeps every temporary in fp32, and has each kernel report whether its result would have come near the limit of half.
"""

import math
from collections.abc import Mapping
from enum import IntEnum

from texelc.compiler.ir import ops
from texelc.compiler.ir.dataflow import Dataflow
from texelc.compiler.ir.diagnostics import node_names, remark
from texelc.compiler.ir.dispatch import LIMIT, WIDE_OPERANDS, Dispatch
from texelc.compiler.ir.module import options_of
from texelc.compiler.ir.rewriting import operands_of
from texelc.compiler.memory.precision import FEW_TERMS, HALF_MAX, WideTensors, bound_of
from texelc.dialects import mem
from texelc.dialects.attributes import get, put
from texelc.dialects.bindings import ir
from texelc.dialects.types import dtype_of
from texelc.runtime.sizes.dim import upper

HALF_NORMAL = 2.0**-14
"""Below this, half has fewer bits the smaller a number is."""
SURVEY_LIMIT = HALF_MAX / 4
"""A survey leaves this much room for other inputs, so that one more compilation is seldom needed."""
SMALL_WEIGHT = 1 << 14
"""Elements. Biases and scales are below this, and halving them would cost accuracy for nothing."""


class Reach(IntEnum):
    """How large the elements of a tensor may be."""

    USUAL = 0
    LENGTH = 1
    """It comes from the root of a sum, as a vector's length does. A usual tensor that it divides stays usual."""
    SUM = 2
    """It adds up usual ones, so its mean is usual again."""
    LARGE = 3


def _has_large_constant(op: ir.OpView) -> bool:
    numbers = (ops.scalar_constant(value) for inner in ops.nested(op) for value in inner.operands)
    return any(isinstance(number, float) and HALF_MAX < abs(number) < math.inf for number in numbers)


def _adds_up(op: ir.OpView) -> bool:
    """Tells whether an op is a reduction of more than a few terms, a sum over a window, or a running sum in a loop."""
    if ops.is_reduction(op):
        is_sum = ops.body_names(op) == ["arith.addf"]
        return not is_sum or upper(ops.elements(op.operands[0]) - FEW_TERMS * ops.elements(op.result)) > 0
    if ops.name_of(op) == "nn.pool" and get(op, "kind") == "sum":
        return True
    return ops.name_of(op) == ops.GENERIC and {"scf.for", "arith.addf"} <= set(ops.body_names(op))


def _divides_usual(op: ir.OpView, reach: Mapping[ir.Value, Reach]) -> bool:
    dividends = (dividend for dividend, _ in operands_of(op.result, "arith.divf"))
    return any(isinstance(each, ir.Value) and reach.get(each, Reach.USUAL) == Reach.USUAL for each in dividends)


def _reach(dispatch: Dispatch, arguments: Mapping[int, Reach]) -> Reach:
    """Returns how large the result may be, given that of each argument."""
    reach = {tensor: arguments[number] for tensor, number in dispatch.reads.items()}
    for op in dispatch.ops:
        inputs = () if ops.traits_of(op).rescales else ops.tensor_inputs(op)
        found = max((reach.get(each, Reach.USUAL) for each in inputs), default=Reach.USUAL)
        names = ops.body_names(op)
        if _has_large_constant(op):
            found = Reach.LARGE
        elif _adds_up(op):
            found = max(found, Reach.SUM)
        elif found == Reach.SUM and names:
            is_mean = "arith.divf" in names and op.operands[0] == dispatch.computed
            found = Reach.USUAL if is_mean else Reach.LENGTH if names == ["math.sqrt"] else Reach.LARGE
        elif found == Reach.LENGTH and _divides_usual(op, reach):
            found = Reach.USUAL
        reach[op.result] = found
    return reach.get(dispatch.result, Reach.USUAL)


def run(module: ir.Module) -> None:
    options = options_of(module)
    if options.precision != "fp16" and not options.keep_fp32:
        return
    flow = Dataflow(module)
    kept = {call for call in flow.calls if options.keeps(node_names(call.location))}
    for call in kept:
        put(flow.dispatch(call).function, WIDE_OPERANDS, True)
    if options.precision != "fp16":
        return
    reach: dict[ir.Value, Reach] = {}
    wide = WideTensors(flow).reasons
    for call in flow.calls:
        dispatch, output = flow.dispatch(call), flow.written(call)
        products = [operand for product in dispatch.products for operand in product.operands]
        for tensor, number in dispatch.reads.items():
            memory = call.operands[number]
            if not isinstance(memory.owner, mem.PackOp) or dtype_of(memory) != "float32":
                continue
            is_worth_it = tensor in products or ops.elements(memory) >= SMALL_WEIGHT
            if (bound := bound_of(memory.owner.input)) > HALF_MAX:
                reach[memory] = Reach.LARGE
                remark(call, "a constant stays in fp32: it may not fit in fp16")
            elif is_worth_it and 0 < bound < HALF_NORMAL:
                remark(call, "a constant stays in fp32: all of it is too small for fp16")
            elif is_worth_it and call not in kept and memory not in wide:
                flow.retype(memory, dtype="float16")
        if not isinstance(output.owner, mem.AllocOp) or dtype_of(output) != "float32":
            continue
        reach[output] = _reach(dispatch, {n: reach.get(each, Reach.USUAL) for n, each in enumerate(call.operands)})
        if reach[output] != Reach.USUAL:
            remark(call, "the result stays in fp32: it may not fit in fp16")
        elif output in wide:
            remark(call, f"the result stays in fp32: {wide[output]}")
        elif call in kept or dispatch.traits.updates_result or dispatch.traits.gives_statistics:
            continue
        elif options.is_survey:
            put(dispatch.function, LIMIT, SURVEY_LIMIT)
        else:
            flow.retype(output, dtype="float16")
