"""The `mem` dialect: memory with a layout, and its place in arenas and images.

Allocations declare no effects on purpose. Were they pure, CSE would merge two of them.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from texelc.dialects import nn
from texelc.dialects.attributes import from_attribute, get, to_attribute
from texelc.dialects.bindings import ext, ir
from texelc.dialects.layout import TEXEL, Layout
from texelc.dialects.types import bits, describe, dtype_of, itemsize, shape_of, value_type
from texelc.dialects.typical import is_estimating, typical
from texelc.dialects.verify import Complaints, verifier
from texelc.runtime.sizes.dim import is_open, lower, upper

Memory = ext.Operand[ir.MemRefType]
NewMemory = ext.Result[ir.MemRefType]


ROOM = "texelc.room"
"""On a view of an open size, this gives the bytes that are set aside for it. They change less often than its size."""


class Dialect(ext.Dialect, name="mem"):
    pass


class LayoutAttr(Dialect.Attribute, name="layout"):
    """The fields of a `Layout`, as the memory space of a memref."""

    fields: ir.DictAttr


def memref_type(shape: Sequence[int], dtype: str, layout: Layout) -> ir.Type:
    fields = {entry.name: entry.attr for entry in to_attribute(layout)}
    fields |= {"extents": to_attribute(list(shape))} if is_open(*shape) else {}
    space = LayoutAttr.get(ir.DictAttr.get(fields)) if fields else None
    return ir.MemRefType.get(list(map(upper, shape)), value_type(dtype), memory_space=space)


@functools.cache
def _layout(type_: ir.Type) -> Layout:
    space = type_.memory_space
    fields = from_attribute(space.fields) if isinstance(space, LayoutAttr) else {}
    return Layout(**{name: value for name, value in fields.items() if name != "extents"})


def layout_of(value: ir.Value) -> Layout:
    layout = _layout(value.type)
    if is_estimating() and is_open(*layout.strides, layout.offset, layout.width):
        numbers: dict[str, Any] = {name: typical(getattr(layout, name)) for name in ("offset", "width")}
        return replace(layout, strides=tuple(map(typical, layout.strides)), **numbers)
    return layout


def is_buffer(value: ir.Value) -> bool:
    return isinstance(value.type, ir.MemRefType) and not layout_of(value).is_texture


def size_of(value: ir.Value, layout: Layout | None = None) -> int:
    """The bytes of a memref, without any row pitch, in its own layout or in another."""
    (shape, dtype), layout = describe(value.type), layout or layout_of(value)
    if layout.is_texture:
        width, height = layout.image_size(shape)
        elements = width * height * layout.texel
    else:
        elements = layout.elements(shape)
    return -(-elements // 2) if dtype == "int4" else elements * itemsize(dtype)


def _check_layout(value: ir.Value) -> Complaints:
    try:
        layout = layout_of(value)
    except TypeError:
        yield "has a layout with an unknown field"
        return
    if complaint := layout.complaint(shape_of(value)):
        yield f"has {complaint}"
    if layout.run > 1 and (dtype_of(value) not in ("int4", "int8") or layout.run * bits(dtype_of(value)) % 32):
        yield "has runs that are not whole words of i4 or i8"
    if layout.is_texture and layout.run == 1 and dtype_of(value) not in ("float16", "float32"):
        yield "has a texture of neither f32 nor f16"


def _check_holds(memory: ir.Value, tensor: ir.Value) -> Complaints:
    yield from _check_layout(memory)
    dtypes = dtype_of(memory), dtype_of(tensor)
    if shape_of(memory) != shape_of(tensor) or (dtypes[0] != dtypes[1] and dtypes != ("float16", "float32")):
        yield f"cannot hold {tensor.type} in {memory.type}"


class ReadOp(Dialect.Operation, name="read"):
    """The tensor that a dispatch's argument holds. An f32 tensor may be stored as f16."""

    memory: Memory
    output: nn.Result

    @verifier
    def verify_invariants(self) -> Complaints:
        yield from _check_holds(self.memory, self.output)


class WriteOp(Dialect.Operation, name="write"):
    """Stores a dispatch's result."""

    input: nn.Operand
    memory: Memory

    @verifier
    def verify_invariants(self) -> Complaints:
        yield from _check_holds(self.memory, self.input)


class PackOp(Dialect.Operation, name="pack", traits=[ext.Pure]):
    """A constant on the device, cast and laid out on the host. Its padding is zero."""

    input: nn.Operand
    output: NewMemory

    @verifier
    def verify_invariants(self) -> Complaints:
        if not nn.is_constant(self.input):
            yield "needs a constant operand"
        yield from _check_holds(self.output, self.input)


