"""What an import assumes about sizes that are known only at run time, and how it learns what the graph needs.

Lowerings treat such a size as a number. Where the bounds do not answer a question, an example of the sizes does, and
the plan is restricted to the sizes that give the same answer. Where a node fails because two formulas differ, the
symbols are related so that they are equal. The import repeats until nothing new is learnt.
"""

import itertools
import random
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import TypeVar

from texelc.compiler.importer.lowering.flow import FlowBuilder, Guesses, recording
from texelc.compiler.importer.reading.limits import TooWide
from texelc.runtime.common.errors import ModelError, UnsupportedError
from texelc.runtime.format.request import Request
from texelc.runtime.sizes.dim import (
    Dim,
    NotGeneral,
    Size,
    Symbol,
    at,
    divide,
    is_open,
    judging,
    lower,
    symbol,
    symbols_in,
    upper,
)
from texelc.runtime.sizes.formulas import dims_in, substituted

T = TypeVar("T")

MAX_IMPORTS = 200
MAX_MULTIPLE = 256
"""A graph may need a size to be a multiple of a number up to this."""
_DRAWS = 2000
_LEAST_CAPACITY = 256
GUESSES = 64, 1, 4096
"""An import takes a computed size that no run has seen to be one of these: the first at which the graph is valid."""


def symbols_of(request: Request) -> list[Symbol]:
    return symbols_in(dims_in((request.shapes, request.layouts)))


class _Judge:
    """Answers by example, and notes what each answer assumes."""

    def __init__(self, example: Mapping[str, int], builder: FlowBuilder | None = None) -> None:
        self.example, self._builder = example, builder
        self.ranges: dict[Symbol, tuple[int, int]] = {}
        """The symbols that an answer holds for only a part of the range of."""
        self.guards: dict[Dim, None] = {}
        """What else must be at least 0."""
        self.differences: list[tuple[Dim, Size]] = []
        """The formulas that the present node has found to differ."""
        self.is_exact = False

    def holds(self, fact: Dim) -> bool:
        answer = fact.at(self.example) >= 0
        with judging(None):
            self._assume(fact if answer else -1 - fact)
        return answer

    def _assume(self, fact: Dim) -> None:
        each, *others = fact.symbols
        value = self.example[each.name]

        def fails(low: int, high: int) -> bool:
            return lower(fact.at({each.name: symbol(each.name, low, high)})) < 0

        builder = self._builder if self._builder and self._builder.is_computed(fact) else None
        if builder and not builder.is_local(each):
            builder.require(fact)
        elif not others and not fails(each.low, value):
            above = bisect_left(range(value, each.high + 1), True, key=lambda high: fails(each.low, high))
            self._narrow(each, each.low, value + above - 1)
        elif not others and not fails(value, each.high):
            below = bisect_left(range(each.low, value + 1), True, key=lambda low: not fails(low, each.high))
            self._narrow(each, each.low + below, each.high)
        elif builder:
            builder.require(fact)
        else:
            self.guards[fact] = None

    def extreme(self, lhs: Size, rhs: Size, greatest: bool) -> Size | None:
        if self._builder is None or not self._builder.is_computed(lhs, rhs):
            return None
        with judging(None):
            return self._builder.extreme(lhs, rhs, greatest)

    def _narrow(self, each: Symbol, low: int, high: int) -> None:
        before = self.ranges.get(each, (low, high))
        self.ranges[each] = max(low, before[0]), min(high, before[1])

    def are_equal(self, lhs: Dim, rhs: Size) -> bool:
        if self.is_exact:
            return lhs >= rhs and lhs - rhs < 1
        self.differences.append((lhs, rhs))
        return False


_current: ContextVar[_Judge | None] = ContextVar("import's judge", default=None)


def differences() -> list[tuple[Dim, Size]]:
    """Returns the list of the formulas that the present node has found to differ."""
    return judge.differences if (judge := _current.get()) else []


@contextmanager
def comparing_values() -> Iterator[None]:
    """Inside, `==` compares the values of sizes and not their formulas, as a user's own function expects."""
    judge = _current.get() or _Judge({})
    judge.is_exact = True
    try:
        yield
    finally:
        judge.is_exact = False


