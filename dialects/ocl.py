"""The `ocl` dialect: what kernels need beyond `gpu`, `scf`, `arith`, `math` and `vector`.

Addresses are physical: an element offset into a buffer, or a texel of an image. Views have applied the layout.
"""

import functools
from math import prod
from typing import Any

from texelc.dialects.attributes import get
from texelc.dialects.bindings import ext, ir
from texelc.dialects.layout import TEXEL
from texelc.dialects.mem import Memory, NewMemory, layout_of, size_of
from texelc.dialects.types import bits, describe, dtype_of
from texelc.dialects.verify import Complaints, verifier

Address = ext.Operand[ir.IndexType]
LARGE_ALIGNMENT = 1024
BOX_ROWS = 256
"""A box has at most so many."""
EXACT = "ocl.exact"
"""A product, quotient, root, logarithm or power of floats with this attribute is correctly rounded."""


class Dialect(ext.Dialect, name="ocl"):
    pass


@functools.cache
def _space_of(type_: ir.Type) -> str:
    return str(type_.memory_space)


def is_local(memory: ir.Value) -> bool:
    return "workgroup" in _space_of(memory.type)


def is_large(memory: ir.Value) -> bool:
    """Tells whether an array is aligned for `wgmma`, and may exceed the driver's limit. That needs "ptx_wgmma"."""
    return get(memory.owner, "alignment") == LARGE_ALIGNMENT


def is_private(memory: ir.Value) -> bool:
    return "address_space<private>" in _space_of(memory.type)


def _check_buffer(memory: ir.Value, value: ir.Value) -> Complaints:
    if layout_of(memory).is_texture:
        yield "needs a buffer"
    stored, held = dtype_of(memory), dtype_of(value)
    if stored != held and (stored, held) != ("float16", "float32"):
        yield f"cannot convert between {stored} and {held}"


def _check_image(memory: ir.Value, value: ir.Value) -> Complaints:
    if not layout_of(memory).is_texture or describe(value.type) != ((TEXEL,), "float32"):
        yield "needs a texture and a vector<4xf32>"


class LoadOp(Dialect.Operation, name="load"):
    """Consecutive elements. f16 may be read as f32. If `aligned`, the address is a multiple of the vector."""

    memory: Memory
    offset: Address
    aligned: ir.IntegerAttr
    output: ext.Result[Any]

    @verifier
    def verify_invariants(self) -> Complaints:
        yield from _check_buffer(self.memory, self.output)


class StoreOp(Dialect.Operation, name="store"):
    """The counterpart of `ocl.load`. f32 is rounded to the nearest f16."""

    value: ext.Operand[Any]
    memory: Memory
    offset: Address
    aligned: ir.IntegerAttr

    @verifier
    def verify_invariants(self) -> Complaints:
        yield from _check_buffer(self.memory, self.value)


class LoadWordsOp(Dialect.Operation, name="load_words"):
    """Consecutive 32-bit words of a buffer of codes or halves. The offset counts words."""

    memory: Memory
    offset: Address
    aligned: ir.IntegerAttr
    output: ext.Result[Any]

    @verifier
    def verify_invariants(self) -> Complaints:
        if layout_of(self.memory).is_texture or bits(dtype_of(self.memory)) > 16 or dtype_of(self.output) != "int32":
            yield "needs a buffer of codes or halves, and gives i32"


class ReadWordsOp(Dialect.Operation, name="read_words"):
    """One texel of an image of packed codes."""

    image: Memory
    x: Address
    y: Address
    output: ext.Result[ir.VectorType]

    @verifier
    def verify_invariants(self) -> Complaints:
        layout = layout_of(self.image)
        if not layout.is_texture or layout.run == 1 or describe(self.output.type) != ((TEXEL,), "int32"):
            yield "needs a texture of runs, and gives a vector<4xi32>"


DOT_FORMS = {
    "x86_vnni": (4, 8, 16),
    "x86_pairs": (4, 8),
    **dict.fromkeys(("ptx_dp4a", "dot_qcom", "dot_khr", "dot_arm"), (1,)),
}
"""Each of these features gives `ocl.dot` a form, for vectors of so many words. The best come first."""


