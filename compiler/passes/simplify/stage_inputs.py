"""Where a language model takes a token or two, has its products and its attention compute their own inputs.

    matmul(norm(x) · g, w)    ->    the same, with the norm and the scaling marked `texelc.recompute`

Each work-group of the product then computes the whole row once more, in place of a launch for it. So it is for
other pointwise ops, and for the rotary embedding of a query.
"""

from math import prod

from texelc.compiler.chains.eligibility import launch_nanoseconds
from texelc.compiler.ir import ops
from texelc.compiler.ir.diagnostics import remark
from texelc.compiler.ir.module import body_of, generality_of, main_of, target_of
from texelc.compiler.ir.quantized import Quantized
from texelc.compiler.kernels.contraction.matvec import FEW_ROWS, LEAST_TERMS
from texelc.compiler.kernels.contraction.panels import staged_limit
from texelc.dialects import nn
from texelc.dialects.attributes import get, put
from texelc.dialects.bindings import ir
from texelc.dialects.nn_decoding import RaggedAttentionOp
from texelc.dialects.types import dtype_of, shape_of
from texelc.dialects.typical import assuming, typical
from texelc.runtime.sizes.dim import is_open

MAX_OPS = 16
GROUPS_PER_UNIT = 4
SHARE_OF_PEAK = 0.25
"""A row's few elements are computed at this share of the device's rate."""
_VIEWS = ("nn.reshape", "tensor.extract_slice", "tensor.concat")


def _is_norm(op: ir.OpView, row: ir.Value) -> bool:
    is_alike = isinstance(op, nn.NormOp) and shape_of(op.result) == shape_of(row) and dtype_of(op.result) != "float64"
    return is_alike and get(op, "axis") == len(shape_of(row)) - 1


def _keeps_places(op: ir.OpView) -> bool:
    """Tells whether each row of an op's result comes from the same row of its large operands."""
    if ops.name_of(op) != ops.GENERIC or ops.gathered(op):
        return False
    *maps, output = ops.axis_maps(op)
    return all(axes == output for axes in maps if len(axes) == len(output))


def _private_producers(reader: ir.OpView, takes_norm: bool) -> list[ir.OpView]:
    """Returns the ops that serve nothing but the first operand of `reader`. A norm among them ends the search."""
    row, found = reader.operands[0], [reader]
    waiting = [row]
    while waiting and len(found) <= MAX_OPS:
        op = (value := waiting.pop(0)).owner
        if isinstance(op, ir.Block) or op in found or not set(found).issuperset(ops.users(value)):
            continue
        if takes_norm and _is_norm(op, row) and all(map(_keeps_places, found[1:])):
            return [*found[1:], op]
        is_map = ops.name_of(op) == ops.GENERIC and not ops.is_anchor(op) and "scf.for" not in ops.body_names(op)
        if is_map or ops.name_of(op) in _VIEWS:
            found.append(op)
            waiting += ops.tensor_inputs(op)
    return found[1:]


def _stages(module: ir.Module, op: ir.OpView) -> bool:
    """Tells whether a product will get a schedule that computes its input once in each work-group."""
    target, (*rows, terms) = target_of(module), shape_of(op.lhs)
    is_float = dtype_of(op.result) in ("float32", "float16") and len(shape_of(op.rhs)) == 2 and not is_open(terms)
    has_weight = Quantized.weight(op.rhs) is not None or (nn.is_constant(op.rhs) and target.kind != "cpu")
    return is_float and has_weight and typical(prod(rows)) <= FEW_ROWS and LEAST_TERMS <= terms <= staged_limit(target)


def run(module: ir.Module) -> None:
    with assuming(generality_of(module).largest):
        _stage(module)


def _stage(module: ir.Module) -> None:
    target = target_of(module)
    for op in body_of(main_of(module)).operations:
        if isinstance(op, nn.AttentionOp | RaggedAttentionOp) and typical(shape_of(op.query)[-2]) <= FEW_ROWS:
            producers = _private_producers(op, takes_norm=False)
        elif isinstance(op, nn.MatmulOp) and _stages(module, op):
            producers = _private_producers(op, takes_norm=True)
            slots = sum(min(ops.recompute_cost(each), ops.MAX_RECOMPUTE_COST) for each in producers)
            flops = slots * typical(ops.elements(op.lhs)) * GROUPS_PER_UNIT * target.compute_units
            if flops / (target.gflops * SHARE_OF_PEAK) > launch_nanoseconds(module):
                remark(op, "it does not compute its own input: that would take longer than a launch")
                continue
        else:
            continue
        for each in producers:
            if ops.name_of(each) not in _VIEWS[:2]:
                put(each, ops.RECOMPUTE, ir.UnitAttr.get())
