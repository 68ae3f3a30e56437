"""Tensors that need no memory of their own: the parts of a concatenation, and results that replace a dying input.

Both rules change a set of live ranges to what it will be once they are applied, so that the scheduler can foresee it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from texelc.compiler.ir import ops
from texelc.compiler.ir.dataflow import Dataflow
from texelc.compiler.ir.dispatch import Dispatch
from texelc.compiler.memory.live_ranges import Moment, Ranges, live_bytes
from texelc.dialects import mem
from texelc.dialects.bindings import ir
from texelc.dialects.layout import Layout
from texelc.dialects.types import dtype_of, shape_of
from texelc.dialects.typical import typical
from texelc.runtime.sizes.dim import lower


def _lone_calls(moments: Sequence[Moment]) -> Iterator[tuple[int, ir.OpView]]:
    """The calls outside cascades, with their times."""
    for time, moment in enumerate(moments):
        calls = [step for step in moment if not isinstance(step, mem.PrefetchOp)]
        if len(calls) == 1:
            yield time, calls[0]


def _keeps_position(op: ir.OpView, operand: ir.Value) -> bool:
    """Whether each element of the result depends on `operand` only at the same row-major position."""
    if ops.name_of(op) != ops.GENERIC or ops.is_anchor(op):
        return ops.name_of(op) == "nn.reshape"
    *maps, output = ops.axis_maps(op)
    shape = shape_of(op.result)
    uses = [axes for value, axes in zip(op.operands, maps, strict=False) if value == operand]
    in_step = all(size == 1 or a == b for axes in uses for a, b, size in zip(axes, output, shape, strict=False))
    return in_step and shape_of(operand) == shape and operand not in ops.gathered(op)


def _is_read_in_step(dispatch: Dispatch, tensor: ir.Value) -> bool:
    tainted = {tensor}
    for op in dispatch.ops:
        for operand in tainted.intersection(ops.tensor_inputs(op)):
            if not _keeps_position(op, operand):
                return False
            tainted.add(op.result)
    return True


def replaceable_inputs(flow: Dataflow, call: ir.OpView) -> list[int]:
    """The operands that a call could write its result over, if nothing needed them later."""
    dispatch, result, operands = flow.dispatch(call), flow.written(call), list(call.operands)
    if not dispatch.traits.can_overwrite or not isinstance(result.owner, mem.AllocOp):
        return []
    return [
        number
        for tensor, number in dispatch.reads.items()
        if (memory := operands[number]).type == result.type
        and isinstance(memory.owner, mem.AllocOp)
        and not mem.layout_of(memory).is_texture  # OpenCL C 1.2 cannot read and write one image
        and operands.count(memory) == 1
        and _is_read_in_step(dispatch, tensor)
    ]


def overwrite(flow: Dataflow, moments: Sequence[Moment], ranges: Ranges) -> list[tuple[ir.OpView, int]]:
    """The calls that run in place, in order, each with the operand that it overwrites."""
    chosen = []
    for time, call in _lone_calls(moments):
        result = ranges.get(flow.written(call))
        if result is None or result.has_parts:
            continue
        for number in replaceable_inputs(flow, call):
            dying = ranges.get(call.operands[number])
            if dying and dying.last == time and not dying.has_parts and not dying.is_streamed:
                result.first = ranges.pop(dying.memory).first
                chosen.append((call, number))
                break
    return chosen


@dataclass(frozen=True)
class Concatenation:
    """A call that does nothing but copy `parts`, one after the other along `axis`, into `whole`."""

    call: ir.OpView
    whole: ir.Value
    parts: list[ir.Value]
    axis: int


def _concatenation(flow: Dataflow, call: ir.OpView) -> Concatenation | None:
    dispatch = flow.dispatch(call)
    if len(dispatch.ops) != 1 or ops.name_of(op := dispatch.ops[0]) != "tensor.concat":
        return None
    if not all(tensor in dispatch.reads for tensor in op.operands):
        return None
    parts = [call.operands[dispatch.reads[tensor]] for tensor in op.operands]
    return Concatenation(call, flow.written(call), parts, op.attributes["dim"].value)


def _obstacle(flow: Dataflow, concat: Concatenation, ranges: Ranges) -> str | None:
    whole, parts = concat.whole, concat.parts
    layouts: list[Layout] = [mem.layout_of(memory) for memory in (whole, *parts)]
    if any(layout.block > 1 for layout in layouts):
        return "a texture cannot be written in parts"
    if any(lower(size) == 0 for part in parts for size in shape_of(part)):
        return "an operand may be empty"
    if len(set(parts)) < len(parts) or not all(part in ranges for part in parts):
        return "an operand is an input, an output or a constant, or is already part of a concatenation"
    if any(dtype_of(part) != dtype_of(whole) for part in parts):
        return "an operand is stored in another precision"
    if any(flow.dispatch(call).traits.is_custom for part in parts for call in flow.users(part)):
        return "a custom op needs an operand in a dense buffer"
    fastest = layouts[0].fastest_axis(shape_of(whole))
    for part, layout in zip(parts, layouts[1:], strict=True):
        if len(flow.readers[part]) > 1 and layout.fastest_axis(shape_of(part)) != fastest:
            return "another reader needs an operand in another layout"
    return None


def join(flow: Dataflow, moments: Sequence[Moment], ranges: Ranges) -> list[tuple[Concatenation, str | None]]:
    """The concatenations in order, each with why it must copy, or None if its parts can be written in place."""
    verdicts: list[tuple[Concatenation, str | None]] = []
    usage = live_bytes(ranges.values(), len(moments))
    peak = usage.max(initial=0)
    for time, call in _lone_calls(moments):
        if (concat := _concatenation(flow, call)) is None:
            continue
        if obstacle := _obstacle(flow, concat, ranges):
            verdicts.append((concat, obstacle))
            continue
        parts, whole = [ranges[part] for part in concat.parts], ranges.get(concat.whole)
        first, last = min(part.first for part in parts), max(live.last for live in (*parts, whole or parts[0]))
        joined = usage[first : last + 1].copy()
        for part in parts:
            joined[part.first - first : part.last - first + 1] -= typical(part.size)
        if whole:
            joined[: time - first] += typical(whole.size)
            joined[whole.last - first + 1 :] += typical(whole.size)
        if joined.max() > peak:
            verdicts.append((concat, "allocating its result earlier would raise the peak of memory"))
            continue
        usage[first : last + 1] = joined
        for part in parts:
            del ranges[part.memory]
        if whole:
            whole.first, whole.last, whole.has_parts = first, last, True
        verdicts.append((concat, None))
    return verdicts
