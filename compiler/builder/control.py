"""Loops and branches."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from texelc.compiler.builder.index import Bounds, Index, Indexish, as_index, variable
from texelc.compiler.builder.values import Val, as_address, as_val, building, compare, maximum, minimum, once, recall
from texelc.dialects.attributes import to_attribute
from texelc.dialects.bindings import ir
from texelc.dialects.types import value_type
from texelc.runtime.sizes.dim import Size, lower, upper


def _yield(values: Sequence[Val] = ()) -> None:
    ir.Operation.create("scf.yield", operands=[value.value for value in values])


def _like(values: Sequence[ir.Value], models: Sequence[Val]) -> list[Val]:
    return [Val(value, model.dtype, model.lanes) for value, model in zip(values, models, strict=True)]


def fold(
    count: Indexish,
    initial: Sequence[Val],
    body: Callable[[Index, list[Val]], Sequence[Val]],
    unroll: int = 0,
) -> list[Val]:
    """A loop that carries values: `body(i, carried)` returns those of the next turn.

    `unroll` asks the driver's compiler for that factor; 0 leaves it free.
    """
    turns = as_index(count)
    if turns.high <= 0:
        return list(initial)
    if turns.low == turns.high == 1:
        return list(body(Index(), list(initial)))
    types = [value_type(value.dtype, value.lanes) for value in initial]
    operands = [value.value for value in (as_val(0), as_address(turns), as_val(1), *initial)]
    attributes = {"ocl.unroll": to_attribute(unroll)} if unroll else {}
    op = ir.Operation.create("scf.for", types, operands, attributes, regions=1)
    block = op.regions[0].blocks.append(value_type("index"), *types)
    counter, *carried = block.arguments
    with building(block):
        _yield(body(variable(Val(counter, "index"), 0, turns.most - 1), _like(carried, initial)))
    return _like(list(op.results), initial)


def repeat(count: Indexish, body: Callable[[Index], object], unroll: int = 0) -> None:
    """A loop that carries nothing."""

    def turn(counter: Index, carried: list[Val]) -> list[Val]:
        body(counter)
        return carried

    fold(count, [], turn, unroll)


def unproven(bounds: Bounds) -> list[Index]:
    """The bounds that no enclosing branch has tested."""
    distinct = {bound.key: bound for bound in bounds if bound.low < 0}
    return [bound for key, bound in distinct.items() if not recall(("holds", key))]


def holds(bounds: Bounds) -> Val:
    """Whether all of `bounds` hold, in each lane."""

    def test(bound: Index) -> Val:
        if bound.terms and upper(bound.terms[-1][1]) < 0:
            return compare("le", Index(bound.terms) * -1, bound.constant)
        return compare("ge", Index(bound.terms), -bound.constant)

    tests = [once(("test", bound.key), lambda: test(bound)) for bound in bounds]
    return functools.reduce(operator.and_, tests)


@contextmanager
def _then(op: ir.Operation, bounds: Bounds) -> Iterator[None]:
    with building(op.regions[0].blocks.append()):
        for bound in bounds:
            once(("holds", bound.key), lambda: True)
        yield


@contextmanager
def when(bounds: Bounds) -> Iterator[None]:
    """Runs the block only where `bounds` hold. They must be the same in all lanes."""
    bounds = unproven(bounds)
    if not bounds:
        yield
        return
    with _then(ir.Operation.create("scf.if", [], [holds(bounds).value], regions=2), bounds):
        yield
        _yield()


def branch(
    bounds: Bounds,
    like: Sequence[Val],
    then: Callable[[], Sequence[Val]],
    otherwise: Callable[[], Sequence[Val]] | None = None,
) -> list[Val]:
    """`then()` where `bounds` hold, else `otherwise()`. `like` gives the types, and stands in for `otherwise`."""
    bounds = unproven(bounds)
    if not bounds:
        return list(then())
    if any(bound.high < 0 for bound in bounds):
        return list(otherwise() if otherwise else like)
    types = [value_type(value.dtype, value.lanes) for value in like]
    op = ir.Operation.create("scf.if", types, [holds(bounds).value], regions=2)
    with _then(op, bounds):
        _yield(then())
    with building(op.regions[1].blocks.append()):
        _yield(otherwise() if otherwise else like)
    return _like(list(op.results), like)


def branch_on(condition: Val, otherwise: Sequence[Val], then: Callable[[], Sequence[Val]]) -> list[Val]:
    """Returns `then()` where a scalar `condition` is true, and else `otherwise`."""
    types = [value_type(value.dtype, value.lanes) for value in otherwise]
    op = ir.Operation.create("scf.if", types, [condition.value], regions=2)
    with building(op.regions[0].blocks.append()):
        _yield(then())
    with building(op.regions[1].blocks.append()):
        _yield(otherwise)
    return _like(list(op.results), otherwise)


def switch(number: Val, cases: Sequence[Callable[[], object]]) -> None:
    """Runs the case that has this number."""
    attributes = {"cases": ir.DenseI64ArrayAttr.get(list(range(len(cases))))}
    op = ir.Operation.create("scf.index_switch", [], [number.value], attributes, regions=1 + len(cases))
    for region, case in zip(op.regions, [lambda: None, *cases], strict=True):
        with building(region.blocks.append()):
            case()
            _yield()


def lies_in(index: Index, low: Size, high: Size) -> tuple[bool, bool]:
    """Returns whether an index is never below `low`, and whether it is never above `high`."""
    return lower(index.least - low) >= 0, lower(high - index.most) >= 0


def clamp(index: Index, low: Size, high: Size) -> Index:
    """Returns the nearest index from `low` to `high`. It must be the same in all lanes."""
    is_above, is_below = lies_in(index, low, high)
    if is_above and is_below:
        return index
    if lower(index.least - high) >= 0:
        return as_index(high)
    if lower(low - index.most) >= 0:
        return as_index(low)

    def build() -> Index:
        value = as_val(index)
        value = value if is_below else minimum(value, high)
        value = value if is_above and lower(high - low) >= 0 else maximum(value, low)  # An empty range gives `low`.
        keeps_least = is_above and lower(high - index.least) >= 0
        keeps_most = is_below and lower(index.most - low) >= 0
        return variable(value, index.least if keeps_least else low, index.most if keeps_most else high)

    return once(("clamp", index.key, low, high), build)


def narrow(index: Index, low: Size, high: Size) -> Index:
    """Returns the same index, where an enclosing branch has shown it to lie from `low` to `high`."""
    is_above, is_below = lies_in(index, low, high)
    if is_above and is_below:
        return index
    return variable(as_val(index), index.least if is_above else low, index.most if is_below else high)
