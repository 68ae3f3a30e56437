"""Reads the flags for pictures, and turns a PNG or JPEG file into the array that an input declares."""

import argparse
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from texelc.runtime.common.errors import InputError, OptionError, UnsupportedError
from texelc.runtime.format.feeds import show_shape
from texelc.runtime.format.pictures import CHANNELS, FITS, Picture
from texelc.runtime.format.signature import Declared
from texelc.tools.common.terminal import note

SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff")
"""A PNG file and a JPEG file start with these bytes."""
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_SETTINGS = "stride", "luma_rows", "matrix", "fill", "order"


def add_flags(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--picture",
        action="append",
        type=_named_picture,
        dest="pictures",
        metavar="NAME=NV12:1080x1920:letterbox",
        help="an input that is to take a camera's frames; more may follow, as in :stride=2048:full_range",
    )
    for flag, help in (("--mean", "taken from a picture's values of 0 to 1"), ("--std", "then divides them")):
        parser.add_argument(flag, type=_numbers, metavar="R,G,B", help=f"{help}; one number stands for all channels")


def _named_picture(text: str) -> tuple[str, Picture]:
    if not (match := re.fullmatch(rf"(.+?)=({'|'.join(CHANNELS)})((?::[^:]+)*)", text, re.IGNORECASE)):
        raise argparse.ArgumentTypeError(
            f'"{text}" is not a name and a picture, such as images=NV12:1080x1920:letterbox. '
            f"The formats are {', '.join(CHANNELS)}"
        )
    settings: dict[str, Any] = {}
    side = r"([0-9]{1,9})(?:\.\.([0-9]{1,9}))?"
    for word in match[3].split(":")[1:]:
        key, _, value = word.partition("=")
        if re.fullmatch(f"{side}[xX×]{side}", word):
            settings["size"] = [range(int(a), int(b) + 1) if b else int(a) for a, b in re.findall(side, word)]
        elif word in FITS or word == "full_range":
            settings |= {"fit": word} if word in FITS else {word: True}
        elif key in _SETTINGS and value:
            settings[key] = int(value) if re.fullmatch("[0-9]{1,9}", value) else value
        else:
            known = ", ".join([*FITS, "full_range", *(f"{each}=..." for each in _SETTINGS)])
            raise argparse.ArgumentTypeError(f'"{word}" is neither a size such as 1080x1920, nor one of {known}')
    try:
        return match[1], Picture(match[2].upper(), **settings)
    except OptionError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def as_frame(pixels: np.ndarray, picture: Picture) -> np.ndarray:
    """Returns RGB bytes, by row, column and channel, as a camera with this picture's format would give them."""
    height, width, _ = pixels.shape
    if picture.has_chroma:
        of_luma, black, weights = picture.colour_weights()
        yuv = pixels @ np.linalg.inv([(of_luma, *each) for each in weights]).T + (black, 128, 128)
        chroma = yuv[..., 1:].reshape(height // 2, 2, width // 2, 2, 2).mean((1, 3))
        pairs = (chroma if picture.format == "NV12" else chroma[..., ::-1]).reshape(-1, width)
        rows = np.concatenate([yuv[..., 0], np.zeros(((picture.luma_rows or height) - height, width)), pairs])
    else:
        rows = np.dstack([pixels, np.full((height, width), 255)])[..., [*map("RGBA".index, CHANNELS[picture.format])]]
    if picture.stride is not None:
        rows = np.pad(flat := rows.reshape(len(rows), -1), ((0, 0), (0, picture.stride - flat.shape[1])))
    return np.ascontiguousarray(np.rint(rows).clip(0, 255), np.uint8)


def _numbers(text: str) -> tuple[float, ...]:
    try:
        numbers = tuple(map(float, text.strip("[]() ").split(",")))
        if all(map(math.isfinite, numbers)):
            return numbers
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f'"{text}" is not a list of numbers, such as 0.485,0.456,0.406')


