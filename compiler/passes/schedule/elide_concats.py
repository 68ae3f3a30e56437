"""Lets producers write straight into a concatenation, which then needs no launch.

call @left(%x, %a)                        %a = mem.part(%c) : memref<..., strides>
call @right(%x, %b)              ->       %b = mem.part(%c) : memref<..., strides, offset>
call @concat(%a, %b, %c)                  call @left(%x, %a)
                                          call @right(%x, %b)
"""

from texelc.compiler.ir.dataflow import Dataflow
from texelc.compiler.ir.diagnostics import remark
from texelc.compiler.ir.module import body_of
from texelc.compiler.memory import aliasing
from texelc.compiler.memory.live_ranges import live_ranges, moments_of
from texelc.dialects import mem
from texelc.dialects.bindings import ir
from texelc.dialects.layout import Layout
from texelc.dialects.types import shape_of


def _elide(flow: Dataflow, concat: aliasing.Concatenation) -> None:
    layout = mem.layout_of(concat.whole)
    strides, offset = layout.distances(shape_of(concat.whole)), layout.offset
    function = flow.dispatch(concat.call).function
    concat.call.erase()
    function.erase()
    for part in concat.parts:
        flow.retype(part, Layout(strides=strides, offset=offset))
        offset += shape_of(part)[concat.axis] * strides[concat.axis]


def run(module: ir.Module) -> None:
    flow = Dataflow(module)
    moments = moments_of(flow.main)
    verdicts = aliasing.join(flow, moments, live_ranges(moments))
    wholes: dict[ir.Value, ir.Value] = {}
    for concat, obstacle in reversed(verdicts):  # an outer concatenation places the inner ones
        if obstacle:
            remark(concat.call, f"the concatenation is a copy: {obstacle}")
        else:
            _elide(flow, concat)
            wholes |= dict.fromkeys(concat.parts, wholes.get(concat.whole, concat.whole))
    for whole in dict.fromkeys(wholes.values()):
        if isinstance(whole.owner, mem.AllocOp) and (start := body_of(flow.main).operations[0]) != whole.owner:
            whole.owner.move_before(start)
    for part, whole in wholes.items():
        alloc = part.owner
        if next(iter(part.uses), None) is not None:
            with ir.InsertionPoint(alloc), alloc.location:
                part.replace_all_uses_with(mem.PartOp(whole, part.type).output)
        alloc.erase()
