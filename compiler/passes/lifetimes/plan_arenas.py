"""Gives each temporary an offset in an arena. Those whose lives do not meet may share bytes.

    %t = mem.alloc    ->    %t = mem.view(%arena) {offset = 4096}

The textures that `pool-textures` has left are laid over the arena as well, at the target's pitch. Streamed weights get
arenas of their own, since they count against another budget.

Temporaries of open sizes share an arena with those that grow with the same symbols. They are packed at a small scale,
and at run time every offset is multiplied by the arena's stretch. So a plan takes only what the sizes so far need.
"""

from texelc.compiler.ir.module import (
    body_of,
    budget_of,
    is_general,
    main_of,
    new_stretch,
    require,
    target_of,
)
from texelc.compiler.memory import placement
from texelc.compiler.memory.live_ranges import live_ranges, moments_of
from texelc.dialects import mem
from texelc.dialects.attributes import put, to_attribute
from texelc.dialects.bindings import ir
from texelc.dialects.layout import Layout
from texelc.runtime.common.byte_counts import format_size
from texelc.runtime.sizes.dim import is_open, upper


def _place(module: ir.Module, group: placement.Group) -> None:
    target, packing = target_of(module), group.packing
    stretch = new_stretch(module, group.needs) if group.needs else 1
    with ir.InsertionPoint.at_block_begin(body_of(main_of(module))):
        arenas = [mem.ArenaOp(mem.memref_type([size * stretch], "int8", Layout())).output for size in packing.arenas]
    for live, block, (arena, offset) in zip(group.ranges, group.blocks, packing.places, strict=True):
        alloc, pitch = live.memory.owner, placement.pitch_of(live, target)
        with ir.InsertionPoint(alloc), alloc.location:
            view = mem.ViewOp(arenas[arena], to_attribute(offset * stretch), to_attribute(pitch), live.memory.type)
        if is_open(live.size):
            put(view, mem.ROOM, block.size * stretch)
        live.memory.replace_all_uses_with(view.output)
        alloc.erase()


def _require_room(module: ir.Module) -> None:
    """A general plan serves only the sizes that keep to the limits."""
    limit, budget, body = target_of(module).max_allocation, budget_of(module), body_of(main_of(module))
    streamed = mem.streamed_arenas(body.operations)
    homes = [op.output for op in body.operations if isinstance(op, mem.ArenaOp | mem.ImageOp)]
    for size in map(mem.size_of, homes):
        complaint = f"it needs {format_size(upper(size))} at once, and the target allocates {format_size(limit)}"
        require(module, limit - size, complaint)
    if budget is not None:
        total = sum(mem.size_of(home) for home in homes if home not in streamed)
        complaint = f"it needs {format_size(upper(total))}, over the memory_budget"
        require(module, budget - total, complaint)


def run(module: ir.Module) -> None:
    ranges = live_ranges(moments_of(main_of(module))).values()
    for group in placement.groups(module, (live for live in ranges if isinstance(live.memory.owner, mem.AllocOp))):
        _place(module, group)
    if is_general(module):
        _require_room(module)
