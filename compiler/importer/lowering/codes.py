"""Quantised tensors, which reach the IR as codes and scales so that neither host nor device widens them."""

from collections.abc import Sequence

import numpy as np

from texelc.compiler.importer.lowering import values
from texelc.compiler.importer.lowering.values import Value, dtype_of, size_of
from texelc.compiler.ir import quantized, tensors
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects import nn

NARROW = ("int4", "uint4", "int2", "uint2")
"""Numpy gives an element of these types a byte. On the device it takes four bits."""


def is_constant(value: Value) -> bool:
    return isinstance(value, np.ndarray) or nn.is_constant(value.value)


def is_signed(dtype: str) -> bool:
    return not dtype.startswith("u")


def unpack(data: Value, bits: int, length: int) -> Tensor:
    """Returns the first `length` unsigned codes along the last axis of constant bytes, low bits first."""
    source = values.tensor(data)
    if bits == 8 and length == data.shape[-1]:
        return source
    dtype = "uint8" if bits == 8 else "uint4"
    return tensors.build("nn.derive", (*data.shape[:-1], length), dtype, [source, None], kind="unpack", axes=[bits])


def as_codes(value: Value) -> Tensor:
    """Returns integers as a tensor of the IR, where those of a narrow type take four bits."""
    if not isinstance(value, np.ndarray) or (dtype := dtype_of(value)) not in NARROW:
        return values.tensor(value)
    source = values.tensor(value.astype(np.int8) if dtype == "int2" else value.view(np.uint8))
    return tensors.cast_constant(source, dtype[:-1] + "4")


def dequantized(
    codes: Tensor,
    scales: Value | None,
    zeros: Value | int | None,
    blocks: Sequence[int],
    dtype: str,
    rounds_input: bool = False,
) -> Tensor:
    """Builds an `nn.dequantize`. Scales and zero points have the rank of the codes, or are one number."""
    rank, zero = len(codes.shape), 0

    def parameter(value: Value) -> Tensor:
        return as_codes(values.reshape(value, [1] * rank) if size_of(value) == 1 else value)

    if isinstance(zeros, np.ndarray) and (number := values.uniform(zeros)) is not None and float(number).is_integer():
        zeros = int(number)
    if isinstance(zeros, int):
        zero = zeros
    if isinstance(scales, np.ndarray) and scales.size == 1:
        scales = quantized.number(scales.item(), rank)
    steps, points = (None if each is None or isinstance(each, int) else parameter(each) for each in (scales, zeros))
    signed = is_signed(codes.dtype)
    return quantized.Quantized(codes, steps, points, zero, signed, tuple(blocks), dtype, rounds_input).build()
