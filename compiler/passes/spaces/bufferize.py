"""Makes memory explicit. Every tensor starts as a dense buffer, but for the layouts that the ports declare.

    %y = call @dispatch(%x, %w)    ->    %p = mem.pack(%w)
                                         %y = mem.alloc
                                         call @dispatch(%x, %p, %y)

The outputs of `@main` become arguments. Each use of a weight is packed apart, since its reader chooses the layout.
A custom kernel's scratch buffers go between its inputs and its results.
"""

from texelc.compiler.ir import ops
from texelc.compiler.ir.module import (
    body_of,
    callee_of,
    calls_in,
    create_call,
    create_return,
    functions,
    main_of,
    ports_of,
    set_ports,
    state_of,
    update_signature,
)
from texelc.compiler.ir.rewriting import erase_unused
from texelc.dialects import mem, nn
from texelc.dialects.bindings import ir
from texelc.dialects.custom import definition_of
from texelc.dialects.layout import TEXEL, Layout
from texelc.dialects.types import describe, itemsize
from texelc.runtime.format.layouts import NARROW_TYPES, image_for, texel_axis
from texelc.runtime.format.plan import Port, Strided, Texture


def _dense(tensor: ir.Value) -> ir.Type:
    return mem.memref_type(*describe(tensor.type), Layout())


def _port_type(port: Port, outermost: int) -> ir.Type:
    shape, dtype = port.shape, NARROW_TYPES.get(port.dtype, port.dtype)
    size = itemsize(dtype)
    if isinstance(port.layout, Strided):
        strides = tuple(stride // size for stride in port.layout.strides)
        layout = Layout(strides=strides, offset=port.layout.offset // size)
        return mem.memref_type(shape, dtype, layout)
    if isinstance(port.layout, Texture):
        axis, width = texel_axis(shape), image_for(shape, port.layout.dtype).width
        texels = "float32" if port.layout.dtype == "uint8" else port.layout.dtype  # The image itself converts.
        return mem.memref_type(shape, texels, Layout("texture", axis=axis, block=TEXEL, width=width))
    order = (outermost, *(axis for axis in range(len(shape)) if axis != outermost))
    return mem.memref_type(shape, dtype, Layout(order=order if outermost and all(shape) else ()))


def _scratch(function: ir.OpView) -> list[ir.Value]:
    custom = ops.producer(ops.yielded(function), ops.CUSTOM)
    sizes = () if custom is None else definition_of(custom).scratch
    return [mem.AllocOp(mem.memref_type([size], "int8", Layout())).output for size in sizes]


def _convert(function: ir.OpView, memories: list[ir.Value]) -> None:
    body = body_of(function)
    tensors, terminator = list(body.arguments), body.operations[-1]
    arguments = [body.add_argument(memory.type, function.location) for memory in memories]
    with ir.InsertionPoint.at_block_begin(body):
        for tensor, memory in zip(tensors, arguments, strict=False):
            tensor.replace_all_uses_with(mem.ReadOp(memory, tensor.type).output)
    for _ in tensors:
        body.erase_argument(0)
    with ir.InsertionPoint(terminator):
        for result, memory in zip(terminator.operands, arguments[-len(terminator.operands) :], strict=True):
            mem.WriteOp(result, memory)
        create_return()
    terminator.erase()
    update_signature(function)


def run(module: ir.Module) -> None:
    main, callees = main_of(module), functions(module)
    body = body_of(main)
    terminator, calls = body.operations[-1], calls_in(main)
    arguments, results = list(body.arguments), list(terminator.operands)
    inputs = ports_of(main, "inputs", [describe(value.type) for value in arguments])
    outputs = ports_of(main, "outputs", [describe(value.type) for value in results])
    set_ports(main, inputs, outputs)
    ports = zip(arguments + results, inputs + outputs, strict=True)
    growing = {name: each.axis for each in state_of(main) if each.grows for name in (each.input, each.output)}
    memories = {
        value: body.add_argument(_port_type(port, growing.get(port.name) or 0), main.location) for value, port in ports
    }
    for call in calls:
        with ir.InsertionPoint(call), call.location:
            operands = [mem.PackOp(v, _dense(v)).output if nn.is_constant(v) else memories[v] for v in call.operands]
            operands += _scratch(callees[callee_of(call)])
            for result in call.results:
                if result not in memories:
                    memories[result] = mem.AllocOp(_dense(result)).output
                operands.append(memories[result])
            replacement = create_call(callee_of(call), operands)
        for name in call.attributes:
            replacement.attributes[name] = call.attributes[name]
        _convert(callees[callee_of(call)], operands)
    with ir.InsertionPoint(terminator):
        create_return()
    terminator.erase()
    erase_unused(body)
    for _ in inputs:
        body.erase_argument(0)
    update_signature(main)
