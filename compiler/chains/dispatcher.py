"""Builds the kernel that runs any chain of one family's kernels.

Work-groups are numbered through all the stages of a chain, and each takes its number from a counter as it starts.
Another counter holds how many have finished: each waits until that reaches the first of its own wave. The last of all
returns both to zero. This cannot deadlock in whatever order the device starts work-groups, since each waits only for
those with lower numbers, which are running.

The driver charges for each argument, so the kernel takes the counters, one table, and each buffer once. The table has a
row for each stage: its member with the count that it waits for, the work-group at which it ends, the work-groups of the
member's own launch, and its arguments.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from texelc.compiler.builder.control import branch_on, switch, when
from texelc.compiler.builder.index import variable
from texelc.compiler.builder.rounding import ceil_div
from texelc.compiler.builder.values import Val, as_val, building, create, minimum
from texelc.compiler.chains.members import add_member
from texelc.compiler.ir.launches import MAX_REGISTERS, MEMBERS, declare_kernel
from texelc.compiler.ir.module import body_of, create_call
from texelc.compiler.kernels.views.arrays import Array, allocate, array_type, local_offsets
from texelc.dialects import mem, ocl
from texelc.dialects.attributes import get, put
from texelc.dialects.bindings import ir
from texelc.dialects.layout import Layout
from texelc.dialects.types import value_type

BUFFERS = 256
"""In the table, a pointer is its offset times this, plus the number of its buffer."""
MAX_MEMBERS = 256
"""In the table, a member is added to this times the count that its stage waits for."""
HEAD = 3
"""So many entries of a row come before the arguments."""
_ADDRESS_BYTES = 8


@dataclass(frozen=True)
class Capacity:
    """The most that any chain of a family needs."""

    stages: int
    buffers: int


class Callee(NamedTuple):
    """A member of a family."""

    kernel: ir.OpView
    together: int
    """So many of its work-groups lie side by side in one of the chain's."""
    constants: Collection[int]
    """No stage writes the arguments with these numbers."""

    @property
    def items(self) -> int:
        return get(self.kernel, "known_block_size")[0]


class _Stage(NamedTuple):
    """What a work-group knows of its stage, and its own number in it."""

    counter: ir.Value
    awaited: Val
    groups: Val
    entries: Sequence[Val]
    number: Val


def _position(name: str) -> Val:
    return create(name, "index", 1, [], dimension=ir.Attribute.parse("#gpu<dim x>"))


def _find_row(table: Array, width: int, stages: int, group: Val) -> list[Val]:
    """Returns the first work-group of the stage that holds `group`, and that stage's row."""

    def row(stage: int) -> list[Val]:
        entries = [table[stage * width + column] for column in range(width)]
        return [entries[0], *(entry.cast("index") for entry in entries[1:HEAD]), *entries[HEAD:]]

    found = [as_val(0), *row(0)]
    for stage in range(1, stages):
        found = branch_on(group >= found[2], found, lambda: [found[2], *row(stage)])
    return found


def _run_member(member: Callee, name: str, stage: _Stage, pool: Array) -> None:
    arguments = []
    for argument, entry in zip(body_of(member.kernel).arguments, stage.entries, strict=False):
        if isinstance(argument.type, ir.MemRefType):
            base = pool[variable((entry % BUFFERS).cast("index"), 0, BUFFERS - 1)]
            arguments.append(ocl.MemoryAtOp((base + entry / BUFFERS).value, argument.type).output)
        else:
            arguments.append(entry.cast("index").value)
    group, item, items = stage.number, _position("gpu.thread_id"), as_val(member.items)
    if member.together > 1:
        first, wide = group * member.together, variable(item, 0, 1 << 16)
        group, item = first + as_val(wide // member.items), as_val(wide % member.items)
        items *= minimum(stage.groups - first, member.together)
    ocl.EnterStageOp(items.value)
    create_call(name, [stage.counter, stage.awaited.value, pool.memory, group.value, item.value, *arguments])


def build_dispatcher(name: str, members: Mapping[str, Callee], capacity: Capacity, max_registers: int) -> None:
    """Adds the `gpu.module` called `name`, which holds a copy of each member and the kernel that calls them."""
    bodies = [body_of(member.kernel) for member in members.values()]
    width = HEAD + max(len(body.arguments) for body in bodies)
    words = ceil_div(max(local_offsets(body)[1] for body in bodies), _ADDRESS_BYTES)
    is_large = any(ocl.is_large(array) for body in bodies for array in local_offsets(body)[0])
    word = mem.memref_type([1], "int32", Layout())
    table_type = array_type(capacity.stages * width, "uint64", "private")
    # It requires no size of work-group, since the driver would then ignore the limit on registers.
    function, _ = declare_kernel(name, "chain", [word, table_type, *[word] * capacity.buffers])
    together = [member.together for member in members.values()]
    put(function, MEMBERS, {"kernels": list(members), "together": together, "row": width})
    put(function, MAX_REGISTERS, max_registers)
    put(function, "ocl.aliased", ir.UnitAttr.get())
    counter, table, *buffers = body_of(function).arguments
    with building(body_of(function)):
        pool = allocate(body_of(function), max(words, capacity.buffers + 1), "uint64", "workgroup", is_large)
        with when([-1 * variable(_position("gpu.thread_id"), 0, 1 << 16)]):
            for number, buffer in enumerate(buffers):  # the pool holds their addresses until a member starts
                pool[number] = Val(ocl.AddressOp(buffer, value_type("uint64")).output, "uint64")
            pool[capacity.buffers] = Val(ocl.TakeTicketOp(counter, value_type("index")).output, "index").cast("uint64")
        ir.Operation.create("gpu.barrier")
        group = pool[capacity.buffers].cast("index")
        start, both, _, groups, *entries = _find_row(Array(table, "uint64"), width, capacity.stages, group)
        awaited, chosen = (each.cast("index") for each in (both / MAX_MEMBERS, both % MAX_MEMBERS))
        stage, numbered = _Stage(counter, awaited, groups, entries, group - start), list(enumerate(members.values()))
        switch(chosen, [partial(_run_member, member, f"member{number}", stage, pool) for number, member in numbered])
        ocl.LeaveStageOp(counter)
        ir.Operation.create("gpu.return")
    with ir.InsertionPoint(function):
        for number, member in numbered:
            add_member(member.kernel, f"member{number}", word, pool.memory.type, member.constants)
