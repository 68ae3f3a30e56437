"""A draft of a general plan has only the tier that its example needs. The text of its module gives the rest later."""

from texelc.compiler.emit.program import emit_program
from texelc.compiler.ir import program
from texelc.compiler.ir.module import functions, generality_of
from texelc.compiler.ir.weights import WeightStore
from texelc.compiler.passes.schedule import make_tiers
from texelc.compiler.pipeline import PIPELINE, between, run_passes
from texelc.dialects.bindings import ir
from texelc.dialects.context import mlir_context
from texelc.runtime.common.progress import Progress
from texelc.runtime.format.plan import Plan

FROM = "make-tiers"
"""A draft and its whole plan share the passes before this one, and so their weights."""
LEAST_SAVED = 40
"""If the other tiers have fewer dispatches, they take less time than a child process does to start."""


def lower(module: ir.Module, progress: Progress | None) -> str:
    """Runs all passes. If they have made a draft, returns the text for `finish`."""
    first = between(stop=FROM)
    run_passes(module, first, progress, later=len(PIPELINE) - len(first))
    text = _narrow(module)
    run_passes(module, between(FROM), progress, earlier=len(first))
    return text


def _narrow(module: ir.Module) -> str:
    """Makes a module that has come to `FROM` a draft, if that pays. If so, returns the text that it had."""
    leaves = [leaf for leaf in program.leaves_of(module) if len(generality_of(leaf).tiers) > 1]
    if sum(len(functions(leaf)) * (len(generality_of(leaf).tiers) - 1) for leaf in leaves) < LEAST_SAVED:
        return ""
    text = module.operation.get_asm(enable_debug_info=True, use_local_scope=True)
    for leaf in leaves:
        make_tiers.keep_one(leaf)
    return text


def finish(text: str) -> Plan:
    with mlir_context():
        run_passes(module := ir.Module.parse(text), between(FROM))
        return emit_program(module, WeightStore()).plan
