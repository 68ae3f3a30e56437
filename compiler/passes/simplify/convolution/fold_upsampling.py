"""Convolves a picture before it is enlarged by repeating its pixels, with a smaller filter for each phase.

    conv(repeat(x, 2x2), w: 3x3)    ->    crop(interleave(conv(x, phases(w): 2x2, four times as many filters)))

Taps that meet copies of one pixel become one tap, with the sum of their weights. That takes 4/9 of the products, and
the enlarged picture is never stored.
"""

from functools import partial
from math import prod

from texelc.compiler.builder.rounding import ceil_div
from texelc.compiler.ir import ops, tensors
from texelc.compiler.ir.diagnostics import remark
from texelc.compiler.ir.geometry import Geometry
from texelc.compiler.ir.module import is_short_of_memory, options_of
from texelc.compiler.ir.rewriting import replacing, rewrite
from texelc.compiler.ir.tensors import Tensor
from texelc.compiler.memory.precision import HALF_MAX, bound_of
from texelc.dialects import nn
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.types import is_float, shape_of
from texelc.dialects.typical import typical

LEAST_PIXELS = 256
"""With fewer, the reading of the weights takes the time, and those grow."""
LEAST_BESIDE_WINOGRAD = 2048
"""Winograd saves as many products, and has no border to crop."""


def _divisor(index: ir.Value, axis: int, size: int) -> int | None:
    """Returns `n` if an index is that of an axis of the result over `n`."""
    divisor: float | None = 1
    if (quotient := ops.producer(index, "arith.divui")) is not None:
        index, divisor = quotient.operands[0], ops.scalar_constant(quotient.operands[1])
    position = ops.producer(index, "linalg.index")
    is_axis = get(position, "dim") == axis if position is not None else size == 1 and ops.scalar_constant(index) == 0
    return divisor if is_axis and isinstance(divisor, int) else None


def _repeated(value: ir.Value) -> tuple[Tensor, list[int]] | None:
    """Returns the picture whose pixels a tensor repeats, and how often along each spatial axis."""
    op = ops.producer(value, ops.GENERIC)
    read = None if op is None or ops.is_reduction(op) else ops.producer(ops.yielded(op), "tensor.extract")
    if op is None or read is None or ops.axis_maps(op)[-1] != tuple(range(len(shape := shape_of(value)))):
        return None
    source, *indices = read.operands
    if len(indices) != len(shape):
        return None
    factors = [_divisor(index, axis, shape[axis]) or 0 for axis, index in enumerate(indices)]
    is_whole = shape == tuple(size * factor for size, factor in zip(shape_of(source), factors, strict=True))
    return (Tensor.of(source), factors[2:]) if is_whole and factors[:2] == [1, 1] and prod(factors) > 1 else None


def _obstacle(module: ir.Module, op: ir.OpView, x: Tensor, factors: list[int]) -> str | None:
    geometry, options = Geometry.of(op), options_of(module)
    if not nn.is_constant(op.weight) or shape_of(op.weight)[0] > 1 or {*geometry.strides, *geometry.dilations} != {1}:
        return "it has groups, strides, dilations or a computed weight"
    if any(
        factor > 1 and (size == 1 or (size - 1) % factor) for size, factor in zip(geometry.kernel, factors, strict=True)
    ):
        return "its phases would not have equally many taps"
    if bound_of(op.weight) * prod(factors) > HALF_MAX:
        return "the sums of its weights may not fit in fp16"
    if options.weight_budget is not None or is_short_of_memory(module, 4 * ops.elements(op.result)):
        return "memory is short"
    suits_winograd = geometry.kernel == (3, 3) and options.precision == "fp32" and x.dtype == "float32"
    least = LEAST_BESIDE_WINOGRAD if suits_winograd else LEAST_PIXELS
    return "it has few pixels" if typical(x.shape[0] * prod(x.shape[2:])) < least else None


def _interleaved(phases: Tensor, factors: list[int]) -> Tensor:
    """Returns `[N, phases·C, *space]` as `[N, C, *(space·factors)]`."""
    (batch, channels, *space), rank = phases.shape, len(factors)
    apart = tensors.reshape(phases, (batch, *factors, channels // prod(factors), *space))
    order = [0, rank + 1, *(axis for each in range(rank) for axis in (rank + 2 + each, 1 + each))]
    sizes = (size * factor for size, factor in zip(space, factors, strict=True))
    return tensors.reshape(tensors.transpose(apart, order), (batch, channels // prod(factors), *sizes))


def _fold(module: ir.Module, op: ir.OpView) -> Tensor | None:
    found = _repeated(op.input) if isinstance(op, nn.ConvOp) and nn.BYTES not in op.attributes else None
    if found is None or not is_float(found[0].dtype):
        return None
    (x, factors), weight, geometry, result = found, Tensor.of(op.weight), Geometry.of(op), Tensor.of(op.result)
    if obstacle := _obstacle(module, op, x, factors):
        remark(op, f"the enlargement of its input is not folded into it: {obstacle}")
        return None
    pads = list(map(ceil_div, geometry.pads, factors))
    starts = [new * factor - old for new, factor, old in zip(pads, factors, geometry.pads, strict=True)]
    space = [
        ceil_div(start + size, factor) for start, size, factor in zip(starts, result.shape[2:], factors, strict=True)
    ]
    taps = [(size - 1) // factor + 1 for size, factor in zip(geometry.kernel, factors, strict=True)]
    filters = prod(factors) * weight.shape[1]
    with replacing(op, [op.input.owner]):
        weight = tensors.derive("phases", (1, filters, weight.shape[2], *taps), weight, axes=tuple(factors))
        window = {"strides": geometry.strides, "dilations": geometry.dilations, "pads": pads}
        phases = tensors.build("nn.conv", (result.shape[0], filters, *space), result.dtype, [x, weight], **window)
        return tensors.extract(_interleaved(phases, factors), [0, 0, *starts], result.shape)


def run(module: ir.Module) -> None:
    rewrite(module, partial(_fold, module))
