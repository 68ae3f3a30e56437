"""Builds what the host must do during a run, where a size or a branch depends on data.

A number that the device computes is read back, and becomes a symbol like those of the inputs' shapes. The steps are
ops of the `host` dialect.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from texelc.compiler.importer.reading.limits import most_of
from texelc.compiler.ir import tensors
from texelc.compiler.ir.module import body_of, create_function
from texelc.compiler.ir.program import create_op
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects.bindings import ir
from texelc.runtime.format.layouts import MAX_ELEMENTS
from texelc.runtime.format.ranges import COMPUTED
from texelc.runtime.format.request import Request
from texelc.runtime.sizes.dim import NotGeneral, Size, Symbol, at, lower, symbol, symbols_in, upper

T = TypeVar("T")

CAPACITY = 1 << 20
"""A computed size that the graph does not bound may be so large, or eight times the greatest that a run has seen."""

Key = tuple[str, int]
"""The origin of a step, and a position among the numbers that it gives."""


class Probing(Exception):
    """The import cannot go on until a run has found the numbers that were read last."""


@dataclass(eq=False)
class Body:
    """The block of `@main`, of a side of a branch or of a loop, with what is known only inside it."""

    block: ir.Block
    known: dict[Hashable, Any] = field(default_factory=dict)
    symbols: set[str] = field(default_factory=set)


@dataclass
class Guesses:
    """What one import of a request passes on to the next."""

    size: int
    """A computed size that no run has seen is taken to be about this."""
    bounds: dict[Key, tuple[int, int]] = field(default_factory=dict)
    """The graph needs these numbers to lie in narrower ranges."""
    capacity: int = field(default_factory=lambda: CAPACITY)
    """It is less where the sizes of one tensor would otherwise multiply past what can be planned."""


class FlowBuilder:
    def __init__(self, request: Request, guesses: Guesses) -> None:
        self.is_pinned, self._seen, self._guesses = request.pins_computed, request.computed, guesses
        self.example = dict(request.example)
        """This has a plausible value for each symbol."""
        self.sources: dict[str, tuple[Key, int]] = {}
        """For each computed symbol, this says which number it stands for, and by how much that is greater."""
        self.bodies: list[Body] = []
        """These are being built, the outermost first."""
        self.drafts: list[ir.OpView] = []
        """Each of these functions holds a body until a branch or a loop takes its ops, if one ever does."""
        self.node = ""
        self._origins: Counter[str] = Counter()

    def start(self, main: ir.OpView) -> None:
        self._main, self.bodies = main, [Body(body_of(main))]

    def is_computed(self, *sizes: object) -> bool:
        """Returns whether any of these sizes depends on data."""
        return bool(self.sources) and any(each.name in self.sources for each in symbols_in(sizes))

    def is_local(self, each: Symbol) -> bool:
        """Returns whether what the present body needs of a symbol holds wherever that has a value."""
        return each.name in self.bodies[-1].symbols or len(self.bodies) == 1

    def origin(self) -> str:
        """Returns a new origin for a step of the present node."""
        self._origins[self.node] += 1
        return f"{self.node}#{self._origins[self.node]}"

    def new_size(self, origin: str, least: int = 0, most: Size | None = None, position: int = 0) -> Size:
        """Returns a symbol for a number that a step will give. It lies from `least` to `most`, if that is known."""
        seen = self._seen.get(origin, ())[position : position + 1]
        if most is None:
            most = min(MAX_ELEMENTS, max(self._guesses.capacity, 8 * abs(sum(seen))))
            least = -most if sum(seen) < 0 else least
        low, high = self._guesses.bounds.get((origin, position), (least, most_of(most)))
        if low < 0:  # Kernels take the symbol, which starts at 0, in 32 bits.
            low, high = max(low, -MAX_ELEMENTS // 2), min(high, MAX_ELEMENTS // 2)
        shift, name = min(0, low), f"{COMPUTED}{len(self.sources):03}"
        guess = seen[0] if seen else min(self._guesses.size, at(most, self.example))
        self.example[name] = min(max(guess, low), high) - shift
        self.sources[name] = (origin, position), shift
        self.bodies[-1].symbols.add(name)
        return symbol(name, low - shift, high - shift) + shift

    def narrow(self, each: Symbol, low: int, high: int) -> None:
        key, shift = self.sources[each.name]
        self._guesses.bounds[key] = low + shift, high + shift

    def once(self, key: Hashable, build: Callable[[], T]) -> T:
        """Returns what `build` gave for a key in this body or one around it, and else calls it."""
        body = next((each for each in self.bodies if key in each.known), None)
        if body is None:
            (body := self.bodies[-1]).known[key] = build()
        return body.known[key]

    @contextmanager
    def body(self) -> Iterator[Body]:
        """Builds the body of a branch or a loop. It has no effect unless one then takes its ops."""
        with ir.InsertionPoint(self._main):
            self.drafts.append(create_function(f"body_{len(self.drafts)}", []))
        self.bodies.append(body := Body(body_of(self.drafts[-1])))
        try:
            with ir.InsertionPoint(body.block):
                yield body
        finally:
            self.bodies.pop()

    def read(self, numbers: Tensor, most: Size | None = None, pin: bool = False) -> list[Size]:
        """Returns the elements of a flat tensor of int32 or int64: symbols, or else what a run has seen there."""
        origin, (count,) = self.origin(), numbers.shape
        if pin or self.is_pinned:
            sizes: list[Size] = list(self._seen.get(origin, ()))
        else:
            sizes = [self.new_size(origin, 0, most, position) for position in range(count)]
        create_op("host.read", [numbers.value], into=sizes, origin=origin)
        if len(sizes) < count:
            raise Probing if len(self.bodies) == 1 else NotGeneral("a branch or a loop needs a fixed number")
        return sizes

    def require(self, fact: Size) -> None:
        """Makes a run miss this plan unless `fact` is at least 0 here."""
        if lower(fact) < 0:
            self.once(("requires", str(fact)), lambda: create_op("host.require", fact=fact, origin=self.origin()))

    def require_equal(self, lhs: Size, rhs: Size) -> None:
        self.require(lhs - rhs)
        self.require(rhs - lhs)

    def extreme(self, lhs: Size, rhs: Size, greatest: bool) -> Size:
        """Returns a symbol for the greater or the lesser of two sizes."""
        pick = max if greatest else min

        def build() -> Size:
            origin = self.origin()
            size = self.new_size(origin, pick(map(lower, (lhs, rhs))), pick(map(upper, (lhs, rhs))))
            for each in symbols_in([size]):
                value = pick(at(lhs, self.example), at(rhs, self.example)) - self.sources[each.name][1]
                self.example[each.name] = min(max(value, each.low), each.high)
            create_op("host.assign", into=size, choices=(lhs, rhs), origin=origin, greatest=greatest)
            return size

        return self.once((greatest, str(lhs), str(rhs)), build)

    def draw(self) -> Tensor:
        """Returns two uint32 that are new at each run, and at each turn of a loop."""
        return self.once("draw", lambda: tensors.build("host.draw", (2,), "uint32"))


_builder: ContextVar[FlowBuilder] = ContextVar("flow")
current = _builder.get


@contextmanager
def recording(builder: FlowBuilder) -> Iterator[None]:
    token = _builder.set(builder)
    try:
        yield
    finally:
        _builder.reset(token)
