"""Finds how hard the early passes must save memory for a module to meet its `memory_budget`.

They can join layers that are faster apart, and cut epilogues and reductions so that those run in stripes. That costs
time, and only the later plan shows whether it is needed. So copies of the module try each degree, the mildest first.
"""

from texelc.compiler.cascade.search import CascadeSearch
from texelc.compiler.general import clone
from texelc.compiler.ir.dataflow import Dataflow, mark_constants
from texelc.compiler.ir.diagnostics import without_remarks
from texelc.compiler.ir.module import AFFORDABLE, options_of, target_of
from texelc.compiler.pipeline import between
from texelc.dialects.attributes import put
from texelc.dialects.bindings import ir

SHARE_OF_BUDGET = 4
"""A plan with stripes can usually afford a tensor of which so many fit in its budget."""


def _fits(module: ir.Module, budget: int, affordable: int, with_stripes: bool) -> bool:
    trial = clone(module)
    put(trial.operation, AFFORDABLE, affordable)
    with without_remarks():
        for step in between(stop="cascade"):
            step.apply(trial)
    mark_constants(flow := Dataflow(trial))
    search = CascadeSearch(flow, target_of(module), options_of(module).weight_budget)
    if not with_stripes:
        return search.fits_plainly(budget)
    return (plan := search.fastest(budget)) is not None and plan.size <= budget


def affordable_bytes(module: ir.Module, budget: int) -> int:
    """Returns the size above which the tensors of an imported module are to be saved."""
    largest = target_of(module).max_allocation
    degrees = (largest, False), (min(largest, budget // SHARE_OF_BUDGET), True)
    return next((size for size, with_stripes in degrees if _fits(module, budget, size, with_stripes)), 0)
