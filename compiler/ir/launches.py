"""The conventions of a module whose kernels are built: its `gpu.func`s, and the `gpu.launch_func`s of `@main`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from texelc.compiler.ir import ops
from texelc.compiler.ir.module import body_of, members_of
from texelc.dialects.attributes import get, to_attribute
from texelc.dialects.bindings import ir

GRID_OPERANDS = 6
"""Of a launch, before its arguments."""
ESTIMATE = "texelc.estimate"
"""On a kernel: its schedule's estimates of the `registers` and the `pace`."""
MEMBERS = "ocl.members"
"""On the kernel that runs a family's chains: its `kernels`, how many work-groups of each lie `together` in one of its
own, and the length of a `row` of its table."""
MAX_REGISTERS = "ocl.max_registers"
"""A work-item of this kernel may take so many registers, so that the device holds as many work-groups as planned."""
ALTERNATIVES = "texelc.alternatives"
"""On a kernel, this lists others that take the same arguments, for a device that cannot run it. Each has the name of
its `kernel`, and the number of its work-`groups` and of their `items`."""
SELF_TEST = "texelc.self_test"
"""On a kernel, this names another, which a device must pass first."""
ANY_GROUP = "ocl.any_group"
"""The work-items of this kernel share nothing, so it can also be built for work-groups of any size."""
CHAIN = "texelc.chain"
"""On a launch, this gives the number of its chain."""
FAMILY = "texelc.family"
"""On a launch in a chain, this names the kernel that runs the chain."""
JOINS_WAVE = "texelc.joins_wave"
"""A launch in a chain with this attribute waits only for what the launch before it waits for."""
_ONLY_READ = ("ocl.load", "ocl.load_words", "ocl.read_image", "ocl.read_words", "ocl.prefetch", "ocl.copy_async")


_watcher: ContextVar[Callable[[ir.OpView], None]] = ContextVar("watcher")


@contextmanager
def watching(watcher: Callable[[ir.OpView], None]) -> Iterator[None]:
    """Has a function called with each kernel that is announced meanwhile."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def announce(kernel: ir.OpView) -> None:
    """Says that a kernel is complete."""
    if watcher := _watcher.get(None):
        watcher(kernel)


def is_written(argument: ir.Value) -> bool:
    """Tells whether a kernel may write to the memory that it takes as an argument."""
    return any(ops.name_of(use.owner) not in _ONLY_READ for use in argument.uses)


def kernels_of(module: ir.Module) -> dict[str, ir.OpView]:
    """Each `gpu.func`, by the name of its `gpu.module`."""
    programs = (op for op in members_of(module) if ops.name_of(op) == "gpu.module")
    return {get(program, "sym_name"): body_of(program).operations[-1] for program in programs}


def kernel_name(launch: ir.OpView) -> str:
    """Its key in `kernels_of`."""
    return get(launch, "kernel")[0]


def grid_of(launch: ir.OpView) -> tuple[int, int]:
    """The work-groups, and the work-items in each, along the first dimension: all that a schedule uses."""
    return get(launch.operands[0].owner, "value"), get(launch.operands[3].owner, "value")


def declare_kernel(program_name: str, name: str, types: Sequence[ir.Type]) -> tuple[ir.OpView, ir.Attribute]:
    """Returns a `gpu.func` with an empty body in a `gpu.module` of its own, and its symbol."""
    program = ir.Operation.create("gpu.module", attributes={"sym_name": to_attribute(program_name)}, regions=1)
    attributes = {
        "sym_name": to_attribute(name),
        "function_type": ir.TypeAttr.get(ir.FunctionType.get(list(types), [])),
        "kernel": ir.UnitAttr.get(),
    }
    with ir.InsertionPoint(program.regions[0].blocks.append()):
        function = ir.Operation.create("gpu.func", attributes=attributes, regions=1)
    function.regions[0].blocks.append(*types)
    return function, ir.SymbolRefAttr.get([program_name, name])
