"""Resize. Each axis has a small table of where it reads, which folds unless `roi` is computed."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from texelc.compiler.importer.lowering import scalars as s
from texelc.compiler.importer.lowering import values
from texelc.compiler.importer.lowering.registry import (
    axes_of,
    check,
    check_choice,
    check_shape,
    numbers,
    op,
    require_constants,
)
from texelc.compiler.importer.lowering.scalars import Scalar, select
from texelc.compiler.importer.lowering.values import Reader, Value, dtype_of, indexed, pointwise, replaced
from texelc.compiler.importer.reading.limits import MAX_FOLDED
from texelc.dialects.types import is_float
from texelc.dialects.typical import typical
from texelc.runtime.sizes.dim import NotGeneral, common_factor, holds, is_open, lower, symbols_in, upper
from texelc.runtime.sizes.dim import at as formula_at

_CROP = "tf_crop_and_resize"
_TRANSFORMS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
    _CROP,
)
_ROUNDING: dict[str, Callable[[Scalar], Scalar]] = {
    "round_prefer_floor": lambda x: s.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: s.floor(x + 0.5),
    "floor": s.floor,
    "ceil": s.ceil,
}
_BY_LENGTH = ("align_corners", "half_pixel_symmetric", _CROP)
_UNROLLED_TAPS = 4
_EXACT_IN_FLOAT32 = 1 << 24


@dataclass(frozen=True)
class _Axis:
    """The scale is `more / less`. A ratio of sizes stays a ratio, in float64, so that ties are exact.

    A given scale is applied in float32, its own type: 0.6 then means 0.6, and not a little more.
    """

    number: int
    size: int
    length: int
    more: float
    less: float
    dtype: str

    @property
    def scale(self) -> float:
        """If the ratio is open, this is its typical value."""
        return typical(self.more) / typical(self.less)  # type: ignore[arg-type]

    @property
    def is_kept(self) -> bool:
        return not self.more - self.less

    def follows_sizes(self, transform: str) -> bool:
        """Returns whether the place of an output element in the input depends on an open size."""
        return is_open(self.more, self.less) or (transform in _BY_LENGTH and is_open(self.size, self.length))

    def clamp(self, index: Scalar) -> Scalar:
        return s.clip(index, 0, self.size - 1)


Tables = dict[_Axis, Value]
"""For each axis, there is a number for each output element."""


def _scaled_lengths(sizes: np.ndarray, scale: float) -> np.ndarray:
    """Multiplies in float32, as onnxruntime does, as far as that type holds every whole number."""
    exact = sizes * np.float64(np.float32(scale))
    is_small = np.maximum(sizes, exact) <= _EXACT_IN_FLOAT32
    return np.floor(np.where(is_small, exact.astype(np.float32), exact))


def _possible_values(size: int) -> np.ndarray:
    """Returns every value that an open size may take. Of a formula of one symbol, it leaves out those in between."""
    symbol, *others = symbols_in([size])
    low, high = (lower(size), upper(size)) if others else (symbol.low, symbol.high)
    if high - low > _EXACT_IN_FLOAT32:
        raise NotGeneral(f"the size {size} has too many values to be scaled")
    numbers: Any = np.arange(low, high + 1)
    return numbers if others else np.asarray(formula_at(size, {symbol.name: numbers}))


def _scaled_length(size: int, scale: float) -> int:
    """For an open size it returns a ratio, which holds below the first size at which float32 rounds otherwise."""
    if not is_open(size):
        return int(_scaled_lengths(np.asarray(size), scale))
    more, less = Fraction(scale).limit_denominator(4096).as_integer_ratio()
    sizes = _possible_values(size)
    misses = sizes[_scaled_lengths(sizes, scale) != sizes * more // less]
    if misses.size and not holds(int(misses.min()) - 1 - size):
        raise NotGeneral(f"float32 rounds the scale {scale:g} otherwise at some sizes than at others")
    return size * more // less


def _ratio(more: int, less: int) -> tuple[int, int]:
    """Cancels what two open sizes have in common."""
    common = common_factor(more, less) if is_open(more, less) else 1
    return more // common, less // common


def _scaled_axes(shape: Sequence[int], axes: Sequence[int], scales: Sequence[float]) -> list[_Axis]:
    check(len(scales) == len(axes) and all(scale > 0 for scale in scales), f"needs {len(axes)} positive scales")
    return [
        _Axis(axis, shape[axis], _scaled_length(shape[axis], scale), scale, 1, "float32")
        for axis, scale in zip(axes, scales, strict=True)
    ]


def _sized_axes(shape: Sequence[int], axes: Sequence[int], sizes: Sequence[int], policy: str) -> list[_Axis]:
    check_choice("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    check(len(sizes) == len(axes), f"needs {len(axes)} sizes, not {len(sizes)}")
    check(all(shape[axis] or not size for axis, size in zip(axes, sizes, strict=True)), "cannot grow an empty axis")
    ratios = [_ratio(size, shape[axis]) if shape[axis] else (1, 1) for axis, size in zip(axes, sizes, strict=True)]
    if policy != "stretch":
        ratios = [(min if policy == "not_larger" else max)(ratios, key=lambda pair: pair[0] / pair[1])] * len(axes)
    return [
        _Axis(axis, shape[axis], (2 * shape[axis] * more + less) // (2 * less), more, less, "float64")
        for axis, (more, less) in zip(axes, ratios, strict=True)
    ]


def _positions(axis: _Axis, transform: str) -> Value:
    """Returns where in the input each output element lies.

    For an open length the table is as long as the greatest, so that it folds. Each run computes one that would not.
    """

    def body(at: list[Scalar]) -> s.Operand:
        x = at[0].cast(axis.dtype)
        if transform == "asymmetric":
            return x * axis.less / axis.more
        if transform in ("align_corners", "pytorch_half_pixel") and not holds(axis.length - 2):
            return 0
        if transform == "align_corners":
            return x * (axis.size - 1) / (axis.length - 1)
        center = (x + 0.5) * axis.less / axis.more
        if transform == "half_pixel_symmetric":
            return center - 0.5 + axis.size / 2 * (1 - axis.length / (axis.size * axis.more / axis.less))
        return center if transform == "tf_half_pixel_for_nn" else center - 0.5

    return indexed([upper(axis.length) if upper(axis.length) <= MAX_FOLDED else axis.length], axis.dtype, body)


def _open_positions(axis: _Axis, transform: str) -> tuple[Value, Value]:
    """Returns the whole part of each position and the rest. The device finds them with integers, so ties are exact."""
    more, less = axis.more, axis.less
    if transform == "align_corners":
        more, less = axis.length - 1, axis.size - 1
    elif transform in _BY_LENGTH:
        raise NotGeneral(f'the mode "{transform}" needs fixed sizes')
    shift = {"asymmetric": 0, "align_corners": 0, "tf_half_pixel_for_nn": less}.get(transform, less - more)

    def fraction(at: list[Scalar]) -> tuple[Scalar, Scalar]:
        """The position plus 1, which is never negative, is the first over the second."""
        top, bottom = at[0].cast("int64") * (2 * less) + shift, s.maximum(s.as_scalar(2 * more, "int64"), 1)
        is_lone = s.as_scalar(axis.length, "int64").eq(1 if transform == "pytorch_half_pixel" else 0)
        return select(is_lone, 0, top) + bottom, bottom

    def rest(at: list[Scalar]) -> Scalar:
        top, bottom = fraction(at)
        return (top % bottom).cast("float32") / bottom.cast("float32")

    whole = indexed([axis.length], "int32", lambda at: operator.truediv(*fraction(at)) - 1)
    return whole, indexed([axis.length], "float32", rest)


def _cropped_positions(axis: _Axis, bounds: Value) -> Value:
    def body(at: list[Scalar], read: Reader) -> Scalar:
        start, end = read(0) * (axis.size - 1), read(1) * (axis.size - 1)
        if axis.length == 1:
            return (start + end) / 2
        return start + (end - start) * at[0] / (axis.length - 1)

    return indexed([axis.length], dtype_of(bounds), body, bounds)


def _lookup(table: Value, axis: _Axis) -> Callable[[Scalar, Reader], Scalar]:
    """Reads a table of indices. A regular one becomes arithmetic, which kernels and cascades can see through."""
    if isinstance(table, np.ndarray):
        corner_to_corner = Fraction(upper(axis.size) - 1, max(1, len(table) - 1))
        for slope in Fraction(axis.less / axis.more).limit_denominator(4096), corner_to_corner:
            rise, run = slope.as_integer_ratio()
            if rise * len(table) + run * (upper(axis.size) + 1) >= 2**30:
                continue
            line = rise * np.arange(len(table))
            shift = int((table.astype(np.int64) * run - line).max())
            if (table == (line + shift) // run).all():
                return lambda coord, _: (coord * rise + shift % run) // run + shift // run
    return lambda coord, read: read(coord).cast("index")


def _from_origin(table: Value, origin: Value | None) -> Value:
    return table if origin is None else pointwise(operator.add, table, origin)


def _nearest(x: Value, positions: Tables, origins: Tables, rounding: Callable[[Scalar], Scalar]) -> Value:
    tables = [
        _from_origin(pointwise(rounding, places, dtype="int32"), origins.get(axis))
        for axis, places in positions.items()
    ]
    lookups = list(map(_lookup, tables, positions))
    shape = list(x.shape)
    for axis in positions:
        shape[axis.number] = axis.length

    def body(at: list[Scalar], read: Reader, *read_tables: Reader) -> Scalar:
        for axis, lookup, read_table in zip(positions, lookups, read_tables, strict=True):
            at = replaced(at, axis.number, axis.clamp(lookup(at[axis.number], read_table)))
        return read(*at)

    return indexed(shape, dtype_of(x), body, x, *tables)


def cubic_weight(distance: Scalar, a: float) -> Scalar:
    """Keys' kernel, at a distance that is not negative."""
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return select(distance <= 1, near, select(distance < 2, far, 0))


