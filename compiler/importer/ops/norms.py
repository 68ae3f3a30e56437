"""Softmax and the normalisations."""

import operator
from collections.abc import Callable, Sequence
from math import prod

import numpy as np

from texelc.compiler.importer.lowering import scalars as s
from texelc.compiler.importer.lowering import values
from texelc.compiler.importer.lowering.registry import (
    Site,
    axes_of,
    axis_of,
    check,
    check_choice,
    check_rank,
    element_type,
    op,
)
from texelc.compiler.importer.lowering.scalars import Scalar, select
from texelc.compiler.importer.lowering.values import Reader, Value, cast, dtype_of, pointwise, reshape, size_of, widened
from texelc.compiler.importer.ops import reductions
from texelc.compiler.importer.ops.convolution import add_bias, per_channel
from texelc.compiler.importer.ops.reductions import keep_axes
from texelc.compiler.ir import tensors


def _along(name: str, on_host: Callable[[np.ndarray], np.ndarray], x: Value, axis: int, **attributes: float) -> Value:
    if not size_of(x):
        return x
    if arrays := values.constants(size_of(x), [x]):
        return on_host(arrays[0].astype(np.float64)).astype(arrays[0].dtype)
    return tensors.build(name, x.shape, dtype_of(x), [values.tensor(x)], axis=axis, **attributes)


def softmax_along(x: Value, axis: int, log: bool = False) -> Value:
    def on_host(array: np.ndarray) -> np.ndarray:
        shifted = array - array.max(axis, keepdims=True)
        logarithms = shifted - np.logaddexp.reduce(shifted, axis, keepdims=True)
        return logarithms if log else np.exp(logarithms)

    return _along("nn.softmax", on_host, x, axis, log=int(log))


def as_rows(x: Value, axis: int | None, site: Site) -> tuple[Value, int]:
    """The input of Softmax or its kin, and the axis to work along. Before opset 13, later axes join that one."""
    axis = axis_of((1 if site.opset < 13 else -1) if axis is None else axis, len(x.shape))
    return _merge_from(x, axis) if site.opset < 13 else x, axis


def _merge_from(x: Value, axis: int) -> Value:
    return reshape(x, (*x.shape[:axis], prod(x.shape[axis:])))


@op("Softmax")
def softmax(x: Value, *, axis: int | None = None, site: Site) -> Value:
    return reshape(softmax_along(*as_rows(x, axis, site)), x.shape)


@op("LogSoftmax")
def log_softmax(x: Value, *, axis: int | None = None, site: Site) -> Value:
    return reshape(softmax_along(*as_rows(x, axis, site), log=True), x.shape)


def _normalize(x: Value, axis: int, epsilon: float, center: bool = True) -> Value:
    """Over `axis` and all later axes together."""

    def on_host(array: np.ndarray) -> np.ndarray:
        array = array - array.mean(-1, keepdims=True) if center else array
        return array / np.sqrt(np.square(array).mean(-1, keepdims=True) + epsilon)

    return reshape(_along("nn.norm", on_host, _merge_from(x, axis), axis, epsilon=epsilon, center=int(center)), x.shape)


def _apply(body: Callable[..., Scalar], x: Value, parameter: Value, name: str) -> Value:
    fits = values.broadcast_shapes(x.shape, parameter.shape) == x.shape
    check(fits, f"{name} of shape {list(parameter.shape)} does not broadcast to {list(x.shape)}")
    return pointwise(body, x, parameter)


def _moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """The mean and the variance, with `axes` gone."""
    mean = reductions.mean(x, axes)
    centered = pointwise(operator.sub, widened(x), keep_axes(mean, x, axes))
    return mean, reductions.mean(pointwise(lambda d: d * d, centered), axes)


@op("LayerNormalization")
def layer_norm(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    site: Site,
) -> list[Value]:
    axis = axis_of(axis, len(x.shape))
    # In onnxruntime's form of the op, the scale may have another type than the input, and the result has that.
    y = _apply(operator.mul, cast(_normalize(x, axis, epsilon), dtype_of(scale)), scale, "the scale")
    y = y if bias is None else _apply(operator.add, y, bias, "the bias")
    if not (site.wants(1) or site.wants(2)):
        return [y]
    axes = range(axis, len(x.shape))
    mean, variance = _moments(x, axes)
    statistics = mean, pointwise(lambda v: 1 / s.sqrt(v + epsilon), variance)
    return [y, *(keep_axes(cast(each, element_type(stash_type)), x, axes) for each in statistics)]


