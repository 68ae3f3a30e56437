"""onnxruntime's ops on weights that are quantised in blocks."""

import operator

import numpy as np

from texelc.compiler.importer.lowering import codes, values
from texelc.compiler.importer.lowering.registry import axis_of, check, check_choice, check_rank, check_shape, op, refuse
from texelc.compiler.importer.lowering.scalars import clip, select
from texelc.compiler.importer.lowering.values import Value, dtype_of, pointwise, replaced, reshape, size_of
from texelc.compiler.importer.ops.indexing import taken
from texelc.compiler.importer.ops.linear import multiply, swap_last
from texelc.compiler.importer.ops.quantized import dequantize_linear
from texelc.dialects.types import is_float
from texelc.runtime.common.errors import UnsupportedError

BYTE_ACCURACY = 4
"""This `accuracy_level` allows an input of 8 bits. The lower ones name types of float, and take it as it is."""


def unpacked(data: Value, name: str, bits: int, shape: tuple[int, ...], padded: int = 0) -> Value:
    """Returns codes of `shape` from bytes in any shape. Each row is padded to whole bytes, or to `padded` codes."""
    check(dtype_of(data) == "uint8", f"{name} is {dtype_of(data)}, but must be uint8")
    stored = (*shape[:-1], -(-(padded or shape[-1]) * bits // 8))
    check(size_of(data) == np.prod(stored), f"{name} has the shape {list(data.shape)}, but needs {list(stored)} bytes")
    if not codes.is_constant(data):
        raise UnsupportedError(f"{name} is computed, and only a constant is supported")
    return codes.unpack(reshape(data, stored), bits, shape[-1])


@op("com.microsoft.MatMulNBits")
def matmul_n_bits(
    a: Value,
    b: Value,
    scales: Value,
    zero_points: Value | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    refuse(weight_prepacked=weight_prepacked)
    check_choice("bits", bits, (2, 4, 8))
    check(min(K, N, block_size) > 0, "K, N and block_size must be positive")
    check(is_float(dtype_of(a)), f"A is {dtype_of(a)}, but must be a float")
    check(a.shape[-1:] == (K,), f"A has the shape {list(a.shape)}, but K is {K}")
    in_order = isinstance(g_idx, np.ndarray) and np.array_equal(g_idx[:K], np.arange(K) // block_size)
    refuse(g_idx=None if in_order else g_idx)
    blocks, rounds = -(-K // block_size), accuracy_level == BYTE_ACCURACY
    result: Value = values.full((*a.shape[:-1], N), 0, dtype_of(a))
    if size_of(b):
        check(size_of(scales) == N * blocks, f"scales has the shape {list(scales.shape)}, but needs {[N, blocks]}")
        zeros: Value | int = 1 << bits - 1
        if zero_points is not None and is_float(dtype_of(zero_points)):
            zeros = reshape(zero_points, (N, blocks))
        elif zero_points is not None:
            zeros = unpacked(zero_points, "zero_points", bits, (N, blocks))
        matrix = values.tensor(unpacked(b, "B", bits, (N, K), blocks * block_size))
        weight = codes.dequantized(matrix, reshape(scales, (N, blocks)), zeros, (1, block_size), dtype_of(a), rounds)
        result = multiply(a, swap_last(weight))
    if bias is None:
        return result
    check_shape(bias, "the bias", [N])
    return pointwise(operator.add, result, bias)


@op("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(
    data: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Unlike Gather, this op defines an index out of range: it gives zeros."""
    check_rank(data, "data", 1)
    check(dtype_of(indices) in ("int32", "int64"), f"indices is {dtype_of(indices)}, but must be int32 or int64")
    rank = len(data.shape)
    axis, along = axis_of(gather_axis, rank), axis_of(quantize_axis, rank)
    if dtype_of(data) == "uint8":
        check_choice("bits", bits, (2, 4, 8))
        check(block_size > 0, "block_size must be positive")
        shape = (*data.shape[:-1], data.shape[-1] * 8 // bits)
        check_shape(scales, "scales", replaced(shape, along, -(-shape[along] // block_size)))
        zeros = 1 << bits - 1 if zero_points is None else unpacked(zero_points, "zero_points", bits, scales.shape)
        matrix, blocks = values.tensor(unpacked(data, "data", bits, shape)), replaced([1] * rank, along, block_size)
        table: Value = codes.dequantized(matrix, scales, zeros, blocks, dtype_of(scales))
    else:
        table = dequantize_linear(data, scales, zero_points, axis=along, block_size=block_size or data.shape[along])
    size, placed = table.shape[axis], reshape(indices, (*indices.shape, *[1] * (rank - 1 - axis)))
    rows = taken(table, pointwise(lambda at: clip(at, -size, size - 1), indices), axis)
    return pointwise(lambda x, at: select((at >= -size) & (at < size), x, 0), rows, placed)
