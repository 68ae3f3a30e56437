"""The tuner's last step: it times a whole model with and without each of the `SWITCHES`, and records the best."""

import statistics
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pyopencl as cl

from texelc.compiler.driver import Compiler
from texelc.compiler.tuning import switches
from texelc.compiler.tuning.records import Record, Records
from texelc.compiler.tuning.tuner import NOISE
from texelc.dialects.context import mlir_context
from texelc.runtime.catalogue import Catalogue
from texelc.runtime.common.errors import OptionError, UnsupportedError
from texelc.runtime.format.layouts import Shape
from texelc.runtime.format.plan import NeedsValue, Program, Request
from texelc.runtime.model import Model

ROUNDS = 7
ROUND_SECONDS = 0.03
CHOICES = ((), ("layers",), ("chains",), ("layers", "chains"), ("configs",))
"""What to go without. The last is the untuned plan: a config that wins alone may lose in a chain."""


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


def _turn(model: Model, feeds: Mapping[str, np.ndarray]) -> float:
    """Returns the median microseconds of a few runs."""
    times: list[float] = []
    while sum(times) < ROUND_SECONDS:
        start = time.perf_counter()
        model.run(feeds)
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def choose(
    compiler: Compiler, device: cl.Device, shapes: Mapping[str, Shape], given: Mapping[str, np.ndarray], path: Path
) -> None:
    """Adds the record for some fixed shapes, unless the model has no choice or its plan depends on its inputs."""
    try:
        with mlir_context():
            problem = switches.problem_of(compiler.import_model(Request(shapes))[0])
    except (NeedsValue, UnsupportedError):
        return
    if len(programs := _distinct_programs(compiler, Request(shapes))) < 2:
        return
    ports = (port for port in compiler.signature.inputs if port.name in shapes)
    feeds = {port.name: given.get(port.name, np.ones(shapes[port.name], port.dtype)) for port in ports}
    with ExitStack() as stack:
        catalogues = (Catalogue(compiler.signature, programs=[program]) for program in programs.values())
        models = [stack.enter_context(Model(catalogue, device)) for catalogue in catalogues]
        rounds = [[_turn(model, feeds) for model in models] for _ in range(ROUNDS)]
    times = dict(zip(programs, np.median(rounds, axis=0).tolist(), strict=True))
    best = min(times, key=lambda without: times[without] / NOISE ** len(without))
    records, target = Records.read(path), compiler.target
    record = Record(target.name, target.driver, problem, switches.as_fields(best), round(times[best], 2))
    records.add(record, retimed=[old.config for _, old in records.nearest(problem, target)])
    records.write(path)
