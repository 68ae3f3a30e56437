"""The quantised ops that onnxruntime's tools write. Most dequantise, do a standard op and quantise again."""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from texelc.compiler.importer.lowering import values
from texelc.compiler.importer.lowering.registry import Site, axis_of, check, check_rank, op
from texelc.compiler.importer.lowering.scalars import floor, multiply_add, select
from texelc.compiler.importer.lowering.values import Value, dtype_of, pointwise, reshape, size_of
from texelc.compiler.importer.ops import activations, norms, pooling, recurrent, reductions
from texelc.compiler.importer.ops.fused import embed_layer_norm
from texelc.compiler.importer.ops.linear import swap_last
from texelc.compiler.importer.ops.quantized import (
    dequantize_linear,
    dynamic_quantize_linear,
    matmul_integer,
    quantize_linear,
)
from texelc.runtime.common.errors import UnsupportedError


def _like(x: Value, result: Value, scale: Value, zero: Value | None) -> Value:
    """Quantises a result. Without a zero point, it has the type of `x`."""
    return quantize_linear(result, scale, values.full((), 0, dtype_of(x)) if zero is None else zero)


@op("com.microsoft.QLinearAdd")
def _add(
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
) -> Value:
    """It takes two multiply-adds of the codes. That is how onnxruntime rounds too, so that ties go the same way."""
    one, nothing = (values.full((), number, "float32") for number in (1, 0))
    a_ratio, b_ratio = (pointwise(operator.truediv, each, scale) for each in (a_scale, b_scale))
    zeros = (nothing if each is None else values.cast(each, "float32") for each in (a_zero, b_zero, zero))
    offset = pointwise(lambda p, q, at_a, at_b, at: at - (p * at_a + q * at_b), a_ratio, b_ratio, *zeros)
    levels = pointwise(
        lambda x, y, p, q, c: multiply_add(x, p, multiply_add(y, q, c)),
        *(dequantize_linear(each, one) for each in (a, b)),
        *(a_ratio, b_ratio, offset),
    )
    return _like(a, levels, one, None)


@op("com.microsoft.QLinearMul")
def _multiply(
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
) -> Value:
    operands = dequantize_linear(a, a_scale, a_zero), dequantize_linear(b, b_scale, b_zero)
    return _like(a, pointwise(operator.mul, *operands), scale, zero)


def _unary(op_type: str) -> Callable[[Callable[..., Value]], None]:
    """Registers an op of one input, from a function of floats and attributes."""

    def register(function: Callable[..., Value]) -> None:
        @op(f"com.microsoft.{op_type}")
        def lower(
            x: Value,
            x_scale: Value,
            x_zero: Value | None,
            scale: Value,
            zero: Value | None = None,
            *,
            site: Site,
            **attributes: Any,
        ) -> Value:
            return _like(x, function(dequantize_linear(x, x_scale, x_zero), site, **attributes), scale, zero)

    return register


@_unary("QLinearSigmoid")
def _sigmoid(x: Value, site: Site) -> Value:
    return pointwise(activations.sigmoid, x)


@_unary("QLinearLeakyRelu")
def _leaky_relu(x: Value, site: Site, *, alpha: float = 0.01) -> Value:
    return pointwise(lambda element: activations.leaky_relu(element, alpha), x)


@op("com.microsoft.QLinearSoftmax")
def _softmax(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    opset: int,
    axis: int = -1,
    site: Site,
) -> Value:
    """onnxruntime gives a probability of 1 a whole number of steps, so it rounds the inverse of the scale down."""
    y = norms.softmax(dequantize_linear(x, x_scale, x_zero), axis=axis, site=replace(site, opset=opset))
    return _like(x, y, pointwise(lambda step: 1 / floor(1 / step), scale), zero)


def _pooled(x: Value, channels_last: int, pool: Callable[[Value], Value]) -> Value:
    check_rank(x, "the input", 3)
    if not channels_last:
        return pool(x)
    last = len(x.shape) - 1
    return values.transpose(pool(values.transpose(x, (0, last, *range(1, last)))), (0, *range(2, last + 1), 1))


@_unary("QLinearGlobalAveragePool")
def _global_average_pool(x: Value, site: Site, *, channels_last: int = 0) -> Value:
    return _pooled(x, channels_last, reductions.global_average_pool)


@_unary("QLinearAveragePool")
def _average_pool(
    x: Value, site: Site, *, channels_last: int = 0, count_include_pad: int = 0, **attributes: Any
) -> Value:
    """Unlike AveragePool, it counts the taps past the padding too."""
    average = pooling.whole_window_average if count_include_pad else pooling.average_pool
    return _pooled(x, channels_last, lambda planar: average(planar, **attributes))


@op("com.microsoft.QLinearConcat")
def concat(scale: Value, zero: Value, *triples: Value, axis: int) -> Value:
    check(triples and len(triples) % 3 == 0, "needs a tensor, a scale and a zero point for each part")
    parts = [quantize_linear(dequantize_linear(*triples[at : at + 3]), scale, zero) for at in range(0, len(triples), 3)]
    return values.concat(parts, axis_of(axis, len(parts[0].shape)))


