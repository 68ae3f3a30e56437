"""The ops of the `ocl` dialect that only NVIDIA's GPUs have: copies, `wgmma`, signals and quick arithmetic."""

from typing import Any

from texelc.dialects.attributes import get
from texelc.dialects.bindings import ext, ir
from texelc.dialects.mem import Memory, layout_of, size_of
from texelc.dialects.ocl import Address, Dialect, is_local, is_private
from texelc.dialects.types import describe, dtype_of
from texelc.dialects.verify import Complaints, verifier

BOX_ROWS = 256
"""A box has at most so many."""


class CopyAsyncOp(Dialect.Operation, name="copy_async"):
    """If it is `wanted`, starts to copy some aligned `bytes` from global to local memory: zeros unless `valid`."""

    to: Memory
    to_offset: Address
    source: Memory
    source_offset: Address
    valid: ext.Operand[ir.IntegerType]
    wanted: ext.Operand[ir.IntegerType]
    bytes: ir.IntegerAttr

    @verifier
    def verify_invariants(self) -> Complaints:
        if get(self, "bytes") not in (4, 8, 16):
            yield "copies 4, 8 or 16 bytes"
        if not is_local(self.to) or is_local(self.source) or layout_of(self.source).is_texture:
            yield "needs a global buffer to copy from and local memory to copy to"


class CommitCopiesOp(Dialect.Operation, name="commit_copies"):
    """Closes a group of this work-item's asynchronous copies."""


class AwaitCopiesOp(Dialect.Operation, name="await_copies"):
    """Waits until at most the `pending` newest groups of this work-item's copies are unfinished."""

    pending: ir.IntegerAttr


class LoadMatricesOp(Dialect.Operation, name="load_matrices"):
    """PTX `ldmatrix.x4`: each of 32 work-items names one row of four 8×8 matrices of f16."""

    memory: Memory
    offset: Address
    transpose: ir.IntegerAttr
    output: ext.Result[ir.VectorType]

    @verifier
    def verify_invariants(self) -> Complaints:
        if not is_local(self.memory) or describe(self.output.type) != ((4,), "int32"):
            yield "needs local memory and gives a vector<4xi32>"


class MultiplyTilesOp(Dialect.Operation, name="multiply_tiles"):
    """PTX `wgmma.m64nNk16`: 128 work-items start to add a product of f16 tiles to their f32 `totals`.

    `lhs` is a fragment, or the offset of a tile with rows of `lhs_row` bytes, each eight of which begin
    `lhs_pitch` rows after the last eight. The tile at `rhs` has rows of `rhs_row` bytes: one for each column, or one
    for each term if it comes in panels that are `panel` bytes apart.
    Offsets count vectors of 16 bytes. With i32 totals it is `m64nNk32`, on bytes as for `ocl.dot`.
    """

    totals: Memory
    memory: Memory
    lhs: ext.Operand[Any]
    rhs: Address
    lhs_row: ir.IntegerAttr
    lhs_pitch: ir.IntegerAttr
    rhs_row: ir.IntegerAttr
    panel: ir.IntegerAttr
    adds: ir.IntegerAttr

    @verifier
    def verify_invariants(self) -> Complaints:
        if not is_private(self.totals) or size_of(self.totals) not in range(16, 513, 16) or not is_local(self.memory):
            yield "needs 4 to 128 totals in private memory, and tiles in local memory"
        if (describe(self.lhs.type) == ((4,), "int32")) == bool(get(self, "lhs_row")):
            yield "needs either a fragment of 4xi32 or the length of a tile's rows"
        if get(self, "rhs_row") not in (32, 64, 128) or get(self, "lhs_row") not in (0, 32, 64, 128):
            yield "needs rows of 32, 64 or 128 bytes"


class PublishTilesOp(Dialect.Operation, name="publish_tiles"):
    """Makes this work-item's writes to local memory visible to `ocl.multiply_tiles`."""


class BeginProductsOp(Dialect.Operation, name="begin_products"):
    """Hands `totals` over to the `ocl.multiply_tiles` that follow."""

    totals: Memory


class OfferFragmentOp(Dialect.Operation, name="offer_fragment"):
    """Has an `lhs` computed by now. Were that done between two products, the second would wait for the first."""

    words: ext.Operand[ir.VectorType]


class CommitProductsOp(Dialect.Operation, name="commit_products"):
    """Closes a group of `ocl.multiply_tiles`."""


class AwaitProductsOp(Dialect.Operation, name="await_products"):
    """Waits until at most the `pending` newest groups of products are unfinished."""

    pending: ir.IntegerAttr


class FinishProductsOp(Dialect.Operation, name="finish_products"):
    """Waits until at most the `pending` newest groups of products are unfinished, and takes `totals` back."""

    totals: Memory
    pending: ir.IntegerAttr


class UniformOp(Dialect.Operation, name="uniform"):
    """The same number, which a whole warp must share. The assembler can then keep it once for the warp."""

    input: Address
    output: ext.Result[ir.IndexType]


