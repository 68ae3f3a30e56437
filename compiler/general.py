"""Makes the tiers of a general plan: the same module with configs for a few rows, for more, and for many.

One product stands for the work of the whole model. The tiers lie at even steps of its logarithm.
"""

import io
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from texelc.compiler.ir.dataflow import Dataflow, first_calls
from texelc.compiler.ir.dispatch import Dispatch
from texelc.compiler.ir.module import GENERALITY, generality_of, main_of, records_of, state_of, target_of
from texelc.compiler.kernels.problems import recorded_choice
from texelc.compiler.kernels.selection import CONFIG, as_fields, configured, default_choice, schedules_for
from texelc.dialects.attributes import get, put
from texelc.dialects.bindings import ir
from texelc.runtime.sizes.dim import Size, at, is_open, lower, symbols_in, upper
from texelc.runtime.sizes.typical import assuming, typical

Sizes = Mapping[str, int]

_LADDERS = {"desktop": (4, 5)}
_LADDER = 16, 3
"""This is the least factor from one tier's work to the next, and the most tiers. A desktop GPU's configs vary most."""
_PACKING_FIELDS = "vector", "columns"


def work_of(module: ir.Module) -> Size:
    """Returns the operations of the heaviest dispatch of an open size. A product with a weight goes first."""

    def measure(dispatch: Dispatch) -> tuple[bool, Size]:
        has_weight = dispatch.traits.is_product and not is_open(*_schedule(dispatch).sizes[2:])
        return has_weight, math.prod(_schedule(dispatch).sizes)

    def _schedule(dispatch: Dispatch) -> Any:
        return schedules_for(dispatch, target_of(module))[0]

    ours = (dispatch for dispatch in Dataflow(module).dispatches.values() if not dispatch.traits.is_custom)
    measures = [each for each in map(measure, ours) if is_open(each[1])]
    with assuming(generality_of(module).typical):
        return max(measures, key=lambda each: (each[0], typical(each[1])), default=(False, 1))[1]


def _sizes_for(work: Size, wanted: float, others: Sizes) -> Sizes:
    """Grows the symbols of `work` until it is as wanted, always the one that is furthest from its bound."""
    symbols = symbols_in([work])
    sizes = {**others, **{each.name: max(1, each.low) for each in symbols}}
    while at(work, sizes) < wanted and (room := [each for each in symbols if sizes[each.name] < each.high]):
        least = min(room, key=lambda each: sizes[each.name] / each.high)
        sizes[least.name] = min(least.high, math.ceil(sizes[least.name] * 1.1))
    return sizes


def typical_sizes(module: ir.Module, work: Size) -> list[Sizes]:
    """Returns the sizes that each tier is to suit, the least first."""
    generality = generality_of(module)
    if not is_open(work):
        return [generality.typical]
    step, count = _LADDERS.get(target_of(module).kind, _LADDER)
    least, most, usual = max(1, lower(work)), upper(work), at(work, generality.typical)
    if generality.serves_all:
        step, usual = max(step, (most / least) ** (1 / count)), math.isqrt(least * most)
    # The least sizes are often one row, which has its own kernels. So the ladder may leave them to a tier apart.
    levels = [usual * step ** (rung - count // 2) for rung in range(count)]
    levels = [level for level in levels if least * math.sqrt(step) < level <= most] or [usual]
    if levels[0] > least and (levels[0] < least * step**2 or state_of(main_of(module))):
        levels.insert(0, least)
    return [
        generality.typical if level == at(work, generality.typical) else _sizes_for(work, level, generality.typical)
        for level in levels
    ]


def set_typical(module: ir.Module, sizes: Sizes) -> None:
    put(module.operation, GENERALITY, replace(generality_of(module), typical=dict(sizes)))


def clone(module: ir.Module) -> ir.Module:
    stream = io.BytesIO()
    module.operation.write_bytecode(stream)
    return ir.Module.parse(stream.getvalue())


def _keeping_packing(dispatch: Dispatch, module: ir.Module, packing: object) -> Iterator[dict[str, Any]]:
    """Yields the configs for the typical sizes that read the weight as it lies, so that the tiers share it."""
    target, records, present = target_of(module), records_of(module), get(dispatch.function, CONFIG)
    schedule, config = (records and recorded_choice(records, dispatch, target)) or default_choice(dispatch, target)
    kept = {name: present[name] for name in _PACKING_FIELDS if name in present and hasattr(config, name)}
    for candidate in config, replace(config, **kept):
        if schedule.is_valid(candidate) and schedule.packing(candidate) == packing:
            yield as_fields(schedule, candidate)


def reconfigure(module: ir.Module, sizes: Sizes) -> bool:
    """Chooses the configs of a configured module again, for other sizes. Returns whether any has changed."""
    chosen: dict[str, dict[str, Any]] = {}
    has_changed = False
    for dispatch in first_calls(Dataflow(module)):
        if dispatch.traits.is_custom or not dispatch.symbols:
            continue
        present = get(dispatch.function, CONFIG)
        if (text := dispatch.text) not in chosen:
            with assuming(generality_of(module).typical):
                schedule, config = configured(dispatch, target_of(module))
                packing = schedule.packing(config)
            with assuming(sizes):
                candidates = _keeping_packing(dispatch, module, packing) if schedule.gains_by_tier() else iter(())
                chosen[text] = next(candidates, present)
        has_changed |= chosen[text] != present
        put(dispatch.function, CONFIG, chosen[text])
    set_typical(module, sizes)
    return has_changed
