"""The tuning record of a whole model, which says whether it is faster without some of the `SWITCHES`."""

from collections.abc import Sequence

from texelc.compiler.ir import ops, program
from texelc.compiler.ir.diagnostics import remark
from texelc.compiler.ir.module import (
    SWITCHES,
    WITHOUT,
    StoredRecord,
    is_general,
    main_of,
    options_of,
    target_of,
)
from texelc.compiler.kernels.problems import Problem
from texelc.compiler.tuning.records import Records
from texelc.dialects.attributes import put
from texelc.dialects.bindings import ir
from texelc.runtime.sizes.dim import is_open

LONG_LAUNCHES = 4
"""A kernel that takes as long as so many launches seldom joins a chain."""


def problem_of(module: ir.Module) -> Problem:
    """Returns what tells a module, as it is imported, from others. All ranges of one model are one problem."""
    options, body = options_of(module), list(program.walk(main_of(module)))
    words = options.precision, options.memory, options.optimize, options.memory_budget, options.quantize
    sizes = (ops.elements(result) for op in body for result in op.results)
    elements = sum(size for size in sizes if not is_open(size))
    family = ["model", *map(str, filter(None, words)), *["general"] * is_general(module)]
    return Problem(" ".join(family), (len(body), max(1, elements)))


def as_fields(without: tuple[str, ...]) -> dict[str, str | bool]:
    return {"schedule": "model", **{name: name not in without for name in SWITCHES}}


def _recorded(module: ir.Module, records: Sequence[StoredRecord]) -> tuple[str, ...] | None:
    """Returns the switches that the record of a whole model turns off, if it has one."""
    records = [record for record in records if record.config["schedule"] == "model"]
    problem = problem_of(module) if records else None
    config = next((each.config for each in records if Problem(each.family, each.sizes) == problem), None)
    return None if config is None else tuple(name for name in SWITCHES if not config.get(name, True))


def follow(module: ir.Module, records: Records, without: tuple[str, ...] | None) -> None:
    """Gives a module its records, and turns off the switches in `without`, or else those that its own record does.

    A kernel is tuned in a launch of its own, and its best config there may slow a whole chain. So where launches are
    chained, a model that has not been timed whole takes only the records of long kernels that are exactly its own.
    """
    stored = records.for_target(target := target_of(module))
    without = _recorded(module, stored) if without is None else without
    if without is None and stored and target.has("ptx_chains"):
        stored, without = records.for_target(target, LONG_LAUNCHES * target.launch_us), ("neighbours",)
        remark(main_of(module), "its short kernels take no tuning records, since this model has not been tuned whole")
    put(module.operation, "texelc.records", stored)
    if without:
        put(module.operation, WITHOUT, without)