class SetRegistersOp(Dialect.Operation, name="set_registers"):
    """PTX `setmaxnreg`: a warpgroup gives back all but `count` registers of each work-item, or `grows` to so many."""

    count: ir.IntegerAttr
    grows: ir.IntegerAttr

    @verifier
    def verify_invariants(self) -> Complaints:
        if get(self, "count") not in range(24, 257, 8):
            yield "needs a multiple of 8 from 24 to 256"


def _check_signals(op: ir.OpView) -> Complaints:
    if not is_local(op.signals) or dtype_of(op.signals) != "int64":
        yield "needs signals of i64 in local memory"


class InitSignalOp(Dialect.Operation, name="init_signal"):
    """Makes a PTX `mbarrier`. It completes a phase with so many `arrivals`, once the expected bytes have come."""

    signals: Memory
    number: Address
    arrivals: ir.IntegerAttr

    verify_invariants = verifier(_check_signals)


class ArriveOp(Dialect.Operation, name="arrive"):
    """A warp makes `count` arrivals at a signal, after all that its work-items have done."""

    signals: Memory
    number: Address
    count: ir.IntegerAttr

    verify_invariants = verifier(_check_signals)


class ArriveAfterCopiesOp(Dialect.Operation, name="arrive_after_copies"):
    """Makes one arrival at a signal, once each `ocl.copy_async` of this work-item so far has finished."""

    signals: Memory
    number: Address

    verify_invariants = verifier(_check_signals)


class ExpectBytesOp(Dialect.Operation, name="expect_bytes"):
    """A warp has the present phase of a signal wait for so many bytes of `ocl.copy_box`."""

    signals: Memory
    number: Address
    bytes: ir.IntegerAttr

    verify_invariants = verifier(_check_signals)


class AwaitSignalOp(Dialect.Operation, name="await_signal"):
    """Waits until the present phase of a signal no longer has this `parity`."""

    signals: Memory
    number: Address
    parity: Address

    verify_invariants = verifier(_check_signals)


class DescribeBoxOp(Dialect.Operation, name="describe_box"):
    """Gives the shape of a box for `ocl.copy_box`: `rows` of `row` bytes, which lie `stride` bytes apart."""

    rows: ir.IntegerAttr
    row: ir.IntegerAttr
    stride: ir.IntegerAttr
    output: ext.Result[ir.IntegerType]

    @verifier
    def verify_invariants(self) -> Complaints:
        if not 0 < get(self, "rows") <= BOX_ROWS or get(self, "row") not in (32, 64, 128):
            yield f"needs up to {BOX_ROWS} rows of 32, 64 or 128 bytes"
        if get(self, "stride") not in range(16, 1 << 36, 16):
            yield "needs rows that lie a multiple of 16 bytes apart"


class CopyBoxOp(Dialect.Operation, name="copy_box"):
    """PTX `cp.async.bulk.tensor`: a warp starts to copy a box to local memory, as `ocl.multiply_tiles` reads it.

    Only the first `rows` rows are read, and of each the first `vectors` of 16 bytes. The rest becomes zeros. All the
    bytes of the box then count at a signal.
    """

    to: Memory
    to_offset: Address
    source: Memory
    source_offset: Address
    shape: ext.Operand[ir.IntegerType]
    rows: Address
    vectors: Address
    signals: Memory
    number: Address

    @verifier
    def verify_invariants(self) -> Complaints:
        yield from _check_signals(self)
        if not is_local(self.to) or is_local(self.source) or layout_of(self.source).is_texture:
            yield "needs a global buffer to copy from and local memory to copy to"
        if not isinstance(self.shape.owner, DescribeBoxOp):
            yield "needs the shape that an ocl.describe_box gives"


class QuickExp2Op(Dialect.Operation, name="quick_exp2"):
    """PTX `ex2.approx.ftz`: a power of two, within two units of the last place, and zero if it would be subnormal."""

    input: ext.Operand[ir.F32Type]
    output: ext.Result[ir.F32Type]


class QuickTanhOp(Dialect.Operation, name="quick_tanh"):
    """PTX `tanh.approx`: within the last place of a half."""

    input: ext.Operand[ir.F32Type]
    output: ext.Result[ir.F32Type]


class QuickReciprocalOp(Dialect.Operation, name="quick_reciprocal"):
    """PTX `rcp.approx.ftz`: within one unit of the last place. A subnormal operand or result counts as zero."""

    input: ext.Operand[ir.F32Type]
    output: ext.Result[ir.F32Type]


class QuickMaximumOp(Dialect.Operation, name="quick_maximum"):
    """PTX `max.NaN`: the greater of two, or NaN if either is. OpenCL C takes two instructions for that."""

    lhs: ext.Operand[ir.F32Type]
    rhs: ext.Operand[ir.F32Type]
    output: ext.Result[ir.F32Type]


class QuickMinimumOp(Dialect.Operation, name="quick_minimum"):
    """PTX `min.NaN`, which is like `ocl.quick_maximum`."""

    lhs: ext.Operand[ir.F32Type]
    rhs: ext.Operand[ir.F32Type]
    output: ext.Result[ir.F32Type]
