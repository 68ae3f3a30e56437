"""Picks a schedule and a config for each dispatch, and packs its weight to suit them.

    func.func @dispatch(...)    ->    func.func @dispatch(...) attributes {texelc.config = {schedule = "map", ...}}

A config that is already there stays. Otherwise it comes from the module's tuning records, or from a heuristic.
"""

from typing import Any

from texelc.compiler.ir.dataflow import Dataflow, first_calls, mark_constants
from texelc.compiler.ir.diagnostics import remark
from texelc.compiler.ir.module import generality_of, is_turned_off, options_of, records_of, target_of
from texelc.compiler.kernels.problems import recorded_choice
from texelc.compiler.kernels.selection import configured, default_choice, missed_for, set_choice
from texelc.dialects.attributes import get, put
from texelc.dialects.bindings import ir
from texelc.dialects.layout import Layout
from texelc.dialects.typical import assuming


def run(module: ir.Module) -> None:
    with assuming(generality_of(module).largest):
        _configure(module)


def _configure(module: ir.Module) -> None:
    target, flow, records = target_of(module), Dataflow(module), records_of(module)
    mark_constants(flow)
    has_room, may_borrow = options_of(module).weight_budget is None, not is_turned_off(module, "neighbours")
    chosen: dict[str, tuple[dict[str, Any], dict[int, Layout], list[str]]] = {}
    for dispatch, call in first_calls(flow).items():
        if (text := dispatch.text) not in chosen:
            if get(dispatch.function, "texelc.config") is None:
                recorded = recorded_choice(records, dispatch, target, may_borrow) if records else None
                set_choice(dispatch, *(recorded or default_choice(dispatch, target, has_room)))
            schedule, config = configured(dispatch, target)
            chosen[text] = get(dispatch.function, "texelc.config"), schedule.packing(config), [*missed_for(schedule)]
        fields, packing, missed = chosen[text]
        for message in missed:
            remark(call, message)
        put(dispatch.function, "texelc.config", fields)
        for number, layout in packing.items():
            flow.retype(call.operands[number], layout)
