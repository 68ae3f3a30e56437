"""Where temporaries go: into a pool of images, or into arenas. The passes and the scheduler ask the same functions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from math import lcm

from texelc.compiler.memory import textures
from texelc.compiler.memory.allocator import Block, Packing, pack
from texelc.compiler.memory.live_ranges import LiveRange
from texelc.dialects.layout import TEXEL
from texelc.dialects.types import dtype_of, itemsize, shape_of
from texelc.runtime.format.target import Target
from texelc.runtime.sizes.dim import upper

COMMON_WIDTHS = (1024, 256)
"""Powers of two, so that finding a texel takes a shift and a mask."""
WORTH_FOLDING = 0.95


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
    return Block(size, lcm(target.alignment, base), live.first, live.last)


def arenas(ranges: Iterable[LiveRange], target: Target) -> Packing:
    return pack([block_of(live, target) for live in ranges], target.max_allocation)


def footprint(ranges: Sequence[LiveRange], target: Target) -> int:
    """The bytes of all images and arenas, with alignment and gaps."""
    return _bytes(pool(ranges, target)) + arenas((live for live in ranges if not is_pooled(live, target)), target).size
