"""Chains short launches into one, in which each work-group waits on the device for those of the stages before it.

    gpu.launch_func @kernel_0::@matmul    ->    gpu.launch_func @kernel_0::@matmul {texelc.chain = 0}
    gpu.launch_func @kernel_1::@norm            gpu.launch_func @kernel_1::@norm {texelc.chain = 0}

Kernels that launch near each other form a family, marked `ocl.family`. One program holds a whole family and runs any
sequence of its members, so the driver still builds each kernel once. It needs the feature "ptx_chains".
"""

from itertools import groupby

from texelc.compiler.chains.chain_cost import MAX_STAGES, Member, Planner
from texelc.compiler.ir import ops
from texelc.compiler.ir.diagnostics import remark
from texelc.compiler.ir.launches import CHAIN, ESTIMATE, FAMILY, MAX_REGISTERS, grid_of, kernel_name, kernels_of
from texelc.compiler.ir.module import body_of, main_of, options_of, target_of
from texelc.compiler.kernels.base.occupancy import Needs, Pace
from texelc.compiler.kernels.views.arrays import local_offsets
from texelc.compiler.memory.live_ranges import steps_of
from texelc.dialects import mem
from texelc.dialects.attributes import get, put
from texelc.dialects.bindings import ir
from texelc.dialects.custom import definition_of, has_definition

MAX_ARGUMENTS = 12
"""Of one stage. It keeps a chain within the 4 KiB of arguments that a kernel may take."""


def _member(launch: ir.OpView, function: ir.OpView) -> Member | str:
    """Or else why the kernel can be in no chain."""
    arguments = list(body_of(function).arguments)
    if has_definition(function):
        return "it is a custom kernel"
    if any(isinstance(each.type, ir.MemRefType) and mem.layout_of(each).is_texture for each in arguments):
        return "an image is only certain to be written once its launch has ended"
    if len(arguments) > MAX_ARGUMENTS:
        return f"it has more than {MAX_ARGUMENTS} arguments"
    (groups, items), estimate = grid_of(launch), get(function, ESTIMATE, {})
    needs = Needs(items, estimate.get("registers", 0), local_offsets(body_of(function))[1])
    return Member(groups, needs, Pace(*estimate.get("pace", (0, 0))))


def _chain(launches: list[ir.OpView], functions: dict[str, ir.OpView], planner: Planner) -> None:
    families, number = planner.best(), 0
    family_of = {name: family for family, names in enumerate(families) for name in names}
    registers = list(map(planner.max_registers, families))
    for family, group in groupby(launches, lambda launch: family_of.get(kernel_name(launch))):
        if family is None:
            continue
        stretch = list(group)
        for start in range(0, len(stretch) - 1, MAX_STAGES):
            for launch in stretch[start : start + MAX_STAGES]:
                put(launch, CHAIN, number)
                put(functions[kernel_name(launch)], FAMILY, family)
                put(functions[kernel_name(launch)], MAX_REGISTERS, registers[family])
            number += 1


def run(module: ir.Module) -> None:
    target, functions = target_of(module), kernels_of(module)
    launches = [step for step in steps_of(main_of(module)) if ops.name_of(step) == "gpu.launch_func"]
    if "ptx_chains" not in target.features or len(launches) < 2:
        return
    calls_python = any(has_definition(each) and definition_of(each).function for each in functions.values())
    if calls_python or options_of(module).weight_budget is not None:
        remark(launches[0], "no launches are chained: with a weight_budget or a Python op, the host acts between them")
        return
    names = list(map(kernel_name, launches))
    firsts = dict(zip(names[::-1], launches[::-1], strict=True))
    found = {name: _member(firsts[name], functions[name]) for name in dict.fromkeys(names)}
    members = {name: member for name, member in found.items() if isinstance(member, Member)}
    _chain(launches, functions, Planner(names, members, target))
    for name, member in found.items():
        if FAMILY not in functions[name].attributes:
            reason = member if isinstance(member, str) else "that would gain no time"
            remark(firsts[name], f"it joins no chain: {reason}")
