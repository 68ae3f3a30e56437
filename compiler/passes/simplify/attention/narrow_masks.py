"""Has attention read one row of a bias whose rows are all the same, as those of a padding mask are.

    attention(q, k, v, broadcast(mask): 8x1x384x384)    ->    attention(q, k, v, row: 8x1x1x384)

Exporters spread the mask over the queries, and every head would read all of that.
"""

from functools import partial

from texelc.compiler.ir import ops, tensors
from texelc.compiler.ir.rewriting import repeats, replacing, rewrite
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects.bindings import ir
from texelc.dialects.types import shape_of


def _narrow(rows: dict[ir.Value, Tensor], op: ir.OpView) -> None:
    if ops.name_of(op) != "nn.attention" or op.bias is None or len(shape := shape_of(op.bias)) < 2 or shape[-2] == 1:
        return
    if op.bias not in rows and repeats(op.bias, len(shape) - 2):
        whole = Tensor.of(op.bias)
        with replacing(op):
            rows[op.bias] = tensors.indexed(
                (*shape[:-2], 1, shape[-1]), whole.dtype, lambda at: whole.at(*at[:-2], 0, at[-1])
            )
    if op.bias in rows:
        op.operands[3] = rows[op.bias].value


def run(module: ir.Module) -> None:
    rewrite(module, partial(_narrow, {}))
