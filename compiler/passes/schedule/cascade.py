"""Runs chains of calls stripe by stripe, so that each inner tensor is a ring of the few rows that are still needed.

    %t = mem.alloc : 8 rows            %t = mem.alloc : a ring of 5 rows
    call @a(%x, %t)             ->     call @a(%x, %t, 0, 1);  call @a(%x, %t, 1, 5);  call @b(%t, %y, 0, 4)
    call @b(%t, %y)                    call @a(%x, %t, 5, 8);  call @b(%t, %y, 4, 8)

It acts under `optimize="size"`, under a `memory_budget` that the plain plan exceeds, and where a tensor is larger than
the target's largest allocation. No row is computed twice, and one kernel serves all the stripes of a layer. The
stripes of an open axis cover its greatest size, and a run launches those that it needs.
"""

import functools
import logging
from collections.abc import Callable

from texelc.compiler.cascade.search import CascadeSearch, Plan, added_launches, ring_layout
from texelc.compiler.cascade.stripes import Stripes, in_order
from texelc.compiler.ir.dataflow import Dataflow, first_calls, mark_constants
from texelc.compiler.ir.diagnostics import node_name, remark
from texelc.compiler.ir.dispatch import STRIPE, Stripe
from texelc.compiler.ir.module import (
    body_of,
    budget_of,
    callee_of,
    create_call,
    create_index,
    generality_of,
    options_of,
    require,
    reserved_bytes,
    target_of,
    update_signature,
)
from texelc.compiler.kernels.selection import schedules_for
from texelc.compiler.memory.live_ranges import CASCADE
from texelc.dialects import mem
from texelc.dialects.attributes import put
from texelc.dialects.bindings import ir
from texelc.dialects.types import shape_of, value_type
from texelc.dialects.typical import typical
from texelc.runtime.common.byte_counts import format_size
from texelc.runtime.common.errors import Error, OptionError, UnsupportedError
from texelc.runtime.format.target import Target
from texelc.runtime.sizes.dim import NotGeneral, upper

NOTICEABLE_MS = 5

_log = logging.getLogger("texelc")


def _index(main: ir.OpView, number: int) -> ir.Value:
    with ir.InsertionPoint.at_block_begin(body_of(main)), main.location:
        return create_index(number)


def _prepare(flow: Dataflow, stripes: Stripes) -> None:
    layer = stripes.layer
    function = flow.dispatch(layer.call).function
    for _ in ("first", "end"):
        body_of(function).add_argument(value_type("index"), function.location)
    update_signature(function)
    put(function, STRIPE, Stripe(layer.computed_axis, stripes.height))
    if stripes.ring:
        flow.retype(layer.result, ring_layout(stripes))


def _unroll(flow: Dataflow, cascade: list[Stripes], number: int, index: Callable[[int], ir.Value]) -> None:
    for stripes in cascade:
        _prepare(flow, stripes)
        put(stripes.layer.call, CASCADE, number)
    with ir.InsertionPoint(cascade[-1].layer.call):
        for layer, first, end in in_order(cascade):
            with layer.call.location:
                launch = create_call(callee_of(layer.call), [*layer.call.operands, index(first), index(end)])
            for name in layer.call.attributes:
                launch.attributes[name] = layer.call.attributes[name]
    for stripes in cascade:
        stripes.layer.call.erase()


def _explain(flow: Dataflow, search: CascadeSearch, goal: int) -> None:
    """Remarks on the calls that stand between the plan and `goal`."""
    for call, plain, layer in zip(flow.calls, search.plain_runs, search.layers, strict=True):
        if plain.size >= goal and layer is None:
            remark(
                call,
                "it joins no cascade: only convolutions, pools, products, reductions and pointwise ops run in stripes",
            )
        elif plain.size >= goal and layer and not all(reader.reach for reader in layer.readers):
            remark(call, "its result is no ring: a reader needs all of it at once")


def _warn_of_launches(flow: Dataflow, plan: Plan, target: Target) -> None:
    added = added_launches(plan)
    if (launching := added * target.launch_us / 1e3) <= NOTICEABLE_MS:
        return
    schedules = (schedules_for(dispatch, target)[-1] for dispatch in first_calls(flow))
    if launching > (arithmetic := sum(typical(each.flops) for each in schedules) / target.gflops / 1e6):
        _log.warning(
            "to save memory the plan takes %d more launches, about %.0f ms on %s, where its arithmetic takes about "
            "%.1f: a larger memory_budget would be much faster",
            *(added, launching, target.name, arithmetic),
        )


def _too_large(search: CascadeSearch, target: Target) -> UnsupportedError:
    rolling = {layer.result for layer in search.layers if layer and all(each.reach for each in layer.readers)}
    memory = min(search.oversized, key=lambda memory: memory in rolling)
    return UnsupportedError(
        f'the result of "{node_name(memory.owner)}" takes {format_size(upper(mem.size_of(memory)))}, the target '
        f"allocates at most {format_size(target.max_allocation)} at once, and no cascade avoids it: use smaller inputs"
    )


def _over_budget(module: ir.Module, plan: Plan, budget: int) -> Error:
    """A plan that need not serve all sizes gives way to an exact one, which may fit."""
    budget, size = budget + reserved_bytes(module), plan.size + reserved_bytes(module)
    return (OptionError if generality_of(module).serves_all else NotGeneral)(
        f"memory_budget of {format_size(budget)} is too small: the smallest plan needs {format_size(size)} "
        f'({size} bytes), peaking at "{node_name(plan.peak)}"'
    )


def run(module: ir.Module) -> None:
    target, options, flow = target_of(module), options_of(module), Dataflow(module)
    search, budget = CascadeSearch(module, flow), budget_of(module)
    if not flow.calls or (options.optimize != "size" and budget is None and not search.oversized):
        return
    mark_constants(flow)  # for the schedules, which say how much they will pad each weight
    plan = search.smallest() if options.optimize == "size" else search.fastest(budget)
    if plan is None:
        raise _too_large(search, target)
    if options.optimize == "size" or (budget is not None and plan.size > budget):
        _explain(flow, search, plan.size)
    if budget is not None and plan.size > budget:
        raise _over_budget(module, plan, budget)
    _warn_of_launches(flow, plan, target)
    index = functools.cache(functools.partial(_index, flow.main))
    for number, cascade in enumerate(plan.cascades):
        for layer in (each.layer for each in cascade):
            require(module, layer.rows - shape_of(layer.result)[layer.axis], "it has more rows than its stripes cover")
        _unroll(flow, cascade, number, index)