@dataclass(frozen=True)
class _Filter:
    cubic: bool
    a: float
    antialias: int
    exclude_outside: int

    def taps(self, axis: _Axis, positions: Value, dtype: str) -> tuple[Value, Value]:
        """For each output element, the first index that it reads, and the weights of that and the next ones.

        The weights have a row for each tap, so that those of neighbouring elements are one load.
        """
        squeeze = min(axis.scale, 1) if self.antialias else 1
        radius = math.ceil((2 if self.cubic else 1) / squeeze)
        first = pointwise(lambda place: s.floor(place) - (radius - 1), positions, dtype="int32")

        def weight(at: list[Scalar], read_first: Reader, read_place: Reader) -> Scalar:
            index, place = read_first(at[1]) + at[0], read_place(at[1])
            distance = abs(index.cast(place.dtype) - place) * squeeze
            amount = cubic_weight(distance, self.a) if self.cubic else s.maximum(1 - distance, 0)
            return select(s.inside([index], [axis.size]), amount, 0) if self.exclude_outside else amount

        weights = indexed((2 * radius, first.shape[0]), dtype_of(positions), weight, first, positions)
        if self.antialias or self.exclude_outside:
            totals = values.reshape(values.reduce(weights, [0], "add"), (1, first.shape[0]))
            weights = pointwise(lambda amount, total: amount / select(total.eq(0), 1, total), weights, totals)
        return first, values.cast(weights, dtype)


