"""Deals the sum of a product with few results out to several work-groups, where a matrix unit waits for its operands.

    matmul(x: 197x3072, w: 3072x768)    ->    p = matmul(x: 4x197x768, w: 4x768x768);  p[0] + p[1] + p[2] + p[3]

A compute unit reads only so many bytes in a microsecond. To give each unit some of few results, tiles must be small,
and so their operands are read many times. With the sum in parts, the tiles can be larger. A convolution becomes one
with a group for each part of its channels. The parts stay in fp32, and a norm that follows adds them as it reads.
"""

import operator
from collections.abc import Iterator
from functools import partial, reduce
from itertools import product
from math import prod
from typing import NamedTuple

from texelc.compiler.builder.rounding import ceil_div
from texelc.compiler.chains.eligibility import launch_nanoseconds
from texelc.compiler.ir import ops, tensors
from texelc.compiler.ir.diagnostics import node_names
from texelc.compiler.ir.module import is_short_of_memory, main_of, options_of, state_of, target_of
from texelc.compiler.ir.rewriting import replacing, rewrite
from texelc.compiler.ir.tensors import Tensor
from texelc.compiler.kernels.contraction.matvec import FEW_ROWS
from texelc.compiler.kernels.tiles.costs import product_costs
from texelc.compiler.kernels.tiles.units import units_of
from texelc.dialects import nn
from texelc.dialects.attributes import get, put
from texelc.dialects.bindings import ir
from texelc.dialects.types import dtype_of, shape_of
from texelc.runtime.format.target import Target
from texelc.runtime.sizes.dim import is_open

MAX_PARTS = 8
CHANNELS = 32
"""Each part has a multiple of so many channels."""
MARGIN = 0.9
"""Both kernels together must promise this share of the whole product's time."""
_TILES = list(product((16, 32, 64, 128, 192), (32, 64, 96, 128, 192)))
_IDLE_COLUMNS = 32
"""The unit takes as long to read a tile's rows as to multiply them by so many columns."""
_HALO_ROWS, _HALO_COPIES = 64, 2
"""From so many rows, a tile of a sliding convolution reads each pixel about this often, and not once for each tap."""


class _Sizes(NamedTuple):
    rows: int
    columns: int
    channels: int
    taps: int
    slides: bool


def _sizes(op: ir.OpView) -> _Sizes | None:
    """Returns the sizes of a product with one constant weight."""
    weight, elements = shape_of(op.operands[1]), ops.elements(op.result)
    if nn.BYTES in op.attributes or not nn.is_constant(op.operands[1]) or is_open(*shape_of(op.operands[0])):
        return None
    if isinstance(op, nn.MatmulOp):
        return _Sizes(elements // weight[1], weight[1], weight[0], 1, False) if len(weight) == 2 else None
    slides = get(op, "strides") == get(op, "dilations") == (1, 1)
    return _Sizes(elements // weight[1], *weight[1:3], prod(weight[3:]), slides) if weight[0] == 1 else None


def _times(target: Target, sizes: _Sizes, parts: int) -> Iterator[float]:
    """Yields the nanoseconds of the busiest compute unit, for each size of tile."""
    units, channels = units_of(target), sizes.channels // parts
    costs, rate = product_costs(target, units[-1]), target.gflops * units[0].speedup / target.compute_units
    for rows, columns in _TILES:
        copies = min(sizes.taps, _HALO_COPIES) if sizes.slides and rows >= _HALO_ROWS else sizes.taps
        reading = 2 * channels * (rows * copies + columns * sizes.taps) * costs.byte
        multiplying = 2 * rows * (columns + _IDLE_COLUMNS) * channels * sizes.taps / rate
        tiles = parts * ceil_div(sizes.rows, rows) * ceil_div(sizes.columns, columns)
        yield ceil_div(tiles, target.compute_units) * (max(reading, multiplying) + rows * columns * costs.result)


def _best_parts(module: ir.Module, sizes: _Sizes) -> int:
    target = target_of(module)
    streaming = 2 * sizes.columns * sizes.channels * sizes.taps / target.bandwidth_gbs

    def time(parts: int) -> float:
        own = max(min(_times(target, sizes, parts)), streaming)
        adding = launch_nanoseconds(module) + 4 * parts * sizes.rows * sizes.columns / target.bandwidth_gbs
        return own * MARGIN if parts == 1 else own + adding

    return min((parts for parts in range(1, MAX_PARTS + 1) if sizes.channels % (parts * CHANNELS) == 0), key=time)


def _in_parts(op: ir.OpView, sizes: _Sizes, parts: int) -> list[Tensor]:
    (lhs, rhs), shape, channels = map(Tensor.of, op.operands), shape_of(op.result), sizes.channels // parts
    if isinstance(op, nn.MatmulOp):
        lhs = tensors.transpose(tensors.reshape(lhs, (sizes.rows, parts, channels)), (1, 0, 2))
        operands = lhs, tensors.reshape(rhs, (parts, channels, sizes.columns))
        whole, axis = tensors.build("nn.matmul", (parts, sizes.rows, sizes.columns), "float32", operands), 0
    else:
        rhs = tensors.reshape(rhs, (sizes.columns, parts, channels, *rhs.shape[3:]))
        operands = lhs, tensors.transpose(rhs, (1, 0, *range(2, len(rhs.shape))))
        window = {name: get(op, name) for name in ("strides", "dilations", "pads")}
        whole, axis = (
            tensors.build("nn.conv", (shape[0], parts * shape[1], *shape[2:]), "float32", operands, **window),
            1,
        )
    put(whole.value.owner, ops.PARTIAL, True)
    own = [size // parts if each == axis else size for each, size in enumerate(whole.shape)]
    starts = ([part * size * (each == axis) for each, size in enumerate(own)] for part in range(parts))
    return [tensors.reshape(tensors.extract(whole, start, own), shape) for start in starts]


def _split(module: ir.Module, op: ir.OpView) -> Tensor | None:
    options = options_of(module)
    if not isinstance(op, nn.MatmulOp | nn.ConvOp) or (sizes := _sizes(op)) is None:
        return None
    in_halves = dtype_of(op.result) in ("float16", "float32" if options.precision == "fp16" else None)
    if not in_halves or options.keeps(node_names(op.location)) or sizes.rows <= FEW_ROWS or sizes.channels % CHANNELS:
        return None
    if (parts := _best_parts(module, sizes)) == 1 or is_short_of_memory(module, 4 * parts * ops.elements(op.result)):
        return None
    with replacing(op):
        partials = _in_parts(op, sizes, parts)
        return tensors.pointwise(lambda *each: reduce(operator.add, each), *partials, dtype=dtype_of(op.result))


def run(module: ir.Module) -> None:
    """A decoder's plans share their weights, which must therefore lie alike in all."""
    target = target_of(module)
    if target.kind == "desktop" and units_of(target) and not state_of(main_of(module)):
        rewrite(module, partial(_split, module))
