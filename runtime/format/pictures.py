"""`Picture` describes a camera's frames, and how one becomes the tensor that a model takes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from texelc.runtime.common.errors import InputError, OptionError

CHANNELS = {"NV12": "Y", "NV21": "Y", "RGB": "RGB", "BGR": "BGR", "RGBA": "RGBA"}
"""For each format, these are the bytes of a pixel in its first plane."""
FITS = "stretch", "letterbox", "crop"
_LUMA_WEIGHTS = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722)}
"""Each standard gives red and blue these shares of the luma."""
_LONGEST_SIDE = 1 << 15

Side = int | range | None


@dataclass(frozen=True)
class Picture:
    """The frames that an input is to take, as bytes. The device converts, resizes and normalises them."""

    format: str
    """It is "NV12", "NV21", "RGB", "BGR" or "RGBA"."""
    size: tuple[Side, ...] = (None, None)
    """The height and width of a frame. A side that is a range, or None, is open."""
    fit: str = "stretch"
    """It is "stretch", "letterbox" to fill up the rest, or "crop" to cut off what juts out. The last two centre it."""
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    """It is taken from red, green and blue, which run from 0 to 1. One number stands for all three."""
    std: tuple[float, ...] = (1.0, 1.0, 1.0)
    """It then divides them."""
    _: KW_ONLY
    stride: int | None = None
    """The bytes from one row to the next, if rows are padded."""
    luma_rows: int | None = None
    """The rows before the chroma plane, if the luma plane is padded, as from 1080 to 1088."""
    full_range: bool = False
    """Luma runs from 0 to 255, and not from 16 to 235."""
    matrix: str = "bt601"
    """It is "bt601" or "bt709": the standard by which luma and chroma become colours."""
    fill: int = 114
    """A letterbox is filled with this grey, from 0 to 255."""
    order: str = "RGB"
    """The model takes its channels in this order: "RGB" or "BGR"."""
    input_shape: tuple[int | None, ...] | None = None
    """The shape that the model itself takes, with None for an open size. `compile` fills it in."""

    def __post_init__(self) -> None:
        for name, choices in (
            ("format", CHANNELS),
            ("fit", FITS),
            ("matrix", _LUMA_WEIGHTS),
            ("order", ("RGB", "BGR")),
        ):
            if not isinstance(value := getattr(self, name), str) or value not in choices:
                raise OptionError(f"the {name} of a picture is {value!r:.40}: choose from {', '.join(choices)}")
        for name in "mean", "std":
            object.__setattr__(self, name, _three_numbers(name, getattr(self, name)))
        if 0 in self.std:
            raise OptionError("the std of a picture divides its values, so it cannot be 0")
        if type(self.fill) is not int or not 0 <= self.fill <= 255 or type(self.full_range) is not bool:
            raise OptionError("the fill of a picture must be from 0 to 255, and its full_range True or False")
        if not isinstance(self.size, tuple | list) or len(self.size) != 2:
            raise OptionError(f"the size of a picture must be a height and a width, not {self.size!r:.40}")
        object.__setattr__(self, "size", tuple(map(self._checked_side, self.size)))
        self._check_padding()

    def _checked_side(self, side: Any) -> Side:
        if side is None:
            return None
        sides = side if isinstance(side, range) else [int(side)] if isinstance(side, int | np.integer) else []
        if not sides or not 0 < sides[0] <= sides[-1] <= _LONGEST_SIDE:
            raise OptionError(
                f"a side of a picture must be from 1 to {_LONGEST_SIDE}, or such a range, not {side!r:.40}"
            )
        if self.has_chroma and sides[0] % 2:
            raise OptionError(f"the sides of an {self.format} frame are even, and {sides[0]} is not")
        if isinstance(sides, range) and len(sides) > 1:
            return range(sides.start, sides.stop, math.lcm(sides.step, 1 + self.has_chroma))
        return sides[0]

    def _check_padding(self) -> None:
        height, width = self.size
        if self.luma_rows is not None and not self.has_chroma:
            raise OptionError(f"an {self.format} frame has one plane, so it takes no luma_rows")
        for name, side, factor in ("stride", width, len(CHANNELS[self.format])), ("luma_rows", height, 1):
            if (value := getattr(self, name)) is None:
                continue
            if not isinstance(side, int):
                raise OptionError(f"a picture with a {name} needs a fixed size")
            if type(value) is not int or value < side * factor:
                raise OptionError(f"the {name} of this picture must be at least {side * factor}, not {value!r:.40}")

    @property
    def has_chroma(self) -> bool:
        """A plane of chroma follows that of luma, with one pair of bytes for each two by two pixels."""
        return self.format.startswith("NV")

    @property
    def frame_shape(self) -> tuple[Side, ...]:
        """The shape of the array of bytes that holds one frame."""
        height, width = self.size
        if not self.has_chroma:
            return (height, width, len(CHANNELS[self.format])) if self.stride is None else (height, self.stride)
        if isinstance(height, range):
            height = range(height[0] * 3 // 2, height[-1] * 3 // 2 + 1, height.step * 3 // 2)
        elif height is not None:
            height = (self.luma_rows or height) + height // 2
        return height, self.stride or width

    @property
    def axes(self) -> str:
        """The meaning of each axis of `input_shape`, such as "NCHW". Channels come first, unless only the last fit."""
        shape = self.input_shape or (1, 3, None, None)
        return ("NHWC" if shape[-1] == 3 != shape[-3] else "NCHW")[-len(shape) :]

    @property
    def is_batched(self) -> bool:
        """The frames have a first axis for the batch, unless the model's batch is 1."""
        return self.input_shape is not None and len(self.input_shape) == 4 and self.input_shape[0] != 1

    def size_of(self, shape: Sequence[int]) -> tuple[int, int]:
        """Returns the height and width of the frames in an array of some shape."""
        rows, columns = shape[self.is_batched :][:2]
        found = rows // 3 * 2 if self.has_chroma else rows, columns
        height, width = (own if isinstance(own, int) else each for own, each in zip(self.size, found, strict=True))
        return height, width

    def input_size(self, size: Sequence[int]) -> tuple[int, int]:
        """Returns the model's height and width. A side that it leaves open is that of the frame."""
        sides = dict(zip(self.axes, self.input_shape or (), strict=False))
        return sides.get("H") or size[0], sides.get("W") or size[1]

    def placement(
        self, size: Sequence[Any], input_size: Sequence[Any], least: Callable = min, greatest: Callable = max
    ) -> list[tuple[Any, Any]]:
        """Returns where the resized frame starts in the model's input and how long it is: down, and then across."""
        spans = []
        for axis, other in (0, 1), (1, 0):
            room = length = input_size[axis]
            if self.fit != "stretch":
                scaled = greatest((size[axis] * input_size[other] * 2 + size[other]) // (size[other] * 2), 1)
                length = least(room, scaled) if self.fit == "letterbox" else greatest(room, scaled)
            spans.append((-((length - room) // 2) if self.fit == "crop" else (room - length) // 2, length))
        return spans

    def colour_weights(self) -> tuple[float, int, list[tuple[float, float]]]:
        """Returns the weight and the black level of luma, and the weights of U and V in red, green and blue."""
        red, blue = _LUMA_WEIGHTS[self.matrix]
        scale = 2 if self.full_range else 2 * 255 / 224
        of_u, of_v, green = scale * (1 - blue), scale * (1 - red), 1 - red - blue
        weights = [(0.0, of_v), (-of_u * blue / green, -of_v * red / green), (of_u, 0.0)]
        return (1.0, 0, weights) if self.full_range else (255 / 219, 16, weights)

    def to_frame(self, points: np.typing.ArrayLike, size: Sequence[int] | None = None) -> np.ndarray:
        """Returns places in the model's input as places in the frame, both in pixels.

        Along the last axis, x and y take turns, as in a box of two corners. A frame of open size needs its `size`.
        """
        array, sides = np.array(points, np.float64), self.size if size is None else tuple(size)
        if self.input_shape is None:
            raise InputError("this picture does not know the model's size yet: use the one in model.pictures")
        known = [int(side) for side in sides if isinstance(side, int | np.integer) and side > 0]
        if len(known) != 2 or len(sides) != 2:
            raise InputError(f"to_frame needs the height and width of the frame, and has {sides!r:.60}: pass size=")
        if not array.ndim or array.shape[-1] % 2:
            raise InputError(f"the last axis must hold pairs of x and y, but the shape is {list(array.shape)}")
        for first, side, (start, length) in zip(
            (1, 0), known, self.placement(known, self.input_size(known)), strict=True
        ):
            array[..., first::2] = (array[..., first::2] - start) * (side / length)
        return array.astype(np.float32)


def _three_numbers(name: str, given: Any) -> tuple[float, ...]:
    numbers = list(given) if isinstance(given, tuple | list) or np.ndim(given) == 1 else [given]
    if len(numbers) not in (1, 3) or not all(isinstance(each, Real) and math.isfinite(each) for each in numbers):
        raise OptionError(f"the {name} of a picture must be one number or three, not {given!r:.60}")
    return tuple(map(float, numbers * (3 // len(numbers))))


def settled(pictures: Any, shape_sets: Sequence[Any]) -> tuple[dict[str, Picture], list[Any]]:
    """Moves the shapes that the model itself takes into the pictures, and puts those of the frames in their place."""
    if not isinstance(pictures, Mapping) or not all(isinstance(each, Picture) for each in pictures.values()):
        raise OptionError(f"pictures must be a dict of texelc.Picture by input name, not {pictures!r:.80}")
    pictures, sets = dict(pictures), [dict(each) if isinstance(each, Mapping) else each for each in shape_sets]
    for name, picture in pictures.items():
        frame, dicts = picture.frame_shape, [each for each in sets if isinstance(each, dict)]
        given = [each[name] for each in dicts if name in each]
        if not all(isinstance(each, tuple | list) for each in given):
            raise InputError(f'the shape of "{name}" must be a tuple of sizes')
        if own := [tuple(each) for each in given if tuple(each[picture.is_batched :]) != frame]:
            picture = pictures[name] = replace(picture, input_shape=_input_shape(name, own))
        for shapes in dicts:
            batch = tuple(shapes.pop(name, ())[: picture.is_batched])
            if None not in frame and (batch or (not picture.is_batched and any(isinstance(n, range) for n in frame))):
                shapes[name] = *batch, *frame
    return pictures, sets


def _input_shape(name: str, shapes: Sequence[tuple[Any, ...]]) -> tuple[int | None, ...]:
    (rest, *others), batches = {each[-3:] for each in shapes}, {each[:-3] for each in shapes}
    if (
        others
        or len(rest) != 3
        or not all(type(n) is int and n > 0 for n in rest)
        or {*map(len, batches)} not in ({0}, {1})
    ):
        raise OptionError(
            f'"{name}" takes a picture, so its shape is the one that the model itself takes, with one height and '
            f"width, such as (1, 3, 640, 640). The sizes of the frames go in the Picture. It is {shapes[-1]!r:.80}"
        )
    return (*(batches.pop() if batches in ({()}, {(1,)}) else (None,)), *rest)
