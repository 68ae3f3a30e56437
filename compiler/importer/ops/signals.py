"""Fourier transforms, as matrix products. A long one is split into two short ones, as in an FFT."""

import math

import numpy as np

from texelc.compiler.importer.lowering import scalars as s
from texelc.compiler.importer.lowering import values
from texelc.compiler.importer.lowering.registry import axis_of, check, check_rank, check_shape, element_type, number, op
from texelc.compiler.importer.lowering.scalars import Scalar, select
from texelc.compiler.importer.lowering.values import Reader, Value, dtype_of, indexed, pointwise, reshape
from texelc.compiler.importer.ops.linear import multiply
from texelc.compiler.importer.reading.limits import MAX_FOLDED
from texelc.runtime.sizes.dim import NotGeneral, is_open, smaller

_DIRECT = 512
"""A transform of up to this length is one product."""


def _roots(rows: int, columns: int, length: int, sign: int, dtype: str) -> Value:
    """Returns `exp(sign·2πi·row·column/length)`, as `[rows, columns, 2]`. Those on an axis are exact."""
    on_host = not is_open(rows, columns, length) and 2 * rows * columns <= MAX_FOLDED

    def body(at: list[Scalar]) -> Scalar:
        phase = at[0].cast("int64") * at[1].cast("int64") % length
        angle = select(phase * 2 > length, phase - length, phase).cast("float64" if on_host else dtype) / length
        is_real = at[2].eq(0)
        is_zero = (phase * 4 % (2 * length)).eq(select(is_real, s.as_scalar(length, "int64"), 0))
        return select(is_zero, 0, select(is_real, s.cos(angle * math.tau), s.sin(angle * math.tau) * sign))

    if on_host:
        grid = [Scalar(axis, "index") for axis in np.indices((rows, columns, 2), np.int64, sparse=True)]
        return np.broadcast_to(body(grid).raw, (rows, columns, 2)).astype(dtype)  # type: ignore[arg-type]
    return indexed((rows, columns, 2), dtype, body)


def _times_part(part: Scalar, wanted: Scalar, real: Scalar, imaginary: Scalar) -> Scalar:
    """Returns the real or the imaginary part of a complex number times 1 or times i."""
    return select(part.eq(wanted), real, select(part.eq(0), imaginary, -imaginary))


def _transform(x: Value, length: int, bins: int, sign: int) -> Value:
    """Returns the first `bins` of the transform of `[rows, count, parts]`, which zeros continue to `length`."""
    (rows, count, parts), dtype = x.shape, dtype_of(x)
    small = 1 if is_open(length, count) or length <= _DIRECT else _largest_factor(length)
    if small == 1:

        def factor(at: list[Scalar], read: Reader) -> Scalar:
            return _times_part(at[1], at[3], read(at[0], at[2], 0), read(at[0], at[2], 1))

        matrix = indexed((count, parts, bins, 2), dtype, factor, _roots(count, bins, length, sign, dtype))
        product = multiply(reshape(x, (rows, count * parts)), reshape(matrix, (count * parts, 2 * bins)))
        return reshape(product, (rows, bins, 2))
    large = length // small
    grid = reshape(values.pad(x, (0, 0, 0), (0, length - count, 0), 0), (rows, large, small, parts))
    first = _transform(reshape(values.transpose(grid, (0, 2, 1, 3)), (rows * small, large, parts)), large, large, sign)

    def turned(at: list[Scalar], read: Reader, read_root: Reader) -> Scalar:
        root = read_root(at[2], at[1], 0), read_root(at[2], at[1], 1)
        terms = [
            read(at[0] * small + at[2], at[1], n) * _times_part(s.as_scalar(n, "index"), at[3], *root) for n in (0, 1)
        ]
        return terms[0] + terms[1]

    twiddled = indexed((rows, large, small, 2), dtype, turned, first, _roots(small, large, length, sign, dtype))
    second = reshape(
        _transform(reshape(twiddled, (rows * large, small, 2)), small, small, sign), (rows, large, small, 2)
    )
    return values.part(reshape(values.transpose(second, (0, 2, 1, 3)), (rows, length, 2)), 1, 0, bins)


def _largest_factor(length: int) -> int:
    """Returns the largest factor that is not above the square root."""
    return next(each for each in range(math.isqrt(length), 0, -1) if length % each == 0)