class AllocOp(Dialect.Operation, name="alloc"):
    """Memory that has no place yet."""

    output: NewMemory

    @verifier
    def verify_invariants(self) -> Complaints:
        yield from _check_layout(self.output)


class PartOp(Dialect.Operation, name="part"):
    """Some of the elements of a buffer. The strides and the offset of its layout say which."""

    whole: Memory
    output: NewMemory

    @verifier
    def verify_invariants(self) -> Complaints:
        yield from _check_layout(self.output)
        if layout_of(self.whole).is_texture or isinstance(self.whole.owner, PartOp):
            yield "must be a part of a whole buffer"
        if not layout_of(self.output).strides or dtype_of(self.output) != dtype_of(self.whole):
            yield "needs strides, and the element type of its whole"
        if upper(size_of(self.whole) - size_of(self.output)) < 0:
            yield "does not fit in its whole"


def whole_of(memory: ir.Value) -> ir.Value:
    return memory.owner.whole if isinstance(memory.owner, PartOp) else memory


class ArenaOp(Dialect.Operation, name="arena"):
    """One device buffer."""

    output: NewMemory

    @verifier
    def verify_invariants(self) -> Complaints:
        if len(shape_of(self.output)) != 1 or dtype_of(self.output) != "int8":
            yield "must be a flat run of bytes"


class ViewOp(Dialect.Operation, name="view"):
    """Memory `offset` bytes into an arena. The rows of a texture lie `pitch` bytes apart; a buffer's is 0."""

    arena: Memory
    offset: Any
    pitch: ir.IntegerAttr
    output: NewMemory

    @property
    def size(self) -> int:
        """The bytes of the arena that it takes."""
        layout = layout_of(self.output)
        if layout.is_texture:
            return get(self, "pitch") * layout.image_size(shape_of(self.output))[1]
        return size_of(self.output)

    @verifier
    def verify_invariants(self) -> Complaints:
        yield from _check_layout(self.output)
        if not isinstance(self.arena.owner, ArenaOp):
            yield "must be a view of an arena"
        if upper(self.size - size_of(self.output)) < 0:
            yield "has a pitch shorter than its rows"
        if lower(get(self, "offset")) < 0 or upper(size_of(self.arena) - self.size - get(self, "offset")) < 0:
            yield "does not fit in its arena"


class ImageOp(Dialect.Operation, name="image"):
    """One RGBA image of the pool, as `memref<height x width x 4>`."""

    output: NewMemory

    @verifier
    def verify_invariants(self) -> Complaints:
        if shape_of(self.output)[2:] != (TEXEL,) or dtype_of(self.output) not in ("float16", "float32"):
            yield "must be height x width x 4 of f32 or f16"


class CornerOp(Dialect.Operation, name="corner"):
    """A texture in the top left corner of a pooled image."""

    image: Memory
    output: NewMemory

    @verifier
    def verify_invariants(self) -> Complaints:
        yield from _check_layout(self.output)
        layout = layout_of(self.output)
        if not isinstance(self.image.owner, ImageOp) or not layout.is_texture:
            yield "must be a texture in a pooled image"
        width, height = layout.image_size(shape_of(self.output))
        rows, columns, _ = shape_of(self.image)
        if upper(columns - width) < 0 or upper(rows - height) < 0 or dtype_of(self.image) != dtype_of(self.output):
            yield "does not fit in its image"


class StatusOp(Dialect.Operation, name="status"):
    """The buffer in which kernels report what went wrong. The module's `texelc.checks` say what each word means."""

    output: NewMemory

    @verifier
    def verify_invariants(self) -> Complaints:
        if describe(self.output.type) != ((1,), "int32"):
            yield "must be a memref<1xi32>"


class PrefetchOp(Dialect.Operation, name="prefetch"):
    """Starts to upload a packed constant, which stays on the host, into `to`. Its first reader waits for it."""

    source: Memory
    to: Memory

    @verifier
    def verify_invariants(self) -> Complaints:
        if not isinstance(self.source.owner, PackOp) or self.source.type != self.to.type:
            yield "needs a packed constant and memory of the same type"


def streamed_arenas(steps: Iterable[ir.OpView]) -> set[ir.Value]:
    """Returns the arenas that receive weights from the host."""
    return {op.to.owner.arena for op in steps if op.operation.name == "mem.prefetch"}
