"""Finds how hard the early passes must save memory for a module to meet its `memory_budget`.

They can join layers that are faster apart, and cut epilogues and reductions so that those run in stripes. That costs
time, and only the later plan shows whether it is needed. So copies of the module try each degree, the mildest first.
"""

from collections.abc import Callable

from texelc.compiler.cascade.search import CascadeSearch
from texelc.compiler.ir.dataflow import Dataflow, mark_constants
from texelc.compiler.ir.diagnostics import without_remarks
from texelc.compiler.ir.module import AFFORDABLE, budget_of, options_of, root_of, target_of
from texelc.dialects.attributes import put
from texelc.dialects.bindings import ir

SHARE_OF_BUDGET = 4
"""A plan with stripes can usually afford a tensor of which so many fit in its budget."""


EarlyPasses = Callable[[ir.Module], object]
"""It takes a leaf on tensors through the passes before `cascade`."""


def _fits(leaf: ir.Module, early_passes: EarlyPasses, budget: int, affordable: int, with_stripes: bool) -> bool:
    around = ir.Module.create()
    for name in (shared := root_of(leaf).operation.attributes):
        around.operation.attributes[name] = shared[name]
    put(trial := leaf.operation.clone(ir.InsertionPoint(around.body)), AFFORDABLE, affordable)
    with without_remarks():
        early_passes(trial)
    mark_constants(flow := Dataflow(trial))
    search = CascadeSearch(trial, flow)
    if not with_stripes:
        return search.fits_plainly(budget)
    return (plan := search.fastest(budget)) is not None and plan.size <= budget


def gauge(leaf: ir.Module, early_passes: EarlyPasses) -> None:
    """Notes the size above which a leaf's tensors are to be saved, unless it has one."""
    budget, largest = budget_of(leaf), target_of(leaf).max_allocation
    if budget is not None and options_of(leaf).optimize != "size" and AFFORDABLE not in leaf.operation.attributes:
        degrees = (largest, False), (min(largest, budget // SHARE_OF_BUDGET), True)
        fitting = (size for size, with_stripes in degrees if _fits(leaf, early_passes, budget, size, with_stripes))
        put(leaf.operation, AFFORDABLE, next(fitting, 0))