def _real_inverse(spectrum: Value, length: int) -> Value:
    """Each bin but the first and the middle one also stands for its mirror image."""

    def weighted(at: list[Scalar], read: Reader) -> Scalar:
        return read(*at) * select(at[1].eq(0) | (at[1] * 2).eq(length), s.as_scalar(1, dtype_of(spectrum)), 2)

    half = values.part(spectrum, 1, 0, smaller(spectrum.shape[1], length // 2 + 1))
    return values.part(_transform(indexed(half.shape, dtype_of(half), weighted, half), length, length, 1), 2, 0, 1)


@op("DFT", since=20)
def dft(
    x: Value, dft_length: Value | None = None, axis: Value | int | None = None, *, inverse: int = 0, onesided: int = 0
) -> Value:
    check_rank(x, "the input", 2)
    rank, is_real_inverse = len(x.shape), bool(inverse and onesided)
    along, parts = axis_of(-2 if axis is None else number(axis), rank), x.shape[-1]
    check(along < rank - 1 and parts in (1, 2), "the last axis must hold one number or two, and is not transformed")
    count = x.shape[along]
    length = number(dft_length) if dft_length is not None else 2 * (count - 1) if is_real_inverse else count
    check(length > 0, f"cannot make a transform of length {length}")
    others = [each for each in range(rank - 1) if each != along]
    order, outer = [*others, along, rank - 1], [x.shape[each] for each in others]
    rows = reshape(values.transpose(values.widened(x), order), (math.prod(outer), count, parts))
    if is_real_inverse:
        result = _real_inverse(rows, length)
    else:
        bins = length // 2 + 1 if onesided else length
        result = _transform(values.part(rows, 1, 0, smaller(count, length)), length, bins, 1 if inverse else -1)
    result = pointwise(lambda element: element / length, result) if inverse else result
    moved = values.transpose(reshape(result, (*outer, *result.shape[1:])), list(map(order.index, range(rank))))
    return values.cast(moved, dtype_of(x))


@op("DFT")
def dft_along(
    x: Value, dft_length: Value | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Value:
    return dft(x, dft_length, axis, inverse=inverse, onesided=onesided)


@op("STFT")
def stft(
    signal: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    check_rank(signal, "the signal", 2, 3)
    signal = signal if len(signal.shape) == 3 else reshape(signal, (*signal.shape, 1))
    (batch, samples, parts), step = signal.shape, number(frame_step)
    length = number(frame_length) if frame_length is not None else samples if window is None else values.size_of(window)
    check(step > 0 and length > 0 and samples >= length, f"frames of {length} do not fit {samples} samples")
    window = values.full([length], 1, dtype_of(signal)) if window is None else window
    check_shape(window, "the window", [length])

    def frame(at: list[Scalar], read: Reader, read_window: Reader) -> Scalar:
        return s.widen(read(at[0], at[1] * step + at[2], at[3])) * read_window(at[2])

    shape = batch, (samples - length) // step + 1, length, parts
    frames = indexed(shape, s.wide(dtype_of(signal)), frame, signal, window)
    return values.cast(dft(frames, onesided=onesided), dtype_of(signal))


@op("MelWeightMatrix")
def mel_weight_matrix(*operands: Value, output_datatype: int = 1) -> Value:
    bands, length, rate, *edges = numbers = list(map(number, operands))
    if is_open(*numbers):
        raise NotGeneral("it needs fixed numbers")
    check(min(bands, length, rate) > 0 and 0 <= edges[0] <= edges[1], "needs positive sizes, and edges in order")
    low, high = np.log1p(np.array(edges) / 700)
    corners = ((length + 1) * 700 * np.expm1(np.linspace(low, high, bands + 2, endpoint=False)) // rate).astype("int32")

    def weight(at: list[Scalar], read: Reader) -> Scalar:
        left, peak, right = (read(at[1] + number).cast("float32") for number in range(3))
        slope = select(peak > at[0], (at[0] - left) / (peak - left), (right - at[0]) / (right - peak))
        return select(peak.eq(at[0]), 1, select((left < at[0]) & (right > at[0]), slope, 0))

    return indexed((length // 2 + 1, bands), element_type(output_datatype), weight, corners)
