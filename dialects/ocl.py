"""The `ocl` dialect: what kernels need beyond `gpu`, `scf`, `arith`, `math` and `vector`.

Addresses are physical: an element offset into a buffer, or a texel of an image. Views have applied the layout.
"""

from typing import Any

from texelc.dialects.bindings import ext, ir
from texelc.dialects.layout import TEXEL
from texelc.dialects.mem import Memory, layout_of
from texelc.dialects.types import describe, dtype_of
from texelc.dialects.verify import Complaints, verifier

Address = ext.Operand[ir.IndexType]


class Dialect(ext.Dialect, name="ocl"):
    pass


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


class PrefetchOp(Dialect.Operation, name="prefetch"):
    """A hint that an element will be read soon. Needs the feature "prefetch"; any offset is safe."""

    memory: Memory
    offset: Address


class ReadImageOp(Dialect.Operation, name="read_image"):
    image: Memory
    x: Address
    y: Address
    output: ext.Result[ir.VectorType]

    @verifier
    def verify_invariants(self) -> Complaints:
        yield from _check_image(self.image, self.output)


class WriteImageOp(Dialect.Operation, name="write_image"):
    value: ext.Operand[ir.VectorType]
    image: Memory
    x: Address
    y: Address

    @verifier
    def verify_invariants(self) -> Complaints:
        yield from _check_image(self.image, self.value)
