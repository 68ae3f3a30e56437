"""Compiles a model with a given config for one of its kernels."""

from texelc.compiler.driver import Compiler
from texelc.compiler.emit.program import emit_program
from texelc.compiler.ir.dataflow import Dataflow
from texelc.compiler.kernels.selection import CONFIG
from texelc.compiler.pipeline import between, run_passes
from texelc.dialects.attributes import put
from texelc.dialects.context import mlir_context
from texelc.runtime.format.request import Request


def with_config(model, shapes, call, config, target, **options):
    """Returns the program in which call number `call` has `config`, unless that is None."""
    with mlir_context():
        module, store = Compiler(model, target, **options).import_model(Request(shapes))
        run_passes(module, between(stop="configure"))
        if config:
            flow = Dataflow(module)
            put(flow.dispatch(flow.calls[call]).function, CONFIG, config)
        run_passes(module, between("configure"))
        return emit_program(module, store)
