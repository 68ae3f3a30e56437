"""Quantisation, and the integer convolutions and matrix products."""

import operator
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from texelc.compiler.importer.lowering import codes, narrow, values
from texelc.compiler.importer.lowering import scalars as s
from texelc.compiler.importer.lowering.registry import Site, axis_of, check, check_shape, op
from texelc.compiler.importer.lowering.scalars import Scalar, select
from texelc.compiler.importer.lowering.values import Reader, Value, dtype_of, pointwise, replaced, reshape, size_of
from texelc.compiler.importer.ops.convolution import add_bias, convolve
from texelc.compiler.importer.ops.linear import multiply
from texelc.compiler.importer.reading.files import dtype_name
from texelc.compiler.ir import ops, tensors
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects.attributes import put
from texelc.dialects.bindings import ir
from texelc.dialects.types import DTYPES

_LARGEST_CODE = 255
"""The magnitude of an 8-bit number less its zero point."""


def _spread(parameter: Value | None, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or zero point for the whole tensor, for each index of an axis, or for each block, ready to broadcast."""
    if parameter is None:
        return values.full((), 0, "int8")
    if size_of(parameter) == 1:
        return reshape(parameter, ())
    along = axis_of(axis, len(x.shape))
    if not block_size:
        check_shape(parameter, "a scale or zero point", [x.shape[along]])
        return reshape(parameter, (x.shape[along], *[1] * (len(x.shape) - along - 1)))
    check_shape(parameter, "a scale or zero point", replaced(x.shape, along, -(-x.shape[along] // block_size)))

    def body(at: list[Scalar], read: Reader) -> Scalar:
        return read(*replaced(at, along, at[along] // block_size))

    return values.indexed(x.shape, dtype_of(parameter), body, parameter)


def _quantize(scaled: Scalar, zero: Scalar, dtype: str) -> Scalar:
    level = s.round_even(s.widen(scaled)) + zero
    return s.clip(level, *narrow.limits(dtype)) if dtype in codes.NARROW else s.saturate(level, dtype)


def _is_bytes(x: Value) -> bool:
    return dtype_of(x) in ("int8", "uint8")


def _to_bytes(x: Value, scale: Value, zero_point: Value | None, dtype: str) -> Value | None:
    """Returns an `nn.quantize`, if an activation gets bytes by one constant scale. The passes know that op."""
    step, zero = values.uniform(scale), 0 if zero_point is None else values.uniform(zero_point)
    is_plain = dtype in ("int8", "uint8") and dtype_of(x) == dtype_of(scale) == "float32"
    if not is_plain or codes.is_constant(x) or not size_of(x) or step is None or zero is None:
        return None
    return tensors.build("nn.quantize", x.shape, dtype, [x], scale=step, zero=zero, signed=int(dtype == "int8"))  # type: ignore[list-item]


@op("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize_linear(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
    site: Site | None = None,
) -> Value:
    dtype = dtype_name(output_dtype) if output_dtype else "uint8" if zero_point is None else narrow.type_of(zero_point)
    holder = values.supported(narrow.holder_of(dtype))
    check("int" in dtype, f"cannot quantise to {dtype}")
    division = dtype_name(precision) if precision else narrow.type_of(scale).replace("int", "float")
    if site is None or site.opset < 23:  # Only later opsets say in which type to divide.
        division = s.wide(narrow.holder_of(division))
    working = values.supported(narrow.holder_of(division))
    x, scale, zero_point = narrow.held(x), narrow.held(scale), None if zero_point is None else narrow.held(zero_point)

    def body(element: Scalar, step: Scalar, zero: Scalar) -> Scalar:
        quotient = s.widen(element.cast(working)) / s.widen(step.cast(working))
        return _quantize(narrow.rounded(quotient, division), zero, dtype)

    if division in ("float16", "bfloat16"):
        x, scale = (narrow.held(narrow.converted(each, division)) for each in (x, scale))
    parameters = [_spread(each, x, axis, block_size) for each in (scale, zero_point)]
    if division == "float32" and (result := _to_bytes(x, scale, zero_point, dtype)) is not None:
        return result
    return narrow.converted(pointwise(body, x, *parameters, dtype=holder), dtype)


def _packed(x: Value, scale: Value | None, zero_point: Value | None, axis: int, block_size: int, dtype: str) -> Value:
    """Returns a tensor that stays quantised. Without a scale, it holds the codes less their zero point."""
    rank = len(x.shape)
    blocks = [1] * rank

    def aligned(parameter: Value) -> Value:
        if size_of(parameter) == 1:
            return parameter
        along = axis_of(axis, rank)
        if not block_size:
            check_shape(parameter, "a scale or zero point", [x.shape[along]])
            return reshape(parameter, replaced([1] * rank, along, x.shape[along]))
        check(block_size > 0, "block_size must be positive")
        check_shape(parameter, "a scale or zero point", replaced(x.shape, along, -(-x.shape[along] // block_size)))
        blocks[along] = block_size
        return parameter

    scales, zeros = (None if each is None else aligned(each) for each in (scale, zero_point))
    return codes.dequantized(codes.as_codes(x), scales, zeros, blocks, dtype)


def _is_activation(x: Value, *parameters: Value | None) -> bool:
    """Tells whether `x` is bytes that a run computes or is given, with one scale and zero point for all."""
    is_whole = all(each is None or size_of(each) == 1 for each in parameters)
    return _is_bytes(x) and not codes.is_constant(x) and bool(x.shape and size_of(x)) and is_whole


@op("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize_linear(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    if (dtype := dtype_name(output_dtype) if output_dtype else narrow.type_of(scale)) == "bfloat16":
        wide = dequantize_linear(x, narrow.converted(scale, "float32"), zero_point, axis=axis, block_size=block_size)
        return narrow.converted(wide, dtype)
    is_weight = codes.is_constant(x) and len(x.shape) > 1 and size_of(x) > 1
    if is_weight and dtype_of(x) in ("int8", "uint8", *codes.NARROW) and dtype_of(scale) in DTYPES:
        return _packed(x, scale, zero_point, axis, block_size, dtype)
    if _is_activation(x, scale, zero_point) and dtype == dtype_of(scale) == "float32":
        return _packed(x, scale, zero_point, axis, 0, dtype)
    levels = x if dtype_of(x) in DTYPES else values.cast(x, "int8" if "int" in dtype_of(x) else "float32")
    step, zero = (
        _spread(None if each is None else values.cast(each, "float32"), x, axis, block_size)
        for each in (scale, zero_point)
    )
    return pointwise(lambda element, by, at: (element.cast("float32") - at) * by, levels, step, zero, dtype=dtype)


def _recomputed(number: Value) -> Value:
    """Has each reader of a number compute it, which spares a launch."""
    if isinstance(number, Tensor):
        put(number.value.owner, ops.RECOMPUTE, ir.UnitAttr.get())
    return number


@op("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Value) -> list[Value]:
    """One reduction finds the greatest of `-x` and of `x`. Above zero, floats are in the order of their bits."""

    def step(below: Scalar, above: Scalar) -> Scalar:
        span = _at_least_zero(above) + _at_least_zero(below)
        return select(span.eq(0), 1, span / 255)

    def zero_point(below: Scalar, by: Scalar) -> Scalar:
        return s.saturate(s.round_even(_at_least_zero(below) / by), "uint8")

    signs = np.array([-1 << 31, 0], np.int32).reshape(2, *[1] * len(x.shape))
    both = pointwise(
        lambda each, sign: each.reinterpret("int32") ^ sign, values.cast(x, "float32"), signs, dtype="int32"
    )
    ends = values.reduce(both, range(1, len(x.shape) + 1), "max")
    below, above = values.row(ends, 0), values.row(ends, 1)
    scale = _recomputed(pointwise(step, below, above, dtype="float32"))
    zero = _recomputed(pointwise(zero_point, below, scale, dtype="uint8"))
    return [quantize_linear(x, scale, zero), scale, zero]


def _at_least_zero(bits: Scalar) -> Scalar:
    return s.maximum(bits, 0).reinterpret("float32")


def _centered(x: Value, zero_point: Value) -> Value:
    return pointwise(lambda element, zero: element.cast("int16") - zero, x, zero_point, dtype="int16")


def _factors(x: Value, weight: Value, summed: Sequence[int]) -> list[Value]:
    """The centred operands of a product, as halves if float32 holds every partial sum exactly: that is far faster."""
    axes = tuple(axis for axis in summed if axis < len(weight.shape))
    if isinstance(weight, np.ndarray):
        largest = int(np.abs(weight).sum(axes, np.int64).max(initial=0))
    else:
        largest = _LARGEST_CODE * prod(weight.shape[axis] for axis in axes)
    return [values.cast(each, "float16") if _LARGEST_CODE * largest <= 1 << 24 else each for each in (x, weight)]


def _per_line(parameter: Value | None, x: Value, axis: int) -> Value:
    """For a matrix product: one number, one for each row or column, or a tensor that broadcasts already."""
    if parameter is None or len(parameter.shape) <= 1:
        return _spread(parameter, x, axis)
    fits = values.broadcast_shapes(parameter.shape, x.shape) == x.shape
    check(fits, f"a scale or zero point of shape {list(parameter.shape)} does not fit {list(x.shape)}")
    return parameter


def _is_layer(x: Value, x_zero: Value | None, weight: Value, weight_zero: Value | None) -> bool:
    """Tells whether a product is of an activation and a weight, with at most a zero point for each output."""
    is_weight = _is_bytes(weight) and codes.is_constant(weight) and len(weight.shape) > 1 and size_of(weight) > 1
    is_plain = weight_zero is None or (isinstance(weight_zero, np.ndarray) and weight_zero.ndim <= 1)
    return _is_activation(x, x_zero) and len(x.shape) > 1 and is_weight and is_plain


@op("MatMulInteger")
def matmul_integer(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    if _is_layer(a, a_zero, b, b_zero):
        return multiply(_packed(a, None, a_zero, 0, 0, "int32"), _packed(b, None, b_zero, -1, 0, "int32"))
    a, b = _centered(a, _per_line(a_zero, a, -2)), _centered(b, _per_line(b_zero, b, -1))
    a, b = _factors(a, b, [max(0, len(b.shape) - 2)])
    return multiply(a, b, "int32")


@op("ConvInteger")
def conv_integer(
    x: Value, weight: Value, x_zero: Value | None = None, weight_zero: Value | None = None, **attributes: Any
) -> Value:
    if _is_layer(x, x_zero, weight, weight_zero):
        operands = _packed(x, None, x_zero, 0, 0, "int32"), _packed(weight, None, weight_zero, 0, 0, "int32")
        return convolve(*operands, "int32", **attributes)
    x, weight = _centered(x, _spread(x_zero, x, 1)), _centered(weight, _spread(weight_zero, weight, 0))
    if weight.shape[1:2] != (1,):  # the schedule for depthwise windows stays with integers
        x, weight = _factors(x, weight, range(1, len(weight.shape)))
    return convolve(x, weight, "int32", **attributes)


def _requantize(sums: Value, lhs_scale: Value, rhs_scale: Value, scale: Value, zero_point: Value) -> Value:
    factor = pointwise(operator.mul, values.widened(lhs_scale), rhs_scale)
    factor = pointwise(operator.truediv, factor, reshape(scale, ()))
    scaled = pointwise(lambda total, by: by * total, sums, factor, dtype="float32")
    return quantize_linear(scaled, np.ones((), np.float32), reshape(zero_point, ()))


@op("QLinearMatMul")
def qlinear_matmul(
    a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, scale: Value, zero_point: Value
) -> Value:
    scales = _per_line(a_scale, a, -2), _per_line(b_scale, b, -1)
    return _requantize(matmul_integer(a, b, a_zero, b_zero), *scales, scale, zero_point)


@op("QLinearConv")
def qlinear_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weight: Value,
    weight_scale: Value,
    weight_zero: Value,
    scale: Value,
    zero_point: Value,
    bias: Value | None = None,
    **attributes: Any,
) -> Value:
    sums = add_bias(conv_integer(x, weight, x_zero, weight_zero, **attributes), bias)
    return _requantize(sums, reshape(x_scale, ()), _spread(weight_scale, sums, 1), scale, zero_point)
