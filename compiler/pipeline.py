"""The passes, in order. The module is the only state between them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType

from texelc.compiler.passes.fuse import fuse
from texelc.compiler.passes.kernels import build_kernels, chain_launches
from texelc.compiler.passes.lifetimes import audit_memory, plan_arenas, pool_textures, reuse_in_place
from texelc.compiler.passes.regions import form_regions, inline_regions
from texelc.compiler.passes.schedule import cascade, configure, elide_concats, order_branches, stream_weights
from texelc.compiler.passes.simplify import (
    fold_batch_norm,
    fold_movement,
    fold_pads,
    inline_depthwise,
    merge_matmuls,
    recognise_attention,
    recognise_gelu,
    recognise_log_softmax,
    recognise_norm,
    split_sums,
)
from texelc.compiler.passes.spaces import assign_layouts, assign_precision, assign_spaces, bufferize, fit_custom_ops
from texelc.dialects.bindings import PassManager, ir


@dataclass(frozen=True)
class Pass:
    name: str
    run: Callable[[ir.Module], None]
    summary: str


def _ours(file: ModuleType) -> Pass:
    name = file.__name__.rpartition(".")[2].replace("_", "-")
    return Pass(name, file.run, (file.__doc__ or "").partition("\n")[0])


def upstream(pipeline: str) -> Pass:
    """One of MLIR's own passes, or several, in its textual syntax."""

    def run(module: ir.Module) -> None:
        manager = PassManager.parse(f"builtin.module({pipeline})")
        manager.enable_verifier(False)
        manager.run(module.operation)

    return Pass(pipeline, run, "From upstream MLIR.")


PHASES: dict[str, tuple[Pass, ...]] = {
    "simplify": (
        upstream("canonicalize"),
        upstream("cse"),
        _ours(fold_pads),
        _ours(fold_batch_norm),
        _ours(recognise_norm),
        _ours(recognise_gelu),
        _ours(recognise_log_softmax),
        _ours(recognise_attention),
        _ours(fold_movement),
        _ours(merge_matmuls),
        _ours(split_sums),
        _ours(inline_depthwise),
    ),
    "fuse": (_ours(fuse),),
    "regions": (_ours(form_regions), _ours(inline_regions)),
    "spaces": (
        _ours(bufferize),
        _ours(assign_layouts),
        _ours(assign_precision),
        _ours(assign_spaces),
        _ours(fit_custom_ops),
    ),
    "schedule": (_ours(order_branches), _ours(cascade), _ours(elide_concats), _ours(configure), _ours(stream_weights)),
    "lifetimes": (_ours(reuse_in_place), _ours(pool_textures), _ours(plan_arenas), _ours(audit_memory)),
    "kernels": (_ours(build_kernels), _ours(chain_launches)),
}
PIPELINE = tuple(step for passes in PHASES.values() for step in passes)


def between(start: str | None = None, stop: str | None = None) -> Sequence[Pass]:
    """The passes from the one named `start` up to, but without, the one named `stop`."""
    names = [step.name for step in PIPELINE]
    return PIPELINE[names.index(start) if start else 0 : names.index(stop) if stop else None]
