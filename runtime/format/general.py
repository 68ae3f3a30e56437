"""General plans: which inputs one serves, and the exact plan that it is at some sizes.

The shapes of the inputs give each symbol its value. Those values choose a tier, and the tier's `stretches` follow.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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


def _serving_leaf(plan: Plan) -> Callable[[Sizes], bool]:
    """Does as `meets_guards` does with `stretched` sizes, but compiles the formulas once."""
    if not plan.guards:
        return lambda sizes: True
    guards, needs = evaluator(plan.guards), [(name, evaluator((1, *each))) for name, each in plan.stretches.items()]
    return lambda sizes: min(guards({**sizes, **{name: max(each(sizes)) for name, each in needs}})) >= 0


def _serving_tiers(own: Sequence[Step]) -> Callable[[Sizes], bool]:
    """Without a flow, the host's steps are one call or one choice of a tier."""
    if len(own) != 1 or not isinstance(step := own[0], Call | Branch):
        raise Invalid("its plan is invalid: a tier must be one call, or one choice of further tiers")
    if isinstance(step, Call):
        return _serving_leaf(step.plan)
    condition, sides = evaluator([step.condition]), (_serving_tiers(step.otherwise), _serving_tiers(step.then))
    return lambda sizes: sides[condition(sizes)[0] > 0](sizes)


def serving(plan: Plan) -> Callable[[Sizes], bool]:
    """Returns a quick test of whether some sizes meet the guards of a plan, and of the tier that it takes for them.

    Where there is a flow, a run itself tests the guards of each leaf.
    """
    own = _serving_leaf(plan)
    if steps.is_leaf(plan) or steps.has_flow(plan):
        return own
    tiers = _serving_tiers(steps.host_steps(plan))
    return lambda sizes: own(sizes) and tiers(sizes)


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
        self._plan, self._serves = plan, serving(plan)
        self._sources = sources_of(plan)
        self._last_served: Sizes | None = None
        if unknown := set(symbols_of(plan)) - self._sources.keys():
            raise Invalid(f"its plan is invalid: no input gives the size {unknown.pop().name}")
        alike: dict[Shape, list[str]] = {}
        for port in plan.inputs:
            alike.setdefault(port.shape, []).append(port.name)
        self._shapes = [(evaluator(formulas), names) for formulas, names in alike.items()]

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
        for shape_at, names in self._shapes:
            if [*map(shapes.get, names)].count(shape_at(sizes)) != len(names):
                return None
        if sizes != self._last_served:  # A network of three open axes may have a hundred guards.
            if not self._serves(sizes):
                return None
            self._last_served = dict(sizes)
        return sizes