class DotOp(Dialect.Operation, name="dot"):
    """Adds to each word of `addend` the four products of the unsigned bytes of `lhs` and the signed ones of `rhs`."""

    lhs: ext.Operand[Any]
    rhs: ext.Operand[Any]
    addend: ext.Operand[Any]
    form: ir.StringAttr
    output: ext.Result[Any]

    @verifier
    def verify_invariants(self) -> Complaints:
        (shape, dtype), form = describe(self.output.type), get(self, "form")
        if dtype != "int32" or {each.type for each in self.operands} != {self.output.type}:
            yield "needs operands and a result of one type, i32 or a vector of it"
        if form not in ("portable", *DOT_FORMS):
            yield f"has the unknown form {form!r}"
        elif form != "portable" and prod(shape) not in DOT_FORMS[form]:
            yield f"takes {' or '.join(map(str, DOT_FORMS[form]))} words in the form {form!r}"


def _check_eight_words(op: ir.OpView) -> Complaints:
    if any(describe(each.type) != ((8,), "int32") for each in (*op.operands, op.result)):
        yield "needs operands and a result of vector<8xi32>"


class DotPairsOp(Dialect.Operation, name="dot_pairs"):
    """Adds to each half of a word of `addend` two products, of bytes as for `ocl.dot`. Needs the feature "x86_avx2".

    No sum may pass 16 bits.
    """

    lhs: ext.Operand[Any]
    rhs: ext.Operand[Any]
    addend: ext.Operand[Any]
    output: ext.Result[Any]

    verify_invariants = verifier(_check_eight_words)


class AddHalvesOp(Dialect.Operation, name="add_halves"):
    """Adds the two signed halves of each word. Needs the feature "x86_avx2"."""

    input: ext.Operand[Any]
    output: ext.Result[Any]

    verify_invariants = verifier(_check_eight_words)


class PrefetchOp(Dialect.Operation, name="prefetch"):
    """A hint that an element will be read soon. Needs the feature "prefetch"; any offset is safe."""

    memory: Memory
    offset: Address


class ReadImageOp(Dialect.Operation, name="read_image"):
    """One texel. With the attribute `ocl.bordered`, the image is zero outside. An image of f16 may be read as f16."""

    image: Memory
    x: Address
    y: Address
    output: ext.Result[ir.VectorType]

    @verifier
    def verify_invariants(self) -> Complaints:
        if describe(self.output.type) != ((TEXEL,), dtype_of(self.image)) or not layout_of(self.image).is_texture:
            yield from _check_image(self.image, self.output)


class WriteImageOp(Dialect.Operation, name="write_image"):
    value: ext.Operand[ir.VectorType]
    image: Memory
    x: Address
    y: Address

    @verifier
    def verify_invariants(self) -> Complaints:
        yield from _check_image(self.image, self.value)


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


class LoadBlockOp(Dialect.Operation, name="load_block"):
    """Intel's block read of local memory: element `e` of work-item `i` in a sub-group of `n` is number `e·n + i`.

    The offset counts the array's own elements, is the same in the whole sub-group, and is a multiple of 16 bytes.
    """

    memory: Memory
    offset: Address
    output: ext.Result[ir.VectorType]

    @verifier
    def verify_invariants(self) -> Complaints:
        if not is_local(self.memory) or describe(self.output.type) not in (((8,), "int16"), ((8,), "int32")):
            yield "needs local memory and gives a vector<8xi16> or a vector<8xi32>"


class MmaOp(Dialect.Operation, name="mma"):
    """A sub-group adds a product of fragments of f16 to one of f32, on the matrix unit that `unit` names.

    With an i32 addend the operands hold bytes, as for `ocl.dot`. compiler/kernels/tiles/units.py has the layouts.
    """

    lhs: ext.Operand[ir.VectorType]
    rhs: ext.Operand[ir.VectorType]
    addend: ext.Operand[ir.VectorType]
    unit: ir.StringAttr
    output: ext.Result[ir.VectorType]

    @verifier
    def verify_invariants(self) -> Complaints:
        has_bits = {dtype_of(self.lhs), dtype_of(self.rhs)} <= {"int16", "int32"}
        if not has_bits or self.addend.type != self.output.type or dtype_of(self.output) not in ("float32", "int32"):
            yield "needs fragments of integers that hold the operands' bits, and sums of f32 or i32"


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


