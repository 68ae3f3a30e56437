"""Under `precision="fp16"`, stores weights and temporaries in half. Kernels still compute in fp32.

    %t = mem.alloc : memref<64xf32>    ->    %t = mem.alloc : memref<64xf16>

These stay in fp32: sums, constants too large for half with all that is computed from them (an attention mask), small
weights that feed no product, the nodes in `keep_fp32`, and what `WideTensors` finds unable to bear rounding.
"""

import math
from itertools import accumulate

from texelc.compiler.ir import ops
from texelc.compiler.ir.dataflow import Dataflow
from texelc.compiler.ir.diagnostics import node_names, remark
from texelc.compiler.ir.dispatch import Dispatch
from texelc.compiler.ir.module import options_of
from texelc.compiler.ir.quantized import number_in
from texelc.compiler.ir.tensors import Tensor
from texelc.compiler.memory.precision import WideTensors
from texelc.dialects import mem, nn
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.types import dtype_of

HALF_MAX = 65504.0
SMALL_WEIGHT = 1 << 14
"""Elements. Biases and scales are below this, and halving them would cost accuracy for nothing."""


def _bound(constant: ir.Value) -> float:
    op = constant.owner
    if isinstance(op, nn.WeightOp):
        return get(op, "bound")
    if (number := number_in(Tensor.of(constant))) is not None:
        return abs(number) if math.isfinite(number) else 0
    if not op.operands:  # It is a size that is known only at run time.
        return math.inf
    if get(op, "kind") == "div" and (divisor := number_in(Tensor.of(op.operands[1]))):
        return _bound(op.operands[0]) / abs(divisor)
    bounds = [_bound(operand) for operand in op.operands]
    return {"mul": math.prod, "add": sum}.get(get(op, "kind"), max)(bounds)  # type: ignore[operator]


def _has_large_constant(op: ir.OpView) -> bool:
    numbers = (ops.scalar_constant(value) for inner in ops.nested(op) for value in inner.operands)
    return any(isinstance(number, float) and HALF_MAX < abs(number) < math.inf for number in numbers)


def _may_be_large(dispatch: Dispatch, large_arguments: set[int]) -> bool:
    large = {tensor for tensor, number in dispatch.reads.items() if number in large_arguments}
    for op in dispatch.ops:
        rescales = ops.traits_of(op).rescales
        sums = ops.is_reduction(op) or (ops.name_of(op) == "nn.pool" and get(op, "kind") == "sum")
        divides = "arith.divf" in ops.body_names(op) and op.operands[0] == dispatch.computed
        inherits = not rescales and not divides and not large.isdisjoint(ops.tensor_inputs(op))
        if sums or inherits or _has_large_constant(op):
            large.add(op.result)
    return dispatch.result in large


def _is_kept(name: str, kept: set[str]) -> bool:
    """A node is also kept with the call of the function that it is in, whose name starts its own."""
    return not kept.isdisjoint(accumulate(name.split("/"), "{}/{}".format))


def run(module: ir.Module) -> None:
    options = options_of(module)
    if options.precision != "fp16":
        return
    flow = Dataflow(module)
    large: set[ir.Value] = set()
    kept, wide = set(options.keep_fp32), WideTensors(flow).reasons
    for call in flow.calls:
        dispatch, output = flow.dispatch(call), flow.written(call)
        is_kept = any(_is_kept(name, kept) for name in node_names(call.location))
        products = [operand for product in dispatch.products for operand in product.operands]
        for tensor, number in dispatch.reads.items():
            memory = call.operands[number]
            if not isinstance(memory.owner, mem.PackOp) or dtype_of(memory) != "float32":
                continue
            if _bound(memory.owner.input) > HALF_MAX:
                large.add(memory)
                remark(call, "a constant stays in fp32: it may not fit in fp16")
            elif not is_kept and memory not in wide and (tensor in products or ops.elements(memory) >= SMALL_WEIGHT):
                flow.retype(memory, dtype="float16")
        if not isinstance(output.owner, mem.AllocOp) or dtype_of(output) != "float32":
            continue
        if _may_be_large(dispatch, {number for number, memory in enumerate(call.operands) if memory in large}):
            large.add(output)
            remark(call, "the result stays in fp32: it may not fit in fp16")
        elif output in wide:
            remark(call, f"the result stays in fp32: {wide[output]}")
        elif not is_kept and not dispatch.traits.updates_result and not dispatch.traits.gives_statistics:
            flow.retype(output, dtype="float16")
