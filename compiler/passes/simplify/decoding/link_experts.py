"""Links the rows that take the same expert, so that a tile of them reads that expert's weight once.

    expert_matmul(x, w, experts)    ->    expert_matmul(x, w, experts, links(experts))

The products of one mixture share their links. Where there can be no more rows than experts, few would share a tile.
"""

from collections.abc import Sequence

from texelc.compiler.builder.control import fold
from texelc.compiler.builder.index import Index
from texelc.compiler.builder.values import Val, as_val, constant, minimum, select
from texelc.compiler.ir import ops, tensors
from texelc.compiler.ir.rewriting import replacing, rewrite
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.nn_decoding import ExpertMatmulOp
from texelc.dialects.types import describe, shape_of
from texelc.runtime.sizes.dim import upper


def _links(experts: Tensor) -> Tensor:
    (rows,) = experts.shape

    def element(at: Sequence[Index]) -> Val:
        row, own = as_val(at[0], "int32"), experts.at(at[0])

        def turn(number: Index, found: list[Val]) -> list[Val]:
            (earlier, following), other, is_alike = found, as_val(number, "int32"), experts.at(number).eq(own)
            earlier += (is_alike & (other < row)).cast("int32")
            return [earlier, select(is_alike & (other > row), minimum(following, other), following)]

        return select(as_val(at[1]).eq(0), *fold(rows, [constant(0, "int32"), as_val(rows, "int32")], turn))

    return tensors.indexed((rows, 2), "int32", element)


def run(module: ir.Module) -> None:
    known: dict[ir.Value, Tensor] = {}

    def link(op: ir.OpView) -> Tensor | None:
        if (
            not isinstance(op, ExpertMatmulOp)
            or op.links is not None
            or upper(shape_of(op.lhs)[0]) <= shape_of(op.rhs)[0]
        ):
            return None
        source = op.experts
        while ops.name_of(source.owner) == "nn.reshape":
            source = source.owner.input
        with replacing(op):
            known[source] = known.get(source) or _links(Tensor.of(op.experts))
            kept = {name: get(op, name) for name in op.attributes if name.startswith("texelc.")}
            operands = [*map(Tensor.of, op.operands), known[source]]
            return tensors.build(ops.name_of(op), *describe(op.result.type), operands, **kept)

    rewrite(module, link)
