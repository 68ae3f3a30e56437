"""Checks the memory plan, sharing no logic with the passes that made it. It changes nothing.

Temporaries that are live together must not overlap, and each must meet the target's limits and alignments. Drivers
do not all enforce those, so a mistake would otherwise show only on a user's board.
"""

from collections.abc import Iterator

from texelc.compiler import ops
from texelc.compiler.diagnostics import PassError
from texelc.compiler.module import body_of, main_of, target_of
from texelc.dialects import mem
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.layout import TEXEL
from texelc.dialects.types import dtype_of, itemsize, shape_of
from texelc.runtime.target import Target


def _complaints(op: ir.OpView, target: Target) -> Iterator[str]:
    if isinstance(op, mem.AllocOp):
        yield "has no place"
    if isinstance(op, mem.ArenaOp | mem.ImageOp) and mem.size_of(op.output) > target.max_allocation:
        yield "exceeds the target's largest allocation"
    if isinstance(op, mem.ViewOp) and get(op, "offset") % target.alignment:
        yield f"is not aligned to {target.alignment} bytes"
    if not isinstance(op, mem.ViewOp | mem.CornerOp) or not mem.layout_of(op.output).is_texture:
        return
    width, height = mem.layout_of(op.output).image_size(shape_of(op.output))
    if width > target.max_image_width or height > target.max_image_height:
        yield "exceeds the target's largest image"
    if isinstance(op, mem.ViewOp):
        texel = TEXEL * itemsize(dtype_of(op.output))
        if "image_from_buffer" not in target.features:
            yield "is an image over the arena, which the target lacks"
        if get(op, "pitch") % (texel * max(1, target.image_pitch_alignment)):
            yield f"has a pitch that is no multiple of {target.image_pitch_alignment} pixels"
        if get(op, "offset") % (texel * max(1, target.image_base_alignment)):
            yield f"has a base that is no multiple of {target.image_base_alignment} pixels"


def _extent(op: ir.OpView) -> tuple[ir.Value, int, int]:
    """The arena or image that a temporary lies in, and from where to where."""
    if isinstance(op, mem.CornerOp):
        return op.image, 0, 1
    return op.arena, get(op, "offset"), get(op, "offset") + op.size


def run(module: ir.Module) -> None:
    target, body = target_of(module), list(body_of(main_of(module)).operations)
    for op in body:
        for complaint in _complaints(op, target):
            raise PassError(op, f"'{ops.name_of(op)}' {complaint}")
    last_use = {value: op for op in body for value in op.operands}
    live: dict[ir.Value, tuple[ir.Value, int, int]] = {}
    for op in body:
        temporaries = [value for value in op.operands if isinstance(value.owner, mem.ViewOp | mem.CornerOp)]
        for value in temporaries:
            if value not in live:
                home, start, end = _extent(value.owner)
                if any(start < until and since < end and home == other for other, since, until in live.values()):
                    raise PassError(value.owner, "overlaps memory that is still live")
                live[value] = home, start, end
        for value in temporaries:
            if last_use[value] == op:
                live.pop(value, None)
