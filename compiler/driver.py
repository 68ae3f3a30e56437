"""Compiles one ONNX model for one target, at whatever shapes it is asked for."""

import difflib
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from texelc.compiler.emit.program import emit_program
from texelc.compiler.importer.coverage import check_supported
from texelc.compiler.importer.custom import CustomOps
from texelc.compiler.importer.graph import import_model
from texelc.compiler.importer.reading.source import Source
from texelc.compiler.ir.module import describe_compilation
from texelc.compiler.ir.options import Options
from texelc.compiler.ir.weights import WeightStore
from texelc.compiler.pipeline import PIPELINE, Pass, between
from texelc.compiler.tuning.records import Records
from texelc.compiler.tuning.tasks import Task, collect_tasks
from texelc.dialects.attributes import put
from texelc.dialects.bindings import ir
from texelc.dialects.context import mlir_context
from texelc.runtime.common.errors import InputError, OptionError
from texelc.runtime.common.progress import Progress
from texelc.runtime.custom import CustomOp
from texelc.runtime.format.feeds import quoted
from texelc.runtime.format.layouts import Shape
from texelc.runtime.format.plan import NeedsValue, Program, Request
from texelc.runtime.format.target import Target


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
        **options: Any,
    ) -> None:
        self._source = Source(source, outputs)
        self.options = Options(keep_fp32=_known_nodes(keep_fp32, self._source), **options)
        self.target, self._tuning = target, tuning
        self._custom = CustomOps(custom_ops, target)
        check_supported(self._source, self._custom.lowerings)
        self.signature = self._source.signature

    def import_model(self, request: Request) -> tuple[ir.Module, WeightStore]:
        """The module before any pass, and its weights. Call it inside `mlir_context`."""
        store = WeightStore()
        self._custom.functions.clear()
        module = import_model(self._source, request, store, self._custom.lowerings)
        describe_compilation(module, self.target, self.options)
        if self._tuning is not None:
            put(module.operation, "texelc.records", Records.read(self._tuning).for_target(self.target))
        module.operation.verify()
        return module, store

    def _configured(self, shapes: Mapping[str, Shape], inputs: Mapping[str, np.ndarray]) -> ir.Module:
        """Returns the module once each dispatch has its config."""
        values: dict[str, np.ndarray] = {}
        while True:
            try:
                module, _ = self.import_model(Request(shapes, values))
                break
            except NeedsValue as needed:
                if missing := [name for name in needed.names if name not in inputs]:
                    raise InputError(
                        f"give the value of {quoted(missing)}, which decides a shape or a branch"
                    ) from None
                values |= {name: inputs[name] for name in needed.names}
        run_passes(module, [*between(stop="configure"), between("configure")[0]])
        return module

    def tasks(self, shapes: Sequence[Mapping[str, Shape]], inputs: Mapping[str, np.ndarray]) -> list[Task]:
        """Returns the distinct problems of the model at some sets of shapes, for the tuner."""
        with mlir_context():
            return collect_tasks(self._configured(each, inputs) for each in shapes)

    def lower(self, module: ir.Module, progress: Progress | None) -> None:
        run_passes(module, PIPELINE, progress)

    def specialise(self, request: Request, progress: Progress | None = None) -> Program:
        with mlir_context():
            module, store = self.import_model(request)
            self.lower(module, progress)
            return replace(emit_program(module, store), functions=dict(self._custom.functions))
