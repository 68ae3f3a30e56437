"""Convolution and transposed convolution."""

import functools
import operator
from collections.abc import Sequence
from math import prod
from typing import Any

from texelc.compiler.importer.lowering import values
from texelc.compiler.importer.lowering.registry import check, check_rank, check_shape, op
from texelc.compiler.importer.lowering.scalars import Scalar, select
from texelc.compiler.importer.lowering.values import Reader, Value, dtype_of, pointwise, reshape, size_of, tensor
from texelc.compiler.importer.ops.windows import Window, is_same, per_axis, split_padding, window
from texelc.compiler.importer.reading.limits import checked_shape
from texelc.compiler.ir import tensors


def per_channel(vector: Value, like: Value, name: str) -> Value:
    """A vector, shaped to broadcast along the channels of `[N, C, ...]`."""
    check_shape(vector, name, like.shape[1:2])
    return reshape(vector, (*vector.shape, *[1] * (len(like.shape) - 2)))


def add_bias(x: Value, bias: Value | None) -> Value:
    return x if bias is None else pointwise(operator.add, x, per_channel(bias, x, "the bias"))


def _slide(x: Value, weight: Value, groups: int, geometry: Window, dtype: str) -> Value:
    """The weight is `[G·O, I, *kernel]`."""
    shape = checked_shape((x.shape[0], weight.shape[0], *geometry.output))
    if not (size_of(x) and size_of(weight) and prod(shape)):
        return values.full(shape, 0, dtype)
    grouped = tensors.reshape(tensor(weight), (groups, weight.shape[0] // groups, *weight.shape[1:]))
    return tensors.build("nn.conv", shape, dtype, [tensor(x), grouped], **geometry.attributes)


def _check_operands(x: Value, weight: Value, group: int, kernel_shape: Sequence[int] | None) -> None:
    check_rank(x, "the input", 3)
    check_rank(weight, "the weight", len(x.shape), len(x.shape))
    check(group > 0 and x.shape[1] % group == 0, f"{x.shape[1]} input channels cannot be split into {group} groups")
    kernel = list(weight.shape[2:])
    check(list(kernel_shape or kernel) == kernel, f"kernel_shape is {kernel_shape}, but the weight's is {kernel}")


def convolve(
    x: Value, weight: Value, dtype: str, *, group: int = 1, kernel_shape: Sequence[int] | None = None, **geometry: Any
) -> Value:
    _check_operands(x, weight, group, kernel_shape)
    outputs, inputs, *kernel = weight.shape
    check(outputs % group == 0, f"{outputs} output channels cannot be split into {group} groups")
    check(inputs * group == x.shape[1], f"the weight takes {inputs * group} channels, not {x.shape[1]}")
    return _slide(x, weight, group, window(x.shape[2:], kernel, **geometry), dtype)


@op("Conv")
def conv(x: Value, weight: Value, bias: Value | None = None, **attributes: Any) -> Value:
    return add_bias(convolve(x, weight, dtype_of(x), **attributes), bias)


def _phase_weights(
    weight: Value, groups: int, taps: Sequence[int], strides: Sequence[int], gaps: Sequence[int]
) -> Value:
    """`[G·I, O, *kernel]` as `[G·phases·O, I, *taps]`: for each phase of the stride, the flipped taps that reach it."""
    inputs, outputs, kernel, rank = weight.shape[0] // groups, weight.shape[1], weight.shape[2:], len(taps)

    def body(at: list[Scalar], read: Reader) -> Scalar:
        group, phases, (output, input_), steps = at[0], at[1 : rank + 1], at[rank + 1 : rank + 3], at[rank + 3 :]
        axes = zip(phases, steps, taps, strides, strict=True)
        offsets = [(count - 1 - step) * stride + phase for phase, step, count, stride in axes]
        places = list(zip(offsets, gaps, kernel, strict=True))
        hits = [(offset % gap).eq(0) & (offset // gap < size) for offset, gap, size in places]
        element = read(group * inputs + input_, output, *(offset // gap for offset, gap, _ in places))
        return select(functools.reduce(operator.and_, hits), element, 0)

    spread = values.indexed((groups, *strides, outputs, inputs, *taps), dtype_of(weight), body, weight)
    return reshape(spread, (groups * prod(strides) * outputs, inputs, *taps))


def _interleave(phases: Value, groups: int, outputs: int, strides: Sequence[int]) -> Value:
    """`[N, G·phases·O, *space]` as `[N, G·O, *(space·strides)]`."""
    batch, _, *space = phases.shape
    rank = len(space)
    order = [0, 1, rank + 2, *(axis for each in range(rank) for axis in (rank + 3 + each, 2 + each))]
    moved = values.transpose(reshape(phases, (batch, groups, *strides, outputs, *space)), order)
    return reshape(moved, (batch, groups * outputs, *map(operator.mul, space, strides)))


@op("ConvTranspose")
def conv_transpose(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    """An ordinary convolution computes each phase of the stride as channels of its own, and they are interleaved."""
    _check_operands(x, weight, group, kernel_shape)
    check(weight.shape[0] == x.shape[1], f"the weight takes {weight.shape[0]} channels, not {x.shape[1]}")
    rank = len(x.shape) - 2
    strides, dilations = per_axis("strides", strides, rank, 1), per_axis("dilations", dilations, rank, 1)
    extra = per_axis("output_padding", output_padding, rank, 0)
    pads = per_axis("pads", None if auto_pad == "VALID" else pads, 2 * rank, 0)
    wanted = per_axis("output_shape", output_shape[-rank:], rank, 0) if output_shape else None

    axes, crop = [], [range(x.shape[0]), range(group * weight.shape[1])]
    for axis, (size, stride, dilation) in enumerate(zip(x.shape[2:], strides, dilations, strict=True)):
        reach = (weight.shape[2 + axis] - 1) * dilation
        whole = (size - 1) * stride + reach + 1 + extra[axis]
        before, length = pads[axis], whole - pads[axis] - pads[rank + axis]
        if is_same(auto_pad) or wanted:
            length = wanted[axis] if wanted else size * stride
            before = split_padding(max(0, whole - length), auto_pad)[0]
        check(length > 0, f"the pads leave nothing of an axis of {whole}")
        # Without a stride there is one phase, and the convolution can dilate its taps itself.
        spacing, gap = (dilation, 1) if stride == 1 else (1, dilation)
        first = min(before // stride, reach // stride)
        count = (before + length - 1) // stride - first + 1
        axes.append((reach // stride // spacing + 1, spacing, gap, reach // stride - first, count))
        crop.append(range(before - first * stride, before - first * stride + length))
    taps, spacings, gaps, leading, counts = zip(*axes, strict=True)
    geometry = Window(taps, (1,) * rank, spacings, leading, (), counts)
    phases = _slide(x, _phase_weights(weight, group, taps, strides, gaps), group, geometry, dtype_of(x))
    return add_bias(values.take(_interleave(phases, group, weight.shape[1], strides), crop), bias)