@op("RMSNormalization")
def rms_norm(x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Value:
    normal = _normalize(x, axis_of(axis, len(x.shape)), epsilon, center=False)
    return _apply(operator.mul, cast(normal, dtype_of(scale)), scale, "the scale")


def _scale_channels(x: Value, scale: Value, bias: Value) -> Value:
    return add_bias(pointwise(operator.mul, x, per_channel(scale, x, "the scale")), bias)


@op("InstanceNormalization")
def instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    check_rank(x, "the input", 2)
    return _scale_channels(_normalize(x, 2, epsilon), scale, bias)


@op("GroupNormalization")
def group_norm(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1, site: Site
) -> Value:
    check_rank(x, "the input", 2)
    batch, channels, *space = x.shape
    check(num_groups > 0 and channels % num_groups == 0, f"{channels} channels cannot form {num_groups} groups")
    normal = _normalize(reshape(x, (batch, num_groups, channels // num_groups * prod(space))), 2, epsilon)
    if site.opset < 21 and scale.shape == (num_groups,):
        return reshape(_scale_channels(normal, scale, bias), x.shape)
    return _scale_channels(reshape(normal, x.shape), scale, bias)


@op("BatchNormalization")
def batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> list[Value]:
    check_rank(x, "the input", 1)
    check(scale.shape == bias.shape == mean.shape == variance.shape, "its four parameters differ in shape")
    shape, dtype, running = x.shape, dtype_of(x), []
    if not spatial or len(shape) == 1:
        x = _merge_from(x, 1)
        scale, bias, mean, variance = (_merge_from(each, 0) for each in (scale, bias, mean, variance))
    if training_mode:
        moments = _moments(x, [0, *range(2, len(x.shape))])
        for old, new in zip((mean, variance), moments, strict=True):
            running.append(pointwise(lambda a, b: s.widen(a) * momentum + b * (1 - momentum), old, new))
        mean, variance = moments
    wide = s.wide(dtype)
    factor = pointwise(lambda g, v: g.cast(wide) / s.sqrt(v.cast(wide) + epsilon), scale, variance, dtype=wide)
    shift = pointwise(lambda f, b, m: b.cast(wide) - f * m, factor, bias, mean)
    return [reshape(cast(_scale_channels(widened(x), factor, shift), dtype), shape), *running]


@op("MeanVarianceNormalization")
def mean_variance_norm(x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    """The older function bodies subtract the square of the mean from the mean of squares, and so lose the variance."""
    reduced = axes_of(axes or range(len(x.shape)), len(x.shape))
    mean, variance = (keep_axes(each, x, reduced) for each in _moments(widened(x), reduced))
    return pointwise(lambda element, m, v: (s.widen(element) - m) / (s.sqrt(v) + epsilon), x, mean, variance)


@op("LpNormalization")
def lp_normalization(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    check_choice("p", p, (1, 2))
    axes = [axis_of(axis, len(x.shape))]
    norm = keep_axes((reductions.l1_norm if p == 1 else reductions.l2_norm)(x, axes), x, axes)
    return pointwise(lambda element, length: select(length.eq(0), 0, s.widen(element) / length), x, norm)


@op("LRN")
def lrn(x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    check_rank(x, "the input", 2)
    check(0 < size < 2**31, f"size is {size}, but must be positive")

    def body(at: list[Scalar], read: Reader) -> Scalar:
        def turn(step: Scalar, total: Scalar) -> list[Scalar]:
            channel = at[1] + step - (size - 1) // 2
            element = s.widen(read(at[0], channel, *at[2:]))
            return [total + select(s.inside([channel], x.shape[1:2]), element * element, 0)]

        base = s.loop(size, [s.as_scalar(0, s.wide(dtype_of(x)))], turn)[0] * (alpha / size) + bias
        # The usual exponent needs only square roots, which cost far less than a power.
        return s.widen(read(*at)) / (s.sqrt(base * s.sqrt(base)) if beta == 0.75 else s.power(base, beta))

    return values.indexed(x.shape, dtype_of(x), body, x, turns=size)
