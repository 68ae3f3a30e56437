"""Compiles one ONNX model for one target, at whatever shapes it is asked for."""

import copy
import difflib
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, Self

import numpy as np

from texelc.compiler import drafts
from texelc.compiler.emit import chains, early
from texelc.compiler.emit.program import emit_program
from texelc.compiler.importer.assumptions import Settling, symbols_of
from texelc.compiler.importer.coverage import check_supported
from texelc.compiler.importer.custom import CustomOps
from texelc.compiler.importer.graph import import_model
from texelc.compiler.importer.lowering import flow
from texelc.compiler.importer.lowering.flow import FlowBuilder
from texelc.compiler.importer.reading.source import Source
from texelc.compiler.ir import program
from texelc.compiler.ir.module import (
    GENERALITY,
    WITHOUT,
    Generality,
    describe_compilation,
    is_general,
)
from texelc.compiler.ir.weights import WeightStore, fingerprint_all
from texelc.compiler.pipeline import PIPELINE, between, run_passes
from texelc.compiler.settings.options import Options
from texelc.compiler.tuning import switches
from texelc.compiler.tuning.records import Records
from texelc.compiler.tuning.tasks import Task, collect_tasks
from texelc.dialects.attributes import put
from texelc.dialects.bindings import ir
from texelc.dialects.context import mlir_context
from texelc.runtime.common import errors
from texelc.runtime.common.errors import InputError, ModelError, OptionError, UnsupportedError
from texelc.runtime.common.mapped import trim_heap
from texelc.runtime.common.progress import Progress
from texelc.runtime.custom import CustomOp
from texelc.runtime.format.feeds import quoted, show_shape
from texelc.runtime.format.layouts import Shape
from texelc.runtime.format.pictures import Picture
from texelc.runtime.format.plan import Draft, Kernel, Program
from texelc.runtime.format.request import NeedsValue, Request
from texelc.runtime.format.target import Target
from texelc.runtime.sizes.dim import NotGeneral

Shapes = Mapping[str, Shape]
Builder = Callable[[int], AbstractContextManager[Callable[[Kernel], object] | None]]
"""It is told the nodes of a model. While that is compiled, it may give a function that takes kernels to build early."""

MAX_PIECES = 8
"""A range is cut into at most so many plans, where a branch or a limit in the graph depends on the size."""
MANY_WEIGHTS = 1 << 23
"""Once a model with more elements of weights has been read, the heap gives back its free pages."""
_CONFIGURE = between("configure")[:1]

_log = logging.getLogger("texelc")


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
        if source.weight_elements > MANY_WEIGHTS:
            trim_heap()  # The parsed file was as large as its weights.
        self.options = Options(keep_fp32=_known_nodes(keep_fp32, source), **options)
        self._source = source.under(self.options)
        self.target, self._tuning = target, tuning
        self.without: tuple[str, ...] | None = None
        """These switches are off, whatever the tuning records say."""
        self._custom = CustomOps(custom_ops, target)
        check_supported(self._source, self._custom.lowerings)
        self.signature, self.data_files = self._source.signature, self._source.data_files
        self.builder: Builder = lambda nodes: nullcontext()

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
        return self._import(Settling(request))

    def _import(self, settling: Settling) -> tuple[ir.Module, WeightStore]:
        for file in self._source.mapped_files:
            file.check()
        fingerprint_all(self._source.graph.constants.values())

        def attempt(request: Request) -> tuple[ir.Module, WeightStore, FlowBuilder]:
            store = WeightStore()
            self._custom.functions.clear()
            return import_model(self._source, request, store, self._custom.lowerings), store, flow.current()

        module, store, builder = settling.run(attempt)
        request, has_flow = settling.request, program.has_host_ops(module)
        generality = Generality(
            dict(builder.example if has_flow else request.example), request.guards, settling.is_asked_for
        )
        is_open = symbols_of(request) or self.options.batches or (has_flow and builder.sources)
        self._describe(module, generality if is_open else None)
        return module, store

    def _describe(self, module: ir.Module, generality: Generality | None) -> None:
        describe_compilation(module, self.target, self.options)
        if generality is not None:
            put(module.operation, GENERALITY, generality)
        if self._tuning is not None:
            switches.follow(module, Records.read(self._tuning), self.without)
        elif self.without:
            put(module.operation, WITHOUT, self.without)
        module.operation.verify()

    def imported_with(self, shapes: Shapes, inputs: Mapping[str, np.ndarray]) -> tuple[ir.Module, Request]:
        """Returns the module for some shapes, and its request with the `inputs` that decide a shape or a branch."""
        values: dict[str, np.ndarray] = {}
        while True:
            try:
                return self._import(Settling(request := Request(shapes, values)))[0], request
            except NeedsValue as needed:
                if missing := [name for name in needed.names if name not in inputs]:
                    raise InputError(
                        f"give the value of {quoted(missing)}, which decides a shape or a branch"
                    ) from None
                values |= {name: inputs[name] for name in needed.names}

    def tasks(self, shapes: Sequence[Mapping[str, Shape]], inputs: Mapping[str, np.ndarray]) -> list[Task]:
        """Returns the distinct problems of the model at some sets of shapes, for the tuner."""
        with mlir_context():
            modules = [self.imported_with(each, inputs)[0] for each in shapes]
            for module in modules:
                run_passes(module, between(stop="configure"))
                self.configure(module)
            return collect_tasks(leaf for module in modules for leaf in program.leaves_of(module))

    def configure(self, module: ir.Module) -> None:
        """Gives each dispatch its config."""
        run_passes(module, _CONFIGURE)

    def lower(self, module: ir.Module, progress: Progress | None) -> None:
        run_passes(module, PIPELINE, progress)

    def emit(self, module: ir.Module, store: WeightStore) -> Program:
        return replace(emit_program(module, store), functions=dict(self._custom.functions))

    def specialise(self, request: Request, progress: Progress | None = None, may_draft: bool = False) -> Program:
        """Returns the plan for exact shapes, or the general one that serves the request's example."""
        try:
            return self._compile(settling := Settling(request), progress, may_draft)
        except (ModelError, UnsupportedError) as error:
            # The model may be invalid only for the formulas, or the guesses, that stand for its sizes.
            if request.example:
                raise NotGeneral(str(error)) from error
            if not settling.has_computed_sizes or not isinstance(error, NotGeneral | ModelError):
                raise
            _log.info("remark: each plan serves only one value of the numbers that the model computes: %s", error)
        return self.specialise(replace(request, computed={}, pins_computed=True), progress, may_draft)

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

    def _compile(self, settling: Settling, progress: Progress | None, may_draft: bool = False) -> Program:
        if progress:
            progress("compiling", 0, len(PIPELINE))
        with self.builder(len(self._source.nodes)) as build, mlir_context():
            module, store = self._import(settling)
            # A decoder's first result is followed at once by many short steps, which gain most by chains.
            text, rest = drafts.begin(module, progress, bool(self.signature.state)) if may_draft else ("", PIPELINE)
            # The driver never builds the members of a chain alone, nor a tier that no run needs.
            is_chained = self.target.has("ptx_chains") and any(step.name == drafts.CHAINING for step in rest)
            are_all_needed = not is_chained and (may_draft or not is_general(module))
            with early.handing_over(build) if build and are_all_needed else nullcontext():
                if may_draft:
                    run_passes(module, rest, progress, earlier=len(PIPELINE) - len(rest))
                else:
                    self.lower(module, progress)
                made = self.emit(module, store)
        return replace(made, draft=Draft(text), weights={**made.weights, **chains.WEIGHTS}) if text else made
