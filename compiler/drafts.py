"""A draft is a plan that is ready sooner. The text of its module gives the whole plan later.

It has only the tier that its example needs, and its launches are not chained: a driver builds single kernels on many
cores, but each family of them on one.
"""

from collections.abc import Sequence

from texelc.compiler.chains import eligibility
from texelc.compiler.emit.program import emit_program
from texelc.compiler.ir import program
from texelc.compiler.ir.module import functions, generality_of, target_of
from texelc.compiler.ir.weights import WeightStore
from texelc.compiler.passes.schedule import make_tiers
from texelc.compiler.pipeline import PIPELINE, Pass, between, run_passes
from texelc.dialects.bindings import ir
from texelc.dialects.context import mlir_context
from texelc.runtime.common.progress import Progress
from texelc.runtime.format.plan import Plan

FROM = "make-tiers"
"""A draft and its whole plan share the passes before this one, and so their weights."""
CHAINING = "chain-launches"
LEAST_SAVED = 40
"""If the other tiers and the chains have fewer dispatches, they take less time than a child process does to start."""


def begin(module: ir.Module, progress: Progress | None, keeps_chains: bool) -> tuple[str, Sequence[Pass]]:
    """Runs the first passes. Returns the text for `finish`, if the module is now a draft, and the other passes."""
    first = between(stop=FROM)
    run_passes(module, first, progress, later=len(PIPELINE) - len(first))
    leaves = program.leaves_of(module)
    drops_chains = not keeps_chains and target_of(module).has("ptx_chains")
    text, rest = "", between(FROM)
    if sum(_spared(leaf, drops_chains) for leaf in leaves) >= LEAST_SAVED:
        text = module.operation.get_asm(enable_debug_info=True, use_local_scope=True)
        rest = [step for step in rest if not (drops_chains and step.name == CHAINING)]
        for leaf in leaves:
            make_tiers.keep_one(leaf)
    return text, rest


def _spared(leaf: ir.Module, drops_chains: bool) -> int:
    """Returns how many copies of its dispatches a draft of a leaf does without."""
    other_tiers = max(0, len(generality_of(leaf).tiers) - 1)
    return len(functions(leaf)) * (other_tiers + (drops_chains and eligibility.plan_obstacle(leaf) is None))


def finish(text: str) -> Plan:
    with mlir_context():
        run_passes(module := ir.Module.parse(text), between(FROM))
        return emit_program(module, WeightStore()).plan
