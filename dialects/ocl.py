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
