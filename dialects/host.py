"""The `host` dialect: what the host does in a run, inside and between `scf.if` and `scf.while`.

These ops give values to symbols, which the types of later tensors use. A loop gives its own a new value in each turn.
Each op that does so has an `origin`: its node's name, a "#" and a number. None of them is pure.
"""

from typing import Any

from texelc.dialects.attributes import get
from texelc.dialects.bindings import ext, ir
from texelc.dialects.nn import Operand, Result
from texelc.dialects.types import describe, dtype_of, shape_of
from texelc.dialects.verify import Complaints, verifier
from texelc.runtime.sizes.dim import Dim, is_open

SLOTS = "texelc.slots"
"""On an op of the host, this gives the slot of each tensor that it defines."""
LEAF = "texelc.leaf"
"""A `func.call` with this attribute is the host's. It runs the nested module whose own names the callee."""
TIER = "texelc.tier"
"""Both sides of an `scf.if` with this attribute compute the same. The first has kernels that suit larger sizes."""
_ASSIGNS = {"into", "choices", "origin", "greatest"}


class Dialect(ext.Dialect, name="host"):
    pass


def _are_sizes(values: Any) -> bool:
    return isinstance(values, tuple) and all(isinstance(each, int | Dim) for each in values)


def _are_targets(values: Any) -> bool:
    """Tells whether each of some sizes is a number, or a symbol plus a number."""
    terms = (each.terms for each in values if isinstance(each, Dim)) if _are_sizes(values) else None
    return terms is not None and all([(len(atoms), n) for atoms, n in own if atoms] == [(1, 1)] for own in terms)


class ReadOp(Dialect.Operation, name="read"):
    """Waits for some integers, and gives each to one of `into`. A run misses the plan if one lies out of bounds."""

    numbers: Operand
    into: ir.ArrayAttr
    origin: ir.StringAttr

    @verifier
    def verify_invariants(self) -> Complaints:
        shape, dtype = describe(self.numbers.type)
        if len(shape) != 1 or is_open(*shape) or dtype not in ("int32", "int64"):
            yield "reads a fixed count of i32 or i64"
        if not _are_targets(into := get(self, "into")) or len(into) > shape[0]:
            yield "gives its numbers to symbols, each plus a constant"


class AssignOp(Dialect.Operation, name="assign"):
    """Gives the least or the greatest of some sizes to a symbol."""

    into: Any
    choices: ir.ArrayAttr
    origin: ir.StringAttr
    greatest: Any

    @verifier
    def verify_invariants(self) -> Complaints:
        if not _are_targets((get(self, "into"),)) or not _are_sizes(choices := get(self, "choices")) or not choices:
            yield "gives one of some sizes to a symbol"


class RequireOp(Dialect.Operation, name="require"):
    """Makes a run miss the plan unless `fact` is at least 0."""

    fact: Any
    origin: ir.StringAttr

    @verifier
    def verify_invariants(self) -> Complaints:
        if not _are_sizes((get(self, "fact"),)):
            yield "needs a size as its fact"


class DrawOp(Dialect.Operation, name="draw"):
    """Gives the number of earlier draws, and a number that differs in each process. Random ops start from these."""

    output: Result

    @verifier
    def verify_invariants(self) -> Complaints:
        if describe(self.output.type) != ((2,), "int32"):
            yield "gives two i32"


class PositiveOp(Dialect.Operation, name="positive"):
    """Tells whether all of some sizes are positive. It is the condition of a branch or a loop."""

    sizes: ir.ArrayAttr
    output: ext.Result[ir.IntegerType]

    @verifier
    def verify_invariants(self) -> Complaints:
        if not _are_sizes(get(self, "sizes")) or dtype_of(self.output) != "bool":
            yield "takes sizes, and gives an i1"


class CarryOp(Dialect.Operation, name="carry"):
    """Takes a tensor out of a branch, or into a turn of a loop. The next `host.update` gives its new type its sizes."""

    input: Operand
    output: Result

    @verifier
    def verify_invariants(self) -> Complaints:
        if len({(len(shape_of(each)), dtype_of(each)) for each in (self.input, self.output)}) > 1:
            yield "cannot change a rank or a type"


class UpdateOp(Dialect.Operation, name="update"):
    """Makes some `assignments` in order, each with the fields of a `host.assign`. It starts a loop, or ends a block."""

    assignments: ir.ArrayAttr

    @verifier
    def verify_invariants(self) -> Complaints:
        for each in get(self, "assignments"):
            if not isinstance(each, dict) or not {"into", "choices", "origin"} <= each.keys() <= _ASSIGNS:
                yield "needs the fields of a 'host.assign' in each assignment"


class AppendOp(Dialect.Operation, name="append"):
    """Writes a row to one `position` of a stack, in place. The stack keeps the rows before that."""

    stack: Operand
    row: Operand
    position: Any
    output: Result

    @verifier
    def verify_invariants(self) -> Complaints:
        shape, dtype = describe(self.stack.type)
        if self.output.type != self.stack.type or describe(self.row.type) != (shape[1:], dtype):
            yield "needs a row of its stack, and gives that stack"
