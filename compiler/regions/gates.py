"""Gates, such as SwiGLU: pointwise ops that join two tensors into one.

Where the two are the even and the odd columns of one product, a work-item holds both of each pair. The gate can then
be that product's epilogue.
"""

from texelc.compiler.ir import ops
from texelc.compiler.ir.quantized import Quantized
from texelc.compiler.ir.rewriting import has_one_user
from texelc.dialects import nn
from texelc.dialects.bindings import ir
from texelc.dialects.types import shape_of

MAX_OPS = 16


def meet_in_gate(first: ir.Value, second: ir.Value) -> bool:
    """Tells whether a few pointwise ops join two tensors into one, and nothing else reads them or their steps."""
    waiting = set(map(ops.outermost, [*ops.users(first), *ops.users(second)]))
    for _ in range(MAX_OPS if shape_of(first) == shape_of(second) else 0):
        op = next(one for one in waiting if all(one == other or one.is_before_in_block(other) for other in waiting))
        if not ops.is_pointwise(op) or shape_of(op.result) != shape_of(first):
            return False
        waiting.remove(op)
        if not waiting:
            return True
        waiting.update(map(ops.outermost, ops.users(op.result)))
    return False


def obstacle(weight: ir.Value) -> str | None:
    """Returns why the columns of a product's weight cannot be put in another order, or None if they can."""
    if (quantized := Quantized.weight(weight)) is None and not nn.is_constant(weight):
        return "its weight is not constant"
    if quantized and quantized.varies_along(-1) and quantized.blocks[-1] > 1:
        return "neighbouring columns of its weight share their scales"
    return None if has_one_user(weight) else "its weight would be stored twice"
