"""Writes a result over an input that dies with the call, where each element is read only to compute its replacement.

    %y = mem.alloc
    call @add(%x, %skip, %y)    ->    call @add(%x, %skip, %skip)

The dispatch gains `texelc.in_place`, so that its kernel does not promise that its pointers are distinct.
"""

from texelc.compiler.ir.dataflow import Dataflow
from texelc.compiler.memory import aliasing
from texelc.compiler.memory.live_ranges import live_ranges, moments_of
from texelc.dialects.attributes import put
from texelc.dialects.bindings import ir


def run(module: ir.Module) -> None:
    flow = Dataflow(module)
    moments = moments_of(flow.main)
    for call, number in aliasing.overwrite(flow, moments, live_ranges(moments)):
        alloc = flow.written(call).owner
        alloc.output.replace_all_uses_with(call.operands[number])
        alloc.erase()
        put(flow.dispatch(call).function, "texelc.in_place", ir.UnitAttr.get())
