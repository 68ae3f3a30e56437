"""Gates, such as SwiGLU: pointwise ops that join two tensors into one.

Where the two are the even and the odd columns of one product, a work-item holds both of each pair. The gate can then
be that product's epilogue.
"""

from texelc.compiler.ir import ops
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.types import shape_of

PAIR = 2
MAX_OPS = 16


def parity(op: ir.OpView | ir.Block) -> int | None:
    """Returns 0 for a slice that takes all even columns of a tensor, 1 for all odd ones, and else None."""
    if ops.name_of(op) != "tensor.extract_slice":
        return None
    (*rows, columns), (*starts, first) = shape_of(op.result), get(op, "static_offsets")
    is_half = shape_of(op.operands[0]) == (*rows, PAIR * columns) and not any(starts)
    return first if is_half and get(op, "static_strides") == (*[1] * len(rows), PAIR) else None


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
