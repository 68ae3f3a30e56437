"""General plans: which inputs one serves, and the exact plan that it is at some sizes.

The shapes of the inputs give each symbol its value. Those values choose a tier, and the tier's `stretches` follow.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache

from texelc.runtime.format import layouts
from texelc.runtime.format.layouts import Shape
from texelc.runtime.format.plan import Plan, Port
from texelc.runtime.format.schema import Invalid
from texelc.runtime.sizes.dim import Dim, Symbol, at, symbols_in
from texelc.runtime.sizes.formulas import dims_in, evaluator, substituted

_evaluator_of = lru_cache(maxsize=256)(evaluator)

Sizes = Mapping[str, int]
"""The value of each symbol, by its name."""


def symbols_of(plan: Plan) -> list[Symbol]:
    """Returns the symbols that the caller's memory decides, or the flow around a part. An exact plan has none."""
    return symbols_in(dims_in((plan.inputs, plan.symbols, plan.batch)))


def tiers_of(plan: Plan) -> tuple[Plan, ...]:
    return plan, *plan.tiers


def leaves_of(plan: Plan) -> list[Plan]:
    """Returns every tier of every part, with its ports: the plans that have steps."""
    return [with_ports(part, tier) for part in plan.parts or (plan,) for tier in tiers_of(part)]


def tier_at(plan: Plan, sizes: Sizes) -> int:
    """Returns the position in `tiers_of` of the plan that runs at these sizes."""
    return max((number for number, tier in enumerate(plan.tiers, 1) if at(tier.surplus, sizes) >= 0), default=0)


def stretched(tier: Plan, sizes: Sizes) -> dict[str, int]:
    """Returns the sizes together with the least value of each stretch."""
    return {**sizes, **{name: max(1, *(at(need, sizes) for need in needs)) for name, needs in tier.stretches.items()}}


def meets_guards(tier: Plan, sizes: Sizes) -> bool:
    return min(_evaluator_of(tier.guards)(sizes), default=0) >= 0


def port_at(port: Port, sizes: Sizes) -> Port:
    shape = tuple([at(size, sizes) for size in port.shape])
    layout = port.layout and layouts.resolve(substituted(port.layout, sizes), port.name, shape, port.dtype)
    return Port(port.name, port.dtype, shape, layout, port.value, port.in_place, port.unchanged)


def with_ports(plan: Plan, tier: Plan) -> Plan:
    """Returns one tier of a plan as a plan of its own."""
    if not plan.tiers:
        return plan
    return replace(tier, inputs=plan.inputs, outputs=plan.outputs, symbols=plan.symbols, tiers=(), surplus=0)


def exact_at(plan: Plan, sizes: Sizes) -> Plan:
    """Returns what a general plan does at these sizes, as an exact plan. Its parts take any other at its least."""
    if not sizes and not plan.parts:
        return plan
    tier = tiers_of(plan)[tier_at(plan, sizes)]
    inputs, outputs = (tuple(port_at(port, sizes) for port in side) for side in (plan.inputs, plan.outputs))
    if plan.parts:
        parts = tuple(exact_at(part, {**least_sizes(part), **sizes}) for part in plan.parts)
        return replace(plan, inputs=inputs, outputs=outputs, parts=parts, guards=())
    bare = replace(tier, inputs=inputs, outputs=outputs, stretches={}, guards=(), tiers=(), surplus=0, symbols=())
    return replace(substituted(replace(bare, checks=(), batch=None), stretched(tier, sizes)), checks=plan.checks)


def least_sizes(plan: Plan) -> Sizes:
    return {each.name: max(1, each.low) for each in symbols_of(plan)}


def sources_of(
    plan: Plan, is_preferred: Callable[[str, int], bool] = lambda name, axis: True
) -> dict[Symbol, tuple[str, int, int, int]]:
    """Returns for each symbol an input and an axis whose extent is a step times the symbol, plus a start."""
    axes = ((port.name, axis, size) for port in plan.inputs for axis, size in enumerate(port.shape))
    sources: dict[Symbol, tuple[str, int, int, int]] = {}
    for name, axis, size in sorted(axes, key=lambda each: not is_preferred(*each[:2])):
        match size.terms if isinstance(size, Dim) else ():
            case (((Symbol() as each,), step), *rest) if step > 0 and not any(atoms for atoms, _ in rest):
                sources.setdefault(each, (name, axis, step, at(size, {each.name: 0})))
    return sources


class Fit:
    """Matches the shapes of inputs against a general plan."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._sources = sources_of(plan)
        if unknown := set(symbols_of(plan)) - self._sources.keys():
            raise Invalid(f"its plan is invalid: no input gives the size {unknown.pop().name}")
        self._shapes: dict[Shape, list[str]] = {}
        for port in plan.inputs:
            self._shapes.setdefault(port.shape, []).append(port.name)

    @cached_property
    def greatest(self) -> Sizes:
        return {each.name: each.high for each in self._sources}

    def sizes(self, shapes: Mapping[str, Shape]) -> Sizes | None:
        """Returns the value of each symbol, or None if the plan does not serve these shapes."""
        if len(shapes) != len(self._plan.inputs):
            return None
        sizes = {}
        for each, (name, axis, step, start) in self._sources.items():
            if len(shape := shapes.get(name, ())) <= axis:
                return None
            sizes[each.name] = value = (shape[axis] - start) // step
            if not each.low <= value <= each.high:
                return None
        for formulas, names in self._shapes.items():
            expected = tuple([at(size, sizes) for size in formulas])
            if any(shapes.get(name) != expected for name in names):
                return None
        tier = tiers_of(self._plan)[tier_at(self._plan, sizes)]
        if tier.guards and not meets_guards(tier, stretched(tier, sizes)):
            return None
        return sizes
