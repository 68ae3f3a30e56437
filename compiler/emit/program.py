"""Reads a finished module into the runtime's `Program`."""

from collections.abc import Callable
from math import prod

import numpy as np

from texelc.compiler.emit import chains
from texelc.compiler.emit.constants import image_of, packed_weight
from texelc.compiler.emit.custom import layouts_of
from texelc.compiler.emit.opencl import print_kernel
from texelc.compiler.ir import ops
from texelc.compiler.ir.diagnostics import PassError, node_names
from texelc.compiler.ir.launches import GRID_OPERANDS, grid_of, kernel_name, kernels_of
from texelc.compiler.ir.module import body_of, main_of, ports_of, target_of
from texelc.compiler.ir.weights import WeightStore
from texelc.compiler.memory.live_ranges import steps_of, usage
from texelc.dialects import mem
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.custom import Definition, definition_of, has_definition, strides_of
from texelc.dialects.types import Shape, describe, dtype_of, itemsize, shape_of
from texelc.runtime.common.errors import UnsupportedError
from texelc.runtime.format import plan


class _Memory:
    """What the plan calls each value of `@main`."""

    def __init__(self, main: ir.OpView, inputs: int, store: WeightStore) -> None:
        self.weights: dict[str, Callable[[], np.ndarray]] = {}
        self.arenas: dict[ir.Value, int] = {}
        self.images: dict[ir.Value, int] = {}
        self.arguments: dict[ir.Value, plan.Argument] = {
            argument: plan.Input(number) if number < inputs else plan.Output(number - inputs)
            for number, argument in enumerate(body_of(main).arguments)
        }
        for op in body_of(main).operations:
            if isinstance(op, mem.ArenaOp):
                self.arenas[op.output] = len(self.arenas)
            elif isinstance(op, mem.ImageOp):
                self.images[op.output] = len(self.images)
            elif isinstance(op, mem.ViewOp):
                self.arguments[op.output] = self._view(op)
            elif isinstance(op, mem.PartOp):
                self.arguments[op.output] = self.arguments[op.whole]
            elif isinstance(op, mem.CornerOp):
                self.arguments[op.output] = plan.PooledImage(self.images[op.image])
            elif isinstance(op, mem.PackOp):
                weight, evaluate = packed_weight(op, store)
                self.arguments[op.output], self.weights[weight.key] = weight, evaluate
            elif ops.name_of(op) == "arith.constant":
                self.arguments[op.result] = plan.Scalar(get(op, "value"))
            elif ops.name_of(op) not in ("gpu.launch_func", "mem.prefetch", "nn.weight", "nn.derive", "func.return"):
                raise PassError(op, f"'{ops.name_of(op)}' cannot be emitted: run the rest of the pipeline first")

    def _view(self, op: ir.OpView) -> plan.Argument:
        arena, offset = self.arenas[op.arena], get(op, "offset")
        if mem.layout_of(op.output).is_texture:
            return plan.ArenaImage(arena, offset, get(op, "pitch"), image_of(op.output))
        return plan.Slice(arena, offset, op.size)


def _step(op: ir.OpView, memory: _Memory, functions: dict[str, ir.OpView], numbers: dict[str, int]) -> plan.Step:
    arguments = tuple(memory.arguments[value] for value in op.operands)
    if isinstance(op, mem.PrefetchOp):
        return plan.Upload(*arguments)  # type: ignore[arg-type]
    name, arguments = kernel_name(op), arguments[GRID_OPERANDS:]
    groups, items = grid_of(op)
    sizes: tuple[Shape, Shape | None] = (groups * items,), (items,)
    if has_definition(functions[name]):
        definition = definition_of(functions[name])
        arguments = _custom_arguments(op, definition, arguments)
        if definition.function:
            return _host_call(op, functions[name], arguments)
        sizes = definition.global_size, definition.local_size or None
    work = get(op, "texelc.flops", 0), get(op, "texelc.traffic", 0)
    return plan.Launch(numbers[name], arguments, *sizes, node_names(op.location), *work)


