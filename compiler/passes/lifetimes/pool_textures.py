"""Lets textures whose lives do not meet share an image, on targets that cannot lay images over the arena.

    %t = mem.alloc : memref<..., texture>    ->    %t = mem.corner(%image)

The largest are placed first. Each takes the idle image of its format that needs the least growth, then the one with
the least waste, or a new image if growing would cost more. If folding all textures to one width packs clearly better,
they are folded so.
"""

from texelc.compiler.ir.dataflow import Dataflow
from texelc.compiler.ir.module import body_of, main_of, new_stretch, target_of
from texelc.compiler.memory import placement
from texelc.compiler.memory.live_ranges import live_ranges, moments_of
from texelc.dialects import mem
from texelc.dialects.bindings import ir
from texelc.dialects.layout import TEXEL, Layout
from texelc.dialects.types import shape_of


def run(module: ir.Module) -> None:
    ranges = live_ranges(moments_of(main_of(module))).values()
    images = placement.pool((live for live in ranges if isinstance(live.memory.owner, mem.AllocOp)), target_of(module))
    if not images:
        return
    flow = Dataflow(module)
    for image in reversed(images):
        height = new_stretch(module, (live.layout.image_size(shape_of(live.memory))[1] for live in image.tenants))
        with ir.InsertionPoint.at_block_begin(body_of(flow.main)):
            pooled = mem.ImageOp(mem.memref_type([height, image.width, TEXEL], image.dtype, Layout())).output
        for live in image.tenants:
            flow.retype(live.memory, live.layout)
            alloc = live.memory.owner
            with ir.InsertionPoint(alloc), alloc.location:
                live.memory.replace_all_uses_with(mem.CornerOp(pooled, live.memory.type).output)
            alloc.erase()
