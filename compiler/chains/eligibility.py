"""Decides whether a plan, and each of its kernels, can be chained, and what a launch then costs."""

from texelc.compiler.ir import ops
from texelc.compiler.ir.module import body_of, is_turned_off, members_of, options_of, target_of
from texelc.dialects import mem
from texelc.dialects.bindings import ir
from texelc.dialects.custom import definition_of, has_definition

MAX_ARGUMENTS = 14
"""One stage may have so many, which keeps a chain within the 4 KiB of arguments that a kernel may take."""
CPU_LAUNCHES = 4
"""On a CPU the threads also wake and wait for each other, so that a kernel costs so many of the target's launches."""


def _calls_python(module: ir.Module) -> bool:
    """It finds a Python op at any point of the pipeline: in `@main`, in a dispatch, or as a kernel."""
    inner = (op for top in members_of(module) for op in body_of(top).operations)
    return any(has_definition(op) and definition_of(op).function for op in inner)


def plan_obstacle(module: ir.Module) -> str | None:
    """Returns why no launches can be chained although the target has chains, or None if some can."""
    if is_turned_off(module, "chains"):
        return "the tuner found the model faster without chains"
    if options_of(module).weight_budget is not None or _calls_python(module):
        return "with a weight_budget or a Python op, the host acts between them"
    return None


def launch_nanoseconds(module: ir.Module) -> float:
    """Returns what one more kernel costs a module, beside its work."""
    target = target_of(module)
    options = options_of(module)
    if target.has("ptx_chains") and options.weight_budget is None and options.memory != "texture":
        return 1e3 * target.chain_costs.wait_us
    return 1e3 * target.launch_us * (CPU_LAUNCHES if target.kind == "cpu" else 1)


def kernel_obstacle(function: ir.OpView) -> str | None:
    """Returns why a kernel can be in no chain, or None if it can."""
    arguments = list(body_of(function).arguments)
    if has_definition(function):
        return "it is a custom kernel"
    if any(isinstance(each.type, ir.MemRefType) and mem.layout_of(each).is_texture for each in arguments):
        return "an image is only certain to be written once its launch has ended"
    if any(ops.name_of(op) == "ocl.set_registers" for op in ops.nested(function)):
        return "its work-groups have a producer"
    if len(arguments) > MAX_ARGUMENTS:
        return f"it has more than {MAX_ARGUMENTS} arguments"
    return None
