"""Convolution and transposed convolution."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from texelc.compiler.importer.lowering import values
from texelc.compiler.importer.lowering.registry import check, check_rank, check_shape, op
from texelc.compiler.importer.lowering.scalars import Scalar
from texelc.compiler.importer.lowering.values import Reader, Span, Value, dtype_of, pointwise, reshape, size_of, tensor
from texelc.compiler.importer.ops.windows import Window, is_same, per_axis, split_padding, window
from texelc.compiler.importer.reading.limits import checked_shape
from texelc.compiler.ir import tensors
from texelc.runtime.sizes.dim import larger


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


@dataclass(frozen=True)
class _Phases:
    """Consecutive phases of a transposed convolution's stride along one axis, whose taps lie alike.

    Result `q · stride + phase` takes input `q - shift` for each of `shifts`, which rise evenly. There may be none.
    """

    phases: range
    shifts: tuple[int, ...]
    stride: int
    dilation: int

    @property
    def spacing(self) -> int:
        return self.shifts[1] - self.shifts[0] if len(self.shifts) > 1 else 1

    def tap(self, phase: Scalar, step: Scalar) -> Scalar:
        """Returns the kernel's index for one of these phases and one of their shifts, counted from the largest."""
        return ((self.shifts[-1] - step * self.spacing) * self.stride + phase + self.phases.start) // self.dilation


def _phases_of(kernel: int, stride: int, dilation: int) -> list[_Phases]:
    """Sorts the phases by their taps. To pad them to one kind with zero weights would turn an infinity into NaN."""
    shifts = defaultdict(list)
    for offset in range(0, kernel * dilation, dilation):
        shifts[offset % stride].append(offset // stride)
    borders = sorted({stride, *shifts, *(phase + 1 for phase in shifts)})
    starts = [next(run) for _, run in itertools.groupby(borders[:-1], shifts.get)]
    runs = itertools.starmap(range, itertools.pairwise([*starts, stride]))
    return [_Phases(run, tuple(shifts.get(run.start, ())), stride, dilation) for run in runs]


def _convolve_phases(x: Value, weight: Value, groups: int, chosen: Sequence[_Phases], wanted: Sequence[Span]) -> Value:
    """Returns `[N, G, *phases, O, *space]` for one kind of phase on each axis. The weight is `[G·I, O, *kernel]`."""
    inputs, outputs, rank = weight.shape[0] // groups, weight.shape[1], len(chosen)
    phases, taps = [len(each.phases) for each in chosen], tuple(len(each.shifts) for each in chosen)

    def body(at: list[Scalar], read: Reader) -> Scalar:
        group, phase, (output, input_), steps = at[0], at[1 : rank + 1], at[rank + 1 : rank + 3], at[rank + 3 :]
        return read(group * inputs + input_, output, *map(_Phases.tap, chosen, phase, steps))

    flipped = values.indexed((groups, *phases, outputs, inputs, *taps), dtype_of(weight), body, weight)
    flipped = reshape(flipped, (groups * prod(phases) * outputs, inputs, *taps))
    leading = tuple(each.shifts[-1] - places.start for each, places in zip(chosen, wanted, strict=True))
    geometry = Window(
        taps,
        (1,) * rank,
        tuple(each.spacing for each in chosen),
        leading,
        (),
        tuple(places.length for places in wanted),
    )
    result = _slide(x, flipped, groups, geometry, dtype_of(x))
    return reshape(result, (x.shape[0], groups, *phases, outputs, *geometry.output))


def _all_phases(
    kinds: Sequence[list[_Phases]], convolve_kind: Callable[[Sequence[_Phases]], Value], chosen: Sequence[_Phases] = ()
) -> Value:
    """Joins the results for every combination of `kinds`, past the axes on which one is `chosen`."""
    if len(chosen) == len(kinds):
        return convolve_kind(chosen)
    parts, axis = [], 2 + len(chosen)
    for kind in kinds[len(chosen)]:
        if kind.shifts:
            parts.append(_all_phases(kinds, convolve_kind, [*chosen, kind]))
        else:  # the first phase always has a tap
            none = [0] * len(parts[-1].shape)
            parts[-1] = values.pad(parts[-1], none, values.replaced(none, axis, len(kind.phases)), 0)
    return values.concat(parts, axis)


def _interleave(phases: Value) -> Value:
    """Returns `[N, G, *strides, O, *space]` as `[N, G·O, *(space·strides)]`."""
    rank = (len(phases.shape) - 3) // 2
    batch, groups, *strides, outputs = phases.shape[: rank + 3]
    order = [0, 1, rank + 2, *(axis for each in range(rank) for axis in (rank + 3 + each, 2 + each))]
    space = map(operator.mul, phases.shape[rank + 3 :], strides)
    return reshape(values.transpose(phases, order), (batch, groups * outputs, *space))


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
    """Ordinary convolutions compute each phase of the stride as channels of its own, and they are interleaved."""
    _check_operands(x, weight, group, kernel_shape)
    check(weight.shape[0] == x.shape[1], f"the weight takes {weight.shape[0]} channels, not {x.shape[1]}")
    check(min(weight.shape[2:]) > 0, f"the kernel {list(weight.shape[2:])} is empty")
    rank = len(x.shape) - 2
    strides, dilations = per_axis("strides", strides, rank, 1), per_axis("dilations", dilations, rank, 1)
    extra = per_axis("output_padding", output_padding, rank, 0)
    pads = per_axis("pads", None if auto_pad == "VALID" else pads, 2 * rank, 0)
    wanted = per_axis("output_shape", output_shape[-rank:], rank, 0) if output_shape else None

    kinds, places, crop = [], [], [Span(0, x.shape[0]), Span(0, group * weight.shape[1])]
    for axis, (size, stride, dilation) in enumerate(zip(x.shape[2:], strides, dilations, strict=True)):
        reach = (weight.shape[2 + axis] - 1) * dilation
        whole = (size - 1) * stride + reach + 1 + extra[axis]
        before, length = pads[axis], whole - pads[axis] - pads[rank + axis]
        if is_same(auto_pad) or wanted:
            length = wanted[axis] if wanted else size * stride
            before = split_padding(larger(0, whole - length), auto_pad)[0]
        check(length > 0, f"the pads leave nothing of an axis of {whole}")
        kinds.append(_phases_of(weight.shape[2 + axis], stride, dilation))
        # A convolution cannot start past the start of its input.
        first = min(before // stride, *(kind.shifts[-1] for kind in kinds[-1] if kind.shifts))
        places.append(values.span(first, (before + length - 1) // stride + 1))
        crop.append(Span(before - first * stride, length))
    phases = _all_phases(kinds, lambda chosen: _convolve_phases(x, weight, group, chosen, places))
    return add_bias(values.take(_interleave(phases), crop), bias)
