"""The passes, in order. The module is the only state between them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import ModuleType

from texelc.compiler import shortage
from texelc.compiler.ir.forms import DISPATCHES, LAUNCHES, MEMORY, PLACED, TENSORS, Form, check_form
from texelc.compiler.ir.module import body_of, generality_of, is_general, main_of
from texelc.compiler.ir.program import leaves_of
from texelc.compiler.ir.rewriting import erase_unused
from texelc.compiler.passes.fuse import fuse, pack_operands, store_operands
from texelc.compiler.passes.kernels import build_kernels, chain_launches
from texelc.compiler.passes.lifetimes import audit_memory, plan_arenas, pool_textures, reuse_in_place
from texelc.compiler.passes.regions import form_regions, fuse_layers, inline_regions
from texelc.compiler.passes.schedule import (
    cascade,
    configure,
    elide_concats,
    make_tiers,
    order_branches,
    share_weights,
    stream_weights,
)
from texelc.compiler.passes.simplify import (
    fold_movement,
    interleave_gates,
    merge_matmuls,
    plan_scatters,
    plan_tiers,
    recognise_gelu,
    recognise_log_softmax,
    recognise_norm,
    spell_out_colours,
    split_rows,
    split_sums,
    stage_inputs,
    widen_sums,
)
from texelc.compiler.passes.simplify.attention import find_key_spans, narrow_masks, recognise_attention
from texelc.compiler.passes.simplify.convolution import (
    fold_batch_norm,
    fold_pads,
    fold_upsampling,
    order_phases,
    unfold_stems,
)
from texelc.compiler.passes.simplify.decoding import batch_states, link_experts
from texelc.compiler.passes.simplify.quantised import fold_dequantize, multiply_bytes, quantize_weights, spell_out_codes
from texelc.compiler.passes.spaces import (
    assign_layouts,
    assign_precision,
    assign_spaces,
    bufferize,
    cheapen_erf,
    fit_custom_ops,
    fold_norms,
    pack_codes,
    prove_ranges,
    round_exactly,
)
from texelc.compiler.passes.split import assign_slots, split_parts
from texelc.dialects.bindings import PassManager, ir
from texelc.dialects.typical import assuming
from texelc.runtime.common.progress import Progress


@dataclass(frozen=True)
class Pass:
    name: str
    run: Callable[[ir.Module], None]
    summary: str
    takes: Form | None = None
    """The first pass of a phase checks that the module has this form, and the last that it has that of `gives`."""
    gives: Form | None = None
    is_whole: bool = False
    """It runs on the outermost module. Any other pass runs on each leaf."""

    def apply(self, module: ir.Module) -> None:
        for leaf in leaves_of(module):
            if self.takes:
                check_form(
                    leaf, self.takes, f"{self.name} cannot run: does its phase come at this point of the pipeline?"
                )
        for each in [module] if self.is_whole else leaves_of(module):
            with assuming(generality_of(each).typical):
                self.run(each)
        for leaf in leaves_of(module):
            if self.gives:
                check_form(leaf, self.gives, f"{self.name} cannot end its phase")


def _ours(file: ModuleType) -> Pass:
    name = file.__name__.rpartition(".")[2].replace("_", "-")
    return Pass(name, file.run, (file.__doc__ or "").partition("\n")[0])


def _whole(file: ModuleType) -> Pass:
    return replace(_ours(file), is_whole=True)


def _before_cascade(leaf: ir.Module) -> None:
    for step in between("canonicalize", "cascade"):
        if not step.is_whole:
            step.apply(leaf)


def upstream(pipeline: str) -> Pass:
    """One of MLIR's own passes, or several, in its textual syntax."""

    def run(module: ir.Module) -> None:
        if pipeline == "canonicalize" and is_general(module):  # It would strip the extents from some types.
            return erase_unused(body_of(main_of(module)))
        manager = PassManager.parse(f"builtin.module({pipeline})")
        manager.enable_verifier(False)
        manager.run(module.operation)

    return Pass(pipeline, run, "From upstream MLIR.")


def _phase(takes: Form, *steps: Pass | ModuleType, gives: Form) -> tuple[Pass, ...]:
    passes = [step if isinstance(step, Pass) else _ours(step) for step in steps]
    passes[0] = replace(passes[0], takes=takes)
    passes[-1] = replace(passes[-1], gives=gives)
    return tuple(passes)


PHASES: dict[str, tuple[Pass, ...]] = {
    "split": (
        _whole(split_parts),
        _whole(assign_slots),
        Pass(
            "gauge-memory",
            lambda leaf: shortage.gauge(leaf, _before_cascade),
            (shortage.__doc__ or "").partition("\n")[0],
        ),
    ),
    "simplify": _phase(
        TENSORS,
        upstream("canonicalize"),
        upstream("cse"),
        fold_dequantize,
        fold_pads,
        multiply_bytes,
        spell_out_codes,
        fold_batch_norm,
        widen_sums,
        recognise_norm,
        recognise_gelu,
        recognise_log_softmax,
        recognise_attention,
        replace(upstream("cse"), name="share-masks", summary="Runs `cse` again, so that layers share their mask."),
        narrow_masks,
        fold_movement,
        merge_matmuls,
        interleave_gates,
        quantize_weights,
        batch_states,
        link_experts,
        spell_out_colours,
        _whole(plan_tiers),
        find_key_spans,
        plan_scatters,
        split_sums,
        split_rows,
        order_phases,
        fold_upsampling,
        unfold_stems,
        stage_inputs,
        gives=TENSORS,
    ),
    "fuse": _phase(TENSORS, pack_operands, store_operands, fuse, gives=DISPATCHES),
    "regions": _phase(DISPATCHES, form_regions, fuse_layers, inline_regions, gives=DISPATCHES),
    "spaces": _phase(
        DISPATCHES,
        bufferize,
        assign_layouts,
        assign_precision,
        prove_ranges,
        round_exactly,
        cheapen_erf,
        assign_spaces,
        pack_codes,
        fit_custom_ops,
        fold_norms,
        gives=MEMORY,
    ),
    "schedule": _phase(
        MEMORY,
        order_branches,
        cascade,
        elide_concats,
        configure,
        _whole(make_tiers),
        share_weights,
        _whole(stream_weights),
        gives=MEMORY,
    ),
    "lifetimes": _phase(MEMORY, reuse_in_place, pool_textures, plan_arenas, audit_memory, gives=PLACED),
    "kernels": _phase(PLACED, build_kernels, chain_launches, gives=LAUNCHES),
}
PIPELINE = tuple(step for passes in PHASES.values() for step in passes)


def between(start: str | None = None, stop: str | None = None) -> Sequence[Pass]:
    """The passes from the one named `start` up to, but without, the one named `stop`."""
    names = [step.name for step in PIPELINE]
    return PIPELINE[names.index(start) if start else 0 : names.index(stop) if stop else None]


def run_passes(
    module: ir.Module, passes: Sequence[Pass], progress: Progress | None = None, earlier: int = 0, later: int = 0
) -> None:
    """`progress` also counts so many `earlier` and `later` passes. The module is verified after the last of all."""
    total = earlier + len(passes) + later
    for done, step in enumerate(passes, earlier + 1):
        step.apply(module)
        if progress:
            progress("compiling", done, total)
    if not later:
        module.operation.verify()