def _interpolate(x: Value, axis: _Axis, first: Value, weights: Value) -> Value:
    taps, lookup = weights.shape[0], _lookup(first, axis)

    def body(at: list[Scalar], read: Reader, read_first: Reader, read_weight: Reader) -> Scalar:
        start = lookup(at[axis.number], read_first)

        def term(tap: s.Operand) -> Scalar:
            return read(*replaced(at, axis.number, axis.clamp(start + tap))) * read_weight(tap, at[axis.number])

        if taps <= _UNROLLED_TAPS:
            return sum(map(term, range(1, taps)), term(0))
        return s.loop(taps, [s.as_scalar(0, dtype_of(x))], lambda tap, total: [total + term(tap)])[0]

    return indexed(replaced(x.shape, axis.number, axis.length), dtype_of(x), body, x, first, weights, turns=taps)


def _filtered(x: Value, positions: Tables, origins: Tables, kernel: _Filter) -> Value:
    if origins and (kernel.antialias or kernel.exclude_outside):
        raise NotGeneral("antialias and exclude_outside need a fixed scale")
    dtype = dtype_of(x)
    result = values.cast(x, "float64" if dtype == "float64" else "float32")
    # Shrinking first keeps the tensors between the passes small.
    for axis in sorted(positions, key=lambda axis: axis.scale):
        first, weights = kernel.taps(axis, positions[axis], dtype_of(result))
        result = _interpolate(result, axis, _from_origin(first, origins.get(axis)), weights)
    if is_float(dtype):
        return values.cast(result, dtype)
    return pointwise(lambda element: s.saturate(s.round_even(element), dtype), result, dtype=dtype)


