"""Turns the frames of a `Picture` into the tensor that the model takes, in one op.

Each pixel is a bilinear blend of four of the frame's, each converted to RGB first. So it is what OpenCV gives for
`cvtColor` and then `resize`, without their rounding.
"""

from collections.abc import Sequence

from texelc.compiler.importer.lowering import scalars, values
from texelc.compiler.importer.lowering.scalars import Operand, Scalar, as_scalar, clip, select
from texelc.compiler.importer.lowering.values import Reader, Value
from texelc.runtime.common.errors import InputError, ModelError
from texelc.runtime.format.feeds import show_shape
from texelc.runtime.format.pictures import CHANNELS, Picture
from texelc.runtime.sizes.dim import is_open

Taps = list[tuple[Scalar, Operand]]
"""These are places along one axis of a frame, each with its weight."""


def _by_colour(colour: Scalar, numbers: Sequence[float], dtype: str = "float32") -> Scalar:
    first, second, third = (as_scalar(each, dtype) for each in numbers)
    return first if len(set(numbers)) == 1 else select(colour.eq(0), first, select(colour.eq(1), second, third))


def _taps(at: Scalar, start: Scalar, length: Scalar, side: Scalar) -> Taps:
    """Pixels lie at half steps, and the edge repeats."""
    if all(each.is_constant for each in (start, length, side)) and length.raw == side.raw:
        return [(at.cast("int32") - start.cast("int32"), 1.0)]
    extent = side.cast("float32")
    place = (at.cast("float32") - start.cast("float32") + 0.5) * (extent / length.cast("float32")) - 0.5
    low = scalars.floor(place := clip(place, 0, extent - 1))
    return [(low.cast("int32"), 1 - (place - low)), (scalars.minimum(low + 1, extent - 1).cast("int32"), place - low)]


def _sample(picture: Picture, read: Reader, height: int, y: Scalar, x: Scalar, colour: Scalar) -> Scalar:
    """Returns one colour of one pixel, from 0 to 255. `colour` counts in the model's order."""
    if not picture.has_chroma:
        layout = CHANNELS[picture.format]
        byte = _by_colour(colour, [layout.index(each) for each in picture.order], "int32")
        return (read(y, x, byte) if picture.stride is None else read(y, x * len(layout) + byte)).cast("float32")
    of_luma, black, weights = picture.colour_weights()
    total = scalars.maximum(read(y, x).cast("float32") - black, 0) * of_luma
    row, pair = (y >> 1) + (picture.luma_rows or height), x & -2
    for part, column in enumerate((pair, pair + 1) if picture.format == "NV12" else (pair + 1, pair)):
        weight = _by_colour(colour, [weights["RGB".index(each)][part] for each in picture.order])
        total += (read(row, column).cast("float32") - 128) * weight
    return clip(total, 0, 255)


def converted(name: str, frames: Value, picture: Picture, dtype: str) -> Value:
    rows = frames.shape[picture.is_batched]
    height, width = size = picture.size_of(frames.shape)
    has_whole_planes = picture.size[0] is not None or rows == rows // 3 * 3
    if not all(frames.shape) or (picture.has_chroma and not (has_whole_planes and width == width // 2 * 2)):
        rule = ": that has an even width, and three rows of bytes for each two of pixels" * picture.has_chroma
        # Where sizes are open, a ModelError has the import try again with multiples.
        error = ModelError if is_open(*frames.shape) else InputError
        raise error(f'"{name}" is {show_shape(frames.shape)}, which is no {picture.format} frame{rule}')
    input_size = picture.input_size(size)
    extents = {"N": frames.shape[0] if picture.is_batched else 1, "C": 3, "H": input_size[0], "W": input_size[1]}
    means, stds = ([each["RGB".index(colour)] for colour in picture.order] for each in (picture.mean, picture.std))

    def body(coords: list[Scalar], read_frames: Reader) -> Scalar:
        def read(*place: Scalar) -> Scalar:
            return read_frames(*coords[: picture.is_batched], *place)

        at = dict(zip(picture.axes, coords, strict=True))
        sides, rooms = ([as_scalar(each, "int64") for each in pair] for pair in (size, input_size))
        spans = picture.placement(sides, rooms, scalars.minimum, scalars.maximum)
        spans = [(as_scalar(start, "int64"), length) for start, length in spans]
        down, across = (_taps(at[axis], *span, side) for axis, span, side in zip("HW", spans, sides, strict=True))
        terms = [_sample(picture, read, height, y, x, at["C"]) * a * b for y, a in down for x, b in across]
        code = sum(terms[1:], terms[0])
        for axis, (start, length) in zip("HW", spans, strict=True) if picture.fit == "letterbox" else ():
            offset = at[axis].cast("int32") - start.cast("int32")
            code = select((offset >= 0) & (offset < length.cast("int32")), code, picture.fill)
        if dtype == "uint8":
            return scalars.round_even(code)
        scale = _by_colour(at["C"], [1 / (255 * std) for std in stds])
        return code * scale - _by_colour(at["C"], [mean / std for mean, std in zip(means, stds, strict=True)])

    return values.indexed([extents[axis] for axis in picture.axes], dtype, body, frames)
