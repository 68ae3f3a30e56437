"""The conventions of a module whose kernels are built: its `gpu.func`s, and the `gpu.launch_func`s of `@main`."""

from texelc.compiler.ir import ops
from texelc.compiler.ir.module import body_of
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir

GRID_OPERANDS = 6
"""Of a launch, before its arguments."""
ESTIMATE = "texelc.estimate"
"""On a kernel: its schedule's estimates of the `registers` and the `pace`."""
FAMILY = "ocl.family"
"""On a kernel: the number of the program that runs it in chains."""
MAX_REGISTERS = "ocl.max_registers"
"""On a kernel of a family: those that the program may take, so that the device holds as many work-groups as planned."""
CHAIN = "texelc.chain"
"""On a launch: the number of its chain."""


def kernels_of(module: ir.Module) -> dict[str, ir.OpView]:
    """Each `gpu.func`, by the name of its `gpu.module`."""
    programs = (op for op in module.body.operations if ops.name_of(op) == "gpu.module")
    return {get(program, "sym_name"): body_of(program).operations[0] for program in programs}


def kernel_name(launch: ir.OpView) -> str:
    """Its key in `kernels_of`."""
    return get(launch, "kernel")[0]


def grid_of(launch: ir.OpView) -> tuple[int, int]:
    """The work-groups, and the work-items in each, along the first dimension: all that a schedule uses."""
    return get(launch.operands[0].owner, "value"), get(launch.operands[3].owner, "value")
