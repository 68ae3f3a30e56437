"""Lets textures whose lives do not meet share an image, on targets that cannot lay images over the arena.

    %t = mem.alloc : memref<..., texture>    ->    %t = mem.corner(%image)

The largest are placed first. Each takes the idle image of its format that needs the least growth, then the one with
the least waste, or a new image if growing would cost more. If folding all textures to one width packs clearly better,
they are folded so.
"""

from dataclasses import dataclass, field, replace

from texelc.compiler import textures
from texelc.compiler.dispatch import Dataflow
from texelc.compiler.live_ranges import LiveRange, live_ranges
from texelc.compiler.module import body_of, target_of
from texelc.dialects import mem
from texelc.dialects.bindings import ir
from texelc.dialects.layout import TEXEL, Layout
from texelc.dialects.types import dtype_of, itemsize, shape_of
from texelc.runtime.target import Target

COMMON_WIDTHS = (1024, 256)
"""Powers of two, so that finding a texel takes a shift and a mask."""
WORTH_FOLDING = 0.95


@dataclass
class _Image:
    dtype: str
    width: int = 0
    height: int = 0
    tenants: list[tuple[LiveRange, Layout]] = field(default_factory=list)
    busy: int = 0
    """One bit for each step at which it is taken."""


def _pool(ranges: list[LiveRange], layouts: list[Layout], target: Target) -> list[_Image]:
    images: list[_Image] = []
    for live, layout in sorted(zip(ranges, layouts, strict=True), key=lambda entry: -mem.size_of(entry[0].memory)):
        dtype, (width, height) = dtype_of(live.memory), layout.image_size(shape_of(live.memory))
        steps = (1 << live.last + 1) - (1 << live.first)

        def cost(image: _Image) -> tuple[int, int]:
            grown = max(image.width, width) * max(image.height, height)
            too_large = grown * TEXEL * itemsize(dtype) > target.max_allocation
            return grown if too_large else grown - image.width * image.height, grown

        idle = [image for image in images if image.dtype == dtype and not image.busy & steps]
        image = min([*idle, _Image(dtype)], key=cost)
        if not image.tenants:
            images.append(image)
        image.width, image.height = max(image.width, width), max(image.height, height)
        image.tenants.append((live, layout))
        image.busy |= steps
    return images


def _bytes(images: list[_Image]) -> int:
    return sum(image.width * image.height * TEXEL * itemsize(image.dtype) for image in images)


def _refolded(memory: ir.Value, width: int, target: Target) -> Layout:
    layout, shape = mem.layout_of(memory), shape_of(memory)
    folded = replace(layout, width=min(width, layout.elements(shape) // TEXEL))
    return folded if textures.fits(folded, shape, target) else layout


def run(module: ir.Module) -> None:
    target = target_of(module)
    if "image_from_buffer" in target.features:
        return
    flow = Dataflow(module)
    ranges = [live for live in live_ranges(flow.main) if mem.layout_of(live.memory).is_texture]
    best = _pool(ranges, [mem.layout_of(live.memory) for live in ranges], target)
    for width in COMMON_WIDTHS:
        folded = _pool(ranges, [_refolded(live.memory, width, target) for live in ranges], target)
        best = folded if _bytes(folded) < _bytes(best) * WORTH_FOLDING else best
    for image in reversed(best):
        with ir.InsertionPoint.at_block_begin(body_of(flow.main)):
            pooled = mem.ImageOp(mem.memref_type([image.height, image.width, TEXEL], image.dtype, Layout())).output
        for live, layout in image.tenants:
            flow.retype(live.memory, layout)
            alloc = live.memory.owner
            with ir.InsertionPoint(alloc), alloc.location:
                live.memory.replace_all_uses_with(mem.CornerOp(pooled, live.memory.type).output)
            alloc.erase()