@dataclass
class Settling:
    """Settles one request. If that has no example, `rest` receives the parts of its ranges that are cut off."""

    request: Request
    rest: list[Request] = field(default_factory=list)
    has_computed_sizes: bool = False
    """Symbols stand for some numbers that the model computes. Pinning those may succeed where this fails."""

    def __post_init__(self) -> None:
        self.is_asked_for = not self.request.example
        if self.is_asked_for and (found := with_example(self.request)):
            self.request = found

    def run(self, attempt: Callable[[Request], T]) -> T:
        """Returns what `attempt` makes of the settled request, which is then `self.request`."""
        guesses = [Guesses(size) for size in GUESSES]
        for _ in range(MAX_IMPORTS):
            builder = FlowBuilder(self.request, guesses[0])
            token = _current.set(judge := _Judge(builder.example, builder))
            try:
                with judging(judge), recording(builder):
                    result = attempt(self.request)
            except (ModelError, UnsupportedError) as error:
                self.has_computed_sizes = bool(builder.sources)
                if isinstance(error, TooWide) and builder.sources and guesses[0].capacity > _LEAST_CAPACITY:
                    guesses[0].capacity //= 16
                    continue
                if self._narrow(judge, builder) or self._relate(judge, builder):
                    continue
                if not builder.sources or len(guesses) == 1:
                    self._guard(judge)
                    raise
                del guesses[0]
            else:
                self.has_computed_sizes = bool(builder.sources)
                computed = {each: bounds for each, bounds in judge.ranges.items() if each.name in builder.sources}
                for each, bounds in computed.items():
                    builder.narrow(each, *bounds)
                if not self._narrow(judge, builder) and not computed:
                    self._guard(judge)
                    return result
            finally:
                _current.reset(token)
        raise NotGeneral("its sizes are related in too many ways")

    def _substitute(self, sizes: Mapping[str, Size], example: Mapping[str, int], *guards: Size) -> None:
        request = substituted(self.request, sizes)
        kept = tuple(each for each in (*request.guards, *guards) if lower(each) < 0)
        names = {each.name for each in symbols_of(request)}
        self.request = replace(request, guards=kept, example={name: example[name] for name in names})

    def _narrow(self, judge: _Judge, builder: FlowBuilder) -> bool:
        ranges = {each: bounds for each, bounds in judge.ranges.items() if each.name not in builder.sources}
        for each, (low, high) in ranges.items():
            for first, last in (each.low, low - 1), (high + 1, each.high):
                if first <= last:
                    self._leave(substituted(self.request, {each.name: symbol(each.name, first, last)}))
            self._substitute({each.name: symbol(each.name, low, high)}, self.request.example)
        return bool(ranges)

    def _guard(self, judge: _Judge) -> None:
        for fact in judge.guards:
            if fact not in self.request.guards:
                self._leave(replace(self.request, guards=(*self.request.guards, -1 - fact)))
                self._substitute({}, self.request.example, fact)

    def _leave(self, part: Request) -> None:
        if self.is_asked_for and with_example(part):
            self.rest.append(replace(part, example={}))

    def _relate(self, judge: _Judge, builder: FlowBuilder) -> bool:
        """Makes equal the two formulas that most likely failed a node: the last, unless it only looked for 0 or 1."""
        latest_first = [pair for pair in judge.differences[::-1] if not builder.is_computed(*pair)]
        pairs = sorted(latest_first, key=lambda pair: upper(pair[1]) <= 1)
        for difference in (lhs - rhs for lhs, rhs in pairs):
            if not isinstance(difference, Dim) or not difference.low <= 0 <= difference.high:
                continue
            if self.is_asked_for or difference.at(self.request.example) == 0:
                return self._eliminate(difference) or self._make_multiples(difference) or self._fix(difference)
        return False

    def _eliminate(self, difference: Dim) -> bool:
        """Replaces a symbol that `difference = 0` gives as a sum of the others."""
        for each in reversed(symbols_in([difference])):
            slope, rest = divide(difference, symbol(each.name, each.low, each.high))
            if is_open(slope) or not slope or each in symbols_in([rest]):
                continue
            solution, remainder = divide(-rest, slope)
            terms = solution.terms if isinstance(solution, Dim) else ()
            if remainder or any(factor < 0 for atoms, factor in terms if atoms):
                continue
            if self.is_asked_for and not terms:
                raise NotGeneral(f"the graph needs {each.name} to be {solution}")
            self._substitute({each.name: solution}, self.request.example, solution - each.low, each.high - solution)
            return self._tighten()
        return False

    def _tighten(self) -> bool:
        """Turns the guards on a single symbol into its bounds. Returns whether any sizes are left."""
        request = self.request if meets_guards(self.request, self.request.example) else with_example(self.request)
        if request is None:
            return False
        self.request, judge = request, _Judge(request.example)
        for fact in dims_in(request.guards):
            judge.holds(fact)
        ranges = {each.name: symbol(each.name, *bounds) for each, bounds in judge.ranges.items()}
        self._substitute(ranges, request.example)
        return True

    def _make_multiples(self, difference: Dim) -> bool:
        """Looks for the least multiple of one symbol, or of all, at which `difference` vanishes."""
        every, example = symbols_in([difference]), self.request.example
        for step, chosen in itertools.product(range(2, MAX_MULTIPLE + 1), [*([each] for each in every), every]):
            bounds = {each.name: (-(-each.low // step), each.high // step) for each in chosen}
            is_met = self.is_asked_for or all(example[name] % step == 0 for name in bounds)
            if not is_met or any(low >= high for low, high in bounds.values()):
                continue
            multiples = {name: step * symbol(name, *each) for name, each in bounds.items()}
            if difference.at(multiples) == 0:
                nearest = {name: min(max(example[name] // step, low), high) for name, (low, high) in bounds.items()}
                self._substitute(multiples, {**example, **nearest})
                return self._tighten()
        return False

    def _fix(self, difference: Dim) -> bool:
        """Takes one symbol at its example's value, if the plan was not asked for and that makes `difference` vanish."""
        example = self.request.example
        for each in () if self.is_asked_for else symbols_in([difference]):
            if not difference.at(fixed := {each.name: example[each.name]}):
                self._substitute(fixed, example)
                return True
        return False


def meets_guards(request: Request, sizes: Mapping[str, int]) -> bool:
    return all(at(fact, sizes) >= 0 for fact in request.guards)


def with_example(request: Request) -> Request | None:
    """Returns the request with some sizes that meet its guards, or None if none are found."""
    symbols, draw = symbols_of(request), random.Random(0)
    corners = itertools.product(*((each.middle, each.low, each.high) for each in symbols))
    drawn = ([draw.randint(each.low, each.high) for each in symbols] for _ in range(_DRAWS))
    for values in itertools.chain(itertools.islice(corners, _DRAWS), drawn):
        if meets_guards(request, sizes := {each.name: n for each, n in zip(symbols, values, strict=True)}):
            return replace(request, example=sizes)
    return None
