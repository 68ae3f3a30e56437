"""The tuning record of a whole model, which says whether it is faster without some of the `SWITCHES`."""

from texelc.compiler.ir import ops
from texelc.compiler.ir.module import SWITCHES, body_of, is_general, main_of, options_of, records_of
from texelc.compiler.kernels.problems import Problem
from texelc.dialects.bindings import ir


def problem_of(module: ir.Module) -> Problem:
    """Returns what tells a module of fixed sizes, as it is imported, from others."""
    options, body = options_of(module), list(body_of(main_of(module)).operations)
    words = options.precision, options.memory, options.optimize, options.memory_budget, options.quantize
    elements = sum(ops.elements(result) for op in body for result in op.results)
    return Problem(" ".join(["model", *map(str, filter(None, words))]), (len(body), max(1, elements)))


def as_fields(without: tuple[str, ...]) -> dict[str, str | bool]:
    return {"schedule": "model", **{name: name not in without for name in SWITCHES}}


def recorded(module: ir.Module) -> tuple[str, ...]:
    """Returns the switches that a module's records turn off."""
    records = [record for record in records_of(module) if record.config["schedule"] == "model"]
    problem = problem_of(module) if records and not is_general(module) else None
    config = next((each.config for each in records if Problem(each.family, each.sizes) == problem), {})
    return tuple(name for name in SWITCHES if not config.get(name, True))
