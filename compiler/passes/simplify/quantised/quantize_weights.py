"""Under `quantize="int8"` or `"int4"`, replaces the float weights of products and the embedding tables with codes.

    matmul(x, w)    ->    matmul(x, dequantize(codes(w, scales), scales(w)))

Eight bits take a scale for each output channel, and four bits one for each 32 terms of a sum. Small weights, masks,
and the weights of the nodes in `keep_fp32` stay as they are. The host computes the codes when it packs the weight.
"""

from collections.abc import Iterator
from math import prod

from texelc.compiler.ir import ops, tensors
from texelc.compiler.ir.diagnostics import node_names, remark
from texelc.compiler.ir.geometry import weight_axes
from texelc.compiler.ir.module import body_of, main_of, options_of
from texelc.compiler.ir.quantized import Quantized, untransposed
from texelc.compiler.ir.rewriting import erase_unused
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects import nn
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.types import Shape, dtype_of, shape_of

BLOCK = 32
SMALLEST = 4096
"""A weight of fewer elements would save little, and such layers often cost the most accuracy."""
SHORTEST_ROW = 32
"""With fewer elements for each scale, the scales would take much of what the codes save."""
MASKING = 1e4
"""No trained weight is this large, but the entries of a mask are. One would round all that shares its scale to 0."""


def _weights(op: ir.OpView) -> Iterator[tuple[ir.Value, Shape]]:
    """Yields the tensors that are weights if they are constant, each with the axes of one row, the fastest last."""
    if ops.traits_of(op).is_product:
        order = weight_axes(op)[0]
        yield op.operands[1], order[2:] if ops.name_of(op) == "nn.conv" else order[-1:]
    elif ops.name_of(op) == ops.GENERIC:
        for read in (inner for inner in ops.nested(op) if ops.name_of(inner) == "tensor.extract"):
            table, *coords = read.operands
            if len(coords) == 2 and [ops.name_of(each.owner) for each in coords] == [
                "arith.index_cast",
                "linalg.index",
            ]:
                yield table, (1,)


def _quantized(weight: Tensor, row: Shape, dtype: str) -> Quantized:
    """The codes are symmetric: signed bytes, or unsigned nibbles around 8."""
    rank = len(weight.shape)
    spans = [size if axis in row and dtype == "int8" else 1 for axis, size in enumerate(weight.shape)]
    blocks = tuple(BLOCK if axis == row[-1] and dtype == "int4" else 1 for axis in range(rank))
    spans = [span * block for span, block in zip(spans, blocks, strict=True)]
    sizes = [size // span for size, span in zip(weight.shape, spans, strict=True)]
    scales = tensors.derive(f"{dtype} scales", sizes, weight)
    codes = tensors.build("nn.derive", weight.shape, dtype, [weight, scales], kind=f"{dtype} codes", axes=())
    return Quantized(codes, scales, None, 8 if dtype == "int4" else 0, dtype == "int8", blocks, weight.dtype)


def _holds_extremes(weight: ir.Value) -> bool:
    """Tells whether a stored array that a constant is made of has a number that no scale suits."""
    op = weight.owner
    if isinstance(op, nn.WeightOp):
        return get(op, "bound") >= MASKING or get(op, nn.NOT_FINITE, False)
    return any(map(_holds_extremes, op.operands))


def _obstacle(op: ir.OpView, weight: ir.Value, row: Shape, kept: set[str]) -> str | None:
    length = prod(shape_of(weight)[axis] for axis in row)
    if not kept.isdisjoint(node_names(op.location)):
        return "keep_fp32 names its node"
    if ops.elements(weight) < SMALLEST or length < SHORTEST_ROW:
        return f"it has fewer than {SMALLEST} elements, or fewer than {SHORTEST_ROW} for each output"
    if _holds_extremes(weight):
        return f"it holds a number that is not within ±{MASKING:,.0f}, as a mask does"
    return None


def run(module: ir.Module) -> None:
    options, block = options_of(module), body_of(main_of(module))
    if options.quantize is None:
        return
    made: dict[tuple[ir.Value, Shape], Quantized] = {}  # a tied embedding is quantised once
    for op in list(block.operations):
        for weight, row in dict(_weights(op)).items():
            if not nn.is_constant(weight) or dtype_of(weight) not in ("float32", "float16"):
                continue
            if obstacle := _obstacle(op, weight, row, set(options.keep_fp32)):
                remark(op, f"its weight is not quantised: {obstacle}")
                continue
            dtype = options.quantize
            if dtype == "int4" and shape_of(weight)[row[-1]] % BLOCK:
                remark(op, f"its weight takes 8 bits: its input channels are no multiple of {BLOCK}")
                dtype = "int8"
            source, axes = untransposed(weight)
            key = source, tuple(axes[axis] for axis in row)
            with ir.InsertionPoint(op), op.location:
                made[key] = made.get(key) or _quantized(Tensor.of(source), key[1], dtype)
                replacement = made[key].transposed(axes).build().value
            if ops.traits_of(op).is_product:
                op.operands[1] = replacement
            for read in ops.nested(op):
                if ops.name_of(read) == "tensor.extract" and read.operands[0] == weight:
                    read.operands[0] = replacement
    erase_unused(block)