class PackHalvesOp(Dialect.Operation, name="pack_halves"):
    """Two floats or more, each rounded to the nearest f16, two to a word."""

    input: ext.Operand[ir.VectorType]
    output: ext.Result[Any]

    @verifier
    def verify_invariants(self) -> Complaints:
        (words, dtype) = describe(self.output.type)
        if (describe(self.input.type), dtype) != (((2 * prod(words),), "float32"), "int32"):
            yield "takes a vector of f32 to one of half as many i32"


class UnpackHalvesOp(Dialect.Operation, name="unpack_halves"):
    """The floats that some words hold as halves. It undoes `ocl.pack_halves`."""

    input: ext.Operand[ir.VectorType]
    output: ext.Result[ir.VectorType]

    @verifier
    def verify_invariants(self) -> Complaints:
        ((words,), dtype) = describe(self.input.type)
        if (describe(self.output.type), dtype) != (((2 * words,), "float32"), "int32"):
            yield "takes a vector of i32 to one of twice as many f32"


EXCHANGE_WIDTHS = {"ptx_shuffle": 32, "amd_swizzle": 32, "intel_shuffle": 8, "khr_shuffle": 8}
"""Each of these features gives `ocl.exchange` a form, the best first, for masks below the width. Intel's compilers pick
a sub-group of 8, 16 or 32 for each kernel, under Khronos's extension too."""


class ExchangeOp(Dialect.Operation, name="exchange"):
    """Each work-item of a sub-group gets the value of number `own ^ mask`."""

    input: ext.Operand[ir.F32Type]
    mask: ir.IntegerAttr
    form: ir.StringAttr
    output: ext.Result[ir.F32Type]

    @verifier
    def verify_invariants(self) -> Complaints:
        if not 0 < get(self, "mask") < EXCHANGE_WIDTHS.get(get(self, "form"), 0):
            yield f"needs one of the forms {', '.join(EXCHANGE_WIDTHS)}, and a mask below its width"


class ExitUnlessOp(Dialect.Operation, name="exit_unless"):
    """Ends the work-item if the condition is false. Before a barrier, it must be the same in the whole group."""

    condition: ext.Operand[ir.IntegerType]


class AddressOp(Dialect.Operation, name="address"):
    """The address of a global buffer, as an integer."""

    memory: Memory
    output: ext.Result[ir.IntegerType]

    @verifier
    def verify_invariants(self) -> Complaints:
        if is_local(self.memory) or layout_of(self.memory).is_texture or dtype_of(self.output) != "int64":
            yield "takes a global buffer to an i64"


class MemoryAtOp(Dialect.Operation, name="memory_at"):
    """The global buffer that starts at an address."""

    address: ext.Operand[ir.IntegerType]
    output: NewMemory

    @verifier
    def verify_invariants(self) -> Complaints:
        if is_local(self.output) or layout_of(self.output).is_texture or dtype_of(self.address) != "int64":
            yield "takes an i64 to a global buffer"


class ViewOp(Dialect.Operation, name="view"):
    """An array that lies `offset` bytes into a larger one in local memory."""

    pool: Memory
    offset: ir.IntegerAttr
    output: NewMemory

    @verifier
    def verify_invariants(self) -> Complaints:
        if not is_local(self.pool) or not is_local(self.output):
            yield "needs local memory"
        if not 0 <= get(self, "offset") <= size_of(self.pool) - size_of(self.output):
            yield "does not fit in its pool"


class TakeTicketOp(Dialect.Operation, name="take_ticket"):
    """Gives how many work-groups of this launch have asked before. The launch's last returns the count to zero."""

    counter: Memory
    output: ext.Result[ir.IndexType]


class EnterStageOp(Dialect.Operation, name="enter_stage"):
    """Ends all but the first `items` work-items. Those then wait for each other."""

    items: Address


class AwaitStageOp(Dialect.Operation, name="await_stage"):
    """Has the work-group wait until `counter` has reached `start`."""

    counter: Memory
    start: Address


class AwaitedOp(Dialect.Operation, name="awaited"):
    """The same buffer, but the driver's compiler can move no access to it ahead of an earlier `ocl.await_stage`."""

    memory: Memory
    output: NewMemory

    @verifier
    def verify_invariants(self) -> Complaints:
        if is_local(self.memory) or layout_of(self.memory).is_texture or self.output.type != self.memory.type:
            yield "takes a global buffer to one of the same type"


class LeaveStageOp(Dialect.Operation, name="leave_stage"):
    """Adds this work-group to `counter` once all that it wrote is visible. The launch's last returns it to zero."""

    counter: Memory
