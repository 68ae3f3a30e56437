"""Picks a schedule and a config for each dispatch, and packs its weight to suit them.

    func.func @dispatch(...)    ->    func.func @dispatch(...) attributes {texelc.config = {schedule = "map", ...}}

A config that is already there stays. Otherwise it comes from the tuning records, or from the schedule's heuristic.
"""

from typing import Any

from texelc.compiler.dispatch import Dataflow, Dispatch
from texelc.compiler.kernels.schedules import configured, default_choice, set_choice
from texelc.compiler.module import target_of
from texelc.compiler.tuning.records import records_of
from texelc.dialects import mem
from texelc.dialects.attributes import get, put
from texelc.dialects.bindings import ir
from texelc.dialects.layout import Layout


def _first_calls(flow: Dataflow) -> dict[Dispatch, ir.OpView]:
    """Of the dispatches that need a schedule. A custom op brings its own kernel."""
    return {flow.dispatch(call): call for call in reversed(flow.calls) if flow.dispatch(call).kind != "custom"}


def mark_constants(flow: Dataflow) -> None:
    """Tells the schedules which arguments they may pack as they like."""
    for dispatch, call in _first_calls(flow).items():
        constants = [
            number for number in dispatch.reads.values() if isinstance(call.operands[number].owner, mem.PackOp)
        ]
        put(dispatch.function, "texelc.constants", constants)


def run(module: ir.Module) -> None:
    target, flow, records = target_of(module), Dataflow(module), records_of(module)
    mark_constants(flow)
    chosen: dict[str, tuple[dict[str, Any], dict[int, Layout]]] = {}
    for dispatch, call in _first_calls(flow).items():
        if (text := dispatch.text) not in chosen:
            if get(dispatch.function, "texelc.config") is None:
                set_choice(dispatch, *(records.choice(dispatch, target) or default_choice(dispatch, target)))
            schedule, config = configured(dispatch, target)
            chosen[text] = get(dispatch.function, "texelc.config"), schedule.packing(config)
        fields, packing = chosen[text]
        put(dispatch.function, "texelc.config", fields)
        for number, layout in packing.items():
            flow.retype(call.operands[number], layout)
