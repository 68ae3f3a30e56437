"""The norms, activations and products that onnxruntime's optimiser writes in place of several standard ops."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from texelc.compiler.importer.lowering import scalars as s
from texelc.compiler.importer.lowering import values
from texelc.compiler.importer.lowering.registry import Site, axis_of, check, check_rank, check_shape, element_type, op
from texelc.compiler.importer.lowering.values import Value, cast, dtype_of, pointwise, widened
from texelc.compiler.importer.ops import activations, reductions
from texelc.compiler.importer.ops.convolution import conv
from texelc.compiler.importer.ops.indexing import gather
from texelc.compiler.importer.ops.linear import gemm, multiply, swap_last
from texelc.compiler.importer.ops.norms import layer_norm, rms_norm
from texelc.runtime.common.errors import OutOfRange, UnsupportedError

_ACTIVATIONS: dict[str, tuple[activations.Activation, tuple[str, ...]]] = {
    "Clip": (s.clip, ("low", "high")),
    "Elu": (activations.elu, ("alpha",)),
    "HardSigmoid": (activations.hard_sigmoid, ("alpha", "beta")),
    "HardSwish": (activations.hard_swish, ()),
    "LeakyRelu": (activations.leaky_relu, ("alpha",)),
    "Relu": (activations.relu, ()),
    "Selu": (activations.selu, ("alpha", "gamma")),
    "Sigmoid": (activations.sigmoid, ()),
    "Softplus": (activations.softplus, ()),
    "Softsign": (activations.softsign, ()),
    "Tanh": (s.tanh, ()),
    "ThresholdedRelu": (activations.thresholded_relu, ("alpha",)),
}
"""Each activation with the names of its parameters. Like onnxruntime, it ignores any others."""


def _plus(x: Value, term: Value | None, name: str) -> Value:
    """Adds a term that must broadcast to `x`, if it is given."""
    if term is None:
        return x
    fits = values.broadcast_shapes(x.shape, term.shape) == x.shape
    check(fits, f"{name} of shape {list(term.shape)} does not broadcast to {list(x.shape)}")
    return pointwise(operator.add, x, term)


@op("com.microsoft.Gelu", "com.microsoft.BiasGelu")
def gelu(x: Value, bias: Value | None = None) -> Value:
    return pointwise(lambda element: activations.gelu(s.widen(element)), _plus(x, bias, "the bias"))


@op("com.microsoft.FastGelu")
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return pointwise(lambda element: activations.gelu(s.widen(element), "tanh"), _plus(x, bias, "the bias"))


@op("com.microsoft.QuickGelu")
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return pointwise(lambda element: activations.swish(s.widen(element), alpha), x)


@op("com.microsoft.BiasSplitGelu")
def bias_split_gelu(x: Value, bias: Value) -> Value:
    """The second half of the last axis gates the first."""
    check_rank(x, "the input", 3, 3)
    total, width = _plus(x, bias, "the bias"), x.shape[2]
    check(width % 2 == 0, f"a width of {width} cannot be halved")
    halves = values.part(total, 2, 0, width // 2), values.part(total, 2, width // 2, width)
    return pointwise(lambda kept, gate: s.widen(kept) * activations.gelu(s.widen(gate)), *halves)


@op("com.microsoft.BiasAdd")
def bias_add(x: Value, bias: Value, skip: Value) -> Value:
    return _plus(_plus(x, bias, "the bias"), skip, "skip")


def _activated(x: Value, name: str, *parameters: float, **named: float) -> Value:
    if not name:
        return x
    if name not in _ACTIVATIONS:
        raise UnsupportedError(f"the activation {name} is not supported")
    function, names = _ACTIVATIONS[name]
    given = dict(zip(names, parameters, strict=False)) | {each: named[each] for each in names if each in named}
    return pointwise(lambda element: function(s.widen(element), **given), x)


@op("com.microsoft.FusedConv")
def fused_conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    z: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    geometry: dict[str, Any] = {"auto_pad": auto_pad, "dilations": dilations, "pads": pads, "strides": strides}
    y = conv(x, weight, bias, group=group, kernel_shape=kernel_shape, **geometry)
    return _activated(_plus(y, z, "Z"), activation, *activation_params)


@op("com.microsoft.FusedGemm")
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    parameters = {name: value for name, value in given.items() if value is not None}
    return _activated(gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB), activation, **parameters)


def _oriented(x: Value, transposed: int, batch_transposed: int) -> Value:
    """With `batch_transposed`, the first axis counts the rows of the matrices and lies in front of the batch."""
    rank = len(x.shape)
    if batch_transposed:
        check_rank(x, "an input with transBatch", 3)
        x = values.transpose(x, [*range(1, rank - 1), 0, rank - 1])
    return swap_last(x) if transposed and rank > 1 else x


@op("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    check(dtype_of(a) == dtype_of(b), f"cannot multiply {dtype_of(a)} by {dtype_of(b)}")
    product = multiply(_oriented(a, transA, transBatchA), _oriented(b, transB, transBatchB))
    return product if alpha == 1 else pointwise(lambda element: s.widen(element) * alpha, product)


def _inverse_rms(x: Value, axis: int, epsilon: float) -> Value:
    axes = range(axis_of(axis, len(x.shape)), len(x.shape))
    mean_square = reductions.mean(pointwise(lambda element: element * element, widened(x)), axes)
    return reductions.keep_axes(pointwise(lambda mean: 1 / s.sqrt(mean + epsilon), mean_square), x, axes)


@op("SimplifiedLayerNormalization")
def simplified_layer_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1, site: Site
) -> list[Value]:
    y = rms_norm(x, scale, axis=axis, epsilon=epsilon)
    return [y, cast(_inverse_rms(x, axis, epsilon), element_type(stash_type))] if site.wants(1) else [y]


@op("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
    site: Site,
) -> list[Value | None]:
    total = _plus(_plus(x, bias, "the bias"), skip, "skip")
    results = layer_norm(total, gamma, beta, epsilon=epsilon, site=site)
    return [*results, total] if len(results) > 1 else [*results, None, None, total]


@op("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_simplified_layer_norm(
    x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12, site: Site
) -> list[Value | None]:
    total = _plus(_plus(x, bias, "the bias"), skip, "skip")
    inverse = _inverse_rms(total, -1, epsilon) if site.wants(2) else None
    return [rms_norm(total, gamma, epsilon=epsilon), values.full((*x.shape[:-1], 1), 0, "float32"), inverse, total]


@op("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(
    input_ids: Value,
    segment_ids: Value | None,
    word_embedding: Value,
    position_embedding: Value,
    segment_embedding: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
    site: Site,
) -> list[Value]:
    """The second result counts the ones in each row of the mask."""
    check_rank(input_ids, "input_ids", 2, 2)
    check_rank(position_embedding, "position_embedding", 2, 2)
    check((segment_ids is None) == (segment_embedding is None), "segment_ids and segment_embedding come together")
    batch, length = input_ids.shape
    if position_ids is None:
        known = position_embedding.shape[0]
        if length > known:
            raise OutOfRange(f"there are {length} tokens, but only {known} positions")
        places = values.part(position_embedding, 0, 0, length)
    else:
        places = gather(position_embedding, position_ids)
    total = _plus(gather(word_embedding, input_ids), places, "the position embedding")
    if segment_ids is not None and segment_embedding is not None:
        total = _plus(total, gather(segment_embedding, segment_ids), "the segment embedding")
    counts: Value = values.full([batch], 0, "int32")
    if mask is not None and site.wants(1):
        check_shape(mask, "mask", input_ids.shape)
        counts = values.reduce(pointwise(lambda kept: kept.eq(1), mask, dtype="int32"), [1], "add")
    y = layer_norm(total, gamma, beta, epsilon=epsilon, site=replace(site, outputs=()))[0]
    return [y, counts, total]