def _custom_arguments(
    op: ir.OpView, definition: Definition, arguments: tuple[plan.Argument, ...]
) -> tuple[plan.Argument, ...]:
    """In the user's order: inputs, outputs, scratch. Each of several outputs is a sub-buffer of their block."""
    inputs, scratch, block = arguments[: len(definition.inputs)], arguments[len(definition.inputs) : -1], arguments[-1]
    if len(definition.outputs) == 1:
        return (*inputs, block, *scratch)
    if not isinstance(block, plan.Slice):
        raise PassError(op, "the outputs of a custom op must lie in an arena")
    outputs = (
        plan.Slice(block.arena, block.offset + each.offset, prod(each.shape) * itemsize(each.dtype))
        for each in definition.outputs
    )
    return (*inputs, *outputs, *scratch)


def _host_call(op: ir.OpView, function: ir.OpView, arguments: tuple[plan.Argument, ...]) -> plan.HostCall:
    definition, ports = definition_of(function), []
    for each, layout in zip(definition.inputs + definition.outputs, layouts_of(function), strict=True):
        size = itemsize(each.dtype)
        strided = plan.Strided(tuple(size * step for step in strides_of(layout, each.shape)), size * layout.offset)
        ports.append(plan.Port(each.name, each.dtype, each.shape, strided))
    inputs, outputs = tuple(ports[: len(definition.inputs)]), tuple(ports[len(definition.inputs) :])
    return plan.HostCall(definition.function, arguments, inputs, outputs, node_names(op.location))


def plan_kernel(function: ir.OpView, source: str) -> plan.Kernel:
    return plan.Kernel(get(function, "sym_name"), source, "ocl.offsets" in function.attributes)


def _is_python(function: ir.OpView) -> bool:
    return has_definition(function) and bool(definition_of(function).function)


def emit_program(module: ir.Module, store: WeightStore) -> plan.Program:
    main, target, functions = main_of(module), target_of(module), kernels_of(module)
    types = [describe(argument.type) for argument in body_of(main).arguments]
    inputs = len(get(main, "texelc.inputs", ()))
    memory = _Memory(main, inputs, store)
    printed = {name: print_kernel(function) for name, function in functions.items() if not _is_python(function)}
    numbers = {name: number for number, name in enumerate(printed)}
    steps = {op: _step(op, memory, functions, numbers) for op in steps_of(main)}
    chained = chains.emit_chains(steps, functions, printed)
    features = {feature for kernel in printed.values() for feature in kernel.features}
    if chained.chains:
        features.add("ptx_chains")
        memory.weights |= chains.WEIGHTS
    if "fp64" in features - set(target.features):
        raise UnsupportedError(f'the model computes in float64, which the target "{target.name}" lacks')
    if any(isinstance(argument, plan.ArenaImage) for argument in memory.arguments.values()):
        features.add("image_from_buffer")
    streamed = {step.to.arena for step in steps.values() if isinstance(step, plan.Upload)}
    images = ((shape_of(image), dtype_of(image)) for image in memory.images)
    result = plan.Plan(
        inputs=tuple(ports_of(main, "inputs", types[:inputs])),
        outputs=tuple(ports_of(main, "outputs", types[inputs:])),
        kernels=(*(plan_kernel(functions[name], printed[name].source) for name in printed), *chained.kernels),
        steps=tuple(steps.values()),
        arenas=tuple(plan.Arena(mem.size_of(arena), number in streamed) for arena, number in memory.arenas.items()),
        images=tuple(plan.ImageSpec(width, height, dtype) for (height, width, _), dtype in images),
        target=target.name,
        features=tuple(sorted(features)),
        local_memory=max([chained.local_memory, *(kernel.local_memory for kernel in printed.values())]),
        regions=get(module.operation, "texelc.regions", 0),
        usage=usage(main),
        chains=chained.chains,
    )
    return plan.Program(result, memory.weights)
