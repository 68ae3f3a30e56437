"""Spreads long rows over the whole device: a first stage takes each part of a row, and a second joins the parts.

    sum(x: 8x1048576, axis 1)    ->    sum(sum(x: 8x2048x512, axis 2), axis 1)
    nn.norm(x)                   ->    shift, factor = nn.merge_summaries(nn.summarise(x));  (x - shift) · factor

A norm or a softmax so becomes a pointwise step, which fuses with what follows it. No layout is chosen yet, so a part
never spans the channels of an image: the first stage can then read whole vectors in either order of the axes.
A group of channels that stays in one launch is reordered pixel by pixel, which is how convolutions store it.
"""

from collections.abc import Sequence
from functools import partial
from math import prod

from texelc.compiler.builder.rounding import ceil_div, power_above
from texelc.compiler.builder.values import Val, apply
from texelc.compiler.ir import ops, tensors
from texelc.compiler.ir.module import body_of, is_short_of_memory, main_of, target_of
from texelc.compiler.ir.rewriting import replacing, rewrite
from texelc.compiler.ir.tensors import Tensor
from texelc.compiler.kernels.rows import combiner_of, identities
from texelc.dialects import nn
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.layout import TEXEL
from texelc.dialects.types import bits, shape_of
from texelc.dialects.typical import typical
from texelc.runtime.format.target import Target
from texelc.runtime.sizes.dim import is_long, is_open

LONG_ROW = 16384
"""A norm or a softmax along shorter rows, such as a language model's hidden states, is quicker in one launch."""
LONG_SUM = 4096
"""The same for a plain reduction, and for a norm over groups of channels, which one launch reads out of order."""
SHORTEST_SPAN, LONGEST_SPAN = 128, 1024
ROWS_PER_UNIT = 64
"""So many rows keep a compute unit busy, even where one work-group takes many of them."""
ELEMENTS_PER_MICROSECOND = 16384
"""Of a launch's cost: a smaller tensor is read sooner than a second stage starts."""


