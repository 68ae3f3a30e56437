"""Pools over sliding windows, and their inverses."""

import operator
from collections.abc import Sequence
from math import prod
from typing import Any

from texelc.compiler.importer.lowering import scalars as s
from texelc.compiler.importer.lowering import values
from texelc.compiler.importer.lowering.indices import along
from texelc.compiler.importer.lowering.registry import (
    Site,
    check,
    check_rank,
    check_shape,
    numbers,
    op,
    require_constants,
)
from texelc.compiler.importer.lowering.scalars import Scalar, as_scalar, select
from texelc.compiler.importer.lowering.scattering import as_matrices, scatter
from texelc.compiler.importer.lowering.values import Reader, Value, cast, dtype_of, indexed, pointwise, size_of, widened
from texelc.compiler.importer.ops.reductions import lp_norm
from texelc.compiler.importer.ops.windows import Window, per_axis, window
from texelc.compiler.importer.reading.limits import checked_shape
from texelc.compiler.ir import tensors
from texelc.runtime.common.errors import UnsupportedError
from texelc.runtime.sizes.dim import lower, upper


def _window(x: Value, attributes: dict[str, Any]) -> Window:
    check_rank(x, "the input", 3)
    return window(x.shape[2:], **attributes)


def _pool(x: Value, kind: str, geometry: Window) -> Value:
    shape = checked_shape((*x.shape[:2], *geometry.output))
    if not (size_of(x) and prod(shape)):
        return values.full(shape, 0, dtype_of(x))
    if {*geometry.kernel, *geometry.strides} == {1} and not any(geometry.before) and shape == x.shape:
        return x
    attributes = {"kind": kind, "kernel": geometry.kernel, **geometry.attributes}
    return tensors.build("nn.pool", shape, dtype_of(x), [values.tensor(x)], **attributes)


def _peak_indices(x: Value, peaks: Value, geometry: Window, column_major: int) -> Value:
    space, taps = x.shape[2:], prod(geometry.kernel)
    order = -1 if column_major else 1

    def body(at: list[Scalar], read: Reader, read_peak: Reader) -> Scalar:
        peak = read_peak(*at)

        def turn(tap: Scalar, found: Scalar) -> list[Scalar]:
            source = geometry.source(at[2:], tap)
            element = read(*at[:2], *source)
            hit = (found < 0) & s.inside(source, space) & (element.eq(peak) | s.is_nan(element))
            return [select(hit, s.ravel([*at[:2], *source[::order]], (*x.shape[:2], *space[::order])), found)]

        return s.loop(taps, [as_scalar(-1, "int32")], turn)[0]

    return indexed(peaks.shape, "int64", body, x, peaks, turns=taps)


@op("MaxPool")
def max_pool(x: Value, *, storage_order: int = 0, site: Site, **attributes: Any) -> list[Value]:
    geometry = _window(x, attributes)
    peaks = cast(_pool(cast(x, "int16") if dtype_of(x) == "uint8" else x, "max", geometry), dtype_of(x))
    return [peaks, _peak_indices(x, peaks, geometry, storage_order)] if site.wants(1) else [peaks]


