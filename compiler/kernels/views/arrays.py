"""Arrays in private or local memory, and plain buffer access at physical offsets."""

from texelc.compiler.builder.index import Index, Indexish, as_index, lane
from texelc.compiler.builder.rounding import aligned
from texelc.compiler.builder.values import Val, as_address, building_apart, constant, create, join, once
from texelc.compiler.ir import ops
from texelc.dialects import mem, ocl
from texelc.dialects.attributes import to_attribute
from texelc.dialects.bindings import ir
from texelc.dialects.types import itemsize, value_type


class Array:
    """Flat memory. An offset with lanes moves a vector: in one access if it is contiguous. Nothing is checked."""

    def __init__(self, memory: ir.Value, dtype: str) -> None:
        self.memory, self.dtype = memory, dtype

    def _address(self, offset: Index) -> tuple[ir.Value, dict[str, ir.Attribute]]:
        start = offset.at_lane(0)
        return as_address(start).value, {"aligned": to_attribute(start.is_multiple(offset.lanes))}

    def __getitem__(self, at: Indexish) -> Val:
        offset = as_index(at)
        if offset.lanes > 1 and offset.lane_step != 1:
            return join([self[offset.at_lane(one)] for one in range(offset.lanes)])
        address, attributes = self._address(offset)
        operands = [Val(self.memory, self.dtype), Val(address, "index")]
        return create("ocl.load", self.dtype, offset.lanes, operands, **attributes)

    def __setitem__(self, at: Indexish, value: Val) -> None:
        offset = as_index(at)
        if offset.lanes > 1 and offset.lane_step != 1:
            for one in range(offset.lanes):
                self[offset.at_lane(one)] = value[one]
            return
        address, attributes = self._address(offset)
        ir.Operation.create("ocl.store", [], [value.spread(offset.lanes).value, self.memory, address], attributes)

    def viewed_as(self, dtype: str) -> "Array":
        """Returns the same local memory with elements of another type."""

        def build() -> Array:
            type_ = array_type(mem.size_of(self.memory) // itemsize(dtype), dtype, "workgroup")
            return Array(ocl.ViewOp(self.memory, to_attribute(0), type_).output, dtype)

        return once((self, dtype), build)


def array_type(size: int, dtype: str, space: str) -> ir.Type:
    """`space` is "private" or "workgroup"."""
    memory_space = ir.Attribute.parse(f"#gpu.address_space<{space}>")
    return ir.MemRefType.get([size], value_type(dtype), memory_space=memory_space)


def allocate(
    entry: ir.Block, size: int, dtype: str, space: str, is_large: bool = False, is_zeroed: bool = False
) -> Array:
    """Declares an array at the top of a kernel. See `ocl.is_large` for what a large one is."""
    attributes = {"operandSegmentSizes": ir.DenseI32ArrayAttr.get([0, 0])}
    if is_large:
        attributes["alignment"] = to_attribute(ocl.LARGE_ALIGNMENT)
    start = ir.InsertionPoint.at_block_begin(entry)
    op = ir.Operation.create("memref.alloca", [array_type(size, dtype, space)], [], attributes, ip=start)
    array = Array(op.result, dtype)
    if is_zeroed:
        with building_apart(ir.InsertionPoint.after(op)):
            array[lane(size)] = constant(0, dtype)
    return array


def local_offsets(entry: ir.Block) -> tuple[dict[ir.Value, int], int]:
    """A kernel's arrays in local memory: where each lies if they share one block, and the size of that block."""
    offsets, size = {}, 0
    for op in entry.operations:
        if ops.name_of(op) == "memref.alloca" and ocl.is_local(op.result):
            offsets[op.result] = aligned(size, ocl.LARGE_ALIGNMENT if ocl.is_large(op.result) else 128)
            size = offsets[op.result] + mem.size_of(op.result)
    return offsets, size