def _span(target: Target, elements: int, length: int) -> int:
    """Returns the length of a part: near what fills the device, and a divisor of the row if there is one."""
    filling = power_above(typical(elements) // (2 * ROWS_PER_UNIT * target.compute_units))
    wanted = min(max(SHORTEST_SPAN, filling), LONGEST_SPAN)
    if is_open(length):
        return wanted
    dividing = [span for span in range(wanted // 2, 2 * wanted, 16) if length % span == 0]
    return length if length < 2 * wanted else min(dividing, key=lambda span: abs(span - wanted), default=wanted)


def _is_worth_a_launch(target: Target, elements: int) -> bool:
    return typical(elements) >= target.launch_us * ELEMENTS_PER_MICROSECOND


def _are_few(target: Target, rows: int) -> bool:
    return typical(rows) < ROWS_PER_UNIT * target.compute_units


def _longest_run(shape: Sequence[int], axes: Sequence[int]) -> list[int]:
    """Returns the consecutive axes among `axes` that hold the most elements. An image's channels end a run."""
    runs: list[list[int]] = []
    for axis in axes:
        if axis - 1 not in axes or (axis == 2 and len(shape) > 3):
            runs.append([])
        runs[-1].append(axis)
    return max(runs, key=lambda run: typical(prod(shape[axis] for axis in run)))


def _split_reduction(module: ir.Module, op: ir.OpView) -> Tensor | None:
    combiner, maps = combiner_of(op), ops.axis_maps(op)
    if combiner is None or len(maps) != 2 or set(ops.yielded(op).owner.operands) != set(body_of(op).arguments):
        return None
    x, initial = map(Tensor.of, op.operands)
    loops, elements, rows = tuple(range(len(x.shape))), prod(x.shape), prod(initial.shape)
    target = target_of(module)
    saves_memory = is_short_of_memory(module, 4 * elements)  # The first stage can run in stripes.
    gains = saves_memory or (_are_few(target, rows) and _is_worth_a_launch(target, elements))
    if maps[0] != loops or typical(elements // rows) < LONG_SUM or not gains:
        return None
    run = _longest_run(x.shape, [axis for axis in loops if axis not in maps[1]])
    if is_line := len(run) > 1 and (saves_memory or is_open(*(x.shape[each] for each in run))):
        run = run[-1:]  # The lines of an image are parts that need no padding, and that a cascade can follow.
    axis, length = run[0], prod(x.shape[each] for each in run)
    would_round = x.dtype == "float16" and combiner in ("arith.addf", "arith.mulf")
    if would_round or typical(length) < 16:
        return None
    span, identity = length if is_line else _span(target, elements, length), identities(bits(x.dtype))[combiner]
    before, parts, after = x.shape[:axis], ceil_div(length, span), x.shape[run[-1] + 1 :]
    with replacing(op):
        if missing := parts * span - length:
            x = tensors.reshape(x, (*before, length, *after))
            excess = [missing if each == axis else 0 for each in range(len(x.shape))]
            x = tensors.pad(x, [0] * len(excess), excess, identity)
        x = tensors.reshape(x, (*before, parts, span, *after))
        partials = tensors.reduce(x, [axis + 1], identity, partial(apply, combiner))
        remaining = tuple(loop for loop in loops if loop not in run[1:])
        kept = tuple(map(remaining.index, maps[1]))
        source = partials, tuple(range(len(remaining)))
        return tensors.generic(len(remaining), [source], (initial, kept), partial(apply, combiner))


def _image_under(op: ir.OpView) -> Tensor | None:
    """Returns the image of which each row of `op` is a group of whole channels, if there is one."""
    shape, reshape = shape_of(op.input), ops.producer(op.input, "nn.reshape")
    if reshape is None or len(shape) != 3 or get(op, "axis") != 2:
        return None
    image = Tensor.of(reshape.input)
    is_image = len(image.shape) > 2 and image.shape[0] == shape[0] and not is_open(image.shape[1], shape[1])
    return image if is_image and image.shape[1] % shape[1] == 0 else None


def _by_pixels(op: ir.OpView, image: Tensor) -> Tensor | None:
    """Returns a norm over groups of channels, with the channels as the fastest axis of each row."""
    (batch, groups, length), pixels = shape_of(op.input), prod(image.shape[2:])
    if not isinstance(op, nn.NormOp) or (channels := image.shape[1] // groups) < TEXEL or not is_long(pixels):
        return None

    def swapped(rows: Tensor, *inner: int) -> Tensor:
        moved = tensors.transpose(tensors.reshape(rows, (batch, groups, *inner)), (0, 1, 3, 2))
        return tensors.reshape(moved, (batch, groups, length))

    with replacing(op, [op.operands[0].owner]):
        x, kept = swapped(image, channels, pixels), {name: get(op, name) for name in ("axis", "epsilon", "center")}
        return swapped(tensors.build("nn.norm", x.shape, x.dtype, [x], **kept), pixels, channels)


def _normalised(kind: str, x: Val, shift: Val, factor: Val) -> Val:
    shifted = x.cast(shift.dtype) - shift
    if kind == "log_softmax":
        return shifted - factor
    return (apply("math.exp", shifted) if kind == "softmax" else shifted) * factor


def _split_normalisation(target: Target, op: ir.OpView, image: Tensor | None) -> Tensor | None:
    x, axis = Tensor.of(op.input), get(op, "axis")
    image = image if image and typical(prod(image.shape[2:])) >= SHORTEST_SPAN else None
    elements, length = prod(x.shape), x.shape[axis]
    if isinstance(op, nn.NormOp):
        kind = "norm" if get(op, "center") else "rms"
    else:
        kind = "log_softmax" if get(op, "log") else "softmax"
    usual = typical(length)
    is_split = usual >= LONG_SUM if image else usual >= LONG_ROW and _are_few(target, elements // length)
    if not is_split or not _is_worth_a_launch(target, elements):
        return None
    dtype = "float32" if x.dtype == "float16" else x.dtype

    def resized(shape: Sequence[int], size: int) -> tuple[int, ...]:
        return (*shape[:axis], size, *shape[axis + 1 :])

    with replacing(op):
        source = tensors.reshape(image, (*image.shape[:2], prod(image.shape[2:]))) if image else x
        span = _span(target, elements, source.shape[axis])
        shape = resized(source.shape, 2 * ceil_div(source.shape[axis], span))
        summaries = tensors.build("nn.summarise", shape, dtype, [source], kind=kind, axis=axis, span=span)
        axes, merged = [axis], resized(x.shape, 2)
        if shape[:axis] != x.shape[:axis]:  # a row is several channels
            summaries = tensors.reshape(summaries, (*x.shape[:2], length // source.shape[2], shape[2]))
            axes, merged = [2, 3], (*x.shape[:2], 1, 2)
        attributes = {"kind": kind, "span": span, "length": source.shape[axis], "epsilon": get(op, "epsilon", 0.0)}
        both = tensors.build("nn.merge_summaries", merged, dtype, [summaries], axes=axes, **attributes)
        both = tensors.reshape(both, resized(x.shape, 2))
        shift, factor = (tensors.extract(both, resized([0] * len(x.shape), at), resized(x.shape, 1)) for at in (0, 1))
        return tensors.pointwise(partial(_normalised, kind), x, shift, factor)


def _split(module: ir.Module, has_convolutions: bool, op: ir.OpView) -> Tensor | None:
    if isinstance(op, nn.NormOp | nn.SoftmaxOp):
        split = _split_normalisation(target_of(module), op, image := _image_under(op))
        return _by_pixels(op, image) if image and has_convolutions and not split else split
    return _split_reduction(module, op) if ops.is_reduction(op) else None


def run(module: ir.Module) -> None:
    has_convolutions = any(isinstance(op, nn.ConvOp) for op in body_of(main_of(module)).operations)
    rewrite(module, partial(_split, module, has_convolutions))
