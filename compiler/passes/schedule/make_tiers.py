"""Copies a configured leaf for each of its lesser tiers, with configs that suit that tier's sizes.

    call @part0(%x)    ->    scf.if (n > 180) { call @part0(%x) } else { call @part0_tier1(%x) }

The copies read each weight as the largest tier has packed it, which gains most from that. A tier whose configs are
those of the one above it is not made.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

from texelc.compiler.ir import program
from texelc.compiler.ir.dataflow import Dataflow, first_calls
from texelc.compiler.ir.dispatch import Dispatch
from texelc.compiler.ir.module import GENERALITY, functions, generality_of, is_turned_off, records_of, target_of
from texelc.compiler.kernels.problems import recorded_choice
from texelc.compiler.kernels.selection import CONFIG, as_fields, configured, default_choice
from texelc.dialects.attributes import get, put
from texelc.dialects.bindings import ir
from texelc.dialects.typical import assuming
from texelc.runtime.sizes.dim import at

Sizes = Mapping[str, int]

_PACKING_FIELDS = "vector", "columns", "first_columns", "last_columns"


def _keeping_packing(dispatch: Dispatch, leaf: ir.Module, packing: object) -> Iterator[dict[str, Any]]:
    """Yields the configs for the typical sizes that read the weight as it lies."""
    target, records, present = target_of(leaf), records_of(leaf), get(dispatch.function, CONFIG)
    recorded = records and recorded_choice(records, dispatch, target, not is_turned_off(leaf, "neighbours"))
    schedule, config = recorded or default_choice(dispatch, target)
    kept = {name: present[name] for name in _PACKING_FIELDS if name in present and hasattr(config, name)}
    for candidate in config, replace(config, **kept):
        if schedule.is_valid(candidate) and schedule.packing(candidate) == packing:
            yield as_fields(schedule, candidate)


def _changes(leaf: ir.Module, sizes: Sizes) -> dict[str, dict[str, Any]]:
    """Returns each config that is another for these sizes, by the name of its dispatch."""
    chosen: dict[str, dict[str, Any]] = {}
    changes = {}
    for dispatch in (each for each in first_calls(Dataflow(leaf)) if each.symbols):
        present = get(dispatch.function, CONFIG)
        if (text := dispatch.text) not in chosen:
            with assuming(generality_of(leaf).typical):
                schedule, config = configured(dispatch, target_of(leaf))
                packing = schedule.packing(config)
            with assuming(sizes):
                candidates = _keeping_packing(dispatch, leaf, packing) if schedule.gains_by_tier() else iter(())
                chosen[text] = next(candidates, present)
        if chosen[text] != present:
            changes[get(dispatch.function, "sym_name")] = chosen[text]
    return changes


def _configure(leaf: ir.Module, changes: Mapping[str, dict[str, Any]]) -> None:
    dispatches = functions(leaf)
    for name, config in changes.items():
        put(dispatches[name], CONFIG, config)


def keep_one(leaf: ir.Module) -> None:
    """Has the tier that serves a leaf's typical sizes serve all."""
    if len((generality := generality_of(leaf)).tiers) < 2:
        return
    borders = (generality.border(*pair) for pair in pairwise(generality.tiers))
    sizes = generality.tiers[sum(at(each, generality.typical) > 0 for each in borders)]
    generality = replace(generality, example=generality.typical, typical=generality.tiers[-1], tiers=())
    if sizes != generality.typical:
        put(leaf.operation, GENERALITY, generality)
        _configure(leaf, _changes(leaf, sizes))
    put(leaf.operation, GENERALITY, replace(generality, typical=sizes))


def run(module: ir.Module) -> None:
    for leaf in program.leaves_of(module):
        if not (generality := generality_of(leaf)).tiers:
            continue
        generality = replace(generality, example=generality.typical)
        put(leaf.operation, GENERALITY, replace(generality, typical=generality.tiers[-1], tiers=()))
        for larger, sizes in pairwise(reversed(generality.tiers)):
            if changes := _changes(leaf, sizes):
                program.add_tier(leaf, lesser := program.copy_of(leaf), generality.border(sizes, larger))
                _configure(leaf := lesser, changes)
            put(leaf.operation, GENERALITY, replace(generality, typical=sizes, tiers=()))
