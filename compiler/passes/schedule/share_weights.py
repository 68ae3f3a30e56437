"""Has a lookup read its table as a product has packed it, so that a tied embedding is stored once.

    %a = mem.pack(%w) : memref<49152x576xf32>              ->    %a = mem.pack(%w) : the panels of %b, transposed
    %b = mem.pack(transpose(%w)) : panels of 64 columns

A lookup reads a few rows, so it can afford any layout.
"""

from texelc.compiler.ir import ops
from texelc.compiler.ir.dataflow import Dataflow, first_calls
from texelc.compiler.ir.dispatch import Dispatch
from texelc.compiler.ir.module import target_of
from texelc.compiler.ir.quantized import untransposed
from texelc.compiler.kernels.selection import CONFIG, default_choice, from_fields, set_choice
from texelc.dialects import mem, nn
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.layout import Layout
from texelc.dialects.types import dtype_of


def _packs(dispatch: Dispatch, call: ir.OpView, tensors: list[ir.Value]) -> list[ir.Value]:
    """Returns the packed constants that hold some tensors, or their codes and scales."""
    parts = (each for t in tensors for each in (t.owner.operands if isinstance(t.owner, nn.DequantizeOp) else [t]))
    memories = (call.operands[dispatch.reads[part]] for part in parts if part in dispatch.reads)
    return [memory for memory in memories if isinstance(memory.owner, mem.PackOp)]


def _is_only_looked_up(tensor: ir.Value) -> bool:
    return all(ops.name_of(user) == "tensor.extract" for user in ops.users(tensor))


def run(module: ir.Module) -> None:
    target, flow = target_of(module), Dataflow(module)
    calls = first_calls(flow)
    packed: dict[tuple[ir.Value, str], Layout] = {}
    for dispatch, call in calls.items():
        weights = [dispatch.anchor.operands[1]] if dispatch.anchor and dispatch.traits.is_product else []
        for memory in _packs(dispatch, call, weights):
            source, axes = untransposed(memory.owner.input)
            packed[source, dtype_of(memory)] = mem.layout_of(memory).renamed(axes)
    for dispatch, call in calls.items():
        tables = [table for op in dispatch.ops for table in ops.gathered(op) if _is_only_looked_up(table)]
        for memory in _packs(dispatch, call, tables):
            source, axes = untransposed(memory.owner.input)
            if (layout := packed.get((source, dtype_of(memory)))) is not None:
                flow.retype(memory, layout.renamed(tuple(map(axes.index, range(len(axes))))))
                if isinstance(from_fields(dispatch, target, get(dispatch.function, CONFIG)), str):
                    set_choice(dispatch, *default_choice(dispatch, target))
