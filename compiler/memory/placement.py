"""Where temporaries go: into a pool of images, or into arenas. The passes and the scheduler ask the same functions."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from texelc.compiler.builder.rounding import aligned, ceil_div
from texelc.compiler.ir.module import generality_of, options_of, planned, target_of
from texelc.compiler.memory import textures
from texelc.compiler.memory.allocator import Block, Packing, pack
from texelc.compiler.memory.live_ranges import LiveRange
from texelc.dialects.bindings import ir
from texelc.dialects.layout import TEXEL
from texelc.dialects.types import dtype_of, itemsize, shape_of
from texelc.runtime.format.target import Target
from texelc.runtime.sizes.dim import Size, at, symbols_in, upper

COMMON_WIDTHS = (1024, 256)
"""Powers of two, so that finding a texel takes a shift and a mask."""
WORTH_FOLDING = 0.95
SMALL_BYTES = 64 << 10
"""A temporary that never takes more gets all its capacity, and never has to move, unless memory is to be saved."""
SCALED_UNITS, BUDGET_UNITS, TIGHT_UNITS = 64, 16, 512
"""The largest temporary of a group is packed at so many times the alignment. With few, a budget leaves room for a
state at small sizes. With many, little is lost at the sizes that are planned for, as stripes need."""


@dataclass
class Image:
    dtype: str
    width: int = 0
    height: int = 0
    tenants: list[LiveRange] = field(default_factory=list)
    busy: int = 0
    """One bit for each moment at which it is taken."""


def is_pooled(live: LiveRange, target: Target) -> bool:
    return live.layout.is_texture and "image_from_buffer" not in target.features


def _pool(ranges: Sequence[LiveRange], target: Target) -> list[Image]:
    def precedence(live: LiveRange) -> tuple:
        return -upper(live.size), live.first, live.last, live.layout.width, dtype_of(live.memory)

    images: list[Image] = []
    for live in sorted(ranges, key=precedence):
        dtype, (width, height) = dtype_of(live.memory), map(upper, live.layout.image_size(shape_of(live.memory)))
        moments = (1 << live.last + 1) - (1 << live.first)

        def cost(image: Image) -> tuple[int, int]:
            grown = max(image.width, width) * max(image.height, height)
            too_large = grown * TEXEL * itemsize(dtype) > target.max_allocation
            return grown if too_large else grown - image.width * image.height, grown

        idle = [image for image in images if image.dtype == dtype and not image.busy & moments]
        image = min([*idle, Image(dtype)], key=cost)
        if not image.tenants:
            images.append(image)
        image.width, image.height = max(image.width, width), max(image.height, height)
        image.tenants.append(live)
        image.busy |= moments
    return images


def _bytes(images: Iterable[Image]) -> int:
    return sum(image.width * image.height * TEXEL * itemsize(image.dtype) for image in images)


def _refolded(live: LiveRange, width: int, target: Target) -> LiveRange:
    shape = shape_of(live.memory)
    folded = replace(live.layout, width=min(width, upper(live.layout.elements(shape)) // TEXEL))
    refolded = replace(live, layout=folded)
    return refolded if textures.fits(folded, shape, target) and upper(refolded.size) <= target.max_allocation else live


def pool(ranges: Iterable[LiveRange], target: Target) -> list[Image]:
    """The images for the textures that cannot lie over an arena. A tenant may come back folded to another width."""
    pooled = [live for live in ranges if is_pooled(live, target)]
    best = _pool(pooled, target)
    for width in COMMON_WIDTHS:
        folded = _pool([_refolded(live, width, target) for live in pooled], target)
        best = folded if _bytes(folded) < _bytes(best) * WORTH_FOLDING else best
    return best


def pitch_of(live: LiveRange, target: Target) -> int:
    """The bytes from one row of an image over the arena to the next. A buffer has none."""
    if not live.layout.is_texture:
        return 0
    return textures.padded_width(live.layout.width, target) * TEXEL * itemsize(dtype_of(live.memory))


def block_of(live: LiveRange, target: Target) -> Block:
    """What a temporary takes of an arena, or of an image of its own."""
    if not live.layout.is_texture or is_pooled(live, target):
        return Block(live.size, target.alignment, live.first, live.last)
    base = max(1, target.image_base_alignment) * TEXEL * itemsize(dtype_of(live.memory))
    size = pitch_of(live, target) * live.layout.image_size(shape_of(live.memory))[1]
    return Block(size, math.lcm(target.alignment, base), live.first, live.last)


def arenas(ranges: Iterable[LiveRange], target: Target) -> Packing:
    return pack([block_of(live, target) for live in ranges], target.max_allocation)


def _growth(size: Size) -> frozenset[tuple[str, int]]:
    """Returns each symbol with the power of it that a size grows by."""
    vast = {each.name: 1 << 20 for each in symbols_in([size])}
    factors = {name: at(size, vast | {name: 1 << 21}) / max(1, at(size, vast)) for name in vast}
    return frozenset((name, round(math.log2(max(1, factor)))) for name, factor in factors.items())


@dataclass(frozen=True)
class Group:
    """Temporaries that grow alike. They are packed at a small scale, and a *stretch* multiplies every offset."""

    ranges: list[LiveRange]
    blocks: list[Block]
    needs: list[Size]
    """The stretch must be at least each of these."""
    packing: Packing


def _group(module: ir.Module, ranges: list[LiveRange], grows: bool, units: int) -> Group:
    target = target_of(module)
    full, limit = [block_of(live, target) for live in ranges], target.max_allocation
    sizes = [planned(module, each.size) if grows and units == TIGHT_UNITS else upper(each.size) for each in full]
    blocks, needs = [replace(each, size=size) for each, size in zip(full, sizes, strict=True)], []
    if grows:
        scale = max(1, max(sizes) // (units * target.alignment))
        blocks = [replace(each, size=aligned(max(1, ceil_div(each.size, scale)), each.alignment)) for each in blocks]
        needs = [ceil_div(big.size, small.size) for big, small in zip(full, blocks, strict=True)]
        limit = limit // max(1, *map(upper, needs)) if generality_of(module).serves_all else 1 << 62
    return Group(ranges, blocks, needs, pack(blocks, max([limit, *(each.size for each in blocks)])))


def groups(module: ir.Module, ranges: Iterable[LiveRange]) -> list[Group]:
    """Returns the streamed weights, the temporaries that keep their places, and each kind that grows."""
    options, ranges = options_of(module), list(ranges)
    is_tight = options.optimize == "size" or any(live.layout.ring for live in ranges)
    units = TIGHT_UNITS if is_tight else SCALED_UNITS if options.memory_budget is None else BUDGET_UNITS
    kinds: dict[object, list[LiveRange]] = {"streamed": [], frozenset(): []}
    for live in ranges:
        growth = frozenset() if upper(live.size) <= SMALL_BYTES * (units == SCALED_UNITS) else _growth(live.size)
        kinds.setdefault("streamed" if live.is_streamed else growth, []).append(live)
    return [_group(module, own, kind not in ("streamed", frozenset()), units) for kind, own in kinds.items()]


def footprint(module: ir.Module, ranges: Sequence[LiveRange]) -> int:
    """Returns the bytes of all images and arenas at the sizes that are planned for, with alignment and gaps."""
    target = target_of(module)
    in_arenas = groups(module, (live for live in ranges if not is_pooled(live, target)))
    sizes = (each.packing.size * max([1, *(planned(module, need) for need in each.needs)]) for each in in_arenas)
    return _bytes(pool(ranges, target)) + sum(sizes)
