"""How a tensor folds into an image."""

from dataclasses import replace
from math import prod

from texelc.compiler.builder.rounding import powers
from texelc.compiler.ir.dispatch import Dispatch
from texelc.dialects import nn
from texelc.dialects.custom import definition_of
from texelc.dialects.layout import TEXEL, Layout
from texelc.dialects.types import Shape, shape_of
from texelc.runtime.format.layouts import texel_axis
from texelc.runtime.format.target import Target
from texelc.runtime.sizes.dim import is_open, upper

_OPEN_WIDTH = 256


def fits(layout: Layout, shape: Shape, target: Target) -> bool:
    width, height = layout.image_size(shape)
    return upper(width) <= target.max_image_width and upper(height) <= target.max_image_height


def padded_width(width: int, target: Target) -> int:
    """The texels from one row to the next, in an image over the arena."""
    step = max(1, target.image_pitch_alignment)
    return -(-width // step) * step


def _with_rows(layout: Layout, axes: int, shape: Shape) -> Layout:
    """Gives a row of the image to each index of the first `axes` stored axes."""
    return replace(layout, width=max(1, prod(layout.stored_shape(shape)[axes:]) // TEXEL))


def _choose(natural: list[Layout], shape: Shape, target: Target) -> Layout | None:
    """The first natural fold that is legal and wastes little; else the elements wrap at a power of two."""
    if not target.max_image_width:
        return None
    texels = natural[0].elements(shape) // TEXEL
    widths = [1 << power for power in range((texels.bit_length() + 1) // 2, target.max_image_width.bit_length())]
    wrapped = [replace(natural[0], width=width) for width in (*widths, target.max_image_width)]
    legal = [layout for layout in natural + wrapped if fits(layout, shape, target)]

    def area(layout: Layout) -> int:
        over_arena = "image_from_buffer" in target.features and layout.space == "texture"
        return (padded_width(layout.width, target) if over_arena else layout.width) * layout.image_size(shape)[1]

    least = min(map(area, legal), default=0)
    return next((layout for layout in legal if area(layout) <= least * 1.15), None)


def _for_open_sizes(shape: Shape, axis: int, target: Target) -> Layout | None:
    """The elements wrap at a fixed width, so that only the height of the image follows the sizes."""
    layout = Layout("texture", (*(other for other in range(len(shape)) if other != axis), axis), axis, TEXEL)
    widths = powers(min(_OPEN_WIDTH, target.max_image_width), target.max_image_width)
    folds = (replace(layout, width=width) for width in widths)
    return next((fold for fold in folds if fits(fold, shape, target)), None)


def for_activation(shape: Shape, axis: int, target: Target) -> Layout | None:
    """Texels of four along `axis`. For NCHW: of width `W·C/4`, or else of the conventional width `W`."""
    if is_open(*shape):
        return _for_open_sizes(shape, axis, target)
    others = [other for other in range(len(shape)) if other != axis]
    side_by_side = _with_rows(Layout("texture", (*others, axis), axis, TEXEL), max(0, len(shape) - 2), shape)
    conventional = _with_rows(Layout("texture", (), axis, TEXEL), len(shape) - 1, shape)
    return _choose([side_by_side, conventional], shape, target)


def for_weight(shape: Shape, order: tuple[int, ...], axis: int, target: Target) -> Layout | None:
    """One row for each block of four output channels, which lie along `axis`."""
    layout = Layout("texture:weight", order, axis, TEXEL)
    return _choose([_with_rows(layout, order.index(axis) + 1, shape)], shape, target)


def writes_texels(writer: Dispatch, axis: int, result: int = 0) -> bool:
    """Tells whether a dispatch can store four neighbours along `axis` of one of its results at once."""
    if writer.anchor is not None and writer.traits.is_custom:
        output = definition_of(writer.anchor).outputs[result]
        return "texture" in output.layouts and axis == texel_axis(output.shape)
    if result or writer.traits.updates_result or writer.traits.gives_statistics or writer.has_loops or writer.has_gate:
        return False
    if isinstance(writer.anchor, nn.ConvOp):
        groups, per_group, inputs, *_ = shape_of(writer.anchor.weight)
        if groups > 1 and inputs > 1 and per_group % TEXEL:
            return False
    along = writer.computed_axis(axis, TEXEL)
    return along is not None and writer.channel_axis in (None, along)
