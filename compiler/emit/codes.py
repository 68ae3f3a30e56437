"""Makes the codes of quantised weights with numpy. On the host a 4-bit code takes a byte, until it is laid out."""

import numpy as np

_CHUNK = 1 << 20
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


def _in_blocks(weight: np.ndarray, counts: tuple[int, ...]) -> np.ndarray:
    """Splits each axis in two: the number of a block, and the place within it."""
    return weight.reshape([n for size, count in zip(weight.shape, counts, strict=True) for n in (count, size // count)])


def scales_for(weight: np.ndarray, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Returns a scale for each block. In 4 bits, its sign gives the extra negative code to the block's extreme."""
    blocks, inner = _in_blocks(weight, shape), tuple(range(1, 2 * len(shape), 2))
    low, high = blocks.min(inner), blocks.max(inner)
    extreme = np.where(high > -low, high, low)
    return extreme / -8 if dtype == "int4" else np.abs(extreme) / 127


def codes_for(weight: np.ndarray, scales: np.ndarray, dtype: str) -> np.ndarray:
    """Returns the nearest codes: signed bytes, or 4 bits of which 8 stands for zero."""
    blocks = _in_blocks(weight, scales.shape)
    steps = np.broadcast_to(_in_blocks(np.where(scales == 0, 1, scales).astype(np.float32), scales.shape), blocks.shape)
    low, high, zero = (-8, 7, 8) if dtype == "int4" else (-127, 127, 0)
    codes = np.empty(blocks.shape, np.int8)
    axis = max(range(blocks.ndim), key=lambda axis: abs(blocks.strides[axis]) * (blocks.shape[axis] > 1))
    pieces = min(blocks.shape[axis], 1 + blocks.size // _CHUNK)
    for part, step, into in zip(*(np.array_split(each, pieces, axis) for each in (blocks, steps, codes)), strict=True):
        into[...] = np.rint(part / step).clip(low, high) + zero
    return codes.reshape(weight.shape)
