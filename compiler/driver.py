"""Compiles one ONNX model for one target, at whatever shapes it is asked for."""

import copy
import difflib
import logging
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import astuple, replace
from typing import Any, Self

import numpy as np

from texelc.compiler import general, shortage
from texelc.compiler.emit.program import emit_program
from texelc.compiler.importer.assumptions import Settling, symbols_of, with_example
from texelc.compiler.importer.coverage import check_supported
from texelc.compiler.importer.custom import CustomOps
from texelc.compiler.importer.graph import InParts, import_model
from texelc.compiler.importer.lowering import flow
from texelc.compiler.importer.lowering.flow import FlowBuilder
from texelc.compiler.importer.reading.source import Source
from texelc.compiler.ir.module import (
    AFFORDABLE,
    CHECKS,
    GENERALITY,
    WITHOUT,
    Generality,
    describe_compilation,
    is_general,
)
from texelc.compiler.ir.options import Options
from texelc.compiler.ir.weights import WeightStore
from texelc.compiler.pipeline import PIPELINE, Pass, between
from texelc.compiler.tuning import switches
from texelc.compiler.tuning.records import Records
from texelc.compiler.tuning.tasks import Task, collect_tasks
from texelc.dialects.attributes import put
from texelc.dialects.bindings import ir
from texelc.dialects.context import mlir_context
from texelc.runtime.common import errors
from texelc.runtime.common.errors import InputError, ModelError, OptionError, UnsupportedError
from texelc.runtime.common.progress import Progress
from texelc.runtime.custom import CustomOp
from texelc.runtime.format.checks import Check
from texelc.runtime.format.feeds import quoted, show_shape
from texelc.runtime.format.layouts import Shape
from texelc.runtime.format.pictures import Picture
from texelc.runtime.format.plan import NeedsValue, Plan, Program, Request
from texelc.runtime.format.target import Target
from texelc.runtime.sizes.dim import NotGeneral, Size, at, symbol
from texelc.runtime.sizes.formulas import dims_in, substituted

Shapes = Mapping[str, Shape]

MAX_PIECES = 8
"""A range is cut into at most so many plans, where a branch or a limit in the graph depends on the size."""
_CONFIGURE = between("configure")[:1]
IN_PARTS = (
    "a size, a branch or a loop of the model is decided during a run, so it is compiled in several parts, and this "
    "tool takes only one: cut the graph before that point with --output"
)

_log = logging.getLogger("texelc")


def run_passes(module: ir.Module, passes: Sequence[Pass], progress: Progress | None = None) -> None:
    for done, step in enumerate(passes):
        if progress:
            progress("compiling", done, len(passes))
        step.apply(module)
    module.operation.verify()
    if progress:
        progress("compiling", len(passes), len(passes))


def _known_nodes(names: Iterable[str], source: Source) -> tuple[str, ...]:
    """A node in one of the model's functions goes by the name of the call, a slash and its own name."""
    listed = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)
    known = {node.name for node in source.nodes}
    calls = tuple(f"{node.name}/" for node in source.nodes if source.function_of(node))
    for name in listed:
        if not isinstance(name, str):
            raise OptionError(f"keep_fp32 must be a list of node names, not {names!r}")
        if name not in known and not name.startswith(calls):
            hint = "".join(f': did you mean "{near}"?' for near in difflib.get_close_matches(name, known, 1))
            raise OptionError(f'keep_fp32 names "{name}", but no output depends on a node of that name{hint}')
    return listed


def _joined(plan: Plan, programs: Sequence[Program]) -> Program:
    """Returns a plan with the weights and functions of the programs that it is made of."""
    weights = {key: evaluate for each in programs for key, evaluate in each.weights.items()}
    return Program(plan, weights, {key: function for each in programs for key, function in each.functions.items()})


