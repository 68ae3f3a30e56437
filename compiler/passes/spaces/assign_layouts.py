"""Chooses the axis along which each temporary is contiguous, so that its writer and readers move whole vectors.

    memref<1x64x56x56xf32>    ->    memref<1x64x56x56xf32, #mem.layout<{order = [0, 2, 3, 1]}>>

A change of layout costs no launch: each kernel converts as it loads or stores.
"""

from collections.abc import Iterator

from texelc.compiler.ir import ops
from texelc.compiler.ir.dataflow import Dataflow
from texelc.compiler.ir.dispatch import Dispatch
from texelc.compiler.ir.module import options_of, target_of
from texelc.compiler.kernels.tiles.units import units_of
from texelc.dialects import mem
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.layout import Layout
from texelc.dialects.types import shape_of
from texelc.runtime.sizes.dim import upper


def _vector_operands(dispatch: Dispatch) -> list[tuple[ir.Value, int]]:
    """Returns the operands that the anchor reads in vectors, each with the axis."""
    if dispatch.anchor is None or (axis := dispatch.traits.channel_axis) is None:
        return []
    operands = list(dispatch.anchor.operands)[: dispatch.traits.vector_operands]
    return [(operand, axis % len(shape_of(operand))) for operand in operands]


def _enlarges_to_output(flow: Dataflow, call: ir.OpView, memory: ir.Value) -> bool:
    """An output has the logical order. A change to that costs less before a picture is enlarged than after."""
    result = flow.written(call)
    is_larger = upper(ops.elements(result)) > upper(ops.elements(memory))
    return is_larger and flow.dispatch(call).anchor is None and not isinstance(result.owner, mem.AllocOp)


def _wishes(flow: Dataflow, writer: Dispatch, memory: ir.Value, on_units: bool) -> Iterator[int | None]:
    """Axes that suit `memory`, the weightiest first. A matrix unit takes a second operand that lies either way."""
    readers = [(flow.dispatch(call).layers[0], number) for call, number in flow.readers[memory]]
    wanted = [
        (reader.traits.streams_rhs and position == 1 and not on_units, axis)
        for reader, number in readers
        for position, (operand, along) in enumerate(_vector_operands(reader))
        for source, axis in reader.sources(operand, along)
        if source == number
    ]
    yield from (axis for in_inner_loop, axis in wanted if in_inner_loop)
    if writer.channel_axis is not None:
        yield writer.output_axis(writer.channel_axis)
    yield from (axis for _, axis in wanted)
    if any(_enlarges_to_output(flow, call, memory) for call, _ in flow.readers[memory]):
        yield len(shape_of(memory)) - 1
    for axis in reversed(range(len(shape_of(memory)))):
        if writer.is_contiguous(writer.result, axis):
            yield axis


def run(module: ir.Module) -> None:
    flow = Dataflow(module)
    on_units = options_of(module).precision == "fp16" and bool(units_of(target_of(module)))
    for call, memory in flow.temporaries():
        rank = len(shape_of(memory))
        if width := get(flow.dispatch(call).result.owner, ops.PACKED):
            if width > 1:
                flow.retype(memory, Layout(order=(*range(rank - 2), rank - 1, rank - 2), axis=rank - 1, block=width))
            continue
        wishes = _wishes(flow, flow.dispatch(call), memory, on_units)
        fastest = next((axis for axis in wishes if axis is not None), rank - 1)
        if fastest != rank - 1:
            flow.retype(memory, Layout(order=(*(axis for axis in range(rank) if axis != fastest), fastest)))
