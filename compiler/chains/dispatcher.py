"""Builds the kernel that runs any chain of one family's kernels.

Work-groups are numbered through all the stages of a chain. One counter holds how many have finished: each waits until
that reaches the first of its own stage, and the last of all returns it to zero. This cannot deadlock, since the device
starts work-groups in the order of their numbers.

The driver charges for each argument, so the kernel takes the counter, one table, and each buffer once. The table has a
row for each stage: its member, the work-group at which it ends, and its arguments.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from texelc.compiler.builder.control import branch_on, switch, when
from texelc.compiler.builder.index import variable
from texelc.compiler.builder.rounding import ceil_div
from texelc.compiler.builder.values import Val, as_val, building, create
from texelc.compiler.ir import ops
from texelc.compiler.ir.launches import MAX_REGISTERS, MEMBERS, declare_kernel
from texelc.compiler.ir.module import body_of, create_call, create_return, update_signature
from texelc.compiler.kernels.views.arrays import Array, allocate, array_type, local_offsets
from texelc.dialects import mem, ocl
from texelc.dialects.attributes import get, put, to_attribute
from texelc.dialects.bindings import ir
from texelc.dialects.layout import Layout
from texelc.dialects.types import value_type

BUFFERS = 256
"""In the table, a pointer is its offset times this, plus the number of its buffer."""
_ADDRESS_BYTES = 8


@dataclass(frozen=True)
class Capacity:
    """The most that any chain of a family needs."""

    stages: int
    buffers: int


def _position(name: str) -> Val:
    return create(name, "index", 1, [], dimension=ir.Attribute.parse("#gpu<dim x>"))


def _copy_as_function(kernel: ir.OpView, name: str, pool: ir.Type) -> None:
    """The copy takes the number of its work-group and a pool of local memory before the kernel's own arguments."""
    clone = kernel.clone()
    function = ir.Operation.create("func.func", attributes={"sym_name": to_attribute(name)}, regions=1)
    body_of(clone).append_to(function.regions[0])
    clone.erase()
    body = body_of(function)
    old = list(body.arguments)
    types = [value_type("index"), pool, *(argument.type for argument in old)]
    group, memory, *arguments = [body.add_argument(each, kernel.location) for each in types]
    for before, after in zip(old, arguments, strict=True):
        before.replace_all_uses_with(after)
    for _ in old:
        body.erase_argument(0)
    offsets, _ = local_offsets(body)
    for op in list(body.operations):
        with ir.InsertionPoint(op):
            if ops.name_of(op) == "gpu.return":
                create_return()
            elif ops.name_of(op) == "gpu.block_id":
                op.result.replace_all_uses_with(group)
            elif ops.name_of(op) == "memref.alloca" and op.result in offsets:
                part = ocl.ViewOp(memory, to_attribute(offsets.pop(op.result)), op.result.type)
                op.result.replace_all_uses_with(part.output)
            else:
                continue
        op.erase()
    update_signature(function)
    if "ocl.aliased" in kernel.attributes:
        put(function, "ocl.aliased", ir.UnitAttr.get())


def _find_row(table: Array, width: int, stages: int, group: Val) -> list[Val]:
    """Returns the first work-group of the stage that holds `group`, and that stage's row."""

    def row(stage: int) -> list[Val]:
        entries = [table[stage * width + column] for column in range(width)]
        return [*(entry.cast("index") for entry in entries[:2]), *entries[2:]]

    found = [as_val(0), *row(0)]
    for stage in range(1, stages):
        found = branch_on(group >= found[2], found, lambda: [found[2], *row(stage)])
    return found


def _run_member(
    kernel: ir.OpView,
    name: str,
    leading: Sequence[Val],
    entries: Sequence[Val],
    addresses: Array,
    counter: ir.Value,
    start: Val,
) -> None:
    arguments = [each.value for each in leading]
    for argument, entry in zip(body_of(kernel).arguments, entries, strict=False):
        if isinstance(argument.type, ir.MemRefType):
            base = addresses[variable((entry % BUFFERS).cast("index"), 0, BUFFERS - 1)]
            arguments.append(ocl.MemoryAtOp((base + entry / BUFFERS).value, argument.type).output)
        else:
            arguments.append(entry.cast("index").value)
    ocl.EnterStageOp(counter, start.value, to_attribute(get(kernel, "known_block_size")[0]))
    create_call(name, arguments)


def build_dispatcher(name: str, members: Mapping[str, ir.OpView], capacity: Capacity, max_registers: int) -> None:
    """Adds the `gpu.module` called `name`, which holds a copy of each member and the kernel that calls them."""
    width = 2 + max(len(body_of(member).arguments) for member in members.values())
    words = ceil_div(max(local_offsets(body_of(member))[1] for member in members.values()), _ADDRESS_BYTES)
    is_large = any(ocl.is_large(array) for member in members.values() for array in local_offsets(body_of(member))[0])
    word = mem.memref_type([1], "int32", Layout())
    table_type = array_type(capacity.stages * width, "uint64", "private")
    # It requires no size of work-group, since the driver would then ignore the limit on registers.
    function, _ = declare_kernel(name, "chain", [word, table_type, *[word] * capacity.buffers])
    put(function, MEMBERS, {"kernels": list(members), "row": width})
    put(function, MAX_REGISTERS, max_registers)
    put(function, "ocl.aliased", ir.UnitAttr.get())
    counter, table, *buffers = body_of(function).arguments
    with building(body_of(function)):
        pool = allocate(body_of(function), max(words, capacity.buffers), "uint64", "workgroup", is_large)
        with when([-1 * variable(_position("gpu.thread_id"), 0, 1 << 16)]):
            for number, buffer in enumerate(buffers):  # the pool holds their addresses until a member starts
                pool[number] = Val(ocl.AddressOp(buffer, value_type("uint64")).output, "uint64")
        group = _position("gpu.block_id")
        start, member, _, *entries = _find_row(Array(table, "uint64"), width, capacity.stages, group)
        ir.Operation.create("gpu.barrier")
        leading = group - start, Val(pool.memory, pool.dtype)
        cases = [
            partial(_run_member, kernel, f"member{number}", leading, entries, pool, counter, start)
            for number, kernel in enumerate(members.values())
        ]
        switch(member, cases)
        ocl.LeaveStageOp(counter)
        ir.Operation.create("gpu.return")
    with ir.InsertionPoint(function):
        for number, kernel in enumerate(members.values()):
            _copy_as_function(kernel, f"member{number}", pool.memory.type)
