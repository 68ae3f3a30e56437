"""Gives each temporary an offset in an arena. Those whose lives do not meet may share bytes.

    %t = mem.alloc    ->    %t = mem.view(%arena) {offset = 4096}

The textures that `pool-textures` has left are laid over the arena as well, at the target's pitch.
"""

from math import lcm

from texelc.compiler import textures
from texelc.compiler.allocator import Block, pack
from texelc.compiler.diagnostics import node_name
from texelc.compiler.live_ranges import LiveRange, live_ranges
from texelc.compiler.module import body_of, main_of, target_of
from texelc.dialects import mem
from texelc.dialects.attributes import to_attribute
from texelc.dialects.bindings import ir
from texelc.dialects.layout import TEXEL, Layout
from texelc.dialects.types import dtype_of, itemsize, shape_of
from texelc.runtime.errors import UnsupportedError
from texelc.runtime.sizes import format_size
from texelc.runtime.target import Target


def _block(live: LiveRange, target: Target) -> tuple[Block, int]:
    """What a temporary takes of an arena, and its row pitch."""
    layout = mem.layout_of(live.memory)
    size, alignment, pitch = mem.size_of(live.memory), target.alignment, 0
    if layout.is_texture:
        texel = TEXEL * itemsize(dtype_of(live.memory))
        pitch = textures.padded_width(layout.width, target) * texel
        size = pitch * layout.image_size(shape_of(live.memory))[1]
        alignment = lcm(alignment, max(1, target.image_base_alignment) * texel)
    if size > target.max_allocation:
        raise UnsupportedError(
            f'the result of "{node_name(live.memory.owner)}" takes {format_size(size)}, '
            f"and the target allocates at most {format_size(target.max_allocation)} at once"
        )
    return Block(size, alignment, live.first, live.last), pitch


def run(module: ir.Module) -> None:
    main, target = main_of(module), target_of(module)
    ranges = [live for live in live_ranges(main) if isinstance(live.memory.owner, mem.AllocOp)]
    needs = [_block(live, target) for live in ranges]
    packing = pack([block for block, _ in needs], target.max_allocation)
    with ir.InsertionPoint.at_block_begin(body_of(main)):
        arenas = [mem.ArenaOp(mem.memref_type([size], "int8", Layout())).output for size in packing.arenas]
    for live, (_, pitch), (arena, offset) in zip(ranges, needs, packing.places, strict=True):
        alloc = live.memory.owner
        with ir.InsertionPoint(alloc), alloc.location:
            view = mem.ViewOp(arenas[arena], to_attribute(offset), to_attribute(pitch), live.memory.type)
        live.memory.replace_all_uses_with(view.output)
        alloc.erase()
