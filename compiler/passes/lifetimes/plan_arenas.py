"""Gives each temporary an offset in an arena. Those whose lives do not meet may share bytes.

    %t = mem.alloc    ->    %t = mem.view(%arena) {offset = 4096}

The textures that `pool-textures` has left are laid over the arena as well, at the target's pitch. Streamed weights get
arenas of their own, since they count against another budget.

Temporaries of open sizes share an arena with those that grow with the same symbols. They are packed at a small scale,
and at run time every offset is multiplied by the arena's stretch. So a plan takes only what the sizes so far need.
"""

import math
from dataclasses import replace

from texelc.compiler.builder.rounding import aligned, ceil_div
from texelc.compiler.ir.module import (
    body_of,
    generality_of,
    is_general,
    main_of,
    new_stretch,
    options_of,
    require,
    target_of,
)
from texelc.compiler.memory import placement
from texelc.compiler.memory.allocator import Block, pack
from texelc.compiler.memory.live_ranges import LiveRange, live_ranges, moments_of
from texelc.dialects import mem
from texelc.dialects.attributes import put, to_attribute
from texelc.dialects.bindings import ir
from texelc.dialects.layout import Layout
from texelc.runtime.common.byte_counts import format_size
from texelc.runtime.sizes.dim import Size, at, is_open, symbols_in, upper

SMALL_BYTES = 64 << 10
"""A temporary that never takes more gets all its capacity, and never has to move, unless there is a budget."""
SCALED_UNITS = 64
"""The largest temporary of an arena is packed at so many times the alignment, or fewer under a budget."""


def _growth(size: Size) -> frozenset[tuple[str, int]]:
    """Returns each symbol with the power of it that a size grows by."""
    greatest = {each.name: each.high for each in symbols_in([size])}
    vast = dict.fromkeys(greatest, 1 << 20)
    factors = {name: at(size, vast | {name: 1 << 21}) / max(1, at(size, vast)) for name in greatest}
    return frozenset((name, round(math.log2(max(1, factor)))) for name, factor in factors.items())


def _scaled(module: ir.Module, blocks: list[Block]) -> tuple[list[Block], Size]:
    """Returns the blocks at a small scale, and the stretch that gives each of them room."""
    units = SCALED_UNITS if options_of(module).memory_budget is None else SCALED_UNITS // 4
    scale = max(1, max(upper(block.size) for block in blocks) // (units * target_of(module).alignment))
    scaled = [replace(block, size=aligned(ceil_div(upper(block.size), scale), block.alignment)) for block in blocks]
    stretch = new_stretch(module, (ceil_div(big.size, small.size) for big, small in zip(blocks, scaled, strict=True)))
    return scaled, stretch


def _place(module: ir.Module, ranges: list[LiveRange], grows: bool) -> None:
    target = target_of(module)
    blocks = [placement.block_of(live, target) for live in ranges]
    limit, stretch = target.max_allocation, 1
    if not grows:
        blocks = [replace(block, size=upper(block.size)) for block in blocks]
    else:
        blocks, stretch = _scaled(module, blocks)
        limit = limit // upper(stretch) if generality_of(module).serves_all else 1 << 62
    packing = pack(blocks, max([limit, *(block.size for block in blocks)]))
    with ir.InsertionPoint.at_block_begin(body_of(main_of(module))):
        arenas = [mem.ArenaOp(mem.memref_type([size * stretch], "int8", Layout())).output for size in packing.arenas]
    for live, block, (arena, offset) in zip(ranges, blocks, packing.places, strict=True):
        alloc, pitch = live.memory.owner, placement.pitch_of(live, target)
        with ir.InsertionPoint(alloc), alloc.location:
            view = mem.ViewOp(arenas[arena], to_attribute(offset * stretch), to_attribute(pitch), live.memory.type)
        if is_open(live.size):
            put(view, mem.ROOM, block.size * stretch)
        live.memory.replace_all_uses_with(view.output)
        alloc.erase()


def _require_room(module: ir.Module) -> None:
    """No cascade can shrink a general plan, so it serves only the sizes that keep to the limits."""
    limit, budget, body = target_of(module).max_allocation, options_of(module).memory_budget, body_of(main_of(module))
    streamed = mem.streamed_arenas(body.operations)
    homes = [op.output for op in body.operations if isinstance(op, mem.ArenaOp | mem.ImageOp)]
    for size in map(mem.size_of, homes):
        complaint = f"it needs {format_size(upper(size))} at once, and the target allocates {format_size(limit)}"
        require(module, limit - size, complaint)
    if budget is not None:
        total = sum(mem.size_of(home) for home in homes if home not in streamed)
        complaint = f"it needs {format_size(upper(total))}, over the memory_budget, and a cascade needs fixed sizes"
        require(module, budget - total, complaint)


def run(module: ir.Module) -> None:
    groups: dict[object, list[LiveRange]] = {"streamed": [], frozenset(): []}
    small = SMALL_BYTES if options_of(module).memory_budget is None else 0
    for live in live_ranges(moments_of(main_of(module))).values():
        if isinstance(live.memory.owner, mem.AllocOp):
            growth = frozenset() if upper(live.size) <= small else _growth(live.size)
            groups.setdefault("streamed" if live.is_streamed else growth, []).append(live)
    for key, ranges in groups.items():
        _place(module, ranges, grows=key not in ("streamed", frozenset()))
    if is_general(module):
        _require_room(module)
