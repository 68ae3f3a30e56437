"""Has attention read one row of a bias whose rows are all the same, as those of a padding mask are.

    attention(q, k, v, broadcast(mask): 8x1x384x384)    ->    attention(q, k, v, row: 8x1x1x384)

Exporters spread the mask over the queries, and every head would read all of that.
"""

from functools import partial

from texelc.compiler.ir import ops, tensors
from texelc.compiler.ir.rewriting import replacing, rewrite
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.types import shape_of

MAX_OPS = 64
"""A bias that comes from more than these is taken to vary."""


def _sources(value: ir.Value, axis: int) -> list[tuple[ir.Value, int]] | None:
    """Returns the operands and their axes through which alone a tensor can vary along an axis, if that is known."""
    op = value.owner
    if ops.name_of(op) == "nn.reshape":
        before = ops.follow_axis(op, value, op.input, axis)
        is_same = before is not None and shape_of(op.input)[before] == shape_of(value)[axis]
        return [(op.input, before)] if before is not None and is_same else None
    if ops.name_of(op) != ops.GENERIC or ops.is_reduction(op):
        return None
    maps = ops.axis_maps(op)
    loop, indices = maps[-1][axis], (each for each in ops.nested(op) if ops.name_of(each) == "linalg.index")
    if any(get(each, "dim") == loop and ops.users(each.result) for each in indices):
        return None
    inputs = (pair for pair in zip(op.operands, maps, strict=True) if not ops.producer(pair[0], "tensor.empty"))
    return [(operand, at) for operand, axes in inputs for at, each in enumerate(axes) if each == loop]


def _repeats(value: ir.Value, axis: int) -> bool:
    pending = [(value, axis)]
    for _ in range(MAX_OPS):
        if not pending:
            return True
        if (sources := _sources(*pending.pop())) is None:
            return False
        pending += sources
    return False


def _narrow(rows: dict[ir.Value, Tensor], op: ir.OpView) -> None:
    if ops.name_of(op) != "nn.attention" or op.bias is None or len(shape := shape_of(op.bias)) < 2 or shape[-2] == 1:
        return
    if op.bias not in rows and _repeats(op.bias, len(shape) - 2):
        whole = Tensor.of(op.bias)
        with replacing(op):
            rows[op.bias] = tensors.indexed(
                (*shape[:-2], 1, shape[-1]), whole.dtype, lambda at: whole.at(*at[:-2], 0, at[-1])
            )
    if op.bias in rows:
        op.operands[3] = rows[op.bias].value


def run(module: ir.Module) -> None:
    rewrite(module, partial(_narrow, {}))
