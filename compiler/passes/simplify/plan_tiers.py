"""Chooses the sizes that the tiers of a general plan are to suit: a few rows, more, and many.

    module {typical = {n = 45}}    ->    module @part0 {work = 4096·n, tiers = [{n = 3}, {n = 45}, {n = 720}]}

One product stands for the work of a whole leaf, and the tiers lie at even steps of its logarithm. `make-tiers` makes
them once the kernels are chosen. Only a decoder's single tokens get their tier here, since they also fuse otherwise.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from texelc.compiler.ir import ops, program
from texelc.compiler.ir.module import (
    GENERALITY,
    body_of,
    generality_of,
    is_general,
    main_of,
    state_of,
    target_of,
)
from texelc.dialects import nn
from texelc.dialects.attributes import put
from texelc.dialects.bindings import ir
from texelc.dialects.types import shape_of
from texelc.dialects.typical import assuming, typical
from texelc.runtime.sizes.dim import Size, at, is_open, lower, symbols_in, upper

Sizes = Mapping[str, int]

_LADDERS = {"desktop": (4, 5)}
_LADDER = 16, 3
"""This is the least factor from one tier's work to the next, and the most tiers. A desktop GPU's configs vary most."""


def _work_of(leaf: ir.Module) -> Size:
    """Returns the operations of the heaviest op of an open size. Products with weights go first."""

    def measure(op: ir.OpView) -> tuple[int, Size]:
        traits, elements = ops.traits_of(op), ops.elements(op.result)
        if traits.is_product and traits.terms:
            return 1 + (not is_open(*shape_of(op.operands[1]))), elements * traits.terms(op)
        if isinstance(op, nn.AttentionOp):
            return 1, elements * shape_of(op.key)[-2]
        read = map(ops.elements, ops.tensor_inputs(op)) if ops.is_anchor(op) else ()
        return ops.is_anchor(op), max([elements, *read], key=typical)

    own = (op for op in body_of(main_of(leaf)).operations if len(op.results) == 1 and not ops.traits_of(op).is_custom)
    measures = [each for each in map(measure, own) if is_open(each[1])]
    return max(measures, key=lambda each: (each[0], typical(each[1])), default=(0, 1))[1]


def _sizes_for(work: Size, wanted: float, others: Sizes) -> Sizes:
    """Grows the symbols of `work` until it is as wanted, always the one that is furthest from its bound."""
    symbols = symbols_in([work])
    sizes = {**others, **{each.name: max(1, each.low) for each in symbols}}
    while at(work, sizes) < wanted and (room := [each for each in symbols if sizes[each.name] < each.high]):
        least = min(room, key=lambda each: sizes[each.name] / each.high)
        sizes[least.name] = min(least.high, math.ceil(sizes[least.name] * 1.1))
    return sizes


def _ladder(leaf: ir.Module, work: Size) -> list[Sizes]:
    """Returns the sizes that each tier is to suit, the least first."""
    generality = generality_of(leaf)
    if not is_open(work):
        return [generality.typical]
    step, count = _LADDERS.get(target_of(leaf).kind, _LADDER)
    least, most, usual = max(1, lower(work)), upper(work), typical(work)
    if generality.serves_all:
        step, usual = max(step, (most / least) ** (1 / count)), math.isqrt(least * most)
    # The least sizes are often one row, which has its own kernels. So the ladder may leave them to a tier apart.
    levels = [usual * step ** (rung - count // 2) for rung in range(count)]
    levels = [level for level in levels if least * math.sqrt(step) < level <= most] or [usual]
    if levels[0] > least and (levels[0] < least * step**2 or state_of(main_of(leaf))):
        levels.insert(0, least)
    own = {each.name: each.middle for each in symbols_in([work])} | dict(generality.typical)
    return [own if level == typical(work) else _sizes_for(work, level, own) for level in levels]


def run(module: ir.Module) -> None:
    for leaf in filter(is_general, program.leaves_of(module)):
        with assuming(generality_of(leaf).typical):
            ladder = _ladder(leaf, work := _work_of(leaf))
        leaf = program.nest(module) if len(ladder) > 1 and leaf is module else leaf
        generality = replace(generality_of(leaf), work=work, tiers=tuple(ladder))
        if len(ladder) > 1 and state_of(main_of(leaf)):
            put(
                (lesser := program.copy_of(leaf)).operation,
                GENERALITY,
                replace(generality, typical=ladder[0], tiers=()),
            )
            program.add_tier(leaf, lesser, generality.border(*ladder[:2]))
            generality = replace(generality, tiers=tuple(ladder[1:]))
        put(leaf.operation, GENERALITY, generality)