class Compiler:
    def __init__(
        self,
        source: Any,
        target: Target,
        *,
        custom_ops: Iterable[CustomOp] = (),
        tuning: str | os.PathLike[str] | None = None,
        keep_fp32: Sequence[str] = (),
        outputs: Sequence[str] | None = None,
        state: str | Mapping[str, str] | None = None,
        last_position: Sequence[str] = (),
        pictures: Mapping[str, Picture] | None = None,
        **options: Any,
    ) -> None:
        source = Source(source, outputs, state, last_position, pictures)
        self.options = Options(keep_fp32=_known_nodes(keep_fp32, source), **options)
        self._source = source.under(self.options)
        self.target, self._tuning = target, tuning
        self.without: tuple[str, ...] | None = None
        """These switches are off, whatever the tuning records say."""
        self._custom = CustomOps(custom_ops, target)
        check_supported(self._source, self._custom.lowerings)
        self.signature, self.data_files = self._source.signature, self._source.data_files

    def keeping(self, nodes: Sequence[str], is_survey: bool = False) -> Self:
        """Returns a compiler that also keeps these nodes in fp32. The plans of a survey are only to find more."""
        other, kept = copy.copy(self), tuple(dict.fromkeys((*self.options.keep_fp32, *nodes)))
        other.options = replace(self.options, keep_fp32=kept, is_survey=is_survey)
        other._source = self._source.under(other.options)
        other.signature = other._source.signature
        return other

    def batching(self) -> Self:
        """Returns a compiler whose plans run many states at once."""
        other = copy.copy(self)
        other.options = replace(self.options, batches=True)
        return other

    def import_model(self, request: Request) -> tuple[ir.Module, WeightStore]:
        """Returns the module before any pass, and its weights. Call it inside `mlir_context`."""
        imported, store = self._import(Settling(request))
        if isinstance(imported, InParts):
            raise UnsupportedError(IN_PARTS)
        return imported, store

    def _import(self, settling: Settling) -> tuple[ir.Module | InParts, WeightStore]:
        options = self.options
        for file in self._source.mapped_files:
            file.check()
        # A budget covers one list of steps.
        unrolls = options.optimize == "size" or (options.memory_budget, options.weight_budget) != (None, None)

        def attempt(request: Request) -> tuple[ir.Module | InParts, WeightStore, FlowBuilder]:
            store = WeightStore()
            self._custom.functions.clear()
            return import_model(self._source, request, store, self._custom.lowerings, unrolls), store, flow.current()

        imported, store, builder = settling.run(attempt)
        request = settling.request
        if not isinstance(imported, InParts):
            generality = Generality(dict(request.example), request.guards, settling.is_asked_for)
            self._describe(imported, generality if symbols_of(request) or options.batches else None)
            return imported, store
        if options.weight_budget is not None:
            raise OptionError("weight_budget cannot be met where a size or a branch depends on data")
        for part in imported.parts:
            typical = {each.name: builder.example[each.name] for each in part.symbols}
            serves_all = settling.is_asked_for and builder.sources.keys().isdisjoint(typical)
            self._describe(part.module, Generality(typical, (), serves_all) if typical else None)
        plan = replace(imported.plan, guards=request.guards, target=self.target.name, precision=options.precision)
        return replace(imported, plan=plan), store

    def _describe(self, module: ir.Module, generality: Generality | None) -> None:
        describe_compilation(module, self.target, self.options)
        if generality is not None:
            put(module.operation, GENERALITY, generality)
        if self._tuning is not None:
            put(module.operation, "texelc.records", Records.read(self._tuning).for_target(self.target))
        if without := switches.recorded(module) if self.without is None else self.without:
            put(module.operation, WITHOUT, without)
        module.operation.verify()
        budget = self.options.memory_budget
        if budget is not None and generality is None and self.options.optimize != "size":
            put(module.operation, AFFORDABLE, shortage.affordable_bytes(module, budget))

    def _before_configure(self, shapes: Shapes, inputs: Mapping[str, np.ndarray]) -> tuple[list[ir.Module], Shapes]:
        """Returns the modules as `configure` gets them, and the shapes as the import has settled them."""
        values: dict[str, np.ndarray] = {}
        while True:
            try:
                imported, _ = self._import(settling := Settling(Request(shapes, values)))
                break
            except NeedsValue as needed:
                if missing := [name for name in needed.names if name not in inputs]:
                    raise InputError(
                        f"give the value of {quoted(missing)}, which decides a shape or a branch"
                    ) from None
                values |= {name: inputs[name] for name in needed.names}
        modules = [part.module for part in imported.parts] if isinstance(imported, InParts) else [imported]
        for module in modules:
            run_passes(module, between(stop="configure"))
        return modules, settling.request.shapes

    def tasks(self, shapes: Sequence[Mapping[str, Shape]], inputs: Mapping[str, np.ndarray]) -> list[Task]:
        """Returns the distinct problems of the model at some sets of shapes, for the tuner."""
        with mlir_context():
            exact = [each for given in shapes for each in self._shapes_of_tiers(given, inputs)]
            every = (module for each in exact for module in self._before_configure(each, inputs)[0])
            modules = [module for module in every if not is_general(module)]
            for module in modules:
                self.configure(module)
            return collect_tasks(modules)

    def _shapes_of_tiers(self, shapes: Shapes, inputs: Mapping[str, np.ndarray]) -> list[Shapes]:
        """A tier of a general plan takes the records of the exact problems at its typical sizes."""
        if not any(dims_in(shapes)):
            return [shapes]
        modules, settled = self._before_configure(shapes, inputs)
        example = with_example(Request(settled))
        tiers = (sizes for each in modules for sizes in general.typical_sizes(each, general.work_of(each)))
        found = [substituted(settled, {**(example.example if example else {}), **sizes}) for sizes in tiers]
        return [each for number, each in enumerate(found) if each not in found[:number]]

    def configure(self, module: ir.Module) -> None:
        """Gives each dispatch its config."""
        run_passes(module, _CONFIGURE)

    def lower(self, module: ir.Module, progress: Progress | None) -> None:
        run_passes(module, PIPELINE, progress)

    def emit(self, module: ir.Module, store: WeightStore) -> Program:
        return replace(emit_program(module, store), functions=dict(self._custom.functions))

    def specialise(self, request: Request, progress: Progress | None = None) -> Program:
        """Returns the plan for exact shapes, or the general one that serves the request's example."""
        try:
            return self._compile(settling := Settling(request), progress)
        except (ModelError, UnsupportedError) as error:
            # The model may be invalid only for the formulas, or the guesses, that stand for its sizes.
            if request.example:
                raise NotGeneral(str(error)) from error
            if not settling.has_computed_sizes or not isinstance(error, NotGeneral | ModelError):
                raise
            _log.info("remark: each plan serves only one value of the numbers that the model computes: %s", error)
        return self.specialise(replace(request, computed={}, pins_computed=True), progress)

    def remembered(self) -> Sequence[Program]:
        return ()

    def cover(
        self, request: Request, progress: Progress | None = None, warn: Callable[[str], object] = errors.warn
    ) -> list[Program]:
        """Returns plans for all sizes of a request at which the model is valid. One is enough for most models."""
        waiting = [request]
        programs: list[Program] = []
        failures: list[tuple[Request, ModelError]] = []
        while waiting:
            if len(programs) + len(failures) >= MAX_PIECES:
                raise NotGeneral(f"the graph changes in over {MAX_PIECES} ways across these ranges: narrow them")
            settling = Settling(waiting.pop(0))
            try:
                programs.append(self._compile(settling, progress))
            except ModelError as error:
                failures.append((settling.request, error))
            waiting += settling.rest
        if not programs:
            raise failures[0][1]
        for part, failure in failures:
            shapes = ", ".join(f"{name}={show_shape(shape)}" for name, shape in part.shapes.items())
            warn(f"the model cannot run on {shapes}: {failure}")
        return programs

    def _compile(self, settling: Settling, progress: Progress | None) -> Program:
        checks: list[Check] = []
        with mlir_context():
            imported, store = self._import(settling)
            modules = [part.module for part in imported.parts] if isinstance(imported, InParts) else [imported]
            programs = [self._program(module, store, checks, progress) for module in modules]
        plan = programs[0].plan if not isinstance(imported, InParts) else imported.plan
        if isinstance(imported, InParts):
            symbols = ([symbol(*astuple(each)) for each in part.symbols] for part in imported.parts)
            parts = (replace(each.plan, symbols=tuple(own)) for each, own in zip(programs, symbols, strict=True))
            plan = replace(plan, parts=tuple(parts))
        return _joined(replace(plan, checks=tuple(checks)), programs)

    def _program(
        self, module: ir.Module, store: WeightStore, checks: list[Check], progress: Progress | None
    ) -> Program:
        """Adds the module's checks to those of the modules before it, since all share one status buffer."""

        def finished(tier: ir.Module, lower: Callable[[], None], surplus: Size = 0) -> Program:
            if checks:
                put(tier.operation, CHECKS, checks)
            lower()
            program = self.emit(tier, store)
            checks[:] = program.plan.checks
            return replace(program, plan=replace(program.plan, surplus=surplus, checks=()))

        if not is_general(module):
            return finished(module, lambda: self.lower(module, progress))
        programs = [
            finished(tier, lambda: run_passes(tier, between("configure")[1:], progress), surplus)
            for tier, surplus in self._tiers(module, progress)
        ]
        first, *others = (program.plan for program in programs)
        return _joined(replace(first, tiers=tuple(replace(tier, inputs=(), outputs=()) for tier in others)), programs)

    def _tiers(self, module: ir.Module, progress: Progress | None) -> list[tuple[ir.Module, Size]]:
        """Returns a configured module for each tier, with the formula that says where it takes over."""
        run_passes(module, between(stop="stage-inputs"), progress)
        unfused: Any = general.clone(module) if self.signature.state else None
        run_passes(module, between("fuse", "configure"), progress)
        work = general.work_of(module)
        *smaller, sizes = general.typical_sizes(module, work)
        general.set_typical(module, sizes)  # The largest tier gains most from the layouts of the weights.
        self.configure(module)
        tiers: list[tuple[ir.Module, Size]] = []
        for lesser in reversed(smaller):
            if is_apart := unfused is not None and lesser is smaller[0]:  # A decoder's single tokens fuse otherwise.
                general.set_typical(tier := unfused, lesser)
                run_passes(tier, between("stage-inputs", "configure"), progress)
                self.configure(tier)
            if is_apart or general.reconfigure(tier := general.clone(module), lesser):
                tiers.insert(0, (module, work - 1 - math.isqrt(at(work, sizes) * at(work, lesser))))
            module, sizes = tier, lesser
        return [(module, 0), *tiers]
