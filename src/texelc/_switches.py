"""The tuner's last step: it times a whole model with and without each of the `SWITCHES`, and records the best."""

import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import numpy as np
import pyopencl as cl
from pyopencl import array as cl_array

from texelc.compiler.driver import Compiler
from texelc.compiler.tuning import switches
from texelc.compiler.tuning.records import Record, Records
from texelc.compiler.tuning.tuner import NOISE
from texelc.dialects.context import mlir_context
from texelc.runtime.common.errors import InputError, OptionError, warn
from texelc.runtime.format import general, steps
from texelc.runtime.format.layouts import Shape
from texelc.runtime.format.plan import Plan, Program
from texelc.runtime.format.request import Request
from texelc.runtime.format.signature import Signature
from texelc.runtime.model import Model, contents_of
from texelc.runtime.plan_set import PlanSet
from texelc.runtime.sizes.dim import symbols_in

ROUNDS = 7
ROUND_SECONDS = 0.03
UNTUNED = ("configs",)
CHOICES = ((), ("layers",), ("chains",), ("layers", "chains"), UNTUNED)
"""What to go without. A config that wins alone may lose in a chain, so the untuned plan takes part, and wins a tie."""


def _distinct_programs(compiler: Compiler, request: Request) -> dict[tuple[str, ...], Program]:
    """Returns a program for each choice that makes a difference. A budget may rule some out."""
    programs: dict[tuple[str, ...], Program] = {}
    for without in CHOICES:
        if len(without) > 1 and not all((name,) in programs for name in without):
            continue
        compiler.without = without
        with suppress(OptionError):
            program = compiler.specialise(request)
            if all(program.plan != other.plan for other in programs.values()):
                programs[without] = program
    return programs


def _median(run: Callable[[], object], after: Callable[[], object] = lambda: None) -> float:
    times: list[float] = []
    while sum(times) < ROUND_SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
        after()
    return 1e6 * statistics.median(times)


def _turn(model: Model, feeds: Mapping[str, np.ndarray]) -> float:
    """Returns the median microseconds of a few runs. Each starts from an empty state.

    Where it can, it leaves out the transfers, whose noise would hide a loss.
    """
    if model.has_state:
        return _median(partial(model.run, feeds, state := model.new_state()), state.reset)
    outputs, (program,) = model.run(feeds), contents_of(model).programs
    ports = *program.plan.inputs, *program.plan.outputs
    if steps.has_flow(program.plan) or any(port.layout for port in ports):
        return _median(partial(model.run, feeds))
    sides = ({name: cl_array.to_device(model.queue, x) for name, x in side.items()} for side in (feeds, outputs))
    with model.bind(*sides) as binding:
        return _median(lambda: binding.run().wait())


def _feeds(signature: Signature, plan: Plan, given: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns inputs from the middle of a plan's ranges, where none are given. A decoder takes a single token."""
    caches = {each.input: each.axis or 0 for each in signature.state if each.has_rows}
    empty = symbols_in(port.shape[caches[port.name]] for port in plan.inputs if port.name in caches)
    sizes = {
        each.name: each.low if each in empty else max(1, each.low) if caches else each.middle
        for each in general.symbols_of(plan)
    }
    names = {each.name for each in signature.without_state().inputs}
    ports = (general.port_at(port, sizes) for port in plan.inputs if port.name in names)
    return {port.name: given.get(port.name, np.ones(port.shape, port.dtype)) for port in ports}


def choose(
    compiler: Compiler, device: cl.Device, shapes: Mapping[str, Shape], given: Mapping[str, np.ndarray], path: Path
) -> None:
    """Adds the record for some shapes, unless the model has no choice, or cannot run without inputs of the user's."""
    with mlir_context():
        module, request = compiler.imported_with(shapes, given)
        problem = switches.problem_of(module)
    if len(programs := _distinct_programs(compiler, request)) < 2:
        return
    feeds = _feeds(compiler.signature, next(iter(programs.values())).plan, given)
    with ExitStack() as stack:
        models = [stack.enter_context(Model(PlanSet(compiler.signature, [each]), device)) for each in programs.values()]
        try:
            rounds = [[_turn(model, feeds) for model in models] for _ in range(ROUNDS)]
        except InputError as error:
            return warn(f"the whole model is not timed, since a run fails: {error}. Give it example inputs")
    times = dict(zip(programs, np.median(rounds, axis=0).tolist(), strict=True))
    best = min(times, key=lambda without: times[without] / NOISE ** (-1 if without == UNTUNED else len(without)))
    records, target = Records.read(path), compiler.target
    record = Record(target.name, target.driver, problem, switches.as_fields(best), round(times[best], 2))
    records.add(record, retimed=[old.config for _, old in records.nearest(problem, target)])
    records.write(path)
