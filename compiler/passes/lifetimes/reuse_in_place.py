"""Writes a result over an input that dies with the call, where each element is read only to compute its replacement.

    %y = mem.alloc
    call @add(%x, %skip, %y)    ->    call @add(%x, %skip, %skip)

The dispatch ties the two arguments in `texelc.tied`, so its kernel does not promise that its pointers are distinct.
"""

from texelc.compiler.ir.dataflow import Dataflow
from texelc.compiler.ir.diagnostics import remark
from texelc.compiler.ir.dispatch import TIED, Tie
from texelc.compiler.memory import aliasing
from texelc.compiler.memory.live_ranges import live_ranges, moments_of
from texelc.dialects.attributes import put
from texelc.dialects.bindings import ir


def _explain(flow: Dataflow, in_place: set[ir.OpView]) -> None:
    """Remarks on each call that could overwrite an input, but for how that input is used."""
    for call in flow.calls:
        if call not in in_place and not flow.dispatch(call).stripe and aliasing.replaceable_inputs(flow, call):
            remark(call, "it does not run in place: its input is read again later, or is part of a concatenation")


def run(module: ir.Module) -> None:
    flow = Dataflow(module)
    moments = moments_of(flow.main)
    chosen = aliasing.overwrite(flow, moments, live_ranges(moments))
    _explain(flow, {call for call, _ in chosen})
    for call, number in chosen:
        alloc, dispatch = flow.written(call).owner, flow.dispatch(call)
        alloc.output.replace_all_uses_with(call.operands[number])
        alloc.erase()
        put(dispatch.function, TIED, [Tie(dispatch.writes[dispatch.result], number)])
