"""Reads a finished module into the runtime's `Program`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress, count, groupby
from typing import Any, cast

from texelc.compiler.emit import chains, early
from texelc.compiler.emit.alternatives import Choice, choices_of
from texelc.compiler.emit.arguments import Places
from texelc.compiler.emit.host_steps import steps_in
from texelc.compiler.emit.printing.custom import in_users_order, layouts_of
from texelc.compiler.ir import program
from texelc.compiler.ir.diagnostics import node_names
from texelc.compiler.ir.forms import LAUNCHES, check_form
from texelc.compiler.ir.launches import ALTERNATIVES, CHAIN, GRID_OPERANDS, SELF_TEST, grid_of, kernel_name, kernels_of
from texelc.compiler.ir.module import (
    PINNED,
    SLOT_LIMITS,
    batch_of,
    body_of,
    checks_of,
    generality_of,
    main_of,
    options_of,
    ports_of,
    target_of,
)
from texelc.compiler.ir.weights import WeightStore
from texelc.compiler.memory.live_ranges import steps_of, usage
from texelc.dialects import mem
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.custom import definition_of, has_definition
from texelc.dialects.types import Shape, describe, dtype_of, itemsize, shape_of
from texelc.runtime.common.errors import UnsupportedError
from texelc.runtime.format import plan
from texelc.runtime.format.steps import has_flow
from texelc.runtime.sizes.dim import size_of, symbols_in
from texelc.runtime.sizes.formulas import dims_in


def _with_offsets(op: ir.OpView, places: Places) -> tuple[plan.Argument, ...]:
    """Returns the arguments of a kernel with `ocl.offsets`: whole buffers, and last the offset into each."""
    operands = list(op.operands)[GRID_OPERANDS:]
    wholes, offsets = zip(*map(places.in_whole, operands), strict=True)
    return (*wholes, *(plan.Scalar(each, "uint64") for each in compress(offsets, map(mem.is_buffer, operands))))


def _awaited(op: ir.OpView, pending: dict[ir.Value, int]) -> tuple[int, ...]:
    """Returns the uploads whose first reader is `op`, and takes them out of `pending`."""
    return tuple(sorted(pending.pop(memory) for memory in op.operands if memory in pending))


def _launch(
    op: ir.OpView, places: Places, function: ir.OpView, numbers: Mapping[str, int]
) -> plan.Launch | plan.HostCall:
    arguments = tuple(places.arguments[value] for value in list(op.operands)[GRID_OPERANDS:])
    groups, items = grid_of(op)
    sizes: tuple[Shape, Shape | None] = (groups * items,), (items,)
    if has_definition(function):
        definition = definition_of(function)
        arguments = tuple(in_users_order(definition, arguments))
        if definition.function:
            return _host_call(op, function, arguments)
        sizes = definition.global_size, definition.local_size or None
    elif "ocl.offsets" in function.attributes:
        arguments = _with_offsets(op, places)
    work = get(op, "texelc.flops", 0), get(op, "texelc.traffic", 0)
    return plan.Launch(numbers[kernel_name(op)], arguments, *sizes, node_names(op.location), *work)


def _steps(
    main: ir.OpView,
    places: Places,
    functions: Mapping[str, ir.OpView],
    choices: Mapping[str, Sequence[Choice]],
    kernels: dict[plan.Kernel, int],
) -> Iterator[plan.Step]:
    """Numbers each kernel in `kernels`. Those that differ only in the names of their symbols print alike."""
    numbers = {name: kernels.setdefault(own[0].kernel, len(kernels)) for name, own in choices.items()}
    has_offsets = any("ocl.offsets" in function.attributes for function in functions.values())
    pending: dict[ir.Value, int] = {}
    uploads = count()

    def step(op: ir.OpView) -> Any:
        if isinstance(op, mem.PrefetchOp):
            pending[op.to] = next(uploads)
            weight, to = cast(tuple[plan.Weight, plan.Slice], (places.arguments[op.source], places.arguments[op.to]))
            return plan.Upload(weight, to, has_offsets)
        launch = _launch(op, places, functions[kernel_name(op)], numbers)
        if isinstance(launch, plan.Launch):
            others = choices[kernel_name(op)][1:]
            launch = replace(launch, alternatives=tuple(_alternative(launch, each, kernels) for each in others))
        return replace(launch, awaits=_awaited(op, pending)) if pending else launch

    for chain, group in groupby(steps_of(main), lambda op: get(op, CHAIN)):
        if chain is None:
            yield from map(step, group)
        else:
            stages = list(group)
            yield plan.Chain(chains.chain_launch(stages, places, functions, numbers), tuple(map(step, stages)))


def _host_call(op: ir.OpView, function: ir.OpView, arguments: tuple[plan.Argument, ...]) -> plan.HostCall:
    definition, ports = definition_of(function), []
    for each, layout in zip(definition.inputs + definition.outputs, layouts_of(function), strict=True):
        size = itemsize(each.dtype)
        strided = plan.Strided(tuple(size * step for step in layout.distances(each.shape)), size * layout.offset)
        ports.append(plan.Port(each.name, each.dtype, each.shape, strided))
    inputs, outputs = tuple(ports[: len(definition.inputs)]), tuple(ports[len(definition.inputs) :])
    return plan.HostCall(definition.function, arguments[: len(ports)], inputs, outputs, node_names(op.location))


def _alternative(launch: plan.Launch, choice: Choice, kernels: dict[plan.Kernel, int]) -> plan.Alternative:
    total, group = launch.global_size, launch.local_size
    if choice.grid is not None:
        total, group = (choice.grid[0] * choice.grid[1],), choice.grid[1:]
    number = kernels.setdefault(choice.kernel, len(kernels))
    return plan.Alternative(number, total, None if choice.is_in_any_group else group)


def _is_python(function: ir.OpView) -> bool:
    return has_definition(function) and bool(definition_of(function).function)


def emit_program(module: ir.Module, store: WeightStore) -> plan.Program:
    checks, main = tuple(checks_of(module)), main_of(module)
    if not program.has_host_ops(module):
        return replace(own := _emit_leaf(module, store), plan=replace(own.plan, checks=checks))
    nested = (each for each in program.leaves_of(module) if each is not module)
    leaves = {program.name_of(each): _emit_leaf(each, store) for each in nested}
    weights = {key: evaluate for each in leaves.values() for key, evaluate in each.weights.items()}
    steps = steps_in(body_of(main), {name: _as_inner(each.plan) for name, each in leaves.items()})
    arguments, results = body_of(main).arguments, body_of(main).operations[-1].operands
    whole = plan.Plan(
        inputs=tuple(ports_of(main, "inputs", [describe(each.type) for each in arguments])),
        outputs=tuple(ports_of(main, "outputs", [describe(each.type) for each in results])),
        kernels=(),
        steps=steps,
        target=target_of(module).name,
        precision=options_of(module).precision,
        guards=generality_of(module).guards,
        slot_limits=get(module.operation, SLOT_LIMITS, ()),
        pins_computed=get(module.operation, PINNED, False),
        checks=checks,
        batch=batch_of(main),
    )
    if len(leaves) == 1 and not has_flow(whole):  # It needed no second tier after all.
        whole = replace(next(iter(leaves.values())).plan, checks=checks)
    return plan.Program(whole, weights)


def _as_inner(leaf: plan.Plan) -> plan.Plan:
    used = symbols_in(dims_in(replace(leaf, kernels=())))
    return replace(leaf, symbols=tuple(size_of(each) for each in used if each.name not in leaf.stretches))


def _emit_leaf(module: ir.Module, store: WeightStore) -> plan.Program:
    check_form(module, LAUNCHES, "it cannot be emitted: run the rest of the pipeline first")
    main, target, functions = main_of(module), target_of(module), kernels_of(module)
    types = [describe(argument.type) for argument in body_of(main).arguments]
    inputs = len(get(main, "texelc.inputs", ()))
    places, generality = Places(main, store), generality_of(module)
    if target.has("ptx_chains") and options_of(module).weight_budget is None:
        places.pool(functions)
    printed = {name: early.printed(function) for name, function in functions.items() if not _is_python(function)}
    twins = {each["kernel"] for function in functions.values() for each in get(function, ALTERNATIVES, ())}
    tests = {get(function, SELF_TEST, None) for function in functions.values()}
    choices = {name: choices_of(name, functions, printed) for name in printed if name not in twins | tests}
    distinct: dict[plan.Kernel, int] = {}
    steps = tuple(_steps(main, places, functions, choices, distinct))
    features = {feature for own in choices.values() for feature in own[-1].kernel.features}
    if "ptx_chains" in features:
        places.weights |= chains.WEIGHTS
    if "fp64" in features - set(target.features):
        raise UnsupportedError(f'the model computes in float64, which the target "{target.name}" lacks')
    if any(isinstance(argument, plan.ArenaImage) for argument in places.arguments.values()):
        features.add("image_from_buffer")
    streamed = {step.to.arena for step in steps if isinstance(step, plan.Upload)}
    images = ((shape_of(image), dtype_of(image)) for image in places.images)
    result = plan.Plan(
        inputs=tuple(ports_of(main, "inputs", types[:inputs])),
        outputs=tuple(ports_of(main, "outputs", types[inputs:])),
        kernels=tuple(distinct),
        steps=steps,
        arenas=tuple(plan.Arena(mem.size_of(arena), number in streamed) for arena, number in places.arenas.items()),
        images=tuple(plan.ImageSpec(width, height, dtype) for (height, width, _), dtype in images),
        target=target.name,
        features=tuple(sorted(features)),
        local_memory=max((own[-1].local_memory for own in choices.values()), default=0),
        precision=options_of(module).precision,
        regions=get(module.operation, "texelc.regions", 0),
        usage=usage(main),
        stretches=generality.stretches,
        guards=generality.guards,
        batch=batch_of(main),
    )
    return plan.Program(result, places.weights)
