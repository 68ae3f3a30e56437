"""General plans: which inputs one serves, and the exact plan that it is at some sizes.

The shapes of the inputs give each symbol its value. Those values choose a tier, and the tier's `stretches` follow.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache

from texelc.runtime.format import layouts, steps
from texelc.runtime.format.layouts import Shape
from texelc.runtime.format.plan import Branch, Call, Loop, Plan, Port, Step
from texelc.runtime.format.schema import Invalid
from texelc.runtime.sizes.dim import Dim, Size, Symbol, at, symbols_in
from texelc.runtime.sizes.formulas import dims_in, evaluator, substituted

_evaluator_of = lru_cache(maxsize=256)(evaluator)

Sizes = Mapping[str, int]
"""The value of each symbol, by its name."""


def symbols_of(plan: Plan) -> list[Symbol]:
    """Returns the symbols that the caller's memory decides, or the caller of an inner plan. An exact plan has none."""
    return symbols_in(dims_in((plan.inputs, plan.symbols, plan.batch)))


def in_tiers(own: Iterable[Step], sizes: Sizes) -> Iterator[Step]:
    """Yields some of the host's steps, with each choice of a tier made as far as these sizes decide it."""
    for step in own:
        if isinstance(step, Branch) and step.chooses_tier and isinstance(known := at(step.condition, sizes), int):
            yield from in_tiers(step.then if known > 0 else step.otherwise, sizes)
        elif isinstance(step, Branch):
            then, otherwise = (tuple(in_tiers(side, sizes)) for side in (step.then, step.otherwise))
            yield replace(step, then=then, otherwise=otherwise)
        else:
            yield replace(step, body=tuple(in_tiers(step.body, sizes))) if isinstance(step, Loop) else step


def calls_at(plan: Plan, sizes: Sizes) -> list[Call]:
    """Returns the calls that a run may make at these sizes."""
    return [step for step in steps.nested(in_tiers(steps.host_steps(plan), sizes)) if isinstance(step, Call)]


def stretched(plan: Plan, sizes: Sizes) -> dict[str, int]:
    """Returns the sizes together with the least value of each stretch."""
    return {**sizes, **{name: max(1, *(at(need, sizes) for need in needs)) for name, needs in plan.stretches.items()}}


def meets_guards(plan: Plan, sizes: Sizes) -> bool:
    """`sizes` must include the plan's stretches."""
    return min(_evaluator_of(plan.guards)(sizes), default=0) >= 0


def guarded(plan: Plan) -> list[Plan]:
    """Returns the plan and those of its tiers whose guards the inputs decide. A run tests those of any other leaf."""
    tiers = [] if steps.is_leaf(plan) or steps.has_flow(plan) else steps.leaves_of(plan)
    return [each for each in (plan, *tiers) if each.guards]


def is_served(plan: Plan, sizes: Sizes) -> bool:
    """Tells whether some sizes meet the guards of a plan, and of the tier that it takes for them."""
    tiers = [] if steps.is_leaf(plan) or steps.has_flow(plan) else [call.plan for call in calls_at(plan, sizes)]
    return all(meets_guards(each, stretched(each, sizes)) for each in (plan, *tiers) if each.guards)


def block_bytes(leaf: Plan) -> Size:
    """Returns what a leaf's temporaries take, in arenas and images."""
    return sum(each.size for each in leaf.arenas if not each.holds_weights) + sum(map(layouts.image_bytes, leaf.images))


def needed_bytes(plan: Plan, sizes: Sizes) -> int:
    """Returns the least that a run's temporaries take. A size that it computes counts at its least."""
    leaves = (call.plan for call in calls_at(plan, sizes))
    needs = (at(block_bytes(leaf), stretched(leaf, {**least_sizes(leaf), **sizes})) for leaf in leaves)
    return max(needs, default=0) + sum(plan.slot_limits)


def port_at(port: Port, sizes: Sizes) -> Port:
    shape = tuple([at(size, sizes) for size in port.shape])
    layout = port.layout and layouts.resolve(substituted(port.layout, sizes), port.name, shape, port.dtype)
    return Port(port.name, port.dtype, shape, layout, port.value, port.in_place, port.unchanged)


def exact_at(plan: Plan, sizes: Sizes) -> Plan:
    """Returns what a general plan does at these sizes, as an exact plan. A size that they lack is at its least."""
    if steps.is_leaf(plan) and not sizes:
        return plan
    inputs, outputs = (tuple(port_at(port, sizes) for port in side) for side in (plan.inputs, plan.outputs))
    bare = replace(plan, inputs=inputs, outputs=outputs, stretches={}, guards=(), symbols=(), batch=None)
    if steps.is_leaf(plan):
        return replace(substituted(replace(bare, checks=()), stretched(plan, sizes)), checks=plan.checks)
    sizes = with_least_sizes(plan, sizes)
    chosen = replace(bare, steps=tuple(in_tiers(plan.steps, sizes)))
    exact = steps.with_leaves(chosen, lambda leaf: exact_at(leaf, sizes))
    return exact if steps.has_flow(plan) else replace(steps.leaves_of(exact)[0], checks=plan.checks)


def least_sizes(plan: Plan) -> Sizes:
    return {each.name: max(1, each.low) for each in symbols_of(plan)}


def with_least_sizes(plan: Plan, sizes: Sizes) -> Sizes:
    """Returns some sizes, and the least of each other one that a plan's leaves take."""
    return {name: size for leaf in steps.leaves_of(plan) for name, size in least_sizes(leaf).items()} | dict(sizes)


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
        self._plan, self._has_guards = plan, bool(guarded(plan))
        self._sources = sources_of(plan)
        self._last_served: Sizes | None = None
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
        if self._has_guards and sizes != self._last_served:  # A network of three open axes may have a hundred guards.
            if not is_served(self._plan, sizes):
                return None
            self._last_served = dict(sizes)
        return sizes
