"""Under `quantize="int8"` or `"int4"`, replaces the float weights of products and the embedding tables with codes.

    matmul(x, w)    ->    matmul(x, dequantize(codes(w, scales), scales(w)))

Eight bits take a scale for each output channel, and four bits one for each 32 terms of a sum. Under "int4", the weights
whose errors matter most take eight, within a budget. Small weights, masks, and the weights of the nodes in `keep_fp32`
stay as they are. The host computes the codes when it packs the weight.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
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
LEVELS: tuple = 7.0, 7.5, 8.0, 8.5, 9.0
"""The search for a 4-bit scale puts a block's extreme at each of these. Beyond 8 it is clipped."""
SMALLEST = 4096
"""A weight of fewer elements would save little, and such layers often cost the most accuracy."""
SHORTEST_ROW = 32
"""With fewer elements for each scale, the scales would take much of what the codes save."""
MASKING = 1e4
"""No trained weight is this large, but the entries of a mask are. One would round all that shares its scale to 0."""
WIDER_SHARE = 0.3
"""Under "int4", up to this share of the elements take 8 bits. That adds less than a quarter to the bytes."""
MAX_FOLLOWED = 256
"""A search for what a result feeds visits so many ops."""


@dataclass(frozen=True)
class _Use:
    """An op reads a weight, which is `source` with its axes in the order `axes`."""

    op: ir.OpView
    weight: ir.Value
    source: ir.Value
    axes: Shape
    row: Shape
    """These axes of `source` make one row, the fastest last."""

    @property
    def key(self) -> tuple[ir.Value, Shape]:
        """A tied embedding has two uses with one key, and is quantised once."""
        return self.source, self.row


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
    scales = tensors.derive(f"{dtype} scales", sizes, weight, axes=LEVELS if dtype == "int4" else ())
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


def _uses(block: ir.Block, kept: set[str]) -> Iterator[_Use]:
    for op in block.operations:
        for weight, row in dict(_weights(op)).items():
            if not nn.is_constant(weight) or dtype_of(weight) not in ("float32", "float16"):
                continue
            if obstacle := _obstacle(op, weight, row, kept):
                remark(op, f"its weight is not quantised: {obstacle}")
                continue
            source, axes = untransposed(weight)
            yield _Use(op, weight, source, axes, tuple(axes[axis] for axis in row))


def _feeds(op: ir.OpView, is_goal: Callable[[ir.OpView], bool], passes: Callable[[ir.OpView], bool]) -> bool:
    """Tells whether an op's result reaches a goal, through ops that each pass it on."""
    waiting = [op]
    for each in itertools.islice(waiting, MAX_FOLLOWED):
        users = [ops.outermost(user) for result in each.results for user in ops.users(result)]
        if any(map(is_goal, users)):
            return True
        waiting += [user for user in dict.fromkeys(users) if user not in waiting and passes(user)]
    return False


def _gives_an_output(op: ir.OpView) -> bool:
    """No later layer averages out the errors of such a product."""
    return _feeds(
        op,
        lambda user: ops.name_of(user) == "func.return",
        lambda user: not ops.is_anchor(user) or isinstance(user, nn.SoftmaxOp),
    )


def _feeds_attention(op: ir.OpView) -> bool:
    """Such a product has few weights, and its errors stay in the keys and values that all later tokens read."""

    def is_attention(user: ir.OpView) -> bool:
        is_spelled_out = isinstance(user, nn.MatmulOp) and not any(map(nn.is_constant, user.operands))
        return isinstance(user, nn.AttentionOp) or (is_spelled_out and Quantized.weight(user.rhs) is None)

    return _feeds(op, is_attention, lambda user: not ops.traits_of(user).is_product)


def _widened(uses: list[_Use]) -> dict[tuple[ir.Value, Shape], str]:
    """Returns the weights that take 8 bits under "int4", each with its reason."""
    sizes = {use.key: ops.elements(use.source) for use in uses}
    wide = {
        use.key: f"its input channels are no multiple of {BLOCK}"
        for use in uses
        if shape_of(use.source)[use.row[-1]] % BLOCK
    }
    products = [use for use in uses if ops.traits_of(use.op).is_product]
    before_attention = [use for use in products if _feeds_attention(use.op)]
    last = [use for use in products[::-1] if use not in before_attention and _gives_an_output(use.op)]
    room = WIDER_SHARE * sum(sizes.values()) - sum(sizes[key] for key in wide)
    for reason, chosen in ("it gives an output", last), ("it feeds attention", before_attention):
        for use in chosen:
            if use.key not in wide and sizes[use.key] <= room:
                wide[use.key], room = reason, room - sizes[use.key]
    return wide


def run(module: ir.Module) -> None:
    options, block = options_of(module), body_of(main_of(module))
    if options.quantize is None:
        return
    uses = list(_uses(block, set(options.keep_fp32)))
    wide = _widened(uses) if options.quantize == "int4" else {}
    made: dict[tuple[ir.Value, Shape], Quantized] = {}
    for use in uses:
        op, dtype = use.op, "int8" if use.key in wide else options.quantize
        if use.key in wide:
            remark(op, f"its weight takes 8 bits: {wide[use.key]}")
        with ir.InsertionPoint(op), op.location:
            made[use.key] = made.get(use.key) or _quantized(Tensor.of(use.source), use.row, dtype)
            replacement = made[use.key].transposed(use.axes).build().value
        if ops.traits_of(op).is_product:
            op.operands[1] = replacement
        for read in ops.nested(op):
            if ops.name_of(read) == "tensor.extract" and read.operands[0] == use.weight:
                read.operands[0] = replacement
    erase_unused(block)
