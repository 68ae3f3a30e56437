"""Gives a large convolution of a few channels to the matrix units, which take 8 halves or 16 bytes at once.

    conv(x: 3 channels, w: 7x7)    ->    conv(u: 32 channels, w: 7x1)

The channels of `u` are the taps along the last axis for each pixel of the result, and then some zeros. An input of
the model, moved or not, is unfolded even if it has more channels, since they are not neighbours in memory.
"""

from collections.abc import Sequence
from functools import partial
from math import prod

from texelc.compiler.builder.control import holds
from texelc.compiler.builder.index import Index, within
from texelc.compiler.builder.rounding import aligned, power_above
from texelc.compiler.builder.values import Val, select
from texelc.compiler.ir import ops, tensors
from texelc.compiler.ir.diagnostics import remark
from texelc.compiler.ir.geometry import Geometry
from texelc.compiler.ir.module import options_of, target_of
from texelc.compiler.ir.quantized import number
from texelc.compiler.ir.rewriting import replacing, rewrite
from texelc.compiler.ir.tensors import Tensor
from texelc.compiler.kernels.tiles.units import HALVES, units_of
from texelc.dialects import nn
from texelc.dialects.bindings import ir
from texelc.dialects.types import describe, is_float
from texelc.dialects.typical import typical

LEAST_PRODUCTS = 100_000_000
"""With fewer, the launch that writes the copy costs more than the matrix units save."""
LEAST_FILTERS, LEAST_WEIGHTS = 32, 1024
"""With fewer of both, a pixel takes less time to compute than to copy."""
MOST_CHANNELS = 256
STEP = 64
"""Up to so many channels are padded to a power of two, so that a step of the product takes whole taps."""


def _unfolded_weight(weight: Tensor, channels: int) -> Tensor:
    groups, filters, inputs, *kernel = weight.shape
    last = len(weight.shape) - 1
    by_tap = tensors.transpose(weight, (0, 1, last, *range(2, last)))
    joined = tensors.reshape(by_tap, (groups, filters, kernel[-1] * inputs, *kernel[:-1], 1))
    if not (missing := channels - joined.shape[2]):
        return joined
    zeros = tensors.derive("broadcast", (groups, filters, missing, *joined.shape[3:]), number(0, 0, weight.dtype))
    return tensors.derive("concat", (groups, filters, channels, *joined.shape[3:]), joined, zeros, (2,))


def _unfold(in_halves: bool, op: ir.OpView) -> Tensor | None:
    if ops.name_of(op) != "nn.conv":
        return None
    (shape, dtype), x, weight, geometry = (
        describe(op.result.type),
        Tensor.of(op.input),
        Tensor.of(op.weight),
        Geometry.of(op),
    )
    groups, filters, inputs = weight.shape[:3]
    is_bytes = nn.BYTES in op.attributes
    multiple = 2 * HALVES if is_bytes else HALVES
    if groups > 1 or not (is_bytes or (in_halves and is_float(dtype))) or not geometry.kernel:
        return None
    taps, is_input = geometry.kernel[-1] * inputs, isinstance(ops.origin(op.input).owner, ir.Block) and not is_bytes
    if inputs >= multiple and not (is_input and taps <= MOST_CHANNELS):
        return None
    products = typical(prod(shape)) * prod(weight.shape[2:])
    is_light = filters < LEAST_FILTERS and typical(prod(weight.shape)) < LEAST_WEIGHTS
    if not nn.is_constant(op.weight) or is_light or products < LEAST_PRODUCTS:
        remark(op, "its few channels are not unfolded for the matrix units: it is small, or its weight is computed")
        return None

    def element(coords: Sequence[Index]) -> Val:
        image, channel, *place = coords
        along = place[-1] * geometry.strides[-1] + channel // inputs * geometry.dilations[-1] - geometry.pads[-1]
        value, inside = x.at(image, channel % inputs, *place[:-1], along), within([along, channel], [x.shape[-1], taps])
        return select(holds(inside), value, 0) if inside else value

    channels = aligned(taps, multiple)
    channels = power_above(channels) if channels <= STEP and not is_bytes else channels
    with replacing(op):
        unfolded = tensors.indexed((shape[0], channels, *x.shape[2:-1], shape[-1]), x.dtype, element)
        return tensors.build(
            "nn.conv",
            shape,
            dtype,
            [unfolded, _unfolded_weight(weight, unfolded.shape[1])],
            strides=[*geometry.strides[:-1], 1],
            dilations=[*geometry.dilations[:-1], 1],
            pads=[*geometry.pads[:-1], 0],
            **{nn.BYTES: ir.UnitAttr.get()} if is_bytes else {},
        )


def run(module: ir.Module) -> None:
    options = options_of(module)
    has_room = options.optimize == "performance" and options.memory_budget is None
    if units_of(target_of(module)) and has_room:
        rewrite(module, partial(_unfold, options.precision == "fp16"))
