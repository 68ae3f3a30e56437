"""A task: one distinct kernel of a model, cut out so that any process can build it with any config."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from texelc.compiler.emit.alternatives import builds_of
from texelc.compiler.emit.constants import arrange, image_of
from texelc.compiler.emit.opencl import print_kernel
from texelc.compiler.ir.dataflow import Dataflow
from texelc.compiler.ir.dispatch import Dispatch
from texelc.compiler.ir.launches import grid_of, kernels_of
from texelc.compiler.ir.module import (
    GENERALITY,
    MAIN,
    Generality,
    body_of,
    checks_of,
    create_call,
    create_function,
    create_index,
    create_return,
    describe_compilation,
    generality_of,
    target_of,
)
from texelc.compiler.kernels.problems import Problem
from texelc.compiler.kernels.selection import CONFIG, configured
from texelc.compiler.memory.live_ranges import steps_of
from texelc.compiler.passes.kernels import build_kernels
from texelc.compiler.settings.options import Options
from texelc.dialects import mem
from texelc.dialects.attributes import get, put
from texelc.dialects.bindings import ir
from texelc.dialects.context import mlir_context
from texelc.dialects.layout import Layout
from texelc.dialects.types import Shape, describe, dtype_of
from texelc.dialects.typical import assuming, typical
from texelc.runtime.build.trials import Operand, Trial, Weights, seeded
from texelc.runtime.format.target import Target
from texelc.runtime.sizes.formulas import substituted

Fields = dict[str, Any]
"""A schedule's name and a config."""


@dataclass(frozen=True)
class Task:
    problem: Problem
    function: str
    """The dispatch, as text."""
    target: Target
    launches: int
    model_weights: int
    sizes: Mapping[str, int] = field(default_factory=dict)
    """It is timed at these values of its symbols. Work on it inside `assuming` of them."""

    def parse(self) -> tuple[ir.Module, Dispatch]:
        module = ir.Module.parse(self.function)
        if self.sizes:
            put(module.operation, GENERALITY, Generality(self.sizes, serves_all=False))
        return module, Dispatch(module.body.operations[0])


def collect_tasks(modules: Iterable[ir.Module]) -> list[Task]:
    """Returns the distinct problems of some configured leaves, in each tier. Call it inside `mlir_context`."""
    tasks: dict[Problem, Task] = {}
    for module in modules:
        flow, target = Dataflow(module), target_of(module)
        weights = sum(mem.size_of(op.output) for op in body_of(flow.main).operations if isinstance(op, mem.PackOp))
        generality = generality_of(module)
        for sizes, dispatch in itertools.product(
            generality.tiers or [generality.typical], map(flow.dispatch, flow.calls)
        ):
            if CONFIG in dispatch.function.attributes:
                with assuming(sizes):
                    problem = Problem.of(dispatch, target)
                if problem not in tasks:
                    text = dispatch.function.operation.get_asm(use_local_scope=True)
                    own = {each.name: sizes.get(each.name, each.middle) for each in dispatch.symbols}
                    tasks[problem] = Task(problem, text, target, 0, weights, own)
                tasks[problem] = replace(tasks[problem], launches=tasks[problem].launches + 1)
    return list(tasks.values())


@dataclass(frozen=True)
class Candidate:
    trial: Trial
    constants: dict[int, tuple[Shape, Layout]]

    def weights(self) -> Weights:
        """The same seeded constants for any config, packed as this one wants them."""
        return {
            number: arrange(seeded(self.trial.operands[number].dtype, int(np.prod(shape))).reshape(shape), layout)
            for number, (shape, layout) in self.constants.items()
        }


def generate(task: Task, fields: Fields) -> Candidate:
    with mlir_context(), assuming(task.sizes):
        module, dispatch = task.parse()
        describe_compilation(module, task.target, Options())
        put(dispatch.function, CONFIG, fields)
        scalars = (0, dispatch.stripe.rows) if dispatch.stripe else ()
        types = [argument.type for argument in dispatch.memories]
        with ir.InsertionPoint(module.body):
            body = body_of(create_function(MAIN, types))
        with ir.InsertionPoint(body):
            create_call(get(dispatch.function, "sym_name"), [*body.arguments, *map(create_index, scalars)])
            create_return()
        flow, (schedule, config) = Dataflow(module), configured(dispatch, task.target)
        for number, layout in (packing := schedule.packing(config)).items():
            flow.retype(body.arguments[number], layout)
        memories = list(body.arguments)
        constants = dispatch.constants
        # No config changes how these codes lie, so any words will do for them.
        codes = {number for number, each in enumerate(memories) if mem.layout_of(each).run > 1} - packing.keys()
        operands = tuple(
            Operand(
                "uint32" if number in codes else dtype_of(memory),
                typical(mem.size_of(memory)),
                substituted(image_of(memory), task.sizes) if mem.layout_of(memory).is_texture else None,
                number in constants,
                number in dispatch.signature.results,
            )
            for number, memory in enumerate(memories)
        )
        layouts = {
            number: (describe(memories[number].type)[0], mem.layout_of(memories[number]))
            for number in constants
            if number not in codes
        }
        build_kernels.run(module, with_alternatives=False)
        (launch,), (function,) = steps_of(flow.main), kernels_of(module).values()
        kernel = builds_of(function, print_kernel(function))[0]
        takes_offsets, words = "ocl.offsets" in function.attributes, len(checks_of(module))
        groups, items = map(typical, grid_of(launch))
        trial = Trial(
            kernel, groups, items, operands, (*scalars, *task.sizes.values()), takes_offsets, task.model_weights, words
        )
        return Candidate(trial, layouts)