def _tap_counts(size: int, geometry: Window, axis: int, include_pad: int) -> Value:
    """How many taps of each window along one axis count. Those past the padding never do."""
    before, dilation = geometry.before[axis], geometry.dilations[axis]
    low, high = (0, before + size + geometry.after[axis]) if include_pad else (before, before + size)

    last = (geometry.output[axis] - 1) * geometry.strides[axis] + (geometry.kernel[axis] - 1) * dilation
    if upper(low) == 0 and lower(high - 1 - last) >= 0:
        return values.full((), geometry.kernel[axis], "int32")

    def body(at: list[Scalar]) -> Scalar:
        def taps_below(limit: int) -> Scalar:
            distance = s.maximum(limit - at[0] * geometry.strides[axis], 0)
            return s.minimum((distance + (dilation - 1)) // dilation, geometry.kernel[axis])

        return taps_below(high) - taps_below(low)

    counts = indexed([geometry.output[axis], *[1] * (len(geometry.output) - axis - 1)], "int32", body)
    return counts if (count := values.uniform(counts)) is None else values.full((), count, "int32")


@op("AveragePool")
def average_pool(x: Value, *, count_include_pad: int = 0, **attributes: Any) -> Value:
    geometry = _window(x, attributes)
    if count_include_pad and any(dilation > 1 for dilation in geometry.dilations) and geometry.overhangs(x.shape[2:]):
        raise UnsupportedError(
            "ONNX's tests and onnxruntime disagree on the divisor of a dilated window that ceil_mode puts past the "
            "padding: set count_include_pad to 0, or pad the input explicitly"
        )
    sums = _pool(widened(x), "sum", geometry)
    divisor: Value = values.full((), 1, dtype_of(sums))
    for axis, size in enumerate(x.shape[2:]):
        divisor = pointwise(operator.mul, divisor, _tap_counts(size, geometry, axis, count_include_pad))
    return pointwise(operator.truediv, sums, divisor, dtype=dtype_of(x))


def whole_window_average(x: Value, **attributes: Any) -> Value:
    """Divides by the size of the kernel, even where `ceil_mode` puts a window past the padding."""
    geometry = _window(x, attributes)
    return pointwise(lambda total: total / prod(geometry.kernel), _pool(x, "sum", geometry))


@op("LpPool")
def lp_pool(x: Value, *, p: int = 2, **attributes: Any) -> Value:
    geometry = _window(x, attributes)
    return cast(lp_norm(x, p, lambda powers: _pool(powers, "sum", geometry)), dtype_of(x))


@op("MaxUnpool")
def max_unpool(
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    check_rank(x, "the input", 3)
    check_shape(indices, "indices", x.shape)
    rank = len(x.shape) - 2
    kernel, strides = per_axis("kernel_shape", kernel_shape, rank, 1), per_axis("strides", strides, rank, 1)
    pads = per_axis("pads", pads, 2 * rank, 0)
    space = [(size - 1) * strides[i] + kernel[i] - sum(pads[i::rank]) for i, size in enumerate(x.shape[2:])]
    shape = checked_shape(numbers(output_shape) or (*x.shape[:2], *space))
    positions = values.cast(along(prod(shape), from_end=False).all_of(indices), "int32")
    positions, updates = (as_matrices(each, 0, len(x.shape)) for each in (positions, x))
    return values.reshape(scatter(values.full((1, prod(shape), 1), 0, dtype_of(x)), positions, updates, "set"), shape)


@op("Col2Im")
def col2im(x: Value, image_shape: Value, block_shape: Value, **attributes: Any) -> Value:
    require_constants(image_shape, block_shape)
    check_rank(x, "the input", 3, 3)
    space = checked_shape(numbers(image_shape))
    geometry = window(space, numbers(block_shape), **attributes)
    taps = prod(geometry.kernel)
    check(x.shape[1] % taps == 0 and x.shape[2] == prod(geometry.output), "the blocks do not tile the image")

    def body(at: list[Scalar], read: Reader) -> Scalar:
        def turn(tap: Scalar, total: Scalar) -> list[Scalar]:
            axes = zip(at[2:], s.unravel(tap, geometry.kernel), geometry.dilations, geometry.before, strict=True)
            starts = [(coord + before - step * dilation).cast("int32") for coord, step, dilation, before in axes]
            blocks = [
                select((start % stride).eq(0), start / stride, -1)
                for start, stride in zip(starts, geometry.strides, strict=True)
            ]
            element = read(at[0], at[1] * taps + tap, s.ravel(blocks, geometry.output))
            return [select(s.inside(blocks, geometry.output), total + element, total)]

        return s.loop(taps, [as_scalar(0, s.wide(dtype_of(x)))], turn)[0]

    return indexed((x.shape[0], x.shape[1] // taps, *space), dtype_of(x), body, x, turns=taps)
