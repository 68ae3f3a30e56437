"""Makes the codes of quantised weights with numpy. On the host a 4-bit code takes a byte, until it is laid out."""

from collections.abc import Iterable

import numpy as np

from texelc.runtime.common.threads import in_threads

_CHUNK = 1 << 18
"""So many floats are quantised at a time, which keeps the temporaries small."""


def unpacked(data: np.ndarray, bits: int, length: int) -> np.ndarray:
    """Returns the first `length` codes along the last axis of some bytes, each of which holds its low bits first."""
    per_byte = 8 // bits
    codes = np.empty((*data.shape, per_byte), np.uint8)
    for place in range(per_byte):
        codes[..., place] = data.view(np.uint8) >> place * bits & (1 << bits) - 1
    return codes.reshape(*data.shape[:-1], -1)[..., :length]


def paired(codes: np.ndarray) -> np.ndarray:
    """Returns an even number of 4-bit codes two to a byte, the first in the low bits."""
    return codes[::2] & 15 | codes[1::2] << 4


def _cut(*arrays: np.ndarray, axes: Iterable[int]) -> Iterable[tuple[np.ndarray, ...]]:
    """Cuts arrays alike into chunks, along that one of `axes` which is the slowest in the first."""
    first = arrays[0]
    axis = max(axes, key=lambda axis: abs(first.strides[axis]) * (first.shape[axis] > 1))
    pieces = min(first.shape[axis], 1 + first.size // _CHUNK)
    return zip(*(np.array_split(each, pieces, axis) for each in arrays), strict=True)


def _in_blocks(weight: np.ndarray, counts: tuple[int, ...]) -> np.ndarray:
    """Splits each axis in two: the number of a block, and the place within it."""
    return weight.reshape([n for size, count in zip(weight.shape, counts, strict=True) for n in (count, size // count)])


def _searched_scales(columns: np.ndarray, extremes: np.ndarray, levels: Iterable[float]) -> np.ndarray:
    """Returns the scale of the least squared error for each column. Its sign gives the code -8 to the extreme's side.

    Each of the `levels` gives the codes q that put the extreme there. The best scale of the weights w is then
    Σwq / Σq², and it takes (Σwq)² / Σq² off the error.
    """
    columns /= np.where(extremes == 0, 1, -extremes)
    best, gains, codes = np.zeros_like(extremes), np.zeros_like(extremes), np.empty_like(columns)
    for level in levels:
        np.rint(np.multiply(columns, level, out=codes), out=codes).clip(-8, 7, out=codes)
        products, squares = (np.einsum("ij,ij->j", codes, each) for each in (columns, codes))
        scales = products / np.maximum(squares, 1)
        best, gains = np.where(scales * products > gains, scales, best), np.maximum(scales * products, gains)
    return best * -extremes


def scales_for(weight: np.ndarray, shape: tuple[int, ...], levels: tuple[float, ...]) -> np.ndarray:
    """Returns a scale for each block: for 4 bits by a search among `levels`, and for 8 bits if there are none."""
    blocks, inner = _in_blocks(weight, shape), tuple(range(1, 2 * len(shape), 2))
    scales = np.empty(shape, weight.dtype)

    def find(chunk: tuple[np.ndarray, ...]) -> None:
        # Numpy compares halves slowly, and is slow along a short axis unless that is the outermost.
        part, into = chunk
        columns = part.transpose(*inner, *range(0, part.ndim, 2)).astype(np.float32, order="C").reshape(-1, into.size)
        low, high = columns.min(0), columns.max(0)
        extremes = np.where(high > -low, high, low)
        found = _searched_scales(columns, extremes, levels) if levels else np.abs(extremes) / 127
        into[...] = found.reshape(into.shape)

    list(in_threads(find, _cut(blocks, _in_blocks(scales, shape), axes=range(0, blocks.ndim, 2))))
    return scales


def codes_for(weight: np.ndarray, scales: np.ndarray, dtype: str) -> np.ndarray:
    """Returns the nearest codes: signed bytes, or 4 bits of which 8 stands for zero."""
    blocks = _in_blocks(weight, scales.shape)
    steps = np.broadcast_to(_in_blocks(np.where(scales == 0, 1, scales).astype(np.float32), scales.shape), blocks.shape)
    low, high, zero = (-8, 7, 8) if dtype == "int4" else (-127, 127, 0)
    codes = np.empty_like(blocks, np.int8)

    def round_off(chunk: tuple[np.ndarray, ...]) -> None:
        part, step, into = chunk
        quotients = part.astype(np.float32)
        quotients /= step
        np.rint(quotients, out=quotients).clip(low, high, out=quotients)
        np.add(quotients, zero, out=into, casting="unsafe")

    list(in_threads(round_off, _cut(blocks, steps, codes, axes=range(blocks.ndim))))
    return codes.reshape(weight.shape)
