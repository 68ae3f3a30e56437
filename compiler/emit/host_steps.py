"""Reads the host's ops of a finished module into a plan's steps."""

from collections.abc import Iterator, Mapping

from texelc.compiler.ir import ops
from texelc.compiler.ir.diagnostics import PassError
from texelc.compiler.ir.module import body_of
from texelc.dialects import host
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.types import dtype_of, itemsize, shape_of
from texelc.runtime.format.host_steps import Assign, Copy, Draw, Read, Require
from texelc.runtime.format.plan import Branch, Call, Loop, Plan, Step
from texelc.runtime.sizes.dim import Size

_WITHOUT_STEPS = ("func.return", "scf.yield", "host.positive", "tensor.empty")


def _slot(value: ir.Value) -> int:
    """An argument of a loop lies where the loop's result does."""
    if isinstance(value.owner, ir.Block):
        is_input = ops.name_of(value.owner.owner) == "func.func"
        return value.arg_number if is_input else _slot(value.owner.owner.results[value.arg_number])
    if (slots := get(value.owner, host.SLOTS)) is None:
        raise PassError(value.owner, "its results have no slots: run `assign-slots` first")
    return slots[value.result_number]


def _bytes(value: ir.Value) -> Size:
    return ops.elements(value) * itemsize(dtype_of(value))


def _sizes(user: ir.OpView) -> tuple[Size, ...]:
    if (test := ops.producer(user.operands[0], "host.positive")) is None:
        raise PassError(user, "its condition must come from 'host.positive'")
    return get(test, "sizes")


def _steps(op: ir.OpView, leaves: Mapping[str, Plan]) -> Iterator[Step]:
    operands = list(op.operands)
    match ops.name_of(op):
        case "func.call" if get(op, "callee") in leaves:
            yield Call(leaves[get(op, "callee")], tuple(map(_slot, operands)), tuple(map(_slot, op.results)))
        case "host.read":
            (count,), dtype = shape_of(operands[0]), dtype_of(operands[0])
            yield Read(_slot(operands[0]), dtype, count, get(op, "into"), get(op, "origin"))  # type: ignore[arg-type]
        case "host.assign":
            yield Assign(*(get(op, name) for name in ("into", "choices", "origin", "greatest")))
        case "host.require":
            yield Require(get(op, "fact"), get(op, "origin"))
        case "host.draw":
            yield Draw(_slot(op.result))
        case "host.append":
            yield Copy(_slot(op.row), _slot(op.output), _bytes(op.row), get(op, "position") * _bytes(op.row))
        case "host.carry":
            if _slot(op.input) != _slot(op.output) and _bytes(op.input):
                yield Copy(_slot(op.input), _slot(op.output), _bytes(op.input))
        case "host.update":
            yield from (Assign(**fields) for fields in get(op, "assignments"))
        case "scf.if" if len(_sizes(op)) == 1:
            then, otherwise = (steps_in(region.blocks[0], leaves) if region.blocks else () for region in op.regions)
            yield Branch(_sizes(op)[0], then, otherwise, host.TIER in op.attributes)
        case "scf.while":
            yield Loop(_sizes(body_of(op).operations[-1]), steps_in(op.regions[1].blocks[0], leaves))
        case name if name not in _WITHOUT_STEPS:
            raise PassError(op, f"this '{name}' is no step of the host, so it cannot be emitted")


def steps_in(block: ir.Block, leaves: Mapping[str, Plan]) -> tuple[Step, ...]:
    """`leaves` has the plan of each nested module, by its name."""
    return tuple(step for op in block.operations for step in _steps(op, leaves))
