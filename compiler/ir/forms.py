"""The forms that `@main` passes through, each with the ops that are legal in it. Each phase checks its borders."""

from dataclasses import dataclass

from texelc.compiler.ir import ops, traits
from texelc.compiler.ir.diagnostics import PassError
from texelc.compiler.ir.module import body_of, main_of
from texelc.dialects.bindings import ir


@dataclass(frozen=True)
class Form:
    description: str
    ops: frozenset[str]


def _form(description: str, *names: str) -> Form:
    return Form(
        description, frozenset((*names, "nn.weight", "nn.derive", "arith.constant", "size.value", "func.return"))
    )


_PLACED = ("mem.arena", "mem.view", "mem.image", "mem.corner", "mem.pack", "mem.part", "mem.prefetch")

TENSORS = _form(
    "ops on tensors",
    *traits.BY_NAME,
    *("nn.reshape", "nn.result", "nn.dequantize", "nn.quantize", "linalg.generic"),
    *("tensor.concat", "tensor.empty", "tensor.extract_slice", "tensor.pad"),
)
DISPATCHES = _form("calls on tensors", "func.call", "tensor.empty")
MEMORY = _form(
    "calls on memory that has no place yet", "func.call", "mem.alloc", "mem.pack", "mem.part", "mem.prefetch"
)
PLACED = _form("calls on placed memory", "func.call", *_PLACED)
LAUNCHES = _form("launches on placed memory", "gpu.launch_func", "mem.status", *_PLACED)


def check_form(module: ir.Module, form: Form, consequence: str) -> None:
    """Raises an error that ends with `consequence` at the first op of `@main` that is not legal in `form`."""
    main = main_of(module)
    for op in body_of(main).operations:
        if ops.name_of(op) not in form.ops:
            raise PassError(op, f"'{ops.name_of(op)}' is not legal among {form.description}, so {consequence}")
    for argument in body_of(main).arguments:
        if isinstance(argument.type, ir.RankedTensorType) != (form in (TENSORS, DISPATCHES)):
            raise PassError(
                main, f"an argument of type {argument.type} is not legal among {form.description}, so {consequence}"
            )
