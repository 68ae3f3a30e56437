"""Turns a kernel into a function that one stage of a chain calls.

The function waits for the earlier stages as late as it can. Until then it works out its addresses and starts to load
its constants, beside the stage before it.
"""

from collections.abc import Collection

from texelc.compiler.ir import ops
from texelc.compiler.ir.module import body_of, create_return, update_signature
from texelc.compiler.kernels.base.occupancy import WARP
from texelc.compiler.kernels.views.arrays import local_offsets
from texelc.dialects import ocl
from texelc.dialects.attributes import get, put, to_attribute
from texelc.dialects.bindings import ir
from texelc.dialects.types import value_type

_PURE = ("arith.", "math.", "vector.", "memref.alloca", "ocl.view")
_LOADS = ("ocl.load", "ocl.load_words")
_IN_ORDER = ("scf.for", "gpu.barrier", "ocl.await_copies", "ocl.exit_unless", "func.return")
"""Nothing moves ahead of these. Past a loop, that would only take registers."""
EARLY_ELEMENTS = 48
"""A work-item loads at most so many ahead of the wait, since each takes a register."""


def can_share_group(kernel: ir.OpView) -> bool:
    """Tells whether several of a kernel's work-groups can lie side by side in a larger one."""
    has_barrier = any(ops.name_of(op) == "gpu.barrier" for op in ops.nested(kernel))
    is_whole = get(kernel, "known_block_size")[0] % WARP == 0
    return is_whole and not has_barrier and not local_offsets(body_of(kernel))[0]


def _may_precede_wait(op: ir.OpView, constants: Collection[ir.Value]) -> bool:
    name = ops.name_of(op)
    if name == "ocl.copy_async":
        return op.source in constants
    return op.operands[0] in constants if name in _LOADS else name.startswith(_PURE)


def _add_wait(
    body: ir.Block, counter: ir.Value, start: ir.Value, constants: list[ir.Value], others: list[ir.Value]
) -> None:
    """`constants` and `others` are the buffers. A copy that moves joins the first group of copies."""
    rest, late, loaded = list(body.operations), set(), 0
    with ir.InsertionPoint(rest[0]):
        wait = ocl.AwaitStageOp(counter, start)
        for memory in others:
            uses = [(use.owner, use.operand_number) for use in memory.uses]
            late.add(awaited := ocl.AwaitedOp(memory, memory.type).output)
            for user, position in uses:
                user.operands[position] = awaited
    for op in rest:
        if any(ops.name_of(each) in _IN_ORDER for each in (op, *ops.nested(op))):
            break
        total = loaded + (ops.elements(op.result) if ops.name_of(op) in _LOADS else 0)
        if _may_precede_wait(op, constants) and late.isdisjoint(op.operands) and total <= EARLY_ELEMENTS:
            op.move_before(wait)
            loaded = total
            if ops.name_of(op) == "ocl.load_words":  # Unpacked, they would take more registers.
                late.update(op.results)
        else:
            late.update(op.results)


def add_member(kernel: ir.OpView, name: str, counter: ir.Type, pool: ir.Type, constants: Collection[int]) -> None:
    """Adds the function. No stage writes the arguments whose numbers are in `constants`.

    Before the kernel's own arguments, it takes the counter, the count to wait for, a pool of local memory, and the
    numbers of its work-group and its work-item.
    """
    clone = kernel.clone()
    function = ir.Operation.create("func.func", attributes={"sym_name": to_attribute(name)}, regions=1)
    body_of(clone).append_to(function.regions[0])
    clone.erase()
    body, index = body_of(function), value_type("index")
    old = list(body.arguments)
    types = [counter, index, pool, index, index, *(argument.type for argument in old)]
    done, start, memory, group, item, *arguments = [body.add_argument(each, kernel.location) for each in types]
    for before, after in zip(old, arguments, strict=True):
        before.replace_all_uses_with(after)
    for _ in old:
        body.erase_argument(0)
    offsets, positions = local_offsets(body)[0], {"gpu.block_id": group, "gpu.thread_id": item}
    for op in list(body.operations):
        with ir.InsertionPoint(op):
            if ops.name_of(op) == "gpu.return":
                create_return()
            elif ops.name_of(op) in positions:
                op.result.replace_all_uses_with(positions[ops.name_of(op)])
            elif ops.name_of(op) == "memref.alloca" and op.result in offsets:
                part = ocl.ViewOp(memory, to_attribute(offsets.pop(op.result)), op.result.type)
                op.result.replace_all_uses_with(part.output)
            else:
                continue
        op.erase()
    fixed = [arguments[number] for number in constants]
    others = [each for each in arguments if isinstance(each.type, ir.MemRefType) and each not in fixed]
    _add_wait(body, done, start, fixed, others)
    update_signature(function)
    if "ocl.aliased" in kernel.attributes:
        put(function, "ocl.aliased", ir.UnitAttr.get())