@op("com.microsoft.QLinearWhere")
def where(
    condition: Value,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    y: Value,
    y_scale: Value,
    y_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    operands = dequantize_linear(x, x_scale, x_zero), dequantize_linear(y, y_scale, y_zero)
    return quantize_linear(pointwise(select, condition, *operands, dtype="float32"), scale, zero)


def _scaled(sums: Value, *factors: Value) -> Value:
    """Returns integer sums as floats. A factor is one number, or has one for each column."""
    factor = pointwise(operator.mul, *(reshape(each, ()) if size_of(each) == 1 else each for each in factors))
    if values.broadcast_shapes(factor.shape, sums.shape) != sums.shape:
        raise UnsupportedError(f"scales of shape {list(factor.shape)} are not supported for {list(sums.shape)} sums")
    return pointwise(operator.mul, factor, sums)


def _is_number(scale: Value) -> bool:
    return scale.shape in ((), (1,))


def _is_per_column(scale: Value, b: Value) -> bool:
    """Tells whether a scale is one number, or has one for each column of each matrix of `b`."""
    row = (*b.shape[:-2], 1, *b.shape[-1:])
    return _is_number(scale) or scale.shape == row or (len(b.shape) == 2 and scale.shape == b.shape[1:])


@op("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    orders = (a_scale, b_scale), (b_scale, a_scale)
    if bias is not None and not any(_is_number(one) and _is_per_column(other, b) for one, other in orders):
        raise UnsupportedError(
            f"a bias is not supported with scales of the shapes {list(a_scale.shape)} and {list(b_scale.shape)}, "
            "since onnxruntime then scales the bias too"
        )
    result = _scaled(matmul_integer(a, b, a_zero, b_zero), values.widened(a_scale), b_scale)
    return values.cast(result if bias is None else pointwise(operator.add, result, bias), dtype_of(a_scale))


@op("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    codes, scale, zero = dynamic_quantize_linear(a)
    return matmul_integer_to_float(codes, b, scale, b_scale, zero, b_zero, bias)


@op("com.microsoft.QGemm")
def gemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    check_rank(a, "A", 2, 2)
    check_rank(b, "B", 2, 2)
    if (scale is None) != (zero is None):
        raise UnsupportedError("y_scale and y_zero_point are supported only together")
    sums = matmul_integer(swap_last(a) if transA else a, values.transpose(b, (1, 0)) if transB else b, a_zero, b_zero)
    sums = sums if c is None else pointwise(operator.add, sums, c)
    result = _scaled(sums, pointwise(lambda step: step * alpha, a_scale), b_scale)
    return result if scale is None else _like(a, result, scale, zero)


@op("com.microsoft.DynamicQuantizeLSTM")
def lstm(
    x: Value,
    weight: Value,
    recurrence: Value,
    bias: Value | None,
    lengths: Value | None,
    initial_h: Value | None,
    initial_c: Value | None,
    peepholes: Value | None,
    weight_scale: Value,
    weight_zero: Value,
    recurrence_scale: Value,
    recurrence_zero: Value,
    *,
    site: Site,
    **attributes: Any,
) -> list[Value]:
    """Only the weights are quantised here. onnxruntime also rounds the inputs and the states to 8 bits.

    Unlike in LSTM, a sequence of length 0 ends in a state of zeros.
    """

    def widened(codes: Value, scale: Value, zero: Value) -> Value:
        check_rank(codes, "a weight", 3, 3)
        step, middle = (reshape(each, (codes.shape[0], 1, size_of(each) // codes.shape[0])) for each in (scale, zero))
        return values.transpose(
            pointwise(lambda by, code, at: (code.cast("float32") - at) * by, step, codes, middle), (0, 2, 1)
        )

    weights = widened(weight, weight_scale, weight_zero), widened(recurrence, recurrence_scale, recurrence_zero)
    y, *finals = recurrent.lstm(x, *weights, bias, lengths, initial_h, initial_c, peepholes, site=site, **attributes)
    if lengths is not None:
        steps = reshape(lengths, (size_of(lengths), 1))
        finals = [pointwise(lambda state, count: select(count > 0, state, 0), each, steps) for each in finals]
    return [y, *finals]


@op("com.microsoft.QEmbedLayerNormalization")
def _embed_layer_norm(
    input_ids: Value,
    segment_ids: Value | None,
    *operands: Value | None,
    epsilon: float = 1e-12,
    site: Site,
) -> list[Value]:
    """The operands are three tables, the scale and the bias; the mask; and the scales and zero points of those five."""
    check(len(operands) == 16, f"it takes 18 inputs, not {len(operands) + 2}")
    parts = zip(operands[:5], operands[6:11], operands[11:], strict=True)
    floats: list = [
        None if x is None or scale is None else dequantize_linear(x, scale, zero) for x, scale, zero in parts
    ]
    check(sum(each is None for each in floats) == (floats[2] is None), "only the segment embedding may be left out")
    words, places, segments, gamma, beta = floats
    return embed_layer_norm(
        input_ids, segment_ids, words, places, segments, gamma, beta, operands[5], epsilon=epsilon, site=site
    )[:2]
