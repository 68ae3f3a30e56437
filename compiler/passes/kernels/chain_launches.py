"""Chains short launches into one, in which each work-group waits on the device for those of the stages before it.

    gpu.launch_func @kernel_0::@matmul    ->    gpu.launch_func @kernel_0::@matmul {texelc.chain = 0}
    gpu.launch_func @kernel_1::@norm            gpu.launch_func @kernel_1::@norm {texelc.chain = 0}

Kernels that launch near each other form a family. One more kernel holds a copy of each and runs any
sequence of them, so the driver still builds each kernel once. It needs the feature "ptx_chains".
"""

from collections.abc import Iterator, Sequence
from itertools import groupby

from texelc.compiler.chains import eligibility
from texelc.compiler.chains.chain_cost import MAX_STAGES, Family, Member, Planner
from texelc.compiler.chains.dispatcher import Callee, Capacity, build_dispatcher
from texelc.compiler.chains.members import can_share_group
from texelc.compiler.chains.waves import joining_waves
from texelc.compiler.ir import ops
from texelc.compiler.ir.diagnostics import remark
from texelc.compiler.ir.launches import (
    CHAIN,
    ESTIMATE,
    FAMILY,
    GRID_OPERANDS,
    JOINS_WAVE,
    grid_of,
    kernel_name,
    kernels_of,
)
from texelc.compiler.ir.module import body_of, main_of, target_of
from texelc.compiler.kernels.base.occupancy import Needs, Pace
from texelc.compiler.kernels.views.arrays import local_offsets
from texelc.compiler.memory.live_ranges import steps_of
from texelc.dialects import mem
from texelc.dialects.attributes import get, put
from texelc.dialects.bindings import ir
from texelc.dialects.typical import typical
from texelc.runtime.sizes.dim import lower


def _member(launch: ir.OpView, function: ir.OpView) -> Member:
    (groups, items), estimate = grid_of(launch), get(function, ESTIMATE, {})
    needs = Needs(items, estimate.get("registers", 0), local_offsets(body_of(function))[1])
    return Member(typical(groups), needs, Pace(*estimate.get("pace", (0, 0))), can_share_group(function))


def _buffer_of(memory: ir.Value) -> object:
    """Returns what stands for the allocation that holds a memref. Equal packs of a constant are one."""
    whole = mem.whole_of(memory)
    if isinstance(whole.owner, mem.PackOp):
        return whole.owner.input, whole.type
    return whole.owner.arena if isinstance(whole.owner, mem.ViewOp) else whole


def _buffers(chain: Sequence[ir.OpView]) -> int:
    memories = (each for launch in chain for each in launch.operands if isinstance(each.type, ir.MemRefType))
    return len(set(map(_buffer_of, memories)))


def _constants(chains: Sequence[Sequence[ir.OpView]]) -> dict[str, list[int]]:
    """Returns for each kernel the numbers of the arguments that are constants in all its launches."""
    constants: dict[str, list[int]] = {}
    for launch in (launch for chain in chains for launch in chain):
        operands, name = list(launch.operands)[GRID_OPERANDS:], kernel_name(launch)
        so_far = constants.get(name, range(len(operands)))
        constants[name] = [number for number in so_far if isinstance(operands[number].owner, mem.PackOp)]
    return constants


def _chains(launches: list[ir.OpView], families: list[Family]) -> Iterator[tuple[int, list[ir.OpView]]]:
    """Yields each chain in order, with the number of its family."""
    family_of = {name: family for family, names in enumerate(families) for name in names}
    for family, group in groupby(launches, lambda launch: family_of.get(kernel_name(launch))):
        stretch = list(group)
        for start in range(0, len(stretch) - 1, MAX_STAGES):
            if family is not None:
                yield family, stretch[start : start + MAX_STAGES]


def _chain(launches: list[ir.OpView], functions: dict[str, ir.OpView], planner: Planner) -> set[str]:
    """Marks the chains and builds their kernels. Returns the names of the kernels that are in some chain."""
    by_family: dict[int, list[list[ir.OpView]]] = {}
    for number, (family, chain) in enumerate(_chains(launches, planner.best())):
        by_family.setdefault(family, []).append(chain)
        for launch in chain:
            put(launch, CHAIN, number)
            put(launch, FAMILY, f"family_{family}")
        for launch in joining_waves(chain, functions):
            put(launch, JOINS_WAVE, True)
    for family, chains in by_family.items():
        constants = _constants(chains)
        names = list(constants)  # A kernel of the planned family may be in none of its chains, and then sizes nothing.
        together = planner.together(names)
        members = {name: Callee(functions[name], together[name], constants[name]) for name in names}
        capacity = Capacity(max(map(len, chains)), max(map(_buffers, chains)))
        with ir.InsertionPoint(launches[0].operation.parent):
            build_dispatcher(f"family_{family}", members, capacity, planner.max_registers(names))
    return {kernel_name(launch) for launch in launches if CHAIN in launch.attributes}


def run(module: ir.Module) -> None:
    target, functions = target_of(module), kernels_of(module)
    launches = [step for step in steps_of(main_of(module)) if ops.name_of(step) == "gpu.launch_func"]
    if "ptx_chains" not in target.features or len(launches) < 2:
        return
    if obstacle := eligibility.plan_obstacle(module):
        remark(launches[0], f"no launches are chained: {obstacle}")
        return
    names = list(map(kernel_name, launches))
    firsts = dict(zip(names[::-1], launches[::-1], strict=True))
    obstacles = {name: eligibility.kernel_obstacle(functions[name]) for name in dict.fromkeys(names)}
    obstacles |= {kernel_name(each): "it may have no work" for each in launches if lower(grid_of(each)[0]) < 1}
    members = {name: _member(firsts[name], functions[name]) for name, obstacle in obstacles.items() if not obstacle}
    chained = _chain(launches, functions, Planner(names, members, target))
    for name, obstacle in obstacles.items():
        if name not in chained:
            remark(firsts[name], f"it joins no chain: {obstacle or 'that would gain no time'}")