@dataclass(frozen=True)
class PictureFile:
    """A picture's file. It is decoded once it is known which input it is for."""

    path: str

    def to_array(self, declared: Declared, args: argparse.Namespace) -> np.ndarray:
        """Returns the picture stretched to the input's size, in the input's order of axes, and says what it did."""
        shape = dict(args.shape).get(declared.name, declared.shape)
        if declared.picture is not None:
            return self._frames(declared.picture, shape or (), args)
        sizes = [size if isinstance(size, int) else None for size in ((1, 3, None, None) if shape is None else shape)]
        axes = _axes(sizes)
        if axes is None or declared.dtype not in ("float16", "float32", "float64", "uint8"):
            raise InputError(
                f'"{self.path}" is a picture, but "{declared.name}" is {declared.dtype}{show_shape(shape or ())}: '
                "a picture needs floats or uint8, with a height, a width and 1, 3 or 4 channels"
            )
        wanted = {"C": 1} | dict(zip(axes, sizes, strict=True))
        pixels = self._pixels(_MODES[wanted["C"] or 3], wanted["W"], wanted["H"])
        if declared.dtype != "uint8":
            pixels = _normalised(pixels / np.float32(255), args.mean or (0,), args.std or (1,))
        elif args.mean or args.std:
            raise InputError(f'--mean and --std are for floats, and "{declared.name}" is uint8')
        batch = np.repeat(pixels[None], wanted.get("N") or 1, axis=0)
        array = np.ascontiguousarray(np.einsum(f"NHWC->{axes}", batch), declared.dtype)
        values = "0 to 255" if declared.dtype == "uint8" else "0 to 1, before --mean and --std"
        note(f'"{self.path}" feeds "{declared.name}" as {axes} {list(array.shape)}, with values of {values}')
        return array

    def _frames(self, picture: Picture, shape: Sequence[Any], args: argparse.Namespace) -> np.ndarray:
        """Returns the file as a camera would give it. An open side is the file's own, or one less to make it even."""
        if (args.mean or args.std) and not args.pictures:
            raise InputError("the artifact normalises its frames by itself: leave out --mean and --std")
        height, width = (side if isinstance(side, int) else None for side in picture.size)
        pixels, step = self._pixels("RGB", width, height), 1 + picture.has_chroma
        frame = as_frame(pixels[: len(pixels) // step * step, : pixels.shape[1] // step * step], picture)
        note(f'"{self.path}" becomes a frame of {list(frame.shape)} bytes in {picture.format}')
        return np.stack([frame] * (shape[0] if isinstance(shape[0], int) else 1)) if picture.is_batched else frame

    def _pixels(self, mode: str, width: int | None, height: int | None) -> np.ndarray:
        """Returns the upright picture as bytes, by row, column and channel. A size that is None stays as it is."""
        try:
            from PIL import Image, ImageOps
        except ModuleNotFoundError:
            raise UnsupportedError("reading a picture needs Pillow: pip install pillow") from None
        try:
            with Image.open(self.path, formats=("PNG", "JPEG")) as file:
                image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # `convert` would clip 16-bit grey, and not scale it.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            size = width or image.width, height or image.height
            return np.atleast_3d(np.asarray(image.convert(mode).resize(size, Image.Resampling.BILINEAR)))
        except (OSError, ValueError, SyntaxError, OverflowError, Image.DecompressionBombError) as error:
            raise InputError(f'cannot read the picture "{self.path}": {error}') from None


def _axes(sizes: Sequence[int | None]) -> str | None:
    """Returns the meaning of each axis, such as "NCHW". The channels come first, unless only the last axis fits."""
    if len(sizes) == 2:
        return "HW"
    if len(sizes) not in (3, 4):
        return None
    first, last = sizes[-3], sizes[-1]
    if first in _MODES or (first is None and last not in _MODES):
        return "NCHW"[-len(sizes) :]
    return "NHWC"[-len(sizes) :] if last in _MODES or last is None else None


def _normalised(pixels: np.ndarray, mean: Sequence[float], std: Sequence[float]) -> np.ndarray:
    for flag, numbers in (("--mean", mean), ("--std", std)):
        if len(numbers) not in (1, pixels.shape[-1]):
            raise InputError(f"{flag} has {len(numbers)} numbers, but the input has {pixels.shape[-1]} channels")
    if 0 in std:
        raise InputError("--std divides the picture's values, so it cannot be 0")
    return (pixels - np.array(mean, np.float32)) / np.array(std, np.float32)
