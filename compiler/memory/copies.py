"""Adds a dispatch that copies between two ways of storing a tensor, where no kernel can convert as it goes."""

from texelc.compiler.ir import tensors
from texelc.compiler.ir.dataflow import Dataflow
from texelc.compiler.ir.dispatch import Dispatch
from texelc.compiler.ir.module import body_of, callee_of, create_call, create_function, create_return
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects import mem
from texelc.dialects.bindings import ir


def _copy(flow: Dataflow, call: ir.OpView, tensor: ir.Value, source: ir.Value, to: ir.Value) -> ir.OpView:
    name = f"{callee_of(call)}_copy_{len(flow.dispatches)}"
    with call.location:
        with ir.InsertionPoint(flow.main):
            function = create_function(name, [source.type, to.type])
        body = body_of(function)
        with ir.InsertionPoint(body):
            read = Tensor.of(mem.ReadOp(body.arguments[0], tensor.type).output)
            mem.WriteOp(tensors.pointwise(lambda x: x, read).value, body.arguments[1])
            create_return()
        flow.dispatches[name] = Dispatch(function)
        with ir.InsertionPoint(call):
            return create_call(name, [source, to])


def _temporary_for(call: ir.OpView, number: int) -> tuple[ir.Value, ir.Value]:
    """Gives `call` new memory as one operand. Returns the old and the new."""
    old = call.operands[number]
    with ir.InsertionPoint(call), call.location:
        new = call.operands[number] = mem.AllocOp(old.type).output
    return old, new


def read_through_copy(flow: Dataflow, call: ir.OpView, tensor: ir.Value) -> ir.Value:
    """Has `call` read one of its dispatch's tensors from a copy, which the caller is to retype."""
    old, new = _temporary_for(call, flow.dispatch(call).reads[tensor])
    _copy(flow, call, tensor, old, new)
    return new


def write_through_copy(flow: Dataflow, call: ir.OpView, tensor: ir.Value) -> ir.Value:
    """Has `call` write one of its results to a temporary, which the caller is to retype, and copies that on."""
    old, new = _temporary_for(call, flow.dispatch(call).writes[tensor])
    _copy(flow, call, tensor, new, old).move_after(call)
    return new
