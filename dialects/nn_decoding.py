"""The ops of the `nn` dialect that serve batches of states and mixtures of experts."""

from texelc.dialects.bindings import ext, ir
from texelc.dialects.nn import Dialect, Operand, Result, check_attention
from texelc.dialects.types import describe, shape_of
from texelc.dialects.verify import Complaints, verifier


class RaggedAttentionOp(Dialect.Operation, name="ragged_attention", traits=[ext.Pure]):
    """Does what `nn.attention` does, where each index of the first axis has only its first `lengths` keys."""

    query: Operand
    key: Operand
    value: Operand
    lengths: Operand
    bias: Operand | None
    scale: ir.FloatAttr
    output: Result

    @verifier
    def verify_invariants(self) -> Complaints:
        yield from check_attention(self)
        if len(shape := shape_of(self.output)) < 3 or describe(self.lengths.type) != (shape[:1], "int32"):
            yield "needs a batch axis, and one i32 length for each index of it"


class WriteLinesOp(Dialect.Operation, name="write_lines", traits=[ext.Pure]):
    """Writes each of `rows` to its one of `lines` in the pool of a `state`. A negative line drops its row.

    The result must be an output, as that of `nn.write_rows` must. It may have the same two further results.
    """

    rows: Operand
    lines: Operand
    state: ir.IntegerAttr
    output: Result

    @verifier
    def verify_invariants(self) -> Complaints:
        rows, result = shape_of(self.rows), shape_of(self.output)
        if len(rows) != 2 or rows[1:] != result[1:] or describe(self.lines.type) != (rows[:1], "int32"):
            yield "needs a matrix of rows as wide as the pool, and one i32 line for each"


class ExpertMatmulOp(Dialect.Operation, name="expert_matmul", traits=[ext.Pure]):
    """Multiplies each row of `lhs`, `[M, K]`, by the one of `rhs`, `[E, K, N]`, that `experts` names for it.

    `links` has two numbers for each row: how many earlier rows take the same expert, and the next row that does, or M.
    """

    lhs: Operand
    rhs: Operand
    experts: Operand
    links: Operand | None
    output: Result

    @verifier
    def verify_invariants(self) -> Complaints:
        lhs, rhs, result = (shape_of(value) for value in (self.lhs, self.rhs, self.output))
        if (len(lhs), len(rhs)) != (2, 3) or (lhs[1], lhs[0], rhs[2]) != (rhs[1], *result):
            yield f"cannot multiply {lhs} by {rhs} into {result}"
        wanted = [(lhs[:1], "int32"), ((*lhs[:1], 2), "int32")]
        if any(describe(each.type) != own for each, own in zip(list(self.operands)[2:], wanted, strict=False)):
            yield "needs one i32 expert for each row, and any links in pairs of i32"