def _extrapolate(x: Value, axis: _Axis, positions: Value, filler: float) -> Value:
    places = values.reshape(positions, [axis.length, *[1] * (len(x.shape) - axis.number - 1)])
    return pointwise(lambda element, at: select((at < 0) | (at > axis.size - 1), filler, element), x, places)


@op("Resize", since=11)
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | Sequence[float] | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    transform = coordinate_transformation_mode
    check_choice("coordinate_transformation_mode", transform, _TRANSFORMS)
    check_choice("mode", mode, ("nearest", "linear", "cubic"))
    check_choice("nearest_mode", nearest_mode, _ROUNDING)
    require_constants(scales, sizes)
    check(bool(numbers(scales)) != bool(numbers(sizes)), "needs either scales or sizes")
    chosen = axes_of(axes or range(len(x.shape)), len(x.shape))
    if numbers(sizes):
        resized = _sized_axes(x.shape, chosen, numbers(sizes), keep_aspect_ratio_policy)
    else:
        resized = _scaled_axes(x.shape, chosen, numbers(scales))
    lengths = {axis.number: axis.length for axis in resized}
    if 0 in (shape := [lengths.get(axis, size) for axis, size in enumerate(x.shape)]):
        return values.full(shape, 0, dtype_of(x))

    origins: Tables = {}
    if transform == _CROP:
        roi = values.full([0], 0, "float32") if roi is None else values.widened(roi)
        check_shape(roi, "roi", [2 * len(chosen)])
        bounds = (values.part(roi, 0, place, 2 * len(chosen), len(chosen)) for place in range(len(chosen)))
        positions = {axis: _cropped_positions(axis, pair) for axis, pair in zip(resized, bounds, strict=True)}
    else:
        positions = {}
        for axis in (axis for axis in resized if not axis.is_kept):
            if axis.follows_sizes(transform):
                origins[axis], positions[axis] = _open_positions(axis, transform)
            else:
                positions[axis] = _positions(axis, transform)
    if mode == "nearest":
        result = _nearest(x, positions, origins, _ROUNDING[nearest_mode])
    else:
        result = _filtered(x, positions, origins, _Filter(mode == "cubic", cubic_coeff_a, antialias, exclude_outside))
    for axis in positions if transform == _CROP else ():
        result = _extrapolate(result, axis, positions[axis], extrapolation_value)
    return result


@op("Resize", "Upsample")
def upsample(x: Value, scales: Value | Sequence[float], *, mode: str = "nearest") -> Value:
    """The old opsets leave the rounding open. As in onnxruntime, it is down when growing and up when shrinking."""
    factors = numbers(scales)
    steps = {"floor": [max(factor, 1) for factor in factors], "ceil": [min(factor, 1) for factor in factors]}
    mode = "linear" if mode in ("bilinear", "trilinear") else mode
    for rounding, step in steps.items():
        if set(step) != {1}:
            x = resize(x, None, step, coordinate_transformation_mode="asymmetric", mode=mode, nearest_mode=rounding)
    return x
