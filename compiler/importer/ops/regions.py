"""Ops that interpolate a picture at computed places: RoiAlign and DeformConv."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from texelc.compiler.importer.lowering import scalars as s
from texelc.compiler.importer.lowering import values
from texelc.compiler.importer.lowering.indices import along
from texelc.compiler.importer.lowering.registry import Site, check, check_choice, check_rank, check_shape, op
from texelc.compiler.importer.lowering.scalars import Scalar, select
from texelc.compiler.importer.lowering.values import Reader, Value, dtype_of, indexed, reshape
from texelc.compiler.importer.ops.convolution import add_bias
from texelc.compiler.importer.ops.linear import multiply
from texelc.compiler.importer.ops.windows import window

_UNROLLED_SAMPLES = 2
_MAX_SAMPLES = 1 << 12
"""A bin takes at most so many samples along an axis, however large its region claims to be."""


def _terms(read: Reader, outer: Sequence[Scalar], places: Sequence[Scalar], space: Sequence[int]) -> list[Scalar]:
    """Returns each neighbour of a place times its weight in linear interpolation. One outside the picture gives 0."""
    axes = []
    for place, size in zip(places, space, strict=True):
        base = s.floor(place)
        index = s.clip(base, -2, size).cast("index")
        axes.append([(index, 1 - (place - base)), (index + 1, place - base)])
    terms = []
    for corner in itertools.product(*axes):
        indices, weights = zip(*corner, strict=True)
        term = functools.reduce(operator.mul, weights) * s.widen(read(*outer, *indices))
        terms.append(select(s.inside(indices, space), term, 0))
    return terms


@op("RoiAlign")
def roi_align(
    x: Value,
    regions: Value,
    pictures: Value,
    *,
    coordinate_transformation_mode: str = "",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    site: Site,
) -> Value:
    transform = coordinate_transformation_mode or ("half_pixel" if site.opset >= 16 else "output_half_pixel")
    check_choice("coordinate_transformation_mode", transform, ("half_pixel", "output_half_pixel"))
    check_choice("mode", mode, ("avg", "max"))
    check_rank(x, "the input", 4, 4)
    check_rank(pictures, "batch_indices", 1, 1)
    check_shape(regions, "rois", (*pictures.shape, 4))
    check(min(output_height, output_width) > 0 and 0 <= sampling_ratio <= _MAX_SAMPLES, "has invalid sizes")
    space, bins, shift = x.shape[2:], (output_height, output_width), 0.5 * (transform == "half_pixel")
    combine, dtype = operator.add if mode == "avg" else s.maximum, s.wide(dtype_of(x))
    allowed = along(x.shape[0], from_end=False).for_tensor(pictures)

    def body(at: list[Scalar], read: Reader, read_region: Reader, read_picture: Reader) -> Scalar:
        left, top, right, bottom = (s.widen(read_region(at[0], edge)) * spatial_scale - shift for edge in range(4))
        lengths = [length if shift else s.maximum(length, 1) for length in (bottom - top, right - left)]
        steps = [length / count for length, count in zip(lengths, bins, strict=True)]
        counts: list[Any] = [sampling_ratio or s.clip(s.ceil(step), 0, _MAX_SAMPLES).cast("int32") for step in steps]
        outer = s.clip(allowed.checked(read_picture(at[0])), 0, x.shape[0] - 1).cast("index"), at[1]

        def sample(*numbers: s.Operand) -> Scalar:
            axes = zip((top, left), at[2:], steps, numbers, counts, strict=True)
            places = [
                a + step * coord + step * (s.as_scalar(n, dtype) + 0.5) / count for a, coord, step, n, count in axes
            ]
            is_near = [(place >= -1) & (place <= size) for place, size in zip(places, space, strict=True)]
            nearest = [s.clip(place, 0, size - 1) for place, size in zip(places, space, strict=True)]
            return select(is_near[0] & is_near[1], functools.reduce(combine, _terms(read, outer, nearest, space)), 0)

        total = counts[0] * counts[1]
        if 0 < sampling_ratio <= _UNROLLED_SAMPLES:
            result = functools.reduce(combine, itertools.starmap(sample, itertools.product(*map(range, counts))))
        else:
            start = s.as_scalar(0 if mode == "avg" else -math.inf, dtype)
            (result,) = s.loop(
                total, [start], lambda n, so_far: [combine(so_far, sample(n / counts[1], n % counts[1]))]
            )
        samples = s.as_scalar(total, dtype)
        return select(samples > 0, result / samples if mode == "avg" else result, 0)

    shape = (*pictures.shape, x.shape[1], *bins)
    return indexed(shape, dtype_of(x), body, x, regions, pictures, turns=(sampling_ratio or _MAX_SAMPLES) ** 2)


@op("DeformConv")
def deform_conv(
    x: Value,
    weight: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    offset_group: int = 1,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    """It gathers the taps of each window, and then multiplies them by the weight."""
    check_rank(x, "the input", 3, 5)
    check_rank(weight, "the weight", len(x.shape), len(x.shape))
    (batch, channels, *space), filters, taps = x.shape, weight.shape[0], math.prod(weight.shape[2:])
    check(tuple(kernel_shape) in ((), weight.shape[2:]), f"kernel_shape is not that of the weight {list(weight.shape)}")
    fits = min(group, offset_group) > 0 and weight.shape[1] * group == channels
    check(fits and filters % group == channels % offset_group == 0, f"{channels} channels do not fit its groups")
    geometry = window(tuple(space), weight.shape[2:], dilations=dilations, pads=pads, strides=strides)
    check_shape(offset, "the offset", (batch, offset_group * taps * len(space), *geometry.output))
    mask = values.full((batch, offset_group * taps, *geometry.output), 1, dtype_of(x)) if mask is None else mask
    check_shape(mask, "the mask", (batch, offset_group * taps, *geometry.output))

    def tap(at: list[Scalar], read: Reader, read_offset: Reader, read_mask: Reader) -> Scalar:
        number, pixel = at[1] // (channels // offset_group) * taps + at[2], at[3:]
        regular = enumerate(geometry.source(pixel, at[2]))
        places = [s.widen(read_offset(at[0], number * len(space) + axis, *pixel)) + place for axis, place in regular]
        return functools.reduce(operator.add, _terms(read, at[:2], places, space)) * read_mask(at[0], number, *pixel)

    gathered = indexed((batch, channels, taps, *geometry.output), dtype_of(x), tap, x, offset, mask)
    depth, pixels = channels // group * taps, math.prod(geometry.output)
    sums = multiply(reshape(weight, (group, filters // group, depth)), reshape(gathered, (batch, group, depth, pixels)))
    return add_bias(reshape(sums, (batch, filters, *geometry.output)), bias)
