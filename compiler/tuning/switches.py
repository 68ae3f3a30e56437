"""The tuning record of a whole model, which says whether it is faster without some of the `SWITCHES`."""

from texelc.compiler.ir import ops, program
from texelc.compiler.ir.module import SWITCHES, is_general, main_of, options_of, records_of
from texelc.compiler.kernels.problems import Problem
from texelc.dialects.bindings import ir
from texelc.runtime.sizes.dim import is_open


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


def recorded(module: ir.Module) -> tuple[str, ...]:
    """Returns the switches that a module's records turn off."""
    records = [record for record in records_of(module) if record.config["schedule"] == "model"]
    problem = problem_of(module) if records else None
    config = next((each.config for each in records if Problem(each.family, each.sizes) == problem), {})
    return tuple(name for name in SWITCHES if not config.get(name, True))
