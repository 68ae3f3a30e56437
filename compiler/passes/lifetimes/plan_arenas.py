"""Gives each temporary an offset in an arena. Those whose lives do not meet may share bytes.

    %t = mem.alloc    ->    %t = mem.view(%arena) {offset = 4096}

The textures that `pool-textures` has left are laid over the arena as well, at the target's pitch. Streamed weights get
arenas of their own, since they count against another budget.
"""

from texelc.compiler.ir.module import body_of, main_of, target_of
from texelc.compiler.memory import placement
from texelc.compiler.memory.live_ranges import LiveRange, live_ranges, moments_of
from texelc.dialects import mem
from texelc.dialects.attributes import to_attribute
from texelc.dialects.bindings import ir
from texelc.dialects.layout import Layout
from texelc.runtime.format.target import Target


def _place(ranges: list[LiveRange], main: ir.OpView, target: Target) -> None:
    packing = placement.arenas(ranges, target)
    with ir.InsertionPoint.at_block_begin(body_of(main)):
        arenas = [mem.ArenaOp(mem.memref_type([size], "int8", Layout())).output for size in packing.arenas]
    for live, (arena, offset) in zip(ranges, packing.places, strict=True):
        alloc, pitch = live.memory.owner, placement.pitch_of(live, target)
        with ir.InsertionPoint(alloc), alloc.location:
            view = mem.ViewOp(arenas[arena], to_attribute(offset), to_attribute(pitch), live.memory.type)
        live.memory.replace_all_uses_with(view.output)
        alloc.erase()


def run(module: ir.Module) -> None:
    main, target = main_of(module), target_of(module)
    ranges = [live for live in live_ranges(moments_of(main)).values() if isinstance(live.memory.owner, mem.AllocOp)]
    _place([live for live in ranges if live.is_streamed], main, target)
    _place([live for live in ranges if not live.is_streamed], main, target)
