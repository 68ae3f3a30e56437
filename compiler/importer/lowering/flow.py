"""Records what the host must do during a run, where a size or a branch depends on data.

A number that the device computes is read back, and becomes a symbol like those of the inputs' shapes. The body of each
branch and loop is a `Scope` with a block of its own. `splitting.py` then cuts the ops of each scope into parts.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from texelc.compiler.importer.reading.limits import most_of
from texelc.compiler.ir.module import body_of, create_function
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects.bindings import ir
from texelc.dialects.types import Shape, tensor_type
from texelc.runtime.format.actions import Action, Assign, Draw, Read, Require
from texelc.runtime.format.layouts import MAX_ELEMENTS
from texelc.runtime.format.plan import Request
from texelc.runtime.format.ranges import COMPUTED
from texelc.runtime.sizes.dim import NotGeneral, Size, Symbol, at, lower, symbol, symbols_in, upper

T = TypeVar("T")

CAPACITY = 1 << 20
"""A computed size that the graph does not bound may be so large, or eight times the greatest that a run has seen."""

Key = tuple[str, int]
"""The origin of an action, and a position among the numbers that it gives."""


class Probing(Exception):
    """The import cannot go on until a run has found the numbers that were read last."""


@dataclass(eq=False)
class Event:
    """Some actions, which the host takes once the device has put some tensors in their slots."""

    actions: Callable[..., Sequence[Action]]
    """It gets the actions of each of the `scopes`."""
    stores: Sequence[tuple[Tensor, int]] = ()
    scopes: Sequence[Scope] = ()
    gives: Sequence[Tensor] = ()
    """These placeholders are valid afterwards."""
    is_last: bool = False
    """It follows all the parts of its scope."""
    position: int = 0
    """So many ops of the scope come before it."""


@dataclass(eq=False)
class Scope:
    block: ir.Block
    events: list[Event] = field(default_factory=list)
    known: dict[Hashable, Any] = field(default_factory=dict)
    symbols: set[str] = field(default_factory=set)


@dataclass
class Guesses:
    """What one import of a request passes on to the next."""

    size: int
    """A computed size that no run has seen is taken to be about this."""
    bounds: dict[Key, tuple[int, int]] = field(default_factory=dict)
    """The graph needs these numbers to lie in narrower ranges."""


class FlowBuilder:
    def __init__(self, request: Request, guesses: Guesses) -> None:
        self.is_pinned, self._seen, self._guesses = request.pins_computed, request.computed, guesses
        self.example = dict(request.example)
        """This has a plausible value for each symbol."""
        self.sources: dict[str, tuple[Key, int]] = {}
        """For each computed symbol, this says which number it stands for, and by how much that is greater."""
        self.slots: dict[ir.Value, int] = {}
        """These are the slots of the inputs and of the placeholders."""
        self.scopes: list[Scope] = []
        self.functions: list[ir.OpView] = []
        """These hold the blocks of the inner scopes, the discarded ones too."""
        self.node = ""
        self._origins: Counter[str] = Counter()

    def start(self, main: ir.OpView, outputs: int) -> None:
        self._main, self.main = main, Scope(body_of(main))
        self.scopes = [self.main]
        self.slots = {argument: slot for slot, argument in enumerate(body_of(main).arguments)}
        self.slot_count = len(self.slots) + outputs

    def is_computed(self, *sizes: object) -> bool:
        """Returns whether any of these sizes depends on data."""
        return bool(self.sources) and any(each.name in self.sources for each in symbols_in(sizes))

    def is_local(self, each: Symbol) -> bool:
        """Returns whether what the present scope needs of a symbol holds wherever that has a value."""
        return each.name in self.scopes[-1].symbols or len(self.scopes) == 1

    def origin(self) -> str:
        """Returns a new origin for an action of the present node."""
        self._origins[self.node] += 1
        return f"{self.node}#{self._origins[self.node]}"

    def new_slot(self) -> int:
        self.slot_count += 1
        return self.slot_count - 1

    def new_size(self, origin: str, least: int = 0, most: Size | None = None, position: int = 0) -> Size:
        """Returns a symbol for a number that an action will give. It lies from `least` to `most`, if that is known."""
        seen = self._seen.get(origin, ())[position : position + 1]
        if most is None:
            most = min(MAX_ELEMENTS, max(CAPACITY, 8 * abs(sum(seen))))
            least = -most if sum(seen) < 0 else least
        low, high = self._guesses.bounds.get((origin, position), (least, most_of(most)))
        if low < 0:  # Kernels take the symbol, which starts at 0, in 32 bits.
            low, high = max(low, -MAX_ELEMENTS // 2), min(high, MAX_ELEMENTS // 2)
        shift, name = min(0, low), f"{COMPUTED}{len(self.sources):03}"
        guess = seen[0] if seen else min(self._guesses.size, at(most, self.example))
        self.example[name] = min(max(guess, low), high) - shift
        self.sources[name] = (origin, position), shift
        self.scopes[-1].symbols.add(name)
        return symbol(name, low - shift, high - shift) + shift

    def narrow(self, each: Symbol, low: int, high: int) -> None:
        key, shift = self.sources[each.name]
        self._guesses.bounds[key] = low + shift, high + shift

    def add(self, event: Event, scope: Scope | None = None) -> None:
        scope = scope or self.scopes[-1]
        event.position = len(scope.block.operations)
        scope.events.append(event)

    def act(self, *actions: Action, stores: Sequence[tuple[Tensor, int]] = (), gives: Sequence[Tensor] = ()) -> None:
        self.add(Event(lambda: actions, stores, gives=gives))

    def once(self, key: Hashable, build: Callable[[], T]) -> T:
        """Returns what `build` gave for a key in this scope or one around it, and else calls it."""
        scope = next((each for each in self.scopes if key in each.known), None)
        if scope is None:
            (scope := self.scopes[-1]).known[key] = build()
        return scope.known[key]

    @contextmanager
    def scope(self) -> Iterator[Scope]:
        """Builds the body of a branch or a loop. It has no effect unless an event then takes it."""
        with ir.InsertionPoint(self._main):
            self.functions.append(create_function(f"scope_{len(self.functions)}", []))
        self.scopes.append(scope := Scope(body_of(self.functions[-1])))
        try:
            with ir.InsertionPoint(scope.block):
                yield scope
        finally:
            self.scopes.pop()

    def placeholder(self, slot: int, shape: Shape, dtype: str) -> Tensor:
        """Returns a tensor that stands for what a slot holds."""
        value = self.scopes[-1].block.add_argument(tensor_type(shape, dtype), ir.Location.current)
        self.slots[value] = slot
        return Tensor(value, shape, dtype)

    def read(self, numbers: Tensor, most: Size | None = None, pin: bool = False) -> list[Size]:
        """Returns the elements of a flat tensor of int32 or int64: symbols, or else what a run has seen there."""
        origin, slot, (count,) = self.origin(), self.new_slot(), numbers.shape
        if pin or self.is_pinned:
            sizes: list[Size] = list(self._seen.get(origin, ()))
        else:
            sizes = [self.new_size(origin, 0, most, position) for position in range(count)]
        self.act(Read(slot, numbers.dtype, count, tuple(sizes), origin), stores=[(numbers, slot)])  # type: ignore[arg-type]
        if len(sizes) < count:
            raise Probing if len(self.scopes) == 1 else NotGeneral("a branch or a loop needs a fixed number")
        return sizes

    def require(self, fact: Size) -> None:
        """Makes a run miss this plan unless `fact` is at least 0 here."""
        if lower(fact) < 0:
            self.once(("requires", str(fact)), lambda: self.act(Require(fact, self.origin())))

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
            self.act(Assign(size, (lhs, rhs), origin, greatest))
            return size

        return self.once((greatest, str(lhs), str(rhs)), build)

    def draw(self) -> Tensor:
        """Returns two uint32 that are new at each run, and at each turn of a loop."""

        def build() -> Tensor:
            numbers = self.placeholder(slot := self.new_slot(), (2,), "uint32")
            self.act(Draw(slot), gives=[numbers])
            return numbers

        return self.once("draw", build)


_builder: ContextVar[FlowBuilder] = ContextVar("flow")
current = _builder.get


@contextmanager
def recording(builder: FlowBuilder) -> Iterator[None]:
    token = _builder.set(builder)
    try:
        yield
    finally:
        _builder.reset(token)
